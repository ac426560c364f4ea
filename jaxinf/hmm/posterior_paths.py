"""Drawing paths given the evidence: filter forwards, then draw each state given the next."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxinf._core.loop import at, put
from jaxinf._core.maths import select
from jaxinf.emissions.probabilities import thresholds
from jaxinf.hmm.chain import Chain
from jaxinf.hmm.derivatives import with_score
from jaxinf.hmm.forward_backward import forward_pass
from jaxinf.hmm.schedule import over_time


def drawn_paths(chain: Chain, key: Array, draws: int) -> tuple[Array, Int[Array, "draw time"]]:
    """The log-likelihood, and independent paths from the posterior."""
    constant = lax.stop_gradient(chain)
    uniforms = jax.random.uniform(key, (draws, len(chain.times)), chain.initial.dtype)

    def run(kind: Any) -> tuple[Array, Array]:
        value, filtered, _ = forward_pass(kind, constant)
        walk = jax.vmap(over_time(_way_back, len(chain.initial)), (None, None, 0))
        return value, walk(constant.operator.backward().map(kind.of), filtered, uniforms)

    value, states = constant.operator.in_fitting_numbers(run)
    return with_score(value, chain), jnp.where(jnp.isfinite(value), states, -1)


def _way_back(into: Any, filtered: Any, uniforms: Float[Array, " time"]) -> Int[Array, " time"]:
    last = len(uniforms) - 1

    def step(done: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (later, states), t = carry, last - done
        probs = at(filtered, t)
        probs = select(t < last, probs * into.at(t).row(later, probs), probs)
        state = (thresholds((probs / probs.sum(0)).real()) <= at(uniforms, t)).sum(dtype=jnp.int32)
        return state, put(states, t, state)

    states = jnp.zeros(len(uniforms), jnp.int32)
    return lax.fori_loop(jnp.int32(0), jnp.int32(last + 1), step, (states[0], states))[1]
