"""The sum-product recursion along a chain, in either kind of number.

With weights wₜ (the likelihoods, times the initial distribution at step 0), the message into step t is
mₜ = (mₜ₋₁ wₜ₋₁) A / Σ (mₜ₋₁ wₜ₋₁), and one where the chain starts. The backward messages are the same
recursion with Aᵀ, from the last observed step.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.loop import at
from jaxinf._core.maths import select
from jaxinf.hmm.numbers import Numbers
from jaxinf.hmm.schedule import over_time


def forward(transition: Numbers, weights: Numbers, times: Array, before: Numbers) -> Numbers:
    """mₜ wₜ at the given consecutive times. `before` is that product one step earlier, if there is one."""

    def loop(transition: Any, weights: Any, times: Array, before: Any) -> Array:
        def step(joint: Any, row: tuple[Any, Array]) -> tuple[Any, Array]:
            joint = _message(joint, transition, starts=row[1] == 0) * row[0]
            return joint, _packed(joint)

        return lax.scan(step, before, (weights, times))[1]

    return _unpacked(over_time(loop, _shape(weights)[1])(transition, weights, times, before), like=weights)


def both_ways(transition: Numbers, weights: Numbers, length: Array) -> tuple[Numbers, Numbers]:
    """The forward and the backward messages into each step."""
    steps, states = _shape(weights)

    # A small step waits on its own result, so a processor runs the two directions in the time of one.
    def loop(transition: Any, transposed: Any, weights: Any, length: Array) -> Array:
        def step(carry: tuple[Any, Any, Array], _: None) -> tuple[Any, Array]:
            past, future, t = carry
            mirrored = steps - 1 - t
            ahead = _message(past, transition, starts=t == 0)
            back = _message(future, transposed, starts=mirrored >= length - 1)
            return (ahead * at(weights, t), back * at(weights, mirrored), t + 1), _packed((ahead, back))

        return lax.scan(step, (weights[0], weights[0], jnp.int32(0)), length=steps)[1]

    table = over_time(loop, states)(transition, jax.tree.map(jnp.transpose, transition), weights, length)
    ahead, back = _unpacked(table, like=(weights, weights))
    return ahead, jax.tree.map(lambda leaf: lax.rev(leaf, (0,)), back)


def _message(joint: Any, transition: Any, starts: Array) -> Any:
    one = type(joint).of(jnp.ones_like(jax.tree.leaves(joint)[0]))
    return select(starts, one, joint.push(transition) / joint.sum(0))


def _shape(numbers: Numbers) -> tuple[int, ...]:
    return jax.tree.leaves(numbers)[0].shape


def _packed(tree: Any) -> Array:
    return jnp.stack(jax.tree.leaves(tree))


def _unpacked(table: Array, like: Any) -> Any:
    return jax.tree.structure(like).unflatten([table[:, part] for part in range(table.shape[1])])
