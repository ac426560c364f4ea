"""The loop of EM, MAP and variational Bayes: a fixed-point iteration whose objective never falls."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.maths import select
from jaxinf._core.members import rarely
from jaxinf._core.status import Status
from jaxinf.learning.acceleration import Accelerator
from jaxinf.learning.escapes import Escapes
from jaxinf.learning.family import Step
from jaxinf.learning.progress import report

MOST_HALVINGS = 12
# A slow iteration gains little in any one step, so it must stay quiet for a share of the time it has taken.
FEWEST_QUIET_STEPS = 6
QUIET_SHARE = 8
# What has been tried since the objective last rose. A probe is never taken, and an escape only if it gains.
NOTHING, PROBE, ESCAPE, EVERYTHING = range(4)


class Climb(NamedTuple):
    """Where the iteration ended."""

    state: Any
    step: Step  # taken at `state`
    history: Array
    iterations: Array
    status: Array


class _Loop(NamedTuple):
    best: Climb
    trial: Any
    extrapolated: Array  # whether the trial is the accelerator's
    memory: Any
    halvings: Array
    fall: Array  # of the last whole step that was refused
    anchor: Array  # the objective when it last rose by more than the tolerance
    quiet: Array  # the steps since then
    tried: Array
    running: Array


def climb(
    step: Callable[[Any], Step],
    start: Any,
    *,
    size: Array,
    max_iterations: int,
    tolerance: Array,
    progress: bool,
    accelerator: Accelerator | None = None,
    escapes: Escapes | None = None,
    shortcut: tuple[Any, Array] | None = None,
) -> Climb:
    """Iterate `step` from `start`. `size` counts the terms of the objective, for its rounding error.

    There is one call of `step`, so it is compiled once, and a refused trial is an iteration. A `shortcut` is
    a state to try in place of the first step, and whether to do so.
    """
    step = jax.jit(step)
    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(step, start))
    dtype = blank.objective.dtype
    eps, lowest = jnp.finfo(dtype).eps, jnp.full((), -jnp.inf, dtype)

    def advance(loop: _Loop) -> _Loop:
        best, found, first = loop.best, step(loop.trial), loop.best.iterations < 0
        iteration, fall = best.iterations + 1, best.step.objective - found.objective
        rounding = 2 * eps * (abs(found.objective) + size.astype(dtype))
        gains = jnp.isfinite(found.objective) & (
            found.objective >= jnp.maximum(loop.anchor, best.step.objective) - rounding
        )
        gains &= loop.tried != PROBE
        state, taken = select(gains | first, (loop.trial, found), (best.state, best.step))

        overshot = ~gains & ~loop.extrapolated
        halvings = jnp.where(overshot, loop.halvings + 1, 0)
        fall = jnp.where(overshot & (loop.halvings == 0), fall, loop.fall)
        rose = gains & (found.objective > loop.anchor + jnp.maximum(tolerance, rounding))
        escaped = gains & (loop.tried == ESCAPE)
        quiet = jnp.where(rose | escaped, 0, loop.quiet + (gains | overshot).astype(jnp.int32))

        trial, extrapolated, memory = taken.next, jnp.bool(False), None
        if accelerator is not None:
            trial, extrapolated, memory = accelerator.propose(
                loop.memory, iteration, state, taken.next, gains, loop.extrapolated
            )
        if shortcut is not None:
            trial, extrapolated = select(first & shortcut[1], (shortcut[0], True), (trial, extrapolated))
        trial = select(overshot, jax.tree.map(_halfway, state, loop.trial), trial)

        moves = jnp.stack(
            [(a != b).any() for a, b in zip(*map(jax.tree.leaves, (state, taken.next)), strict=True)]
        )
        settled = ~moves.any() | (~overshot & (quiet >= FEWEST_QUIET_STEPS + iteration // QUIET_SHARE))
        tried = jnp.where(rose, NOTHING, jnp.where(loop.tried == NOTHING, loop.tried, EVERYTHING))
        if escapes is not None:
            is_due = settled & (tried == NOTHING) & (iteration < max_iterations - 1)
            way, kind = rarely(
                is_due | (loop.tried == PROBE),
                lambda: _escape(escapes, state, is_due, loop, found.next),
                (trial, jnp.int32(NOTHING)),
            )
            leaves = kind != NOTHING
            trial, tried = select(leaves, (way, kind), (trial, tried))
            settled, extrapolated = settled & ~leaves, extrapolated | leaves
        stuck = halvings > MOST_HALVINGS
        # Far from the origin the objective is noisier than `rounding`, and a fall is then no failure.
        noise_alone = fall <= jnp.sqrt(eps) * (abs(taken.objective) + size.astype(dtype))
        outcomes = [
            (taken.objective == -jnp.inf, Status.IMPOSSIBLE_OBSERVATIONS),
            (~jnp.isfinite(taken.objective), Status.OVERFLOW),
            (stuck & ~noise_alone, Status.NO_ASCENT),
            (settled | stuck, Status.SUCCESS),
        ]
        status = jnp.int32(Status.MAX_ITERATIONS)
        for holds, code in reversed(outcomes):
            status = jnp.where(holds, jnp.int32(code), status)
        if progress:
            report(iteration, taken.objective)
        return _Loop(
            Climb(state, taken, best.history.at[iteration].set(taken.objective), iteration, status),
            trial,
            extrapolated & ~overshot,
            memory,
            halvings,
            fall,
            jnp.where(rose, found.objective, loop.anchor),
            quiet,
            tried,
            (status == Status.MAX_ITERATIONS.value) & (iteration < max_iterations),
        )

    zero, history = jnp.int32(0), jnp.zeros(max_iterations + 1, dtype)
    nothing = Climb(start, blank._replace(objective=lowest), history, zero - 1, zero)
    memory = None if accelerator is None else accelerator.begin(start)
    first = _Loop(nothing, start, jnp.bool(False), memory, zero, lowest, lowest, zero, zero, jnp.bool(True))
    best = lax.while_loop(lambda loop: loop.running, advance, first).best
    if progress:
        report(best.iterations, best.step.objective, finished=True)
    later = jnp.arange(max_iterations + 1, dtype=jnp.int32) > best.iterations
    status = best.status
    if best.step.collapsed is not None:
        ended_well = (status == Status.SUCCESS.value) | (status == Status.MAX_ITERATIONS.value)
        status = jnp.where(ended_well & best.step.collapsed.any(), jnp.int32(Status.COLLAPSED), status)
    return best._replace(history=jnp.where(later, best.step.objective, best.history), status=status)


def _escape(escapes: Escapes, state: Any, is_due: Array, loop: _Loop, image: Any) -> tuple[Any, Array]:
    """What to try before the end, and its kind. `image` is the step from the last trial."""
    (stirred, is_stirred), (lifted, is_lifted) = escapes.stirred(state), escapes.lifted(state)
    revived, is_revived = escapes.revived(state, loop.trial, image)
    is_revived &= loop.tried == PROBE
    kind = jnp.where(
        is_revived | (is_due & is_stirred), ESCAPE, jnp.where(is_due & is_lifted, PROBE, NOTHING)
    )
    return select(is_revived, revived, select(is_stirred, stirred, lifted)), kind.astype(jnp.int32)


def _halfway(a: Array, b: Array) -> Array:
    # A logit may be -inf.
    return jnp.where(a == b, a, a + (b - a) / 2) if jnp.issubdtype(a.dtype, jnp.floating) else a
