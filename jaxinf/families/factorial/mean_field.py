"""What `MeanField` does for a factorial HMM, in `smooth` and in `fit`."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxinf._core.arguments import as_count
from jaxinf._core.maths import nan_unless, select
from jaxinf._core.records import record
from jaxinf._core.status import Result, Status, first_failure, refuse_invalid
from jaxinf.emissions.rules import is_negligible, prefixed
from jaxinf.families import verbs
from jaxinf.families.expandable import Series
from jaxinf.families.factorial.additive import AdditiveNormal
from jaxinf.families.factorial.model import FactorialHMM
from jaxinf.families.factorial.sweeps import like_the_bound, settled, sweep, warmed
from jaxinf.families.learning import rules_of
from jaxinf.hmm.learning_step import all_rows
from jaxinf.learning.acceleration import Accelerator
from jaxinf.learning.em import as_fit, climbed
from jaxinf.learning.family import Problem, Step
from jaxinf.learning.mean_field import SWEEPS_PER_STEP, WRONG_MODEL, MeanField, fitted, smoothed
from jaxinf.learning.patterns import Patterns
from jaxinf.learning.results import Fit
from jaxinf.learning.sequences import Group
from jaxinf.learning.sweeps import at_rest


@smoothed.register(FactorialHMM)
def _smooth(model: Any, observations: Any, inputs: Any, mask: Any, method: MeanField) -> Any:
    _expect_additive(model)
    found, bound, status = verbs.run(_smoothed, model, observations, inputs, mask, method)
    result = dataclasses.replace(
        found, lower_bound=bound, status=jnp.where(status == 0, found.status, status)
    )
    refuse_invalid(result, result.status, method.checks)
    return result


@fitted.register(FactorialHMM)
def _fit(given: Any, problem: Problem, method: MeanField, progress: bool) -> Fit:
    _expect_additive(given)
    stirred, is_stirred = given.stirred(problem.data, rules_of(problem))
    model = select(is_stirred, stirred, given)
    probs = [group.map(lambda series, _: warmed(model, series)) for group in problem.data.groups]
    learns = not all(pattern.is_fixed for pattern in problem.patterns.values())
    accelerator = Accelerator(Patterns(prefixed("model", problem.patterns))) if learns else None
    start, step = _State(model, probs, jnp.bool(True)), partial(_step, method, problem)
    ended = climbed(method, problem, step, start, progress, accelerator=accelerator)
    return as_fit(ended, ended.state.model, jnp.full_like(ended.step.objective, jnp.nan))


@record
class MeanFieldSmoothed(Result):
    """The result of `smooth` by `MeanField`.

    Attributes:
        probs, transition_counts: as for exact smoothing, but under the approximate posterior.
        lower_bound: on the log-likelihood. Its derivatives, and those of the two above, are those of the
            posterior at rest, and so need convergence.
        history: the bound after each sweep, as a constant. The last value fills the rest.
        sweeps: their number.
        status: a code from `Status`. After `MAX_ITERATIONS` the bound still holds.
    """

    probs: Float[Array, "time chain state"]
    transition_counts: Float[Array, "chain state target"]
    lower_bound: Float[Array, ""]
    history: Float[Array, " sweep"]
    sweeps: Int[Array, ""]
    status: Int[Array, ""]


def _expect_additive(model: Any) -> None:
    if not isinstance(model.emission, AdditiveNormal):
        raise ValueError(WRONG_MODEL)


def _smoothed(model: FactorialHMM, series: Series, method: MeanField) -> tuple[Array, MeanFieldSmoothed]:
    given, most = (model, series.observations), as_count(method.max_sweeps, "max_sweeps")
    start, status = warmed(*lax.stop_gradient(given)), first_failure(method.checks())
    tolerance = lax.stop_gradient(jnp.asarray(method.tolerance, start.dtype))
    course = settled(*lax.stop_gradient(given), start, most, most, tolerance)
    (bound, probs, counts), history = nan_unless(
        status == 0, (at_rest(sweep, like_the_bound, given, course.posterior), course.history)
    )
    status = jnp.where((status == 0) & ~course.converged, jnp.int32(Status.MAX_ITERATIONS), status)
    return bound, MeanFieldSmoothed(probs.swapaxes(0, 1), counts, bound, history, course.sweeps, status)


class _State(NamedTuple):
    """Of variational EM. The posterior is part of it, so that an E-step never starts lower than the last."""

    model: Any
    probs: list[Float[Array, "sequence chain time state"]]  # for each group of sequences
    is_cold: Array


def _step(method: MeanField, problem: Problem, state: _State) -> Step:
    (model, _, is_cold), rules, rows = state, rules_of(problem), all_rows(problem.data)
    most = as_count(method.max_sweeps, "max_sweeps")
    sweeps = jnp.where(is_cold, most, SWEEPS_PER_STEP)

    def of_sequence(observations: Array, probs: Array) -> Any:
        found = settled(
            model, observations, probs, sweeps, 1, jnp.asarray(method.tolerance, rows.dtype)
        ).posterior
        first = jnp.where(jnp.isnan(observations).all(), 0, found.probs[:, 0])
        return (found.bound, first, found.counts), found.probs

    groups = zip(problem.data.groups, state.probs, strict=True)
    totals, probs = zip(
        *(Group(group.observations, own).map(of_sequence) for group, own in groups), strict=True
    )
    bound, first, moves = jax.tree.map(lambda *parts: jnp.concatenate(parts).sum(0), *totals)
    weights = jnp.concatenate([lax.collapse(own.swapaxes(0, 1), 1, 3) for own in probs], 1)
    statistics = model.emission.independent_statistics(rows, weights, rules.under("emission"))
    emission, collapsed = model.emission.regressed(statistics, rules.under("emission"))
    unvisited = is_negligible(first + moves.sum(1))
    # An invalid problem starts from NaN, which a recursion would report as impossible data.
    objective = nan_unless(~jnp.isnan(model.initial).any(), bound + problem.log_prior(model))
    flags = unvisited, jnp.broadcast_to(collapsed, unvisited.shape)
    step: Step = model.stepped(objective, (first, moves), emission, flags, rules)
    return step._replace(next=_State(step.next, list(probs), jnp.bool(False)))
