"""The form to differentiate under a diffuse start: de Jong's augmentation of `jaxinf.kalman.tangent`.

Given the flat sources δ the model is proper, and its innovations and means are linear in δ. Least squares
gives the posterior of δ. Unlike the filter that computes the values, this does not depend on which
observation first determines a source, so it is also right in directions that change that.

Reference: de Jong, The diffuse Kalman filter, Annals of Statistics 19 (1991).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxinf._core.maths import divide_or_zero, einsum, matmul, sqrt_or_zero
from jaxinf.gaussian import Gaussian
from jaxinf.kalman.model import LinearGaussianSSM, Problem, in_force, split_by_time
from jaxinf.kalman.tangent import (
    Guide,
    Step,
    filter_steps,
    filtered_moments,
    smoothed_moments,
    total_log_likelihood,
)


class _Regression(NamedTuple):
    """The innovations are `steps.innovation + design δ`, and the means `moments[0] + response δ`."""

    steps: Step
    moments: Any
    design: Array
    response: Array
    scales: Array  # of δ


class _Basis(NamedTuple):
    """Coordinates z for δ, of which the k-th is determined by the k-th observation that determines any."""

    directions: Array  # δ = Σ directions[k] (mixing z)[k], where the sum ends at the number determined
    mixing: Array
    row_space: Array  # orthonormal rows, of which the first k span what the first k observations see
    log_volume: Array  # of z, for a unit volume of the part of δ that is determined


def log_likelihood(problem: Problem, guide: Guide) -> Array:
    """The log-likelihood, up to a constant."""
    fit = _regression(problem, guide, False, lambda steps: (steps.mean[:0],))
    basis = _basis(fit, guide)
    shift, _, log_determinant = _posterior(basis, *(term.sum(0) for term in _terms(fit, basis, guide)))
    fitted = fit.steps._replace(innovation=fit.steps.innovation + matmul(fit.design, shift))
    return total_log_likelihood(fitted) - log_determinant / 2 - basis.log_volume


def filtered(problem: Problem, guide: Guide) -> tuple[Array, Array]:
    """The filtered means and covariances. Those of undetermined coordinates are finite and arbitrary."""
    fit = _regression(problem, guide, True, filtered_moments)
    basis = _basis(fit, guide)
    sums = (jnp.cumsum(term, 0) for term in _terms(fit, basis, guide))
    shifts, roots, _ = jax.vmap(_posterior, (None, 0, 0, 0))(basis, *sums)
    (means, covs), spread = fit.moments, einsum("tiq,tqk->tik", fit.response, roots)
    return means + einsum("tiq,tq->ti", fit.response, shifts), covs + _between(spread, spread)


def smoothed(problem: Problem, guide: Guide) -> tuple[Array, Array, Array]:
    """The smoothed means, covariances and lag-one covariances."""
    fit = _regression(problem, guide, True, smoothed_moments)
    basis = _basis(fit, guide)
    shift, root, _ = _posterior(basis, *(term.sum(0) for term in _terms(fit, basis, guide)))
    (means, covs, lag_one), spread = fit.moments, matmul(fit.response, root)
    means += matmul(fit.response, shift)
    return means, covs + _between(spread, spread), lag_one + _between(spread[1:], spread[:-1])


def _between(left: Array, right: Array) -> Array:
    return einsum("tik,tjk->tij", left, right)


def _regression(
    problem: Problem, guide: Guide, forecasts: bool, moments: Callable[[Step], Any]
) -> _Regression:
    flat, (initial, transition, emission) = lax.stop_gradient(problem.flat), vars(problem.model).values()
    assert flat is not None
    # Noise along a flat direction changes nothing, and with some no sensor is an exact constraint on δ.
    # Its size affects rounding alone.
    constant, by_step = split_by_time(lax.stop_gradient(problem))
    noise = in_force(constant, jax.tree.map(lambda leaf: leaf[0], by_step))[0].cov
    variances = matmul(guide.smoothed[0] + jnp.diag(noise), flat**2)
    variances = jnp.where(variances > 0, variances, 1)
    cov = initial.cov + matmul(flat * variances[None], flat.T)

    def given(shift: Array) -> tuple[Any, Any]:
        model = LinearGaussianSSM(Gaussian(initial.mean + matmul(flat, shift), cov), transition, emission)
        steps = filter_steps(problem._replace(model=model, flat=None), guide, forecasts)
        values = moments(steps)
        return (steps.innovation, values[0]), (steps, values)

    (design, response), (steps, values) = jax.jacfwd(given, has_aux=True)(jnp.zeros_like(variances))
    return _Regression(steps, values, design, response, jnp.sqrt(variances))


def _basis(fit: _Regression, guide: Guide) -> _Basis:
    assert guide.spends is not None
    count, spends = len(fit.scales), guide.spends.ravel()
    used = jnp.arange(count) < spends.sum()
    rows = jnp.where(used[:, None], fit.design.reshape(-1, count)[jnp.nonzero(spends, size=count)], 0)
    # In the units of δ the rows may be all but parallel. Those units matter only if some of it stays flat.
    both = jnp.stack([rows * fit.scales[None], rows])
    (scaled, plain), (lower, plain_lower) = jax.vmap(_orthonormalized)(both)
    log_volume = jnp.log(jnp.where(used.all(), jnp.diag(lower) / fit.scales, jnp.diag(plain_lower))).sum()
    mixing = solve_triangular(lower, jnp.eye(count, dtype=rows.dtype), lower=True)
    return _Basis(scaled * fit.scales[None], mixing, plain, log_volume)


def _orthonormalized(rows: Array) -> tuple[Array, Array]:
    """Q and L with rows = L Q. A row of zeros has a zero row in Q, and a one on the diagonal of L."""

    def add(found: Array, k: Array) -> tuple[Array, Array]:
        row = lax.fori_loop(0, 2, lambda _, row: row - matmul(matmul(found, row), found), rows[k])
        length = sqrt_or_zero(matmul(row, row))
        return found.at[k].set(divide_or_zero(row, length)), jnp.where(length == 0, 1, length)

    found, lengths = lax.scan(add, jnp.zeros_like(rows), jnp.arange(len(rows)))
    return found, jnp.tril(matmul(rows, found.T), -1) + jnp.diag(lengths)


def _terms(fit: _Regression, basis: _Basis, guide: Guide) -> tuple[Array, Array, Array]:
    """Each step's part of the normal equations in z, and of their rank."""
    assert guide.spends is not None
    design = matmul(matmul(fit.design, basis.directions.T), basis.mixing)
    weighted = design * fit.steps.precisions[..., None]
    information = einsum("tji,tjk->tik", weighted, design)
    return information, -einsum("tji,tj->ti", weighted, fit.steps.innovation), guide.spends.sum(1)


def _posterior(basis: _Basis, information: Array, pull: Array, rank: Array) -> tuple[Array, Array, Array]:
    """The shortest best δ, a root of its covariance, and the log-determinant of the information in z."""
    used, identity = jnp.arange(len(pull)) < rank, jnp.eye(len(pull), dtype=pull.dtype)
    lower = jnp.linalg.cholesky(jnp.where(used[:, None] & used[None], information, identity))
    whiten = jnp.where(used[:, None], solve_triangular(lower, identity, lower=True), 0)
    directions, row_space = (
        jnp.where(used[:, None], rows, 0) for rows in (basis.directions, basis.row_space)
    )
    root = matmul(directions.T, matmul(basis.mixing, whiten.T))
    shift = matmul(root, matmul(whiten, pull))
    shift = jnp.where(used.all(), shift, matmul(matmul(row_space, shift), row_space))
    return shift, root, 2 * jnp.log(jnp.diag(lower)).sum()
