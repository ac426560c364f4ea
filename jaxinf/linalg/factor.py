"""Covariances as W diag(d) Wᵀ: positive semidefinite by construction, and free of square roots."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxinf._core.loop import at, put
from jaxinf._core.maths import divide_or_zero
from jaxinf.linalg.matrix import SMALL, diagonal, outer, product, symmetric_part

# Unrolled pivots run in two thirds of the time, and each adds 30 ms of compilation.
MOST_UNROLLED_PIVOTS = 10


class Factor(NamedTuple):
    """The covariance of `loadings @ u`, where the entries of u are independent with these `variances`."""

    loadings: Float[Array, "size sources"]
    variances: Float[Array, " sources"]

    def cov(self) -> Float[Array, "size size"]:
        """The covariance itself, exactly symmetric."""
        full = product(self.loadings * self.variances[None], self.loadings.T)
        return jnp.where(np.tri(len(full), dtype=bool), full, full.T)

    def diagonal(self) -> Float[Array, " size"]:
        """The diagonal of the covariance."""
        return (self.loadings * self.variances[None] * self.loadings).sum(1)

    def mapped(self, matrix: Float[Array, "rows size"]) -> "Factor":
        """The factor of `matrix @ x`."""
        return Factor(product(matrix, self.loadings), self.variances)

    def plus(self, other: "Factor") -> "Factor":
        """The factor of a sum of independent variables."""
        loadings = jnp.concatenate([self.loadings, other.loadings], axis=1)
        return Factor(loadings, jnp.concatenate([self.variances, other.variances]))


def rounding_level(dtype: np.dtype) -> float:
    """The relative difference below which two iterates of a recursion count as the same."""
    return float(jnp.finfo(dtype).eps) ** 0.8


def same_to_rounding(a: Factor, b: Factor) -> Bool[Array, ""]:
    """Whether two triangular factors agree, each entry relative to the variance that it contributes to."""
    level = rounding_level(a.variances.dtype)
    deviations = jnp.sqrt(a.variances)
    scale = deviations[:, None] + jnp.abs(a.loadings) * deviations[None]
    same_loadings = jnp.abs(a.loadings - b.loadings) * deviations[None] <= level * scale
    return jnp.all(same_loadings & (jnp.abs(a.variances - b.variances) <= level * a.variances)[None])


@jax.jit
def factorize(cov: Float[Array, "size size"]) -> tuple[Factor, Bool[Array, ""]]:
    """A square factor of a covariance that may be singular, and whether it was a covariance at all.

    LDLᵀ with pivots chosen by the share of a variance that is still unexplained, which has no units
    (Higham, Accuracy and Stability of Numerical Algorithms, section 10.3).
    """
    size, eps = len(cov), jnp.finfo(cov.dtype).eps
    variances = diagonal(cov)
    if size == 1:
        return Factor(jnp.ones_like(cov), variances), (variances[0] >= 0) & (variances[0] < jnp.inf)
    indices = np.arange(size, dtype=np.int32)

    def eliminate(j: Array, partial: tuple[Array, Factor]) -> tuple[Array, Factor]:
        rest, (columns, pivots) = partial
        share = lax.stop_gradient(divide_or_zero(diagonal(rest), variances))
        # The first pivot that is good enough, not the best, so that ties do not make samples jump.
        k = jnp.where(share >= share.max() / 8, indices, size - 1).min()
        row = jnp.where(at(share, k) > size * eps, at(rest, k), 0)
        column = divide_or_zero(row, at(row, k))
        return rest - outer(column, row), Factor(put(columns, j, column), put(pivots, j, at(row, k)))

    empty = Factor(jnp.zeros_like(cov), jnp.zeros_like(variances))
    rest, (columns, pivots) = lax.fori_loop(0, size, eliminate, (symmetric_part(cov), empty))

    # The slack admits a singular covariance that was rounded to float32, and a finite-difference step.
    scale = outer(jnp.sqrt(variances), jnp.sqrt(variances))
    semidefinite = jnp.abs(rest) <= max(1e-5, 1e3 * eps) * scale
    symmetric = jnp.abs(cov - cov.T) <= 1e-2 * scale
    return Factor(columns.T, pivots), jnp.all(semidefinite & symmetric & jnp.isfinite(cov))


def triangularize(factor: Factor, floors: Float[Array, " size"] | None = None) -> Factor:
    """The same covariance as L diag(d) Lᵀ with L unit lower triangular.

    d[i] is the variance of coordinate i given those before it. If that is at most `floors[i]` it becomes
    zero, with a zero column below it. This is Thornton's weighted modified Gram-Schmidt (Bierman,
    Factorization Methods for Discrete Sequential Estimation, chapter VI).
    """
    size, limits = len(factor.loadings), jnp.finfo(factor.variances.dtype)
    # Below this, some terms of a sum of squares have underflowed and the rest no longer add up to it.
    underflow = jnp.full(size, limits.tiny / limits.eps, limits.dtype)
    floors = underflow if floors is None else jnp.maximum(floors, underflow)
    if size <= MOST_UNROLLED_PIVOTS:
        return _unrolled(factor, floors)
    if max(factor.loadings.shape) <= 3 * SMALL and size <= 3 * SMALL:
        return _looped(factor, floors)
    return lax.platform_dependent(factor, floors, cpu=_householder, default=_looped)


def _regress(rows: Array, pivot: Array, variances: Array, place: Array | int, floor: Array) -> Factor:
    """The coefficient of each row on the row `pivot`, which is at `place`, and the pivot's variance."""
    covariances = (rows * (pivot * variances)[None]).sum(1)
    variance = at(covariances, place)
    negligible = variance <= floor
    return Factor(covariances * jnp.where(negligible, 0, 1 / variance), jnp.where(negligible, 0, variance))


