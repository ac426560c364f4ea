"""The rank of a matrix, and the directions in which its least-squares solutions of minimum norm lie.

Nothing here is differentiated. A matrix arrives as Â = A diag(1 / scales), with columns of similar size.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxinf._core import lapack
from jaxinf._core.loop import at, put
from jaxinf._core.maths import divide_or_zero
from jaxinf._core.members import rarely
from jaxinf.linalg.matrix import diagonal, product
from jaxinf.linalg.qr import is_small
from jaxinf.linear.echelon import echelon_form, exchange_pivots, rounding_share
from jaxinf.linear.schedule import as_kernel, transposed_product


class Basis(NamedTuple):
    """Directions V that Â maps to orthonormal vectors, and that span the row space of A once unscaled.

    So V VᵀÂᵀb is the scaled solution of minimum norm. Of the p = min(m, n) columns, `rank` are nonzero.
    """

    directions: Float[Array, "n p"]
    condition: Float[Array, ""]  # bounds the squared condition number, and so the error of V in units of eps
    rank: Int[Array, ""]
    determined: Bool[Array, " n"]  # the unknowns on which all least-squares solutions agree


def find_basis(
    a: Float[Array, "m n"], scales: Float[Array, " n"], rtol: Array | None, identify: bool
) -> Basis:
    """The basis, by Cholesky if the matrix clearly has full rank, and by orthogonalisation otherwise.

    Unless asked to `identify` them, it may overlook determined unknowns of a wide matrix.
    """
    m, n = a.shape
    if m < n and identify:
        return _by_elimination(a, scales, rtol)
    if m >= n:
        directions, condition = as_kernel(_of_columns, is_small(n, m))(a)
    else:
        directions, condition = _of_rows(a, scales)
    # Refinement then gains two digits or more with each step.
    is_clear = condition * jnp.maximum(rounding_share(a), 0 if rtol is None else rtol**2) < 0.1
    usual = Basis(directions, condition, jnp.int32(min(m, n)), jnp.full(n, m >= n))
    return rarely(~is_clear, lambda: _by_elimination(a, scales, rtol), usual)


def _of_columns(a: Array) -> tuple[Array, Array]:
    """Directions for independent columns, and a bound on the squared condition number."""
    root, squares = _orthonormalizer(a)
    return root, jnp.sum(root**2 * squares[:, None])


def _of_rows(a: Array, scales: Array) -> tuple[Array, Array]:
    """The same for independent rows. Scaling the columns cannot make well-conditioned rows dependent."""
    relative = (scales / scales.max())[:, None]
    columns = a.T * relative
    root, squares = _orthonormalizer(columns)
    return relative * product(columns, product(root, root.T)), jnp.sum(root**2) * squares.max()


def _orthonormalizer(a: Array, used: Array | None = None) -> tuple[Array, Array]:
    """R⁻¹ for RᵀR = AᵀA, or NaN; and the diagonal of AᵀA. Columns that are not `used` must be zero."""
    n = a.shape[1]
    identity = jnp.eye(n, dtype=a.dtype)
    spare = jnp.zeros_like(identity) if used is None else jnp.where(used[None], 0, identity)
    if not is_small(n, len(a)):
        gram = transposed_product(a, a)
        lower = lapack.cholesky(gram + spare, symmetrize_input=False)
        return lapack.solve_triangular(lower, identity, lower=True).T, diagonal(gram)

    def border(k: Array, rows: Array) -> Array:
        products = jnp.sum(a.T * at(a.T, k)[None], 1) + at(spare, k)
        shares = jnp.sum(rows * products[None], 1)
        remainder = at(identity, k) - jnp.sum(rows * shares[:, None], 0)
        return put(rows, k, remainder * lax.rsqrt(at(products, k) - jnp.sum(shares**2)))

    return lax.fori_loop(0, n, border, jnp.zeros_like(identity)).T, jnp.sum(a**2, 0)


def _by_elimination(a: Array, scales: Array, rtol: Array | None) -> Basis:
    form = echelon_form(a, rtol)
    n, used = a.shape[1], form.pivots >= 0
    placed = np.arange(n, dtype=np.int32)[:, None] == form.pivots[None]
    basic = product(placed.astype(a.dtype), form.inverse)

    def shortest() -> Array:
        # The unknowns of the largest columns are the cheapest to use. With those as pivots, the rows are
        # well-conditioned in the units of the norm, however far apart the sizes are.
        sizes = jnp.where(form.norms > 0, form.norms * (scales / scales.max()), 1)
        pivots, coefficients, inverse = exchange_pivots(form, sizes)
        ratios = jnp.where(coefficients.T != 0, sizes[:, None] / sizes[pivots][None], 0)
        span = coefficients.T * ratios
        root, _ = _orthonormalizer(span, used)
        right_inverse = product(span, product(root, root.T))
        right_inverse = jnp.where(right_inverse != 0, right_inverse * sizes[:, None] / sizes[pivots][None], 0)
        directions = product(right_inverse, inverse)
        # The remainders of the dependent columns, which were neglected so far, also act on these directions.
        directions = product(directions, _orthonormalizer(product(form.columns, directions), used)[0])
        return jnp.where(jnp.all(jnp.isfinite(directions)), directions, basic)

    rank = jnp.sum(used, dtype=jnp.int32)
    directions = rarely(rank < n, shortest, basic) * divide_or_zero(1, form.norms)[:, None]
    uncertainty = rounding_share(a) * jnp.linalg.norm(form.inverse, axis=1, keepdims=True)
    is_tied = jnp.any((jnp.abs(form.coefficients) > uncertainty) & ~placed.any(1)[None], 1)
    return Basis(directions, jnp.sum(form.inverse**2), rank, jnp.any(placed & ~is_tied[None], 1))
