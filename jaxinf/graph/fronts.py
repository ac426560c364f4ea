"""The plan for marginalising part of a graph. Runs on the host.

An *element* is a few rows of [J r]: a factor, a prior, or what an elimination left. A *part* is a connected
set of removed variables with their elements, and ends as one dense *front* that gives one prior. Fronts of
like shape form a `Batch`.

A large part is first thinned by `Sweep`s. A sweep is one scan over a front of fixed width, which walks
subtrees of the elimination tree: variables take a free column when they are first seen, and give it back once
they are eliminated. Each sweep is twice as wide as the last, and takes the subtrees that fit it. So the many
small fronts near the leaves do not pay for the few large ones near the root.
"""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxinf._core.records import record, static
from jaxinf.graph.topology import CACHED_STRUCTURES, Topology, to_device
from jaxinf.linalg.sparse.analysis import MAX_ENTRIES, MAX_OPERATIONS
from jaxinf.linalg.sparse.elimination import minimum_degree, patterns

FIRST_WIDTH = 96
FULLEST = 2 / 3  # of the columns may wait for later steps, so that each step eliminates many
PROJECTION_COST = 40  # operations of a QR factorisation that take as long as projecting one entry


@record
class Assembly:
    """How elements are added into an array of shape (fronts, rows, columns + 1), with r last."""

    # By source: which of its elements, their fronts, their first rows, and their columns. A column past the
    # end is dropped.
    tables: dict[int, tuple[Any, Any, Any, Any]]
    shape: tuple[int, int, int] = static()


@record
class Sweep:
    """One front for each step. What its subtrees leave is the next source."""

    assembly: Assembly
    is_start: Any  # (steps,): of a subtree
    is_removed: Any  # (steps, columns + 1)
    ends: Any  # (subtrees,): the last step
    borders: Any  # (subtrees, most columns left + 1): where these lie, padded with a column past the end


@record
class Batch:
    """One front for each of N parts, with the removed columns first."""

    assembly: Assembly
    neighbours: dict[str, Any]  # (N, count)
    parts: Any  # (N,)
    removed_columns: int = static()
    is_anchored: bool = static()


@record
class Plan:
    """The sources of elements are the stacks of factors, those of priors, and the sweeps."""

    sweeps: list[Sweep]
    batches: list[Batch]
    parts: list[Any]  # for each stack of factors: the part of each, or `part_count` for one that stays
    part_count: int = static()


class _Element(NamedTuple):
    source: int
    member: int
    rows: int
    nodes: list[int]  # variables, in the order of the columns
    columns: int  # which may be more than those of the variables


@dataclasses.dataclass
class _Part:
    number: int
    elements: list[_Element] = dataclasses.field(default_factory=list)
    removed: set[int] = dataclasses.field(default_factory=set)
    neighbours: set[int] = dataclasses.field(default_factory=set)
    is_anchored: bool = False


class _Variables:
    """The variables in one run."""

    def __init__(self, topology: Topology, chosen: Any) -> None:
        self.offsets, self.count = topology.offsets()
        kinds = self.kinds = list(topology.kinds.values())
        self.sizes = np.repeat(
            [kind.tangent_size for kind in kinds], [kind.length for kind in kinds]
        ).tolist()
        self.is_gone, is_fixed = np.zeros((2, self.count), bool)
        for kind, indices in chosen.items():
            self.is_gone[self.offsets[kind] + indices] = True
        for kind, own in topology.fixed.items():
            is_fixed[self.offsets[kind] + np.flatnonzero(own)] = True
        # A fixed variable is conditioned on: its columns are dropped, and it joins nothing.
        self.is_free = self.is_gone & ~is_fixed
        self.dropped = set(np.flatnonzero(self.is_gone & is_fixed).tolist())

    def width(self, nodes: Any) -> int:
        return sum(map(self.sizes.__getitem__, nodes))


class _Budget:
    """Refuses a plan as soon as it has grown too large."""

    def __init__(self) -> None:
        self.entries = self.operations = 0

    def spend(self, fronts: int, rows: int, columns: int, removed: int) -> None:
        self.entries = max(self.entries, fronts * rows * columns)
        self.operations += rows * columns * (2 * fronts * min(rows, columns) + PROJECTION_COST * removed)
        if self.entries > MAX_ENTRIES or self.operations > MAX_OPERATIONS:
            raise ValueError(
                f"removing these variables joins about {columns:,} coordinates in a dense matrix, which is "
                f"too much (the limits are {MAX_ENTRIES:.2g} entries and {MAX_OPERATIONS:.2g} operations): "
                "remove fewer variables, or ones with fewer neighbours, or fix them in place"
            )


