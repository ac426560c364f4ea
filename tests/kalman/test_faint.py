"""A diffuse start that is first seen faintly: slow harmonics, in every verb. All in float32."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxinf as ji
from tests.kalman.flat_prior import generalized_least_squares, with_start

STEPS, LAG = 120, 2
YS = 100 + 5 * np.sin(np.arange(STEPS) / 15) + np.random.default_rng(0).normal(size=STEPS)


def harmonics(period):
    with jax.enable_x64(True):
        return ji.structural.local_linear_trend(0.01, 1e-5, 1) + ji.structural.seasonal(
            period, 1e-4, harmonics=2
        )


MODEL = harmonics(80)


def given_first(count, ahead=0):
    """The posterior given the first `count` observations, by dense algebra."""
    ys, model = np.append(YS[:count], np.zeros(ahead)), with_start(MODEL, ji.Gaussian(np.zeros(6), np.eye(6)))
    seen = np.arange(len(ys)) < count
    return generalized_least_squares(model, np.ones(6, bool), ys, None, seen, np)


def assert_close(mean, cov, expected, steps):
    """To a thousandth of a standard deviation."""
    deviations = np.sqrt(np.einsum("...ii->...i", expected["cov"][steps]))
    assert_allclose((mean - expected["mean"][steps]) / deviations, 0, atol=1e-3)
    scale = deviations[..., None] * deviations[..., None, :]
    assert_allclose((cov - expected["cov"][steps]) / scale, 0, atol=1e-3)


def test_forecast():
    ahead, expected = ji.forecast(MODEL, YS, 2), given_first(STEPS, 2)
    assert_close(ahead.mean, ahead.cov, expected, slice(STEPS, None))
    assert_allclose(ahead.log_likelihood, expected["log_likelihood"], atol=1e-3)


def test_innovations():
    found, before = ji.innovations(MODEL, YS), given_first(40, 1)
    sensor = MODEL.emission.matrix[0]
    variance = sensor @ before["cov"][-1] @ sensor + 1
    assert_allclose(found.cov[40], variance, rtol=1e-3)
    assert_allclose(found.standardized[40], (YS[40] - sensor @ before["mean"][-1]) / variance**0.5, atol=1e-3)
    assert_allclose(found.step_log_likelihoods[:40].sum(), before["log_likelihood"], atol=1e-3)


def test_fixed_lag():
    found = ji.smooth(MODEL, YS, lag=LAG)
    assert_close(found.mean[40], found.cov[40], given_first(41 + LAG), 40)
    assert_close(found.mean[-LAG:], found.cov[-LAG:], given_first(STEPS), slice(-LAG, None))


def test_online():
    def step(belief, y):
        belief = ji.update(MODEL, ji.predict(MODEL, belief), y)
        return belief, belief

    belief, expected = ji.begin(MODEL, lag=LAG), given_first(STEPS)
    belief, each = jax.lax.scan(step, belief, YS)  # a move leaves this flat start as it is
    assert each.memory.early.is_running[19]
    assert_close(each.mean[19], each.cov[19], given_first(20), -1)
    assert_close(belief.mean, belief.cov, expected, -1)
    assert_close(belief.lagged_mean, belief.lagged_cov, expected, slice(-LAG - 1, -1))
    assert_allclose(belief.log_likelihood, expected["log_likelihood"], atol=1e-3)
    assert not belief.memory.early.is_running


@pytest.mark.parametrize("verb", [ji.filter, ji.innovations])
def test_a_start_that_the_whole_series_sees_faintly_is_reported(verb):
    result = verb(harmonics(365.25), np.where(np.arange(STEPS) < 20, YS, np.nan))
    assert result.status == ji.Status.FAINT_START and np.isnan(result.log_likelihood)
    assert verb(harmonics(365.25), YS).success


@pytest.mark.parametrize("rate", [0.5, 2.0])
def test_a_source_whose_square_leaves_the_range(rate):
    model = ji.LinearGaussianSSM(ji.Diffuse(), ji.LinearGaussian(rate, 0), ji.LinearGaussian(1, 1))
    ahead = ji.forecast(model, [np.nan] * 100 + [3], 1)
    found = ahead.mean.item(), ahead.cov.item(), ahead.log_likelihood
    assert_allclose(found, [3 * rate, rate**2, -100 * np.log(rate)], rtol=1e-6)
