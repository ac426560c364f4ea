"""The triangular factor of a least-squares problem, and solves with it.

A matrix arrives as `columns`, its transpose, so that each column is contiguous. Small problems use loops of
matrix-vector products, which can be compiled into one kernel; large ones use the platform's factorisations.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float

from jaxinf._core.maths import divide_or_zero, matmul
from jaxinf._core.records import record
from jaxinf.linalg.rare import rarely

MOST_LOOPED_COLUMNS = 24
MOST_LOOPED_ENTRIES = 4095  # the limit that `jaxinf._core.kernel` sets on reductions


@record
class Triangle:
    """min |A x + b|, reduced by A = Q R diag(column_norms) to quantities that have no units.

    The columns of R have length one or zero. A column of A that depends on earlier ones leaves a row of zeros
    in R and a zero in `projection`, which is Qᵀb / |b|.
    """

    factor: Float[Array, "n n"]
    column_norms: Float[Array, " n"]
    projection: Float[Array, " n"]
    target_norm: Float[Array, ""]


def is_small(unknowns: int, rows: int) -> bool:
    """Whether `triangularize` and the solves hold only operations that may be compiled as one kernel."""
    return unknowns <= MOST_LOOPED_COLUMNS and (unknowns + 1) * rows <= MOST_LOOPED_ENTRIES


def triangularize(columns: Float[Array, "n m"], target: Float[Array, " m"]) -> Triangle:
    """Reduce min |A x + b|, where `columns` is Aᵀ and `target` is b, with the accuracy of QR."""
    if is_small(*columns.shape):
        return _by_reflection_or_projection(columns, target)
    triangle, is_accurate = _by_cholesky(columns, target)
    return rarely(~is_accurate, lambda: _by_reflection_or_projection(columns, target), triangle)


def _by_cholesky(columns: Array, target: Array) -> tuple[Triangle, Array]:
    """The normal equations, and whether they are good enough. On tall matrices QR takes ten times as long.

    They give Aᵀb as accurately as QR does, and R to eps·cond². An iteration that recomputes b converges to
    the same point with either, and as fast while that error is small.
    """
    limits = jnp.finfo(target.dtype)
    gram = matmul(columns, columns.T)
    squares = jnp.append(jnp.diagonal(gram), jnp.sum(target**2))
    in_range = jnp.all((squares > limits.tiny / limits.eps**2) & (squares < limits.max))
    norms, target_norm = jnp.sqrt(squares[:-1]), jnp.sqrt(squares[-1])
    factor = lax.linalg.cholesky(gram / jnp.outer(norms, norms), symmetrize_input=False).T
    # Pivots alone can miss a bad condition number; one step of inverse iteration does not.
    probe = jnp.cos(jnp.arange(len(norms), dtype=target.dtype) ** 2)
    sides = jnp.stack([matmul(columns, target) / norms / target_norm, probe], axis=1)
    projection, amplified = solve_triangular(factor, sides, trans=1).T
    inverse_norm = length(solve_triangular(factor, amplified / length(amplified)))
    is_accurate = in_range & (limits.eps * inverse_norm**2 < 1e-3)
    return Triangle(factor, norms, projection, target_norm), is_accurate


def _by_reflection_or_projection(columns: Array, target: Array) -> Triangle:
    unknowns, rows = columns.shape
    work = jnp.concatenate([columns, target[None]])
    # Squares overflow or vanish long before the entries do: from 1e19 and 1e-19 in float32.
    peaks = jnp.max(jnp.abs(work), axis=1)
    work = work * _reciprocal(peaks)[:, None]
    if rows > unknowns + 1 and not is_small(unknowns, rows):
        work = jnp.linalg.qr(work.T, mode="r").T
    upper, norms = _gram_schmidt(work, 4 * rows**0.25 * float(jnp.finfo(work.dtype).eps))
    upper = upper * _reciprocal(norms)[None, :]
    norms = norms * peaks
    return Triangle(upper[:, :-1], norms[:-1], upper[:, -1], norms[-1])


def _gram_schmidt(work: Array, tolerance: float) -> tuple[Array, Array]:
    """All but the last row of R, and the norms of the columns, by modified Gram-Schmidt.

    With b as the last column this is backward stable (Björck, 1967). Unlike Householder's reflections it can
    leave out a column of which only rounding error remains, so it finds the rank without pivoting.
    """
    size = len(work)
    index = jnp.arange(size)
    squares = jnp.sum(work**2, axis=1)

    def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        work, upper = state
        column = _at(work, k)
        products = matmul(work, column)
        pivot = _at(products, k)
        inverse = jnp.where(pivot > tolerance**2 * _at(squares, k), 1 / pivot, 0)
        products = jnp.where(index >= k, products, 0)
        upper = lax.dynamic_update_index_in_dim(upper, products * jnp.sqrt(inverse), k, 0)
        return work - jnp.outer(products * inverse, column), upper

    _, upper = lax.fori_loop(0, size - 1, eliminate, (work, jnp.zeros((size - 1, size), work.dtype)))
    return upper, jnp.sqrt(squares)


def solve_upper(factor: Float[Array, "n n"], b: Float[Array, " n"], *, transposed: bool = False) -> Array:
    """R⁻¹b or R⁻ᵀb, taking a pivot of zero as one."""
    size = len(b)
    factor = with_unit_pivots(factor)
    if size > MOST_LOOPED_COLUMNS:
        return solve_triangular(factor, b, trans=int(transposed))
    index = jnp.arange(size)
    inverse_pivots = 1 / _diagonal(factor)
    columns = factor if transposed else factor.T

    def substitute(i: Array, x: Array) -> Array:
        k = i if transposed else size - 1 - i
        entry = _at(x, k) * _at(inverse_pivots, k)
        return jnp.where(index == k, entry, x - entry * _at(columns, k))

    return lax.fori_loop(0, size, substitute, b)


def is_dependent(factor: Float[Array, "n n"]) -> Array:
    """For each column, whether it is zero or a combination of earlier ones."""
    return _diagonal(factor) == 0


def with_unit_pivots(factor: Float[Array, "n n"]) -> Array:
    """R with ones for its zero pivots. The matching columns of the inverse span the null space of R."""
    return jnp.where(jnp.eye(len(factor), dtype=bool) & (factor == 0), 1, factor)


def length(vector: Array) -> Array:
    """The Euclidean norm."""
    return jnp.sqrt(jnp.sum(vector**2))


def _diagonal(matrix: Array) -> Array:
    return matrix.reshape(-1)[:: len(matrix) + 1]


def _reciprocal(values: Array) -> Array:
    return divide_or_zero(jnp.ones_like(values), values)


def _at(array: Array, k: Array) -> Array:
    return lax.dynamic_index_in_dim(array, k, keepdims=False, allow_negative_indices=False)
