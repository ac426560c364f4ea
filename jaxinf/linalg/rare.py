"""A fallback that costs nothing until it is needed, under `vmap` too."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxinf._core.maths import select


@custom_vmap
def _in_any_member(condition: Array) -> Array:
    return condition


@_in_any_member.def_vmap
def _reduce_members(size: int, batched: list[bool], condition: Array) -> tuple[Array, bool]:
    return _in_any_member(jnp.any(condition)), False


def rarely(condition: Array, fallback: Callable[[], Any], usual: Any) -> Any:
    """`fallback()` if `condition` holds, else `usual`.

    `vmap` makes a plain `cond` run both branches. This one skips the fallback unless some member needs it.
    """
    return lax.cond(_in_any_member(condition), lambda: select(condition, fallback(), usual), lambda: usual)
