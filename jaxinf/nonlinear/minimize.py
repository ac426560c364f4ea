"""The one loop, and its schedule on a CPU.

There a batch runs member by member, which keeps each in cache and lets it stop when it is done. For a small
problem, all that follows the user's function in an iteration is compiled as one kernel.
"""

import copy
import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.kernel import one_kernel, tuned
from jaxinf.linalg.qr import is_small
from jaxinf.nonlinear.dense import Dense
from jaxinf.nonlinear.dense_system import DenseSystem
from jaxinf.nonlinear.geodesic import accelerated
from jaxinf.nonlinear.graduation import Stage
from jaxinf.nonlinear.history import History
from jaxinf.nonlinear.problem import Problem, Vector, linearize
from jaxinf.nonlinear.trust_region import (
    RUNNING,
    Settings,
    State,
    advance,
    around,
    around_the_trial,
    initial_state,
)
from jaxinf.nonlinear.verdict import conclude


class Minimum(NamedTuple):
    """Where a solve ended."""

    x: Array  # the point
    cost: Array
    sides: Array | None  # which bounds hold which parameters, as `Box.sides` gives them
    summary: Any  # of the last model
    status: Array
    iterations: Array
    history: History | None


class Run(NamedTuple):
    """Where the loop ended, before the verdict."""

    packed: Any  # the state
    spent: Array  # the iterations of earlier runs
    history: History | None


def minimize(problem: Problem, x0: Vector, settings: Settings) -> Minimum:
    """Run the solver. The result has no derivative; `jaxinf.nonlinear.implicit` gives it one."""
    needs_only_the_jacobian = isinstance(settings.solver, Dense) and not settings.rule.is_second_order
    if not (needs_only_the_jacobian and is_small(problem.columns, problem.rows) and problem.mesh is None):
        # Jitted so that it is traced once for both platforms.
        whole = jax.jit(lambda *given: _finish(_Plain(), _run(_Plain(), *given), given[0], given[2]))
        return tuned(whole, whole)(problem, x0, settings)
    schedule = _Packed(initial_state(problem, x0, DenseSystem.blank(problem.centered(x0)[1]), settings))
    run = tuned(partial(_run, schedule), partial(_run, schedule.fused()))(problem, x0, settings)
    # Inside the loop over members, the few small operations of the verdict would add a third to the time.
    return _finish(schedule, run, problem, settings)


class _Plain:
    """How the loop holds its state and does an iteration."""

    def pack(self, state: State) -> Any:
        return state

    def unpack(self, packed: Any) -> State:
        return packed

    def iterate(self, packed: Any, problem: Problem, settings: Settings) -> Any:
        if settings.solver.corrects(settings.rule):
            correction = settings.solver.correction(*around_the_trial(problem, packed))
            packed = dataclasses.replace(packed, trial=packed.trial + correction, correction=correction)
        there, state = around_the_trial(problem, packed)
        return advance(
            packed, settings.solver.model(there, state, settings), there.chart, problem.box, settings
        )


class _Packed(_Plain):
    """The state as one vector. Copying its arrays one by one made small fits 60% slower."""

    def __init__(self, example: State) -> None:
        leaves, structure = jax.tree.flatten(example)
        layout = [(leaf.shape, leaf.dtype) for leaf in leaves]
        sizes, dtype = [leaf.size for leaf in leaves], example.x.dtype

        # These are jitted so that they are traced once for both platforms.
        @jax.jit
        def pack(state: State) -> Array:
            return jnp.concatenate([leaf.astype(dtype).ravel() for leaf in jax.tree.leaves(state)])

        @jax.jit
        def unpack(packed: Array) -> State:
            pieces = zip(lax.split(packed, sizes), layout, strict=True)
            return jax.tree.unflatten(
                structure, [x.reshape(shape).astype(kind) for x, (shape, kind) in pieces]
            )

        @jax.jit
        def update(packed: Array, columns: Array, residual: Array, *options: Any) -> Array:
            return pack(advance(unpack(packed), DenseSystem.of(columns, residual), *options))

        self.update: Any = update
        self.pack, self.unpack = pack, unpack  # type: ignore[method-assign]

    def fused(self) -> "_Packed":
        """The same, with the update as one kernel."""
        twin = copy.copy(self)
        twin.update = one_kernel(self.update)
        return twin

    def iterate(self, packed: Any, problem: Problem, settings: Settings) -> Any:
        there, state = around_the_trial(problem, self.unpack(packed))
        return self.update(packed, *_linearize(there, state.trial), there.chart, problem.box, settings)


@jax.jit
def _linearize(problem: Problem, x: Vector) -> tuple[Array, Array]:
    return linearize(problem.model, x)


def _run(schedule: _Plain, problem: Problem, x0: Vector, settings: Settings) -> Run:
    is_graduated = any(term.is_graduated for term in problem.terms)
    template = dataclasses.replace(problem, widening=jnp.ones((), x0.dtype) if is_graduated else None)
    blank = settings.solver.blank(*template.centered(x0), settings)

    def begin(x: Vector) -> Any:
        return schedule.pack(initial_state(problem, x, blank, settings))

    def descend(problem: Problem, x: Vector, settings: Settings, spent: Array, history: Any) -> Run:
        """One run of the loop, after `spent` iterations of earlier ones."""

        def iterate(carry: tuple[Any, Any]) -> tuple[Any, Any]:
            packed, history = carry
            new = schedule.iterate(packed, problem, settings)
            if history is not None:
                after = schedule.unpack(new)
                history = history.noted(spent + after.iterations, schedule.unpack(packed), after)
            if settings.rule.geodesic:
                after = schedule.unpack(new)
                new = schedule.pack(accelerated(around(problem, after), after))
            return new, history

        packed, history = lax.while_loop(
            lambda carry: schedule.unpack(carry[0]).status == RUNNING, iterate, (begin(x), history)
        )
        return Run(packed, spent, history)

    history = History.blank(settings.history_length, x0.dtype) if settings.history_length else None
    if not is_graduated:
        return descend(problem, x0, settings, jnp.int32(0), history)

    def stage(carry: tuple[Stage, Run]) -> tuple[Stage, Run]:
        last, run = carry
        before = schedule.unpack(run.packed)
        spent = run.spent + before.iterations + 1
        new, start, stopping = last.next(
            problem, x0, around(problem, before).point(before.x), settings.stopping, spent
        )
        loose = dataclasses.replace(settings, stopping=stopping)
        return new, descend(
            dataclasses.replace(problem, widening=new.widening), start, loose, spent, run.history
        )

    start = Stage.before_the_first(x0), Run(begin(x0), jnp.int32(0), history)
    return lax.while_loop(lambda carry: ~carry[0].is_last, stage, start)[1]


def _finish(schedule: _Plain, run: Run, problem: Problem, settings: Settings) -> Minimum:
    end = schedule.unpack(run.packed)
    problem = around(problem, end)
    sides, reduced, status = conclude(problem, end, settings, isinstance(schedule, _Packed))
    cost = end.system.cost
    return Minimum(
        problem.point(end.x), cost, sides, reduced.summary(), status, run.spent + end.iterations, run.history
    )
