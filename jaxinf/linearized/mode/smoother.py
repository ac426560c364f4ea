"""The iterated extended smoother."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.algorithm import Algorithm
from jaxinf._core.arguments import as_count, float_dtype
from jaxinf._core.loop import at
from jaxinf._core.maths import constant_unless, divide_or_zero, nan_unless, select, sqrt_or_zero
from jaxinf._core.records import record, static
from jaxinf._core.status import Status
from jaxinf.kalman import GaussianSmoothed
from jaxinf.linalg.fixed_points import zero_of
from jaxinf.linalg.matrix import product, symmetric_part
from jaxinf.linearized import tasks
from jaxinf.linearized.methods import Extended, Linearized
from jaxinf.linearized.mode.errors import linear_move, steps_from
from jaxinf.linearized.mode.search import Fitted, search
from jaxinf.linearized.series import expect_gaussian
from jaxinf.linearized.spreads import differentiated_as
from jaxinf.statespace.calls import call
from jaxinf.statespace.points import as_point, conformed, described, moved
from jaxinf.statespace.posing import Moment, Posed


@record
class IteratedSmoothed(GaussianSmoothed):
    """The fields of `GaussianSmoothed`, with the most probable trajectory as `mean`.

    The covariances and the log-likelihood are those of the model linearised there.
    """

    iterations: Array


@record
class IteratedSmoother(Algorithm):
    """For `smooth`: linearise along the whole smoothed trajectory, again and again, until it rests.

    This is Gauss-Newton with a line search, so the trajectory is a mode of the posterior, as `solve` would
    find it. Unlike a graph, the model may have singular noise. Derivatives are those of the mode.

    Args:
        start: the method whose filtered means are the first trajectory, or a trajectory itself. The
            default is `Extended(iterations=5)`, which loses track less often than a single linearisation.
        max_iterations: the most steps. After that many the status is `MAX_ITERATIONS`, with the last path.
        tolerance: the search ends when no step is longer than this many standard deviations, or when only
            rounding is left. The default is 1e-8, and 1e-4 in float32.

    Reference: Bell, "The iterated Kalman smoother as a Gauss-Newton method", SIAM J. Optimization 4, 1994.
    """

    start: Any = None
    max_iterations: int = static(default=200)
    tolerance: Any = None

    def smooth(
        self, model: Any, observations: Any, *, inputs: Any = None, mask: Any = None
    ) -> IteratedSmoothed:
        """See `jaxinf.smooth`."""
        as_count(self.max_iterations, "max_iterations")
        start = Extended(iterations=5) if self.start is None else self.start
        if isinstance(start, Linearized):
            start = start.checked()
        elif isinstance(start, Algorithm):
            raise ValueError(f"start is {type(start).__name__}: pass the mean of its smooth(...) instead")
        else:
            start = as_point(start, "start", float_dtype(model, observations, inputs))
        return call(_smooth, model, observations, inputs, mask, dataclasses.replace(self, start=start))

    def log_likelihood(self, model: Any, observations: Any, *, inputs: Any = None, mask: Any = None) -> Array:
        """See `jaxinf.log_likelihood`. It is NaN unless the search converges."""
        found = self.smooth(model, observations, inputs=inputs, mask=mask)
        return jnp.where(found.success | jnp.isinf(found.log_likelihood), found.log_likelihood, jnp.nan)


def _smooth(problem: Posed, status: Array, method: IteratedSmoother) -> IteratedSmoothed:
    expect_gaussian(method, initial=problem.initial, **problem.dynamics._asdict())
    moments = problem.moments._replace(matters=problem.moments.matters.at[0].set(True))
    problem = problem._replace(moments=moments)
    constant = lax.stop_gradient(problem)
    path, status = _first_path(constant, status, method.start)
    dtype = jax.tree.leaves(path)[0].dtype
    default = 1e-8 if dtype == jnp.float64 else 1e-4
    tolerance = lax.stop_gradient(
        jnp.asarray(default if method.tolerance is None else method.tolerance, dtype)
    )
    status = jnp.where((status == 0) & ~(tolerance >= 0), Status.INVALID_OPTION.value, status)
    found = search(constant, _without_padding(path, moments), status, method.max_iterations, tolerance)

    status = found.status
    problem = constant_unless(status == 0, problem)
    path, fitted = _at_mode(problem, found.path, found.fitted, status == 0)
    has_path = (status == 0) | (status == Status.MAX_ITERATIONS.value) | (status == Status.STALLED.value)
    values = *_forecast_over_padding(problem, path, fitted), fitted.log_likelihood
    mean, cov, lag_one_cov, total = constant_unless(status == 0, nan_unless(has_path, values))
    total = jnp.where(status == Status.IMPOSSIBLE_OBSERVATIONS.value, -jnp.inf, total)
    return IteratedSmoothed(mean, cov, lag_one_cov, total, status, found.iterations)


def _following_mode(problem: Posed, path: Any, fitted: Fitted, success: Array) -> tuple[Any, Fitted]:
    """The path and its linear model again, as implicit functions of the problem."""
    path, cov = lax.stop_gradient((path, fitted.cov))
    deviations = sqrt_or_zero(jnp.diagonal(cov, axis1=1, axis2=2))
    units = jnp.where(deviations > 0, deviations, deviations.max(0, keepdims=True))
    units = jnp.where(units > 0, units, 1)

    def next_step(offsets: Array) -> Array:
        step = steps_from(problem, jax.vmap(moved)(path, offsets * units)).mean
        return jnp.where(problem.moments.matters[:, None], divide_or_zero(step, units), -offsets)

    offsets = constant_unless(success, zero_of(next_step, jnp.zeros_like(units)))
    mode = jax.vmap(moved)(path, offsets * units)
    return mode, Fitted.of(steps_from(problem, mode))


@differentiated_as(_following_mode)
def _at_mode(problem: Posed, path: Any, fitted: Fitted, success: Array) -> tuple[Any, Fitted]:
    return path, fitted


def _first_path(problem: Posed, status: Array, start: Any) -> tuple[Any, Array]:
    if isinstance(start, Linearized):
        filtered = tasks.filter(problem, status, start)
        return filtered.mean, filtered.status
    initial: Any = problem.initial
    like, steps = initial.mean(None, None), len(problem.moments.matters)
    path = conformed(lax.stop_gradient(start), like, (steps,))
    if path is None:
        raise ValueError(
            f"start has {described(start)}: expected {steps} states, each with {described(like)}"
        )
    return path, status


def _without_padding(path: Any, moments: Moment) -> Any:
    """The first state in place of each that is padding, so that the model's functions stay finite there."""
    return jax.vmap(select, (0, 0, None))(moments.matters, path, at(path, 0))


