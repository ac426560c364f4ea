"""A differentiable solve with a symmetric matrix that may be singular."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.maths import matmul


def solve_semidefinite(
    matrix: Float[Array, "n n"], b: Float[Array, " n"], floor: Float[Array, " n"]
) -> Float[Array, " n"]:
    """The solution of `matrix @ x = b` in which each unknown whose pivot is at most its `floor` is zero."""
    inverse = _swept_inverse(lax.stop_gradient(matrix), floor)
    return lax.custom_linear_solve(
        lambda x: matmul(matrix, x), b, lambda _, b: matmul(inverse, b), symmetric=True
    )


def _swept_inverse(matrix: Array, floor: Array) -> Array:
    """Gauss-Jordan elimination in place (the sweep operator), clearing the rows and columns that it skips."""
    index = jnp.arange(len(matrix))

    def sweep(k: Array, matrix: Array) -> Array:
        own = index == k
        inverse = jnp.where(jnp.abs(matrix[k, k]) <= floor[k], 0, 1 / matrix[k, k])
        row = jnp.where(own, -1, matrix[k])
        return jnp.where(own[:, None] | own[None, :], 0, matrix) - jnp.outer(row * inverse, row)

    return -lax.fori_loop(0, len(matrix), sweep, matrix)
