"""The E-step of many sequences side by side, in scaled floats. It changes no result beyond rounding.

A step of a chain with few states is too short for vector instructions, but a last axis of sequences is not.
"""

from functools import reduce

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxinf.emissions.probabilities import log_of

MOST_STATES = 8
FEWEST_SEQUENCES = 32


def side_by_side(
    initial: Array, matrix: Array, log: Float[Array, "sequence time state"], lengths: Int[Array, " sequence"]
) -> tuple[Array, Float[Array, "state state"], Float[Array, "sequence time state"]]:
    """The total log-likelihood and transition counts, and the state probabilities, zero over padding."""
    log, times = log.transpose(1, 2, 0), jnp.arange(log.shape[1], dtype=jnp.int32)
    # The first step is taken in logarithms, since the initial distribution may have zeros.
    log += jnp.where(times[:, None, None] == 0, log_of(initial)[None, :, None], 0)
    shift = reduce(jnp.maximum, jnp.unstack(log, axis=1))
    weights, real = jnp.exp(log - shift[:, None]), times[:, None] < lengths[None]

    def pushed(vectors: Array, matrix: Array) -> Array:
        return reduce(
            jnp.add, (row[:, None] * vector[None] for row, vector in zip(matrix, vectors, strict=True))
        )

    def forward(ahead: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
        joint = ahead * weight
        total = reduce(jnp.add, jnp.unstack(joint))
        filtered = joint * (1 / total)[None]
        return pushed(filtered, matrix), (filtered, total)

    def backward(state: tuple[Array, Array], step: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        (arriving, flows), (filtered, weight, total, t) = state, step
        back = jnp.where(
            t + 1 < lengths[None], pushed(arriving, matrix.T), (t < lengths[None]).astype(log.dtype)
        )
        flows += filtered[:, None] * arriving[None]
        return (weight * back * (1 / total)[None], flows), filtered * back

    filtered, totals = lax.scan(forward, jnp.ones_like(log[0]), weights)[1]
    last = jnp.zeros_like(log[0]), jnp.zeros((*matrix.shape, len(lengths)), log.dtype)
    (_, flows), probs = lax.scan(backward, last, (filtered, weights, totals, times), reverse=True)
    return jnp.where(real, jnp.log(totals) + shift, 0).sum(), flows.sum(2) * matrix, probs.transpose(2, 0, 1)
