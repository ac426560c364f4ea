"""How the recursions are laid out for the compiler. Nothing here changes a result beyond rounding."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.kernel import one_kernel, tuned

# XLA's CPU backend rewrites a longer reduction as a windowed one, which is six times slower in a loop.
_LONGEST_REDUCTION = 32
# From here a step dwarfs the cost of dispatching it, and JAX 0.10 cannot compile its sums as one kernel.
_KERNEL_STATES = 128
# A block of steps holds about this many entries, so that its tables stay in the cache.
_BLOCK_ENTRIES = 2**14


def over_time(loop: Callable[..., Any], states: int) -> Callable[..., Any]:
    """A function that loops over time, as one kernel on a CPU where that pays.

    The loop should fill one array only: JAX 0.12 ignores the request if it fills two long ones.
    """
    return tuned(loop, one_kernel(loop)) if states < _KERNEL_STATES else loop


def largest(values: Array, axis: int) -> Array:
    """The maximum along an axis, which is kept. Unlike `jnp.max` it spends nothing on propagating NaN."""
    return _reduce(values, axis, lambda a, b: jnp.where(a > b, a, b), -jnp.inf)


def summed(values: Array, axis: int) -> Array:
    """The sum along an axis, which is kept."""
    return _reduce(values, axis, lax.add, 0)


def _reduce(values: Array, axis: int, combine: Callable[[Array, Array], Array], unit: float) -> Array:
    size, start = values.shape[axis], values.dtype.type(unit)
    width = _LONGEST_REDUCTION if size < _KERNEL_STATES else size
    pieces = [lax.slice_in_dim(values, i, min(i + width, size), axis=axis) for i in range(0, size, width)]
    parts = [lax.reduce(piece, start, combine, (axis,)) for piece in pieces]
    return jnp.expand_dims(functools.reduce(combine, parts), axis)


def in_blocks(tree: Any, entries_per_step: int, fill: float) -> Any:
    """Each leaf with its time axis cut into (block, step), and filled up at the end."""
    steps = len(jax.tree.leaves(tree)[0])
    blocks = max(1, -(-steps // max(1, _BLOCK_ENTRIES // entries_per_step)))
    size = max(1, -(-steps // blocks))

    def cut(leaf: Array) -> Array:
        padding = [(0, blocks * size - steps)] + [(0, 0)] * (leaf.ndim - 1)
        return jnp.pad(leaf, padding, constant_values=fill).reshape(blocks, size, *leaf.shape[1:])

    return jax.tree.map(cut, tree)
