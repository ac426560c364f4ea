"""What a sequence model asks of an observation family."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.arguments import as_float, expect_shape
from jaxinf._core.status import Check
from jaxinf.emissions.rules import Fitted, Rules
from jaxinf.learning.names import named_leaves
from jaxinf.learning.patterns import Kind, Pattern, Patterns
from jaxinf.learning.priors import Prior


class Evidence(NamedTuple):
    """The likelihood of each state at each step, as `factor * exp(log)`.

    A logarithm cannot carry the derivative of a likelihood that is exactly zero. A family that has such
    zeros puts them in `factor`, whose value is always 0 or 1 and whose derivatives are what matters.
    """

    log: Float[Array, "time state"]
    factor: Float[Array, "time state"] | None = None

    def merged(self) -> Float[Array, "time state"]:
        """The log-likelihoods, with -inf at the zeros."""
        if self.factor is None:
            return self.log
        zero = self.factor < 0.5
        return jnp.where(zero, -jnp.inf, self.log + (self.factor - 1))


class Emission(abc.ABC):
    """The base of the observation families. Each is a record whose fields are arrays, state first.

    Its methods see observations as a (time, coordinate) array, with NaN where a value is missing. Those from
    `patterns` on are for learning. A family without them has parameters that a fit leaves alone.
    """

    kinds: ClassVar[Mapping[str, Kind]] = {}  # of the fields that are learnt
    # Cleanly divided, discrete values give probabilities near zero, which EM is slow to leave.
    blur: ClassVar[float] = 0.0

    @property
    def statistics_add(self) -> bool:
        """Whether `statistics` are sums over the rows, and not the rows themselves."""
        return True

    def as_arrays(self, dtype: np.dtype) -> Self:
        """The same family, with every field an array of the given dtype."""
        record: Any = self
        names = [field.name for field in dataclasses.fields(record)]
        arrays = {name: as_float(getattr(self, name), f"emission.{name}", dtype) for name in names}
        return dataclasses.replace(record, **arrays)

    @abc.abstractmethod
    def coordinates(self, states: int) -> int | None:
        """The size of one observation, if known. Raises `ValueError` unless the fields suit the states."""

    def expect_observations(self, shape: tuple[int, ...], states: int) -> None:
        """Raise `ValueError` unless a series can have this shape."""
        size = self.coordinates(states) or 1
        if len(shape) > 1 or size > 1:
            because = f"the emission takes {size} value{'s' * (size > 1)} a step"
            expect_shape(np.broadcast_to(0, shape), "observations", (shape[0], size), because)

    def shared_fields(self) -> tuple[str, ...]:
        """The fields that have no axis of states."""
        return ()

    def state_parameters(self) -> list[Array]:
        """The arrays that have an axis of states."""
        shared, leaves = self.shared_fields(), named_leaves(self)
        return [leaf for name, leaf in leaves.items() if name.rpartition(".")[2] not in shared]

    @abc.abstractmethod
    def parameter_checks(self) -> list[Check]:
        """The conditions on the values of the fields."""

    @abc.abstractmethod
    def observation_checks(self, observations: Float[Array, "time coordinate"]) -> list[Check]:
        """The conditions on the observations."""

    @abc.abstractmethod
    def evidence(self, observations: Float[Array, "time coordinate"]) -> Evidence:
        """The likelihoods of the observations. A missing value has likelihood one."""

    @abc.abstractmethod
    def sample(self, key: Array, states: Array) -> Array:
        """One observation for each of `states`."""

    def moments(self) -> tuple[Float[Array, "state size"], Float[Array, "state size size"]] | None:
        """The mean and the covariance of an observation in each state. None for symbols, or if unknown."""
        return None

    def patterns(self) -> Patterns:
        """What is learnt by default."""
        return Patterns(
            {name: Pattern.free(kind, getattr(self, name).shape) for name, kind in self.kinds.items()}
        )

    def expected(self, observations: Array, rules: Rules) -> Float[Array, "time state"]:
        """The log-likelihoods for an E-step, averaged over the posteriors if there are any."""
        return self.evidence(observations).merged()

    def statistics(self, observations: Array, weights: Float[Array, "time state"], rules: Rules) -> Any:
        """What `fitted` needs to know of observations that belong to each state with these weights."""
        raise NotImplementedError

    def fitted(self, statistics: Any, rules: Rules) -> Fitted:
        """The M-step. It also serves the components of a mixture, whose arrays have one more axis."""
        raise NotImplementedError

    def features(self, observations: Array, key: Array) -> Float[Array, "time feature"]:
        """Numbers, or NaN, that tend to be close for steps in one state."""
        return observations

    def first_statistics(self, observations: Array, weights: Array, rules: Rules, key: Array) -> Any:
        """`statistics` for a start, which do not depend on the present parameters."""
        return self.statistics(observations, weights, rules)

    def prior_kinds(self) -> Mapping[str, type[Prior]]:
        """The names that can have a prior, and the type of each."""
        return {}

    def described(self, name: str) -> Any:
        """What the `shaped_prior` of that name is a density of."""
        return getattr(self, name)

    def shaped_prior(self, name: str, prior: Prior, label: str) -> Prior:
        """A user's prior in the form that `fitted` takes. Errors call it `label`."""
        value = getattr(self, name)
        return prior.shaped(value.shape, value.dtype, label)

    def presented(self, name: str, posterior: Prior) -> Prior:
        """The inverse of `shaped_prior`."""
        return posterior

    def conjugate_under(self, name: str, patterns: Patterns) -> bool:
        """Whether the prior of that name has a posterior of its own type under these constraints."""
        return patterns[name].is_untied


