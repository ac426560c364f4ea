"""The loop over time."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from jaxinf._core.kernel import one_kernel, tuned

MOST_UNROLLED = 8


def at(tree: Any, index: Array | int) -> Any:
    """`leaf[index]` for each leaf, without the cost of wrapping negative indices."""
    if isinstance(index, int):
        return jax.tree.map(lambda leaf: lax.index_in_dim(leaf, index, 0, False), tree)
    return jax.tree.map(
        lambda x: lax.dynamic_index_in_dim(x, index, 0, False, allow_negative_indices=False), tree
    )


def put(tree: Any, index: Array | int, values: Any) -> Any:
    """`leaf.at[index].set(value)` for each leaf, as a slice update that a loop does in place."""

    def update(leaf: Array, value: Array) -> Array:
        return lax.dynamic_update_index_in_dim(leaf, value, index, 0, allow_negative_indices=False)

    return jax.tree.map(update, tree, values)


def over_pivots(count: int, step: Callable[[Array, Any], Any], start: Any) -> Any:
    """`lax.fori_loop` from zero. An accelerator launches kernels for each turn, so it unrolls a short one."""
    # Asked while tracing, since `platform_dependent` would have a CPU trace the step twice.
    unroll = 0 < count <= MOST_UNROLLED and jax.default_backend() != "cpu"
    return lax.fori_loop(0, count, step, start, unroll=unroll or None)


def product_by_rows(a: Array, b: Array) -> Array:
    """A B in a form that a CPU kernel can hold at any size, at nearly the speed of the library's product."""
    empty = lax.full((len(a), b.shape[1]), 0, a.dtype)
    return lax.fori_loop(0, len(a), lambda i, done: put(done, i, at(a, i) @ b), empty)


def scan(
    step: Callable[[Any, Any, Any], tuple[Any, Any]],
    constants: Any,
    carry: Any,
    xs: Any,
    *,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """`lax.scan` of `step(constants, carry, x)`, compiled as one kernel on a CPU.

    `step` closes over no array, and keeps to the operations that `jaxinf._core.kernel` lists as safe.
    """

    def plain(constants: Any, carry: Any, xs: Any) -> tuple[Any, Any]:
        return lax.scan(lambda carry, x: step(constants, carry, x), carry, xs, reverse=reverse)

    return tuned(plain, one_kernel(plain))(constants, carry, xs)
