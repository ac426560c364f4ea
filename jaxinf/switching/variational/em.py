"""Variational EM. The regimes' probabilities are part of its state, so an E-step never starts lower."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.arguments import as_count
from jaxinf._core.maths import nan_unless, select
from jaxinf._core.members import rarely
from jaxinf._core.starts import Stationary
from jaxinf._core.status import Check, Status, first_failure
from jaxinf.emissions import LogLikelihoods
from jaxinf.emissions.rules import Rules, prefixed
from jaxinf.hmm import HMM, learning_step
from jaxinf.hmm.learning import with_one_name
from jaxinf.hmm.model import states_of
from jaxinf.kalman.learning_regressions import regressions
from jaxinf.learning.acceleration import Accelerator
from jaxinf.learning.em import as_fit, climbed
from jaxinf.learning.family import Problem, Step
from jaxinf.learning.mean_field import SWEEPS_PER_STEP, MeanField, fitted
from jaxinf.learning.moments import added_up
from jaxinf.learning.patterns import Patterns
from jaxinf.learning.results import Fit
from jaxinf.learning.sequences import Group
from jaxinf.learning.sweeps import swept
from jaxinf.switching.model import SwitchingSSM
from jaxinf.switching.posing import Problem as Inference
from jaxinf.switching.variational.posing import cut_to, of_sequence
from jaxinf.switching.variational.regressions import Statistics, learnt_parts, maximized, statistics
from jaxinf.switching.variational.smoothing import first_probs
from jaxinf.switching.variational.sweeps import Posterior, sweep
from jaxinf.switching.variational.terms import Terms, support_checks, terms_of

# From a new start of the regimes, before it is compared with the posterior that was carried along.
_FRESH_SWEEPS = 12


class Expectations(NamedTuple):
    """What an M-step needs. They add over sequences."""

    bound: Array
    counts: learning_step.Counts
    visits: Float[Array, " regime"]
    parts: dict[str, Statistics]


class _State(NamedTuple):
    model: Any
    probs: list[Float[Array, "sequence time regime"]]  # for each group of sequences
    age: Array


def chain_of(model: SwitchingSSM) -> HMM:
    """The chain of regimes, as a model that has its M-step already."""
    return HMM(model.initial, model.transition, LogLikelihoods())


def rules_of(problem: Problem) -> Rules:
    """How the model is learnt."""
    return with_one_name(Rules(problem.patterns, problem.priors))


def has_closed_form(problem: Problem) -> bool:
    """Whether the M-step can learn all that the problem asks for."""
    regimes, patterns = problem.model.regimes, problem.patterns.under("regimes")
    learnt = {name.rpartition(".")[0] for name, pattern in patterns.items() if not pattern.is_fixed}
    moves_start = isinstance(regimes.initial, Stationary) and "transition" in learnt
    return learnt <= set(regressions(regimes)) and not moves_start


def checks(model: SwitchingSSM, observations: Array, inputs: Array | None) -> list[Check]:
    """What `MeanField` asks of a valid model."""
    own = of_sequence(model, observations, inputs)[0]
    return support_checks(terms_of(own.model.regimes, own.observations, own.inputs))


@fitted.register(SwitchingSSM)
def _fit(model: SwitchingSSM, problem: Problem, method: MeanField, progress: bool) -> Fit:
    if not has_closed_form(problem):
        raise ValueError(
            "MeanField has no M-step for coefficients under a TimeVarying cov, nor for the transition of"
            " regimes that start Stationary: use method=jaxinf.Gradient()"
        )
    problem = problem.family.as_fitted(problem, model)[0]
    count, groups = states_of(chain_of(model)), problem.data.groups
    probs = [jnp.zeros((*group.observations.shape[:2], count), group.observations.dtype) for group in groups]
    learns = not all(pattern.is_fixed for pattern in problem.patterns.values())
    accelerator = Accelerator(Patterns(prefixed("model", problem.patterns))) if learns else None
    start, step = _State(model, probs, jnp.int32(0)), partial(_step, method, problem)
    ended = climbed(method, problem, step, start, progress, accelerator=accelerator)
    # Beside a variance at the level of rounding, the bound is too noisy for the driver to come to rest.
    is_caught = (ended.status == Status.NO_ASCENT.value) & jnp.any(ended.step.collapsed)  # type: ignore[arg-type]
    ended = ended._replace(status=jnp.where(is_caught, jnp.int32(Status.COLLAPSED), ended.status))
    return as_fit(ended, ended.state.model, jnp.full_like(ended.step.objective, jnp.nan))


def _step(method: MeanField, problem: Problem, state: _State) -> Step:
    (model, _, age), most = state, as_count(method.max_sweeps, "max_sweeps")

    def inferred(own: Inference, terms: Terms, advance: Any, carried: Array) -> Posterior:
        tolerance = jnp.asarray(method.tolerance, carried.dtype)

        def attempt(is_fresh: Array, best: Posterior) -> Any:
            start = rarely(is_fresh == 1, lambda: first_probs(own), carried)
            allowed = jnp.where(age == 0, most, jnp.where(is_fresh == 1, _FRESH_SWEEPS, SWEEPS_PER_STEP))
            found = swept(advance, start, terms.within[:, None], allowed, 1, tolerance).posterior
            return select((is_fresh == 0) | (age == 0) | (found.bound > best.bound), found, best)

        # Sweeps keep the regimes that early parameters chose, so a new start competes at steps 1, 2, 4, ...
        first, last = (age == 0).astype(jnp.int32), (age & (age - 1) == 0).astype(jnp.int32)
        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(advance, carried))
        return lax.fori_loop(first, last + 1, attempt, nothing)  # type: ignore[no-any-return]

    found, posteriors = expectations(problem, model, state.probs, inferred)
    step = stepped(problem, model, found)
    return step._replace(next=_State(step.next, [own.probs for own in posteriors], age + 1))


def expectations(
    problem: Problem, model: SwitchingSSM, probs: list[Array], inferred: Callable[..., Posterior]
) -> tuple[Expectations, list[Posterior]]:
    """The E-step, and each group's posteriors. `inferred(problem, terms, sweep, probs)` finds one of them."""
    names = learnt_parts(model.regimes, rules_of(problem).under("regimes"))

    def expected(observations: Array, rest: Any) -> tuple[Expectations, Posterior]:
        inputs, carried = rest
        own = of_sequence(model, observations, inputs)[0]
        terms = terms_of(own.model.regimes, own.observations, own.inputs)
        advance = jax.jit(partial(sweep, own.model.initial, cut_to(model, len(carried)).transition, terms))
        found = inferred(own, terms, advance, carried)
        weights = jnp.where(terms.within[:, None], found.probs, 0)
        bound = nan_unless(first_failure(support_checks(terms)) == 0, found.bound)
        parts = statistics(model.regimes, names, terms, found.states, weights, (observations, inputs))
        return Expectations(
            bound, learning_step.Counts(weights[0], found.counts), weights.sum(0), parts
        ), found

    rests: list[Any] = [(group.inputs, own) for group, own in zip(problem.data.groups, probs, strict=True)]
    groups = map(Group, (group.observations for group in problem.data.groups), rests)
    totals, posteriors = zip(*(group.map(expected) for group in groups), strict=True)
    return added_up(jax.tree.map(lambda *parts: jnp.concatenate(parts), *totals)), list(posteriors)


def stepped(problem: Problem, model: SwitchingSSM, found: Expectations) -> Step:
    """The objective, and the model after an M-step."""
    rules, regimes, visits = rules_of(problem), model.regimes, found.visits[None]
    of_chain = Rules(Patterns({n: p for n, p in rules.patterns.items() if "." not in n}), rules.priors)
    chain, objective = chain_of(model), found.bound + problem.log_prior(model)
    step = learning_step.maximized(chain, objective, found.counts, visits, visits, of_chain)
    collapsed = jnp.zeros(len(found.visits), bool)
    for name, own in found.parts.items():
        regimes, flags = maximized(regimes, name, own, rules.under("regimes"))
        collapsed |= flags
    parts = SwitchingSSM(step.next[0].initial, step.next[0].transition, regimes)
    model = jax.tree.unflatten(jax.tree.structure(model), jax.tree.leaves(parts))
    return step._replace(next=model, collapsed=collapsed & jnp.isfinite(objective))
