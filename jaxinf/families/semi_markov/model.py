"""The hidden semi-Markov model."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxinf._core.loop import at
from jaxinf._core.records import record
from jaxinf._core.starts import Stationary
from jaxinf._core.status import Check, Result
from jaxinf.emissions import Emission, Evidence
from jaxinf.emissions.probabilities import thresholds
from jaxinf.emissions.rules import Rules, fitted_distributions
from jaxinf.families.expandable import Expandable, Expectations, Series
from jaxinf.families.semi_markov.clock import Clocked
from jaxinf.families.semi_markov.durations import Durations, Tabulated, as_durations
from jaxinf.hmm import FAMILY, HMM, derivatives, learning_start
from jaxinf.hmm.chain import Chain, length_of
from jaxinf.hmm.forward_backward import smoothed
from jaxinf.hmm.inference import mixed_moments
from jaxinf.hmm.learning_step import all_rows, by_group, fitted_emission
from jaxinf.hmm.model import as_model, checks
from jaxinf.hmm.schedule import in_groups
from jaxinf.hmm.simulate import walk
from jaxinf.hmm.transitions import Matrix, as_operator
from jaxinf.hmm.viterbi import best_path
from jaxinf.learning.counts import fitted_probabilities
from jaxinf.learning.family import Step
from jaxinf.learning.patterns import Kind, Pattern, Patterns
from jaxinf.learning.priors import Prior
from jaxinf.learning.sequences import Sequences

# Of steps × states × durations. The first is for a table whose size the user has not chosen.
MOST_UNBOUNDED_ENTRIES = 2**24
MOST_ENTRIES = 2**27


@record
class SemiMarkovSmoothed(Result):
    """The result of `smooth` for a `SemiMarkovHMM`. Counts go up to the last observed step.

    Attributes:
        probs, transition_counts, pairwise, log_likelihood, status: as in `HMMSmoothed`. They describe steps,
            so a step within a segment counts as a move from its state to itself.
        segment_counts: the expected number of times that a segment in state j follows one in state i.
        duration_counts: `duration_counts[k, i]` is the expected number of segments in state k that last i + 1
            steps, with the unseen part of the last one. For a parametric family it has `longest` columns, or
            one for each step if those are fewer, and the last column holds all longer durations.
    """

    probs: Float[Array, "time state"]
    transition_counts: Float[Array, "state target"]
    pairwise: Float[Array, "time-1 state target"] | None
    segment_counts: Float[Array, "state target"]
    duration_counts: Float[Array, "state duration"]
    log_likelihood: Float[Array, ""]
    status: Int[Array, ""]


@record
class SemiMarkovHMM(Expandable):
    """A hidden Markov chain of segments, each of which lasts for a number of steps that its state draws.

    Args:
        initial: shape (states,), the distribution of the first segment's state. It starts at step 0.
        transition: shape (states, states), from one segment's state to the next one's. The diagonal is the
            probability of a new segment in the same state, and is usually zero.
        durations: shape (states, longest). `durations[k, i]` is the probability that state k lasts i + 1
            steps. It may also be a family from `jaxinf.durations`. The last segment may run past the data.
        emission: a family from `jaxinf.emissions`.

    `decode` finds the most probable sequence of segments. With a zero diagonal, that is the most probable
    sequence of states. A series is refused if steps × states × longest passes 2²⁷. A family without `longest`
    needs a column for each step, and is refused past 2²⁴.

    >>> import jaxinf as ji
    >>> model = ji.SemiMarkovHMM(
    ...     initial=[1.0, 0.0],
    ...     transition=[[0.0, 1.0], [1.0, 0.0]],
    ...     durations=[[0.0, 0.0, 1.0], [0.5, 0.5, 0.0]],
    ...     emission=ji.emissions.Normal(means=[0.0, 5.0], variances=[1.0, 1.0]),
    ... )
    >>> ji.decode(model, [0.2, 4.4, 0.1, 5.1, -0.3]).states.tolist()
    [0, 0, 0, 1, 0]

    Reference: S.-Z. Yu, "Hidden semi-Markov models", Artificial Intelligence 174(2), 2010.
    """

    initial: Any
    transition: Any
    durations: Any
    emission: Emission
    smoothed_record: ClassVar = SemiMarkovSmoothed

    @property
    def _segments(self) -> HMM:
        return HMM(self.initial, self.transition, self.emission)

    @property
    def _family(self) -> Durations:
        return as_durations(self.durations)

    def as_arrays(self, dtype: np.dtype) -> "SemiMarkovHMM":
        if isinstance(self.initial, Stationary):
            raise ValueError("initial is Stationary(), but a SemiMarkovHMM starts a segment at step 0")
        if not isinstance(as_operator(self.transition), Matrix):
            kind = type(self.transition).__name__
            raise ValueError(f"transition is a {kind}, but a SemiMarkovHMM takes an array")
        own = as_model(self._segments, dtype)
        durations = self._family.as_arrays(dtype, len(own.initial))
        return SemiMarkovHMM(own.initial, own.transition, durations, own.emission)

    def expect_data(
        self, steps: int, observations: tuple[int, ...] | None, inputs: tuple[int, ...] | None
    ) -> None:
        if observations is None:
            return
        states, width = len(self.initial), self._family.width(steps)
        self.emission.expect_observations(observations, states)
        entries = steps * states * width
        is_unbounded = not isinstance(self._family, Tabulated) and self.durations.longest is None
        if is_unbounded and entries > MOST_UNBOUNDED_ENTRIES:
            raise ValueError(
                f"durations has no upper limit, so {steps} steps with {states} states need {entries:,} "
                f"entries, and at most {MOST_UNBOUNDED_ENTRIES:,} are allowed: give the family longest=, "
                "at which longer segments end"
            )
        if entries > MOST_ENTRIES:
            raise ValueError(
                f"{steps} steps × {states} states × {width} durations are {entries:,} entries, and at most "
                f"{MOST_ENTRIES:,} are allowed: use fewer durations, or cut the series into shorter ones"
            )

    def checks(self, observations: Array | None, inputs: Array | None) -> list[Check]:
        return [*self._family.checks(), *checks(self._segments, observations)]

    def chain(self, series: Series) -> Chain:
        """The clock shows the steps that are left. Filtering and derivatives at zeros need nothing more."""
        moves, evidence, length = self._clocked(series, by_age=False)
        if moves.log_scale is not None:  # `initial` is a plain float, so the evidence takes the scale
            evidence = _weighted(evidence, 0, moves.log_scale)
        initial = (self.initial[:, None] * moves.durations).ravel()
        return Chain(initial, moves, evidence, length, jnp.bool(True))

    def _chain_by_age(self, series: Series) -> Chain:
        """The chain that knows nothing of the future. It is right only when given all the observations."""
        moves, evidence, length = self._clocked(series, by_age=True)
        evidence = _weighted(evidence, length - 1, self._family.log_survival(len(evidence.log)))
        initial = jnp.zeros_like(moves.durations).at[:, 0].set(self.initial).ravel()
        return Chain(initial, moves, evidence, length, jnp.bool(True))

    def _clocked(self, series: Series, by_age: bool) -> tuple[Clocked, Evidence, Array]:
        durations, log_scale = self._family.table(len(series.observations))
        evidence = jax.tree.map(
            lambda table: jnp.repeat(table, durations.shape[1], 1),
            self.emission.evidence(series.observations),
        )
        moves = Clocked(self.transition, durations, log_scale, by_age)
        return moves, evidence, length_of(series.observations)

    def _by_state(self, probs: Array) -> Float[Array, "time state clock"]:
        return probs.reshape(len(probs), len(self.initial), -1)

    def own_probs(self, probs: Array) -> Array:
        return self._by_state(probs).sum(2)

    def own_states(self, path: Array) -> Array:
        return path // self._family.width(path.shape[-1])

    def smoothed(self, series: Series, pairwise: bool) -> tuple[Array, tuple[Any, ...]]:
        chain = self.chain(series)
        value, (probs, (segments, durations), pairs) = derivatives.smoothed(chain, pairwise)
        clocks, same = self._by_state(probs), jnp.eye(len(self.initial), dtype=probs.dtype)
        staying = jnp.where(chain.times[1:, None] < chain.length, clocks[:-1, :, 1:].sum(2), 0)
        return value, (
            clocks.sum(2),
            segments + jnp.diag(staying.sum(0)),
            None if pairs is None else pairs[0] + staying[:, :, None] * same[None],
            segments,
            durations + jnp.where(chain.length > 0, clocks[0], 0),
        )

    def best_path(self, series: Series) -> tuple[Array, Array]:
        value, path = best_path(self._chain_by_age(series))
        return value, self.own_states(path)

    def observation_moments(self, probs: Array, series: Series) -> tuple[Array, Array] | None:
        moments = self.emission.moments()
        return None if moments is None else mixed_moments(self.own_probs(probs), *moments)

    def simulate(self, key: Array, steps: int, inputs: Array | None) -> tuple[Array, Array]:
        chain_key, duration_key, emission_key = jax.random.split(key, 3)
        segments = walk(chain_key, self.initial, Matrix(self.transition), steps)
        probs, log_scale = self._family.table(steps)
        edges = thresholds(probs if log_scale is None else probs * jnp.exp(log_scale))
        draws = jax.random.uniform(duration_key, (steps,), probs.dtype)
        lengths = 1 + jax.vmap(lambda own: jnp.searchsorted(own, draws, side="right"))(edges)

        def advance(place: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
            segment, age = place
            state = at(segments, segment)
            ends = age + 1 >= lengths[state, segment]
            return (jnp.where(ends, segment + 1, segment), jnp.where(ends, 0, age + 1)), state

        states = lax.scan(advance, (jnp.int32(0), jnp.int32(0)), length=steps)[1]
        return states, self.emission.sample(emission_key, states)

    def patterns(self) -> Patterns:
        return Patterns(FAMILY.patterns(self._segments) | self._family.patterns())

    def prior_kinds(self) -> Mapping[str, type[Prior]]:
        return {**FAMILY.prior_kinds(self._segments), **self._family.prior_kinds()}

    def expected(self, series: Series) -> tuple[Array, Expectations]:
        # Within the groups, a batch never holds the tables of all its sequences at once.
        steps = len(series.observations)
        entries = steps * len(self.initial) * self._family.width(steps)
        return in_groups(SemiMarkovHMM._expected, entries)(self, series)  # type: ignore[no-any-return]

    def _expected(self, series: Series) -> tuple[Array, Expectations]:
        """By age, which tells the segments that ended from the one that was cut off."""
        chain = self._chain_by_age(series)
        value, (probs, (segments, ended), _) = smoothed(chain, pairwise=False)
        is_real = (chain.times < chain.length)[:, None]
        weights = jnp.where(is_real, self.own_probs(probs), 0)
        cut_off = jnp.where(is_real[0, 0], at(self._by_state(probs), jnp.maximum(chain.length - 1, 0)), 0)
        # The width of a table can depend on the sequence, so the counts go as rows, one for each age.
        by_age = _resized(jnp.concatenate([ended, cut_off]).T, len(probs))
        return value, Expectations((weights[0], segments), (weights, by_age))

    def fitted(self, value: Array, expectations: Expectations, data: Sequences, rules: Rules) -> Step:
        (first, segments), (weights, by_age) = expectations
        emission, unvisited, collapsed = fitted_emission(
            self.emission, all_rows(data), weights, rules.under("emission")
        )
        width = self._family.width(data.longest)
        counts = jnp.stack([_resized(own.sum(0), width) for own in by_group(by_age, data)]).sum(0)
        ended, cut_off, segments = (
            jnp.where(unvisited[:, None], 0, own) for own in (*jnp.split(counts.T, 2), segments)
        )
        fitted = SemiMarkovHMM(
            fitted_distributions(first, self.initial, rules, "initial").value,
            fitted_distributions(segments, self.transition, rules, "transition").value,
            self._family.fitted(ended, cut_off, rules),
            emission.value,
        )
        return Step(value, fitted, unvisited, collapsed & jnp.isfinite(value))

    def initialized(self, data: Sequences, rules: Rules, key: Array) -> "SemiMarkovHMM":
        model, own_rules = self._ordinary(rules)
        return self._like(learning_start.initialized(model, data, own_rules, key), data, rules)

    def stirred(self, data: Sequences, rules: Rules) -> tuple["SemiMarkovHMM", Array]:
        model, own_rules = self._ordinary(rules)
        model, is_alike = learning_start.stirred(model, data, own_rules)
        return self._like(model, data, rules), is_alike

    def _ordinary(self, rules: Rules) -> tuple[HMM, Rules]:
        """An HMM that allows the same moves, and rules that leave them free."""
        moves = (self.transition + jnp.eye(len(self.initial), dtype=self.initial.dtype)) / 2
        patterns = Patterns(rules.patterns | {"transition": Pattern.free(Kind.SIMPLEX, moves.shape)})
        return dataclasses.replace(self._segments, transition=moves), rules._replace(patterns=patterns)

    def _like(self, model: HMM, data: Sequences, rules: Rules) -> "SemiMarkovHMM":
        """The model whose segments resemble the runs of an HMM, as far as the rules allow."""
        staying = jnp.minimum(jnp.diag(model.transition), data.longest / (data.longest + 1))
        # The runs say nothing of new segments in the same state, which get an even share.
        states = len(staying)
        counts = jnp.where(np.eye(states, dtype=bool), (1 - staying[:, None]) / states, model.transition)
        transition = fitted_probabilities(counts, self.transition, rules.patterns["transition"])
        return SemiMarkovHMM(model.initial, transition, self._family.started(staying, rules), model.emission)


def _weighted(evidence: Evidence, step: Any, log: Float[Array, "state clock"]) -> Evidence:
    """The evidence with a further weight at one step."""
    is_chosen = jnp.arange(len(evidence.log), dtype=jnp.int32)[:, None] == step
    return evidence._replace(log=evidence.log + jnp.where(is_chosen, log.reshape(1, -1), 0))


def _resized(table: Array, rows: int) -> Array:
    """Cut to so many rows, or filled with zeros."""
    return jnp.pad(table[:rows], [(0, max(rows - len(table), 0)), (0, 0)])
