"""The hidden Markov model as a family to fit. Each emission brings its own statistics and M-step."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxinf._core.parallel import Order
from jaxinf._core.starts import Stationary
from jaxinf._core.status import Check
from jaxinf.emissions.rules import Rules, prefixed
from jaxinf.hmm import inference
from jaxinf.hmm.banded import Banded
from jaxinf.hmm.learning_start import covering, initialized, stirred
from jaxinf.hmm.learning_step import chain_parameters, first_moves, step
from jaxinf.hmm.model import HMM, as_model, checks, states_of
from jaxinf.hmm.transitions import expect_moves
from jaxinf.learning.conjugate import divergence
from jaxinf.learning.family import Family, Problem, Step, Variational
from jaxinf.learning.patterns import FIXED, Kind, Pattern, Patterns
from jaxinf.learning.priors import Dirichlet, Prior
from jaxinf.learning.results import Fit
from jaxinf.learning.second_start import may_be_alike, with_second_start
from jaxinf.learning.sequences import Sequences


@dataclasses.dataclass(frozen=True)
class HMMFamily(Family):
    """See `Family`."""

    # With states alike. Stirring parts them by way of the initial distribution, unless that is stationary.
    may_be_caught: bool = False
    order: Order = None

    em_gets_caught = True
    runs_on_a_mesh = True

    def for_data(self, model: HMM, data: Sequences) -> Family:
        if not isinstance(model.initial, Stationary):
            return self
        parameters = as_model(model, data.dtype_with(model)).emission.state_parameters()
        return HMMFamily(may_be_alike(parameters), self.order)

    def with_distinct_states(self, problem: Problem, run: Callable[[Problem], Fit]) -> Fit:
        if not self.may_be_caught:
            return run(problem)
        starts_alike = self.stirred(problem, problem.model)[1]
        return with_second_start(
            problem, run, lambda _: starts_alike, lambda: self.initialized(problem, jax.random.key(0))
        )

    def prepared(self, model: HMM, data: Sequences, dtype: np.dtype) -> HMM:
        model = as_model(model, dtype)
        model.emission.expect_observations(data.groups[0].observations.shape[1:], states_of(model))
        if data.groups[0].inputs is not None:
            raise ValueError("inputs is given, but an HMM takes none")
        expect_moves(model.transition, data.longest, f"the longest sequence has {data.longest} steps")
        return model

    def patterns(self, model: HMM) -> Patterns:
        own = {
            name: Pattern.free(Kind.SIMPLEX, probs.shape) for name, probs in chain_parameters(model).items()
        }
        if isinstance(model.transition, Banded):
            labels = own.pop("transition").labels
            targets = np.indices(labels.shape).sum(0) - model.transition.lower
            exists = (targets >= 0) & (targets < len(labels))
            own["transition.probs"] = Pattern(Kind.SIMPLEX, np.where(exists, labels, FIXED))
        return Patterns(own | prefixed("emission", model.emission.patterns()))

    def checks(self, model: HMM, observations: Array, inputs: Array | None) -> list[Check]:
        return list(checks(model, observations))

    def log_likelihood(self, model: HMM, observations: Array, inputs: Array | None) -> Array:
        transition = first_moves(model.transition, len(observations) - 1)
        return inference.log_likelihood(
            HMM(model.initial, transition, model.emission), observations, method=self.order
        )

    def prior_kinds(self, model: HMM) -> Mapping[str, type[Prior]]:
        own: dict[str, type[Prior]] = dict.fromkeys(chain_parameters(model), Dirichlet)
        return own | prefixed("emission", model.emission.prior_kinds())

    def described(self, model: HMM, name: str, prior: Prior) -> Any:
        owner, _, own = name.partition(".")
        return model.emission.described(own) if owner == "emission" else chain_parameters(model)[name]

    def shaped_prior(self, model: HMM, name: str, prior: Prior, dtype: np.dtype) -> Prior:
        owner, _, own = name.partition(".")
        if owner == "emission":
            return model.emission.shaped_prior(own, prior, f"prior[{name!r}]")
        return super().shaped_prior(model, name, prior, dtype)

    def has_em(self, problem: Problem) -> bool:
        return problem.data.mesh is None or problem.model.emission.statistics_add

    def em_step(self, problem: Problem, model: HMM) -> Step:
        found = step(model, problem.data, _rules(problem), self.order)
        return found._replace(objective=found.objective + problem.log_prior(model), next=found.next[0])

    def stirred(self, problem: Problem, model: HMM) -> tuple[HMM, Array]:
        return problem.data.sampled(
            lambda part, own, rules: stirred(own, part, rules), model, _rules(problem)
        )

    def variational(self, problem: Problem) -> Variational:
        rules = _rules(problem)
        _expect_conjugate(problem.model, rules)

        def advance(state: tuple[HMM, dict[str, Prior]]) -> Step:
            model, posteriors = state
            found = step(model, problem.data, rules._replace(posteriors=posteriors), self.order)
            cost = sum(divergence(posterior, problem.priors[name]) for name, posterior in posteriors.items())
            return found._replace(objective=found.objective - cost)

        def finish(state: tuple[HMM, dict[str, Prior]]) -> tuple[HMM, dict[str, Prior]]:
            model, posteriors = state
            within = rules._replace(posteriors=posteriors).under("emission").posteriors or {}
            shown = {name: model.emission.presented(name, posterior) for name, posterior in within.items()}
            return model, posteriors | prefixed("emission", shown)

        return Variational(advance((problem.model, {})).next, advance, finish)

    def initialized(self, problem: Problem, key: Array) -> HMM:
        rules = _rules(problem)._replace(priors={})
        start = problem.data.sampled(
            lambda part, own, *rest: initialized(own, part, *rest), problem.model, rules, key
        )
        return start if problem.data.mesh is None else covering(start, problem.model, problem.data, rules)


def _rules(problem: Problem) -> Rules:
    return with_one_name(Rules(problem.patterns, problem.priors))


def with_one_name(rules: Rules) -> Rules:
    """The rules, with one name for a transition in any form."""
    patterns = {name.replace("transition.probs", "transition"): p for name, p in rules.patterns.items()}
    return rules._replace(patterns=Patterns(patterns))


def _expect_conjugate(model: HMM, rules: Rules) -> None:
    if not rules.priors:
        raise ValueError("VariationalBayes finds a posterior for each name in prior=, but there is none")
    if isinstance(model.initial, Stationary) and "transition" in rules.priors:
        raise ValueError(
            "with initial=Stationary() the posterior of transition is no Dirichlet: give initial as"
            " probabilities, or use EM() for its mode"
        )
    for name in rules.priors:
        owner, _, own = name.partition(".")
        if not (
            model.emission.conjugate_under(own, rules.patterns.under(owner))
            if owner == "emission"
            else rules.patterns[name].is_untied
        ):
            raise ValueError(
                f"prior[{name!r}] covers entries that are tied, or a Gaussian's that are fixed, so its"
                " posterior is not of its own type: use EM() for the mode, or leave that prior out"
            )


FAMILY = HMMFamily()