def _unit_lower(columns: Array) -> Array:
    size = len(columns)
    return jnp.where(np.tri(size, k=-1, dtype=bool), columns.T, np.eye(size, dtype=columns.dtype))


def _unrolled(factor: Factor, floors: Array) -> Factor:
    rows, columns, pivots = factor.loadings, [], []
    for j in range(len(rows)):
        column, pivot = _regress(rows, rows[0], factor.variances, 0, floors[j])
        rows = rows[1:] - outer(column[1:], rows[0])
        columns.append(jnp.pad(column, (j, 0)))
        pivots.append(pivot)
    return Factor(_unit_lower(jnp.stack(columns)), jnp.stack(pivots))


def _looped(factor: Factor, floors: Array) -> Factor:
    def project(j: Array, partial: tuple[Array, Factor]) -> tuple[Array, Factor]:
        rows, (columns, pivots) = partial
        column, pivot = _regress(rows, at(rows, j), factor.variances, j, at(floors, j))
        return rows - outer(column, at(rows, j)), Factor(put(columns, j, column), put(pivots, j, pivot))

    size = len(floors)
    empty = Factor(jnp.zeros((size, size), floors.dtype), jnp.zeros_like(floors))
    _, (columns, pivots) = lax.fori_loop(0, size, project, (factor.loadings, empty))
    return Factor(_unit_lower(columns), pivots)


def _householder(factor: Factor, floors: Array) -> Factor:
    # QR under a block of zeros is modified Gram-Schmidt, rounding errors included (Björck and Paige, 1992).
    # Without the zeros, a small variance is lost beside a large one, and a zero pivot keeps its column.
    size = len(floors)
    roots = factor.loadings * jnp.sqrt(factor.variances)[None]
    upper = jnp.linalg.qr(jnp.pad(roots, ((0, 0), (size, 0))).T, mode="r")
    deviations = diagonal(upper)
    result = Factor(_unit_lower(divide_or_zero(upper, deviations[:, None])), deviations**2)
    pivoted_on_noise = jnp.any((deviations != 0) & (result.variances <= floors))
    return lax.cond(pivoted_on_noise, functools.partial(_looped, factor, floors), lambda: result)