def _forecast_over_padding(problem: Posed, path: Any, posterior: Fitted) -> tuple[Any, Array, Array]:
    """The path and its covariances, which after the last observation follow the transition alone."""

    def advance(before: tuple[Any, Array], now: Any) -> tuple[Any, Any]:
        *found, moment = now
        law, (state, cov) = problem.dynamics.at(moment).transition, before
        # What has blown up must not turn a cotangent of zero into NaN.
        given = law, state, cov, moment.inputs
        is_live = _is_finite(_ahead(*lax.stop_gradient(given))) & ~moment.matters
        values = select(moment.matters, tuple(found), _ahead(*constant_unless(is_live, given)))
        return values[:2], values

    first = at((path, posterior.cov), 0)
    later = jax.tree.map(lambda leaf: leaf[1:], (path, posterior.cov, problem.moments))
    *rest, lag_one_cov = lax.scan(advance, first, (*later[:2], posterior.lag_one_cov, later[2]))[1]
    path, cov = jax.tree.map(lambda one, others: jnp.concatenate([one[None], others]), first, tuple(rest))
    return path, cov, lag_one_cov


@jax.jit
def _ahead(law: Any, state: Any, cov: Array, inputs: Array | None) -> tuple[Any, Array, Array]:
    mean = law.mean(state, inputs)
    linear = linear_move(law, state, mean, inputs)
    cross = product(linear.matrix, cov)
    return mean, symmetric_part(product(cross, linear.matrix.T)) + linear.cov, cross


def _is_finite(tree: Any) -> Array:
    """With room for the derivatives."""
    return jnp.stack([(abs(x) < jnp.finfo(x.dtype).max ** 0.5).all() for x in jax.tree.leaves(tree)]).all()
