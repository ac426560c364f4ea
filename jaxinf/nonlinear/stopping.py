"""When to stop. Every test compares like with like, so none depends on the units of x or of the residual."""

from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array

from jaxinf._core.maths import divide_or_zero
from jaxinf._core.records import record
from jaxinf.linalg.qr import safe_length
from jaxinf.nonlinear.problem import Problem, Vector
from jaxinf.nonlinear.system import System

PATIENCE = 8  # accepted steps in a row that improve on nothing
LEAST_CREDIBLE_RATE = 0.02


def default_tolerance(dtype: jnp.dtype) -> float:
    """Ten digits in float64, and nearly all that float32 has."""
    return 1e-10 if jnp.finfo(dtype).bits > 32 else 1e-6


@record
class Progress:
    """The best that the solver has reached, by four measures, and how long ago.

    Near a minimum the cost no longer shows progress. The Gauss-Newton step still does, unless the Jacobian
    loses rank there, and then the gradient does. A slow, steady descent shows in what the model promises.
    """

    reach: Vector  # the largest magnitude that each parameter has had
    best: Array  # the least residual norm, Gauss-Newton step, gradient and promise
    idle: Array

    @classmethod
    def at(cls, x0: Vector) -> Self:
        """No progress yet."""
        return cls(jnp.abs(x0), jnp.full(4, jnp.inf, x0.dtype), jnp.int32(0))

    def after(
        self, x: Vector, system: System, gauss_newton: Vector, scale: Vector, accepted: Array
    ) -> "Progress":
        """The record after one more iteration, which ended at `x`."""
        reach = jnp.maximum(self.reach, jnp.abs(x))
        step = jnp.max(divide_or_zero(jnp.abs(gauss_newton), reach))
        gradient = jnp.max(jnp.abs(system.gradient(scale))) * system.residual_norm
        is_signal = system.reducible > 4 * rounding(x, system)
        promise = jnp.where(is_signal, system.reducible * system.residual_norm, jnp.inf)
        measures = jnp.stack([system.residual_norm, step, gradient, promise])
        improved = measures < self.best * jnp.array([1, 0.9, 0.9, 0.999], x.dtype)
        idle = jnp.where(jnp.any(improved), 0, self.idle + accepted.astype(jnp.int32))
        return Progress(reach, jnp.where(improved, measures, self.best), idle)

    def afresh(self, x: Vector) -> tuple[Vector, "Progress"]:
        """The point and the record to start again with.

        A parameter that has all but vanished is tried at zero, and its past size is forgotten: either zero is
        its solution, or the solution is far smaller than the start.
        """
        is_tiny = jnp.abs(x) <= jnp.finfo(x.dtype).eps ** 2 * self.reach
        return jnp.where(is_tiny, 0, x), self.at(jnp.where(is_tiny, 0, self.reach))

    def is_negligible(self, x: Vector, step: Vector, tolerance: Array | float) -> Array:
        """Whether a step is within a relative tolerance of every parameter.

        A parameter that tends to zero never meets a relative tolerance, so it counts as zero once it has
        shrunk by eps³.
        """
        eps = jnp.finfo(x.dtype).eps
        vanished = jnp.minimum(eps**3 * self.reach, 2 * jnp.abs(x))
        return jnp.all(jnp.abs(step) <= tolerance * jnp.abs(x) + vanished)

    def has_stalled(self, x: Vector, next_step: Vector) -> Array:
        """Whether further iterations would achieve nothing."""
        is_lost = self.is_negligible(x, next_step, jnp.finfo(x.dtype).eps / 2)
        return is_lost | ~jnp.all(jnp.isfinite(next_step)) | (self.idle >= PATIENCE)


@record
class Stopping:
    """The user's limits on a solve."""

    tolerance: Array
    max_iterations: Array

    examines_endings: ClassVar[bool] = True  # with the exact Hessian, where they are doubtful

    @property
    def negligible_promise(self) -> Array:
        """The part of the residual that may be left for the model to remove."""
        return self.tolerance

    def has_converged(
        self, x: Vector, system: System, gauss_newton: Vector, progress: Progress, promise: Array | float
    ) -> Array:
        """Whether the undamped step shows x to be stationary. A damped step can be short anywhere.

        `promise` is the part of the residual that the model before this one could remove.
        """
        eps = float(jnp.finfo(x.dtype).eps)
        reducible = system.reducible
        # A small step alone would stop early far from the origin, and a small angle alone where one large
        # residual hides the others.
        is_small = progress.is_negligible(x, gauss_newton, self.tolerance)
        meets_tolerance = is_small & (reducible <= jnp.maximum(self.tolerance, rounding(x, system)))
        is_noise = (
            (reducible <= 2 * rounding(x, system))
            & (reducible * system.residual_norm >= 0.9 * promise)
            & jnp.all(jnp.abs(gauss_newton) <= eps**0.5 * jnp.abs(x) + eps**0.75 * progress.reach)
        )
        return (meets_tolerance | is_noise | progress.is_negligible(x, gauss_newton, eps)) & system.is_solved

    def is_too_coarse(self, problem: Problem, x: Vector, system: System) -> Array | bool:
        """Whether a solve that converged has failed nonetheless, for want of digits in x."""
        return False

    def needs_one_last_step(
        self, x: Vector, system: System, gauss_newton: Vector, progress: Progress, promise: Array
    ) -> Array:
        """Whether x plus its step is within the tolerance, at the rate at which the steps are shrinking.

        The cost there is the same to rounding, so that point need not be evaluated.
        """
        rate = jnp.maximum(system.reducible * system.residual_norm / promise, LEAST_CREDIBLE_RATE)
        limit = jnp.minimum(self.tolerance / rate, jnp.finfo(x.dtype).eps ** 0.5)
        is_small = progress.is_negligible(x, gauss_newton, limit) & (system.reducible <= limit)
        return is_small & (rate < 0.25) & system.is_solved & ~system.is_deficient


def rounding(x: Vector, system: System) -> Array:
    """How far rounding x and the residual to the dtype moves the residual, as a fraction of |r|."""
    effects = jnp.abs(x) * system.sensitivity()
    # Many errors add like a random walk.
    total = jnp.sum(effects) if len(x) <= 9 else jnp.minimum(jnp.sum(effects), 3 * safe_length(effects))
    return jnp.finfo(x.dtype).eps * (1 + total)


def cost_resolution(x: Vector, system: System) -> Array:
    """The least change of the cost to be believed, as a fraction of |r|².

    The margin is for cancellation inside the residual, which cannot be seen from outside.
    """
    return rounding(x, system) * jnp.finfo(x.dtype).eps ** -0.2
