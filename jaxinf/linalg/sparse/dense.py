"""The factor of a matrix whose fill is almost complete, by the platform's dense routines."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxinf._core import lapack
from jaxinf._core.maths import einsum
from jaxinf.linalg.sparse.plan import Plan


def factorize(
    plan: Plan, diagonal: Float[Array, "count size size"], off_diagonal: Float[Array, "edges size size"]
) -> Float[Array, "order order"]:
    """Lᵀ, which in row-major order is the column-major L that LAPACK reads without a copy."""
    count, size = plan.count, plan.size
    nodes = jnp.arange(count)
    rows, columns = plan.rows, plan.columns
    blocks = jnp.where((rows < columns)[:, None, None], off_diagonal, off_diagonal.mT)
    upper = jnp.zeros((count, size, count, size), diagonal.dtype).at[nodes, :, nodes].set(diagonal.mT)
    upper = upper.at[jnp.minimum(rows, columns), :, jnp.maximum(rows, columns)].add(blocks)
    return lapack.cholesky(upper.reshape(count * size, -1).T, symmetrize_input=False).T


def solve(upper: Float[Array, "order order"], b: Float[Array, "count size"]) -> Float[Array, "count size"]:
    """L⁻ᵀ L⁻¹ b."""
    y = lapack.solve_triangular(upper.T, b.reshape(-1), lower=True)
    return lapack.solve_triangular(upper.T, y, lower=True, transposed=True).reshape(b.shape)


def inverse_diagonal(upper: Float[Array, "order order"], size: int) -> Float[Array, "count size size"]:
    """The diagonal blocks of L⁻ᵀ L⁻¹."""
    order = len(upper)
    rows = lapack.solve_triangular(upper, jnp.eye(order, dtype=upper.dtype)).reshape(-1, size, order)
    return einsum("nik,njk->nij", rows, rows)
