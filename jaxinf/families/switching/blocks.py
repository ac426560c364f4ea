"""The transition among the states of several chains, of which one runs at a time.

It is block-diagonal, plus a term of low rank that leaves one chain and enters another. A step costs ΣK² + M².
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.records import record
from jaxinf._core.status import Check
from jaxinf.emissions.probabilities import log_of
from jaxinf.hmm.numbers import Scaled
from jaxinf.hmm.transitions import Matrix, Product, Transition


@record
class Blocks(Transition):
    """Neighbouring chains of one size form a run, whose tables are stacked and take one operation."""

    within: tuple[Any, ...]  # (chain, state, target) for each run, times the probability of staying
    between: Any  # (chain, chain), with zeros on the diagonal
    entry: tuple[Any, ...]  # (chain, state) for each run

    @classmethod
    def of(cls, switch: Array, transitions: Sequence[Array], initials: Sequence[Array]) -> "Blocks":
        """The operator in which each chain starts from its initial distribution when the switch enters it."""
        runs = [list(run) for _, run in itertools.groupby(range(len(switch)), lambda m: len(initials[m]))]
        stays = jnp.diagonal(switch)[:, None, None]
        return cls(
            tuple(stays[run[0] : run[-1] + 1] * jnp.stack([transitions[m] for m in run]) for run in runs),
            jnp.where(np.eye(len(switch), dtype=bool), 0, switch),
            tuple(jnp.stack([initials[m] for m in run]) for run in runs),
        )

    @property
    def states(self) -> int:
        return sum(count * size for count, size in _shapes(self.entry))

    def as_arrays(self, dtype: np.dtype, states: int | None = None, stacked: bool = False) -> "Blocks":
        raise TypeError("Blocks is built from a model that has been checked")

    def checks(self) -> list[Check]:
        return []

    def dense(self) -> Array:
        states = np.arange(self.states, dtype=np.int32)
        stays, within, between, entry = self._entries(*np.meshgrid(states, states, indexing="ij"))
        return jnp.where(stays, within, between * entry)

    def table(self) -> "Blocks":
        return self

    def forward(self) -> "_Relay":
        return _Relay(self.within, None, self.between, self.entry)

    def backward(self) -> "_Relay":
        return _Relay(tuple(block.mT for block in self.within), self.entry, self.between.T, None)

    def pairs(self, leaving: Any, arriving: Any) -> "Blocks":
        def of_move(own: Blocks, *vectors: Any) -> Blocks:
            return own._gradient(lambda left, right: left[:, None] * right[None], *vectors)

        return jax.vmap(of_move, (0 if self.between.ndim == 3 else None, 0, 0))(self, leaving, arriving)

    def flows(self, leaving: Any, arriving: Any) -> "Blocks":
        return self._gradient(type(leaving).outer_sum, leaving, arriving)

    def _gradient(self, outer: Callable[[Any, Any], Any], leaving: Any, arriving: Any) -> "Blocks":
        """`outer` multiplies two vectors, or sums such products over a first axis of time."""
        kind, shapes = type(leaving), _shapes(self.entry)
        left, right = _by_run(leaving, shapes), _by_run(arriving, shapes)
        last = jax.tree.leaves(leaving)[0].ndim
        masses = _joined([run.sum(last)[..., 0] for run in left])
        crossing = _by_run(outer(masses, arriving), shapes)  # (chain left, chain entered, state)
        between = _by_run(kind.of(self.between), [(count, 1) for count, _ in shapes])
        return Blocks(
            tuple(jax.vmap(outer, last - 1)(*pair) for pair in zip(left, right, strict=True)),
            _joined(
                [(a * kind.of(b[None])).sum(2)[..., 0] for a, b in zip(crossing, self.entry, strict=True)]
            ),
            tuple((a * b).sum(0)[0] for a, b in zip(crossing, between, strict=True)),
        )

    def _entries(self, before: Any, after: Any) -> tuple[Array, Array, Array, Array]:
        """Whether each move stays in its chain, and the entry of each table that it would use."""
        sizes = np.array([size for count, size in _shapes(self.entry) for _ in range(count)])
        owners, places = (jnp.asarray(table) for table in owners_and_places(sizes))
        widths = np.repeat(sizes, sizes)
        rows = jnp.asarray((np.cumsum(widths) - widths).astype(np.int32))
        within, entry = (jnp.concatenate([run.ravel() for run in runs]) for runs in (self.within, self.entry))
        stays = owners[before] == owners[after]
        inside = within[rows[before] + jnp.where(stays, places[after], 0)]
        return stays, inside, self.between[owners[before], owners[after]], entry[after]

    def log_probability(self, before: Array, after: Array) -> Array:
        stays, within, between, entry = self._entries(before, after)
        return jnp.where(stays, log_of(within), log_of(between) + log_of(entry))

    def draw(self, state: Array, uniform: Array) -> Array:
        raise TypeError("the rows of Blocks are no distributions: draw from its dense matrix")

    def by_range(self, wide: Callable[..., Any], scaled: Callable[..., Any], *args: Any) -> Any:
        diagonal = jnp.broadcast_to(np.eye(self.between.shape[-1], dtype=bool), self.between.shape)
        entry = jnp.concatenate([run.min(-1) for run in self.entry], -1)
        crossing = jnp.where(diagonal, 1, self.between * entry[..., None, :])
        rarest = functools.reduce(jnp.minimum, [table.min() for table in (crossing, *self.within)])
        return Matrix(rarest).by_range(wide, scaled, *args)


@record
class _Relay(Product):
    """The blocks, plus a product that gathers each chain's states, passes between chains, and spreads."""

    within: tuple[Any, ...]
    gathering: tuple[Any, ...] | None  # None stands for ones, here and below
    between: Any
    spreading: tuple[Any, ...] | None

    def push(self, vector: Any) -> Any:
        shapes = [jax.tree.leaves(block)[0].shape[:2] for block in self.within]
        runs = _by_run(vector, shapes)
        staying = [
            (run[:, :, None] * block).sum(1)[:, 0] for run, block in zip(runs, self.within, strict=True)
        ]
        masses = _joined([run.sum(1)[:, 0] for run in _weighted(runs, self.gathering)])
        inflows = _by_run(masses.push(self.between), [(count, 1) for count, _ in shapes])
        spread = [
            inflow.rearranged(lambda part, _, size=size: jnp.repeat(part, size, -1))
            for inflow, (_, size) in zip(inflows, shapes, strict=True)
        ]
        entering = _weighted(spread, self.spreading)
        if isinstance(vector, Scaled):
            return _flat([a + b for a, b in zip(staying, entering, strict=True)])
        return type(vector).total([_flat(staying), _flat(entering)])


def owners_and_places(sizes: Any) -> tuple[np.ndarray, np.ndarray]:
    """For each of the states of all chains, its chain and its number there."""
    owners = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    return owners, np.concatenate([np.arange(size, dtype=np.int32) for size in sizes])


def _shapes(entry: tuple[Any, ...]) -> list[tuple[int, ...]]:
    return [jax.tree.leaves(run)[0].shape[-2:] for run in entry]


def _by_run(numbers: Any, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    """The numbers of each run, with their last axis cut into (chain, state)."""
    ends = np.cumsum([count * size for count, size in shapes]).tolist()

    def run(start: int, end: int, shape: tuple[int, ...]) -> Any:
        return jax.tree.map(lambda part: part[..., start:end].reshape(*part.shape[:-1], *shape), numbers)

    return list(map(run, [0, *ends], ends, shapes))


def _weighted(runs: list[Any], weights: tuple[Any, ...] | None) -> list[Any]:
    return runs if weights is None else [run * own for run, own in zip(runs, weights, strict=True)]


def _joined(parts: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, -1), *parts)


def _flat(runs: list[Any]) -> Any:
    return _joined(jax.tree.map(lambda part: lax.collapse(part, part.ndim - 2), runs))
