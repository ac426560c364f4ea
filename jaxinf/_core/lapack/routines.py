"""Each routine with its library call, its written-out form and its derivative. All take stacks."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.lapack import elementwise
from jaxinf._core.lapack.primitive import Routine
from jaxinf._core.maths import matmul

Arrays = Sequence[Array]


def cholesky(matrix: Array, *, symmetrize_input: bool = True) -> Array:
    """L, or a triangle of NaN if the matrix is not positive definite."""
    return _Cholesky()(_symmetric(matrix) if symmetrize_input else matrix)[0]


def solve_triangular(
    matrix: Array, sides: Array, *, lower: bool = False, transposed: bool = False, unit_diagonal: bool = False
) -> Array:
    """A⁻¹ B or A⁻ᵀ B, reading one triangle of A. B may be a vector."""
    return _solved(_Substitution(transposed, lower=lower, unit_diagonal=unit_diagonal), matrix, sides)


def solve(matrix: Array, sides: Array) -> Array:
    """A⁻¹ B. B may be a vector."""
    return _solved(_Solve(False), matrix, sides)


def qr(matrix: Array) -> tuple[Array, Array]:
    """The thin Q and R."""
    basis, triangle = _QR(with_basis=True)(matrix)
    return basis, triangle


def qr_triangle(matrix: Array) -> Array:
    """R alone."""
    return _QR(with_basis=False)(matrix)[0]


def eigh(matrix: Array) -> Arrays:
    """The rising eigenvalues of the symmetric part, and the eigenvectors as columns."""
    return _Eigh()(_symmetric(matrix))


def svd(matrix: Array) -> Arrays:
    """The thin U, the falling singular values and Vᵀ."""
    return _SVD()(matrix)


def pinv(matrix: Array, rtol: float | None = None) -> Array:
    """The pseudoinverse, without the singular values below `rtol` times the largest."""
    rounding = 10 * max(matrix.shape[-2:]) * jnp.finfo(matrix.dtype).eps
    return _Pseudoinverse(float(rounding if rtol is None else rtol))(matrix)[0]


def _solved(routine: Routine, matrix: Array, sides: Array) -> Array:
    if sides.ndim < matrix.ndim:
        return routine(matrix, sides[..., None])[0][..., 0]
    return routine(matrix, sides)[0]


def _symmetric(matrix: Array) -> Array:
    return (matrix + matrix.mT) / 2


def _on_diagonal(matrix: Array) -> Array:
    return jnp.broadcast_to(np.eye(matrix.shape[-1], dtype=bool), matrix.shape)


def _over_gaps(matrix: Array, values: Array) -> Array:
    """Mᵢⱼ / (vⱼ − vᵢ), and zero on the diagonal."""
    own = _on_diagonal(matrix)
    return matrix * jnp.where(own, 0, 1 / jnp.where(own, 1, values[..., None, :] - values[..., None]))


@dataclasses.dataclass(frozen=True)
class _Cholesky(Routine):
    def library(self, *matrices: Array) -> Arrays:
        return (lax.linalg.cholesky(*matrices, symmetrize_input=False),)

    def written_out(self, *matrices: Array) -> Arrays:
        return (elementwise.cholesky(*matrices),)

    def tangents(self, matrices: Arrays, results: Arrays, *changes: Any) -> Arrays:
        (root,), (change,) = results, changes
        white = solve_triangular(root, solve_triangular(root, change.mT, lower=True).mT, lower=True)
        return (matmul(root, jnp.where(_on_diagonal(white), white / 2, jnp.tril(white))),)


@dataclasses.dataclass(frozen=True)
class _Solve(Routine):
    is_transposed: bool

    def read(self, matrix: Array) -> Array:
        """The matrix that is inverted, apart from any constant."""
        return matrix.mT if self.is_transposed else matrix

    def library(self, *matrices: Array) -> Arrays:
        return (jnp.linalg.solve(self.read(matrices[0]), matrices[1]),)

    def written_out(self, *matrices: Array) -> Arrays:
        # Unlike elimination with pivots, QR loses a row that is far smaller than the others.
        matrix = self.read(matrices[0])
        sizes = abs(matrix).max(1, keepdims=True)
        _, both = elementwise.qr(jnp.concatenate([matrix, matrices[1]], 1) / sizes)
        return (elementwise.substitute(both[:, : len(matrix)], both[:, len(matrix) :], lower=False),)

    def tangents(self, matrices: Arrays, results: Arrays, *changes: Any) -> Arrays:
        change, sides = changes
        if change is not None:
            moved = matmul(self.read(change), results[0])
            sides = -moved if sides is None else sides - moved
        return self(matrices[0], sides)

    def transposed(self) -> Routine:
        return dataclasses.replace(self, is_transposed=not self.is_transposed)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Substitution(_Solve):
    lower: bool
    unit_diagonal: bool

    def read(self, matrix: Array) -> Array:
        skip = int(self.unit_diagonal)
        return super().read(jnp.tril(matrix, -skip) if self.lower else jnp.triu(matrix, skip))

    def library(self, *matrices: Array) -> Arrays:
        options = {
            "lower": self.lower,
            "transpose_a": self.is_transposed,
            "unit_diagonal": self.unit_diagonal,
        }
        return (lax.linalg.triangular_solve(*matrices, left_side=True, **options),)

    def written_out(self, *matrices: Array) -> Arrays:
        lower = self.lower != self.is_transposed
        return (elementwise.substitute(self.read(matrices[0]), matrices[1], lower, self.unit_diagonal),)


@dataclasses.dataclass(frozen=True)
class _QR(Routine):
    with_basis: bool

    def library(self, *matrices: Array) -> Arrays:
        return tuple(jnp.linalg.qr(matrices[0]))[not self.with_basis :]

    def written_out(self, *matrices: Array) -> Arrays:
        return elementwise.qr(*matrices)[not self.with_basis :]

    def tangents(self, matrices: Arrays, results: Arrays, *changes: Any) -> Arrays:
        (basis, root), (change,) = results if self.with_basis else qr(*matrices), changes
        count = basis.shape[-1]
        moved = solve_triangular(root[..., :count], change[..., :count].mT, transposed=True).mT
        inside = matmul(basis.mT, moved)
        turn = jnp.tril(inside, -1) - jnp.tril(inside, -1).mT
        both = moved + matmul(basis, turn - inside), jnp.triu(matmul(basis.mT, change) - matmul(turn, root))
        return both[not self.with_basis :]


@dataclasses.dataclass(frozen=True)
class _Eigh(Routine):
    def library(self, *matrices: Array) -> Arrays:
        return lax.linalg.eigh(*matrices, symmetrize_input=False)[::-1]

    def written_out(self, *matrices: Array) -> Arrays:
        return elementwise.eigh(*matrices)

    def tangents(self, matrices: Arrays, results: Arrays, *changes: Any) -> Arrays:
        values, vectors = results
        inside = matmul(matmul(vectors.mT, changes[0]), vectors)
        return jnp.diagonal(inside, axis1=-2, axis2=-1), matmul(vectors, _over_gaps(inside, values))


@dataclasses.dataclass(frozen=True)
class _SVD(Routine):
    def library(self, *matrices: Array) -> Arrays:
        return tuple(jnp.linalg.svd(matrices[0], full_matrices=False))

    def written_out(self, *matrices: Array) -> Arrays:
        return elementwise.svd(*matrices)

    def tangents(self, matrices: Arrays, results: Arrays, *changes: Any) -> Arrays:
        (left, values, right), (change,) = results, changes

        def of_side(own: Array, image: Array) -> tuple[Array, Array]:
            inside = matmul(own.mT, image)
            weighted = inside * values[..., None, :]
            moved = matmul(own, _over_gaps(weighted + weighted.mT, values**2))
            if own.shape[-2] > own.shape[-1]:
                moved += (image - matmul(own, inside)) / values[..., None, :]
            return moved, jnp.diagonal(inside, axis1=-2, axis2=-1)

        return *of_side(left, matmul(change, right.mT)), of_side(right.mT, matmul(change.mT, left))[0].mT


@dataclasses.dataclass(frozen=True)
class _Pseudoinverse(Routine):
    rtol: float

    def library(self, *matrices: Array) -> Arrays:
        return (jnp.linalg.pinv(matrices[0], rtol=self.rtol),)

    def written_out(self, *matrices: Array) -> Arrays:
        left, values, right = elementwise.svd(*matrices)
        kept = jnp.where(values > self.rtol * values[0], values, jnp.inf)
        return (elementwise.product(right.T, left.T / kept[:, None]),)

    def tangents(self, matrices: Arrays, results: Arrays, *changes: Any) -> Arrays:
        (matrix,), (inverse,), (change,) = matrices, results, changes
        first = matmul(matmul(inverse, inverse.mT), change.mT)
        second = matmul(change.mT, matmul(inverse.mT, inverse))
        outside = first - matmul(matmul(first, matrix), inverse)
        outside += second - matmul(matmul(inverse, matrix), second)
        return (outside - matmul(matmul(inverse, change), inverse),)
