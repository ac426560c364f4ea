"""Hamilton's autoregression about a mean that switches.

A step of its chain is the history of the regimes that the observation depends on. Those before the first
step do not exist, and are held at zero.
"""

import dataclasses
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.arguments import as_float, expect_shape
from jaxinf._core.loop import at
from jaxinf._core.records import record
from jaxinf._core.starts import Stationary
from jaxinf._core.status import Check, Status
from jaxinf.emissions import Evidence, Normal
from jaxinf.emissions.probabilities import distribution_checks
from jaxinf.emissions.rules import Rules, fitted_distributions
from jaxinf.families.driven import Driven, driven
from jaxinf.families.expandable import Expandable, Expectations, Series
from jaxinf.families.histories.deviations import Autoregression, windows_of
from jaxinf.families.histories.shift import MOST_HISTORIES, Shift, by_evidence, expect_few, newest_probs
from jaxinf.hmm import HMM, derivatives, forward_backward, learning_start, multilinear
from jaxinf.hmm.chain import Chain, length_of
from jaxinf.hmm.equilibrium import equilibrium, uniqueness_check
from jaxinf.hmm.learning_step import Counts, all_rows, pulled_by_start
from jaxinf.hmm.simulate import walk
from jaxinf.hmm.transitions import Matrix, Varying
from jaxinf.learning.counts import fitted_probabilities
from jaxinf.learning.family import Step
from jaxinf.learning.patterns import Kind, Pattern, Patterns
from jaxinf.learning.priors import Dirichlet, InverseWishart, Prior
from jaxinf.learning.sequences import Sequences


