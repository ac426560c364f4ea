"""Transitions that move only to nearby states."""

import operator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.arguments import as_count, as_float, expect_shape, float_dtype
from jaxinf._core.loop import at
from jaxinf._core.records import record, static
from jaxinf._core.status import Check, Status
from jaxinf.emissions.probabilities import distribution_checks, log_of
from jaxinf.hmm.numbers import sum_over_time
from jaxinf.hmm.transitions import Product, Transition

# Each slice compiles anew, so a wider band is cut from a repeated vector.
_MOST_SLICES = 32


@record
class Banded(Transition):
    """A transition matrix that is zero outside a band. A step takes time and memory for states × band.

    Args:
        probs: shape (states, band). `probs[i, j]` is the probability of moving from i to i + j − lower. It
            must be zero where there is no such state.
        lower: how many states back a move can go; static under `jit`. Zero makes the chain left-to-right.

    `transition_counts`, and each step of `pairwise`, have the shape of `probs`.

    >>> import jaxinf as ji
    >>> ji.Banded([[0.0, 0.5, 0.5], [0.25, 0.5, 0.25], [1.0, 0.0, 0.0]], lower=1).dense().tolist()
    [[0.5, 0.5, 0.0], [0.25, 0.5, 0.25], [0.0, 1.0, 0.0]]
    """

    probs: Any
    lower: int = static(default=0)

    @classmethod
    def left_to_right(cls, states: int, advance: Any) -> "Banded":
        """A chain that never goes back. A move that would pass the last state ends there.

        Args:
            states: the number of states; static under `jit`.
            advance: shape (band,) or (states, band), the probabilities of advancing by 0, 1, 2... states.

        >>> import jaxinf as ji
        >>> ji.Banded.left_to_right(3, [0.5, 0.25, 0.25]).probs.tolist()
        [[0.5, 0.25, 0.25], [0.5, 0.5, 0.0], [1.0, 0.0, 0.0]]
        """
        states, advance = as_count(states, "states"), as_float(advance, "advance", float_dtype(advance))
        if advance.ndim == 0 or advance.shape[:-1] not in ((), (states,)) or advance.size == 0:
            raise ValueError(f"advance has shape {advance.shape}: expected (band,) or ({states}, band)")
        probs = jnp.broadcast_to(advance, (states, advance.shape[-1]))
        targets = cls(probs)._targets()
        rest = jnp.where(targets >= states - 1, probs, 0).sum(1, keepdims=True)
        return cls(jnp.where(targets < states - 1, probs, jnp.where(targets == states - 1, rest, 0)))

    def dense(self) -> Array:
        """The whole matrix, of shape (states, states)."""
        dtype = float_dtype(self.probs)
        band = self.as_arrays(dtype, stacked=as_float(self.probs, "transition.probs", dtype).ndim == 3)
        states = jnp.arange(band.states, dtype=jnp.int32)
        return band._entries(states[:, None], states[None])

    @property
    def states(self) -> int:
        return np.shape(self.probs)[-2]

    @property
    def _width(self) -> int:
        return self.probs.shape[-1]

    def _targets(self) -> Array:
        """The state that each entry of `probs` leads to."""
        rows, columns = (lax.broadcasted_iota(jnp.int32, self.probs.shape[-2:], axis) for axis in (0, 1))
        return rows + columns - self.lower

    def _entries(self, before: Array, after: Array) -> Array:
        """A[before, after], and zero for a state `before` that does not exist."""
        column = after - before + self.lower
        exists = (before >= 0) & (before < self.states) & (column >= 0) & (column < self._width)
        entries = jnp.asarray(self.probs).at[..., before, column].get(mode="clip")
        return jnp.where(jnp.broadcast_to(exists, entries.shape), entries, 0)

    def as_arrays(self, dtype: np.dtype, states: int | None = None, stacked: bool = False) -> "Banded":
        probs = as_float(self.probs, "transition.probs", dtype)
        if probs.ndim != 2 + stacked or 0 in probs.shape[-2:]:
            expected = "(moves, states, band)" if stacked else "(states, band)"
            raise ValueError(f"transition.probs has shape {probs.shape}: expected {expected}")
        shape = (*probs.shape[:-2], states or probs.shape[-2], probs.shape[-1])
        expect_shape(probs, "transition.probs", shape, f"there are {states} states")
        if not isinstance(self.lower, int | np.integer) or not 0 <= self.lower < probs.shape[-1]:
            raise ValueError(
                f"transition.lower is {self.lower!r}, but transition.probs has {probs.shape[-1]} columns: "
                f"expected an integer from 0 to {probs.shape[-1] - 1}"
            )
        return Banded(probs, operator.index(self.lower))

    def checks(self) -> list[Check]:
        targets, status = jnp.broadcast_to(self._targets(), self.probs.shape), Status.INVALID_TRANSITION
        message = "transition.probs is not zero for a move to before the first state or past the last"
        return [
            *distribution_checks(self.probs, "transition.probs", status),
            Check((self.probs == 0) | ((targets >= 0) & (targets < self.states)), status, message),
        ]

    def table(self) -> Array:
        return self.probs

    def forward(self) -> "_Diagonals":
        upper = self._width - 1 - self.lower
        offsets, after = (lax.broadcasted_iota(jnp.int32, self.probs.shape[::-1], axis) for axis in (0, 1))
        return _Diagonals(self._entries(after + offsets - upper, after), upper, self._width)

    def backward(self) -> "_Diagonals":
        return _Diagonals(self.probs.T, self.lower, self._width)

    def _by_diagonal(self, leaving: Any, arriving: Any) -> Any:
        return leaving[:, None] * arriving.rearranged(partial(_windows, self.lower, self._width))

    def pairs(self, leaving: Any, arriving: Any) -> "Banded":
        return Banded(self._by_diagonal(leaving, arriving).rearranged(_transposed), self.lower)

    def flows(self, leaving: Any, arriving: Any) -> "Banded":
        total = sum_over_time(self._by_diagonal, leaving, arriving, self.probs.shape[::-1])
        return Banded(total.rearranged(_transposed), self.lower)

    def log_probability(self, before: Array, after: Array) -> Array:
        return log_of(self._entries(before, after))

    def draw(self, state: Array, uniform: Array) -> Array:
        return state - self.lower + (at(self.probs, state) <= uniform).sum(dtype=jnp.int32)


