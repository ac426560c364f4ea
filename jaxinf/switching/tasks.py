"""Each verb on a series as a function of a plan, and its verdict."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.maths import constant_unless
from jaxinf._core.status import Status
from jaxinf.kalman.stepwise.means import answered
from jaxinf.kalman.stepwise.twin import with_twin
from jaxinf.linalg.matrix import product, transposed
from jaxinf.switching import passes
from jaxinf.switching.hypotheses import Moments, mean_in_lanes
from jaxinf.switching.plan import Moment, Plan, Stage

# The last three are smoothers.
Task = Literal["likelihood", "filter", "two-filter", "ec", "kim"]


class Answer(NamedTuple):
    """What a task gives. After a failure its values are NaN."""

    values: Any
    log_likelihood: Array
    status: Array


def perform(
    task: Task, stepper: passes.Stepper, plan_of: Callable[[Any, bool], Plan], problem: Any, status: Array
) -> Answer:
    """Run a task, given the status of the arguments. `plan_of` is told whether to add derivatives."""

    def compute(differentiable: bool, problem: Any, status: Array) -> tuple[Any, Array]:
        plan = plan_of(problem, differentiable)
        if task == "likelihood":
            tally, values = passes.forward(stepper, plan, "nothing")
        elif task == "filter":
            tally, values = passes.filtered(stepper, plan)
        else:
            tally, values = passes.smoothed(stepper, plan, task)
        return (values, tally.total), jnp.where(status == 0, tally.status, status)

    outputs, status = with_twin(compute)(problem, status)
    return Answer(*answered(status, *outputs), status)


def look_ahead(
    stepper: passes.Stepper,
    plan_of: Callable[[Any, bool], Plan],
    problem: Any,
    status: Array,
    steps: int,
    by_regime: Callable[[Stage, Moments], tuple[Array, Array, Array]],
) -> Answer:
    """The `Moments` at the last steps of a plan, and the mean and covariance of the observations there.

    `by_regime` gives the probability of each emission, and the state's moments given it, in lanes.
    """
    moments, log_likelihood, status = perform("filter", stepper, plan_of, problem, status)
    moments = jax.tree.map(lambda leaf: leaf[-steps:], moments)
    status = jnp.where((status == 0) & jnp.isnan(moments.probs).any(), Status.OVERFLOW.value, status)
    problem, moments = constant_unless(status == 0, (problem, moments))
    plan = plan_of(problem, True)

    def observed(moment: Moment, now: Moments) -> tuple[Array, Array]:
        stage = plan.setting.at(moment)
        (probs, means, covs), emission = by_regime(stage, now), stage.emission
        covs = product(product(emission.matrix, covs), transposed(emission.matrix)) + emission.cov.matrix()
        return Moments.of(probs, mean_in_lanes(emission, means, moment.inputs), covs)[1:3]

    values = moments, jax.vmap(observed)(jax.tree.map(lambda leaf: leaf[-steps:], plan.moments), moments)
    return Answer(*answered(status, values, log_likelihood), status)
