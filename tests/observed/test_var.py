"""Autoregressions, against the dense joint Gaussian and least squares."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag, solve_discrete_lyapunov
from scipy.optimize import minimize
from scipy.signal import lfilter
from scipy.stats import multivariate_normal

import jaxinf as ji

RNG = np.random.default_rng(0)
MODEL = ji.VAR(
    np.array([[[0.5, 0.2], [-0.1, 0.3]], [[0.1, 0.0], [0.2, -0.4]]]),
    np.array([[1.0, 0.3], [0.3, 0.5]]),
    np.array([1.0, -2.0]),
    np.array([[0.5], [1.5]]),
)
START = ji.VAR(np.zeros((2, 2, 2)), np.eye(2), np.zeros(2), np.zeros((2, 1)))
FIRST = ji.Gaussian(np.array([1.0, 2.0, 3.0, 4.0]), np.diag([1.0, 2.0, 3.0, 4.0]) + 0.5)
STEPS, AHEAD = 40, 3
FUTURE_INPUTS = RNG.normal(size=(STEPS + AHEAD, 1)) + 2
INPUTS = FUTURE_INPUTS[:STEPS]


def starting(initial, model=MODEL):
    return dataclasses.replace(model, initial=initial)


def joint(model, inputs):
    """The mean and covariance of the flattened series. A model without a start gets an arbitrary one."""
    (first, second), steps = np.asarray(model.coefficients), len(inputs)
    shifts, initial = (
        np.asarray(model.bias) + inputs @ np.asarray(model.input_matrix).T,
        model.initial or FIRST,
    )
    if isinstance(initial, ji.Stationary):
        moves = np.block([[np.zeros((2, 2)), np.eye(2)], [second, first]])
        cov = solve_discrete_lyapunov(moves, block_diag(np.zeros((2, 2)), model.cov))
        initial = ji.Gaussian(np.tile(np.linalg.solve(np.eye(2) - first - second, shifts[0]), 2), cov)
    lagged = np.kron(np.eye(steps, k=-1), first) + np.kron(np.eye(steps, k=-2), second)
    lagged[:4] = 0
    mixing = np.linalg.inv(np.eye(2 * steps) - lagged)
    noise = block_diag(initial.cov, *[model.cov] * (steps - 2))
    return mixing @ np.append(initial.mean, shifts[2:]), mixing @ noise @ mixing.T


def dense(model, series, conditioned=0):
    mean, cov = joint(model, INPUTS)

    def up_to(steps):
        seen = np.flatnonzero(~np.isnan(series[:steps].ravel()))
        return multivariate_normal.logpdf(series.ravel()[seen], mean[seen], cov[np.ix_(seen, seen)])

    return up_to(STEPS) - (up_to(conditioned) if conditioned else 0)


def dense_slopes(model, series, conditioned):
    """Finite differences in every parameter."""
    slopes = []
    for name in "coefficients", "cov", "bias", "input_matrix":
        value = np.asarray(getattr(model, name))
        for step in 1e-6 * np.eye(value.size).reshape(-1, *value.shape):
            step = (step + step.T) / 2 if name == "cov" else step
            ends = [dataclasses.replace(model, **{name: value + sign * step}) for sign in (1, -1)]
            slopes.append((dense(ends[0], series, conditioned) - dense(ends[1], series, conditioned)) / 2e-6)
    return np.array(slopes)


def regression(*pairs):
    rows = [np.column_stack([y[1:-1], y[:-2], np.ones(len(y) - 2), u[2:], y[2:]]) for y, u in pairs]
    return np.split(np.concatenate(rows), [6], 1)


def weights(model):
    return np.column_stack([*model.coefficients, model.bias, model.input_matrix])


WHOLE = RNG.multivariate_normal(*joint(MODEL, INPUTS), method="cholesky").reshape(STEPS, 2)
GAPPY = WHOLE.copy()
GAPPY[[1, 7, 8, 20, 20, 39], [0, 1, 0, 0, 1, 1]] = np.nan


@pytest.mark.parametrize(
    "initial, series, conditioned", [(None, WHOLE, 2), (ji.Stationary(), WHOLE, 0), (FIRST, GAPPY, 0)]
)
def test_the_likelihood_is_that_of_the_joint_gaussian(x64, initial, series, conditioned):
    model = starting(initial)
    assert_allclose(ji.log_likelihood(model, series, inputs=INPUTS), dense(model, series, conditioned), 1e-10)


def test_a_fit_with_gaps_ends_where_the_dense_likelihood_is_level(x64):
    fit = ji.fit(starting(ji.Stationary(), START), GAPPY, inputs=INPUTS)
    assert fit.success and fit.free_parameters == 15
    assert_allclose(fit.log_likelihood, dense(fit.model, GAPPY), 1e-10)
    assert_allclose(dense_slopes(fit.model, GAPPY, 0), 0, atol=1e-3)


def test_traced_data_take_either_route_and_fail_alone(x64):
    of_series = jax.jit(jax.value_and_grad(lambda model, ys: ji.log_likelihood(model, ys, inputs=INPUTS)))
    for series, conditioned in (WHOLE, 2), (GAPPY, 4):
        value, gradient = of_series(MODEL, series)
        assert_allclose(value, dense(MODEL, series, conditioned))
        slopes = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(gradient)])
        assert_allclose(slopes, dense_slopes(MODEL, series, conditioned), rtol=1e-5, atol=1e-5)
    value, gradient = of_series(dataclasses.replace(MODEL, cov=-MODEL.cov), WHOLE)
    assert np.isnan(value) and not any(leaf.any() for leaf in jax.tree.leaves(gradient))


@pytest.mark.parametrize("series", [WHOLE, GAPPY])
def test_a_forecast_conditions_the_joint_gaussian(x64, series):
    mean, cov = joint(MODEL, FUTURE_INPUTS)
    seen, later = np.flatnonzero(~np.isnan(series.ravel())), slice(2 * STEPS, None)
    gain = np.linalg.solve(cov[np.ix_(seen, seen)], cov[seen, later]).T
    ahead = ji.forecast(MODEL, series, AHEAD, inputs=FUTURE_INPUTS)
    assert_allclose(ahead.observation_mean.ravel(), mean[later] + gain @ (series.ravel()[seen] - mean[seen]))
    left = (cov[later, later] - gain @ cov[seen, later]).reshape(AHEAD, 2, AHEAD, 2)
    assert_allclose(ahead.observation_cov, np.einsum("titj->tij", left))


def test_several_sequences_are_one_least_squares_problem(x64):
    pairs = [(WHOLE[a:b], INPUTS[a:b].copy()) for a, b in ((0, 25), (25, 39))]
    pairs[0][1][:2] = np.nan  # as lagged inputs are
    data = ji.Sequences([y for y, _ in pairs] + [WHOLE[39:]], inputs=[u for _, u in pairs] + [INPUTS[39:]])
    fit, (design, targets) = ji.fit(START, data), regression(*pairs)
    solution = np.linalg.lstsq(design, targets)[0]
    assert fit.success and fit.iterations <= 2
    assert_allclose(weights(fit.model), solution.T)
    assert_allclose(fit.model.cov, np.cov((targets - design @ solution).T, bias=True))


def test_a_prior_with_fixed_and_tied_entries_is_constrained_ridge_regression(x64):
    held = np.zeros((2, 2, 2), bool)
    held[:, 0, 1] = True  # the second series does not help to predict the first
    prior = {"coefficients": ji.priors.NormalInverseWishart(0.0, 5.0, 4.0, 2.0)}
    fit = ji.fit(
        START, WHOLE, inputs=INPUTS, prior=prior, fixed={"coefficients": held}, tied={"bias": [0, 0]}
    )
    assert fit.success and fit.model.bias[0] == fit.model.bias[1] and not fit.model.coefficients[held].any()
    (design, targets), found = regression((WHOLE, INPUTS)), weights(fit.model)
    left = targets - design @ found.T
    slopes = np.linalg.solve(fit.model.cov, left.T @ design - 5 * found)
    assert_allclose([*slopes[0, [0, 2, 5]], *slopes[1, [0, 1, 2, 3, 5]], slopes[:, 4].sum()], 0, atol=1e-3)
    squares = left.T @ left + 5 * found @ found.T + 2 * np.eye(2)
    assert_allclose(fit.model.cov, squares / (len(design) + 6 + 4 + 3), rtol=1e-5)


@pytest.mark.parametrize("level, unit", [(1e5, 1.0), (0.0, 1e-10), (-3e4, 1e10)])
def test_float32_is_accurate_far_from_the_origin_and_in_any_units(level, unit):
    series = np.float32(
        unit * (level + lfilter([1], [1, -0.6, -0.3], np.random.default_rng(1).normal(size=2000)))
    )
    fit, y = ji.fit(ji.VAR([0.0, 0.0], 1.0, 0.0), series), np.float64(series) / unit
    design = np.column_stack([y[1:-1] - level, y[:-2] - level, np.ones(len(y) - 2)])
    solution, squares = np.linalg.lstsq(design, y[2:] - level)[:2]
    assert fit.success
    assert_allclose(fit.model.coefficients, solution[:2], atol=1e-5)
    assert_allclose(fit.model.cov, unit**2 * squares[0] / len(design), rtol=1e-4)
    (first, second), cov, bias = (np.float64(leaf) for leaf in jax.tree.leaves(fit.model))
    residuals = unit * (y[2:] - first * y[1:-1] - second * y[:-2]) - bias
    assert_allclose(fit.log_likelihood, multivariate_normal.logpdf(residuals, 0, cov).sum(), rtol=1e-6)


def test_an_exact_fit_is_reported():
    for series in np.full(2000, 3.0), np.zeros(2000), np.sin(np.arange(2000) / 3):
        fit = ji.fit(ji.VAR([0.0, 0.0], 1.0, 0.0), np.float32(series))
        assert fit.status == ji.Status.COLLAPSED and 0 < fit.model.cov < 1e-10


@pytest.mark.parametrize("level, unit", [(0, 1), (1e4, 1), (30, 1e6)])
def test_the_stationary_fit_stays_stable_where_least_squares_does_not(x64, level, unit):
    y = 1.05 ** np.arange(60) + np.random.default_rng(2).normal(size=60) / 10

    def cost(x):
        slope, variance, mean = np.tanh(x[0]), np.exp(x[1]), x[2]
        errors = np.append((y[0] - mean) * np.sqrt(1 - slope**2), y[1:] - mean - slope * (y[:-1] - mean))
        return -multivariate_normal.logpdf(errors, 0, variance).sum() - np.log(1 - slope**2) / 2

    best = minimize(cost, [2.0, 0.0, 5.0], method="Nelder-Mead", options={"xatol": 1e-9, "fatol": 1e-12})
    fit = ji.fit(ji.VAR(0.0, 1.0, 0.0, initial=ji.Stationary()), unit * (y + level))
    assert fit.success
    assert_allclose(fit.log_likelihood + len(y) * np.log(unit), -best.fun, atol=1e-6)


def test_samples_have_the_joint_moments():
    keys, inputs = jax.random.split(jax.random.key(0), 20_000), INPUTS[:4]
    drawn = jax.vmap(lambda key: ji.sample(key, MODEL, 4, inputs=inputs).observations)(keys)
    mean, cov = joint(starting(ji.Stationary()), inputs)
    white = np.linalg.solve(np.linalg.cholesky(cov), (np.reshape(drawn, (-1, 8)) - mean[None]).T)
    assert_allclose(white.mean(1), 0, atol=0.03)
    assert_allclose(np.cov(white), np.eye(8), atol=0.04)


def test_bad_arguments_are_named(x64):
    def of(series=WHOLE, inputs=INPUTS, **changes):
        return ji.log_likelihood(dataclasses.replace(MODEL, **changes), series, inputs=inputs)

    for message, call in {
        "cov is singular": lambda: of(cov=np.ones((2, 2))),
        "bias has a NaN": lambda: of(bias=jnp.full(2, jnp.nan)),
        "infinite value: mark": lambda: of(np.where(np.isnan(GAPPY), np.inf, WHOLE)),
        "inputs has a NaN": lambda: of(inputs=GAPPY[:, :1]),
        "no stationary distribution": lambda: of(
            coefficients=3 * MODEL.coefficients, initial=ji.Stationary()
        ),
        "inputs is missing": lambda: of(inputs=None),
        r"coefficients has shape \(3,\)": lambda: of(coefficients=[1, 2, 3]),
        r"observations has shape \(40,\)": lambda: of(WHOLE[:, 0]),
        "and the forecast 3": lambda: ji.forecast(MODEL, WHOLE, 3, inputs=INPUTS),
        "no step after the first 2": lambda: ji.fit(MODEL, WHOLE[:2], inputs=INPUTS[:2]),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
