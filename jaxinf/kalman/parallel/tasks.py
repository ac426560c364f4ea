"""The parallel passes that each task needs, and whether their result can be trusted."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxinf._core.status import Status
from jaxinf.kalman.model import Problem
from jaxinf.kalman.parallel.backward import run_backward, run_score
from jaxinf.kalman.parallel.forward import run_forward
from jaxinf.kalman.parallel.lanes import Layout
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

    forward = run_forward(problem, observed, kept_for(task), task in ("filter", "smooth"), layout)
    log_likelihood = forward.swept.carry.total.sum(0)
    values: Any = None
    is_trusted = jnp.bool(True)
    if task == "filter":
        values = forward.swept.outputs, forward.swept.kept.values
    elif task == "smooth":
        values, is_trusted = run_backward(forward, layout)
    elif task == "score":
        values, is_trusted = run_score(problem, forward, layout)
    succeeded = verdict(forward.swept, log_likelihood) == Status.SUCCESS.value
    is_trusted &= forward.is_trusted & succeeded & ~is_faint
    return Outcome(log_likelihood, status, values, undetermined), is_trusted | (
        status != Status.SUCCESS.value
    )
