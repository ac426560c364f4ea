"""Which variables the factors join: checked and analysed on the host, once for each structure."""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxinf._core.arguments import as_array
from jaxinf._core.manifold import Manifold
from jaxinf.graph.indices import Indices, within
from jaxinf.graph.model import Factor, Graph, MarginalPrior

CACHED_STRUCTURES = 16
MOST_PARTS_NAMED = 6


class Kind(NamedTuple):
    """A stack of variables."""

    name: str
    length: int
    tangent_size: int


class PriorStructure(NamedTuple):
    """Where a stack of `MarginalPrior`s lies."""

    name: Any
    variables: Any  # for each kind, indices of shape (N, count)
    size: int
    is_anchored: bool


class Topology:
    """The structure of a graph with its values. Kinds are in sorted order, as JAX lays out a dict."""

    def __init__(
        self,
        kinds: tuple[Kind, ...],
        slots: tuple[tuple[Any, Indices], ...],
        fixed: Indices,
        priors: tuple[PriorStructure, ...] = (),
    ) -> None:
        self.kinds = {kind.name: kind for kind in kinds}
        self.names = [name for name, _ in slots]
        self.slots = [
            [
                (kind, self.checked(kind, indices, f"factors[{name!r}]"))
                for (_, kind), indices in variables.items()
            ]
            for name, variables in slots
        ]
        self.fixed = {
            kind: np.isin(np.arange(self.kinds[kind].length), chosen)
            for kind, chosen in (
                (kind, self.checked(kind, indices, "fixed")) for kind, indices in fixed.items()
            )
        }
        self.repeats = [
            any(a == b and bool(np.any(i == j)) for (a, i), (b, j) in itertools.combinations(own, 2))
            for own in self.slots
        ]
        self.priors = [prior._replace(variables=self._variables_of(prior)) for prior in priors]

    def _variables_of(self, prior: PriorStructure) -> dict[str, np.ndarray]:
        if not prior.variables:  # It is a constant, and any variable stands in with columns of zeros.
            names = [name for name, kind in self.kinds.items() if kind.length]
            if not names:
                raise ValueError("values holds no variables: expected at least one")
            return {names[0]: np.zeros((prior.size, 1), np.int32)}
        return {
            kind: self.checked(kind, indices.ravel(), f"factors[{prior.name!r}]").reshape(indices.shape)
            for kind, indices in prior.variables.items()
        }

    def checked(self, kind: str, indices: np.ndarray, name: str) -> np.ndarray:
        """The indices as they address a stack. Raises `ValueError` if they do not."""
        if kind not in self.kinds:
            raise ValueError(f"{name} refers to the kind {kind!r}, but values has only {list(self.kinds)}")
        return within(indices, self.kinds[kind].length, name, kind)

    def offsets(self, without: str | None = None) -> tuple[dict[str, int], int]:
        """Where each kind begins when the variables are numbered in one run, and how many there are."""
        kinds = [kind for kind in self.kinds.values() if kind.name != without]
        starts = np.cumsum([0] + [kind.length for kind in kinds]).tolist()
        return {kind.name: start for kind, start in zip(kinds, starts, strict=False)}, starts[-1]

    @functools.cached_property
    def on_device(self) -> tuple[list[list[jax.Array]], dict[str, jax.Array]]:
        """The indices of each factor's variables, and the masks of the fixed ones."""
        return to_device(([[indices for _, indices in slots] for slots in self.slots], self.fixed))

    @functools.cached_property
    def priors_on_device(self) -> list[dict[str, jax.Array]]:
        """The indices of each prior's variables."""
        return to_device([prior.variables for prior in self.priors])

    @functools.cached_property
    def roles(self) -> tuple[jax.Array, jax.Array]:
        """For each coordinate: whether its variable has a factor to itself; whether it may be a landmark.

        No factor joins a landmark to another of its kind.
        """
        has_prior = {name: np.zeros(kind.length, bool) for name, kind in self.kinds.items()}
        is_landmark = {name: np.ones(kind.length, bool) for name, kind in self.kinds.items()}
        for slots in self.slots:
            kinds = [kind for kind, _ in slots]
            for kind, indices in slots:
                has_prior[kind][indices] |= len(slots) == 1
                is_landmark[kind][indices] &= kinds.count(kind) == 1
        for prior in self.priors:
            is_single = sum(indices.shape[1] for indices in prior.variables.values()) == 1
            for kind, indices in prior.variables.items():
                has_prior[kind][indices] |= is_single and prior.is_anchored
                is_landmark[kind][indices] &= indices.shape[1] == 1

        def by_coordinate(role: dict[str, np.ndarray]) -> np.ndarray:
            return np.concatenate([role[name].repeat(kind.tangent_size) for name, kind in self.kinds.items()])

        return to_device((by_coordinate(has_prior), by_coordinate(is_landmark)))

    @functools.cached_property
    def loose_parts(self) -> list[dict[str, np.ndarray]]:
        """The connected parts that no fixed variable or factor on one variable holds, largest first."""
        from scipy.sparse import coo_array, csgraph  # type: ignore[import-untyped]

        offsets, count = self.offsets()
        links = [np.zeros((2, 0), np.int64)]
        for slots in self.slots:
            nodes = [offsets[kind] + indices for kind, indices in slots]
            # Node `count` stands for the ground.
            links += [np.stack([nodes[0], other]) for other in nodes[1:] or [np.full_like(nodes[0], count)]]
        for prior in self.priors:
            members = np.hstack([offsets[kind] + indices for kind, indices in prior.variables.items()])
            hubs = np.broadcast_to(count if prior.is_anchored else members[:, :1], members.shape)
            links.append(np.stack([members.ravel(), hubs.ravel()]))
        for kind, is_fixed in self.fixed.items():
            held = offsets[kind] + np.flatnonzero(is_fixed)
            links.append(np.stack([held, np.full_like(held, count)]))
        ends = np.concatenate(links, axis=1)
        matrix = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), shape=(count + 1, count + 1))
        _, labels = csgraph.connected_components(matrix, directed=False)
        sizes = np.bincount(labels)
        loose = [label for label in np.argsort(-sizes, kind="stable") if label != labels[count]]
        self.part_count = len(loose) + int(sizes[labels[count]] > 1)
        return [
            {
                name: found
                for name, kind in self.kinds.items()
                if len(found := np.flatnonzero(labels[offsets[name] :][: kind.length] == label))
            }
            for label in loose[:MOST_PARTS_NAMED]
        ]

    def expect_connected(self) -> None:
        """Raise `ValueError` if some variables could be moved at no cost against the rest.

        A graph that is in one piece may move as a whole: that is gauge freedom, and harmless.
        """
        parts = self.loose_parts
        if not parts or self.part_count == 1:
            return
        has_ground = any(len(slots) == 1 for slots in self.slots) or any(map(np.any, self.fixed.values()))
        has_ground |= any(prior.is_anchored for prior in self.priors)
        names = "; ".join(map(described, parts if has_ground else parts[1:]))
        raise ValueError(
            f"nothing ties these variables to the rest of the graph: {names}. Add factors or fix one "
            "variable of each part, or pass allow_disconnected=True to leave each part where it settles"
        )


