"""The plan for marginalising part of a graph. Runs on the host.

An *element* is a few rows of [J r]: a factor, a prior, or what an elimination left. A *part* is a connected
set of removed variables with their elements, and ends as one dense *front* that gives one prior. Fronts of
like shape form a `Batch`. A large part is first thinned by sweeps.
"""

import functools
from collections import defaultdict
from typing import Any

import numpy as np

from jaxinf.graph.front_tables import Batch, Budget, Element, Part, Plan, Tables, Variables
from jaxinf.graph.sweeps import FIRST_WIDTH, Forest
from jaxinf.graph.topology import CACHED_STRUCTURES, Topology, to_device


@functools.lru_cache(CACHED_STRUCTURES)
def plan_for(topology: Topology, chosen: Any, heights: tuple[int, ...]) -> tuple[Plan, list[Any]]:
    """The plan to remove the chosen variables, and the neighbours of each batch on the host.

    `heights` has the rows of an element of each stack of factors and priors, or zero to leave the stack
    alone.
    """
    variables, budget = Variables(topology, chosen), Budget()
    parts, owners = _parts(topology, variables, heights)
    large = [part for part in parts if variables.width(part.removed) > FIRST_WIDTH]
    for part in large:
        # No order avoids the prior itself, so one that cannot fit is refused before any is sought.
        columns = variables.width(part.neighbours)
        Budget().spend(1, min(columns, sum(element.rows for element in part.elements)), columns, 0)
    sweeps = list(Forest(large, variables).sweeps(len(heights), budget)) if large else []
    groups = defaultdict(list)
    for part in parts:
        groups[_shape_class(part, variables)].append(part)
    batches = [_batch(own, variables, budget) for own in groups.values()]
    plan = Plan(sweeps, batches, owners[: len(topology.slots)], len(parts))
    return to_device(plan), [batch.neighbours for batch in batches]


def _parts(
    topology: Topology, variables: Variables, heights: tuple[int, ...]
) -> tuple[list[Part], list[np.ndarray]]:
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

    parts, owners, free = [Part(n) for n in range(len(distinct))], [], set(ends[1].tolist())
    for source, (nodes, members) in enumerate(zip(stacks, used, strict=True)):
        own = labels[starts[source] - variables.count :][: len(members)]
        owners.append(np.full(len(nodes), len(parts), np.int32))
        owners[-1][members] = own
        columns = variables.width(nodes[0].tolist())
        for member, joined, label in zip(
            members.tolist(), nodes[members].tolist(), own.tolist(), strict=True
        ):
            parts[label].elements.append(Element(source, member, heights[source], joined, columns))
            parts[label].neighbours.update(joined)
            parts[label].is_anchored |= anchors[source]
    for part in parts:
        part.is_anchored |= not part.neighbours.isdisjoint(variables.dropped)
        part.removed = part.neighbours & free
        part.neighbours = part.neighbours - part.removed - variables.dropped
    return parts, owners


def _by_kind(nodes: set[int], variables: Variables) -> dict[str, list[int]]:
    """The nodes of each kind that has any, in order."""
    ordered, result = sorted(nodes), {}
    for kind in variables.kinds:
        start = variables.offsets[kind.name]
        if own := [node for node in ordered if start <= node < start + kind.length]:
            result[kind.name] = own
    return result


def _shape_class(part: Part, variables: Variables) -> Any:
    """Parts of one class are padded to one shape. There are few, since each is compiled by itself."""
    counts = [
        (kind, ((len(own) - 1) | 1).bit_length())
        for kind, own in _by_kind(part.neighbours, variables).items()
    ]
    entries = sum(element.rows for element in part.elements) * variables.width(part.removed | part.neighbours)
    return part.is_anchored, tuple(counts), max(entries.bit_length() // 4, 2)


def _batch(parts: list[Part], variables: Variables, budget: Budget) -> Batch:
    sizes, neighbours = variables.sizes, [_by_kind(part.neighbours, variables) for part in parts]
    counts = {kind: max(len(own[kind]) for own in neighbours) for kind in neighbours[0]}
    removed = max(variables.width(part.removed) for part in parts)
    columns = removed + sum(count * sizes[neighbours[0][kind][0]] for kind, count in counts.items())
    rows = max(sum(element.rows for element in part.elements) for part in parts)
    budget.spend(len(parts), rows, columns, len(parts) * removed)

    tables = Tables(variables, columns)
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
