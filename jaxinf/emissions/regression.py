"""Emissions whose distribution depends on inputs."""

import abc
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxinf._core.arguments import expect_input_count
from jaxinf._core.maths import divide_or_zero, einsum
from jaxinf.emissions.base import Emission
from jaxinf.learning.moments import Moments, moments_of
from jaxinf.learning.patterns import Kind, Pattern
from jaxinf.learning.regression import regression_step

_WINDOW = 9


class Regression(Emission):
    """A regression for each state. Where an `Emission` sees observations, it sees the rows of `joined`.

    The M-steps and the starts of hidden Markov models then serve it unchanged.
    """

    weights: Any  # with a last axis of inputs

    def expect_observations(self, shape: tuple[int, ...], states: int) -> None:
        raise self._lacks_inputs()

    def sample(self, key: Array, states: Array) -> Array:
        raise self._lacks_inputs()

    def _lacks_inputs(self) -> ValueError:
        return ValueError(
            f"emission is a {type(self).__name__}, which needs inputs: use jaxinf.InputOutputHMM"
        )

    def expect_data(
        self, observations: tuple[int, ...] | None, inputs: tuple[int, ...] | None, states: int
    ) -> None:
        """Raise `ValueError` unless a series and its inputs can have these shapes."""
        expect_input_count(inputs, self.weights.shape[-1], "emission.weights")
        if observations is not None:
            super().expect_observations(observations, states)

    def parted(self, rows: Array) -> tuple[Float[Array, "time coordinate"], Float[Array, "time input"]]:
        """The inverse of `joined`. The inputs of a missing step stay NaN."""
        size = rows.shape[1] - self.weights.shape[-1]
        return rows[:, :size], rows[:, size:]

    @abc.abstractmethod
    def drawn(self, key: Array, states: Array, inputs: Float[Array, "time input"]) -> Array:
        """One observation for each of `states`."""

    def moments_at(self, inputs: Float[Array, " input"]) -> tuple[Array, Array] | None:
        """`moments`, at one step's inputs."""
        return None

    def responses(self, observations: Array, key: Array) -> Float[Array, "time response"]:
        """Numbers that are roughly linear in the inputs."""
        return observations

    def features(self, observations: Array, key: Array) -> Array:
        # States differ in level, slope or spread, which show in the local score of one regression for all.
        values, inputs = self.parted(observations)
        values, missing = self.responses(values, key), jnp.isnan(observations).all(1, keepdims=True)
        inputs, values = (jnp.nan_to_num(x - jnp.nanmean(x, 0, keepdims=True)) for x in (inputs, values))
        moments = moments_of(jnp.concatenate([inputs, values], 1), (~missing[:, 0]).astype(values.dtype))
        size = values.shape[1]
        slopes = regression_step(
            Moments(*(part[None] for part in moments)),
            jnp.eye(size, dtype=values.dtype)[None],
            Pattern.free(Kind.REAL, (1, size, inputs.shape[1])),
        )[0][0]
        residuals = values - einsum("tu,du->td", inputs, slopes)
        products = jax.vmap(jnp.outer)(residuals, inputs).reshape(len(inputs), -1)
        scores = jnp.concatenate([residuals, abs(residuals), products], 1)
        # Lags hide a change of level from that score, so half of the keys look at the level alone.
        by_level = jax.random.bernoulli(jax.random.fold_in(key, 1))
        scores = jnp.where(by_level, jnp.pad(values, [(0, 0), (0, scores.shape[1] - size)]), scores)
        sums, counts = (
            reduce(jnp.add, (jnp.roll(x, shift - _WINDOW // 2, 0) for shift in range(_WINDOW)))
            for x in (scores, (~missing).astype(scores.dtype))
        )
        return jnp.where(missing, jnp.nan, divide_or_zero(sums, counts))


def joined(observations: Float[Array, "time coordinate"], inputs: Float[Array, "time input"]) -> Array:
    """Each step's observation and then its inputs, which are NaN if nothing is observed."""
    missing = jnp.isnan(observations).all(1, keepdims=True)
    return jnp.concatenate([observations, jnp.where(missing, jnp.nan, inputs)], 1)
