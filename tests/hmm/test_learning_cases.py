"""EM on published data, and on the small inputs that other libraries get wrong."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxinf as ji
from tests.hmm.reference import LEFT_TO_RIGHT, unit_normal

STICKY = [[0.9, 0.1], [0.1, 0.9]]
STEPS = 12


def fitted(model, ys, dtype):
    """Every case is padded to one length, to share a program."""
    return ji.fit(model, np.pad(np.asarray(ys, dtype), (0, STEPS - len(ys)), constant_values=np.nan))


@pytest.mark.hard_case
def test_a_step_keeps_structural_zeros(x64):
    start = unit_normal([1, 0, 0], LEFT_TO_RIGHT, [0, 1, 2], np.float64)
    fit = ji.fit(start, [0, 0.5, 1.5, 2], free="transition", method=ji.EM(1, accelerate=False))
    right = [[0.5846478413, 0.4153521587, 0], [0, 0.8481454357, 0.1518545643], [0, 0, 1]]
    assert_allclose(fit.model.transition, right, 1e-8)
    assert_array_equal(fit.model.emission.means, [0, 1, 2])


@pytest.mark.parametrize("shift", [0, 3])
@pytest.mark.hard_case
def test_statistics_are_centred(dtype, tolerance, shift):
    start = unit_normal([0.5, 0.5], STICKY, 1e4 + np.array([0, 20]) + shift, dtype)
    fit = fitted(start, 1e4 + np.array([-1, 0, 1, -1, 0, 1, 19, 20, 21, 19, 20, 21]), dtype)
    assert fit.success and fit.model.emission.means.dtype == dtype
    assert_array_equal(fit.model.emission.means, [1e4, 1e4 + 20])
    assert_allclose(fit.model.emission.variances, 2 / 3, tolerance)


@pytest.mark.parametrize("far", [1000, 30])
@pytest.mark.hard_case
def test_an_unvisited_state_keeps_its_parameters(dtype, tolerance, far):
    fit = fitted(unit_normal([0.5, 0.5], STICKY, [3, far], dtype), [1, 3, 2, 5, 4], dtype)
    assert fit.success and fit.unvisited.tolist() == [False, True] and not fit.collapsed.any()
    assert_allclose([fit.model.emission.means, fit.model.emission.variances], [[3, far], [2, 1]], tolerance)
    assert_allclose(fit.model.transition, [[1, 0], STICKY[1]], atol=tolerance)


@pytest.mark.parametrize("value", [0, 9])
def test_a_collapse_is_finite_reported_and_free_of_units(dtype, tolerance, value):
    ys, variances = np.array([3, 5, 4, value, value, value, 4, 6, 2]), []
    for unit in 1, 2.0**30:
        emission = ji.emissions.Normal([4 * unit, (value + 1) * unit], [unit**2, unit**2])
        fit = fitted(ji.HMM([0.5, 0.5], STICKY, emission), ys * unit, dtype)
        assert fit.status == ji.Status.COLLAPSED and fit.collapsed.tolist() == [False, True]
        assert np.isfinite(fit.log_likelihood) and (np.diff(fit.history) > -1e-3).all()
        assert_allclose(np.asarray(fit.model.emission.means) / unit, [4, value], tolerance, tolerance)
        variances.append(np.asarray(fit.model.emission.variances) / unit**2)
    assert_allclose(variances[0][0], 5 / 3, tolerance)
    assert 0 < variances[0][1] < 1e-9 and abs(np.log(variances[0][1] / variances[1][1])) < 5


@pytest.mark.parametrize(
    ("means", "variance"), [([0, 0], 1), ([-1, 1], 1e12), ([-3, 9], 1e-3)], ids=["alike", "wide", "narrow"]
)
def test_a_poor_start_does_not_end_at_a_saddle_or_a_lost_probability(dtype, means, variance):
    # The narrow start gives the first step to the wrong state, with a certainty that underflows.
    ys = [3.2, -2, 1, 2, -1, 0.5, -0.5, 9, 10, 11, 9.5, 10.5]
    emission = ji.emissions.Normal(np.array(means, dtype), np.full(2, variance, dtype))
    fit, right = (
        fitted(start, ys, dtype)
        for start in (ji.HMM([0.5, 0.5], STICKY, emission), unit_normal([0.5, 0.5], STICKY, [0, 10], dtype))
    )
    assert fit.success and np.diff(fit.history).min() > -1e-4
    assert_allclose(fit.log_likelihood, right.log_likelihood, 1e-5)


def test_impossible_data_end_the_fit_with_a_status(x64):
    fit = fitted(unit_normal([0.5, 0.5], STICKY, [0, 1], np.float64), [1, 1e200], np.float64)
    assert fit.status == ji.Status.IMPOSSIBLE_OBSERVATIONS and not fit.collapsed.any()
    assert_array_equal(fit.model.emission.means, [0, 1])


def test_an_invalid_start_is_refused(x64):
    with pytest.raises(ValueError, match="a row of transition does not sum to one"):
        fitted(unit_normal([0.5, 0.5], [[0.9, 0.2], [0.1, 0.9]], [0, 1], np.float64), [1, 2], np.float64)


@pytest.mark.parametrize(
    ("rates", "course", "best"),
    [
        ([10, 30], [-413.27542, -343.76023, -341.87870], [15.421, 26.018]),
        ([10, 20, 30], [-342.90781, -332.12143, -328.52748], [13.134, 19.713, 29.710]),
    ],
)
def test_earthquakes_step_by_step(x64, rates, course, best):
    states = len(rates)
    transition = 0.1 + (1 - 0.1 * states) * np.eye(states)
    start = ji.HMM(np.full(states, 1 / states), transition, ji.emissions.Poisson(rates))
    fit = ji.fit(start, ji.datasets.earthquakes().values)
    assert fit.success and fit.free_parameters == states**2 + states - 1
    assert_allclose([*np.asarray(fit.history)[:2], fit.log_likelihood], course, 0, 5e-6)
    assert_allclose(fit.model.emission.rates, best, 0, 5e-4)


def test_fedfunds_with_a_shared_variance_and_a_stationary_start(x64, shared_data):
    rates = np.genfromtxt(shared_data / "series" / "fedfunds.csv", delimiter=",", names=True)["rate"]
    start = ji.HMM(ji.Stationary(), STICKY, ji.emissions.Normal([3.0, 9.0], [4.0, 4.0]))
    fit = ji.fit(start, rates, tied={"emission.variances": "states"})
    assert fit.success and fit.free_parameters == 5
    assert_allclose(fit.log_likelihood, -508.63592, 0, 5e-6)
    assert_allclose(fit.model.emission.means, [3.70877, 9.556793], 1e-5)
    assert_allclose(np.sqrt(fit.model.emission.variances), 2.107562, 1e-5)
    assert_allclose(np.asarray(fit.model.transition)[:, 0], [0.9820939, 0.0503587], 0, 1e-6)


def test_a_left_to_right_fit_in_float32_reports_its_own_likelihood():
    rng = np.random.default_rng(0)
    runs = [[1e3 + mean + rng.normal(size=rng.integers(3, 30)) for mean in (0, 5, 10)] for _ in range(20)]
    data = ji.Sequences([np.concatenate(parts) for parts in runs])
    emission = ji.emissions.Normal([0.0, 1, 2], [1.0, 1, 1])
    start = ji.HMM([1, 0, 0], ji.Banded.left_to_right(3, [0.5, 0.5]), emission)
    fit = ji.fit(start, data, restarts=2, key=jax.random.key(0))
    assert fit.success
    assert_allclose(fit.log_likelihood, ji.log_likelihood(fit.model, data), rtol=1e-6)
    assert_allclose(
        fit.model.emission.means, [np.concatenate(own).mean() for own in zip(*runs, strict=True)], atol=0.02
    )
