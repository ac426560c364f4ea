"""Mean field as a method of `smooth` and of `fit`."""

import dataclasses
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxinf._core.algorithm import Algorithm
from jaxinf._core.arguments import as_count
from jaxinf._core.maths import nan_unless, select
from jaxinf._core.records import record, static
from jaxinf._core.status import Result, Status, first_failure, refuse_invalid
from jaxinf.emissions.rules import is_negligible, prefixed
from jaxinf.families import verbs
from jaxinf.families.expandable import Series
from jaxinf.families.factorial.additive import AdditiveNormal
from jaxinf.families.factorial.model import FactorialHMM
from jaxinf.families.factorial.sweeps import at_rest, settled, warmed
from jaxinf.families.learning import rules_of
from jaxinf.hmm.learning_step import all_rows
from jaxinf.learning.acceleration import Accelerator
from jaxinf.learning.em import as_fit, climbed
from jaxinf.learning.family import Problem, Step
from jaxinf.learning.methods import Method
from jaxinf.learning.patterns import Patterns
from jaxinf.learning.results import Fit
from jaxinf.learning.sequences import Group

# Between two M-steps. The posterior goes on from where it was, so it need not come to rest in each.
_SWEEPS_PER_STEP = 2


@record
class MeanField(Method, Algorithm):
    """For a `FactorialHMM` with an `AdditiveNormal` emission: a posterior of independent chains.

    Each chain keeps its dependence over time. A sweep smooths every chain once, and never lowers a bound on
    the log-likelihood. `smooth` returns a `MeanFieldSmoothed`. `fit` runs variational EM: its `objective` and
    `history` hold the bound, and its `log_likelihood` is NaN.

    Args:
        max_sweeps: the most sweeps of `smooth`, and of a fit's first E-step.
        max_iterations: the most M-steps of a fit.
        tolerance: sweeps end when the squares of the changes of all probabilities sum to less, or each is
            below the dtype's precision. A fit ends as `EM` does, with this many nats.

    Reference: Z. Ghahramani and M. Jordan, "Factorial hidden Markov models", Machine Learning 29, 1997.
    """

    max_sweeps: int = static(default=1000)
    max_iterations: int = static(default=5000)
    tolerance: Any = 1e-9
    maximizes_bound: ClassVar[bool] = True

    def smooth(
        self, model: Any, observations: Any, *, inputs: Any = None, mask: Any = None
    ) -> "MeanFieldSmoothed":
        """See `jaxinf.smooth`."""
        _expect_additive(model)
        found, bound, status = verbs.run(_smoothed, model, observations, inputs, mask, self)
        result = dataclasses.replace(
            found, lower_bound=bound, status=jnp.where(status == 0, found.status, status)
        )
        refuse_invalid(result, result.status, self.checks)
        return result  # type: ignore[no-any-return]

    def run(self, problem: Problem, key: Any, progress: bool) -> Fit:
        _expect_additive(problem.model)
        stirred, is_stirred = problem.model.stirred(problem.data, rules_of(problem))
        model = select(is_stirred, stirred, problem.model)
        probs = [group.map(lambda series, _: warmed(model, series)) for group in problem.data.groups]
        learns = not all(pattern.is_fixed for pattern in problem.patterns.values())
        accelerator = Accelerator(Patterns(prefixed("model", problem.patterns))) if learns else None
        start, step = _State(model, probs, jnp.bool(True)), partial(_step, self, problem)
        ended = climbed(self, problem, step, start, progress, accelerator=accelerator)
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
    if not (isinstance(model, FactorialHMM) and isinstance(model.emission, AdditiveNormal)):
        raise ValueError("MeanField is for a FactorialHMM whose emission is an AdditiveNormal")


def _smoothed(model: FactorialHMM, series: Series, method: MeanField) -> tuple[Array, MeanFieldSmoothed]:
    given, most = (model, series.observations), as_count(method.max_sweeps, "max_sweeps")
    start, status = warmed(*lax.stop_gradient(given)), first_failure(method.checks())
    tolerance = lax.stop_gradient(jnp.asarray(method.tolerance, start.dtype))
    course = settled(*lax.stop_gradient(given), start, most, most, tolerance)
    (bound, probs, counts), history = nan_unless(
        status == 0, (at_rest(*given, course.posterior), course.history)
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
    sweeps = jnp.where(is_cold, most, _SWEEPS_PER_STEP)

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
