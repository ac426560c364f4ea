"""A window's factors and its prior, folded into one square root."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.maths import constant_unless, einsum, sqrt_or_zero
from jaxinf._core.members import in_any_member
from jaxinf.graph.dense import dense_rows
from jaxinf.graph.jacobian import Jacobian, weighted_rows
from jaxinf.graph.priors import step_between
from jaxinf.graph.stacks import take, where_rows
from jaxinf.graph.window.problem import posed
from jaxinf.graph.window.slots import Contents, Prior, marks_first
from jaxinf.linalg.roots import column_lengths, compressed, marginalized, without_noise
from jaxinf.nonlinear.arguments import ravel

# Usually the prior is on under half of the coordinates, and few factors leave. Fixed shapes for that case
# make the factorisation several times smaller, which repays the choice from this many coordinates.
LEAST_TO_NARROW = 32

_rows = jax.jit(weighted_rows)  # so that it is traced once


class Model(NamedTuple):
    """The weighted Jacobian and residuals at the present values."""

    jacobian: Jacobian
    residuals: list[Array]
    constant: Array | None  # the root of what the weights miss of a robust cost

    @classmethod
    def of(cls, contents: Contents) -> "Model":
        """Of all that a window holds. It has no derivative unless it is finite."""
        problem, values = posed(contents)
        # The problem, unlike the contents, includes whatever the residuals close over.
        given = problem, ravel(values)
        problem, point = constant_unless(
            jnp.all(jnp.isfinite(ravel(_rows(*lax.stop_gradient(given))))), given
        )
        residuals, blocks = _rows(problem, point)
        pieces = zip(problem.terms, problem.function(point), residuals, strict=True)
        missed = [
            jnp.sum(term.rooted(raw) ** 2 - own**2) for term, raw, own in pieces if term.loss is not None
        ]
        return cls(Jacobian.of(problem, blocks), residuals, sqrt_or_zero(sum(missed)) if missed else None)  # type: ignore[arg-type]

    def only(self, factors: list[Array]) -> "Model":
        """With the factors at these places in each stack."""
        blocks, indices, residuals = (
            [take(part, own) for part, own in zip(parts, factors, strict=False)]
            for parts in (self.jacobian.blocks, self.jacobian.indices, self.residuals)
        )
        jacobian = dataclasses.replace(self.jacobian, blocks=blocks, indices=indices)
        return Model(jacobian, residuals + self.residuals[len(factors) :], self.constant)

    def root(self, columns: Array | None = None) -> Array:
        """A square root of [J r]ᵀ[J r], for some of the columns of J or for all."""
        matrices = [matrix.reshape(-1, matrix.shape[2]) for matrix in dense_rows(self.jacobian)]
        # With the prior on top, no reflection touches its large constant before the last.
        matrix, side = jnp.concatenate(matrices[::-1]), ravel(self.residuals[::-1])
        if self.constant is not None:
            matrix, side = jnp.pad(matrix, ((0, 1), (0, 0))), jnp.append(side, self.constant)
        # LAPACK reads by columns.
        chosen = matrix.T if columns is None else take(matrix.T, columns)
        return compressed(jnp.concatenate([chosen, side[None]]).T)


def folded(
    contents: Contents, is_involved: Array, is_removed: Array, usual_share: float
) -> tuple[Prior, Array]:
    """The prior that these factors and the old one leave, and whether all of them were finite.

    Args:
        contents: With only the factors that leave.
        is_involved: The coordinates that those factors or the old prior are on.
        is_removed: The coordinates that leave.
        usual_share: How many of the slots of each name such factors usually fill.
    """
    model, steps, size = Model.of(contents), _steps_so_far(contents), len(is_removed)

    def fold(model: Model, columns: Array | None) -> tuple[Prior, Array]:
        rows, own = model.root(columns), (is_removed, steps)
        removed, moves = own if columns is None else take(own, columns)
        is_finite = jnp.all(jnp.isfinite(einsum("ij,j->i", rows, jnp.ones_like(rows[0]))))
        whole = jnp.where(is_finite, rows, 0)
        rows = marginalized(whole, jnp.append(removed, False))
        if jnp.finfo(rows.dtype).bits <= 32:  # in float64 that noise takes millions of steps to matter
            rows = without_noise(rows, column_lengths(whole))
        root = rows[:, :-1]
        # The model was for steps from the present values, and the prior is for steps from the first ones.
        offset = rows[:, -1] - einsum("kc,c->k", root, moves)
        # A product that is fused with a transpose takes several times as long.
        constant, transposed = lax.optimization_barrier(lax.stop_gradient((root, root.T)))
        return Prior(root, offset, einsum("ik,kj->ij", transposed, constant)), is_finite

    if size < LEAST_TO_NARROW:
        return fold(model, None)
    in_use = [own.is_used for _, own in sorted(contents.factors.items())]
    limits = [min(math.ceil(usual_share * len(own)), len(own)) for own in in_use]

    def narrowly() -> tuple[Prior, Array]:
        # What is not in use has zeros in its rows and columns.
        columns = marks_first(is_involved, size // 2)
        prior, is_finite = fold(model.only(list(map(marks_first, in_use, limits))), columns)
        return _widened(prior, columns, size), is_finite

    counts = jnp.stack([jnp.sum(own, dtype=jnp.int32) for own in (*in_use, is_involved)])
    is_over = jnp.any(counts > jnp.array([*limits, size // 2], jnp.int32))
    return lax.cond(in_any_member(is_over), lambda: fold(model, None), narrowly)


def _steps_so_far(contents: Contents) -> Array:
    """From the points of the new prior to the present values."""
    if not contents.first_estimates:
        return jnp.zeros_like(contents.prior.offset[1:])
    variables = contents.variables.items()
    return ravel(
        {
            kind: where_rows(own.is_held, jax.vmap(step_between)(own.first, own.values), 0)
            for kind, own in variables
        }
    )


def _widened(prior: Prior, columns: Array, size: int) -> Prior:
    """A prior on some of the coordinates, as one on all."""
    width = len(columns)
    places = jnp.full(size, width, jnp.int32).at[columns].set(jnp.arange(width, dtype=jnp.int32))

    def spread(rows: Array) -> Array:
        return take(jnp.pad(rows, ((0, 1), (0, 0))), places)

    def lengthened(rows: Array) -> Array:
        return jnp.concatenate([rows[:-1], jnp.zeros((size - width, *rows.shape[1:]), rows.dtype), rows[-1:]])

    return Prior(lengthened(spread(prior.root.T).T), lengthened(prior.offset), spread(spread(prior.gram).T))
