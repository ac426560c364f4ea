"""How long a state of a `SemiMarkovHMM` lasts. Each family describes the duration less one."""

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.arguments import as_count, as_float, expect_shape
from jaxinf._core.maths import divide_or_zero
from jaxinf._core.records import record, static
from jaxinf._core.status import Check, Status
from jaxinf.emissions.ascent import ascended
from jaxinf.emissions.probabilities import distribution_checks, log_of
from jaxinf.emissions.rules import Rules, fitted_distributions, kept_positive
from jaxinf.families.semi_markov.counts import log_survival, negative_binomial
from jaxinf.learning.counts import fitted_probabilities
from jaxinf.learning.patterns import Kind, Pattern
from jaxinf.learning.priors import Dirichlet, Gamma, Prior

__all__ = ["NegativeBinomial", "Poisson"]

# One would be plain EM, which crawls if many segments are cut off. Each costs as much as a step of data.
_IMPUTATIONS = 32
_FIRST_DISPERSION = 0.5  # between a Poisson and a geometric duration

Table = Float[Array, "state width"]


class Durations(abc.ABC):
    """A distribution of durations for each state. Names in its rules are those within the model."""

    @abc.abstractmethod
    def as_arrays(self, dtype: np.dtype, states: int) -> Any:
        """The model's field, with arrays of one dtype. Raises `ValueError` for a wrong shape."""

    @abc.abstractmethod
    def checks(self) -> list[Check]:
        """The conditions on the values."""

    @abc.abstractmethod
    def width(self, steps: int) -> int:
        """The number of columns of a table that is exact for so many steps."""

    @abc.abstractmethod
    def table(self, steps: int) -> tuple[Table, Table | None]:
        """The `durations` and `log_scale` of a `Clocked`. The last column holds all longer durations."""

    @abc.abstractmethod
    def log_survival(self, steps: int) -> Table:
        """The log-probability of lasting at least i + 1 steps."""

    @abc.abstractmethod
    def patterns(self) -> dict[str, Pattern]:
        """What is learnt by default."""

    @abc.abstractmethod
    def prior_kinds(self) -> Mapping[str, type[Prior]]:
        """The names that can have a prior, and the type of each."""

    @abc.abstractmethod
    def fitted(self, ended: Table, cut_off: Table, rules: Rules) -> Any:
        """The model's field after an M-step, given the segments that lasted i + 1 steps, or at least that."""

    @abc.abstractmethod
    def started(self, staying: Float[Array, " state"], rules: Rules) -> Any:
        """The model's field for a start, given the probabilities of staying for one more step."""


@dataclasses.dataclass(frozen=True)
class Tabulated(Durations):
    """Durations that the model holds as a plain array."""

    probs: Any

    def as_arrays(self, dtype: np.dtype, states: int) -> Array:
        probs = as_float(self.probs, "durations", dtype)
        if probs.ndim != 2 or probs.size == 0:
            raise ValueError(f"durations has shape {probs.shape}: expected ({states}, longest duration)")
        expect_shape(probs, "durations", (states, probs.shape[1]), f"there are {states} states")
        return probs

    def checks(self) -> list[Check]:
        return distribution_checks(self.probs, "durations", Status.INVALID_TRANSITION)

    def width(self, steps: int) -> int:
        return self.probs.shape[1]

    def table(self, steps: int) -> tuple[Table, None]:
        return self.probs, None

    def log_survival(self, steps: int) -> Table:
        return log_of(lax.cumsum(self.probs, 1, reverse=True))

    def patterns(self) -> dict[str, Pattern]:
        return {"durations": Pattern.free(Kind.SIMPLEX, self.probs.shape)}

    def prior_kinds(self) -> Mapping[str, type[Prior]]:
        return {"durations": Dirichlet}

    def fitted(self, ended: Table, cut_off: Table, rules: Rules) -> Array:
        # Efron's self-consistent iteration, whose limit without constraints is Kaplan and Meier's estimate.
        def impute(_: Array, probs: Array) -> Array:
            shares = divide_or_zero(cut_off, lax.cumsum(probs, 1, reverse=True)).cumsum(1)
            counts = ended + probs * jnp.minimum(shares, jnp.finfo(probs.dtype).max)
            return fitted_distributions(counts, probs, rules, "durations").value

        return lax.fori_loop(0, _IMPUTATIONS, impute, self.probs)

    def started(self, staying: Float[Array, " state"], rules: Rules) -> Array:
        width = self.probs.shape[1]
        geometric = (1 - staying[:, None]) * staying[:, None] ** np.arange(width, dtype=staying.dtype)[None]
        return fitted_probabilities(geometric + 1 / width, self.probs, rules.patterns["durations"])


