"""Structural models, against statsmodels 0.15 and dense algebra. The manual holds the published Nile fit."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize

import jaxinf as ji
from jaxinf.structural import autoregression, constant_velocity, local_level, local_linear_trend, seasonal

NILE = ji.datasets.nile().values


def as_statsmodels(log_likelihood, diffuse):
    """Its convention charges each diffuse coordinate a normal density's constant."""
    return log_likelihood - diffuse * math.log(math.tau) / 2


def test_a_fit_with_an_autoregression_matches_statsmodels(x64):
    fit = ji.fit(local_level(1e3, 0.0) + autoregression([0.0, 0.0], 1e4), NILE, method=ji.Gradient())
    found = fit.model.parameters()
    assert fit.success and fit.free_parameters == 4 and found["observation_variance"] == 0
    assert_allclose(as_statsmodels(fit.log_likelihood, 1), -631.3671887, atol=1e-6)
    assert_allclose(
        [found["level_variance"], found["autoregression_variance"]], [523.0036, 17331.79], rtol=1e-3
    )
    assert_allclose(found["autoregression_coefficients"], [0.25457, 0.06681], atol=1e-4)


def test_the_components_of_a_sum_match_statsmodels(x64):
    model = (
        local_linear_trend(800, 5, 4000)
        + seasonal(4, 30)
        + seasonal(7.5, 20, harmonics=2)
        + autoregression([0.5, -0.2], 3000, 5000)
    )
    posterior = ji.smooth(model, NILE)
    assert_allclose(as_statsmodels(posterior.log_likelihood, 9), -605.48231344)
    expected = {
        "level": (833.76579425, 1798.23336424),
        "slope": (-1.88327593, 32.73091873),
        "seasonal": (-42.17447084, 503.95097655),
        "seasonal_2": (-40.35326131, 902.10749153),
        "autoregression": (5.82664160, 2864.77417482),
    }
    found = {name: (part.mean[50], part.cov[50]) for name, part in model.components(posterior).items()}
    assert list(found) == list(expected)
    assert_allclose(list(found.values()), list(expected.values()))


@pytest.mark.parametrize("period, harmonics", [(2, None), (2, 1), (5, 2), (6, None), (6, 3)])
def test_a_full_seasonal_spans_the_patterns_that_sum_to_zero(x64, period, harmonics):
    model = seasonal(period, 1.0, harmonics=harmonics)
    matrix, sensor = model.transition.matrix, model.emission.matrix[0]
    seen = np.array([sensor @ np.linalg.matrix_power(matrix, t) for t in range(2 * period)])
    assert len(matrix) == np.linalg.matrix_rank(seen) == period - 1
    assert_allclose(seen[:period].sum(0), 0, atol=1e-12)
    assert_allclose(seen[:period], seen[period:], atol=1e-12)


def test_a_fit_may_move_only_the_variances_and_keeps_their_ties():
    model = local_linear_trend(1, 2, 3) + seasonal(3, 4) + seasonal(8, 5, harmonics=2)
    learnt = {name: pattern for name, pattern in model.own_patterns().items() if not pattern.is_fixed}
    assert list(learnt) == ["transition.cov", "emission.cov"]
    assert_array_equal(np.maximum(learnt["transition.cov"].labels + 1, 0), np.diag([1, 2, 3, 0, 4, 4, 4, 4]))
    assert list(model.parameters().values()) == [1, 2, 4, 5, 3]


def spline_log_likelihood(variance, noise, times, values):
    """Of one axis: an integrated Brownian motion, with a flat prior on a straight line."""
    early, late = np.minimum.outer(times, times), np.maximum.outer(times, times)
    cov = variance * early**2 * (3 * late - early) / 6 + noise * np.eye(len(times))
    line, precision = np.vander(times, 2), np.linalg.inv(cov)
    gram = line.T @ precision @ line
    left = values - line @ np.linalg.solve(gram, line.T @ precision @ values)
    terms = np.linalg.slogdet(cov)[1] + np.linalg.slogdet(gram)[1] + left @ precision @ left
    return -(terms + (len(times) - 2) * math.log(math.tau)) / 2


