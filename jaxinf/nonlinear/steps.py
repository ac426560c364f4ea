"""Step rules: how to minimise the linear model within the trust region |scale · step| ≤ radius."""

import abc
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.maths import divide_or_zero
from jaxinf._core.members import rarely
from jaxinf._core.records import record
from jaxinf.linalg.qr import length
from jaxinf.nonlinear.stopping import safe_length
from jaxinf.nonlinear.system import DenseSystem, Vector

RADIUS_SLACK = 0.1  # the radius is a guess, so a step need not meet it more closely than this
MOST_DAMPING_TRIALS = 10


class StepRule(abc.ABC):
    """What the trust-region loop asks of a `method`."""

    @abc.abstractmethod
    def first_radius(self, start_size: Array, residual_norm: Array) -> Array:
        """The radius to begin with, given |scale · x0| and |r(x0)|."""

    @abc.abstractmethod
    def step(self, system: DenseSystem, gauss_newton: Vector, scale: Vector, radius: Array) -> Vector:
        """A step that lowers the model's cost within the region, given the model's own minimiser."""


@record
class GaussNewton(StepRule):
    """Steps to the minimum of the linearised problem, shortened only after one of them fails.

    It is the faster choice from a good start, and solves a linear problem in one step. From a poor start it
    can stall where `LevenbergMarquardt` does not.

    Example:
        >>> from jaxinf.nonlinear import GaussNewton, least_squares
        >>> sol = least_squares(lambda x: x**2 - 2, 1.0, method=GaussNewton())
        >>> print(f"{sol.x:.4f}")
        1.4142

    Reference:
        Nocedal and Wright, Numerical Optimization, 2nd edition, section 10.3.
    """

    def first_radius(self, start_size: Array, residual_norm: Array) -> Array:
        return jnp.full_like(start_size, jnp.inf)

    def step(self, system: DenseSystem, gauss_newton: Vector, scale: Vector, radius: Array) -> Vector:
        def shortest() -> Vector:
            return system.damped(_least_damping(system, gauss_newton, scale), scale).gauss_newton_step()

        step = rarely(system.is_deficient, shortest, gauss_newton)
        return _shortened(step, _extent(system, step, scale), radius / system.residual_norm)


class _Search(NamedTuple):
    """The search for the damping whose step reaches the edge of the region."""

    step: Vector
    damping: Array  # the next to try, between `lower` and `upper`
    lower: Array
    upper: Array
    done: Array
    trials: Array


@record
class LevenbergMarquardt(StepRule):
    """The Gauss-Newton step where it lies in the trust region, and otherwise a damped step to the edge.

    Each parameter is damped in proportion to the largest norm that its column of the Jacobian has had, so
    the steps are the same in any units. This is the default method.

    Example:
        >>> from jaxinf.nonlinear import LevenbergMarquardt, least_squares
        >>> valley = lambda x: (10 * (x[1] - x[0] ** 2), 1 - x[0])
        >>> least_squares(valley, [-1.2, 1.0], method=LevenbergMarquardt()).x.round(4).tolist()
        [1.0, 1.0]

    Reference:
        Moré, The Levenberg-Marquardt algorithm: implementation and theory, 1978.
    """

    def first_radius(self, start_size: Array, residual_norm: Array) -> Array:
        # A first step longer than x0 tends to land on a plateau. A start at or near zero sets no such limit.
        return jnp.where(start_size > 1e-3 * residual_norm, start_size, residual_norm)

    def step(self, system: DenseSystem, gauss_newton: Vector, scale: Vector, radius: Array) -> Vector:
        edge = radius / system.residual_norm
        least = _least_damping(system, gauss_newton, scale)

        def refine(search: _Search) -> _Search:
            """Newton's method on 1 / |step|, which is almost linear in the damping, within a bracket."""
            model = system.damped(search.damping, scale)
            step = model.gauss_newton_step()
            extent = _extent(system, step, scale)
            is_short = extent <= (1 + RADIUS_SLACK) * edge
            done = is_short & ((extent >= (1 - RADIUS_SLACK) * edge) | (search.damping <= least))
            lower = jnp.where(is_short, search.lower, search.damping)
            upper = jnp.where(is_short, search.damping, search.upper)
            direction = scale * step / (system.residual_norm * extent)
            newton = search.damping + (extent / edge - 1) / model.inverse_form(direction, scale)
            between = jnp.maximum(1e-3 * upper, jnp.sqrt(lower) * jnp.sqrt(upper))
            damping = jnp.where((lower < newton) & (newton < upper), newton, between)
            return _Search(_shortened(step, extent, edge), damping, lower, upper, done, search.trials + 1)

        def goes_on(search: _Search) -> Array:
            return ~search.done & (search.trials < MOST_DAMPING_TRIALS)

        extent = _extent(system, gauss_newton, scale)
        upper = length(system.gradient(scale)) / edge
        # This guess is exact if the model curves in every direction as it does along the undamped step.
        guess = (system.reducible / extent) ** 2 * (extent / edge - 1)
        # Without full rank the model has many minimisers, and a trace of damping picks the shortest.
        damping = jnp.where((guess > least) & ~system.is_deficient, guess, least)
        done = ((extent <= (1 + RADIUS_SLACK) * edge) & ~system.is_deficient) | ~(upper > 0)
        # If the gradient has underflowed there is no search, and the step must still shrink with the region.
        step = _shortened(gauss_newton, extent, edge)
        start = _Search(step, damping, jnp.zeros_like(upper), upper, done, jnp.int32(0))
        return lax.while_loop(goes_on, refine, start).step


def _least_damping(system: DenseSystem, gauss_newton: Vector, scale: Vector) -> Array:
    """Too little to slow any parameter down, and enough to stand out from the rounding errors of a factor."""
    weakest = jnp.min(jnp.where(system.column_norms > 0, system.column_norms / scale, 1))
    # Nearly dependent columns leave a direction that is far weaker than any one of them.
    along_step = divide_or_zero(system.reducible, _extent(system, gauss_newton, scale))
    return jnp.fmin(jnp.finfo(scale.dtype).eps ** 1.25 * weakest**2, 0.01 * along_step**2)


def _extent(system: DenseSystem, step: Vector, scale: Vector) -> Array:
    """|scale · step| / |r|."""
    return safe_length(scale * step) / system.residual_norm


def _shortened(step: Vector, extent: Array, limit: Array) -> Vector:
    return step * jnp.where(extent > (1 + RADIUS_SLACK) * limit, limit / extent, 1)
