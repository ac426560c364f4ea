"""Products and triangular inverses whose form follows their size.

A library call costs more than the arithmetic of a small matrix, and cannot be part of a one-kernel loop.
So small operands are multiplied and summed element-wise, and only large ones go to BLAS and LAPACK.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float

from jaxinf._core.loop import at, put
from jaxinf._core.maths import matmul

# The largest dimension at which a product with one doubled side stays within the one-kernel limit.
SMALL = 12


def product(a: Float[Array, "rows inner"], b: Float[Array, "inner columns"]) -> Float[Array, "rows columns"]:
    """The matrix product, at full precision."""
    if a.size * b.shape[1] > 2 * SMALL**3:
        return matmul(a, b)
    return (a[:, :, None] * b[None]).sum(1)


def outer(a: Float[Array, " rows"], b: Float[Array, " columns"]) -> Float[Array, "rows columns"]:
    """a bᵀ."""
    return a[:, None] * b[None]


def symmetric_part(matrix: Float[Array, "... n n"]) -> Float[Array, "... n n"]:
    """(A + Aᵀ) / 2."""
    return matrix / 2 + matrix.mT / 2


def diagonal(matrix: Float[Array, "n n"]) -> Float[Array, " n"]:
    """The diagonal, as a strided slice: `jnp.diagonal` is a gather or a branch on the platform."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def invert_unit_lower(lower: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The inverse of a lower triangular matrix with ones on its diagonal."""
    identity = jnp.eye(len(lower), dtype=lower.dtype)
    if len(lower) <= 2:
        return 2 * identity - lower
    if len(lower) > SMALL:
        return solve_triangular(lower, identity, lower=True, unit_diagonal=True)

    def substitute(i: Array, inverse: Array) -> Array:
        return put(inverse, i, at(identity, i) - matmul(at(lower, i), inverse))

    return lax.fori_loop(0, len(lower), substitute, jnp.zeros_like(lower))
