"""The iterated extended smoother."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.algorithm import Algorithm
from jaxinf._core.arguments import as_count
from jaxinf._core.loop import at
from jaxinf._core.maths import constant_unless, divide_or_zero, nan_unless, select, sqrt_or_zero
from jaxinf._core.records import record, static
from jaxinf._core.status import Status
from jaxinf.kalman import GaussianSmoothed
from jaxinf.linalg.fixed_points import zero_of
from jaxinf.linalg.matrix import product, symmetric_part
from jaxinf.linearized import smoothing
from jaxinf.linearized.methods import Extended, Linearized
from jaxinf.linearized.mode.errors import linear_move, steps_from
from jaxinf.linearized.mode.search import as_failure, search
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
        start: the method whose smoothed means are the first trajectory, by default `Extended()`, or a
            trajectory itself.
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
        start = Extended() if self.start is None else self.start
        if isinstance(start, Linearized):
            start = start.checked()
        elif isinstance(start, Algorithm):
            raise ValueError(f"start is {type(start).__name__}: pass the mean of its smooth(...) instead")
        return call(_smooth, model, observations, inputs, mask, dataclasses.replace(self, start=start))

    def log_likelihood(self, model: Any, observations: Any, *, inputs: Any = None, mask: Any = None) -> Array:
        """See `jaxinf.log_likelihood`. It is NaN unless the search converges."""
        found = self.smooth(model, observations, inputs=inputs, mask=mask)
        return jnp.where(found.success | jnp.isinf(found.log_likelihood), found.log_likelihood, jnp.nan)


def _smooth(problem: Posed, status: Array, method: IteratedSmoother) -> IteratedSmoothed:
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

    problem, matters = constant_unless(found.status == 0, problem), moments.matters[:, None]
    deviations = sqrt_or_zero(jnp.diagonal(steps_from(constant, found.path).cov, axis1=1, axis2=2))
    units = jnp.where(deviations > 0, deviations, deviations.max(0, keepdims=True))
    units = jnp.where(units > 0, units, 1)

    def next_step(offsets: Array) -> Array:
        step = steps_from(problem, jax.vmap(moved)(found.path, offsets * units)).mean
        return jnp.where(matters, divide_or_zero(step, units), -offsets)

    offsets = constant_unless(found.status == 0, zero_of(next_step, jnp.zeros_like(units)))
    path = jax.vmap(moved)(found.path, offsets * units)
    posterior = steps_from(problem, path)
    status = jnp.where(found.status == 0, as_failure(posterior.status), found.status)
    has_path = (status == 0) | (status == Status.MAX_ITERATIONS.value) | (status == Status.STALLED.value)
    values = *_forecast_over_padding(problem, path, posterior), posterior.log_likelihood
    mean, cov, lag_one_cov, total = constant_unless(status == 0, nan_unless(has_path, values))
    total = jnp.where(status == Status.IMPOSSIBLE_OBSERVATIONS.value, -jnp.inf, total)
    return IteratedSmoothed(mean, cov, lag_one_cov, total, status, found.iterations)


def _first_path(problem: Posed, status: Array, start: Any) -> tuple[Any, Array]:
    is_method = isinstance(start, Linearized)
    smoothed = smoothing.smooth(problem, status, start if is_method else Extended())
    if is_method:
        return smoothed.mean, smoothed.status
    like, steps = at(smoothed.mean, 0), len(smoothed.cov)
    given = as_point(lax.stop_gradient(start), "start", smoothed.cov.dtype)
    path = conformed(given, like, (steps,))
    if path is None:
        raise ValueError(
            f"start has {described(given)}: expected {steps} states, each with {described(like)}"
        )
    return path, status


def _without_padding(path: Any, moments: Moment) -> Any:
    """The first state in place of each that is padding, so that the model's functions stay finite there."""
    return jax.vmap(select, (0, 0, None))(moments.matters, path, at(path, 0))


def _forecast_over_padding(
    problem: Posed, path: Any, posterior: GaussianSmoothed
) -> tuple[Any, Array, Array]:
    """The path and its covariances, which after the last observation follow the transition alone."""

    def advance(before: tuple[Any, Array], now: Any) -> tuple[Any, Any]:
        *found, moment = now
        law, (state, cov) = problem.dynamics.at(moment).transition, before
        # What has blown up must not turn a cotangent of zero into NaN.
        law, state, cov = constant_unless(_is_finite(cov) & ~moment.matters, (law, state, cov))
        mean = law.mean(state, moment.inputs)
        linear = linear_move(law, state, mean, moment.inputs)
        cross = product(linear.matrix, cov)
        ahead = mean, symmetric_part(product(cross, linear.matrix.T)) + linear.cov, cross
        values = select(moment.matters, tuple(found), ahead)
        return values[:2], values

    first = at((path, posterior.cov), 0)
    later = jax.tree.map(lambda leaf: leaf[1:], (path, posterior.cov, problem.moments))
    *rest, lag_one_cov = lax.scan(advance, first, (*later[:2], posterior.lag_one_cov, later[2]))[1]
    path, cov = jax.tree.map(lambda one, others: jnp.concatenate([one[None], others]), first, tuple(rest))
    return path, cov, lag_one_cov


def _is_finite(cov: Array) -> Array:
    return jnp.abs(cov).max() < jnp.finfo(cov.dtype).max ** 0.5
