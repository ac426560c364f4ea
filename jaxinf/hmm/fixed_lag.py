"""Smoothing each state with only a few later steps. All steps take their backward passes side by side."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.maths import nan_unless, select
from jaxinf.hmm.chain import Chain
from jaxinf.hmm.derivatives import differentiable
from jaxinf.hmm.forward_backward import forward_pass
from jaxinf.hmm.graded import Graded, Weight, moved_back, moved_on
from jaxinf.hmm.schedule import in_blocks
from jaxinf.hmm.transitions import Transition


def lagged(chain: Chain, lag: int) -> tuple[Array, Float[Array, "time state"]]:
    """The log-likelihood, and the distribution of each state given the evidence up to `lag` steps later."""
    return differentiable(partial(_values, lag=lag), partial(_for_derivatives, lag=lag))(chain)


def _values(chain: Chain, lag: int) -> tuple[Array, Array]:
    def run(kind: Any) -> tuple[Array, Array]:
        def step(move: Transition, back: Any, weight: Any) -> Any:
            joint = back * weight
            return move.backward().map(kind.of).push(joint / joint.sum(0))

        value, filtered, weights = forward_pass(kind, chain)
        joint = filtered * _messages_back(step, kind, chain, weights, lag)
        return value, nan_unless(jnp.isfinite(value), (joint / joint.sum(1)).real())

    return chain.operator.in_fitting_numbers(run)


def _for_derivatives(chain: Chain, lag: int) -> Array:
    def forward(move: Transition, message: Graded, weight: Weight) -> tuple[Graded, Graded]:
        joint = (message * weight).normalized()[0]
        return moved_on(joint, move), joint

    def backward(move: Transition, back: Graded, weight: Weight) -> Graded:
        return moved_back((back * weight).normalized()[0], move)

    weights = Weight.of_evidence(chain.evidence)[0]
    filtered = chain.operator.scan(forward, Graded.of(chain.initial), weights)[1]
    return jax.vmap(Graded.overlap)(filtered, _messages_back(backward, Graded, chain, weights, lag))


def _messages_back(step: Callable[..., Any], kind: Any, chain: Chain, weights: Any, lag: int) -> Any:
    """The message into each step from the `lag` after it. `step(move, message, weight)` goes back by one."""
    steps, states = chain.evidence.log.shape
    one = kind.of(jnp.ones_like(chain.initial))

    def back_to(t: Array, message: Any, weight: Any) -> Any:
        return select(t < chain.length - 1, step(chain.operator.at(t), message, weight), one)

    def next_of(table: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.roll(leaf, -1, 0), table)

    def lengthen(messages: Any, _: None) -> tuple[Any, None]:
        # In blocks, because a step may make a square table.
        blocks = in_blocks(
            (chain.times, next_of(messages), next_of(weights)), entries_per_step=states, fill=1
        )
        messages = lax.map(lambda block: jax.vmap(back_to)(*block), blocks)
        return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:steps], messages), None

    ones = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (steps, *leaf.shape)), one)
    return lax.scan(lengthen, ones, length=lag)[0]
