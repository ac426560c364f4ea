"""Decisions that all members of a batch share."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxinf._core.maths import select


@custom_vmap
def in_any_member(condition: Array) -> Array:
    """`condition`, or under `vmap` whether it holds for some member.

    A `cond` on a batched condition runs both branches. On this one it runs only the branch it takes.
    """
    return condition


@in_any_member.def_vmap
def _reduce_members(size: int, batched: list[bool], condition: Array) -> tuple[Array, bool]:
    return in_any_member(jnp.any(condition)), False


def rarely(condition: Array, fallback: Callable[[], Any], usual: Any) -> Any:
    """`fallback()` if `condition` holds, else `usual`.

    `vmap` makes a plain `cond` run both branches. This one skips the fallback unless some member needs it.
    """
    return lax.cond(in_any_member(condition), lambda: select(condition, fallback(), usual), lambda: usual)
