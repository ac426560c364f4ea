"""Counts, bits and symbols whose distributions are generalised linear models of the inputs."""

import abc
import dataclasses
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.arguments import as_float, expect_shape
from jaxinf._core.records import record
from jaxinf._core.status import Check, Status
from jaxinf.emissions.base import Emission, Evidence, independent_coordinates
from jaxinf.emissions.bernoulli import Bernoulli
from jaxinf.emissions.categorical import Categorical
from jaxinf.emissions.linear_regression import regression_checks
from jaxinf.emissions.poisson import Poisson, count_evidence
from jaxinf.emissions.regression import Regression
from jaxinf.emissions.rules import Fitted, Rules
from jaxinf.learning.generalized import (
    Terms,
    fitted_generalized,
    fitted_logits,
    linear_predictors,
    logit_checks,
    logit_patterns,
)
from jaxinf.learning.patterns import Kind, Patterns
from jaxinf.learning.regression import side_by_side


class _Generalized(Regression):
    """An ordinary family whose parameters are a function of `weights @ u + biases`."""

    biases: Any

    def as_arrays(self, dtype: np.dtype) -> Self:
        record: Any = self
        weights, biases = (as_float(getattr(self, n), f"emission.{n}", dtype) for n in ("weights", "biases"))
        full = weights[..., None] if weights.shape == biases.shape else weights
        because = f"emission.biases has shape {biases.shape}"
        expect_shape(full, "emission.weights", (*biases.shape, *full.shape[-1:]), because)
        return dataclasses.replace(record, weights=full, biases=biases)

    @abc.abstractmethod
    def _family(self, predictors: Array) -> Emission:
        """The ordinary emission with these linear predictors, in the shape of the biases."""

    def _predictors(self, inputs: Array) -> Float[Array, "state output time"]:
        biases = self.biases.reshape(len(self.biases), -1)
        weights = self.weights.reshape(*biases.shape, -1)
        return linear_predictors(weights, biases, jnp.where(jnp.isnan(inputs), 0, inputs))

    def observation_checks(self, observations: Array) -> list[Check]:
        return self._family(self.biases).observation_checks(self.parted(observations)[0])

    def drawn(self, key: Array, states: Array, inputs: Array) -> Array:
        steps = jnp.arange(len(states), dtype=jnp.int32)
        predictors = self._predictors(inputs)[states, :, steps].reshape(-1, *self.biases.shape[1:])
        return self._family(predictors).sample(key, steps)

    def moments_at(self, inputs: Array) -> tuple[Array, Array] | None:
        return self._family(self._predictors(inputs[None]).reshape(self.biases.shape)).moments()

    @property
    def statistics_add(self) -> bool:
        return False

    def statistics(self, observations: Array, weights: Array, rules: Rules) -> tuple[Array, Array, Array]:
        values, inputs = self.parted(observations)
        return values.T, jnp.where(jnp.isnan(inputs), 0, inputs), weights.T


class _Independent(_Generalized):
    """Each coordinate is a regression of its own."""

    kinds: ClassVar = {"weights": Kind.REAL, "biases": Kind.REAL}

    @abc.abstractmethod
    def _terms(self, predictors: Array, values: Array) -> tuple[Array, Array, Array]:
        """The log-likelihoods, their slopes, and minus their second derivatives."""

    def coordinates(self, states: int) -> int:
        return independent_coordinates(self.biases, "emission.biases", states)

    def parameter_checks(self) -> list[Check]:
        return regression_checks({"emission.weights": self.weights, "emission.biases": self.biases})

    def evidence(self, observations: Array) -> Evidence:
        values, inputs = self.parted(observations)
        values = lax.stop_gradient(values.T[None])
        log = self._terms(self._predictors(inputs), jnp.where(jnp.isnan(values), 0, values))[0]
        return Evidence(jnp.where(jnp.isnan(values), 0, log).sum(1).T)

    def fitted(self, statistics: tuple[Array, Array, Array], rules: Rules) -> Fitted:
        (values, inputs, shares), count = statistics, self.biases.size
        weights = jnp.where(jnp.isnan(values)[None], 0, shares[:, None]).reshape(count, -1)
        values = jnp.tile(jnp.where(jnp.isnan(values), 0, values), (len(shares), 1))

        def terms(predictors: Array) -> Terms:
            log, slope, bend = (weights * term for term in self._terms(predictors[:, 0], values))
            return Terms(log, slope[:, None], bend[:, None, None])

        current = jnp.concatenate([self.weights, self.biases[..., None]], -1)
        pattern = side_by_side([rules.patterns["weights"], rules.patterns["biases"]], count, 1)
        found = fitted_generalized(terms, inputs, weights, current.reshape(count, 1, -1), pattern)
        record, found = self, found.reshape(current.shape)
        return Fitted(dataclasses.replace(record, weights=found[..., :-1], biases=found[..., -1]), {})  # type: ignore[type-var]


