"""The passes that each task needs, on one problem or on lanes of them, and the verdict on the result."""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.status import Status
from jaxinf._core.sweep import Schedule, Swept
from jaxinf.gaussian import LinearGaussian
from jaxinf.gaussian.flat import in_one_lane
from jaxinf.kalman.backward import run_backward
from jaxinf.kalman.forward import Keep, contradicted, run_forward
from jaxinf.kalman.model import LinearGaussianSSM, Problem
from jaxinf.kalman.score import run_score
from jaxinf.kalman.survey import reached, survey
from jaxinf.kalman.tangent import Guide
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.matrix import diagonal

Task = Literal["likelihood", "filter", "smooth", "score", "guide"]


class Outcome(NamedTuple):
    """What a task returns."""

    log_likelihood: Array
    status: Array
    values: Any  # the moments, the gradient, or a `Guide`
    # With moments and a diffuse start, the coordinates that are flat at each step. Their moments are finite.
    undetermined: Array | None = None


class Passes(NamedTuple):
    """An outcome in which steps may still share what they kept."""

    log_likelihood: Array
    status: Array
    values: Any
    complete: Array  # false if the schedule's capacity ran out
    undetermined: Array | None = None


def perform(task: Task, schedule: Schedule, problem: Problem, observed: Array, status: Array) -> Passes:
    """Run a task's passes on a problem whose covariances are factors, given the status of its arguments."""
    keep: Keep = "nothing" if task == "likelihood" else "moments" if task == "filter" else "all"
    spends = undetermined = None
    if problem.flat is not None and task != "likelihood":
        # A source that nothing determines is left out, so the backward passes meet none.
        seen, spends, undetermined = in_one_lane(
            functools.partial(_surveyed, task), observed.shape[2:], _matrices(problem), observed
        )
        problem = problem._replace(flat=seen)
    last = forward = run_forward(problem, observed, keep, task in ("filter", "smooth"), schedule)
    log_likelihood = forward.carry.total.sum(0)
    status = jnp.where(status == Status.SUCCESS.value, _verdict(forward, log_likelihood), status)

    # Only the passes that keep something are bound by a capacity.
    values: Any = None
    if task == "score":
        values = run_score(problem, forward, schedule._replace(capacity=None))
    elif task == "filter":
        values = forward.outputs, forward.kept
    elif task != "likelihood":
        last = run_backward(forward, schedule)
        values = (last.outputs if task == "smooth" else forward.kept), last.kept
        values += (spends,) if task == "guide" else ()
    return Passes(log_likelihood, status, values, forward.complete & last.complete, undetermined)


def _matrices(problem: Problem) -> Problem:
    """The problem without the values that a survey ignores, and that may have many lanes."""
    parts = (LinearGaussian(part.matrix, None) for part in (problem.model.transition, problem.model.emission))
    return Problem(LinearGaussianSSM(None, *parts), None, None, problem.flat)  # type: ignore[arg-type]


def _surveyed(task: Task, problem: Problem, observed: Array) -> tuple[Array, Array, Array | None]:
    problem = problem._replace(observations=observed)
    found = survey(problem, observed, task != "score")
    if task == "smooth":
        return found.seen, found.spends, reached(problem, found.unseen)
    return found.seen, found.spends, None if task == "score" else found.undetermined


def expanded(task: Task, passes: Passes) -> Outcome:
    """The outcome with a value for every step. Outside a kernel, XLA drops those that the caller ignores."""
    values = passes.values
    if task == "filter":
        values = values[0], values[1].by_step()
    elif task == "smooth":
        covs, lag_one = values[1].by_step()
        values = values[0], covs, lag_one[:-1]
    elif task == "guide":
        kept, (covs, _), spends = values[0].by_step(), values[1].by_step(), values[2]
        informative, filtered = kept.update.precisions != 0, jax.vmap(Factor.diagonal)(kept.filtered)
        if passes.undetermined is not None:
            informative, filtered = informative | spends, jnp.where(passes.undetermined, jnp.inf, filtered)
        values = Guide(informative, filtered, jax.vmap(diagonal)(covs), spends)
    return Outcome(passes.log_likelihood, passes.status, values, passes.undetermined)


def answered(task: Task, outcome: Outcome) -> Outcome:
    """The outcome with no answer if it failed: NaN for moments, and zero for what goes into a derivative."""
    log_likelihood, status, values, undetermined = outcome
    succeeded, blank = status == Status.SUCCESS.value, jnp.nan if task in ("filter", "smooth") else 0
    no_likelihood = jnp.where(status == Status.IMPOSSIBLE_OBSERVATIONS.value, -jnp.inf, jnp.nan)
    values = jax.tree.map(lambda value: jnp.where(succeeded, value, value.dtype.type(blank)), values)
    undetermined = None if undetermined is None else undetermined & succeeded
    return Outcome(jnp.where(succeeded, log_likelihood, no_likelihood), status, values, undetermined)


def _verdict(forward: Swept, log_likelihood: Array) -> Array:
    in_range = jnp.isfinite(forward.carry.scale).all(0) & jnp.isfinite(forward.state.filtered.diagonal()).all(
        0
    )
    status = jnp.where(contradicted(forward.carry), Status.IMPOSSIBLE_OBSERVATIONS.value, 0)
    return jnp.where(in_range & jnp.isfinite(log_likelihood), status, Status.OVERFLOW.value).astype(jnp.int32)
