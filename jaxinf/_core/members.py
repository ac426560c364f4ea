"""Decisions that all members of a batch share."""

import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap


@custom_vmap
def in_any_member(condition: Array) -> Array:
    """`condition`, or under `vmap` whether it holds for some member.

    A `cond` on a batched condition runs both branches. On this one it runs only the branch it takes.
    """
    return condition


@in_any_member.def_vmap
def _reduce_members(size: int, batched: list[bool], condition: Array) -> tuple[Array, bool]:
    return in_any_member(jnp.any(condition)), False
