"""The filter along a series, keeping from each step what a task reads."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.maths import compensated_add, constant_unless, select
from jaxinf._core.status import Status
from jaxinf.kalman.stepwise.spread import Spread
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.matrix import padded
from jaxinf.linearized.step import Estimate, Look, Move, first_estimate, predict, update
from jaxinf.statespace.laws import GaussianLaw
from jaxinf.statespace.posing import Dynamics, Moment, Posed


class Passed(NamedTuple):
    """All of one step."""

    moment: Moment
    move: Move  # meaningless at the first step
    prior: Estimate
    look: Look
    posterior: Estimate


class Carried(NamedTuple):
    """What one step hands to the next."""

    estimate: Estimate
    total: Array  # of the log-likelihood
    error: Array  # its rounding error
    status: Array
    is_finite: Array  # also over padding, which the status ignores


class Plan(NamedTuple):
    """The static part of a pass."""

    method: Any
    read: Callable[[Passed], Any] | None = None
    recalls: bool = False


def expect_gaussian(method: Any, **laws: Any) -> None:
    """Raise `ValueError` unless every law is a function plus Gaussian noise."""
    for name, law in laws.items():
        if not isinstance(law, GaussianLaw):
            raise ValueError(
                f"{name} is not Gaussian, as {type(method).__name__} needs: use Particle or, for an emission,"
                " AssumedDensity"
            )


def verdict(estimate: Estimate, look: Look | None = None) -> Array:
    """The status of one step."""
    numbers = [*jax.tree.leaves(estimate.mean), estimate.spread.factor.diagonal()]
    numbers += [] if look is None else [look.log_density]
    is_finite = jnp.isfinite(jnp.concatenate([leaf.ravel() for leaf in numbers])).all()
    is_contradicted = False if look is None else look.is_contradicted
    found = jnp.where(is_contradicted, Status.IMPOSSIBLE_OBSERVATIONS.value, Status.SUCCESS.value)
    return jnp.where(is_finite, found, Status.NONFINITE_MODEL.value).astype(jnp.int32)


def follow(plan: Plan, problem: Posed, status: Array) -> tuple[Carried, Any]:
    """The end of a series and its readings, given its arguments' status. A failure has no derivatives."""
    expect_gaussian(plan.method, initial=problem.initial, **problem.dynamics._asdict())
    return _follow(plan, problem, status)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _follow(plan: Plan, problem: Posed, status: Array) -> tuple[Carried, Any]:
    return _run(plan, problem, status, problem.moments.matters)


@_follow.defjvp
def _follow_jvp(plan: Plan, primals: Any, tangents: Any) -> Any:
    # Zero times NaN is NaN, so the derivatives are cut off before any step that is going to fail.
    problem, status = primals
    fate = _follow(Plan(plan.method), lax.stop_gradient(problem), status)[0]
    success, live = fate.status == Status.SUCCESS.value, problem.moments.matters | fate.is_finite

    def gated(problem: Posed) -> Any:
        return constant_unless(success, _run(plan, constant_unless(success, problem), status, live))

    return jax.jvp(gated, (problem,), (tangents[0],))


def _run(plan: Plan, problem: Posed, status: Array, live: Array) -> tuple[Carried, Any]:
    first = first_estimate(problem.initial)
    zero = jnp.zeros((), first.spread.slack.dtype)
    steps = problem.moments, jnp.arange(len(live), dtype=jnp.int32) == 0, live
    start = Carried(first, zero, zero, status, jnp.bool(True))
    return lax.scan(functools.partial(_step, plan, problem.dynamics), start, steps)


def _step(plan: Plan, dynamics: Dynamics, carried: Carried, now: Any) -> tuple[Carried, Any]:
    moment, is_first, is_live = now
    dynamics, moment, before = constant_unless(is_live, (dynamics, moment, carried.estimate))
    transition, emission = dynamics.at(moment)
    prior, move = predict(plan.method, *constant_unless(~is_first, (transition, before, moment.inputs)))
    prior = select(is_first, _widened(before, len(prior.spread.factor.variances)), prior)
    recalled = len(move.matrix) * plan.recalls
    seen = moment.observation, moment.observed, moment.inputs
    posterior, look = update(plan.method, emission, prior, *seen, recalled)

    found = verdict(posterior, look)
    status = jnp.where((carried.status == Status.SUCCESS.value) & moment.matters, found, carried.status)
    total, error = compensated_add(
        carried.total, carried.error, jnp.where(moment.matters, look.log_density, 0)
    )
    is_finite = carried.is_finite & (found == Status.SUCCESS.value)
    read = plan.read and constant_unless(is_live, plan.read(Passed(moment, move, prior, look, posterior)))
    return Carried(posterior, total, lax.stop_gradient(error), status, is_finite), read


def _widened(estimate: Estimate, sources: int) -> Estimate:
    (loadings, variances), slack = estimate.spread[:2]
    more = 0, sources - len(variances)
    factor = Factor(padded(loadings, (0, 0), more), padded(variances, more))
    return Estimate(estimate.mean, Spread(factor, slack, None))
