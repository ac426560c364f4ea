"""Stacks of tiny matrices, for which a library call costs far more than the arithmetic."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.kernel import one_kernel, tuned
from jaxinf._core.loop import at, put

LARGEST_IN_A_KERNEL = 15


def contract(a: Float[Array, "*stack inner rows"], b: Float[Array, "*stack inner columns"]) -> Array:
    """Aᵀ B for each pair, written out so that it is one element-wise kernel."""
    return functools.reduce(jnp.add, (a[..., k, :, None] * b[..., k, None, :] for k in range(a.shape[-2])))


def times(a: Float[Array, "*stack rows inner"], x: Float[Array, "*stack inner"]) -> Array:
    """A x for each pair."""
    return functools.reduce(jnp.add, (a[..., k] * x[..., k, None] for k in range(a.shape[-1])))


def inverse_root(matrices: Float[Array, "*stack n n"]) -> Array:
    """L⁻¹, or NaN for a matrix that is not positive definite."""
    _, inverse, is_positive = cholesky_and_inverse(matrices)
    return jnp.where(is_positive[..., None, None], inverse, jnp.nan)


def cholesky_and_inverse(matrices: Float[Array, "*stack n n"]) -> tuple[Array, Array, Array]:
    """L, L⁻¹, and whether every pivot was positive. One that is not leaves a row of zeros, and no NaN."""
    size, stack = matrices.shape[-1], matrices.shape[:-2]
    rows = _reduce_each(matrices.reshape(-1, size, size)).reshape(*stack, size, 2 * size)
    upper, inverse = jnp.split(rows, 2, axis=-1)
    return jnp.triu(upper).mT, inverse, jnp.all(jnp.diagonal(inverse, axis1=-2, axis2=-1) > 0, axis=-1)


@jax.jit
def _reduce_each(matrices: Array) -> Array:
    if not len(matrices) or matrices.shape[-1] > LARGEST_IN_A_KERNEL:
        return jax.vmap(_reduce)(matrices)
    return tuned(jax.vmap(_reduce), one_kernel(functools.partial(lax.map, _reduce)))(matrices)


def _reduce(matrix: Array) -> Array:
    """[Lᵀ L⁻¹], by row operations on [A I]."""
    given = jnp.concatenate([matrix, jnp.eye(len(matrix), dtype=matrix.dtype)], axis=1)

    def eliminate(k: Array, done: Array) -> Array:
        row = at(given, k) - (lax.dynamic_slice_in_dim(done, k, 1, 1) * done).sum(0)
        pivot = at(row, k)
        return put(done, k, row * jnp.where(pivot > 0, lax.rsqrt(jnp.where(pivot > 0, pivot, 1)), 0))

    return lax.fori_loop(0, len(matrix), eliminate, jnp.zeros_like(given))
