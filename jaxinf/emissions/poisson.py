"""Poisson counts."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.records import record
from jaxinf._core.status import Check, Status
from jaxinf.emissions.base import (
    Emission,
    Evidence,
    independent_coordinates,
    is_whole_or_missing,
    over_coordinates,
)
from jaxinf.emissions.probabilities import is_zero

_TABULATED = 32  # from this count on, three terms of Stirling's series are within 2e-14
_SMALL_PEAKS = np.array([n * math.log(max(n, 1)) - n - math.lgamma(n + 1) for n in range(_TABULATED)])


@record
class Poisson(Emission):
    """In state k the observation is a Poisson count, or several independent ones.

    Args:
        rates: shape (states,) or (states, coordinates). A state with rate zero emits only zeros.

    >>> from jaxinf import emissions, hmm
    >>> model = hmm.HMM([1.0], [[1.0]], emissions.Poisson(rates=[1e7]))
    >>> print(f"{hmm.log_likelihood(model, [10_001_000]):.4f}")
    -9.0280

    The log-probability is split into its peak and a deviance, so that nothing cancels for large counts
    (C. Loader, "Fast and accurate computation of binomial probabilities", 2000).
    """

    rates: Any

    def coordinates(self, states: int) -> int:
        return independent_coordinates(self.rates, "emission.rates", states)

    def parameter_checks(self) -> list[Check]:
        message = "emission.rates holds a negative, NaN or infinite value"
        return [Check((self.rates >= 0) & (self.rates < jnp.inf), Status.INVALID_EMISSION, message)]

    def observation_checks(self, observations: Float[Array, "time coordinate"]) -> list[Check]:
        message = "observations holds a negative, fractional or infinite value: expected counts"
        return [Check(is_whole_or_missing(observations, math.inf), Status.INVALID_OBSERVATIONS, message)]

    def evidence(self, observations: Float[Array, "time coordinate"]) -> Evidence:
        return over_coordinates(_evidence, lax.stop_gradient(observations), self.rates)

    def sample(self, key: Array, states: Array) -> Array:
        return jax.random.poisson(key, lax.stop_gradient(self.rates)[states])


def _evidence(counts: Array, missing: Array, rates: Array) -> Evidence:
    zero = is_zero(rates)
    log = _log_peak(counts) - _deviance(counts, jnp.where(zero, 1, rates))
    # At a zero rate, rate^count exp(-rate) / count! has first or second derivatives up to a count of 2.
    log = jnp.where(zero | (counts == 0), -rates, log)
    power = jnp.where(counts == 1, rates, jnp.where(counts == 2, 0.5 * rates * rates, 0))
    return Evidence(jnp.where(missing, 0, log), jnp.where(zero & (counts > 0), power, 1))


def _log_peak(counts: Array) -> Array:
    """The log-probability of each count n at the rate n."""
    large = jnp.maximum(counts, _TABULATED)
    inverse_square = 1 / (large * large)
    correction = (1 / 12 - (1 / 360 - inverse_square / 1260) * inverse_square) / large
    stirling = -0.5 * jnp.log(2 * math.pi * large) - correction
    row = jnp.minimum(counts, _TABULATED - 1).astype(jnp.int32)
    return jnp.where(counts < _TABULATED, jnp.asarray(_SMALL_PEAKS, counts.dtype)[row], stirling)


def _deviance(counts: Array, rates: Array) -> Array:
    """n log(n / λ) - (n - λ), for positive counts n and rates λ."""
    excess = counts - rates
    direct = counts * (jnp.log(jnp.maximum(counts, 1)) - jnp.log(rates)) - excess
    # Those terms cancel near n = λ. With v = (n - λ) / (n + λ), log(n / λ) = 2 (v + v³/3 + v⁵/5 + ...).
    v = excess / (counts + rates)
    limit, terms = (0.1, 7) if v.dtype == np.float64 else (0.4, 8)
    square, tail = v * v, jnp.zeros_like(v)
    for power in range(2 * terms + 1, 1, -2):
        tail = (tail + 1 / power) * square
    return jnp.where(abs(v) < limit, v * (excess + 2 * counts * tail), direct)
