"""Stacks of factors, ready to be evaluated."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.devices import row_at
from jaxinf._core.maths import constant_unless
from jaxinf._core.records import record, static
from jaxinf._core.traced import Traced


@record
class Stack:
    """N factors."""

    function: Traced  # (*variables, datum) → (k,), for one factor
    indices: list[Array]
    sources: list[Array]  # the indices to evaluate at: a masked factor borrows those of another
    data: Any
    is_live: Array | None  # with a mask: whether any factor counts. If none does, all may be NaN
    kinds: tuple[str, ...] = static()
    has_repeats: bool = static()  # whether some factor may have one variable in two places

    def arguments(self, values: dict[str, Any]) -> tuple["Stack", list[Any]]:
        """The stack and the variables of each factor, with no derivative if no factor counts."""
        pairs = zip(self.kinds, self.sources, strict=True)
        given = self.function, self.data, [take(values[kind], indices) for kind, indices in pairs]
        function, data, variables = given if self.is_live is None else constant_unless(self.is_live, given)
        return dataclasses.replace(self, function=function, data=data), variables

    def if_live(self, results: Any) -> Any:
        """The results, or zeros if no factor counts."""
        if (is_live := self.is_live) is None:
            return results
        return jax.tree.map(lambda leaf: jnp.where(is_live, leaf, 0), results)

    def __call__(self, values: dict[str, Any]) -> Array:
        stack, variables = self.arguments(values)
        return self.if_live(jax.vmap(stack.function)(*variables, stack.data))


def take(tree: Any, indices: Any) -> Any:
    """The members of a stack at indices that are known to be in range."""
    return jax.tree.map(lambda leaf: leaf.at[indices].get(mode="promise_in_bounds"), tree)


def stood_in(rows: Any, mask: Array | None) -> Array:
    """The rows, with one that counts in place of each masked one. In reverse mode, 0 times NaN is NaN."""
    return rows if mask is None else where_rows(mask, rows, row_at(jnp.asarray(rows), jnp.argmax(mask))[None])


def where_rows(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` along the first axis of two stacks. The second may be a number."""

    def chosen(a: Array, b: Any) -> Array:
        return jnp.where(condition.reshape((-1,) + (1,) * (a.ndim - 1)), a, b)

    if isinstance(if_false, int | float):
        return jax.tree.map(lambda leaf: chosen(leaf, if_false), if_true)
    return jax.tree.map(chosen, if_true, if_false)
