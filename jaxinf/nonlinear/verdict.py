"""A second look at the endings that the linear model cannot decide.

The model takes a saddle point for a minimum, and it does not recognise a minimum at which the Jacobian loses
rank or the residual is mostly rounding error. Such endings are rare, so the exact Hessian is affordable.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.kernel import tuned
from jaxinf._core.maths import divide_or_zero, matmul
from jaxinf._core.members import rarely
from jaxinf._core.status import Status
from jaxinf.linalg.qr import length
from jaxinf.nonlinear.problem import Problem
from jaxinf.nonlinear.stopping import rounding
from jaxinf.nonlinear.trust_region import State

PROBE_LENGTH = 32


def final_status(problem: Problem, state: State) -> Array:
    """The status to report for the state in which the loop ended."""
    converged = state.status == int(Status.SUCCESS)
    # Descent ends at a saddle only if it began there, or if a symmetry, which also costs rank, led it there.
    may_be_saddle = state.system.is_deficient | (state.iterations == 0)
    fits_exactly = (state.system.residual_norm == 0) | (rounding(state.x, state.system) > 0.1)
    is_doubtful = (state.status == int(Status.STALLED)) | (converged & may_be_saddle & ~fits_exactly)
    # On a CPU this takes the members of a batch one at a time, so only the doubtful ones need a Hessian.
    examine = tuned(_examine_if, _examine_if)
    return rarely(is_doubtful, lambda: examine(problem, state, is_doubtful), state.status)


@jax.jit
def _examine_if(problem: Problem, state: State, is_doubtful: Array) -> Array:
    return lax.cond(is_doubtful, lambda: _examine(problem, state), lambda: state.status)


def _examine(problem: Problem, state: State) -> Array:
    curves_down, newton_decrease = _second_order_model(problem, state)
    converged = state.status == int(Status.SUCCESS)
    is_flat = newton_decrease <= rounding(state.x, state.system)
    is_stationary = converged | (is_flat & ~_sees_a_way_down(state))
    if_stationary = jnp.where(curves_down, jnp.int32(Status.SADDLE_POINT), jnp.int32(Status.SUCCESS))
    status = jnp.where(is_stationary, if_stationary, jnp.int32(Status.STALLED))
    return jnp.where(~converged & _is_held_by_noise(problem, state), jnp.int32(Status.SUCCESS), status)


def _sees_a_way_down(state: State) -> Array:
    """Whether a credible linear model puts the minimum elsewhere, as it does in a narrow, curved valley.

    There the Hessian shows only the walls. At a true minimum a model that disagrees is nearly singular, and
    its step leaves the region that the solver has visited.
    """
    system = state.system
    is_credible = ~system.is_deficient & jnp.all(jnp.abs(system.gauss_newton_step()) <= state.progress.reach)
    return is_credible & (system.reducible > 2 * rounding(state.x, system))


def _second_order_model(problem: Problem, state: State) -> tuple[Array, Array]:
    """Whether the cost curves down in some direction, and what a Newton step would gain, over |r|²."""
    x, norm, column_norms = state.x, state.system.residual_norm, state.system.column_norms
    eps = jnp.finfo(x.dtype).eps
    # A parameter with no effect so far has no scale either. The diagonal scaling below removes this choice.
    scale = jnp.where(state.scale > 0, state.scale, norm)
    # Measured against a scale from far away, a slope would underflow and pass for none.
    scale = jnp.where(column_norms > 0, jnp.minimum(scale, column_norms / eps**2), scale)

    def gradient(x: Array) -> Array:
        return problem.pull_back(x, problem.residual(x) / norm) / scale

    hessian = jax.vmap(lambda direction: jax.jvp(gradient, (x,), (direction,))[1])(jnp.diag(norm / scale))
    size = jnp.sqrt(jnp.maximum(jnp.abs(jnp.diagonal(hessian)), (column_norms / scale) ** 2))
    size = jnp.where(size > 0, size, 1)
    curvatures, axes = jnp.linalg.eigh(hessian / size[:, None] / size[None, :])
    slopes = matmul(state.system.gradient(scale) / size, axes)
    largest = jnp.max(jnp.abs(curvatures))
    decrease = jnp.sum(divide_or_zero(slopes**2, jnp.maximum(jnp.abs(curvatures), eps * largest))) / 2
    # Strong coupling between two parameters must not hide what moving one of them alone would gain.
    decrease = jnp.maximum(decrease, jnp.mean(slopes**2) / 2)
    # Along a curved line of minima the curvature is not zero but of the order of the remaining gradient.
    doubt = 100 * eps + 10 * length(slopes) * eps / rounding(x, state.system)
    return curvatures[0] < -doubt * largest, decrease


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
