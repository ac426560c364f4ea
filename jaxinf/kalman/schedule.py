"""Runs the passes that a task needs, on the schedule that suits the platform, the sizes and the batch."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.kernel import batch_axes, member_by_member, one_kernel, tuned
from jaxinf._core.maths import nan_unless, select
from jaxinf._core.status import Status, first_failure
from jaxinf.kalman.backward import run_backward
from jaxinf.kalman.forward import contradicted, run_forward
from jaxinf.kalman.model import Problem, data_checks, factorized
from jaxinf.kalman.score import run_score
from jaxinf.kalman.tangent import Guide
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.matrix import SMALL, diagonal

Task = Literal["likelihood", "filter", "smooth", "score", "guide"]


class Outcome(NamedTuple):
    """What a task returns."""

    log_likelihood: Array
    status: Array
    values: Any  # the moments, the gradient, or a `Guide`


def run(task: Task, problem: Problem) -> Outcome:
    """Do a task. The result is not differentiable."""
    n, m = len(problem.model.initial.mean), problem.observations.shape[1]
    as_kernel = one_kernel if max(n, m) <= SMALL else lambda function: function

    def plain(problem: Problem) -> Outcome:
        return _expand(task, _passes(task, False, problem, ~jnp.isnan(problem.observations)))

    def on_cpu(problem: Problem) -> Outcome:
        passes = as_kernel(lambda problem: _passes(task, True, problem, ~jnp.isnan(problem.observations)))
        return _expand(task, passes(problem))

    def batch_on_cpu(batched: tuple[Problem, ...]) -> Callable[[Problem], Outcome]:
        one_by_one = member_by_member(on_cpu, batched)
        initial, transition, emission = vars(batched[0].model).values()
        if any(jax.tree.leaves([initial.cov, transition.matrix, transition.cov, emission.matrix, emission.cov])):
            return one_by_one

        def together(problem: Problem, observed: Array) -> Outcome:
            # Nothing that the covariances depend on is batched, so vmap computes them once.
            return jax.vmap(lambda p: _expand(task, _passes(task, True, p, observed)), batch_axes(batched))(problem)

        def by_gaps(problem: Problem) -> Outcome:
            observed = ~jnp.isnan(problem.observations)
            if not batched[0].observations:
                return together(problem, observed)
            same_gaps = jnp.all(observed == observed[:1])
            return lax.cond(same_gaps, lambda p: together(p, observed[0]), one_by_one, problem)

        return by_gaps

    return tuned(plain, on_cpu, batch_on_cpu)(problem)


def _passes(task: Task, skip: bool, problem: Problem, observed: Array) -> Outcome:
    model, checks = factorized(problem.model)
    status = first_failure(checks + data_checks(problem.observations, problem.inputs))
    keep = {"likelihood": "nothing", "filter": "moments"}.get(task, "all")
    forward = run_forward(problem._replace(model=model), observed, keep, skip)

    log_likelihood = forward.carry.total.sum()
    finite = jnp.isfinite(log_likelihood) & jnp.isfinite(forward.carry.largest_state).all()
    finite &= jnp.isfinite(forward.state.filtered.diagonal()).all()
    outcome = jnp.where(contradicted(problem, forward.carry), Status.IMPOSSIBLE_OBSERVATIONS.value, Status.SUCCESS.value)
    outcome = jnp.where(finite, outcome, Status.OVERFLOW.value).astype(jnp.int32)
    status = jnp.where(status == Status.SUCCESS.value, outcome, status)

    values: Any = None
    if task == "filter":
        values = forward
    elif task == "smooth":
        values = run_backward(forward)
    elif task == "score":
        values = run_score(problem, forward)
    elif task == "guide":
        values = forward, run_backward(forward)
    return Outcome(log_likelihood, status, values)


def _expand(task: Task, outcome: Outcome) -> Outcome:
    """Give each step its own copy of what steps shared, and blank the answers of a failed problem.

    This stays outside the kernel, where XLA can drop an array that the caller does not use.
    """
    log_likelihood, status, values = outcome
    succeeded = status == Status.SUCCESS.value
    no_answer = jnp.where(status == Status.IMPOSSIBLE_OBSERVATIONS.value, -jnp.inf, jnp.nan)
    if task == "filter":
        values = nan_unless(succeeded, (values.outputs, values.by_step()))
    elif task == "smooth":
        covs, lag_one = values.by_step()
        values = nan_unless(succeeded, (values.outputs, covs, lag_one[1:]))
    elif task == "score":
        values = select(succeeded, values, jax.tree.map(jnp.zeros_like, values))
    elif task == "guide":
        kept, (covs, _) = (swept.by_step() for swept in values)
        values = Guide(kept.update.precisions != 0, jax.vmap(Factor.diagonal)(kept.filtered), jax.vmap(diagonal)(covs))
        values = select(succeeded, values, jax.tree.map(jnp.zeros_like, values))
    return Outcome(jnp.where(succeeded, log_likelihood, no_answer), status, values)
