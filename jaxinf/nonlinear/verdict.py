"""A second look at the endings that the linear model cannot decide.

The model takes a saddle point for a minimum, and it does not recognise a minimum at which the Jacobian loses
rank or the residual is mostly rounding error. Such endings are rare, so the exact Hessian is affordable.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.kernel import tuned
from jaxinf._core.members import rarely
from jaxinf._core.status import Status
from jaxinf.linalg.qr import length
from jaxinf.nonlinear.problem import Problem, Vector, pull_back
from jaxinf.nonlinear.stopping import rounding
from jaxinf.nonlinear.system import SecondOrder, System
from jaxinf.nonlinear.trust_region import Settings, State

PROBE_LENGTH = 32


def conclude(
    problem: Problem, state: State, settings: Settings, may_be_a_batch: bool
) -> tuple[Array | None, System, Array]:
    """For the state in which the loop ended: `Box.sides`, the model of the free parameters, the status."""
    system, sides, free = state.system, None, None
    if problem.box is not None and state.is_open is not None:
        box = problem.box.narrowed(state.x, state.is_open, system.sensitivity())
        sides = box.sides(state.x, system.gradient(system.column_norms))
        free = sides == 0
        system = system.restricted(free)
    state = dataclasses.replace(state, system=system)

    converged, stalled = state.status == int(Status.SUCCESS), state.status == int(Status.STALLED)
    # Descent ends at a saddle only if it began there, or if a symmetry led it there.
    may_be_saddle = system.may_hide_a_saddle | (state.iterations == 0) | settings.rule.is_second_order
    fits_exactly = (system.residual_norm == 0) | (rounding(state.x, system) > 0.1)
    is_doubtful = stalled | (converged & may_be_saddle & ~fits_exactly)
    # On a CPU this takes the members of a batch one at a time, so only the doubtful ones need a Hessian.
    examine = tuned(_examine_if, _examine_if) if may_be_a_batch else _examine_if
    status = state.status
    if settings.stopping.examines_endings:
        status = rarely(is_doubtful, lambda: examine(is_doubtful, problem, state, free), status)
    is_too_coarse = converged & settings.stopping.is_too_coarse(problem, state.x, system)
    status = jnp.where(is_too_coarse, jnp.int32(Status.TOO_COARSE), status)
    is_adrift = (converged | stalled) & problem.rejects_everything(state.x)
    return sides, system, jnp.where(is_adrift, jnp.int32(Status.NO_INLIERS), status)


@jax.jit
def _examine_if(is_doubtful: Array, problem: Problem, state: State, free: Array | None) -> Array:
    return lax.cond(is_doubtful, lambda: _examine(problem, state, free), lambda: state.status)


def _examine(problem: Problem, state: State, free: Array | None) -> Array:
    model, noise = _second_order_model(problem, state, free), rounding(state.x, state.system)
    eps = jnp.finfo(state.x.dtype).eps
    # Along a curved line of minima the curvature is not zero but of the order of the remaining gradient.
    curves_down = model.least_curvature < -(100 * eps + 10 * model.slope * eps / noise)
    if_stationary = jnp.where(curves_down, jnp.int32(Status.SADDLE_POINT), jnp.int32(Status.SUCCESS))

    def after_a_stall() -> Array:
        is_stationary = (model.newton_decrease() <= noise) & ~_sees_a_way_down(state)
        status = jnp.where(is_stationary, if_stationary, jnp.int32(Status.STALLED))
        return jnp.where(_is_held_by_noise(problem, state), jnp.int32(Status.SUCCESS), status)

    return rarely(state.status != int(Status.SUCCESS), after_a_stall, if_stationary)


def _sees_a_way_down(state: State) -> Array:
    """Whether a credible linear model puts the minimum elsewhere, as it does in a narrow, curved valley.

    There the Hessian shows only the walls. At a true minimum a model that disagrees is nearly singular, and
    its step leaves the region that the solver has visited.
    """
    system = state.system
    is_credible = ~system.is_deficient & jnp.all(jnp.abs(system.gauss_newton_step()) <= state.progress.reach)
    return is_credible & (system.reducible > 2 * rounding(state.x, system))


def _second_order_model(problem: Problem, state: State, free: Array | None) -> SecondOrder:
    x, norm, column_norms = state.x, state.system.residual_norm, state.system.column_norms
    # A parameter with no effect so far has no scale either.
    scale = jnp.where(state.scale > 0, state.scale, norm)
    # Measured against a scale from far away, a slope would underflow and pass for none.
    scale = jnp.where(column_norms > 0, jnp.minimum(scale, column_norms / jnp.finfo(x.dtype).eps ** 2), scale)

    def gradient(x: Vector) -> Vector:
        return pull_back(problem.residual, x, problem.residual(x) / norm) / scale

    def only_free(vector: Vector) -> Vector:
        return vector if free is None else jnp.where(free, vector, 0)

    def hessian(direction: Vector) -> Vector:
        return only_free(jax.jvp(gradient, (x,), (only_free(direction) * (norm / scale),))[1])

    return state.system.second_order_model(hessian, scale)


def _is_held_by_noise(problem: Problem, state: State) -> Array:
    """Whether the model is right far beyond its minimum and yet wrong at it, which only noise can cause."""
    system = state.system

    def relative_error(multiple: Array) -> Array:
        step = system.gauss_newton_step() * multiple
        residual, predicted = jax.jvp(problem.residual, (state.x,), (step,))
        error = problem.residual(state.x + step) - residual - predicted
        return length(error / system.residual_norm) / length(predicted / system.residual_norm)

    beyond = PROBE_LENGTH / jnp.sqrt(system.reducible)
    near, far = jax.vmap(relative_error)(jnp.stack([jnp.ones_like(beyond), beyond]))
    # An error below this could not hide the decrease that the Gauss-Newton step promises.
    is_noisy = near > 0.1 * system.reducible
    return (far < 0.1) & (is_noisy | (system.reducible <= 2 * rounding(state.x, system)))
