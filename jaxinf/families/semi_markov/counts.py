"""Tables of negative binomial and Poisson probabilities, in logarithms and with their tails."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxinf.emissions import Evidence
from jaxinf.emissions.probabilities import is_zero

# The continued fraction gets this many pairs of terms, and more with the root of the count.
_LEAST_DEPTH = 100


def negative_binomial(width: int, means: Array, dispersions: Array | float = 0.0) -> Evidence:
    """The distribution of min(X, width − 1) for each state, in shape (state, width)."""
    mean, dispersion = means[:, None], (jnp.zeros_like(means) + dispersions)[:, None]
    if width == 1:
        return Evidence(jnp.zeros_like(mean), jnp.ones_like(mean))
    excess, zero = mean * dispersion, is_zero(mean)
    counts = jnp.arange(width, dtype=mean.dtype)[None]
    # Sums of the ratios between neighbours avoid differences of log Γ, which cancel near a Poisson count.
    ratios = jnp.log((1 + (counts - 1) * jnp.where(counts > 0, dispersion, 0)) / jnp.maximum(counts, 1))
    ratios += jnp.log(jnp.where(zero, 1, mean)) - jnp.log1p(excess)
    log = jnp.where(counts > 0, ratios, -mean * _log1p_ratio(excess)).cumsum(1)
    # The powers of a mean of zero stay out of the logarithm. Two of them have derivatives that matter.
    power = jnp.where(counts == 1, mean, jnp.where(counts == 2, mean * mean, 0))
    tail = _log_tail(log, mean / (1 + excess), excess / (1 + excess))
    return Evidence(jnp.concatenate([log[:, :-1], tail], 1), jnp.where(zero & (counts > 0), power, 1))


def log_survival(table: Evidence) -> Float[Array, "state width"]:
    """The log-probability of each count or more."""
    log = table.merged()
    possible = log > -jnp.inf  # only a mean of zero has zeros, and they go on to the end
    sums = lax.cumlogsumexp(jnp.where(possible, log, jnp.finfo(log.dtype).min / 2), 1, reverse=True)
    return jnp.where(possible, sums, -jnp.inf)


def _log1p_ratio(x: Array) -> Array:
    """log(1 + x) / x."""
    is_small = x < jnp.finfo(x.dtype).eps ** (1 / 6)
    small, large = jnp.where(is_small, x, 0), jnp.where(is_small, 1, x)
    series = 1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small * (1 / 5 - small / 6))))
    return jnp.where(is_small, series, jnp.log1p(large) / large)


def _log_tail(log: Float[Array, "state width"], rate: Array, decay: Array) -> Float[Array, "state 1"]:
    """log P(X ≥ n) for the last count n, where P(i + 1) / P(i) is (rate + i × decay) / (i + 1).

    A small tail is P(n) times the continued fraction of the incomplete beta function (DLMF 8.17.22).
    """
    n = log.shape[1] - 1
    is_far = rate + (n + 2) * decay < n + 1
    rate, decay = jnp.where(is_far, rate, 0), jnp.where(is_far, decay, 0)

    def level(below: Array, m: Array) -> tuple[Array, None]:
        odd = (n + m) / (n + 2 * m) * (rate + (n + m) * decay) / (n + 2 * m + 1)
        even = (m + 1) / (n + 2 * m + 1) * (rate - (m + 1) * decay) / (n + 2 * m + 2)
        return 1 - odd / (1 + even / below), None

    depths = jnp.arange(_LEAST_DEPTH + 2 * math.isqrt(n), dtype=log.dtype)
    fraction = lax.scan(level, jnp.ones_like(rate), depths, reverse=True)[0]
    head = jnp.exp(jnp.where(is_far, -jnp.inf, log[:, :-1])).sum(1, keepdims=True)
    # With a huge dispersion the head can round to one. The tail still holds its own first term.
    near = jnp.where(head < 1, jnp.log1p(-jnp.where(head < 1, head, 0)), log[:, -1:])
    return jnp.where(is_far, log[:, -1:] - jnp.log(fraction), near)