@record
class _Diagonals(Product):
    """A banded matrix M by its diagonals: `diagonals[d, j]` is M[j + d − behind, j]."""

    diagonals: Any
    behind: int = static()
    width: int = static()

    def push(self, vector: Any) -> Any:
        if self.width > _MOST_SLICES:
            return (vector.rearranged(partial(_windows, self.behind, self.width)) * self.diagonals).sum(0)[0]
        # For a narrow band, adding the diagonals one by one takes half the time of a reduction.
        padded = vector.rearranged(partial(_padded, self.behind, self.width))
        size = jax.tree.leaves(vector)[0].shape[-1]
        return vector.total([padded[d : d + size] * self.diagonals[d] for d in range(self.width)])


def _padded(behind: int, width: int, values: Array, zero: float) -> Array:
    edges = [(0, 0, 0)] * (values.ndim - 1) + [(behind, width - 1 - behind, 0)]
    return lax.pad(values, values.dtype.type(zero), edges)


def _windows(behind: int, width: int, values: Array, zero: float) -> Array:
    """`values[..., j + d − behind]` at [..., d, j], and `zero` beyond the ends."""
    size, padded = values.shape[-1], _padded(behind, width, values, zero)
    if width <= _MOST_SLICES:
        return jnp.stack([padded[..., d : d + size] for d in range(width)], -2)
    # Read in rows that are one longer, a repeated vector moves left by one in each row.
    repeated = jnp.concatenate(
        [jnp.tile(padded, (1,) * (values.ndim - 1) + (width,)), padded[..., :width]], -1
    )
    return repeated.reshape(*values.shape[:-1], width, size + width)[..., :size]


def _transposed(values: Array, zero: float) -> Array:
    return jnp.swapaxes(values, -1, -2)
