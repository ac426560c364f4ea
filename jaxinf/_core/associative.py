"""A scan that is parallel in time, in blocks.

A block is cut into short stretches, which lie side by side in lanes. Each lane combines its steps into one
summary, a scan by doubling over the summaries finds the carry into every lane, and the lanes then take their
steps as the sequential scan would. A block of 65,536 steps takes 15 + 12 + 16 rounds and 1.7 combinations for
each step. Every stage is a loop, so the combination is compiled twice whatever the length.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.loop import at
from jaxinf._core.maths import select


class Summaries(NamedTuple):
    """What a run of steps does to any carry. "Earlier" means taken first, in either direction."""

    of: Callable[[Any], Any]  # x -> the summary of that one step
    combine: Callable[[Any, Any], Any]  # earlier, later -> the summary of both; associative
    apply: Callable[[Any, Any], Any]  # carry, summary -> the carry after those steps
    extend: Callable[[Any, Any], Any] | None = None  # summary, x -> combine(summary, of(x)), if cheaper


def blocked_scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    summaries: Summaries,
    carry: Any,
    xs: Any,
    *,
    block: int,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """`lax.scan(step, carry, xs, reverse=reverse)`, with at most `block` steps under way at once.

    All functions are written for one step, may close over arrays, and run under `vmap`. No identity is
    needed: the end is filled with copies of the last step, whose results are dropped. Apart from `xs` and the
    outputs, memory holds one summary for each log₂(block) steps of a block.
    """
    steps = len(jax.tree.leaves(xs)[0])
    # Doubling combines each summary once for each level. Stretches as long as the levels are many keep that
    # work below their own.
    stretch = min(block, steps).bit_length() - 1
    if stretch < 1:
        return lax.scan(step, carry, xs, reverse=reverse)
    blocks = -(-steps // (block // stretch * stretch))
    lanes = -(-steps // (blocks * stretch))
    size = lanes * stretch
    places = jnp.arange(size, dtype=jnp.int32).reshape(lanes, stretch).T

    def cut(leaf: Array) -> Array:
        padding = [(0, blocks * size - steps)] + [(0, 0)] * (leaf.ndim - 1)
        padded = jnp.pad(leaf[::-1] if reverse else leaf, padding, mode="edge")
        return padded.reshape(blocks, lanes, stretch, *leaf.shape[1:])

    def joined(leaf: Array) -> Array:
        whole = lax.collapse(leaf, 0, 3)[:steps]
        return whole[::-1] if reverse else whole

    def real_step(carry: Any, x: Any, is_real: Array) -> tuple[Any, Any]:
        after, output = step(carry, x)
        return select(is_real, after, carry), output

    # Reverse mode then keeps one carry for each block, and the summaries of one block at a time.
    @partial(jax.checkpoint, prevent_cse=False)
    def advance(carry: Any, own: tuple[Any, Array]) -> tuple[Any, Any]:
        rows, left = _swapped(own[0]), own[1]
        starts = _starts(summaries, carry, rows)
        ends, outputs = lax.scan(lambda c, row: jax.vmap(real_step)(c, *row), starts, (rows, places < left))
        last = at(ends, jnp.clip((left - 1) // stretch, 0, lanes - 1))
        return select(left > 0, last, carry), _swapped(outputs)

    left = steps - size * jnp.arange(blocks, dtype=jnp.int32)
    carry, outputs = lax.scan(advance, jax.tree.map(jnp.asarray, carry), (jax.tree.map(cut, xs), left))
    return carry, jax.tree.map(joined, outputs)


def prefixes(combine: Callable[[Any, Any], Any], elements: Any) -> Any:
    """Each element combined with all before it, by doubling: log₂ n rounds of n combinations."""
    count = len(jax.tree.leaves(elements)[0])
    places = jnp.arange(count, dtype=jnp.int32)

    def merge(earlier: Any, own: Any, has_earlier: Array) -> Any:
        return select(has_earlier, combine(earlier, own), own)

    def level(found: Any, reach: Array) -> tuple[Any, None]:
        earlier = jax.tree.map(lambda leaf: leaf[jnp.maximum(places - reach, 0)], found)
        return jax.vmap(merge)(earlier, found, places >= reach), None

    return lax.scan(level, elements, 1 << jnp.arange((count - 1).bit_length(), dtype=jnp.int32))[0]


def _starts(summaries: Summaries, carry: Any, rows: Any) -> Any:
    """The carry into each lane of `rows`, whose axes are (step, lane)."""
    extend = summaries.extend or (lambda summary, x: summaries.combine(summary, summaries.of(x)))
    # Nothing follows the last lane.
    first, rest = (jax.tree.map(lambda leaf, i=i: leaf[i, :-1], rows) for i in (0, slice(1, None)))
    totals = lax.scan(lambda s, x: (jax.vmap(extend)(s, x), None), jax.vmap(summaries.of)(first), rest)[0]
    later = jax.vmap(summaries.apply, (None, 0))(carry, prefixes(summaries.combine, totals))
    return jax.tree.map(lambda own, others: jnp.concatenate([own[None], others]), carry, later)


def _swapped(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), tree)
