"""Triangular factors from wide ones, by Thornton's weighted modified Gram-Schmidt.

Reference: Bierman, Factorization Methods for Discrete Sequential Estimation, chapter VI.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.kernel import Function, fenced
from jaxinf._core.loop import at, put
from jaxinf._core.maths import divide_or_zero, einsum
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.matrix import diagonal, outer, padded, transposed, with_lanes

# An unrolled pivot runs in half the time of a looped one, and takes 15 ms to compile.
MOST_UNROLLED_PIVOTS = 12
# Forming the covariance costs a pivot as many digits as its variance shrinks by.
MOST_SHRINKAGE = 128


def triangularize(
    factor: Factor, floors: Float[Array, " pivots *lanes"], small: bool
) -> tuple[Factor, Factor]:
    """Regress each of the first coordinates on those before it, and the remaining ones on all of these.

    Returns the coefficients, as unit lower triangular loadings with the variance of each pivot given those
    before it, and the factor of what they leave unexplained in the remaining coordinates. There is one pivot
    for each floor, and a variance that is at most its floor becomes zero, with a zero column. Unless the
    factor is `small`, a CPU calls LAPACK.
    """
    size, pivots, limits = len(factor.loadings), len(floors), jnp.finfo(floors.dtype)
    # Below this, some terms of a sum of squares have underflowed and the rest no longer add up to it.
    floors = jnp.maximum(floors if small else padded(floors, (0, size - pivots)), limits.tiny / limits.eps)
    if small and pivots <= MOST_UNROLLED_PIVOTS:
        on_cpu, elsewhere = (functools.partial(_unrolled, wrap) for wrap in (fenced, lambda step: step))
        return lax.platform_dependent(factor, floors, cpu=on_cpu, default=elsewhere)
    if small:
        return _looped(factor, floors)

    lower, variances = lax.platform_dependent(
        factor, floors, cpu=_by_lapack, default=lambda *a: _looped(*a)[0]
    )
    first, rest = slice(pivots), slice(pivots, None)
    return Factor(lower[:, first], variances[first]), Factor(lower[rest, rest], variances[rest])


def _regress(rows: Array, variances: Array, floor: Array, pivot: Array | int = 0) -> tuple[Array, Array]:
    """The coefficient of each row on one of them, and the variance of that one."""
    covariances = (rows * (at(rows, pivot) * variances)[None]).sum(1)
    variance = at(covariances, pivot)
    negligible = variance <= floor
    return covariances * jnp.where(negligible, 0, 1 / variance)[None], jnp.where(negligible, 0, variance)


@jax.jit
def _regress_on_first(rows: Array, variances: Array, floors: Array) -> tuple[Array, Array]:
    return _regress(rows, variances, floors[len(floors) - len(rows)])


@jax.jit
def _without_first(rows: Array, column: Array) -> Array:
    return rows[1:] - outer(column[1:], rows[0])


def _unit_lower(lower: Array) -> Array:
    rows, columns = lower.shape[:2]
    below, identity = np.tri(rows, columns, -1, bool), np.eye(rows, columns, dtype=lower.dtype)
    return jnp.where(with_lanes(below, lower), lower, with_lanes(identity, lower))


def _unrolled(wrap: Callable[[Function], Function], factor: Factor, floors: Array) -> tuple[Factor, Factor]:
    rows, columns, pivots = factor.loadings, [], []
    for_each_row = padded(floors, (0, len(rows) - len(floors)))
    for j in range(len(floors)):
        column, pivot = wrap(_regress_on_first)(rows, factor.variances, for_each_row)
        rows = wrap(_without_first)(rows, column) if len(rows) > 1 else rows[1:]
        columns.append(padded(column, (j, 0)))
        pivots.append(pivot)
    return Factor(_unit_lower(jnp.stack(columns, 1)), jnp.stack(pivots)), Factor(rows, factor.variances)


def _looped(factor: Factor, floors: Array) -> tuple[Factor, Factor]:
    def project(j: Array, partial: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rows, columns, pivots = partial
        column, pivot = _regress(rows, factor.variances, at(floors, j), j)
        return rows - outer(column, at(rows, j)), put(columns, j, column), put(pivots, j, pivot)

    count, (size, _, *lanes) = len(floors), factor.loadings.shape
    first = factor.loadings, jnp.zeros((count, size, *lanes), floors.dtype), jnp.zeros_like(floors)
    rows, columns, pivots = lax.fori_loop(0, count, project, first)
    return Factor(_unit_lower(transposed(columns)), pivots), Factor(rows[count:], factor.variances)


def _by_lapack(factor: Factor, floors: Array) -> Factor:
    """The fastest of three methods that is accurate for this factor: Cholesky, Householder, Gram-Schmidt."""
    if floors.ndim > 1:
        lanes_first = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), (factor, floors))
        return jax.tree.map(
            lambda leaf: jnp.moveaxis(leaf, 0, -1), lax.map(lambda a: _by_lapack(*a), lanes_first)
        )

    roots = factor.loadings * jnp.sqrt(factor.variances)[None]
    cov = einsum("ik,jk->ij", roots, roots)
    variances = diagonal(cov)
    absent = variances == 0
    root = lax.linalg.cholesky(cov + jnp.diag(absent.astype(cov.dtype)), symmetrize_input=False)
    pivots = diagonal(root) ** 2
    accurate = jnp.all(absent | ((pivots * MOST_SHRINKAGE >= variances) & (pivots > floors)))

    def householder() -> Factor:
        # QR under a block of zeros is modified Gram-Schmidt, rounding errors included (Björck and Paige,
        # 1992). Without the zeros a small variance is lost beside a large one.
        root = jnp.linalg.qr(padded(roots, (0, 0), (len(floors), 0)).T, mode="r").T
        pivoted_on_noise = jnp.any((diagonal(root) != 0) & (diagonal(root) ** 2 <= floors))
        return lax.cond(
            pivoted_on_noise, lambda: _looped(factor, floors)[0], lambda: _from_root(root, absent)
        )

    return lax.cond(accurate, lambda: _from_root(root, absent), householder)


def _from_root(root: Array, absent: Array) -> Factor:
    deviations = diagonal(root)
    return Factor(
        _unit_lower(root * divide_or_zero(1, deviations)[None]), jnp.where(absent, 0, deviations**2)
    )
