"""Forecasts, innovations, the fixed-lag smoother and the information filter, against dense algebra."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxinf as ji
from tests.kalman.reference import (
    assert_matches,
    build,
    dense,
    dense_filtered,
    driven_model,
    exact,
    joint,
    random_cov,
    random_model,
    textbook,
    with_gaps,
)
from tests.kalman.test_hard_cases import EYE, QC, YS, tracker

INFORMATION = ji.InformationFilter()
STEPS = 6


def driven(varying=("transition", "emission"), m=2):
    rng = np.random.default_rng(1)
    model = driven_model(rng, 3, m, 1, STEPS, varying)
    return model, with_gaps(rng, rng.normal(size=(STEPS, m)), 0.3), rng.normal(size=(STEPS, 1))


def observation_given(model, ys, inputs, t, known):
    """The mean and covariance of y[t] given the entries of the flattened series that `known` marks."""
    _, mean, _, _, cov = joint(model, len(ys), inputs, np)
    own, known = np.arange(ys.size).reshape(ys.shape)[t], np.flatnonzero(known & ~np.isnan(ys.ravel()))
    gain = np.linalg.solve(cov[np.ix_(known, known)], cov[np.ix_(known, own)]).T
    return mean[own] + gain @ (ys.ravel() - mean)[known], cov[np.ix_(own, own)] - gain @ cov[
        np.ix_(known, own)
    ]


@pytest.mark.hard_case
def test_k8_forecast_in_large_units(tolerance):
    ahead = ji.forecast(build(0, 1e8, 1, 1e8, 1, 1e8), YS * 1e4, 3)
    variances = np.array([1.6179775281, 2.6179775281, 3.6179775281]) * 1e8
    assert_allclose([ahead.mean[:, 0], ahead.observation_mean[:, 0]], 39438.202247, rtol=tolerance)
    assert_allclose(ahead.cov[:, 0, 0], variances, rtol=tolerance)
    assert_allclose(ahead.observation_cov[:, 0, 0], variances + 1e8, rtol=tolerance)


def test_forecast_with_inputs_and_changing_parameters(x64):
    model, ys, inputs = driven()
    ys[4:] = np.nan
    expected = dense(model, ys, inputs)
    means, covs = zip(*(observation_given(model, ys, inputs, t, True) for t in (4, 5)), strict=True)
    expected = {
        "mean": expected["mean"][4:],
        "cov": expected["cov"][4:],
        "observation_mean": np.array(means),
        "observation_cov": np.array(covs),
        "log_likelihood": expected["log_likelihood"],
    }
    assert_matches(ji.forecast(model, ys[:4], 2, inputs=inputs), expected, 1e-10)
    with pytest.raises(ValueError, match="expected 6 rows"):
        ji.forecast(model, ys[:4], 2, inputs=inputs[:4])
    inputs[-1] = np.nan
    with pytest.raises(ValueError, match="inputs has a NaN"):
        ji.forecast(model, ys[:4], 2, inputs=inputs)


def test_a_forecast_needs_the_inputs_of_a_gap_at_the_end(x64):
    model, ys, inputs = driven()
    ys[3], inputs[3] = np.nan, np.nan
    with pytest.raises(ValueError, match=r"inputs has a NaN .* \[3, 0\]"):
        ji.forecast(model, ys[:4], 2, inputs=inputs)


def test_a_forecast_that_overflows_is_reported():
    assert ji.forecast(build(0, 1, 1e8, 1, 1, 1), YS, 3).status == ji.Status.OVERFLOW.value


def test_a_forecast_keeps_no_covariance_for_each_step():
    model, ys = random_model(np.random.default_rng(0), 3, 1), jax.ShapeDtypeStruct((1001, 1), np.float32)
    text = jax.jit(lambda ys: ji.forecast(model, ys, 3)).lower(ys).as_text()
    assert "<1001x1x" in text
    assert "<1001x3x" not in text


def test_innovations_with_gaps_in_single_coordinates(x64):
    model, ys, inputs = driven()
    found, places = ji.innovations(model, ys, inputs=inputs), np.arange(ys.size).reshape(ys.shape)
    totals = [dense(model, ys, inputs, ~np.isnan(ys) & (places < 2 * t))["log_likelihood"] for t in range(7)]
    assert_allclose(found.step_log_likelihoods, np.diff(totals), atol=1e-10)
    assert_allclose(found.log_likelihood, totals[-1])
    for t in range(STEPS):
        mean, cov = observation_given(model, ys, inputs, t, places.ravel() < 2 * t)
        assert_matches({"mean": found.predicted[t], "cov": found.cov[t]}, {"mean": mean, "cov": cov}, 1e-10)
        assert_allclose(found.residuals[t], ys[t] - mean)
        for j in range(2):
            mean, cov = observation_given(model, ys, inputs, t, places.ravel() < places[t, j])
            assert_allclose(found.standardized[t, j], (ys[t, j] - mean[j]) / np.sqrt(cov[j, j]))


def test_a_wide_direction_that_no_sensor_sees_costs_no_digits():
    both = build([0, 0], 1e8 * EYE, EYE, 0.005 * EYE, [1, 1], 0.01)
    their_sum = build(0, 2e8, 1, 0.01, 1, 0.01)
    expected = [observation_given(their_sum, YS[:, None], None, t, np.arange(5) < t)[1] for t in range(5)]
    assert_allclose(ji.innovations(both, YS).cov, expected, rtol=1e-3)


@pytest.mark.parametrize("lag", [2, 9])
def test_fixed_lag(lag, x64):
    model, ys, inputs = driven()
    post, times = ji.smooth(model, ys, inputs=inputs, lag=lag), np.arange(STEPS)
    each = [dense(model, ys, inputs, ~np.isnan(ys) & (times <= t + lag)[:, None]) for t in times]
    expected = {name: np.array([each[t][name][t] for t in times]) for name in ("mean", "cov")}
    assert_matches(post, expected | {"log_likelihood": each[-1]["log_likelihood"]}, 1e-10)


@pytest.mark.optimized
def test_a_long_lag_settles_later_than_the_filter(x64):
    model, ys = build(0, 1, 1, 1, 1, 1), np.random.default_rng(0).normal(size=(400, 1))
    ys[[150, 151, 300]] = np.nan
    post = ji.smooth(model, ys, lag=12)
    for t in [*range(0, 400, 13), 399]:
        expected = textbook(model, ys[: t + 13])[1]
        assert_allclose(
            [post.mean[t], post.cov[t, 0]], [expected["mean"][t], expected["cov"][t, 0]], rtol=1e-9
        )


@pytest.mark.parametrize("correlated", [False, True])
@pytest.mark.parametrize("gaps", ["whole steps", "single coordinates"])
@pytest.mark.parametrize("rank", [1, 3])
def test_information_filter(correlated, gaps, rank, x64):
    model, ys, inputs = driven((), m=8)
    rng = np.random.default_rng(0)
    if gaps == "whole steps":
        ys = np.nan_to_num(ys)
        ys[2], ys[:, 5] = np.nan, np.nan
    cov = random_cov(rng, 8) if correlated else np.diag(rng.random(8))
    matrix = rng.normal(size=(8, rank)) @ rng.normal(size=(rank, 3))
    model = dataclasses.replace(model, emission=dataclasses.replace(model.emission, matrix=matrix, cov=cov))
    expected = dense_filtered(model, ys, inputs)
    expected["information_matrix"] = np.linalg.inv(expected["cov"])
    expected["information_vector"] = np.linalg.solve(expected["cov"], expected["mean"][..., None])[..., 0]
    assert_matches(ji.filter(model, ys, inputs=inputs, method=INFORMATION), expected, 1e-9)


def test_information_starts_from_zero_and_adds_up():
    # Every sensor sees the same direction until the transition turns it.
    h, r = np.outer([1, 0.3, -0.7], [0.6, 0.9]), np.diag([1, 2, 0.5])
    model = dataclasses.replace(tracker(h=h, r=r, q=0 * QC), initial=ji.Diffuse())
    ys = np.array([[np.nan] * 3, [1, 2, 3], [2, 0, 1]])
    post, back = ji.filter(model, ys, method=INFORMATION), np.linalg.inv(model.transition.matrix)
    matrix, vectors = h.T @ np.linalg.solve(r, h), ys @ np.linalg.solve(r, h)
    expected = {
        "information_matrix": np.array([0 * matrix, matrix, matrix + back.T @ matrix @ back]),
        "information_vector": np.array([[0, 0], vectors[1], vectors[2] + back.T @ vectors[1]]),
        "log_likelihood": ji.log_likelihood(model, ys),
    }
    assert_matches(post, expected, 1e-4)
    assert np.isinf(post.cov[:2, 0, 0]).all()


def test_what_the_information_filter_cannot_do():
    for model in tracker(r=0), tracker(p=np.diag([1, 0])):
        post = ji.filter(model, YS, method=INFORMATION)
        assert post.status == ji.Status.INFINITE_INFORMATION.value
        assert np.isnan(post.mean).all()
    with pytest.raises(ValueError, match=r"emission\.cov is not a covariance"):
        ji.filter(tracker(r=-1), YS, method=INFORMATION)
    with pytest.raises(ValueError, match="method is 'information'"):
        ji.filter(tracker(), YS, method="information")
    wide = tracker(p=1e8 * EYE, q=0.01 * QC, r=0.01)
    assert_allclose(ji.filter(wide, YS, method=INFORMATION).log_likelihood, -187.1202246807, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:invalid value")  # the reference converts the gaps too
def test_a_partly_diffuse_start_and_its_derivatives(x64):
    rng = np.random.default_rng(0)
    ys = np.array([np.nan, 1, 3, 2, np.nan, np.nan])[:, None]
    wide = build(
        [0, 0, 1], np.diag([1e14, 1e14, 1]), np.triu(np.ones((3, 3))), np.diag([0, 1, 0]), [1, 0, 1], 1
    )
    direction = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), wide)

    def ahead(model):
        found = ji.forecast(dataclasses.replace(model, initial=ji.Diffuse([0, 1], model.initial)), ys[:4], 2)
        return {name: getattr(found, name) for name in ("mean", "cov", "log_likelihood")}

    for found, along in zip(jax.jvp(ahead, (wide,), (direction,)), (None, direction), strict=True):
        expected = exact(wide, ys, along)
        constant = np.log(2 * np.pi * 1e14) if along is None else 0
        expected = {name: expected[name][4:] for name in ("mean", "cov")} | {
            "log_likelihood": expected["log_likelihood"] + constant
        }
        assert_matches(found, expected, 1e-8)


def test_innovations_of_a_diffuse_subclass():
    @ji.record
    class Level(ji.LinearGaussianSSM):
        label: float

    found = ji.innovations(Level(ji.Diffuse(), ji.LinearGaussian(1, 1), ji.LinearGaussian(2, 1), 0.0), YS[:2])
    assert_allclose(found.cov[:, 0, 0], [np.inf, 6], rtol=1e-6)
    assert_allclose(found.standardized[:, 0], [np.nan, 2 / np.sqrt(6)], rtol=1e-6)
    assert_allclose(found.step_log_likelihoods, [-np.log(2), -(np.log(12 * np.pi) + 4 / 6) / 2], rtol=1e-6)


def test_gradient_of_the_information_matrix_with_a_blind_sensor(x64):
    model, ys = tracker(h=[[1, 0], [0, 0]], r=EYE, q=0 * QC), np.stack([YS, YS[::-1]], axis=1)[:3]
    weights = np.random.default_rng(0).normal(size=(3, 2, 2))

    def ours(model):
        post = ji.filter(model, ys, method=INFORMATION)
        return (post.information_matrix * weights).sum() + post.mean.sum()

    def reference(model):
        post = dense_filtered(model, ys, xp=jnp)
        return (jnp.linalg.inv(post["cov"]) * weights).sum() + post["mean"].sum()

    gradients = (jax.tree.leaves(jax.jit(jax.grad(function))(model)) for function in (ours, reference))
    for actual, expected in zip(*gradients, strict=True):
        assert_allclose(actual, expected, atol=1e-9)
