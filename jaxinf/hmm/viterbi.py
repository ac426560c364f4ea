"""The most probable path through a chain."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxinf._core.loop import at
from jaxinf.emissions.probabilities import log_of
from jaxinf.hmm.chain import Chain, reported, with_prior
from jaxinf.hmm.schedule import largest, over_time


def best_path(chain: Chain) -> tuple[Array, Int[Array, " time"]]:
    """The joint log-probability of the best path and the evidence, and the path."""
    log, moves = chain.evidence.merged(), log_of(chain.transition)
    weights = with_prior(log - largest(lax.stop_gradient(log), 1), chain.initial, chain.times)
    states = over_time(_search, len(moves))(*lax.stop_gradient((moves, weights)), chain.length)
    real = chain.times < chain.length
    steps = jnp.concatenate([log_of(chain.initial)[states[:1]], moves[states[:-1], states[1:]]])
    value = reported(jnp.where(real, steps + log[chain.times, states], 0).sum(), chain.valid)
    finite = jnp.isfinite(value)
    return jnp.where(finite, value, lax.stop_gradient(value)), jnp.where(finite, states, -1)


def _search(moves: Array, weights: Float[Array, "time state"], length: Array) -> Array:
    def ahead(carry, weight):
        scores, t = carry
        scores = jnp.where(t == 0, 0, largest(scores[:, None] + moves, 0)[0] - largest(scores, 0)) + weight
        return (scores, t + 1), scores

    table = lax.scan(ahead, (weights[0], jnp.int32(0)), weights)[1]
    into = moves.T

    def back(carry, scores):
        state, t = carry
        state = lax.argmax(scores + jnp.where(t >= length - 1, 0, at(into, state)), 0, jnp.int32)
        return (state, t - 1), state

    return lax.scan(back, (jnp.int32(0), jnp.int32(len(table) - 1)), table, reverse=True)[1]