@record
class SwitchingMeanHMM(Expandable):
    """y[t] − μ(s[t]) = Σᵢ φᵢ (y[t − i] − μ(s[t − i])) + noise, for a scalar series and hidden regimes s.

    Args:
        initial: shape (regimes,), the distribution of the regime at the first step; or `Stationary()`, which
            for a driven transition is that of the matrix that the first input gives.
        transition: shape (regimes, regimes), or a `LogisticTransition` or `CustomTransition`, for which
            `inputs[t]` drives the move into step t.
        means: shape (regimes,).
        coefficients: φ, nearest lag first: shape (p,), or (regimes, p) to switch with s[t].
        variances: of the noise: a number, or shape (regimes,) to switch with s[t].

    The first p observations are conditioned on, and so is any whose p lags are not all observed. A step takes
    time for regimes ** (p + 1), which may be at most 65,536.

    >>> import jaxinf as ji
    >>> model = ji.SwitchingMeanHMM(ji.Stationary(), [[0.9, 0.1], [0.1, 0.9]], [0.0, 5.0], [0.5], 1.0)
    >>> ji.decode(model, [0.3, 0.1, 5.2, 4.9]).states.tolist()
    [0, 0, 1, 1]
    """

    initial: Any
    transition: Any
    means: Any
    coefficients: Any
    variances: Any

    takes_inputs: ClassVar[bool] = True
    # The lags can explain what persistent regimes would, so the likelihood is flat about equal regimes.
    states_can_merge: ClassVar[bool] = True

    @property
    def _moves(self) -> Driven:
        return driven(self.transition)

    @property
    def _is_stationary(self) -> bool:
        return isinstance(self.initial, Stationary)

    @property
    def _regression(self) -> Autoregression:
        return Autoregression(
            jnp.asarray(self.means), jnp.asarray(self.coefficients), jnp.asarray(self.variances)
        )

    def as_arrays(self, dtype: np.dtype) -> "SwitchingMeanHMM":
        means, coefficients, variances = (
            as_float(getattr(self, n), n, dtype) for n in Autoregression._fields
        )
        if means.ndim != 1 or means.size == 0:
            raise ValueError(f"means has shape {means.shape}: expected (regimes,), with at least one regime")
        count, initial = len(means), self.initial
        if (
            coefficients.ndim == 0
            or coefficients.shape[:-1] not in ((), (1,), (count,))
            or not coefficients.size
        ):
            raise ValueError(
                f"coefficients has shape {coefficients.shape}: expected (lags,) or ({count}, lags), with at"
                " least one lag"
            )
        if variances.shape not in ((), (1,), (count,)):
            raise ValueError(f"variances has shape {variances.shape}: expected a number or ({count},)")
        order = coefficients.shape[-1]
        expect_few(count, order + 1, MOST_HISTORIES, "a SwitchingMeanHMM")
        if not self._is_stationary:
            initial = as_float(initial, "initial", dtype)
            expect_shape(initial, "initial", (count,), f"there are {count} means")
        transition = self._moves.as_arrays(dtype, count)
        return SwitchingMeanHMM(
            initial, transition, means, coefficients.reshape(-1, order), variances.reshape(-1)
        )

    def expect_data(
        self, steps: int, observations: tuple[int, ...] | None, inputs: tuple[int, ...] | None
    ) -> None:
        if observations is not None and observations[1:] not in ((), (1,)):
            raise ValueError(f"observations has shape {observations}, but the model takes one value a step")
        if inputs is not None and not self._moves.varies:
            raise ValueError("inputs is given, but transition is a matrix, which takes none")
        self._moves.expect_inputs(inputs, len(self.means), self.means.dtype)

    def checks(self, observations: Array | None, inputs: Array | None) -> list[Check]:
        found, status = (
            list(self._moves.checks(self._moves.unpadded(observations, inputs))),
            Status.INVALID_EMISSION,
        )
        if self._is_stationary:
            first = Matrix(self._first_matrix(inputs))
            found += [*first.checks(), uniqueness_check(first)]
        else:
            found += distribution_checks(self.initial, "initial", Status.INVALID_INITIAL)
        is_positive = (self.variances > 0) & (self.variances < jnp.inf)
        return [
            *found,
            Check(jnp.isfinite(self.means), status, "means holds a NaN or infinite value"),
            Check(jnp.isfinite(self.coefficients), status, "coefficients holds a NaN or infinite value"),
            Check(is_positive, status, "variances holds a value that is not positive and finite"),
            *([] if observations is None else self._observation_checks(observations)),
        ]

    def _observation_checks(self, observations: Array) -> list[Check]:
        order = self._regression.order
        is_short = jnp.sum(~jnp.isnan(observations)) <= order
        has_window = is_short | windows_of(observations, order).is_whole.any()
        message = f"observations has no step after {order} observed ones, so there is nothing to explain"
        own = Check(has_window, Status.INVALID_OBSERVATIONS, message)
        return [*self._without_lags().observation_checks(observations), own]

    def forecast_checks(self, observations: Array) -> list[Check]:
        order = self._regression.order
        has_lags = windows_of(observations, order - 1).is_whole[jnp.maximum(length_of(observations) - 1, 0)]
        message = f"a forecast needs the last observed value to end a run of {order} without a gap"
        return [Check(has_lags, Status.INVALID_OBSERVATIONS, message)]

    def _without_lags(self) -> Normal:
        return Normal(self.means, jnp.broadcast_to(self.variances, self.means.shape))

    def _first_matrix(self, inputs: Any) -> Array:
        return self._moves.at(inputs[:1])[0] if self._moves.varies else jnp.asarray(self.transition)

    def _first_probs(self, inputs: Any) -> Array:
        return equilibrium(self._first_matrix(inputs)) if self._is_stationary else jnp.asarray(self.initial)

    def chain(self, series: Series) -> Chain:
        order = self._regression.order
        log = self._regression.log_likelihoods(windows_of(series.observations, order))
        initial = jnp.pad(self._first_probs(series.inputs), (0, log.shape[1] - len(self.means)))
        shift = Shift(self._moves.matrices(self._moves.unpadded(*series)), order + 1)
        operator = Varying(shift) if self._moves.varies else shift
        return Chain(initial, operator, Evidence(log), length_of(series.observations), jnp.bool(True))

    def own_probs(self, probs: Array) -> Array:
        return newest_probs(probs, len(self.means))

    def own_states(self, path: Array) -> Array:
        return path % len(self.means)

    def filtered(self, series: Series) -> tuple[Array, Array]:
        value, probs = _filtered(self.chain(series))
        return value, self.own_probs(probs)

    def smoothed(self, series: Series, pairwise: bool) -> tuple[Array, tuple[Any, ...]]:
        value, (probs, *moves) = _smoothed(self.chain(series), pairwise)
        return value, (self.own_probs(probs), *moves)

    def simulate(self, key: Array, steps: int, inputs: Array | None) -> tuple[Array, Array]:
        chain_key, noise_key = jax.random.split(key)
        regimes = walk(chain_key, self._first_probs(inputs), self._moves.operator(inputs), steps)
        return regimes, self._regression.sample(noise_key, regimes)

    def forecast(self, series: Series, steps: int) -> tuple[Array, tuple[Any, Any, Any]]:
        chain = self.chain(series)
        value, probs = _filtered(chain)
        origin, known = jnp.maximum(chain.length - 1, 0), jnp.where(jnp.isfinite(value), probs, 0)
        matrices = self._moves.at(series.inputs if self._moves.varies else series.observations)  # type: ignore[arg-type]
        mean, variance = self._regression.forecast(series.observations, origin, at(known, origin), matrices)
        return value, (self.own_probs(probs[-steps:]), mean[-steps:, None], variance[-steps:, None, None])

    def patterns(self) -> Patterns:
        kinds = {"means": Kind.REAL, "coefficients": Kind.REAL, "variances": Kind.POSITIVE}
        kinds = kinds if self._is_stationary else {"initial": Kind.SIMPLEX} | kinds
        own = {name: Pattern.free(kind, getattr(self, name).shape) for name, kind in kinds.items()}
        return Patterns(self._moves.patterns() | own)

    def prior_kinds(self) -> dict[str, type[Prior]]:
        own: dict[str, type[Prior]] = {} if self._is_stationary else {"initial": Dirichlet}
        return own | self._moves.prior_kinds() | {"variances": InverseWishart}

    def described(self, name: str) -> Any:
        return self.variances[:, None, None] if name == "variances" else super().described(name)

    def observed_steps(self, data: Sequences) -> Array:
        def count(observations: Array, _: Any) -> Array:
            return windows_of(observations, self._regression.order).is_whole.sum(dtype=jnp.int32)

        return data.total(lambda group: group.map(count))  # type: ignore[no-any-return]

    def expected(self, series: Series) -> tuple[Array, Expectations]:
        chain, varies = self.chain(series), self._moves.varies
        value, (probs, counts, pairs) = _smoothed(chain, varies)
        first = jnp.where(chain.length > 0, probs[0, : len(self.means)], 0)
        if varies:
            # The first input drives no move, but it does decide a stationary start.
            start, matrix = jnp.zeros_like(counts), self._first_matrix(series.inputs)
            if self._is_stationary:
                start = pulled_by_start(Counts(first, start), matrix, matrix > 0, equilibrium)
            pairs = jnp.concatenate([start[None], pairs])
        windows = windows_of(series.observations, self._regression.order)
        return value, Expectations(Counts(first, counts), (windows, probs, pairs, series.inputs))

    def fitted(self, value: Array, expectations: Expectations, data: Sequences, rules: Rules) -> Step:
        counts, (windows, weights, moves, inputs) = expectations
        regression, unvisited, collapsed = self._regression.fitted(windows, weights, rules)
        if not self._moves.varies:
            moves, pattern = counts.transition, rules.patterns["transition"]
            if self._is_stationary and not pattern.is_fixed:
                moves = pulled_by_start(
                    counts, self.transition, pattern.movable(self.transition), equilibrium
                )
            moves = moves[None]
        transition = self._moves.fitted(jnp.where(unvisited[None, :, None], 0, moves), inputs, rules)
        initial = self.initial
        if not self._is_stationary:
            initial = fitted_distributions(counts.initial, initial, rules, "initial").value
        fitted = SwitchingMeanHMM(initial, transition, *regression)
        return Step(value, fitted, unvisited, collapsed & jnp.isfinite(value))

    def _ordinary(self, rules: Rules) -> tuple[HMM, Rules]:
        """The ordinary model that ignores the lags and the inputs, and its rules."""
        count, spread = len(self.means), rules.patterns["variances"]
        uniform = jnp.full((count, count), 1 / count, self.means.dtype)
        model = HMM(uniform[0], uniform if self._moves.varies else self.transition, self._without_lags())
        spread = Pattern(spread.kind, *(np.broadcast_to(x, count) for x in (spread.labels, spread.scales)))
        patterns = {
            "initial": Pattern.free(Kind.SIMPLEX, (count,)),
            "transition": rules.patterns.get("transition", Pattern.free(Kind.SIMPLEX, (count, count))),
            "emission.means": rules.patterns["means"],
            "emission.variances": spread,
        }
        return model, Rules(Patterns(patterns), {})

    def _like(self, ordinary: HMM, rules: Rules) -> "SwitchingMeanHMM":
        """With the parameters of an `_ordinary` model. A driven transition stays as it is."""
        normal: Any = ordinary.emission
        initial = self.initial
        if not self._is_stationary:
            initial = fitted_probabilities(ordinary.initial, initial, rules.patterns["initial"])
        transition = self.transition if self._moves.varies else ordinary.transition
        variances = normal.variances[: len(self.variances)]
        return SwitchingMeanHMM(initial, transition, normal.means, self.coefficients, variances)

    def initialized(self, data: Sequences, rules: Rules, key: Array) -> "SwitchingMeanHMM":
        ordinary, its_rules = self._ordinary(rules)
        start = self._like(learning_start.initialized(ordinary, data, its_rules, key), rules)
        coefficients = jnp.where(rules.patterns["coefficients"].learnt, 0, self.coefficients)
        return dataclasses.replace(start, coefficients=coefficients)

    def state_parameters(self) -> Any:
        return self.means, self.coefficients, self.variances

    def has_merged_states(self) -> Array:
        return self._regression.has_twins()

    def parted(self, data: Sequences, rules: Rules) -> "SwitchingMeanHMM":
        # Every fit compiles this, and `initialized` would take as long again as the fit itself.
        values, count = all_rows(data), len(self.means)
        variance, places = jnp.nanvar(values), np.linspace(-1, 1, 2 * count + 1, dtype=values.dtype)[1::2]
        guesses: list[Any] = [jnp.nanmean(values) + jnp.sqrt(3 * variance) * places, 0, variance / count]
        own = {
            name: jnp.where(rules.patterns[name].learnt, guess, getattr(self, name))
            for name, guess in zip(Autoregression._fields, guesses, strict=True)
        }
        return dataclasses.replace(self, **own)

    def stirred(self, data: Sequences, rules: Rules) -> tuple["SwitchingMeanHMM", Array]:
        ordinary, its_rules = self._ordinary(rules)
        ordinary, is_alike = learning_start.stirred(ordinary, data, its_rules)
        return self._like(ordinary, rules), is_alike


_filtered = derivatives.differentiable(by_evidence(forward_backward.filtered), multilinear.filtered)


def _smoothed(chain: Chain, pairwise: bool) -> tuple[Array, Any]:
    values = by_evidence(partial(forward_backward.smoothed, pairwise=pairwise))
    return derivatives.differentiable(values, partial(multilinear.smoothed, pairwise=pairwise))(chain)
