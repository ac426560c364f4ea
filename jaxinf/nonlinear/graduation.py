"""Graduated non-convexity: the falling sequence of loss scales, each of which gets a run of the solver."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxinf.linalg.qr import safe_length
from jaxinf.nonlinear.problem import Problem
from jaxinf.nonlinear.stopping import Stopping

CONVEX_MARGIN = 2.5  # the standard losses are convex up to 0.44 of their scale, or further
NARROWING = 1.4
STAGE_TOLERANCE = 0.02
STAGE_ITERATIONS = 25


class Stage(NamedTuple):
    """One run of the solver.

    A wide scale lets the outliers drag a good start away, and narrowing it does not always lead back. So
    stage 0 tries the loss itself, and the last stage starts from there if the stages between have found
    nothing better.
    """

    number: Array
    widening: Array
    is_last: Array
    direct: Array  # the point at which stage 0 ended

    @classmethod
    def before_the_first(cls, start: Array) -> "Stage":
        """The stage whose `next` is stage 0."""
        return cls(jnp.int32(-1), jnp.ones((), start.dtype), jnp.bool_(False), start)

    def next(
        self, problem: Problem, start: Array, end: Array, limits: Stopping, spent: Array
    ) -> tuple["Stage", Array, Stopping]:
        """The following stage, the point to begin it at and when to stop it, given where this one ended."""
        number, left = self.number + 1, limits.max_iterations - spent
        direct, point = jnp.where(number <= 1, end, self.direct), jnp.where(number <= 1, start, end)
        costs, sizes = lax.map(lambda point: _survey(problem, point), jnp.stack([point, direct]))
        widening = jnp.fmin(
            jnp.where(number > 1, self.widening / NARROWING, jnp.inf), CONVEX_MARGIN * sizes[0]
        )
        is_last = (left <= 1) | ((number > 0) & ~((widening > 1) & (widening < jnp.inf)))
        stopping = dataclasses.replace(
            limits,
            tolerance=jnp.where(is_last, limits.tolerance, jnp.maximum(limits.tolerance, STAGE_TOLERANCE)),
            max_iterations=jnp.where(is_last, left, jnp.minimum(left - 1, STAGE_ITERATIONS)),
        )
        stage = Stage(number, jnp.where(is_last | (number == 0), 1, widening), is_last, direct)
        return stage, jnp.where(is_last & (costs[1] < costs[0]), direct, point), stopping


def expect_no_graduation(problem: Problem) -> None:
    """Raise `ValueError` for a loss that needs a solver that converges at each stage."""
    if any(term.is_graduated for term in problem.terms):
        raise ValueError(
            "loss is Graduated, which only least_squares can follow: pass the loss itself, and narrow its "
            "scale from one call to the next"
        )


def _survey(problem: Problem, point: Array) -> tuple[Array, Array]:
    """|r̃| under the losses themselves; and the largest finite |r| / scale of a graduated block, or 1."""
    pieces = list(zip(problem.terms, problem.function(point), strict=True))
    sizes = problem.joined([term.blocks(raw).size for term, raw in pieces if term.is_graduated])
    norm = safe_length(problem.joined([term.rooted(raw) for term, raw in pieces]))
    return norm, jnp.max(sizes, where=jnp.isfinite(sizes), initial=1)
