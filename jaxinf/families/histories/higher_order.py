"""A hidden chain that remembers its last few states.

It has two expansions with one operator. For smoothing, a step of the chain is the history that ends there,
and the first takes the evidence of all the first states. For filtering, a step is the history that begins
there, so that each observation has a step of its own.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.arguments import as_float
from jaxinf._core.maths import einsum
from jaxinf._core.records import record
from jaxinf._core.starts import Stationary
from jaxinf._core.status import Check
from jaxinf.emissions import Emission, Evidence
from jaxinf.emissions.rules import Rules, fitted_distributions, prefixed
from jaxinf.families.expandable import Expandable, Expectations, Series
from jaxinf.families.histories.shift import MOST_HISTORIES, Range, Shift, digits, expect_few, newest_probs
from jaxinf.gaussian import TimeVarying
from jaxinf.hmm import HMM, derivatives, learning_start
from jaxinf.hmm.chain import Chain, length_of
from jaxinf.hmm.fixed_lag import lagged
from jaxinf.hmm.inference import mixed_moments
from jaxinf.hmm.learning_step import Counts, all_rows, fitted_emission, pulled_by_start
from jaxinf.hmm.model import as_emission
from jaxinf.hmm.simulate import walk
from jaxinf.hmm.transitions import Transition, Varying
from jaxinf.hmm.viterbi import best_path
from jaxinf.learning.counts import fitted_probabilities
from jaxinf.learning.family import Step
from jaxinf.learning.patterns import Kind, Pattern, Patterns
from jaxinf.learning.priors import Dirichlet, Prior
from jaxinf.learning.sequences import Sequences
from jaxinf.observed.chain import model as markov

# A stationary start takes time for the cube of this.
_MOST_STATIONARY_HISTORIES = 2**10


@record
class HigherOrderHMM(Expandable):
    """A hidden Markov model whose next state depends on the last r. A step takes time for states ** (r + 1).

    Args:
        initial: the joint distribution of the first r states, with r axes or flattened; or `Stationary()`.
        transition: r + 1 axes, each as long as there are states. For order 2, `transition[i, j, k]` is the
            probability of k after i and then j. It may be a `TimeVarying` with one value for each step after
            the first r.
        emission: a family from `jaxinf.emissions`.

    `transition_counts` has the shape of one transition, and `pairwise[t]` is the joint distribution of the
    states from step t to step t + r. There may be at most 65,536 histories of r states, or 1,024 with a
    stationary start.

    >>> import jaxinf as ji
    >>> twice_each = [[[0, 1], [0, 1]], [[1, 0], [1, 0]]]
    >>> model = ji.HigherOrderHMM([[1, 0], [0, 0]], twice_each, ji.emissions.Poisson([1.0, 3.0]))
    >>> ji.decode(model, [2, 2, 2, 2, 2]).states.tolist()
    [0, 0, 1, 1, 0]
    """

    initial: Any
    transition: Any
    emission: Emission

    @property
    def _varies(self) -> bool:
        return isinstance(self.transition, TimeVarying)

    @property
    def _probs(self) -> Array:
        return self.transition.values if self._varies else self.transition  # type: ignore[no-any-return]

    @property
    def _states(self) -> int:
        return self._probs.shape[-1]

    @property
    def _order(self) -> int:
        return self._probs.ndim - 1 - self._varies

    @property
    def _hidden(self) -> markov.MarkovChain:
        return markov.MarkovChain(self._probs, self.initial)

    def as_arrays(self, dtype: np.dtype) -> "HigherOrderHMM":
        probs, is_stationary = (
            as_float(self._probs, "transition", dtype),
            isinstance(self.initial, Stationary),
        )
        if self.initial is None:
            raise ValueError(
                "initial is None, but hidden states cannot be conditioned on: give probabilities"
            )
        if self._varies and is_stationary:
            raise ValueError("transition is a TimeVarying, which has no stationary distribution")
        one = np.broadcast_to(dtype.type(0), probs.shape[1:]) if self._varies else probs
        initial = markov.as_model(markov.MarkovChain(one, self.initial), dtype).initial
        if is_stationary:
            expect_few(len(one), one.ndim - 1, _MOST_STATIONARY_HISTORIES, "a stationary start")
        expect_few(len(one), one.ndim - 1, MOST_HISTORIES, "a HigherOrderHMM")
        emission = as_emission(self.emission, dtype)
        emission.coordinates(len(one))
        return HigherOrderHMM(initial, TimeVarying(probs) if self._varies else probs, emission)

    def expect_data(
        self, steps: int, observations: tuple[int, ...] | None, inputs: tuple[int, ...] | None
    ) -> None:
        if observations is not None:
            self.emission.expect_observations(observations, self._states)
        if self._varies and len(self._probs) != (moves := max(steps - self._order, 0)):
            raise ValueError(
                f"transition is a TimeVarying of {len(self._probs)} values, but there are {steps} steps and"
                f" the order is {self._order}: expected {moves}"
            )

    def checks(self, observations: Array | None, inputs: Array | None) -> list[Check]:
        of_data = [] if observations is None else self.emission.observation_checks(observations)
        return [*markov.checks(self._hidden), *self.emission.parameter_checks(), *of_data]

    def _operator(self, moves: int, evidence: Range) -> Transition:
        probs = self._probs.reshape(
            *self._probs.shape[: self._varies], self._states**self._order, self._states
        )
        if not self._varies:
            return Shift(probs, self._order, evidence)
        # Any move will do into a state that lies beyond the series.
        beyond = jnp.full((max(moves - len(probs), 0), *probs.shape[1:]), 1 / self._states, probs.dtype)
        return Varying(Shift(jnp.concatenate([probs[:moves], beyond]), self._order, evidence))

    def chain(self, series: Series) -> Chain:
        order, length = self._order, length_of(series.observations)
        lacking = max(order - len(series.observations), 0)
        log, factor = self.emission.evidence(
            jnp.pad(series.observations, [(0, lacking), (0, 0)], constant_values=jnp.nan)
        )

        def by_history(table: Array, combine: Any) -> Array:
            first = functools.reduce(lambda a, b: combine(a[:, None], b[None]).ravel(), list(table[:order]))
            return jnp.tile(table[order - 1 :], self._states ** (order - 1)).at[0].set(first)

        factor = None if factor is None else by_history(factor, jnp.multiply)
        evidence = Evidence(by_history(log, jnp.add), factor)
        return Chain(
            markov.first_contexts(self._hidden),
            self._operator(len(evidence.log) - 1, Range.NEWEST),
            evidence,
            jnp.maximum(length - order + 1, jnp.minimum(length, 1)),
            jnp.bool(True),
        )

    def _looking_ahead(self, series: Series) -> Chain:
        """The expansion whose step t holds the states from t on."""
        repeats, observations = self._states ** (self._order - 1), series.observations
        return Chain(
            markov.first_contexts(self._hidden),
            self._operator(len(observations) - 1, Range.ANY),
            jax.tree.map(lambda table: jnp.repeat(table, repeats, 1), self.emission.evidence(observations)),
            length_of(observations),
            jnp.bool(True),
        )

    def _oldest_probs(self, probs: Array) -> Array:
        return probs.reshape(len(probs), self._states, -1).sum(2)

    def own_probs(self, probs: Array) -> Array:
        members = digits(self._states, self._order)[:, :-1, None] == np.arange(self._states)
        first = einsum("h,htk->tk", probs[0], members.astype(probs.dtype))
        return jnp.concatenate([first, newest_probs(probs, self._states)])

    def own_states(self, path: Array) -> Array:
        first = jnp.asarray(digits(self._states, self._order)[:, :-1], path.dtype)[path[..., 0]]
        return jnp.concatenate([first, path % self._states], -1)

    def own_moves(self, table: Array) -> Array:
        return table.reshape(*table.shape[:-2], *(self._states,) * (self._order + 1))

    def filtered(self, series: Series) -> tuple[Array, Array]:
        value, probs = derivatives.filtered(self._looking_ahead(series))
        return value, self._oldest_probs(probs)

    def lagged(self, series: Series, lag: int) -> tuple[Array, Array]:
        value, probs = lagged(self._looking_ahead(series), lag)
        return value, self._oldest_probs(probs)

    def forecast(self, series: Series, steps: int) -> tuple[Array, tuple[Any, Any, Any]]:
        value, probs = self.filtered(series)
        probs, moments = probs[-steps:], self.emission.moments()
        known = jnp.where(jnp.isfinite(value), probs, 0)
        mean, cov = (None, None) if moments is None else mixed_moments(known, *moments)
        return value, (probs, mean, cov)

    def smoothed(self, series: Series, pairwise: bool) -> tuple[Array, tuple[Any, ...]]:
        value, (probs, *moves) = super().smoothed(series, pairwise)
        return value, (probs[: len(series.observations)], *moves)

    def best_path(self, series: Series) -> tuple[Array, Array]:
        chain, length = self.chain(series), length_of(series.observations)
        # Those of the first states that come after the last observation are summed out, not maximised.
        spare = jnp.int32(self._states) ** jnp.maximum(self._order - jnp.maximum(length, 1), 0)
        histories = jnp.arange(len(chain.initial), dtype=jnp.int32)
        initial = jnp.zeros_like(chain.initial).at[histories - histories % spare].add(chain.initial)
        value, path = best_path(chain._replace(initial=initial))
        times = jnp.arange(len(series.observations), dtype=jnp.int32)
        return value, self.own_states(path)[jnp.minimum(times, jnp.maximum(length - 1, 0))]

    def drawn_paths(self, series: Series, key: Array, draws: int) -> tuple[Array, Array]:
        value, paths = super().drawn_paths(series, key, draws)
        return value, paths[:, : len(series.observations)]

    def simulate(self, key: Array, steps: int, inputs: Array | None) -> tuple[Array, Array]:
        (chain_key, emission_key), moves = jax.random.split(key), max(steps - self._order, 0)
        path = walk(
            chain_key, markov.first_contexts(self._hidden), self._operator(moves, Range.ANY), moves + 1
        )
        states = self.own_states(path)[:steps]
        return states, self.emission.sample(emission_key, states)

    def _distributions(self) -> dict[str, Array]:
        """Those of the chain that can be learnt."""
        own = {} if isinstance(self.initial, Stationary) else {"initial": self.initial}
        return own if self._varies else own | {"transition": self.transition}

    def _with(self, own: dict[str, Array], emission: Emission) -> "HigherOrderHMM":
        return HigherOrderHMM(
            own.get("initial", self.initial), own.get("transition", self.transition), emission
        )

    def patterns(self) -> Patterns:
        own = {name: Pattern.free(Kind.SIMPLEX, probs.shape) for name, probs in self._distributions().items()}
        return Patterns(own | prefixed("emission", self.emission.patterns()))

    def prior_kinds(self) -> dict[str, type[Prior]]:
        own: dict[str, type[Prior]] = dict.fromkeys(self._distributions(), Dirichlet)
        return own | prefixed("emission", self.emission.prior_kinds())

    def expected(self, series: Series) -> tuple[Array, Expectations]:
        value, ((first, moves), weights) = super().expected(series)
        steps = len(series.observations)
        is_real = jnp.arange(steps, dtype=jnp.int32) < length_of(series.observations)
        weights = jnp.where(is_real[:, None], weights[:steps], 0)
        return value, Expectations(Counts(first, self.own_moves(moves)), weights)

    def fitted(self, value: Array, expectations: Expectations, data: Sequences, rules: Rules) -> Step:
        (first, moves), weights = expectations
        emission, unvisited, collapsed = fitted_emission(
            self.emission, all_rows(data), weights, rules.under("emission")
        )
        if isinstance(self.initial, Stationary) and not rules.patterns["transition"].is_fixed:
            moves = pulled_by_start(
                Counts(first, moves),
                self.transition,
                rules.patterns["transition"].movable(self.transition),
                lambda probs: markov.first_contexts(markov.MarkovChain(probs, self.initial)),
            )
        is_unused = unvisited[digits(self._states, self._order)].any(1).reshape(*moves.shape[1:], 1)
        counts = {"initial": first, "transition": jnp.where(is_unused, 0, moves)}
        own = {
            name: fitted_distributions(counts[name], probs, rules, name).value
            for name, probs in self._distributions().items()
        }
        return Step(value, self._with(own, emission.value), unvisited, collapsed & jnp.isfinite(value))

    def _first_order(self, rules: Rules) -> tuple[HMM, Rules]:
        """An ordinary model that allows the same moves, and its rules."""
        states, dtype = self._states, self._probs.dtype
        moves = self._probs.reshape(-1, states, states).mean(0)
        model = HMM(jnp.full(states, 1 / states, dtype), moves, self.emission)
        free = {name: Pattern.free(Kind.SIMPLEX, getattr(model, name).shape) for name in Counts._fields}
        return model, rules._replace(patterns=Patterns(rules.patterns | free))

    def _nearest(self, ordinary: HMM, rules: Rules) -> "HigherOrderHMM":
        """The model that is like an ordinary one, as far as its zeros and fixed entries allow."""
        counts = {
            "initial": jnp.repeat(ordinary.initial, self._states ** (self._order - 1)),
            "transition": jnp.broadcast_to(ordinary.transition, self._probs.shape),
        }
        own = {
            name: fitted_probabilities(counts[name], probs, rules.patterns[name])
            for name, probs in self._distributions().items()
        }
        return self._with(own, ordinary.emission)

    def initialized(self, data: Sequences, rules: Rules, key: Array) -> "HigherOrderHMM":
        ordinary, its_rules = self._first_order(rules)
        return self._nearest(learning_start.initialized(ordinary, data, its_rules, key), rules)

    def stirred(self, data: Sequences, rules: Rules) -> tuple["HigherOrderHMM", Array]:
        ordinary, its_rules = self._first_order(rules)
        ordinary, is_alike = learning_start.stirred(ordinary, data, its_rules)
        return self._nearest(ordinary, rules), is_alike
