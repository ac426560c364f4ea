"""The loop of gradient fitting. It alternates surveys and climbs, and only a survey can end it with success.

Every pass over the data, whatever its purpose, is one iteration of one flat loop, so the gradient is compiled
once.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.maths import select
from jaxinf._core.members import in_any_member
from jaxinf._core.status import Status
from jaxinf.learning.coordinates import Coordinates
from jaxinf.learning.descent import Descender, Objective
from jaxinf.learning.line_search import Search, Searcher
from jaxinf.learning.progress import report
from jaxinf.learning.survey import Point, Shape, Survey, Surveyor

# What the next pass over the data is for.
CENTRE, PROBE, SEARCH, DESCEND = range(4)
# The most coordinates to probe one by one: for L-BFGS, which gains from it, and for other optimisers.
MOST_PROBES = 128
MOST_PROBES_TO_JUDGE = 24
MOST_EXCUSED = 1e-3  # nats
# A root's slope, for each observation, is about its variance's shortfall as a factor.
FAR_TOO_SMALL = 8


class Ascent(NamedTuple):
    """Where the loop ended."""

    point: Array
    value: Array
    history: Array
    iterations: Array
    status: Array


class _State(NamedTuple):
    phase: Array
    centre: Array
    free: Array
    trial: Array
    best: Point
    survey: Survey
    shape: Shape
    search: Search
    descent: Any
    anchor: Array  # the objective at the last survey
    inflated: Array  # and when variances last grew by themselves
    barren: Array  # the climbs in a row that gained nothing
    escaped: Array  # whether one of those was an escape
    searches: Array  # whether L-BFGS climbs: there is no other optimiser, or it has ceased to gain
    status: Array


class _Stages:
    """The transitions of the loop."""

    def __init__(
        self, coordinates: Coordinates, descender: Descender | None, steps: Array, tolerance: Array
    ) -> None:
        self.coordinates, self.descender, self.steps, self.tolerance = (
            coordinates,
            descender,
            steps,
            tolerance,
        )
        most = MOST_PROBES if descender is None else MOST_PROBES_TO_JUDGE
        self.surveyor = Surveyor(coordinates.is_root, tolerance.dtype, most)
        self.searcher = Searcher(coordinates.is_root, self.surveyor.is_full)

    def first(self, centre: Array) -> _State:
        zeros, zero, no, shape = jnp.zeros_like(centre), jnp.int32(0), jnp.bool(False), self.surveyor.blank()
        free, best = self.coordinates.free(centre), Point(zeros, jnp.full((), -jnp.inf, centre.dtype), zeros)
        parts = (
            self.surveyor.begin(centre, free, zeros, self.steps),
            shape,
            self.searcher.begin(shape, best, no),
        )
        descent = self.descender and self.descender.first(zeros)
        running = jnp.int32(Status.MAX_ITERATIONS)
        return _State(
            zero + CENTRE,
            centre,
            free,
            zeros,
            best,
            *parts,
            descent,
            best.value,
            best.value,
            zero,
            no,
            jnp.bool(self.descender is None),
            running,
        )

    def _size(self, state: _State) -> Array:
        return abs(state.best.value) + self.steps

    def _noise(self, state: _State) -> Array:
        return state.survey.noise * self._size(state)

    def centred(self, state: _State, found: Point) -> _State:
        is_first = state.best.value == -jnp.inf
        failure = _first(
            (~is_first, Status.NO_ASCENT),
            (found.value == -jnp.inf, Status.IMPOSSIBLE_OBSERVATIONS),
            (~jnp.isfinite(found.value), Status.OVERFLOW),
            otherwise=Status.NONFINITE_GRADIENT,
        )
        best = found._replace(value=jnp.where(found.is_finite | is_first, found.value, state.best.value))
        state = state._replace(best=best, status=jnp.where(found.is_finite, state.status, failure))
        survey = self.surveyor.begin(state.centre, state.free, state.shape.units, self._size(state))
        # Under a variance that is far too small, all else would bend to fit the data exactly, and be lost in
        # a narrow valley. So it first grows by itself, to where EM would put it.
        excess = jnp.where(self.coordinates.is_root, found.gradient / self.steps, 0)
        growth = jnp.where(excess > FAR_TOO_SMALL, jnp.log1p(excess) / 2, 0)
        inflates = growth.any() & (found.value > state.inflated + self.steps)
        search = self.searcher.begin(state.shape._replace(escape=growth), best, jnp.bool(True))
        search = search._replace(length=jnp.ones_like(search.length))
        inflating = state._replace(phase=jnp.int32(SEARCH), trial=growth, search=search, inflated=found.value)
        return select(inflates, inflating, self._probing(state, survey))

    def probed(self, state: _State, found: Point) -> _State:
        arguments = state.centre, state.free, state.best, found, self._size(state)
        return self._probing(state, self.surveyor.record(state.survey, *arguments))

    def _probing(self, state: _State, survey: Survey) -> _State:
        return state._replace(
            phase=jnp.int32(PROBE), survey=survey, trial=self.surveyor.probe(survey, state.free)
        )

    def is_surveyed(self, state: _State) -> Array:
        is_running = state.status == Status.MAX_ITERATIONS.value
        return is_running & (state.phase == PROBE) & self.surveyor.is_done(state.survey)

    def judged(self, state: _State) -> _State:
        """After a survey: the end, or the start of a climb."""
        best, level = state.best, jnp.maximum(self.tolerance, self._noise(state))
        shape = self.surveyor.shape(
            state.survey, state.free, best.gradient, self._size(state), self.tolerance
        )
        barren = jnp.where(best.value > state.anchor + level, 0, state.barren + 1)
        escaped = state.escaped & (barren > 0)
        # Rounding may put the tolerance out of reach, and scales alone may hide a gain. A climb tells.
        # Noise beyond plain rounding can also mean a model that the dtype cannot hold, so it excuses little.
        excused = jnp.maximum(
            self.tolerance, jnp.maximum(2 * self.surveyor.eps * self._size(state), MOST_EXCUSED)
        )
        is_near = (shape.promise <= self.tolerance) & self.surveyor.is_full
        is_near |= (barren > 0) & (shape.promise <= 4 * jnp.minimum(level, excused))
        is_doubtful = shape.escape.any() & ~escaped
        escapes = is_doubtful & (is_near | (barren > 0))
        # First-order steps stall in a narrow valley, which scales alone do not show. L-BFGS goes on.
        patience = 2 if self.descender is None else jnp.where(state.searches, 2, self.descender.MOST_BARREN)
        is_stuck = (barren > patience) & ~is_doubtful
        hands_over = ~state.searches & jnp.where(is_near & ~is_doubtful, not self.surveyor.is_full, is_stuck)
        status = _first(
            (hands_over, Status.MAX_ITERATIONS),
            (is_near & ~is_doubtful, Status.SUCCESS),
            (is_stuck, Status.NO_ASCENT),
            otherwise=Status.MAX_ITERATIONS,
        )
        search = self.searcher.begin(shape, best, escapes)
        state = state._replace(
            phase=jnp.int32(SEARCH),
            trial=self.searcher.trial(search, best),
            shape=shape,
            search=search,
            anchor=best.value,
            barren=jnp.where(hands_over, 0, barren),
            escaped=escaped | escapes,
            searches=state.searches | hands_over,
            status=status,
        )
        if self.descender is None:
            return state
        descent = self.descender.begin(state.descent, shape, best, state.free)
        descending = state._replace(phase=jnp.int32(DESCEND), descent=descent)
        return select(escapes | state.searches, state, descending)

    def searched(self, state: _State, found: Point) -> _State:
        arguments = state.shape, state.best, found, self._noise(state), self.tolerance
        search, best = self.searcher.advance(state.search, *arguments)
        state = state._replace(search=search, best=best, trial=self.searcher.trial(search, best))
        return self._recentred_if(search.ended, state)

    def descended(self, state: _State, found: Point) -> _State:
        assert self.descender is not None
        arguments = state.best, found, self._noise(state), self.tolerance
        descent, best, stalled = self.descender.advance(state.descent, *arguments)
        return self._recentred_if(
            stalled | self.searcher.is_far(best), state._replace(descent=descent, best=best)
        )

    def _recentred_if(self, condition: Array, state: _State) -> _State:
        centre, zeros = self.coordinates.recentred(state.centre, state.best.step), jnp.zeros_like(state.trial)
        # A climb across a plateau has gained nothing yet, but is not in vain.
        anchor = jnp.where(self.searcher.is_far(state.best), -jnp.inf, state.anchor)
        moved = state._replace(
            phase=jnp.int32(CENTRE),
            centre=centre,
            free=self.coordinates.free(centre),
            trial=zeros,
            best=state.best._replace(step=zeros),
            anchor=anchor,
        )
        return select(condition, moved, state)


def _first(*outcomes: tuple[Array, Status], otherwise: Status) -> Array:
    status = jnp.int32(otherwise)
    for holds, code in reversed(outcomes):
        status = jnp.where(holds, jnp.int32(code), status)
    return status


def ascend(
    objective: Objective, descender: Descender | None, max_iterations: int, tolerance: Array, progress: bool
) -> Ascent:
    """Maximise by L-BFGS, or by the descender's optimiser."""
    coordinates = objective.coordinates
    stages = _Stages(coordinates, descender, objective.steps, tolerance)
    branches = [stages.centred, stages.probed, stages.searched] + [stages.descended] * (descender is not None)

    def advance(loop: tuple[_State, Array, Array]) -> tuple[_State, Array, Array]:
        state, history, iteration = loop[0], loop[1], loop[2] + 1
        if descender is None:
            found = objective(state.centre, state.trial)
        else:
            found, descent = descender.visit(state.descent, state.centre, state.trial, state.phase == DESCEND)
            state = state._replace(descent=descent)
        found = found._replace(gradient=jnp.where(state.free, found.gradient, 0))
        state = lax.switch(state.phase, branches, state, found)
        due = stages.is_surveyed(state)
        state = lax.cond(in_any_member(due), lambda s: select(due, stages.judged(s), s), lambda s: s, state)
        if progress:
            report(iteration, state.best.value)
        return state, history.at[iteration].set(state.best.value), iteration

    def is_running(loop: tuple[_State, Array, Array]) -> Array:
        return (loop[0].status == Status.MAX_ITERATIONS.value) & (loop[2] < max_iterations)

    first = stages.first(coordinates.point(coordinates.start))
    history = jnp.zeros(max_iterations + 1, tolerance.dtype)
    first = jax.tree.map(jnp.asarray, first)
    state, history, iterations = lax.while_loop(is_running, advance, (first, history, jnp.int32(-1)))
    value = state.best.value
    if progress:
        report(iterations, value, finished=True)
    history = jnp.where(jnp.arange(len(history), dtype=jnp.int32) > iterations, value, history)
    return Ascent(coordinates.moved(state.centre, state.best.step), value, history, iterations, state.status)