class _Parametric(Durations):
    """A record of non-negative vectors, which are the mean and perhaps the dispersion, and `longest`."""

    parameters: ClassVar[tuple[str, ...]]
    longest: int | None

    def _named(self) -> dict[str, Any]:
        return {f"durations.{name}": getattr(self, name) for name in self.parameters}

    def _with(self, values: list[Array]) -> Self:
        own: Any = self
        return dataclasses.replace(own, **dict(zip(self.parameters, values, strict=True)))

    def as_arrays(self, dtype: np.dtype, states: int) -> Self:
        if self.longest is not None:
            as_count(self.longest, "durations.longest")
        arrays = {name: as_float(value, name, dtype) for name, value in self._named().items()}
        for name, array in arrays.items():
            expect_shape(array, name, (states,), f"there are {states} states")
        return self._with(list(arrays.values()))

    def checks(self) -> list[Check]:
        status, fault = Status.INVALID_TRANSITION, "holds a negative, NaN or infinite value"
        return [Check((v >= 0) & (v < jnp.inf), status, f"{n} {fault}") for n, v in self._named().items()]

    def width(self, steps: int) -> int:
        return int(min(steps, self.longest or math.inf))

    def _log_table(self, steps: int) -> tuple[Table, Table]:
        """The log-probabilities, and their logs of survival."""
        evidence = negative_binomial(self.width(steps), *self._named().values())
        return evidence.merged(), log_survival(evidence)

    def table(self, steps: int) -> tuple[Table, Table]:
        log, factor = negative_binomial(self.width(steps), *self._named().values())
        scale = lax.stop_gradient(log)
        return jnp.exp(log - scale) * (1 if factor is None else factor), scale

    def log_survival(self, steps: int) -> Table:
        return self._log_table(steps)[1]

    def patterns(self) -> dict[str, Pattern]:
        return {name: Pattern.free(Kind.POSITIVE, value.shape) for name, value in self._named().items()}

    def prior_kinds(self) -> Mapping[str, type[Prior]]:
        return dict.fromkeys(self._named(), Gamma)

    def fitted(self, ended: Table, cut_off: Table, rules: Rules) -> Self:
        # Segments that are cut off leave no closed form. The steps are in the logarithms of the parameters.
        named = self._named()
        learnt = {name: rules.patterns[name] for name in named if not rules.patterns[name].is_fixed}
        if not learnt:
            return self

        def moved(changes: list[Array]) -> Any:
            values = dict(named)
            for (name, pattern), change in zip(learnt.items(), changes, strict=True):
                value = named[name] * jnp.exp(pattern.by_entry(change))
                values[name] = kept_positive(value, pattern.movable(named[name]))
            return self._with(list(values.values()))

        priors = {name: prior for name, prior in rules.priors.items() if name in named}

        def terms(changes: list[Array]) -> Array:
            trial = moved(changes)
            densities = [prior.log_density(trial._named()[name])[None] for name, prior in priors.items()]
            return jnp.concatenate([*(log.ravel() for log in trial._log_table(ended.shape[1])), *densities])

        weights = jnp.concatenate([ended.ravel(), cut_off.ravel(), jnp.ones(len(priors), ended.dtype)])
        return moved(ascended(terms, weights, [jnp.ones(p.count, ended.dtype) for p in learnt.values()]))

    def started(self, staying: Float[Array, " state"], rules: Rules) -> Self:
        ones, values = jnp.ones_like(staying), []
        guesses = staying / (1 - staying), _FIRST_DISPERSION * ones
        for (name, value), guess in zip(self._named().items(), guesses, strict=False):
            pattern = rules.patterns[name]
            values.append(jnp.where(pattern.movable(value), pattern.ratio(guess, ones, value), value))
        return self._with(values)


@record
class Poisson(_Parametric):
    """State k lasts 1 + X steps, where X is a Poisson count.

    Args:
        rates: shape (states,), the mean of X.
        longest: if given, the duration is min(1 + X, longest); static under `jit`. Without it, time and
            memory grow with the square of the length of the series.

    >>> import jaxinf as ji
    >>> durations = ji.durations.Poisson(rates=[2.0, 0.0])
    >>> model = ji.SemiMarkovHMM([1, 0], [[0, 1], [1, 0]], durations, ji.emissions.Poisson([0.0, 50.0]))
    """

    rates: Any
    longest: int | None = static(default=None)
    parameters: ClassVar = ("rates",)


@record
class NegativeBinomial(_Parametric):
    """State k lasts 1 + X steps, where X is negative binomial with variance mean + dispersion × mean².

    Args:
        means: shape (states,), the mean of X.
        dispersions: shape (states,). Zero gives a Poisson count, and one the geometric duration of an `HMM`.
            The failures before success r, in trials that succeed with probability p, have the mean
            r (1 − p) / p and the dispersion 1 / r.
        longest: as for `Poisson`.

    >>> import jaxinf as ji
    >>> durations = ji.durations.NegativeBinomial(means=[9.0, 4.0], dispersions=[0.2, 1.0], longest=100)
    """

    means: Any
    dispersions: Any
    longest: int | None = static(default=None)
    parameters: ClassVar = ("means", "dispersions")


def as_durations(durations: Any) -> Durations:
    """The family for durations in any form that a model takes."""
    return durations if isinstance(durations, Durations) else Tabulated(durations)
