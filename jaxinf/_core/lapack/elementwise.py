"""Decompositions of one tiny matrix by element-wise operations, which `vmap` turns into wide kernels."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.maths import divide_or_zero

# Jacobi's method converges quadratically, and needs under ten at these sizes.
MOST_SWEEPS = 30


def product(a: Array, b: Array) -> Array:
    """A B."""
    return (a[:, :, None] * b[None]).sum(1)


def cholesky(matrix: Array) -> Array:
    """L from the lower triangle, or a triangle of NaN if the matrix is not positive definite."""
    index, columns, is_positive = np.arange(len(matrix)), [], jnp.array(True)
    for k in range(len(matrix)):
        is_positive &= matrix[k, k] > 0
        columns.append(jnp.where(index >= k, matrix[:, k], 0) / jnp.sqrt(matrix[k, k]))
        matrix -= columns[k][:, None] * columns[k][None]
    return jnp.tril(jnp.where(is_positive, jnp.stack(columns, 1), jnp.nan))


def substitute(matrix: Array, sides: Array, lower: bool, unit_diagonal: bool = False) -> Array:
    """A⁻¹ B, reading one triangle of A."""
    rows = {}
    for k in range(len(matrix))[:: 1 if lower else -1]:
        rows[k] = sides[k] if unit_diagonal else sides[k] / matrix[k, k]
        sides -= matrix[:, k, None] * rows[k][None]
    return jnp.stack([rows[k] for k in range(len(matrix))])


def qr(matrix: Array) -> tuple[Array, Array]:
    """The thin factors by Householder reflections, with LAPACK's signs."""
    index, count, reflections = np.arange(len(matrix)), min(matrix.shape), []

    def reflected(columns: Array, normal: Array, weight: Array) -> Array:
        return columns - (weight * normal)[:, None] * (normal[:, None] * columns).sum(0, keepdims=True)

    for k in range(count):
        column, _ = _scaled(jnp.where(index >= k, matrix[:, k], 0))
        below = jnp.where(index > k, column, 0)
        length = jnp.copysign(jnp.sqrt(jnp.sum(column**2)), column[k])
        weight = jnp.where(jnp.any(below != 0), 1 + column[k] / length, 0)
        reflections.append((jnp.where(index == k, 1, divide_or_zero(below, column[k] + length)), weight))
        matrix = reflected(matrix, *reflections[k])
    basis = jnp.eye(len(matrix), count, dtype=matrix.dtype)
    for reflection in reversed(reflections):
        basis = reflected(basis, *reflection)
    return basis, jnp.triu(matrix[:count])


def eigh(matrix: Array) -> tuple[Array, Array]:
    """The rising eigenvalues of a symmetric matrix, and its eigenvectors, by Jacobi's rotations."""
    matrix, scale = _scaled(matrix)
    identity = np.eye(len(matrix), dtype=bool)

    def entries(matrix: Array, partners: Array) -> tuple[Array, Array]:
        return jnp.where(identity, matrix, 0).sum(0), jnp.where(identity, matrix[partners], 0).sum(0)

    matrix, vectors = _rotated(matrix, entries, both_sides=True)
    values = jnp.where(identity, matrix, 0).sum(0)
    order = jnp.argsort(values)
    return scale * values[order], vectors[:, order]


def svd(matrix: Array) -> tuple[Array, Array, Array]:
    """The thin U, the falling singular values and Vᵀ, by rotating the columns until they are orthogonal."""
    if len(matrix) < matrix.shape[1]:
        right, values, left = svd(matrix.T)
        return left.T, values, right.T

    def entries(columns: Array, partners: Array) -> tuple[Array, Array]:
        return (columns**2).sum(0), (columns * columns[:, partners]).sum(0)

    matrix, scale = _scaled(matrix)
    columns, right = _rotated(matrix, entries, both_sides=False)
    squares = (columns**2).sum(0)
    order = jnp.argsort(-squares)
    # QR also finds directions for the columns that are zero.
    left, triangle = qr(columns[:, order])
    left = jnp.where(jnp.diagonal(triangle)[None] < 0, -left, left)
    return left, scale * jnp.sqrt(squares[order]), right[:, order].T


def _scaled(array: Array) -> tuple[Array, Array]:
    """The array in units of a power of two in which its squares stay in range, and that unit."""
    limits = jnp.finfo(array.dtype)
    exponent = jnp.clip(jnp.frexp(jnp.abs(array).max())[1], limits.minexp + 2, limits.maxexp - 4)
    scale = jnp.ldexp(jnp.ones((), array.dtype), exponent)
    return array / scale, scale


def _rotated(
    matrix: Array, entries: Callable[[Array, Array], tuple[Array, Array]], both_sides: bool
) -> tuple[Array, Array]:
    """The matrix after rotations that diagonalise a symmetric S, and their product.

    `entries` gives the diagonal of S, and the entry between each column and its partner. Round r pairs
    column i with r − i, so that all its rotations are made at once, and n rounds meet every pair.
    """
    n, eps = matrix.shape[1], float(jnp.finfo(matrix.dtype).eps)
    index = np.arange(n, dtype=np.int32)

    def rotate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, idle, matrix, vectors = state
        partners = (count - index) % n
        own, shared = entries(matrix, partners)
        shared, gap = (shared + shared[partners]) / 2, own - own[partners]
        floor = eps * jnp.maximum(jnp.sqrt(abs(own)) * jnp.sqrt(abs(own[partners])), eps**2)
        turns = (partners != index) & (abs(shared) > floor)
        slope = jnp.where(turns, 2 * shared / (abs(gap) + jnp.hypot(gap, 2 * shared)), 0)
        cos = 1 / jnp.sqrt(1 + slope**2)
        sin = jnp.where((gap > 0) | ((gap == 0) & (index < partners)), slope, -slope) * cos

        def turned(columns: Array) -> Array:
            return columns * cos[None] + columns[:, partners] * sin[None]

        matrix = turned(turned(matrix).T) if both_sides else turned(matrix)
        # What is within a few roundings of the floor is turned once more, but does not keep the loop going.
        is_busy = jnp.any(turns & (abs(shared) > 4 * floor))
        return count + 1, jnp.where(is_busy, 0, idle + 1), matrix, turned(vectors)

    start: tuple[Array, ...] = jnp.int32(0), jnp.int32(0), matrix, jnp.eye(n, dtype=matrix.dtype)
    end = lax.while_loop(lambda state: (state[0] < MOST_SWEEPS * n) & (state[1] < n), rotate, start)
    return end[2], end[3]
