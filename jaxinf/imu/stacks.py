"""Functions of one member's small arrays, applied to stacks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf.lie.components import Operand, checked
from jaxinf.lie.schedule import kept


def over_stacks(function: Callable[..., Any], *operands: Operand) -> Any:
    """`function` of each member of stacks whose leading axes broadcast. It is one compiled call."""
    return _mapped(function, tuple(len(operand.member) for operand in operands), *checked(*operands))


@partial(jax.jit, static_argnums=(0, 1))
def _mapped(function: Callable[..., Any], ranks: tuple[int, ...], *arrays: Array) -> Any:
    stacks = [array.shape[: array.ndim - rank] for array, rank in zip(arrays, ranks, strict=True)]
    shape = jnp.broadcast_shapes(*stacks)
    for _ in shape:
        function = jax.vmap(function, [0 if stack else None for stack in stacks])
    return function(
        *(
            jnp.broadcast_to(array, shape + array.shape[len(stack) :]) if stack else array
            for array, stack in zip(arrays, stacks, strict=True)
        )
    )


def stage(formula: Callable[..., Any], *vectors: Array) -> Array:
    """A short formula in entries, applied along last axes. A CPU runs it as one kernel, not one an entry."""
    return kept(jnp.stack(formula(*(jnp.unstack(vector, axis=-1) for vector in vectors)), axis=-1))
