"""Picks how to run a task, from the platform, the sizes and what a batch shares. No choice changes a result."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.kernel import Function, batch_axes, member_by_member, one_kernel, tuned
from jaxinf._core.status import first_failure
from jaxinf._core.sweep import Schedule
from jaxinf.kalman.model import LinearGaussianSSM, Problem, data_checks, factorized
from jaxinf.kalman.tasks import Outcome, Task, answered, perform
from jaxinf.linalg.matrix import SMALL


def run(task: Task, problem: Problem) -> Outcome:
    """Do a task. The result is not differentiable."""
    small = max(len(problem.model.initial.mean), problem.observations.shape[1]) <= SMALL
    blocked = functools.partial(_alone, task, Schedule(blocks=True, dear_kernel=small, cheap_kernel=True))
    # Where XLA declines the outer kernel, as JAX 0.12 does for a long series, the blocks still have theirs.
    whole = one_kernel(blocked) if small else blocked

    def plain(problem: Problem) -> Outcome:
        return answered(task, _alone(task, Schedule(), problem))

    @jax.jit
    def on_cpu(problem: Problem) -> Outcome:
        return answered(task, whole(problem))

    def batch_on_cpu(batched: tuple[Problem, ...]) -> Function:
        (flags,), apart = batched, member_by_member(on_cpu, batched)
        initial, transition, emission = vars(flags.model).values()
        if any(jax.tree.leaves([initial.cov, transition.matrix, transition.cov, emission.matrix, emission.cov])):
            return apart
        as_kernel = small and (problem.inputs is None or problem.inputs.shape[1] <= SMALL)
        together = functools.partial(_together, task, Schedule(True, as_kernel, as_kernel), flags)
        if not flags.observations:
            return together

        def by_gaps(problem: Problem) -> Outcome:
            missing = jnp.isnan(problem.observations)
            return lax.cond(jnp.all(missing == missing[:1]), together, apart, problem)

        return by_gaps

    return tuned(plain, on_cpu, batch_on_cpu)(problem)


@jax.jit
def _checked(problem: Problem) -> tuple[list[Any], Array]:
    """The factors of the three covariances, and the status of the arguments."""
    model, checks = factorized(problem.model)
    status = first_failure(checks + data_checks(problem.observations, problem.inputs))
    return [part.cov for part in vars(model).values()], status


def _with_covs(problem: Problem, covs: list[Any]) -> Problem:
    parts = (dataclasses.replace(p, cov=cov) for p, cov in zip(vars(problem.model).values(), covs, strict=True))
    return problem._replace(model=LinearGaussianSSM(*parts))


def _alone(task: Task, schedule: Schedule, problem: Problem) -> Outcome:
    covs, status = _checked(problem)
    return perform(task, schedule, _with_covs(problem, covs), ~jnp.isnan(problem.observations), status)


def _together(task: Task, schedule: Schedule, flags: Problem, problem: Problem) -> Outcome:
    """A batch with the same covariances and gaps: the means in lanes, and the covariances once."""
    covs, status = jax.vmap(_checked, batch_axes((flags,)), (None, 0))(problem)
    in_lanes = jax.tree.map(lambda x, batched: jnp.moveaxis(x, 0, -1) if batched else x[..., None], problem, flags)
    in_lanes = _with_covs(in_lanes, jax.tree.map(lambda leaf: leaf[..., None], covs))
    initial = in_lanes.model.initial
    initial = dataclasses.replace(initial, mean=jnp.broadcast_to(initial.mean, (len(initial.mean), len(status))))
    in_lanes = in_lanes._replace(model=dataclasses.replace(in_lanes.model, initial=initial))
    outcome = perform(task, schedule, in_lanes, ~jnp.isnan(in_lanes.observations[..., :1]), status)

    def batch_first(leaf: Array) -> Array:
        return jnp.broadcast_to(jnp.moveaxis(leaf, -1, 0), (len(status), *leaf.shape[:-1]))

    return jax.vmap(functools.partial(answered, task))(jax.tree.map(batch_first, outcome))