class _Tables:
    """An `Assembly` in the making."""

    def __init__(self, variables: _Variables, columns: int) -> None:
        self.variables, self.columns = variables, columns
        self.entries: dict[int, list[tuple[int, int, int, list[int]]]] = defaultdict(list)

    def add(self, element: _Element, front: int, row: int, places: dict[int, Any]) -> None:
        nowhere = self.columns + 1
        columns: list[int] = []
        for node in element.nodes:
            columns += places[node] if node in places else [nowhere] * self.variables.sizes[node]
        columns += [nowhere] * (element.columns - len(columns)) + [self.columns]
        self.entries[element.source].append((element.member, front, row, columns))

    def assembly(self, fronts: int, rows: int) -> Assembly:
        tables: Any = {
            source: tuple(np.array(field, np.int32) for field in zip(*own, strict=True))
            for source, own in self.entries.items()
        }
        return Assembly(tables, (fronts, rows, self.columns + 1))


@functools.lru_cache(CACHED_STRUCTURES)
def plan_for(topology: Topology, chosen: Any, heights: tuple[int, ...]) -> tuple[Plan, list[Any]]:
    """The plan to remove the chosen variables, and the neighbours of each batch on the host.

    `heights` has the rows of an element of each stack of factors and priors, or zero to leave the stack
    alone.
    """
    variables, budget = _Variables(topology, chosen), _Budget()
    parts, owners = _parts(topology, variables, heights)
    large = [part for part in parts if variables.width(part.removed) > FIRST_WIDTH]
    for part in large:
        # No order avoids the prior itself, so one that cannot fit is refused before any is sought.
        columns = variables.width(part.neighbours)
        _Budget().spend(1, min(columns, sum(element.rows for element in part.elements)), columns, 0)
    sweeps = list(_Forest(large, variables).sweeps(len(heights), budget)) if large else []
    groups = defaultdict(list)
    for part in parts:
        groups[_shape_class(part, variables)].append(part)
    batches = [_batch(own, variables, budget) for own in groups.values()]
    plan = Plan(sweeps, batches, owners[: len(topology.slots)], len(parts))
    return to_device(plan), [batch.neighbours for batch in batches]


def _parts(
    topology: Topology, variables: _Variables, heights: tuple[int, ...]
) -> tuple[list[_Part], list[np.ndarray]]:
    """The parts, and for each source the part of each element."""
    from scipy.sparse import coo_array, csgraph  # type: ignore[import-untyped]

    offsets = variables.offsets
    stacks = [np.stack([offsets[kind] + own for kind, own in slots], axis=1) for slots in topology.slots]
    stacks += [np.hstack([offsets[kind] + own for kind, own in p.variables.items()]) for p in topology.priors]
    anchors = [len(slots) == 1 for slots in topology.slots] + [prior.is_anchored for prior in topology.priors]
    used = [
        np.flatnonzero(variables.is_gone[own].any(axis=1) & (k > 0))
        for own, k in zip(stacks, heights, strict=True)
    ]

    # Elements are numbered after the variables, and joined to those that are to be eliminated.
    starts, links = variables.count + np.cumsum([0, *map(len, used)]), []
    for nodes, members, start in zip(stacks, used, starts, strict=False):
        element, slot = np.nonzero(variables.is_free[nodes[members]])
        links.append(np.stack([start + element, nodes[members[element], slot]]))
    ends = np.concatenate(links, axis=1)
    matrix = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), shape=(starts[-1], starts[-1]))
    labels = csgraph.connected_components(matrix, directed=False)[1][variables.count :]
    distinct, labels = np.unique(labels, return_inverse=True)

    parts, owners, free = [_Part(n) for n in range(len(distinct))], [], set(ends[1].tolist())
    for source, (nodes, members) in enumerate(zip(stacks, used, strict=True)):
        own = labels[starts[source] - variables.count :][: len(members)]
        owners.append(np.full(len(nodes), len(parts), np.int32))
        owners[-1][members] = own
        columns = variables.width(nodes[0].tolist())
        for member, joined, label in zip(
            members.tolist(), nodes[members].tolist(), own.tolist(), strict=True
        ):
            parts[label].elements.append(_Element(source, member, heights[source], joined, columns))
            parts[label].neighbours.update(joined)
            parts[label].is_anchored |= anchors[source]
    for part in parts:
        part.is_anchored |= not part.neighbours.isdisjoint(variables.dropped)
        part.removed = part.neighbours & free
        part.neighbours = part.neighbours - part.removed - variables.dropped
    return parts, owners


