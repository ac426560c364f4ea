"""The tables that a plan for marginalisation consists of, and the pieces from which they are made."""

import dataclasses
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from jaxinf._core.records import record, static
from jaxinf.graph.topology import Topology
from jaxinf.linalg.sparse.analysis import MAX_ENTRIES, MAX_OPERATIONS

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


class Element(NamedTuple):
    """A few rows of [J r]."""

    source: int
    member: int
    rows: int
    nodes: list[int]  # variables, in the order of the columns
    columns: int  # which may be more than those of the variables


@dataclasses.dataclass
class Part:
    """A connected set of removed variables, with their elements."""

    number: int
    elements: list[Element] = dataclasses.field(default_factory=list)
    removed: set[int] = dataclasses.field(default_factory=set)
    neighbours: set[int] = dataclasses.field(default_factory=set)
    is_anchored: bool = False


class Variables:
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


class Budget:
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


class Tables:
    """An `Assembly` in the making."""

    def __init__(self, variables: Variables, columns: int) -> None:
        self.variables, self.columns = variables, columns
        self.entries: dict[int, list[tuple[int, int, int, list[int]]]] = defaultdict(list)

    def add(self, element: Element, front: int, row: int, places: dict[int, Any]) -> None:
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
