"""A graph's matrices as dense arrays. No table is made on the host, so the indices may be traced."""

import dataclasses
import itertools
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxinf._core import lapack
from jaxinf._core.maths import einsum
from jaxinf._core.records import record
from jaxinf.graph.jacobian import Jacobian
from jaxinf.linalg.blocks import contract
from jaxinf.linalg.sparse import dense
from jaxinf.nonlinear.problem import Vector


@record
class DenseElimination:
    """Cholesky on all of JᵀJ + diagonal. It has the methods of `Elimination` that the solver needs."""

    prior_gram: Array | None = None  # the priors' part of JᵀJ, if it is constant and known

    is_exact: ClassVar[bool] = True
    landmarks: ClassVar[None] = None

    def factorize_in(self, jacobian: Jacobian, units: Vector, extra: Vector) -> Array:
        """L for J diag(units), flat and by columns, so that no loop copies it into another layout."""
        if self.prior_gram is None:
            total = gram(jacobian)
        else:
            total = gram(dataclasses.replace(jacobian, priors=[])) + self.prior_gram
        matrix = total * jnp.outer(units, units) + jnp.diag(extra)
        return lapack.cholesky(matrix.T, symmetrize_input=False).T.ravel()

    def solve(self, factored: Array, b: Vector) -> Vector:
        """The factored matrix's inverse times b."""
        return dense.solve(factored.reshape(len(b), len(b)), b)


def gram(jacobian: Jacobian) -> Array:
    """JᵀJ, of which only the upper triangle is to be read."""
    dtype, kinds = jacobian.dtype, {kind.name: kind for kind in jacobian.kinds}
    parts = {
        (a.name, b.name): jnp.zeros((a.length * b.length, a.tangent_size, b.tangent_size), dtype)
        for a, b in itertools.product(jacobian.kinds, repeat=2)
    }
    for own in jacobian.by_stack():
        for (a, i, first), (b, j, second) in itertools.product(own, repeat=2):
            if a <= b:
                places = i * kinds[b].length + j
                parts[a, b] = parts[a, b].at[places].add(contract(first, second), mode="promise_in_bounds")

    def laid_out(a: str, b: str) -> Array:
        blocks = parts[a, b].reshape(kinds[a].length, kinds[b].length, *parts[a, b].shape[1:])
        return blocks.swapaxes(1, 2).reshape(kinds[a].length * kinds[a].tangent_size, -1)

    total = jnp.block([[laid_out(a, b) for b in kinds] for a in kinds])
    for columns, matrix in jacobian.priors:
        squares = einsum("nki,nkj->nij", matrix, matrix)
        if columns is None:
            total += squares[0]
        else:
            total = total.at[columns[:, :, None], columns[:, None, :]].add(squares)
    return total


def dense_rows(jacobian: Jacobian) -> list[Array]:
    """J for each stack of factors and then of priors, of shape (N, k, all coordinates)."""
    result, size = [], sum(kind.length * kind.tangent_size for kind in jacobian.kinds)
    for own in jacobian.by_stack():
        shape, pieces = own[0][2].shape[:2], []
        for kind in jacobian.kinds:
            piece = jnp.zeros((*shape, kind.length, kind.tangent_size), jacobian.dtype)
            for name, indices, block in own:
                if name == kind.name:
                    is_own = indices[:, None] == jnp.arange(kind.length, dtype=indices.dtype)[None]
                    piece += jnp.where(is_own[:, None, :, None], block[:, :, None], 0)
            pieces.append(piece.reshape(*shape, -1))
        result.append(jnp.concatenate(pieces, axis=2))
    for columns, matrix in jacobian.priors:
        if columns is not None:
            zeros = jnp.zeros((len(matrix), size, matrix.shape[1]), matrix.dtype)
            matrix = zeros.at[jnp.arange(len(matrix))[:, None], columns].add(matrix.mT).mT
        result.append(matrix)
    return result
