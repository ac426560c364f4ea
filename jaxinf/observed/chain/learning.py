"""The observed Markov chain as a family to fit."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.maths import divide_or_zero
from jaxinf._core.starts import Stationary
from jaxinf._core.status import Check
from jaxinf.emissions import Categorical
from jaxinf.learning.conjugate import dirichlet_log_gap, divergence
from jaxinf.learning.counts import fitted_probabilities
from jaxinf.learning.family import Problem, Step, Variational
from jaxinf.learning.names import named_leaves, with_leaves
from jaxinf.learning.patterns import Kind, Pattern, Patterns
from jaxinf.learning.priors import Dirichlet, Prior
from jaxinf.learning.sequences import Sequences
from jaxinf.observed.chain import inference
from jaxinf.observed.chain.model import MarkovChain, as_model, checks, lags_of
from jaxinf.observed.family import ObservedFamily
from jaxinf.observed.series import Lags


class ChainFamily(ObservedFamily):
    """See `Family`."""

    def lags(self, model: MarkovChain) -> Lags:
        return lags_of(model)

    def prepared(self, model: MarkovChain, data: Sequences, dtype: np.dtype) -> MarkovChain:
        observations, inputs = data.groups[0]
        if inputs is not None:
            raise ValueError("inputs is given, but a MarkovChain takes none")
        if observations.shape[2:] not in ((), (1,)):
            raise ValueError(
                f"observations has shape {observations.shape[1:]}, but a MarkovChain takes one symbol a step"
                " (wrap several sequences in jaxinf.Sequences)"
            )
        return as_model(model, dtype)

    def patterns(self, model: MarkovChain) -> Patterns:
        return Patterns(
            {name: Pattern.free(Kind.SIMPLEX, p.shape) for name, p in named_leaves(model).items()}
        )

    def prior_kinds(self, model: MarkovChain) -> Mapping[str, type[Prior]]:
        return dict.fromkeys(named_leaves(model), Dirichlet)

    def checks(self, model: MarkovChain, observations: Array, inputs: Array | None) -> list[Check]:
        lags, alphabet = lags_of(model), Categorical(model.transition.reshape(-1, len(model.transition)))
        return (
            checks(model)
            + alphabet.observation_checks(observations)
            + lags.start_checks(lags.padded(observations))
        )

    def unchecked_log_likelihood(
        self, model: MarkovChain, observations: Array, inputs: Array | None
    ) -> Array:
        series = lags_of(model).padded(observations)
        return self.by_route(
            lambda: lags_of(model).has_gaps(series),
            lambda: inference.closed_log_likelihood(model, series),
            lambda: inference.hidden_log_likelihood(model, series),
        )

    def ahead(self, model: MarkovChain, observations: Array, inputs: Array | None, steps: int) -> Array:
        window = observations[-lags_of(model).order :]
        contexts = self.by_route(
            lambda: jnp.isnan(window).any(),
            lambda: inference.matching(model, window),
            lambda: inference.last_context(model, observations),
        )
        return inference.symbols_ahead(model.transition, contexts, steps)

    def expected_counts(self, model: MarkovChain, data: Sequences) -> tuple[Array, MarkovChain]:
        """The log-likelihood, and the counts of each of the model's arrays."""
        lags = lags_of(model)

        def of_group(group: Any) -> Any:
            series = lags.padded(group.observations)

            def scored(of_series: Any) -> tuple[Array, MarkovChain]:
                value, score = jax.value_and_grad(lambda model: _sum(of_series, model, series))(model)
                return value, inference.counts_from_score(model, score)

            def closed() -> tuple[Array, MarkovChain]:
                # Joined by gaps, all the sequences fill one table.
                joined = jnp.pad(series, ((0, 0), (0, 1), (0, 0)), constant_values=jnp.nan).reshape(-1, 1)
                moves = inference.counted(model, joined)
                value = inference.of_counts(model.transition, moves)
                if lags.conditioned:
                    return value, MarkovChain(moves)
                of_first, more = scored(lambda model, series: inference.of_start(model, series)[0])
                return value + of_first, MarkovChain(moves + more.transition, more.initial)

            found = self.by_route(
                lambda: lags.has_gaps(series), closed, lambda: scored(inference.hidden_log_likelihood)
            )
            return jax.tree.map(lambda leaf: leaf[None], found)

        return data.total(of_group)

    def has_em(self, problem: Problem) -> bool:
        return True

    def em_step(self, problem: Problem, model: MarkovChain) -> Step:
        value, counts = self.expected_counts(model, problem.data)
        return Step(value + problem.log_prior(model), _maximized(problem, model, counts), _unvisited(counts))

    def variational(self, problem: Problem) -> Variational:
        prior: Any = problem.priors.get("transition")
        if set(problem.priors) != {"transition"} or not problem.patterns["transition"].is_free:
            raise ValueError(
                "variational Bayes needs prior={'transition': Dirichlet(...)} alone, and a transition that is"
                " neither fixed nor tied"
            )
        if isinstance(problem.model.initial, Stationary):
            raise ValueError("variational Bayes needs a start that is not Stationary")
        allowed = problem.model.transition > 0

        def typical(belief: MarkovChain) -> MarkovChain:
            counts = belief.transition
            return MarkovChain(divide_or_zero(counts, counts.sum(-1, keepdims=True)), belief.initial)

        def step(belief: MarkovChain) -> Step:
            model, posterior = typical(belief), Dirichlet(belief.transition)
            weights = model.transition * jnp.exp(dirichlet_log_gap(posterior))
            value, counts = self.expected_counts(_with_lost_symbol(model, weights), problem.data)
            counts = _without_lost_symbol(counts)
            concentration = jnp.where(allowed, prior.concentration + counts.transition, 0)
            after = MarkovChain(concentration, _maximized(problem, model, counts).initial)
            return Step(value - divergence(posterior, prior), after, _unvisited(counts))

        # The first belief is the given model, as if it had been counted from the data.
        seen = problem.data.observed_steps().astype(prior.concentration.dtype) * problem.model.transition
        start = MarkovChain(jnp.where(allowed, prior.concentration + seen, 0), problem.model.initial)
        return Variational(start, step, lambda end: (typical(end), {"transition": Dirichlet(end.transition)}))

    def initialized(self, problem: Problem, key: Array) -> MarkovChain:
        """A draw from the posterior of the transitions that are seen whole, under a flat prior."""
        model, lags = problem.model, lags_of(problem.model)
        counts = problem.data.total(
            lambda group: group.map(lambda y, _: inference.counted(model, lags.padded(y)))
        )
        draws = jax.random.gamma(key, counts + 1, dtype=counts.dtype)
        return MarkovChain(
            fitted_probabilities(draws, model.transition, problem.patterns["transition"]), model.initial
        )


