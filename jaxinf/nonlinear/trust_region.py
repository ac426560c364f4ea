"""The trust-region iteration, as a pure update of its state. It never calls the residual itself.

An iteration evaluates the residual and its Jacobian at one trial point. A rejected step is an iteration like
any other, and so is the evaluation of the start, so the compiled loop holds the user's function once.

The scales, the radius and the size at which a parameter counts as zero all remember points that may be far
behind. So if the solver would stop while its model still promises a decrease, it first starts afresh.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.maths import divide_or_zero, select
from jaxinf._core.members import rarely
from jaxinf._core.records import record, static
from jaxinf._core.status import Status
from jaxinf.linalg.qr import safe_length
from jaxinf.nonlinear.bounded_step import bounded_trial
from jaxinf.nonlinear.box import Box
from jaxinf.nonlinear.chart import Chart
from jaxinf.nonlinear.problem import Problem, Vector
from jaxinf.nonlinear.secants import OFF, Secants
from jaxinf.nonlinear.steps import GaussNewton, StepRule
from jaxinf.nonlinear.stopping import Progress, Stopping, cost_resolution, rounding
from jaxinf.nonlinear.system import LinearSolver, System

RUNNING = -1
RISE_TOWARDS_A_ZERO = 0.01  # of |r|², in one step, under a model whose slopes are not the cost's
LEAST_GAIN = 1e-4
PLAIN_ITERATIONS = 8  # before such a model's steps may be accelerated


@record
class Settings:
    """How to solve a problem."""

    rule: StepRule
    solver: LinearSolver
    stopping: Stopping
    history_length: int = static(default=0)


@record
class State:
    """Where the solver is, and where it looks next."""

    x: Vector
    anchor: Array | None  # with manifolds: the point around which x and the trial are coordinates
    system: System  # the model at x
    promise: Array  # the part of the residual that the model can remove
    trial: Vector
    damping: Array  # of the step to the trial point
    correction: Vector | None  # the part of that step which geodesic acceleration or the solver added
    is_open: Array | None  # with bounds: the parameters on whose bounds nothing could be computed
    scale: Vector  # the largest norm that each column of the Jacobian has had since the last start
    radius: Array  # of the region, in the units of the residual
    progress: Progress
    secants: Secants | None  # under a model whose slopes are not the cost's
    is_start: Array  # whether the trial point is a start, and not a step of the model
    restart_norm: Array  # |r| at the last restart
    iterations: Array
    status: Array


def around(problem: Problem, state: State) -> Problem:
    """The problem in the coordinates of the state."""
    return problem if state.anchor is None else problem.centered(state.anchor)[0]


def around_the_trial(problem: Problem, state: State) -> tuple[Problem, State]:
    """The problem and the state in coordinates centred on the trial point, where the model is wanted."""
    if state.anchor is None:
        return problem, state
    there, trial = problem.centered(around(problem, state).point(state.trial))
    return there, dataclasses.replace(state, x=trial - (state.trial - state.x), trial=trial)


class Outcome(NamedTuple):
    """What a step achieved."""

    gain: Array  # the decrease of the cost, over the decrease that the model predicted
    best_fraction: Array  # of the step, at which a parabola through the costs is lowest
    is_unresolved: Array  # whether the change of the cost is too small to judge the step by
    is_harmless: Array  # whether the cost did not rise by more than that


def initial_state(problem: Problem, point: Array, blank: System, settings: Settings) -> State:
    """The state before the start is evaluated. `blank` is a model of the right shape."""
    x0 = problem.centered(point)[1]
    return State(
        x=x0,
        anchor=None if problem.chart is None else point,
        system=blank,
        promise=jnp.zeros((), x0.dtype),
        trial=x0,
        damping=jnp.zeros((), x0.dtype),
        correction=jnp.zeros_like(x0)
        if settings.rule.geodesic or settings.solver.corrects(settings.rule)
        else None,
        is_open=None if problem.box is None else jnp.zeros(x0.shape, bool),
        scale=jnp.zeros_like(x0),
        radius=jnp.zeros((), x0.dtype),
        progress=Progress.at(x0),
        secants=Secants.none(x0) if blank.slope_error else None,
        is_start=jnp.bool_(True),
        restart_norm=jnp.full((), jnp.inf, x0.dtype),
        iterations=jnp.int32(-1),
        status=jnp.int32(RUNNING),
    )


def free_parameters(box: Box | None, x: Vector, system: System) -> Array | None:
    """Which parameters no bound holds, or None without bounds."""
    return None if box is None else box.sides(x, system.gradient(system.column_norms)) == 0


def advance(
    state: State, at_trial: System, chart: Chart | None, box: Box | None, settings: Settings
) -> State:
    """Accept or reject the trial point, given the model and chart there; then stop, or choose the next."""
    rule, stopping, is_start = settings.rule, settings.stopping, state.is_start
    iterations, eps = state.iterations + 1, jnp.finfo(state.x.dtype).eps
    step = state.trial - state.x
    velocity = step if state.correction is None else step - state.correction
    outcome = _judge(state.x, step, velocity, state.system, at_trial)
    secants = state.secants
    if secants is not None:
        is_accelerated = _accelerates(state, secants, outcome)
        # The model predicts nothing for such a step, so the region stays as it is.
        outcome = outcome._replace(gain=jnp.where(is_accelerated, 0.5, outcome.gain))
    is_better = jnp.where(is_start, _suits_a_restart(state.system, at_trial), outcome.gain > LEAST_GAIN)
    accepted = (iterations == 0) | is_better
    there = (state.trial, None, at_trial) if chart is None else (chart.center, chart.anchor, at_trial)
    x, anchor, system = select(accepted, there, (state.x, state.anchor, state.system))

    scale = jnp.maximum(jnp.where(is_start | system.forgets_scales, 0, state.scale), system.column_norms)
    step_size = safe_length(jnp.where(is_start, scale * x, state.scale * velocity))
    first_radius = system.first_radius(rule, step_size)
    radius = _resized(state.radius, step_size, outcome)
    if system.is_iterative:
        # A step that an iterative solver left short says nothing against a wider region.
        radius = jnp.where(outcome.gain > 0.75, jnp.maximum(radius, state.radius), radius)
    radius = jnp.where(is_start, first_radius, radius)

    is_open = state.is_open
    if box is not None and is_open is not None:
        has_arrived = (step != 0) & ((state.trial == box.lower) | (state.trial == box.upper))
        is_open |= has_arrived & ~(_has_jacobian(at_trial) & jnp.isfinite(at_trial.residual_norm))
        box = box.narrowed(x, is_open, system.sensitivity())
    free = free_parameters(box, x, system)
    damped = system.for_region(rule, state.system, scale, radius)
    if secants is not None:
        undamped = system.for_region(GaussNewton(), state.system, scale, radius)
        damped = jax.tree.map(lambda a, b: a if a is b else jnp.where(is_accelerated, a, b), undamped, damped)
    reduced = damped.restricted(free)
    gauss_newton = reduced.gauss_newton_step()
    progress = state.progress.after(x, reduced, gauss_newton, scale, accepted)
    converged = stopping.has_converged(x, reduced, gauss_newton, progress, state.promise)
    restart_point, fresh_progress = progress.afresh(x)
    if box is None or free is None:
        next_step, damping = rule.step(reduced, gauss_newton, scale, radius)
        if secants is not None:
            accelerated = functools.partial(secants.after, step, gauss_newton, scale)
            plain = secants._replace(used=jnp.int32(OFF)), next_step
            secants, next_step = rarely(is_accelerated, accelerated, plain)
        system, trial = reduced, x + next_step
    else:
        trial, damping = bounded_trial(rule, box, x, system, free, reduced, scale, radius)
        next_step, restart_point = trial - x, box.clip(restart_point)

    stalled = progress.has_stalled(x, next_step)
    # The radius must not have cut the step short.
    is_whole = jnp.all(jnp.abs(next_step - gauss_newton) <= 0.01 * jnp.abs(gauss_newton) + eps * jnp.abs(x))
    finishes = is_whole & stopping.needs_one_last_step(x, reduced, gauss_newton, progress, state.promise)
    noise = rounding(x, system)
    restarts = (
        (converged | stalled)
        & ~finishes
        & (reduced.reducible > jnp.maximum(stopping.negligible_promise, 2 * noise))
        & (system.residual_norm < state.restart_norm * (1 - noise))
    )
    endings = [
        (~jnp.isfinite(system.residual_norm) | ~jnp.all(jnp.isfinite(x)), Status.NONFINITE_RESIDUAL),
        (~_has_jacobian(system), Status.NONFINITE_JACOBIAN),
        (finishes | (converged & ~restarts), Status.SUCCESS),
        (stalled & ~restarts, Status.STALLED),
        (iterations >= stopping.max_iterations, Status.MAX_ITERATIONS),
    ]
    status = jnp.int32(RUNNING)
    for holds, ending in reversed(endings):
        status = jnp.where(holds, jnp.int32(ending), status)
    return State(
        x=jnp.where(finishes, trial, x),
        anchor=anchor,
        system=system,
        promise=reduced.reducible * system.residual_norm,
        trial=jnp.where(restarts, restart_point, trial),
        damping=jnp.where(restarts, 0, damping),
        correction=state.correction,
        is_open=is_open,
        scale=scale,
        radius=radius,
        progress=select(restarts, fresh_progress, progress),
        secants=secants,
        is_start=restarts,
        restart_norm=jnp.where(restarts, system.residual_norm, state.restart_norm),
        iterations=iterations,
        status=status,
    )


def _accelerates(state: State, secants: Secants, outcome: Outcome) -> Array:
    """From when plain steps overshoot or circle where the cost is no guide, until the cost clearly rises."""
    falters = outcome.is_unresolved & ((outcome.gain < 0.75) | (state.progress.idle >= 2))
    begins = falters & (state.iterations >= PLAIN_ITERATIONS)
    return ~state.is_start & outcome.is_harmless & (begins | (secants.used != OFF))


def _suits_a_restart(here: System, there: System) -> Array:
    """Whether to restart from the point at which the vanishing parameters are zero."""
    # A parameter with no effect at zero could not leave again, so it must have nothing left to gain.
    is_trap = jnp.any((there.column_norms == 0) & (here.column_norms > 0))
    is_final = (there.residual_norm == 0) | (there.residual_norm == here.residual_norm)
    return _has_jacobian(there) & (is_final | (~is_trap & (there.residual_norm < here.residual_norm)))


def _has_jacobian(system: System) -> Array:
    return jnp.all(jnp.isfinite(system.column_norms))


def _judge(x: Vector, step: Vector, velocity: Vector, here: System, there: System) -> Outcome:
    """Compare the change of the cost with the model's prediction, both as fractions of |r|².

    The model predicts for `velocity`, which is the step without its correction.
    """
    slope, curvature = here.along(velocity)
    predicted = -slope - curvature / 2
    ratio = there.residual_norm / here.residual_norm
    measured = (1 - ratio) * (1 + ratio) / 2
    # Costs locate a minimum only to √eps. Closer in, the slopes at both ends of the step still give the
    # change of the cost, by the trapezoid rule.
    resolution = cost_resolution(x, here)
    if here.slope_error:
        # The solve seeks a zero of the model's gradient, and near it the cost says nothing of that.
        # Along a soft direction it may even rise at any rate, so only a large rise speaks against a step.
        doubt = jnp.maximum(here.slope_error * jnp.sqrt(jnp.abs(curvature)), RISE_TOWARDS_A_ZERO)
        resolution = jnp.maximum(resolution, doubt)
    is_unresolved = jnp.maximum(jnp.abs(measured), predicted) <= resolution
    integrated = -(here.along(step)[0] + there.along(step)[0] * ratio**2) / 2
    decrease = jnp.where(is_unresolved, integrated, measured)
    if here.slope_noise is not None:
        decrease = jnp.where(is_unresolved & (curvature < here.slope_noise**2), predicted, decrease)
    # A trial point outside the residual's domain is a bad step, not a failed solve.
    is_usable = jnp.isfinite(decrease) & _has_jacobian(there) & (predicted > 0)
    gain = jnp.where(is_usable, decrease / predicted, -jnp.inf)
    best_fraction = jnp.where(is_usable, divide_or_zero(slope, 2 * (decrease + slope)), 0.25)
    return Outcome(gain, best_fraction, is_unresolved, (measured >= -resolution) & _has_jacobian(there))


def _resized(radius: Array, step_size: Array, outcome: Outcome) -> Array:
    """The next radius: smaller after a poor step, larger after one that went as predicted."""
    shrunk = jnp.minimum(step_size, radius) * jnp.clip(outcome.best_fraction, 0.1, 0.5)
    grown = step_size * jnp.where(jnp.abs(outcome.gain - 1) < 0.01, 10, 2).astype(radius.dtype)
    return jnp.where(outcome.gain < 0.25, shrunk, jnp.where(outcome.gain > 0.75, grown, radius))
