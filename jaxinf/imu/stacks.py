"""Functions of one member's small arrays, applied to stacks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jaxinf._core.maths import einsum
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
    """A short formula in the entries of some vectors, as a vector. A CPU runs it as one kernel."""
    *entries, result = formula(*map(jnp.unstack, vectors))
    # XLA would cut a concatenation along the last axis into a kernel for each entry.
    for place, entry in enumerate(entries):
        result = jnp.where(jnp.arange(len(entries) + 1) == place, entry, result)
    return kept(result)


def with_jacobian(function: Callable[..., Array]) -> Callable[..., Array]:
    """A function to vectors, whose derivative is a product with its Jacobian, found in forward mode.

    Transposing a `stage` would again make a kernel for each entry.
    """
    wrapped = jax.custom_jvp(function)

    def rule(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        point, unravel = ravel_pytree({i: primals[i] for i in moving})

        def twice(point: Array) -> tuple[Array, Array]:
            value = function(*(dict(enumerate(primals)) | unravel(point)).values())
            return value, value

        jacobian, value = jax.jacfwd(twice, has_aux=True)(point)
        return value, einsum("ij,j->i", jacobian, jnp.concatenate([tangents[i].ravel() for i in moving]))

    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped
