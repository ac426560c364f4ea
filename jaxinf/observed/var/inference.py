"""Likelihoods and statistics: by regression, or with gaps by the Kalman engine.

Everything is measured from the means of the series and of its inputs, so that a high level costs no
digits. Statistics are the moments of (state, one, inputs, residual).
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxinf import kalman
from jaxinf._core import lapack
from jaxinf._core.maths import divide_or_zero, einsum
from jaxinf._core.starts import Stationary
from jaxinf.gaussian import Gaussian, LinearGaussian
from jaxinf.kalman.model import mean_given, up_to_last
from jaxinf.learning.moments import Moments, moments_of, pooled
from jaxinf.linalg.matrix import diagonal, outer, symmetric_part
from jaxinf.linear.compensated import excess
from jaxinf.observed.var.model import VAR, companion, first_state, lags_of, state_inputs, weights_of


class Centred(NamedTuple):
    """A model, which has a bias, and its data. `origin` is what was taken from each regressor."""

    model: VAR
    series: Float[Array, "time size"]
    inputs: Array | None
    origin: Float[Array, " regressor"]


def centred(model: VAR, series: Array, inputs: Array | None) -> Centred:
    """The same problem near the origin. Inputs that nothing reads may be NaN."""
    order, size, _ = model.coefficients.shape
    level = _mean(series)
    levels = [jnp.tile(level, order), jnp.ones(1, level.dtype)]
    if inputs is not None:
        inputs = jnp.where(used_inputs(model, series, len(inputs))[:, None], inputs, jnp.nan)
        levels.append(_mean(inputs))
        inputs = jnp.where(jnp.isnan(inputs), 0, inputs - levels[-1][None])
    if model.bias is None:
        model = dataclasses.replace(model, bias=jnp.zeros_like(level))
    origin, initial = jnp.concatenate(levels), model.initial
    if isinstance(initial, Gaussian):
        initial = Gaussian(initial.mean - levels[0], initial.cov)
    model = dataclasses.replace(model, bias=excess(weights_of(model), origin, level), initial=initial)
    return Centred(model, series - level[None], inputs, origin.at[order * size].set(0))


def used_inputs(model: VAR, series: Array, count: int) -> Array:
    """Which of `count` steps' inputs matter. Steps beyond the series are forecast."""
    lags, steps = lags_of(model), jnp.arange(count, dtype=jnp.int32)
    within = jnp.ones(count, bool) if count > len(series) else up_to_last(~jnp.isnan(series))
    used = within & (steps >= lags.start(series) + lags.order)
    return used | (steps == 0) if isinstance(model.initial, Stationary) else used


def _mean(values: Array) -> Array:
    seen = ~jnp.isnan(values)
    shares = divide_or_zero(1, seen.sum(0).astype(values.dtype))
    return lax.stop_gradient((jnp.where(seen, values, 0) * shares[None]).sum(0))


def as_state_space(model: VAR, series: Array, inputs: Array | None) -> tuple[Any, Array, Array | None]:
    """A linear-Gaussian model, its observations and its inputs. Its first state is the first values."""
    lags, size, transition = lags_of(model), series.shape[1], companion(model)
    n, dtype = len(transition.matrix), series.dtype
    inputs = None if inputs is None else state_inputs(lags.from_start(series, inputs, 0), lags.order)
    series = lags.from_start(series, series)
    first, rest = series[: lags.order][::-1].ravel(), series[lags.order :]
    if lags.conditioned:
        initial: Any = Gaussian(jnp.where(jnp.isnan(first), 0, first), jnp.zeros((n, n), dtype))
        first = jnp.full(size, jnp.nan, dtype)
    else:
        initial, rest = first_state(model), jnp.pad(rest, ((0, 0), (0, n - size)), constant_values=jnp.nan)
    emission = LinearGaussian(jnp.eye(len(first), n, dtype=dtype), jnp.zeros((len(first), len(first)), dtype))
    return (
        kalman.LinearGaussianSSM(initial, transition, emission),
        jnp.concatenate([first[None], rest]),
        inputs,
    )


def filtered_log_likelihood(model: VAR, series: Array, inputs: Array | None) -> Array:
    """For any series."""
    hidden, observations, inputs = as_state_space(model, series, inputs)
    return kalman.log_likelihood(hidden, observations, inputs=inputs)


def _of_start(model: VAR, series: Array, inputs: Array | None) -> Array:
    order = len(model.coefficients)
    if model.initial is None:
        return jnp.zeros((), series.dtype)
    return filtered_log_likelihood(model, series[:order], None if inputs is None else inputs[:order])


def _regressed(model: VAR, series: Array, inputs: Array | None) -> tuple[Array, Array, Array, Array]:
    """The log-likelihood of the steps that are seen whole, and their regressors, residuals and weights."""
    lags = lags_of(model)
    used, (targets, *lagged) = lags.usable(series), lags.lagged(jnp.where(jnp.isnan(series), 0, series))
    regressors = _regressors(jnp.concatenate(lagged, 1), None if inputs is None else inputs[lags.order :])
    residuals = jnp.where(used[:, None], targets - einsum("ta,ia->ti", regressors, weights_of(model)), 0)
    root, size = lapack.cholesky(model.cov), len(model.cov)
    whiten = lapack.solve_triangular(root, jnp.eye(size, dtype=root.dtype), lower=True)
    each = jnp.log(diagonal(root)).sum() + size * math.log(math.tau) / 2
    value = -used.sum().astype(root.dtype) * each - (einsum("ti,ji->tj", residuals, whiten) ** 2).sum() / 2
    return value, regressors, residuals, used.astype(root.dtype)


def _regressors(states: Array, inputs: Array | None) -> Array:
    return jnp.concatenate([states, jnp.ones_like(states[:, :1]), *([] if inputs is None else [inputs])], 1)


def closed_log_likelihood(model: VAR, series: Array, inputs: Array | None) -> Array:
    """For a series without gaps."""
    return _of_start(model, series, inputs) + _regressed(model, series, inputs)[0]


def closed_statistics(model: VAR, series: Array, inputs: Array | None) -> tuple[Array, Moments]:
    """The log-likelihood and the statistics of a series without gaps."""
    value, regressors, residuals, used = _regressed(model, series, inputs)
    moments = moments_of(jnp.concatenate([regressors, residuals], 1), used)
    if not isinstance(model.initial, Stationary):
        return value + _of_start(model, series, inputs), moments
    of_start, score = jax.value_and_grad(_of_start)(model, series, inputs)
    n, count = model.coefficients[..., 0].size, regressors.shape[1]
    centre = jnp.eye(count, dtype=value.dtype)[n]
    more = _from_score(Moments(_start_weight(model, series), centre, 0 * outer(centre, centre)), model, score)
    return value + of_start, pooled(jax.tree.map(lambda *both: jnp.stack(both), moments, more))


def smoothed_statistics(model: VAR, series: Array, inputs: Array | None) -> tuple[Array, Moments]:
    """The log-likelihood and the expected statistics of any series."""
    value, score = jax.value_and_grad(filtered_log_likelihood)(model, series, inputs)
    hidden, observations, inputs = as_state_space(model, series, inputs)
    posterior = kalman.smooth(hidden, observations, inputs=inputs)
    used = up_to_last(~jnp.isnan(observations))[1:]
    weights = used.astype(value.dtype)
    if isinstance(model.initial, Stationary):
        weights = weights.at[0].add(_start_weight(model, series))
    regressors = _regressors(posterior.mean[:-1], None if inputs is None else inputs[1:])
    weight, mean, scatter = moments_of(regressors, weights)
    spread = jnp.where(used[:, None, None], posterior.cov[:-1], 0).sum(0)
    scatter += jnp.pad(spread, (0, len(scatter) - len(spread)))
    return value, _from_score(Moments(weight, mean, scatter), model, score)


def _start_weight(model: VAR, series: Array) -> Array:
    return jnp.where(jnp.isnan(series).all(), 0, len(model.coefficients)).astype(series.dtype)


def _from_score(regressors: Moments, model: VAR, score: VAR) -> Moments:
    """The statistics with these regressors whose regression has this gradient.

    They are the expected ones, by Fisher's identity. A stationary start is no regression, but with its
    gradient among them the M-step still climbs, and stops only where the exact likelihood is level.
    """
    (weight, mean, scatter), cov = regressors, model.cov
    products = einsum("ij,ja->ia", cov, weights_of(score))
    total = einsum("ij,j->i", cov, score.bias)
    residual = divide_or_zero(total, weight)
    cross = products - outer(total, mean)
    squares = weight * cov + 2 * einsum("ia,ab,bj->ij", cov, score.cov, cov) - outer(total, residual)
    scatter = jnp.block([[scatter, cross.T], [cross, symmetric_part(squares)]])
    return Moments(weight, jnp.concatenate([mean, residual]), scatter)


def last_state(model: VAR, series: Array, inputs: Array | None) -> Gaussian:
    """The distribution of the state at the end of any series."""
    hidden, observations, inputs = as_state_space(model, series, inputs)
    posterior = kalman.filter(hidden, observations, inputs=inputs)
    last = len(observations) - 1 - lags_of(model).start(series)
    return Gaussian(posterior.mean[last], posterior.cov[last])


def values_ahead(model: VAR, state: Gaussian, inputs: Array | None, steps: int) -> Gaussian:
    """The distribution of each of the next values, given their inputs."""
    transition, size = companion(model), len(model.cov)

    def step(state: Gaussian, inputs: Array | None) -> tuple[Gaussian, Gaussian]:
        cov = einsum("ia,ab,jb->ij", transition.matrix, state.cov, transition.matrix) + transition.cov
        state = Gaussian(mean_given(transition, state.mean, inputs), symmetric_part(cov))
        return state, Gaussian(state.mean[:size], state.cov[:size, :size])

    return lax.scan(step, state, inputs, length=steps)[1]
