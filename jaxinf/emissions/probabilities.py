"""Tables whose last axis is a discrete distribution: checking them, taking logarithms, drawing from them."""

import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.status import Check, Status

# Wide enough for values rounded to float32 and for a finite-difference step, too narrow for 0.3333 thrice.
SUM_TOLERANCE = 3e-5


def distribution_checks(probs: Array, name: str, status: Status) -> list[Check]:
    """The conditions for `probs` to hold distributions."""
    subject = name if probs.ndim == 1 else f"a row of {name}"
    return [
        Check(probs >= 0, status, f"{name} holds a negative or NaN probability"),
        Check(abs(probs.sum(-1) - 1) <= SUM_TOLERANCE, status, f"{subject} does not sum to one"),
    ]


def is_zero(values: Array) -> Array:
    """Where non-negative values are zero. Subnormal numbers count, since a CPU flushes them anyway."""
    return values < jnp.finfo(values.dtype).tiny


def as_evidence(probs: Array) -> tuple[Array, Array]:
    """Probabilities as the `log` and `factor` of an `Evidence`. The factor carries every derivative."""
    scale = lax.stop_gradient(jnp.where(is_zero(probs), 1, probs))
    return jnp.log(scale), probs / scale


def log_of(probs: Array) -> Array:
    """The logarithm, with a zero derivative where it is -inf."""
    zero = is_zero(probs)
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, probs)))


def thresholds(probs: Array) -> Array:
    """Cumulative probabilities. The number of them at or below a uniform draw from [0, 1) is a sample."""
    axis = probs.ndim - 1
    # A parallel sum may rise by a rounding error across a zero, which would let a draw land there.
    cumulative = lax.cummax(jnp.where(is_zero(probs), 0, jnp.cumsum(probs, axis)), axis)
    total = cumulative[..., -1:]
    return lax.stop_gradient(jnp.where(cumulative == total, 1, cumulative / total))