def test_constant_velocity_with_a_step_ties_each_axis_to_one_variance():
    model = constant_velocity([2.0, 3.0], 1.0, dimensions=2, dt=0.5)
    pattern, cov = model.own_patterns()["transition.cov"], model.transition.cov
    assert_allclose(cov, np.kron([[1 / 24, 1 / 8], [1 / 8, 1 / 2]], np.diag([2, 3])), rtol=1e-6)
    assert pattern.count == 2
    assert_allclose(pattern.imposed(jnp.asarray(cov)), cov, rtol=1e-6)


def test_a_plain_fit_at_irregular_times_is_the_dense_maximum(x64):
    rng = np.random.default_rng(0)
    times = np.append(0, np.cumsum(rng.integers(0, 4, 39))) / 2
    track = np.column_stack([np.sin(times / 2), np.cos(times / 3)]) + rng.normal(size=(40, 2)) * [[0.1, 0.2]]
    fit = ji.fit(constant_velocity(1.0, [1.0, 1.0], dimensions=2, times=times + 1e9), track)

    def cost(logs):
        shared, *noises = np.exp(logs)
        return -sum(spline_log_likelihood(shared, r, times, y) for r, y in zip(noises, track.T, strict=True))

    best, found = minimize(cost, [-3.0, -3.0, -3.0], jac="3-point"), fit.model.parameters()
    assert fit.success and fit.free_parameters == 3
    assert_allclose(fit.log_likelihood, -best.fun, atol=1e-6)
    assert_allclose([found["velocity_variance"], *found["observation_variance"]], np.exp(best.x), rtol=1e-3)


def test_builders_are_differentiable_in_their_arguments(x64):
    def entries(x):
        motion = constant_velocity(x[0], x[1], times=jnp.cumsum(x[:3]))
        model = motion + local_linear_trend(x[2], x[3], x[4]) + autoregression(x[5:7], x[7])
        return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(model + seasonal(3, x[8]))])

    x, direction = np.arange(1.0, 10.0) / 10, np.cos(np.arange(9.0))
    both = jax.jit(lambda x: jax.jvp(entries, (x,), (direction,)))
    differences = (both(x + 1e-6 * direction)[0] - both(x - 1e-6 * direction)[0]) / 2e-6
    assert_allclose(both(x)[1], differences, atol=1e-8)
    assert np.isnan(both(x * np.where(np.arange(9) == 4, -1, 1))[0]).any()  # though the sum is positive


def test_a_plain_fit_refuses_traced_times():
    with pytest.raises(ValueError, match=r"jaxinf\.Parameterized"):
        jax.jit(lambda times: ji.fit(constant_velocity(1.0, 1.0, times=times), [1, 2, 4]))(jnp.arange(3.0))


def test_bad_arguments_are_named():
    level = local_level(1, 1)
    for message, call in {
        "slope_variance is negative": lambda: local_linear_trend(1, -1, 1),
        r"level_variance has shape \(2,\)": lambda: local_level([1, 2], 1),
        "not whole": lambda: seasonal(7.5, 1),
        "has only 3": lambda: seasonal(7, 1, harmonics=4),
        "period is 1": lambda: seasonal(1, 1),
        "coefficients has shape": lambda: autoregression([], 1),
        r"times decreases.*\[1\]": lambda: constant_velocity(1, 1, times=[0, 2, 1]),
        "dimensions is 3": lambda: constant_velocity([1, 2], 1, dimensions=3),
        "1 and 2 observed": lambda: level + constant_velocity(1, 1, dimensions=2),
        "add first": lambda: level + dataclasses.replace(level, initial=ji.Gaussian(0, 1)),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
