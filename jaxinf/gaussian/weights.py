"""The ways to weigh residuals, and the whitening that all of them come down to."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core import lapack
from jaxinf._core.arguments import as_float, expect_broadcast
from jaxinf._core.kernel import one_kernel, tuned
from jaxinf._core.maths import matmul, select, sqrt_or_zero
from jaxinf._core.members import rarely
from jaxinf._core.records import record, static
from jaxinf._core.status import Check, Status
from jaxinf.linalg.blocks import cholesky_and_inverse
from jaxinf.linalg.factor import factorize, is_symmetric
from jaxinf.linalg.matrix import SMALL


@record
class StandardDeviation:
    """Weights from the noise level of each residual: the cost is ½ Σ (r / σ)².

    Attributes:
        values: Positive, and broadcast against the residuals. Infinity drops a residual.
    """

    values: Any


@record
class Covariance:
    """Weights from the covariance C of correlated residuals: the cost is ½ rᵀC⁻¹r.

    Attributes:
        matrix: Positive definite, of shape (..., k, k) for residuals of shape (..., k).
    """

    matrix: Any


@record
class Information:
    """Weights as an information matrix Ω: the cost is ½ rᵀΩr.

    Attributes:
        matrix: Positive semidefinite, of shape (..., k, k) for residuals of shape (..., k).
    """

    matrix: Any


WEIGHT_KINDS = StandardDeviation, Covariance, Information


@record
class Whitener:
    """A square root W of the information Ω = WᵀW + slack. It is a matrix, or acts entry by entry.

    The slack is zero, but its derivative is not: a root has none where Ω is singular, and the cost has one.
    """

    root: Array
    slack: Array | None
    is_matrix: bool = static()

    def __call__(self, residual: Array) -> Array:
        """W r. A residual of weight zero is dropped, even if it is NaN."""
        if self.is_matrix:
            return _times(self.root, jnp.where(jnp.any(self.root != 0, axis=-2), residual, 0))
        return self.root * jnp.where(self.root == 0, 0, residual)

    def slack_form(self, residual: Array) -> Array:
        """rᵀ slack r, with the shape of r, as terms to be summed."""
        if self.slack is None:
            return jnp.zeros_like(residual)
        residual = jnp.where(jnp.isfinite(residual), residual, 0)
        return (_times(self.slack, residual) if self.is_matrix else self.slack * residual) * residual

    def counts(self, shape: tuple[int, ...]) -> Array:
        """Which entries of a whitened residual of this shape carry any weight."""
        return jnp.broadcast_to(jnp.any(self.root != 0, axis=-1) if self.is_matrix else self.root != 0, shape)


def whitener(weights: Any, shape: tuple[int, ...], dtype: np.dtype, name: str) -> tuple[Whitener, Check]:
    """The whitening of residuals of one shape. A bare array w gives the cost ½ Σ w r².

    Invalid weights fail the check, and still have finite derivatives.
    """
    if isinstance(weights, Covariance | Information):
        matrix = _as_matrices(weights.matrix, shape, dtype, name)
        is_covariance = isinstance(weights, Covariance)
        root, slack, holds = (_inverse_root if is_covariance else _root)(matrix)
        kind = "definite covariance" if is_covariance else "semidefinite information"
        check = Check(holds, Status.INVALID_WEIGHTS, f"{name} is not a symmetric positive {kind} matrix")
        return Whitener(root, slack, True), check

    is_deviation = isinstance(weights, StandardDeviation)
    given = as_float(weights.values if is_deviation else weights, name, dtype)
    advice = "" if is_deviation or given.ndim < 2 else "; wrap a matrix in Covariance or Information"
    values = jnp.asarray(expect_broadcast(given, name, shape, "the residuals that it weighs", advice))
    if is_deviation:
        holds, fault = given > 0, "a standard deviation that is zero, negative or NaN"
        counts = (values > 0) & (values < jnp.inf)
        root, slack = jnp.where(counts, 1 / jnp.where(counts, values, 1), 0), None
    else:
        holds, fault = (given >= 0) & (given < np.inf), "a weight that is negative, infinite or NaN"
        root = sqrt_or_zero(jnp.where(values < jnp.inf, values, 0))
        slack = jnp.where(values == 0, values, 0)
    return Whitener(root, slack, False), Check(holds, Status.INVALID_WEIGHTS, f"{name} holds {fault}")


def _as_matrices(matrix: Any, shape: tuple[int, ...], dtype: np.dtype, name: str) -> Array:
    matrix = as_float(matrix, name, dtype)
    size = shape[-1] if shape else 1
    if not shape or matrix.shape[-2:] != (size, size):
        raise ValueError(
            f"{name} has shape {matrix.shape}, but the residuals that it weighs have shape {shape}: expected "
            f"a matrix of shape {(size, size)} over their last axis; a diagonal goes in StandardDeviation "
            "or a bare array"
        )
    return jnp.asarray(expect_broadcast(matrix, name, (*shape, size), "the matrices for these residuals"))


def _times(matrix: Array, vector: Array) -> Array:
    if vector.shape[-1] <= SMALL:
        return jnp.sum(matrix * vector[..., None, :], axis=-1)
    return matmul(matrix, vector[..., None])[..., 0]


def _cholesky(matrices: Array, least_share: float) -> tuple[Array, Array, Array]:
    """L, L⁻¹, and whether each matrix is clearly positive definite. Nothing is NaN either way.

    Each variable must keep `least_share` of its variance given all the others. The pivots do not show that,
    since one small pivot amplifies the rounding errors of those after it.
    """
    constant = lax.stop_gradient(matrices)
    identity = jnp.broadcast_to(jnp.eye(matrices.shape[-1], dtype=matrices.dtype), matrices.shape)
    is_usable = _for_each(is_symmetric, constant)
    usable = jnp.where(is_usable[..., None, None], matrices / 2 + matrices.mT / 2, identity)
    if matrices.shape[-1] <= SMALL:
        lower, inverse, is_positive = cholesky_and_inverse(usable)
    else:
        is_positive = jnp.all(jnp.isfinite(lapack.cholesky(lax.stop_gradient(usable))), axis=(-2, -1))
        lower = lapack.cholesky(jnp.where(is_positive[..., None, None], usable, identity))
        inverse = lapack.solve_triangular(lower, identity, lower=True)
    inflation = jnp.sum(lax.stop_gradient(inverse) ** 2, axis=-2) * jnp.sum(constant * identity, axis=-1)
    return lower, inverse, is_usable & is_positive & jnp.all(inflation * least_share < 1, axis=-1)


def _for_each(function: Callable[[Array], Any], matrices: Array) -> Any:
    for _ in range(matrices.ndim - 2):
        function = jax.vmap(function)
    return function(matrices)


@jax.jit
def _inverse_root(covs: Array) -> tuple[Array, None, Array]:
    _, inverse, is_definite = _cholesky(covs, 16 * float(jnp.finfo(covs.dtype).eps))
    return inverse, None, is_definite


@jax.jit
def _root(information: Array) -> tuple[Array, Array, Array]:
    eps = float(jnp.finfo(information.dtype).eps)
    # Only a direction that rounding the entries could have made may be dropped.
    lower, _, is_definite = _cholesky(information, 2 * information.shape[-1] * eps)
    usual = lower.mT, jnp.zeros_like(lower), is_definite

    def mixed() -> tuple[Array, Array, Array]:
        root, slack, is_valid = _pivoted_roots(information)
        root, slack = select(is_definite[..., None, None], usual[:2], (root, slack))
        return root, slack, is_definite | is_valid

    return rarely(~jnp.all(is_definite), mixed, usual)


def _pivoted_roots(information: Array) -> tuple[Array, Array, Array]:
    *stack, size, _ = information.shape
    if size >= 8 or not information.size:
        return _for_each(_pivoted_root, information)  # type: ignore[no-any-return]
    # This branch seldom runs, and as one kernel it compiles in a quarter of the time.
    each = tuned(jax.vmap(_pivoted_root), one_kernel(lambda matrices: lax.map(_pivoted_root, matrices)))
    root, slack, is_valid = each(information.reshape(-1, size, size))
    return root.reshape(information.shape), slack.reshape(information.shape), is_valid.reshape(stack)


@jax.jit
def _pivoted_root(information: Array) -> tuple[Array, Array, Array]:
    is_finite = jnp.all(jnp.isfinite(information))
    matrix = jnp.where(is_finite, information, 0)
    (loadings, pivots), is_valid = factorize(matrix)
    root = sqrt_or_zero(pivots)[:, None] * loadings.T
    rest = matrix - matmul(root.T, root)
    return root, rest - lax.stop_gradient(rest), is_finite & is_valid
