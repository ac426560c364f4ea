"""The sweeps in a plan for marginalisation. Runs on the host.

A large part is first thinned by `Sweep`s. A sweep is one scan over a front of fixed width, which walks
subtrees of the elimination tree: variables take a free column when they are first seen, and give it back once
they are eliminated. Each sweep is twice as wide as the last, and takes the subtrees that fit it. So the many
small fronts near the leaves do not pay for the few large ones near the root.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from jaxinf.graph.front_tables import Budget, Element, Part, Sweep, Tables, Variables
from jaxinf.linalg.sparse.elimination import minimum_degree, patterns

FIRST_WIDTH = 96
FULLEST = 2 / 3  # of the columns may wait for later steps, so that each step eliminates many


class Forest:
    """The elimination trees of the large parts. A vertex is a place in the order of elimination."""

    def __init__(self, parts: list[Part], variables: Variables) -> None:
        self.variables, self.parts = variables, parts
        self.nodes = _ordered(parts)
        count, part_of = len(self.nodes), {node: part for part in parts for node in part.removed}
        self.owners = [part_of[node] for node in self.nodes]
        everyone = self.nodes + sorted(set().union(*(part.neighbours for part in parts)))
        vertex = {node: place for place, node in enumerate(everyone)}

        # An element waits at the first of its variables to be eliminated.
        self.waiting: list[list[Element]] = [[] for _ in range(count)]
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
            Budget().spend(1, self.borders[-1], self.borders[-1], 0)
        for part in parts:
            part.elements = []

    def sweeps(self, source: int, budget: Budget) -> Iterator[Sweep]:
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

    def _sweep(self, subtrees: list[list[int]], width: int, source: int, budget: Budget) -> Sweep:
        variables, tables = self.variables, Tables(self.variables, width)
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
            home.append(Element(source, member, most + 1, list(places), most))
        columns[:, -1] = width
        is_removed = np.zeros((len(removed), width + 1), bool)
        for step, own in enumerate(removed):
            is_removed[step, own] = True
        ends = np.array([*starts[1:], len(removed)], np.int32) - 1
        is_start = np.isin(np.arange(len(removed)), starts)
        return Sweep(tables.assembly(len(removed), height), is_start, is_removed, ends, columns)


def _ordered(parts: list[Part]) -> list[int]:
    """The removed variables, by minimum degree among themselves."""
    nodes = sorted(set().union(*(part.removed for part in parts)))
    number = {node: place for place, node in enumerate(nodes)}
    pairs: set[tuple[int, int]] = set()
    for element in itertools.chain.from_iterable(part.elements for part in parts):
        pairs.update(itertools.combinations(sorted({number[n] for n in element.nodes if n in number}), 2))
    ends = np.array(sorted(pairs), np.int64).reshape(-1, 2)
    return [nodes[place] for place in np.argsort(minimum_degree(len(nodes), ends[:, 1], ends[:, 0]))]
