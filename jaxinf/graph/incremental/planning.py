"""The elimination of a graph with spare room, kept up to date as variables and factors arrive."""

import itertools
import math

import numpy as np

from jaxinf.graph.elimination import Elimination
from jaxinf.graph.incremental.groups import Group
from jaxinf.graph.topology import Kind
from jaxinf.linalg.sparse import GrowingPattern, Room
from jaxinf.linalg.sparse.analysis import span_for

TILES = 1.5  # for each coordinate, of at least three to a variable: the room that a factor has at first
PANELS = 1.6  # times as many as would hold the variables, since some are short
HEADROOM = 1.5  # for fill, which grows faster than the graph
EARLY = 0.1  # of the usual room: a graph that needs less says too little about its future fill
FULL = 0.9  # of the room: a fresh order that needs more would have to be renewed all the time
MANY = 0.25  # of the graph: it is quicker to order it afresh than to add so many edges


class Planner:
    """Keeps the order of elimination for as long as that is cheaper than finding another."""

    def __init__(self) -> None:
        self.room = Room(0, 0, 0, 0)
        self.forget()

    def forget(self) -> None:
        """Start afresh next time."""
        self._pattern: GrowingPattern | None = None
        self._shapes: object = None
        self._seen: list[int] = []

    def elimination(self, kinds: tuple[Kind, ...], counts: list[int], groups: list[Group]) -> Elimination:
        """For stacks of variables of which `counts` are used."""
        rows = [group.rows for group in groups if group.rows is not None]
        shapes, used = (kinds, [own.capacity for own in rows]), counts + [own.used for own in rows]
        pattern = self._pattern if shapes == self._shapes else None
        if pattern is None or pattern.is_stale or sum(used) - sum(self._seen) > MANY * sum(used):
            pattern = self._ordered(kinds, used, groups)
        else:
            pattern.extend(*_arrivals(kinds, groups, self._seen, used))
            if pattern.tiles > self.room.tiles or pattern.panels > self.room.panels:
                pattern = self._ordered(kinds, used, groups)
        self._pattern, self._shapes, self._seen = pattern, shapes, used
        return Elimination(pattern.plan(self.room), None, None, None, kinds)

    def _ordered(self, kinds: tuple[Kind, ...], used: list[int], groups: list[Group]) -> GrowingPattern:
        """A fresh pattern, and room for it."""
        count, size = sum(kind.length for kind in kinds), max(kind.tangent_size for kind in kinds)
        blocks, edges = _arrivals(kinds, groups, [0] * len(used), used)
        pattern, room = GrowingPattern(count, size, blocks, edges), self.room
        links = sum(math.comb(len(own.form.kinds), 2) * len(own.stored.root) for own in groups)
        fits = pattern.tiles <= FULL * room.tiles and pattern.panels <= FULL * room.panels
        if not fits or room[:2] != (count, links):
            # The usual room is the same for all graphs of one capacity, so that they share a program.
            usual = math.ceil(PANELS * count / span_for(size)), math.ceil(TILES * count * max(size, 3))
            scale = HEADROOM * count / len(blocks)
            panels, tiles = (
                least if need <= EARLY * least else max(least, math.ceil(scale * need))
                for need, least in zip((pattern.panels, pattern.tiles), usual, strict=True)
            )
            panels = min(max(panels, room.panels), math.ceil((count + 2) / FULL))
            self.room = Room(count, links, panels, max(tiles, room.tiles))
        return pattern


def _arrivals(
    kinds: tuple[Kind, ...], groups: list[Group], seen: list[int], used: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The blocks and edges between two counts of each kind and group, as `Elimination` numbers them."""
    offsets = dict(
        zip((kind.name for kind in kinds), np.cumsum([0, *(k.length for k in kinds)]), strict=False)
    )
    news = [np.arange(start, stop) for start, stop in zip(seen, used, strict=True)]
    blocks = [offset + new for offset, new in zip(offsets.values(), news, strict=False)]
    edges, place = [np.zeros((3, 0), np.int64)], 0
    for group, new in zip(groups, news[len(kinds) :], strict=True):
        indices = group.stored.indices
        nodes = [offsets[kind] + own[new] for kind, own in zip(group.form.kinds, indices, strict=True)]
        for a, b in itertools.combinations(nodes, 2):
            edges.append(np.array([a, b, place + new])[:, a != b])
            place += len(indices[0])
    return np.concatenate(blocks), np.hstack(edges)