def independent_moments(means: Array, variances: Array) -> tuple[Array, Array]:
    """The `moments` of independent coordinates, from arrays of shape (state,) or (state, coordinate)."""
    means, variances = (jnp.reshape(array, (len(array), -1)) for array in (means, variances))
    return means, jnp.where(np.eye(means.shape[1], dtype=bool)[None], variances[:, None], 0)


def independent_coordinates(parameter: Array, name: str, states: int) -> int:
    """The number of coordinates of a parameter that has shape (state,) or (state, coordinate)."""
    if parameter.ndim not in (1, 2) or 0 in parameter.shape:
        raise ValueError(f"{name} has shape {parameter.shape}: expected (states,) or (states, coordinates)")
    expect_shape(parameter, name, (states, *parameter.shape[1:]), f"the model has {states} states")
    return parameter.shape[1] if parameter.ndim == 2 else 1


def over_coordinates(
    evidence_of: Callable[..., Evidence], observations: Float[Array, "time coordinate"], *parameters: Array
) -> Evidence:
    """The product over independent coordinates of `evidence_of(values, missing, *parameters)`.

    `values` is a column, with zero for NaN so that derivatives stay finite, and each parameter is a row.
    """

    def of_coordinate(column: Array, *rows: Array) -> Evidence:
        missing = jnp.isnan(column)[:, None]
        return evidence_of(jnp.where(missing, 0, column[:, None]), missing, *(row[None] for row in rows))

    # One coordinate at a time, and recomputed for derivatives, so that memory does not grow with them.
    @jax.checkpoint
    def include(total: Evidence, coordinate: tuple[Array, ...]) -> tuple[Evidence, None]:
        log, factor = of_coordinate(*coordinate)
        return Evidence(total.log + log, jax.tree.map(jnp.multiply, total.factor, factor)), None

    arrays = [array.reshape(len(array), -1).T for array in (observations, *parameters)]
    first = of_coordinate(*(array[0] for array in arrays))
    return first if len(arrays[0]) == 1 else lax.scan(include, first, tuple(array[1:] for array in arrays))[0]


def is_whole_or_missing(observations: Array, below: float) -> Array:
    """Where an observation is NaN, or an integer from zero to just under `below`."""
    whole = (observations >= 0) & (observations < below) & (observations == jnp.floor(observations))
    return whole | jnp.isnan(observations)
