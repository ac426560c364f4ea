"""Symbols from a finite alphabet."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.arguments import expect_shape
from jaxinf._core.records import record
from jaxinf._core.status import Check, Status
from jaxinf.emissions.base import Emission, Evidence, is_whole_or_missing
from jaxinf.emissions.probabilities import as_evidence, distribution_checks, thresholds


@record
class Categorical(Emission):
    """In state k the observation is the symbol m with probability `probs[k, m]`. Symbols count from zero.

    Args:
        probs: shape (states, symbols). Each row sums to one.

    >>> from jaxinf import emissions, hmm
    >>> model = hmm.HMM([1.0], [[1.0]], emissions.Categorical(probs=[[0.25, 0.75]]))
    >>> print(f"{hmm.log_likelihood(model, [0, 1]):.4f}")
    -1.6740
    """

    probs: Any

    def coordinates(self, states: int) -> int:
        shape = self.probs.shape
        if len(shape) != 2 or 0 in shape:
            raise ValueError(f"emission.probs has shape {shape}: expected (states, symbols)")
        expect_shape(self.probs, "emission.probs", (states, shape[1]), f"the model has {states} states")
        return 1

    def parameter_checks(self) -> list[Check]:
        return distribution_checks(self.probs, "emission.probs", Status.INVALID_EMISSION)

    def observation_checks(self, observations: Float[Array, "time 1"]) -> list[Check]:
        symbols = self.probs.shape[1]
        message = f"observations holds a value that is no symbol: expected integers from 0 to {symbols - 1}"
        return [Check(is_whole_or_missing(observations, symbols), Status.INVALID_OBSERVATIONS, message)]

    def evidence(self, observations: Float[Array, "time 1"]) -> Evidence:
        # A missing step reads one more symbol, which is certain in every state.
        table = jnp.pad(self.probs.T, ((0, 1), (0, 0)), constant_values=1)
        rows = jnp.where(jnp.isnan(observations[:, 0]), len(table) - 1, observations[:, 0]).astype(jnp.int32)
        return Evidence(*(jnp.take(part, rows, axis=0, mode="clip") for part in as_evidence(table)))

    def sample(self, key: Array, states: Array) -> Array:
        table, symbols = thresholds(self.probs), self.probs.shape[1]
        draws = jax.random.uniform(key, states.shape, table.dtype)

        # A bisection, since gathering each step's row would take memory for steps × symbols.
        def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = (low + high) // 2
            above = table[states, middle] <= draws
            return jnp.where(above, middle + 1, low), jnp.where(above, high, middle)

        bounds = jnp.zeros_like(states), jnp.full_like(states, symbols - 1)
        return lax.fori_loop(0, symbols.bit_length(), halve, bounds)[0]
