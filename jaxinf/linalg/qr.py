"""The triangular factor of a least-squares problem, and solves with it.

A matrix arrives as `columns`, its transpose, so that each column is contiguous. Small problems use loops of
matrix-vector products, which can be compiled into one kernel; large ones use the platform's factorisations.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core import lapack
from jaxinf._core.devices import AnyMesh, collected, on_each_device, summed
from jaxinf._core.loop import at, over_pivots, put
from jaxinf._core.maths import divide_or_zero, einsum
from jaxinf._core.members import rarely
from jaxinf._core.records import record
from jaxinf.linalg.matrix import diagonal

MOST_UNROLLED_COLUMNS = 6
MOST_LOOPED_COLUMNS = 24
BLOCK_ROWS = 2000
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


def triangularize(
    columns: Float[Array, "n m"], target: Float[Array, " m"], mesh: AnyMesh | None = None
) -> Triangle:
    """Reduce min |A x + b|, where `columns` is Aᵀ and `target` is b, with the accuracy of QR.

    With a mesh each device holds some rows of A, and sends a square of n + 1 rows.
    """
    if is_small(*columns.shape):
        return _by_orthogonalization(columns, target, mesh)
    triangle, is_accurate = _by_cholesky(columns, target, mesh)
    return rarely(~is_accurate, lambda: _by_orthogonalization(columns, target, mesh), triangle)


def _by_cholesky(columns: Array, target: Array, mesh: AnyMesh | None = None) -> tuple[Triangle, Array]:
    """The normal equations, and whether they are good enough. On tall matrices QR takes ten times as long.

    They give Aᵀb as accurately as QR does, and R to eps·cond². An iteration that recomputes b converges to
    the same point with either, and as fast while that error is small.
    """
    limits = jnp.finfo(target.dtype)

    def sums(columns: Array, target: Array) -> tuple[Array, Array, Array]:
        gram, products = lax.platform_dependent(columns, target, cpu=_in_blocks, default=_normal_equations)
        return gram, products, jnp.sum(target**2)

    if mesh is None:
        gram, products, square = sums(columns, target)
    else:
        parts = on_each_device(lambda rows, own: sums(rows.T, own), mesh, columns.T, target)
        gram, products, square = summed(parts, mesh)
    squares = jnp.append(jnp.diagonal(gram), square)
    in_range = jnp.all((squares > limits.tiny / limits.eps**2) & (squares < limits.max))
    norms, target_norm = jnp.sqrt(squares[:-1]), jnp.sqrt(squares[-1])
    factor = lapack.cholesky(gram / jnp.outer(norms, norms), symmetrize_input=False).T
    # Pivots alone can miss a bad condition number; one step of inverse iteration does not.
    probe = jnp.cos(jnp.arange(len(norms), dtype=target.dtype) ** 2)
    sides = jnp.stack([products / norms / target_norm, probe], axis=1)
    projection, amplified = lapack.solve_triangular(factor, sides, transposed=True).T
    inverse_norm = length(lapack.solve_triangular(factor, amplified / length(amplified)))
    is_accurate = in_range & (limits.eps * inverse_norm**2 < 1e-3)
    return Triangle(factor, norms, projection, target_norm), is_accurate


def _normal_equations(columns: Array, target: Array) -> tuple[Array, Array]:
    return einsum("ik,jk->ij", columns, columns), _matvec(columns, target)


def _in_blocks(columns: Array, target: Array) -> tuple[Array, Array]:
    """The normal equations from blocks of rows that stay in cache, which halves the time on JAX 0.10."""
    count = len(target) // BLOCK_ROWS
    if count < 8:
        return _normal_equations(columns, target)

    def add(k: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        block = (
            lax.dynamic_slice_in_dim(x, k * BLOCK_ROWS, BLOCK_ROWS, x.ndim - 1) for x in (columns, target)
        )
        return jax.tree.map(jnp.add, sums, _normal_equations(*block))

    whole = count * BLOCK_ROWS
    return lax.fori_loop(0, count, add, _normal_equations(columns[:, whole:], target[whole:]))


def _by_orthogonalization(columns: Array, target: Array, mesh: AnyMesh | None = None) -> Triangle:
    unknowns, rows = columns.shape
    work = jnp.concatenate([columns, target[None]])
    # Squares overflow or vanish long before the entries do: from 1e19 and 1e-19 in float32. The sum is a
    # product because XLA's reductions over short rows take four times as long.
    sizes = _matvec(jnp.abs(work), jnp.ones(rows, work.dtype))
    work = work * divide_or_zero(1, sizes)[:, None]
    if mesh is not None:
        # The factors of the parts, stacked, have the factor of the whole (Demmel et al., 2012).
        factors = on_each_device(lambda own: lapack.qr_triangle(own), mesh, work.T)
        work = lax.collapse(collected(factors, mesh), 0, 2).T
    if work.shape[1] > unknowns + 1 and not is_small(unknowns, rows):
        work = lapack.qr_triangle(work.T).T
    norms = jnp.sqrt(_matvec(work**2, jnp.ones_like(work[0])))
    upper = _gram_schmidt(work, norms, 2 * rows**0.25 * float(jnp.finfo(work.dtype).eps))
    upper = upper * divide_or_zero(1, norms)[None, :]
    # A NaN spreads through the factor, so the sizes say where it came from.
    norms = jnp.where(jnp.all(jnp.isfinite(sizes)), norms, 1) * sizes
    return Triangle(upper[:, :-1], norms[:-1], upper[:, -1], norms[-1])


def _gram_schmidt(columns: Array, norms: Array, tolerance: float) -> Array:
    """All but the last row of R, by modified Gram-Schmidt, given the norms of the columns.

    With b as the last column this is backward stable (Björck, 1967). Unlike Householder's reflections it can
    leave out a column of which only rounding error remains, so it finds the rank without pivoting.
    """
    # Row j holds the multiples of the original columns that make up remainder j, each times that column's
    # norm.
    size, recipes = len(columns), jnp.diag(norms)

    def weigh(pivot: Array, recipe: Array) -> Array:
        """1 / |remainder|², or zero if it is no larger than the rounding errors of its ingredients."""
        return jnp.where(pivot > tolerance**2 * jnp.sum(recipe**2), 1 / pivot, 0)

    # Unrolled, each pass can skip the finished columns. That repays the compile time only if they are long.
    if size - 1 <= MOST_UNROLLED_COLUMNS and columns.shape[1] > 2 * size:
        rows, weights = [], []
        for k in range(size - 1):
            products = _matvec(columns, columns[0])
            weight = weigh(products[0], recipes[0])
            rows.append(jnp.pad(products, (k, 0)))
            weights.append(weight)
            columns = columns[1:] - jnp.outer(products[1:] * weight, columns[0])
            recipes = recipes[1:] - jnp.outer(products[1:] * weight, recipes[0])
        return jnp.stack(rows) * jnp.sqrt(jnp.stack(weights))[:, None]

    def eliminate(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        columns, recipes, upper = state
        column, recipe = at(columns, k), at(recipes, k)
        products = jnp.where(jnp.arange(size) >= k, _matvec(columns, column), 0)
        weight = weigh(at(products, k), recipe)
        upper = put(upper, k, products * jnp.sqrt(weight))
        return (
            columns - jnp.outer(products * weight, column),
            recipes - jnp.outer(products * weight, recipe),
            upper,
        )

    upper = jnp.zeros((size - 1, size), columns.dtype)
    return over_pivots(size - 1, eliminate, (columns, recipes, upper))[2]


def solve_upper(factor: Float[Array, "n n"], b: Float[Array, " n"], *, transposed: bool = False) -> Array:
    """R⁻¹b or R⁻ᵀb, taking a pivot of zero as one."""
    size = len(b)
    if size > MOST_LOOPED_COLUMNS:
        factor = jnp.where(jnp.eye(size, dtype=bool) & (factor == 0), 1, factor)
        return lapack.solve_triangular(factor, b, transposed=transposed)
    inverse_pivots = 1 / jnp.where(is_dependent(factor), 1, diagonal(factor))

    def substitute(i: Array, x: Array) -> Array:
        k = i if transposed else size - 1 - i
        entry = at(x, k) * at(inverse_pivots, k)
        return jnp.where(
            jnp.arange(size) == k,
            entry,
            x - entry * lax.dynamic_index_in_dim(factor, k, int(not transposed), False),
        )

    return over_pivots(size, substitute, b)


def is_dependent(factor: Float[Array, "n n"]) -> Array:
    """For each column, whether it is zero or a combination of earlier ones."""
    return diagonal(factor) == 0


def length(vector: Array) -> Array:
    """The Euclidean norm."""
    return jnp.sqrt(jnp.sum(vector**2))


def safe_length(vector: Array) -> Array:
    """The norm of a vector with units, whose squares may be out of range. At zero its slope is zero."""
    peak = lax.stop_gradient(jnp.max(jnp.abs(vector)))
    return peak * length(jnp.where(peak == 0, 1, divide_or_zero(vector, peak)))


@jax.jit
def _matvec(matrix: Array, vector: Array) -> Array:
    return einsum("ij,j->i", matrix, vector)