def _by_kind(nodes: set[int], variables: _Variables) -> dict[str, list[int]]:
    """The nodes of each kind that has any, in order."""
    ordered, result = sorted(nodes), {}
    for kind in variables.kinds:
        start = variables.offsets[kind.name]
        if own := [node for node in ordered if start <= node < start + kind.length]:
            result[kind.name] = own
    return result


def _shape_class(part: _Part, variables: _Variables) -> Any:
    """Parts of one class are padded to one shape. There are few, since each is compiled by itself."""
    counts = [
        (kind, ((len(own) - 1) | 1).bit_length())
        for kind, own in _by_kind(part.neighbours, variables).items()
    ]
    entries = sum(element.rows for element in part.elements) * variables.width(part.removed | part.neighbours)
    return part.is_anchored, tuple(counts), max(entries.bit_length() // 4, 2)


def _batch(parts: list[_Part], variables: _Variables, budget: _Budget) -> Batch:
    sizes, neighbours = variables.sizes, [_by_kind(part.neighbours, variables) for part in parts]
    counts = {kind: max(len(own[kind]) for own in neighbours) for kind in neighbours[0]}
    removed = max(variables.width(part.removed) for part in parts)
    columns = removed + sum(count * sizes[neighbours[0][kind][0]] for kind, count in counts.items())
    rows = max(sum(element.rows for element in part.elements) for part in parts)
    budget.spend(len(parts), rows, columns, len(parts) * removed)

    tables = _Tables(variables, columns)
    for front, (part, own) in enumerate(zip(parts, neighbours, strict=True)):
        places, start = {}, 0
        for node in sorted(part.removed):
            places[node], start = range(start, start + sizes[node]), start + sizes[node]
        start = removed
        for kind, count in counts.items():
            size = sizes[own[kind][0]]
            places |= {
                node: range(start + i * size, start + (i + 1) * size) for i, node in enumerate(own[kind])
            }
            start += count * size
        row = 0
        for element in part.elements:
            tables.add(element, front, row, places)
            row += element.rows
    indices = {
        kind: np.array([own[kind] + own[kind][:1] * (count - len(own[kind])) for own in neighbours], np.int32)
        - variables.offsets[kind]
        for kind, count in counts.items()
    }
    numbers = np.array([part.number for part in parts], np.int32)
    return Batch(tables.assembly(len(parts), rows), indices, numbers, removed, parts[0].is_anchored)


class _Forest:
    """The elimination trees of the large parts. A vertex is a place in the order of elimination."""

    def __init__(self, parts: list[_Part], variables: _Variables) -> None:
        self.variables, self.parts = variables, parts
        self.nodes = _ordered(parts)
        count, part_of = len(self.nodes), {node: part for part in parts for node in part.removed}
        self.owners = [part_of[node] for node in self.nodes]
        everyone = self.nodes + sorted(set().union(*(part.neighbours for part in parts)))
        vertex = {node: place for place, node in enumerate(everyone)}

        # An element waits at the first of its variables to be eliminated.
        self.waiting: list[list[_Element]] = [[] for _ in range(count)]
        edges = []
        for element in itertools.chain.from_iterable(part.elements for part in parts):
            own = [vertex[node] for node in element.nodes if node in vertex]
            self.waiting[first := min(own)].append(element)
            edges += [(first, other) for other in own]
        sizes = [variables.sizes[node] for node in everyone]
        self.parents, self.borders = [], []
        for below, parent in itertools.islice(patterns(len(everyone), 1, *np.array(edges).T), count):
            self.parents.append(parent if parent < count else -1)
            self.borders.append(sum(map(sizes.__getitem__, below)))
            _Budget().spend(1, self.borders[-1], self.borders[-1], 0)
        for part in parts:
            part.elements = []

    def sweeps(self, source: int, budget: _Budget) -> Iterator[Sweep]:
        """Thin the parts until what is left of each suits one front."""
        alive, width = list(range(len(self.nodes))), FIRST_WIDTH
        while alive:
            if subtrees := self._subtrees(alive, int(FULLEST * width)):
                yield self._sweep(subtrees, width, source, budget)
                source += 1
            is_small = {part.number: self.variables.width(part.removed) <= 2 * width for part in self.parts}
            left = [v for v in alive if self.nodes[v] in self.owners[v].removed]
            for v in left:
                if is_small[self.owners[v].number]:
                    self.owners[v].elements += self.waiting[v]
            alive, width = [v for v in left if not is_small[self.owners[v].number]], 2 * width

    def _subtrees(self, alive: list[int], room: int) -> list[list[int]]:
        """The largest subtrees that can be walked within `room` columns, with children before parents."""
        children: dict[int, list[int]] = defaultdict(list)
        needs: dict[int, int] = {}
        rows: dict[int, int] = {}
        for v in alive:
            children[v].sort(key=lambda child: -needs[child])
            own = self.borders[v] + self.variables.sizes[self.nodes[v]]
            needs[v], held = own, 0
            for child in children[v]:
                needs[v], held = max(needs[v], needs[child] + held), min(held + self.borders[child], own)
            rows[v] = sum(element.rows for element in self.waiting[v]) + sum(rows[c] for c in children[v])
            children[self.parents[v]].append(v)
        result = []
        for v in alive:
            # A subtree with few rows would leave more than it had.
            if needs[v] <= room < min(rows[v], needs.get(self.parents[v], room + 1)):
                descent, stack = [], [v]
                while stack:
                    descent.append(stack.pop())
                    stack += children[descent[-1]]
                result.append(descent[::-1])
        return result

    def _sweep(self, subtrees: list[list[int]], width: int, source: int, budget: _Budget) -> Sweep:
        variables, tables = self.variables, _Tables(self.variables, width)
        height = max(width, *(element.rows for own in subtrees for v in own for element in self.waiting[v]))
        removed: list[list[int]] = []  # the columns that each step eliminates
        starts, borders = [], []
        for subtree in subtrees:
            starts.append(len(removed))
            removed.append([])
            places: dict[int, list[int]] = {}
            free, row = list(range(width)), 0
            for v in subtree:
                for element in self.waiting[v]:
                    new = sorted(set(element.nodes) - variables.dropped - places.keys())
                    if variables.width(new) > len(free) or row + element.rows > height:
                        free, row = free + removed[-1], 0
                        removed.append([])
                    places |= {node: [free.pop() for _ in range(variables.sizes[node])] for node in new}
                    tables.add(element, len(removed) - 1, row, places)
                    row += element.rows
                removed[-1] += places.pop(self.nodes[v])
                self.owners[v].removed.remove(self.nodes[v])
            borders.append(places)
        budget.spend(len(removed), height + width, width, sum(map(len, removed)))

        most = max(map(variables.width, borders))
        columns = np.full((len(subtrees), most + 1), width + 1, np.int32)
        for member, (subtree, places) in enumerate(zip(subtrees, borders, strict=True)):
            columns[member, : variables.width(places)] = [*itertools.chain.from_iterable(places.values())]
            parent = self.parents[subtree[-1]]
            home = self.owners[subtree[-1]].elements if parent < 0 else self.waiting[parent]
            home.append(_Element(source, member, most + 1, list(places), most))
        columns[:, -1] = width
        is_removed = np.zeros((len(removed), width + 1), bool)
        for step, own in enumerate(removed):
            is_removed[step, own] = True
        ends = np.array([*starts[1:], len(removed)], np.int32) - 1
        is_start = np.isin(np.arange(len(removed)), starts)
        return Sweep(tables.assembly(len(removed), height), is_start, is_removed, ends, columns)


def _ordered(parts: list[_Part]) -> list[int]:
    """The removed variables, by minimum degree among themselves."""
    nodes = sorted(set().union(*(part.removed for part in parts)))
    number = {node: place for place, node in enumerate(nodes)}
    pairs: set[tuple[int, int]] = set()
    for element in itertools.chain.from_iterable(part.elements for part in parts):
        pairs.update(itertools.combinations(sorted({number[n] for n in element.nodes if n in number}), 2))
    ends = np.array(sorted(pairs), np.int64).reshape(-1, 2)
    return [nodes[place] for place in np.argsort(minimum_degree(len(nodes), ends[:, 1], ends[:, 0]))]
