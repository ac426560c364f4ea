"""The sum-product recursion along a chain, in either kind of number.

With weights wₜ (the likelihoods, times the initial distribution at step 0), the message into step t is
mₜ = (mₜ₋₁ wₜ₋₁) A / Σ (mₜ₋₁ wₜ₋₁), and one where the chain starts. The backward messages are the same
recursion with Aᵀ, from the last observed step.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.loop import at
from jaxinf._core.maths import select
from jaxinf.hmm.schedule import scan_both_ways, scan_rows


def messages(transition: Any, weights: Any, start: Array, first: Any) -> Any:
    """The message into each step, times that step's weight.

    `transition` is a `Product`. The chain starts at step `start`, whose weight is `first`; steps taken before
    it repeat its result. To go on from an earlier block, give minus the steps done as `start`, and that
    block's last weighted message as `first`.
    """
    step = partial(_step, reverse=False, weighted=True)
    return _unpacked(scan_rows(step, (transition, start), first, _packed(weights)), weights)


def both_messages(
    onward: Any, backward: Any, weights: Any, first: Any, last: Array, *, weighted: bool
) -> tuple[Any, Any]:
    """The messages from step 0, times each step's weight if `weighted`, and those back from step `last`."""
    ahead, back = scan_both_ways(
        (partial(_step, reverse=False, weighted=weighted), (onward, jnp.int32(0)), first),
        (partial(_step, reverse=True, weighted=False), (backward, last), at(weights, last)),
        _packed(weights),
    )
    return _unpacked(ahead, weights), _unpacked(back, weights)


def _step(
    constants: tuple[Any, Array], joint: Any, row: Array, t: Array, *, reverse: bool, weighted: bool
) -> tuple[Any, Array]:
    transition, start = constants
    under_way = t < start if reverse else t > start
    message = transition.at(t if reverse else t - start - 1).push(joint) / joint.sum(0)
    one = type(joint).of(jnp.ones(row.shape[-1], row.dtype))
    joint = select(under_way, message * _unpacked(row, joint), joint)
    return joint, _packed(joint if weighted else select(under_way, message, one))


def _packed(numbers: Any) -> Array:
    # A loop fills one table. An axis of length one for the parts would cost three copies of it.
    parts = jax.tree.leaves(numbers)
    return jnp.stack(parts, -2) if len(parts) > 1 else parts[0]


def _unpacked(rows: Array, like: Any) -> Any:
    structure, parts = jax.tree.structure(like), len(jax.tree.leaves(like))
    return jax.tree.unflatten(structure, [rows[..., i, :] for i in range(parts)] if parts > 1 else [rows])
