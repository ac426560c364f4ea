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

    `transition` is a `Product`. The chain starts at step `start`, whose weight is `first`; steps taken before
    it repeat its result. To go on from an earlier block, give minus the steps done as `start`, and that
    block's last weighted message as `first`.
    """
    structure = jax.tree.structure(weights)
    parts = len(jax.tree.leaves(weights))

    # A loop fills one table. An axis of length one for the parts would cost three copies of it.
    def packed(numbers: Any) -> Array:
        return jnp.stack(jax.tree.leaves(numbers), -2) if parts > 1 else jax.tree.leaves(numbers)[0]

    def unpacked(rows: Array) -> Any:
        return jax.tree.unflatten(structure, [rows[..., i, :] for i in range(parts)] if parts > 1 else [rows])

    def step(constants: tuple[Any, Array], joint: Any, row: Array, t: Array) -> tuple[Any, Array]:
        transition, start = constants
        under_way = t < start if reverse else t > start
        message = transition.at(t if reverse else t - start - 1).push(joint) / joint.sum(0)
        one = type(joint).of(jnp.ones(row.shape[-1], row.dtype))
        joint = select(under_way, message * unpacked(row), joint)
        return joint, packed(joint if weighted else select(under_way, message, one))

    return unpacked(scan_rows(step, (transition, start), first, packed(weights), reverse))
