"""The passes that each task needs, on one problem or on lanes of them, and the verdict on the result."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.status import Status
from jaxinf._core.sweep import Schedule, Swept
from jaxinf.kalman.backward import run_backward
from jaxinf.kalman.forward import Keep, contradicted, run_forward
from jaxinf.kalman.model import Problem
from jaxinf.kalman.score import run_score
from jaxinf.kalman.tangent import Guide
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.matrix import diagonal

Task = Literal["likelihood", "filter", "smooth", "score", "guide"]


class Outcome(NamedTuple):
    """What a task returns."""

    log_likelihood: Array
    status: Array
    values: Any  # the moments, the gradient, or a `Guide`


class Passes(NamedTuple):
    """An outcome in which steps may still share what they kept."""

    log_likelihood: Array
    status: Array
    values: Any
    complete: Array  # false if the schedule's capacity ran out


def perform(task: Task, schedule: Schedule, problem: Problem, observed: Array, status: Array) -> Passes:
    """Run a task's passes on a problem whose covariances are factors, given the status of its arguments."""
    keep: Keep = "nothing" if task == "likelihood" else "moments" if task == "filter" else "all"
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
    return Passes(log_likelihood, status, values, forward.complete & last.complete)


def expanded(task: Task, passes: Passes) -> Outcome:
    """The outcome with a value for every step. Outside a kernel, XLA drops those that the caller ignores."""
    values = passes.values
    if task == "filter":
        values = values[0], values[1].by_step()
    elif task == "smooth":
        covs, lag_one = values[1].by_step()
        values = values[0], covs, lag_one[:-1]
    elif task == "guide":
        kept, (covs, _) = (table.by_step() for table in values)
        values = Guide(
            kept.update.precisions != 0, jax.vmap(Factor.diagonal)(kept.filtered), jax.vmap(diagonal)(covs)
        )
    return Outcome(passes.log_likelihood, passes.status, values)


def answered(task: Task, outcome: Outcome) -> Outcome:
    """The outcome with no answer if it failed: NaN for moments, and zero for what goes into a derivative."""
    log_likelihood, status, values = outcome
    succeeded, blank = status == Status.SUCCESS.value, jnp.nan if task in ("filter", "smooth") else 0
    no_likelihood = jnp.where(status == Status.IMPOSSIBLE_OBSERVATIONS.value, -jnp.inf, jnp.nan)
    values = jax.tree.map(lambda value: jnp.where(succeeded, value, value.dtype.type(blank)), values)
    return Outcome(jnp.where(succeeded, log_likelihood, no_likelihood), status, values)


def _verdict(forward: Swept, log_likelihood: Array) -> Array:
    in_range = jnp.isfinite(forward.carry.scale).all(0) & jnp.isfinite(forward.state.filtered.diagonal()).all(
        0
    )
    status = jnp.where(contradicted(forward.carry), Status.IMPOSSIBLE_OBSERVATIONS.value, 0)
    return jnp.where(in_range & jnp.isfinite(log_likelihood), status, Status.OVERFLOW.value).astype(jnp.int32)