@record
class PoissonRegression(_Independent):
    """In state k the observation is a Poisson count with the rate `exp(weights[k] @ u + biases[k])`.

    Args:
        weights: the shape of `biases` and then an axis of inputs, which may be left out for one.
        biases: shape (states,) or, for independent counts, (states, coordinates).
    """

    weights: Any
    biases: Any

    def _family(self, predictors: Array) -> Poisson:
        return Poisson(jnp.exp(predictors))

    def _terms(self, predictors: Array, values: Array) -> tuple[Array, Array, Array]:
        # A rate that would underflow leaves a count possible, and one that would overflow leaves a slope.
        limit = math.log(jnp.finfo(predictors.dtype).max) / 3
        held = jnp.clip(predictors, -limit, limit)
        rates, beyond = jnp.exp(held), predictors - held
        slope = values - rates
        return count_evidence(values, jnp.bool(False), rates).log + beyond * slope, slope, rates

    def responses(self, observations: Array, key: Array) -> Array:
        return jnp.sqrt(observations)


@record
class BernoulliRegression(_Independent):
    """In state k the observation is one with the log-odds `weights[k] @ u + biases[k]`, and else zero.

    Args:
        weights: the shape of `biases` and then an axis of inputs, which may be left out for one.
        biases: shape (states,) or, for independent bits, (states, coordinates).
    """

    weights: Any
    biases: Any
    blur: ClassVar = Bernoulli.blur

    def _family(self, predictors: Array) -> Bernoulli:
        return Bernoulli(jax.nn.sigmoid(predictors))

    def _terms(self, predictors: Array, values: Array) -> tuple[Array, Array, Array]:
        signs = 2 * values - 1
        right, wrong = jax.nn.sigmoid(signs * predictors), jax.nn.sigmoid(-signs * predictors)
        return jax.nn.log_sigmoid(signs * predictors), signs * wrong, right * wrong


@record
class CategoricalRegression(_Generalized):
    """In state k the observation is the symbol m with probability ∝ `exp(weights[k, m] @ u + biases[k, m])`.

    Args:
        weights: shape (states, symbols, inputs), or (states, symbols) for one input.
        biases: shape (states, symbols). A bias of -inf forbids its symbol, and a fit keeps it.

    A fit holds the weights and the bias of each state's first allowed symbol, since only differences matter.
    """

    weights: Any
    biases: Any
    blur: ClassVar = Categorical.blur

    def _family(self, predictors: Array) -> Categorical:
        return Categorical(jax.nn.softmax(predictors, 1))

    def coordinates(self, states: int) -> int:
        if self.biases.ndim != 2 or len(self.biases) != states or not self.biases.size:
            raise ValueError(f"emission.biases has shape {self.biases.shape}: expected ({states}, symbols)")
        return 1

    def parameter_checks(self) -> list[Check]:
        return logit_checks(self.weights, self.biases, "emission", Status.INVALID_EMISSION)

    def _chosen(self, symbols: Float[Array, "1 time"]) -> Array:
        return (symbols == np.arange(self.biases.shape[1], dtype=symbols.dtype)[:, None])[None]

    def evidence(self, observations: Array) -> Evidence:
        symbols, inputs = self.parted(observations)
        log = jax.nn.log_softmax(self._predictors(inputs), 1)
        return Evidence(jnp.where(self._chosen(symbols.T), log, 0).sum(1).T)

    def patterns(self) -> Patterns:
        return logit_patterns(self.weights, self.biases)

    def fitted(self, statistics: tuple[Array, Array, Array], rules: Rules) -> Fitted:
        symbols, inputs, shares = statistics
        # A start may give a state steps whose symbols it forbids.
        counts = jnp.where(self._chosen(symbols) & (self.biases > -jnp.inf)[..., None], shares[:, None], 0)
        found = fitted_logits(self.weights, self.biases, counts, inputs, rules.patterns)
        return Fitted(CategoricalRegression(*found), {})

    def responses(self, observations: Array, key: Array) -> Array:
        chosen = self._chosen(observations.T)[0].T.astype(observations.dtype)
        return jnp.where(jnp.isnan(observations), jnp.nan, chosen)