def described(part: dict[str, np.ndarray]) -> str:
    """The variables of a loose part, for a message."""

    def listed(kind: str, indices: np.ndarray) -> str:
        return f"{kind}[{', '.join(map(str, indices[:5]))}{', …' if len(indices) > 5 else ''}]"

    count = sum(map(len, part.values()))
    names = " and ".join(listed(kind, indices) for kind, indices in part.items())
    return f"{names}, which is unconstrained" if count == 1 else f"{names}, a disconnected part of {count}"


def to_device(tree: Any) -> Any:
    """Index tables as device arrays that may be cached, even while a caller is being traced."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(tree)


def topology_of(graph: Graph, values: Any) -> tuple[Topology, dict[str, Any]]:
    """The structure, and the values as a dict of manifolds and arrays."""
    if not isinstance(graph, Graph):
        raise ValueError(f"graph is of type {type(graph).__name__}: expected a Graph")
    if not isinstance(values, Mapping) or not all(isinstance(kind, str) for kind in values):
        raise ValueError("values must be a dict from each kind of variable, such as 'poses', to its stack")
    stacks = {
        kind: stack if isinstance(stack, Manifold) else as_array(stack, f"values[{kind!r}]")
        for kind, stack in sorted(values.items())
    }
    present = [(name, factor) for name, factor in graph.factors.items() if factor.size]
    slots = tuple((name, factor.variables) for name, factor in present if isinstance(factor, Factor))
    priors = tuple(
        PriorStructure(name, prior.variables, prior.size, prior.is_anchored and bool(prior.variables))
        for name, prior in present
        if isinstance(prior, MarginalPrior)
    )
    if not present:
        raise ValueError("graph has no factors: expected at least one")
    return _cached(tuple(kind_of(*item) for item in stacks.items()), slots, graph.fixed, priors), stacks


_cached = functools.lru_cache(CACHED_STRUCTURES)(Topology)


def kind_of(name: str, stack: Any) -> Kind:
    """The description of a stack of variables."""
    is_manifold = isinstance(stack, Manifold)
    if not stack.shape or (is_manifold and len(stack.shape) > 1):
        raise ValueError(
            f"values[{name!r}] has shape {stack.shape}: expected variables stacked along one first axis"
        )
    return Kind(name, stack.shape[0], stack.tangent_size if is_manifold else math.prod(stack.shape[1:]))
