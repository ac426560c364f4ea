"""The sum-product recursion along a chain, in either kind of number.

With weights wₜ (the likelihoods, times the initial distribution at step 0), the message into step t is
mₜ = (mₜ₋₁ wₜ₋₁) A / Σ (mₜ₋₁ wₜ₋₁), and one where the chain starts. The backward messages are the same
recursion with Aᵀ, from the last observed step.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.maths import select
from jaxinf.hmm.schedule import scan_rows


def messages(
    transition: Any, weights: Any, start: Array, first: Any, *, reverse: bool = False, weighted: bool = False
) -> Any:
    """The message into each step, times that step's weight if `weighted`.

    The chain starts at step `start`, whose weight is `first`; steps taken before it repeat its result. To go
    on from an earlier block, give a negative `start`, and that block's last weighted message as `first`.
    """
    leaves, structure = jax.tree.flatten(weights)

    def step(constants: tuple[Any, Array], joint: Any, row: Array, t: Array) -> tuple[Any, Array]:
        transition, start = constants
        under_way = t < start if reverse else t > start
        message, one = joint.push(transition) / joint.sum(0), type(joint).of(jnp.ones_like(row[0]))
        joint = select(under_way, message * jax.tree.unflatten(structure, row), joint)
        return joint, jnp.stack(jax.tree.leaves(joint if weighted else select(under_way, message, one)))

    table = scan_rows(step, (transition, start), first, jnp.stack(leaves, 1), reverse)
    return jax.tree.unflatten(structure, [table[:, part] for part in range(len(leaves))])
