"""The transition of a chain whose state is a pair (state, clock), at a cost of states² + states × clock.

The clock shows either the steps that a segment has left, or its age. Each form is the other's transpose.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.loop import at
from jaxinf._core.maths import select
from jaxinf._core.records import record, static
from jaxinf._core.status import Check
from jaxinf.emissions.probabilities import log_of
from jaxinf.hmm.graded import Weight
from jaxinf.hmm.numbers import Best, Wide, sum_over_time
from jaxinf.hmm.transitions import Product, Transition, Varying


@record
class Clocked(Transition):
    """State k with clock i has the index `k * width + i`.

    A segment in state k lasts i + 1 steps with probability `durations[k, i] * exp(log_scale[k, i])`. The
    scale is a constant that holds what a float cannot, and is None for one.
    """

    moves: Any
    durations: Any
    log_scale: Any
    by_age: bool = static()

    def map(self, function: Callable[..., Any], *others: Any) -> Self:
        moves, durations = jax.tree.map(function, self.table(), *(other.table() for other in others))
        return dataclasses.replace(self, moves=moves, durations=durations)

    def for_each(self, moves: int) -> Varying:
        return Varying(jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (moves, *leaf.shape)), self))

    @property
    def states(self) -> int:
        return self.durations.shape[-2] * self.durations.shape[-1]

    def table(self) -> tuple[Any, Any]:
        return self.moves, self.durations

    def forward(self) -> "_ClockProduct":
        product = _CountUp if self.by_age else _CountDown
        return product(self.moves, self.durations, self.log_scale, self.durations.shape[-1])

    def backward(self) -> "_ClockProduct":
        return dataclasses.replace(self, moves=self.moves.mT, by_age=not self.by_age).forward()

    def _factors(self, leaving: Wide, arriving: Wide) -> tuple[Wide, Wide, Wide, Wide]:
        """Two pairs, whose products at each step are the gradients in the moves and in the durations."""
        # In either form one side of a move has a clock of zero, and the other is weighed by the durations.
        at_zero, timed = (arriving, leaving) if self.by_age else (leaving, arriving)
        own = (self if self.by_age else dataclasses.replace(self, moves=self.moves.mT)).map(Wide.of)
        if self.moves.ndim == 2:
            own = jax.tree.map(lambda leaf: leaf[None], own)
        width = self.durations.shape[-1]
        at_zero, timed = _by_state(at_zero, width)[:, :, 0], _by_state(timed, width)
        timed = _scaled(timed, own.log_scale)
        weighed = (timed * own.durations).sum(2)[:, :, 0]
        across = (own.moves * at_zero[:, None]).sum(2)
        return (weighed, at_zero, across, timed) if self.by_age else (at_zero, weighed, across, timed)

    def pairs(self, leaving: Any, arriving: Any) -> Self:
        before, after, across, timed = self._factors(leaving, arriving)
        return dataclasses.replace(self, moves=before[:, :, None] * after[:, None], durations=across * timed)

    def flows(self, leaving: Any, arriving: Any) -> Self:
        before, after, across, timed = self._factors(leaving, arriving)
        durations = sum_over_time(Wide.__mul__, across, timed, self.durations.shape)
        return dataclasses.replace(self, moves=before.outer_sum(after), durations=durations)

    def log_probability(self, before: Array, after: Array) -> Array:
        """For a move that the clocks allow."""
        width = self.durations.shape[-1]
        at_zero, timed = (after, before) if self.by_age else (before, after)
        lasting = log_of(self.durations) + (0 if self.log_scale is None else self.log_scale)
        renewal = log_of(self.moves)[before // width, after // width] + lasting.ravel()[timed]
        return jnp.where(at_zero % width == 0, renewal, 0)

    # The model checks and draws from its own fields, and nothing needs the whole matrix.

    def as_arrays(self, dtype: np.dtype, states: int | None = None, stacked: bool = False) -> Self:
        raise NotImplementedError

    def checks(self) -> list[Check]:
        raise NotImplementedError

    def dense(self) -> Array:
        raise NotImplementedError

    def draw(self, state: Array, uniform: Array) -> Array:
        raise NotImplementedError


@record
class _ClockProduct(Product, abc.ABC):
    moves: Any
    durations: Any
    log_scale: Any
    width: int = static()

    def map(self, function: Callable[..., Any], *others: Any) -> Self:
        """In a kind of number that has the range for the scale, which it absorbs."""
        durations = _scaled(function(self.durations), self.log_scale)
        return type(self)(function(self.moves), durations, None, self.width)


@record
class _CountDown(_ClockProduct):
    def push(self, vector: Any) -> Any:
        table = _by_state(vector, self.width)
        begun = table[:, 0].push(self.moves)[:, None] * self.durations
        return vector.total([_flat(table.rearranged(_earlier)), _flat(begun)])

    def row(self, state: Array, like: Any) -> Any:
        leaf = jax.tree.leaves(like)[0]
        clock, places = lax.rem(state, jnp.int32(self.width)), jnp.arange(len(leaf), dtype=state.dtype)
        ticked = select(places == state - 1, type(like).of(jnp.ones(1, leaf.dtype)), like.zero())
        begun = at(self.moves, lax.div(state, jnp.int32(self.width)))[:, None] * self.durations
        return select(clock == 0, _flat(begun), ticked)


@record
class _CountUp(_ClockProduct):
    def push(self, vector: Any) -> Any:
        table = _by_state(vector, self.width)
        begun = (table * self.durations).sum(1)[:, 0].push(self.moves)[:, None]
        return _flat(jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), begun, table[:, :-1]))


def _scaled(numbers: Any, log_scale: Array | None) -> Any:
    if log_scale is None:
        return numbers
    log_scale = lax.stop_gradient(log_scale)
    if isinstance(numbers, Best):
        return numbers * Best(log_scale)
    scale = Wide.exp(log_scale)
    return numbers * (Weight(scale, jnp.ones_like(log_scale)) if isinstance(numbers, Weight) else scale)


def _by_state(numbers: Any, width: int) -> Any:
    return jax.tree.map(lambda leaf: leaf.reshape(*leaf.shape[:-1], leaf.shape[-1] // width, width), numbers)


def _flat(numbers: Any) -> Any:
    return jax.tree.map(lambda leaf: lax.collapse(leaf, leaf.ndim - 2), numbers)


def _earlier(values: Array, zero: float) -> Array:
    return lax.pad(values, values.dtype.type(zero), [(0, 0, 0)] * (values.ndim - 1) + [(-1, 1, 0)])
