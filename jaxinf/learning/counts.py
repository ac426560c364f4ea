"""The M-step of discrete distributions."""

import jax.numpy as jnp
from jax import Array

from jaxinf._core.maths import divide_or_zero
from jaxinf.learning.patterns import Pattern


def fitted_probabilities(counts: Array, current: Array, pattern: Pattern) -> Array:
    """The distributions along the last axis that make these counts most likely.

    Learnt entries share the mass that the fixed ones leave. A zero stays zero whatever a prior has added to
    its count, and a distribution without counts stays as it is.
    """
    if pattern.is_fixed:
        return current
    limits = jnp.finfo(current.dtype)
    counts = jnp.where(pattern.movable(current), jnp.maximum(counts, 0), 0)
    counts = pattern.ratio(counts, jnp.ones_like(counts), jnp.zeros_like(counts))
    total = counts.sum(-1, keepdims=True)
    left = jnp.maximum(1 - jnp.where(pattern.learnt, 0, current).sum(-1, keepdims=True), 0)
    return jnp.where(
        pattern.learnt & (total > limits.tiny / limits.eps), divide_or_zero(counts, total) * left, current
    )
