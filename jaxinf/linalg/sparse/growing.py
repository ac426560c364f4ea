"""The pattern of a factor that gains blocks and edges, and plans of one shape for it. Runs on the host.

A new block is eliminated last. An edge then adds a tile only to the panels on one path to the root, which is
far cheaper to follow than to order the blocks afresh.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxinf.linalg.sparse import analysis
from jaxinf.linalg.sparse.by_level import NOWHERE
from jaxinf.linalg.sparse.by_panel import LARGEST_BLOCK
from jaxinf.linalg.sparse.elimination import starts_of
from jaxinf.linalg.sparse.plan import Edges, Levels, Links, Panels, Plan

# A fresh order takes as long as this many multiplications in a factorisation, for each block.
ORDERING_COST = 20_000
ROW_BITS = 32  # a tile's key is its panel, and then this many bits for the slot of its row


class Room(NamedTuple):
    """The lengths of a plan's tables. Plans with equal room share a compiled program."""

    blocks: int
    edges: int
    panels: int
    tiles: int


class GrowingPattern:
    """Some of `count` blocks on the diagonal, and the edges between them.

    Edges have shape (3, n): the row, the column, and the place in the list of off-diagonal blocks.
    """

    def __init__(self, count: int, size: int, blocks: np.ndarray, edges: np.ndarray) -> None:
        dense = np.zeros(count, np.int64)
        dense[blocks] = np.arange(len(blocks))
        tree = analysis.elimination_tree(len(blocks), dense[edges[0]], dense[edges[1]], size)
        slots, levels, self._span = analysis.cut(tree, size)
        self._size, self._slots = size, np.full(count, -1)
        self._slots[blocks] = slots
        self._edges = np.vstack([self._slots[edges[:2]], edges[2:]])
        _, rows, owners = analysis.tiles_of(len(levels), self._span, *self._edges[:2])
        self._keys = owners << ROW_BITS | rows
        self._next_slot = len(levels) * self._span
        self._below: dict[int, set[int]] = {}  # the rows of the panels that a path has crossed
        self._least_products: int | None = None
        self._waste = -ORDERING_COST * len(blocks)

    @property
    def panels(self) -> int:
        """How many panels a plan needs room for."""
        return -(-self._next_slot // self._span) + 1

    @property
    def tiles(self) -> int:
        """How many tiles a plan needs room for. Those of one spare panel take what is written for all."""
        return len(self._keys) + self._span

    @property
    def is_stale(self) -> bool:
        """Whether the plans so far have lost more to fill than a fresh order would cost."""
        return self._waste > 0

    def extend(self, blocks: np.ndarray, edges: np.ndarray) -> None:
        """Add blocks and edges."""
        span, first = self._span, self._next_slot
        self._next_slot += len(blocks)
        self._slots[blocks] = np.arange(first, self._next_slot)
        opened = np.arange(-(-first // span) * span, -(-self._next_slot // span) * span)
        added = (opened // span << ROW_BITS | opened).tolist()
        edges = np.vstack([self._slots[edges[:2]], edges[2:]])
        for a, b in edges[:2].T.tolist():
            added += self._fill(min(a, b) // span, max(a, b))
        keys = np.sort(np.array(added, np.int64))
        self._keys = np.insert(self._keys, np.searchsorted(self._keys, keys), keys)
        self._edges = np.hstack([self._edges, edges])

    def plan(self, room: Room) -> Plan:
        """The tables, padded. The blocks that were never added solve to zero."""
        span, count = self._span, self.panels - 1
        owners, rows = self._keys >> ROW_BITS, self._keys & (2**ROW_BITS - 1)
        starts = starts_of(owners, count)
        edges = analysis.edges_of(rows, owners, span, *self._edges[:2])
        self._edges = self._edges.take(edges.numbers, axis=1)  # they sort quickly next time
        links = analysis.links_of(starts, rows, owners, span)
        products = int((links.last - links.first).sum())
        self._least_products = self._least_products or products
        self._waste += (products - self._least_products) * span**2 * self._size**3

        present = np.flatnonzero(self._slots >= 0)
        blocks = np.full(room.panels * span, room.blocks, np.int32)
        blocks[self._slots[present]] = present
        levels, depth = self._levels(starts, rows, owners, links, room)
        panels = analysis.built(
            Panels,
            _padded(starts, room.panels + 1, len(rows)),
            _padded(rows, room.tiles),
            _padded(owners, room.tiles),
            np.where(self._slots >= 0, self._slots, len(blocks) - 1).astype(np.int32),
            blocks,
            Edges(
                _padded(edges.starts, room.panels + 1),
                _padded(self._edges[2], room.edges),
                _padded(edges.tiles, room.edges, NOWHERE),
                _padded(edges.columns, room.edges),
                _padded(edges.flipped, room.edges),
            ),
            Links(
                _padded(links.starts, room.panels + 1),
                _padded(np.where(links.heads == len(rows), room.tiles, links.heads), room.tiles),
                _padded(links.first, room.tiles),
                _padded(links.last, room.tiles),
            ),
            levels,
            np.array([count, depth], np.int32),
        )
        unused = np.zeros(room.edges, np.int32)  # only a dense factor reads the ends of the edges
        return analysis.built(Plan, unused, unused, panels, room.blocks, self._size)

    def _fill(self, panel: int, slot: int) -> list[int]:
        """Give a panel a row, and its ancestors what follows from that. Returns the keys of the new tiles."""
        keys: list[int] = []
        rows = {slot}
        while True:
            below, end = self._rows_below(panel), (panel + 1) * self._span
            rows = {row for row in rows if row >= end} - below
            if not rows:
                return keys
            keys += [panel << ROW_BITS | row for row in rows]
            parent = min(below, default=NOWHERE) // self._span
            below |= rows
            if min(rows) // self._span < parent:
                parent, rows = min(rows) // self._span, below
            panel = parent

    def _rows_below(self, panel: int) -> set[int]:
        if panel not in self._below:
            bounds = panel << ROW_BITS | (panel + 1) * self._span, panel + 1 << ROW_BITS
            start, stop = self._keys.searchsorted(bounds)
            self._below[panel] = set((self._keys[start:stop] & (2**ROW_BITS - 1)).tolist())
        return self._below[panel]

    def _levels(
        self, starts: np.ndarray, rows: np.ndarray, owners: np.ndarray, links: Links, room: Room
    ) -> tuple[Levels, int]:
        """The schedule by levels and their number, or an empty one where the panels are taken in turn."""
        if jax.default_backend() == "cpu" and self._size <= LARGEST_BLOCK:
            return Levels(*[np.zeros(1, np.int32)] * 7), 0  # type: ignore[arg-type]
        heights = [0] * (len(starts) - 1)
        children = np.flatnonzero(np.diff(starts) > self._span)
        parents = rows[starts[children] + self._span] // self._span
        for child, parent in zip(children.tolist(), parents.tolist(), strict=True):
            heights[parent] = max(heights[parent], heights[child] + 1)
        own = analysis.levels_of(np.array(heights), owners, links)
        return Levels(
            _padded(own.panels, room.panels),
            _padded(own.panel_starts, room.panels + 1),
            _padded(own.tiles, room.tiles),
            _padded(own.tile_starts, room.panels + 1),
            _padded(own.links, room.tiles),
            _padded(own.products, room.tiles + 1, NOWHERE),
            _padded(own.product_starts, room.panels + 1),
        ), max(heights) + 1


def _padded(table: np.ndarray | jax.Array, length: int, filler: int = 0) -> jax.Array:
    result = np.full((length, *table.shape[1:]), filler, np.int32)
    result[: len(table)] = table
    return result  # type: ignore[return-value]
