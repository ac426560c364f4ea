"""The parallel passes that each task needs, and whether their result can be trusted."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxinf._core.status import Status
from jaxinf._core.sweep import NO_TABLE, Swept
from jaxinf.kalman.forward import first_spread, running_from
from jaxinf.kalman.model import Problem, split_by_time, up_to_last
from jaxinf.kalman.parallel.backward import scoring, smoothing
from jaxinf.kalman.parallel.blocks import Filtered, Layout, run_blocks
from jaxinf.kalman.parallel.forward import filter_block
from jaxinf.kalman.score import gathered
from jaxinf.kalman.survey import may_be_faint
from jaxinf.kalman.tasks import Outcome, Task, kept_for, matrices_of, surveyed, verdict


def perform_in_parallel(task: Task, block: int, problem: Problem, status: Array) -> tuple[Outcome, Array]:
    """Do a task on a problem whose covariances are factors, given the status of its arguments.

    Only a success or an invalid argument is trusted, so any other status is the sequential engine's to give.
    """
    observed, layout = ~jnp.isnan(problem.observations), Layout.of(len(problem.observations), block)
    undetermined, is_faint = None, jnp.bool(False)
    if problem.flat is not None:
        found, undetermined = surveyed(task, matrices_of(problem), observed)
        problem, is_faint = problem._replace(flat=found.seen), found.faint & may_be_faint(problem)

    matters = jnp.ones(layout.steps, bool) if task in ("filter", "smooth") else up_to_last(observed)
    (constant, moments), mean = split_by_time(problem, matters), problem.model.initial.mean
    start = Swept(
        first_spread(problem), running_from(mean, observed.shape[1]), None, NO_TABLE, jnp.bool(True)
    )

    def forward(first: Any, block: Array) -> Filtered:
        return filter_block(kept_for(task), constant, first, layout.read((moments, observed), block))

    passes: dict[Task, Any] = {"smooth": smoothing, "score": functools.partial(scoring, problem=problem)}
    end, adjoints, (values, totals, is_trusted) = run_blocks(
        layout, forward, (start.state, mean), passes[task](layout, start) if task in passes else None
    )
    if task == "likelihood":
        values = None
    elif task == "smooth":
        values = *values[:2], values[2][:-1]
    elif task == "score":
        values = gathered(problem, values, totals, adjoints.adjoint.offset, adjoints.information)
    log_likelihood = end.carry.total.sum(0)
    succeeded = verdict(end, log_likelihood) == Status.SUCCESS.value
    is_trusted &= succeeded & ~is_faint
    return Outcome(log_likelihood, status, values, undetermined), is_trusted | (
        status != Status.SUCCESS.value
    )