def _sum(of_series: Any, model: MarkovChain, series: Array) -> Array:
    if len(series) == 1:
        return of_series(model, series[0])
    return jax.vmap(of_series, (None, 0))(model, series).sum()


def _maximized(problem: Problem, model: MarkovChain, counts: MarkovChain) -> MarkovChain:
    current, fitted = named_leaves(model), {}
    for name, own in named_leaves(counts).items():
        prior: Any = problem.priors.get(name)
        own = own if prior is None else own + (prior.concentration - 1)
        fitted[name] = fitted_probabilities(own, current[name], problem.patterns[name])
    return with_leaves(model, fitted)


def _unvisited(counts: MarkovChain) -> Array:
    return counts.transition.sum(-1) == 0


def _with_lost_symbol(model: MarkovChain, weights: Array) -> MarkovChain:
    """The chain that gives what its weights leave of each distribution to a symbol which never ends."""
    order = weights.ndim - 1
    padded = jnp.pad(weights, [(0, 1)] * order + [(0, 0)])
    transition = jnp.concatenate([padded, jnp.maximum(1 - padded.sum(-1, keepdims=True), 0)], -1)
    if model.initial is None:
        return MarkovChain(transition)
    return MarkovChain(transition, jnp.pad(model.initial.reshape(weights.shape[1:]), (0, 1)).ravel())


def _without_lost_symbol(counts: MarkovChain) -> MarkovChain:
    shape = counts.transition.shape
    kept = (slice(-1),) * len(shape)
    initial = None if counts.initial is None else counts.initial.reshape(shape[1:])[kept[1:]].ravel()
    return MarkovChain(counts.transition[kept], initial)


FAMILY = ChainFamily()
