"""Gauss-Newton on a whole trajectory, with a line search. Each step is one Kalman smoother.

A direction without noise is a constraint, which the merit holds by an exact penalty (Nocedal and Wright,
Numerical Optimization, section 18.3). The search compares with the worst of the last few merits, so that the
penalty does not refuse good steps near the end.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.loop import put
from jaxinf._core.maths import divide_or_zero, einsum, select, sqrt_or_zero
from jaxinf._core.status import Status
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.gram_schmidt import triangularize_in_loop
from jaxinf.linalg.matrix import invert_unit_lower
from jaxinf.linearized.mode.errors import Errors, errors_of, noise_factors, steps_from
from jaxinf.statespace.points import magnitude_of, moved
from jaxinf.statespace.posing import Posed

_MEMORY = 4
_MOST_HALVINGS = 40
_SUFFICIENT = 1e-4
_RUNNING = -1


class _Whitener(NamedTuple):
    """For each step, the map to independent errors, and their precisions, which are zero without noise."""

    decorrelate: Array
    precisions: Array

    @classmethod
    def of(cls, factor: Factor) -> "_Whitener":
        level = (16 * jnp.finfo(factor.variances.dtype).eps) ** 2
        lower, variances = triangularize_in_loop(factor, level * factor.diagonal())[0]
        return cls(invert_unit_lower(lower), divide_or_zero(1, variances))


class Metric(NamedTuple):
    """What turns `Errors` into a cost."""

    states: _Whitener
    observations: _Whitener

    @classmethod
    def of(cls, problem: Posed) -> "Metric":
        """The metric of a problem."""
        return cls(*map(jax.vmap(_Whitener.of), noise_factors(problem)))

    def independent(self, errors: Errors) -> Array:
        """The decorrelated errors, side by side."""
        parts = (einsum("tij,tj->ti", w.decorrelate, e) for w, e in zip(self, errors, strict=True))
        return jnp.concatenate(list(parts), axis=1)

    @property
    def precisions(self) -> Array:
        """Of the `independent` errors."""
        return jnp.concatenate([whitener.precisions for whitener in self], axis=1)

    def sizes(self, magnitudes: Errors) -> Array:
        """A bound on the `independent` errors, given one on the errors."""
        return jax.tree.map(jnp.abs, self).independent(magnitudes)


class Fitted(NamedTuple):
    """What the linear model at a path says."""

    cov: Array
    lag_one_cov: Array
    log_likelihood: Array

    @classmethod
    def of(cls, posterior: Any) -> "Fitted":
        """From the posterior of the steps."""
        return cls(posterior.cov, posterior.lag_one_cov, posterior.log_likelihood)


class Found(NamedTuple):
    """The state of the search."""

    path: Any
    fitted: Fitted  # at the path, once the search has ended
    iterations: Array
    status: Array
    step: Array  # the last Gauss-Newton step
    length: Array  # the share of it that was taken
    penalty: Array
    costs: Array  # of the last few paths
    violations: Array


def search(problem: Posed, path: Any, status: Array, most: int, tolerance: Array) -> Found:
    """The trajectory at which the Gauss-Newton step is below `tolerance` standard deviations."""
    metric, matters = Metric.of(problem), problem.moments.matters[:, None]
    precisions, eps = metric.precisions, jnp.finfo(tolerance.dtype).eps

    def magnitudes_at(path: Any) -> Errors:
        seen = jax.vmap(magnitude_of)(problem.moments.observation)
        states = jnp.where(matters, jax.vmap(magnitude_of)(path), 0)
        return Errors(states, jnp.where(problem.moments.observed, seen, 0))

    # The units in which constraints are added up.
    units = divide_or_zero(1, metric.sizes(magnitudes_at(path)).max(0, keepdims=True))
    units = jnp.where(precisions == 0, units, 0)

    def merit(errors: Array) -> tuple[Array, Array]:
        return (errors * precisions * errors).sum() / 2, (jnp.abs(errors) * units).sum()

    def advance(now: Found) -> Found:
        posterior = steps_from(problem, now.path)
        step, magnitudes = jnp.where(matters, posterior.mean, 0), magnitudes_at(now.path)

        def errors_at(length: Array) -> Array:
            return metric.independent(errors_of(problem, jax.vmap(moved)(now.path, length * step)))

        errors, change = jax.jvp(errors_at, (jnp.zeros_like(tolerance),), (jnp.ones_like(tolerance),))
        (cost, violation), rounding = merit(errors), eps * metric.sizes(magnitudes)
        is_feasible = violation <= 4 * merit(rounding)[1]
        needed = jnp.where(is_feasible, 0, 2 * (merit(errors + change)[0] - cost) / violation)
        penalty = jnp.maximum(now.penalty / 2, needed)
        slope = (errors * precisions * change).sum() - penalty * violation
        noise = 4 * (
            (jnp.abs(errors) * precisions * rounding).sum() + eps * cost + penalty * merit(rounding)[1]
        )

        # A step is measured in standard deviations, but not in less than the rounding error of the path.
        deviations = sqrt_or_zero(jnp.diagonal(posterior.cov, axis1=1, axis2=2))
        blur = jnp.sqrt((rounding * precisions * rounding).max())
        unit = deviations + 4 * eps * magnitudes.states.max(0, keepdims=True) / jnp.maximum(tolerance, eps)
        new, old = (divide_or_zero(jnp.where(matters, part, 0), unit) for part in (step, now.step))
        size = jnp.abs(new).max()
        is_done = (size <= tolerance) | ((size >= jnp.abs(old).max()) & (size <= 30 * (blur + eps)))

        # Near the end, two successive steps tell by how much Gauss-Newton overshoots or falls short.
        secant = now.length * divide_or_zero((old * old).sum(), (old * (old - new)).sum())
        first = jnp.where((jnp.abs(old).max() < 1) & (secant > 0), jnp.clip(secant, 1e-3, 10), 1)
        costs, violations = put((now.costs, now.violations), now.iterations % _MEMORY, (cost, violation))
        ceiling = (costs + penalty * violations).max() + noise

        def is_refused(trial: tuple[Array, Array]) -> Array:
            length, halvings = trial
            cost, violation = merit(errors_at(length))
            is_lower = cost + penalty * violation <= ceiling + _SUFFICIENT * length * slope
            return ~is_lower & (halvings < _MOST_HALVINGS)

        length, halvings = lax.while_loop(is_refused, lambda t: (t[0] / 2, t[1] + 1), (first, jnp.int32(0)))
        status = jnp.where(halvings >= _MOST_HALVINGS, Status.STALLED.value, _RUNNING)
        status = jnp.where(now.iterations >= most, Status.MAX_ITERATIONS.value, status)
        status = jnp.where(is_done, Status.SUCCESS.value, status)
        status = jnp.where(posterior.success, status, _as_failure(posterior.status)).astype(jnp.int32)
        goes_on = status == _RUNNING
        path = select(goes_on, jax.vmap(moved)(now.path, length * step), now.path)
        iterations = jnp.where(goes_on, now.iterations + 1, now.iterations)
        return Found(path, Fitted.of(posterior), iterations, status, step, length, penalty, costs, violations)

    zero, nothing = jnp.zeros_like(tolerance), jnp.zeros(_MEMORY, tolerance.dtype)
    status, still = jnp.where(status == 0, _RUNNING, status), jnp.zeros_like(magnitudes_at(path).states)
    covs = jnp.zeros((*still.shape, still.shape[1]), still.dtype)
    start = Found(
        path, Fitted(covs, covs[1:], zero), jnp.int32(0), status, still, zero, zero, nothing, nothing
    )
    return lax.while_loop(lambda now: now.status == _RUNNING, advance, start)


def _as_failure(status: Array) -> Array:
    """The status of the linear model, in terms of the model that it came from, whose values were checked."""
    return jnp.where(status >= Status.INVALID_INITIAL.value, Status.NONFINITE_MODEL.value, status)
