"""A start for a pose graph, from two linear problems.

They are solved on the host: SciPy has answered long before a program for them would have compiled.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxinf._core.arguments import float_dtype
from jaxinf._core.manifold import Manifold
from jaxinf.graph.model import Factor, Graph, MarginalPrior
from jaxinf.graph.on_host import information_of, joined_poses, split_poses
from jaxinf.graph.topology import topology_of
from jaxinf.lie import SE2, SE3, errors

RELATIVE = errors.between_error, errors.g2o_between_error
SIGHTINGS = errors.point_error, errors.bearing_range_error
WORLD = 0  # The node that a prior measures from.


def initialize(graph: Graph, values: Mapping[str, Any]) -> dict[str, Any]:
    """The chordal start of a graph of `SE2` or `SE3` poses, or the given values if their cost is no higher.

    Rotation matrices are fitted as if they were any matrices, and then projected onto the rotations. Given
    those, the positions of poses and of point landmarks are a linear problem too. It uses the `between`,
    `prior`, `point` and `bearing_range` factors that are not masked, with their weights but not their losses.
    Fixed variables keep their values, and so does the first variable of each part that nothing else holds.
    So do the variables of a `MarginalPrior`, which is valid only near where they are.

    It runs on the host, so call it outside of `jit`, `vmap` and `grad`. A solution has no derivative with
    respect to its start.

    Args:
        graph: The factors.
        values: A dict from each kind of variable to its stack. The result is a dict like it.

    Example:
        >>> import math
        >>> import jaxinf as ji
        >>> sides = ji.lie.SE2([[1, 0, math.pi / 2]] * 4)
        >>> square = ji.graph.Graph([ji.graph.between("poses", [0, 1, 2, 3], [1, 2, 3, 0], sides)])
        >>> start = ji.graph.initialize(square, {"poses": ji.lie.SE2.identity(4)})
        >>> print(start["poses"].parameters[2, :2].round(3))
        [1. 1.]

    Reference:
        Carlone, Tron, Daniilidis and Dellaert, Initialization techniques for 3D SLAM, 2015.
    """
    _, stacks = topology_of(graph, values)
    groups = [group for group in (SE2, SE3) if any(isinstance(stack, group) for stack in stacks.values())]
    if not groups:
        return dict(values)
    given_cost = graph.cost(stacks)
    if isinstance(given_cost, jax.core.Tracer):
        raise ValueError("initialize runs on the host: call it outside of jit, vmap and grad")
    start = dict(stacks)
    for group in groups:
        start |= _chordal(_with_priors_as_fixed(graph), stacks, group)
    cost = float(graph.cost(start))
    return start if np.isfinite(cost) and not float(given_cost) <= cost else dict(values)


def _with_priors_as_fixed(graph: Graph) -> Graph:
    fixed = dict(graph.fixed)
    for prior in graph.factors.values():
        if isinstance(prior, MarginalPrior):
            fixed |= {kind: np.union1d(fixed.get(kind, own), own) for kind, own in prior.variables.items()}
    return Graph({name: own for name, own in graph.factors.items() if isinstance(own, Factor)}, fixed)


class _Nodes(NamedTuple):
    """Poses and points in one numbering. A point has a rotation that nothing uses."""

    rotations: np.ndarray
    positions: np.ndarray
    is_fixed: np.ndarray


class _Links(NamedTuple):
    """Measurements of the second node in the frame of the first, with a weight for each half."""

    first: np.ndarray
    second: np.ndarray
    turns: np.ndarray
    shifts: np.ndarray
    turn_weights: np.ndarray
    shift_weights: np.ndarray

    def where(self, condition: np.ndarray) -> "_Links":
        return _Links(*(field[condition] for field in self))


def _chordal(graph: Graph, stacks: dict[str, Any], group: type[SE2] | type[SE3]) -> dict[str, Any]:
    """New stacks for the poses of one group, and for the points that they see."""
    kinds = [kind for kind, stack in stacks.items() if isinstance(stack, group)]
    seen = {f.kinds[1] for f in graph.factors.values() if f.residual in SIGHTINGS and f.kinds[0] in kinds}
    kinds += [kind for kind, stack in stacks.items() if kind in seen and not isinstance(stack, Manifold)]
    bounds = np.cumsum([WORLD + 1] + [len(stacks[kind]) for kind in kinds])
    numbers = {kind: np.arange(bounds[i], bounds[i + 1]) for i, kind in enumerate(kinds)}
    nodes = _nodes(graph, stacks, numbers, group.dimension)
    found = list(_links(graph, stacks, numbers, group.dimension))
    if not found:
        return {}
    links = _Links(*map(np.concatenate, zip(*found, strict=True)))
    rotations = _rotations(nodes, links.where(links.turn_weights > 0))
    positions = _positions(nodes, rotations, links.where(links.shift_weights > 0))

    def rebuilt(given: Any, own: np.ndarray) -> Any:
        if isinstance(given, group):
            return type(given)(merged(given.parameters, joined_poses(rotations[own], positions[own]), own))
        return merged(given, positions[own], own)

    def merged(given: Any, rows: np.ndarray, own: np.ndarray) -> Any:
        dtype = given.dtype if given.dtype in (np.float32, np.float64) else float_dtype(given)
        return np.where(nodes.is_fixed[own, None], _rows(given), rows).astype(dtype)

    return {kind: rebuilt(stacks[kind], own) for kind, own in numbers.items()}


def _nodes(graph: Graph, stacks: dict[str, Any], numbers: dict[str, np.ndarray], size: int) -> _Nodes:
    count = 1 + sum(map(len, numbers.values()))
    nodes = _Nodes(np.tile(np.eye(size), (count, 1, 1)), np.zeros((count, size)), np.arange(count) == WORLD)
    for kind, own in numbers.items():
        rows = _rows(stacks[kind])
        if isinstance(stacks[kind], Manifold):
            with np.errstate(all="ignore"):
                rotations, rows = split_poses(rows)
            is_usable = np.isfinite(rotations).all(axis=(1, 2))
            nodes.rotations[own[is_usable]] = rotations[is_usable]
        nodes.positions[own] = np.where(np.isfinite(rows), rows, 0)
        nodes.is_fixed[own[graph.fixed.get(kind, [])]] = True
    return nodes


def _links(
    graph: Graph, stacks: dict[str, Any], numbers: dict[str, np.ndarray], size: int
) -> Iterator[_Links]:
    for name, factor in graph.factors.items():
        is_pose = isinstance(stacks.get(factor.kinds[-1]), Manifold)
        known = errors.prior_error, *(RELATIVE if is_pose else SIGHTINGS)
        if factor.residual not in known or not factor.size or not numbers.keys() >= set(factor.kinds):
            continue
        ends = [numbers[kind][indices] for kind, indices in zip(factor.kinds, factor.indices, strict=True)]
        # What is masked or has no weight may hold anything.
        with np.errstate(all="ignore"):
            halves = _measurements(factor, f"the weights of factors[{name!r}]", is_pose, size)
        links = _Links(ends[0] if len(ends) > 1 else np.full(factor.size, WORLD), ends[-1], *halves)
        counts = (links.first != links.second) & np.asarray(True if factor.mask is None else factor.mask)
        yield links.where(counts)


def _measurements(factor: Factor, name: str, is_pose: bool, size: int) -> tuple[np.ndarray, ...]:
    """The last four fields of `_Links`. One weight for all directions keeps the coordinates apart."""
    measured = _rows(factor.data)
    shape = factor.size, size * (size + 1) // 2 if is_pose else size
    diagonals = np.diagonal(information_of(factor.weights, shape, name), axis1=1, axis2=2)
    shifts, shift_weights = measured, diagonals[:, :size].mean(axis=1)
    turns, turn_weights = np.zeros((factor.size, size, size)), np.zeros(factor.size)
    if is_pose:
        (turns, shifts), turn_weights = split_poses(measured), diagonals[:, size:].mean(axis=1)
    elif factor.residual is errors.bearing_range_error:
        bearings, ranges = measured.T
        shifts = np.column_stack([ranges * np.cos(bearings), ranges * np.sin(bearings)])
        shift_weights = np.minimum(diagonals[:, 0] / ranges**2, diagonals[:, 1])
    return (
        turns,
        shifts,
        np.where(np.isfinite(turns).all(axis=(1, 2)), turn_weights, 0),
        np.where(np.isfinite(shifts).all(axis=1), shift_weights, 0),
    )


def _rotations(nodes: _Nodes, links: _Links) -> np.ndarray:
    """Fit Rⱼᵀ = Zᵀ Rᵢᵀ, then take the nearest rotations."""
    offsets = np.zeros_like(links.turns)
    relaxed = _fit(nodes.rotations.mT, nodes.is_fixed, links, links.turns.mT, offsets, links.turn_weights)
    left, _, right = np.linalg.svd(relaxed.mT)
    left[:, :, -1] *= np.sign(np.linalg.det(left @ right))[:, None]
    return left @ right


def _positions(nodes: _Nodes, rotations: np.ndarray, links: _Links) -> np.ndarray:
    """Fit tⱼ = tᵢ + Rᵢ z."""
    offsets, ones = links.shifts[:, None] @ rotations[links.first].mT, np.ones((len(links.first), 1, 1))
    return _fit(nodes.positions[:, None], nodes.is_fixed, links, ones, offsets, links.shift_weights)[:, 0]


def _fit(
    given: np.ndarray,
    is_fixed: np.ndarray,
    links: _Links,
    maps: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """The matrices X that minimise Σ w |Xⱼ − A Xᵢ − B|², with `maps` A and `offsets` B."""
    from scipy import sparse  # type: ignore[import-untyped]
    from scipy.sparse.linalg import splu  # type: ignore[import-untyped]

    count, size, width = given.shape
    is_free = np.repeat(~_held(is_fixed, links), size)
    if not is_free.any():
        return given
    roots = np.sqrt(weights / weights.max())[:, None, None]
    blocks = np.stack([-roots * maps, roots * np.eye(size)], axis=1).reshape(-1, size, size)
    columns = np.column_stack([links.first, links.second]).ravel()
    shape = len(maps) * size, count * size
    jacobian = sparse.bsr_array((blocks, columns, np.arange(0, len(columns) + 1, 2)), shape=shape).tocsc()
    jacobian.eliminate_zeros()
    fitted = given.reshape(-1, width).copy()
    target = (roots * offsets).reshape(-1, width) - jacobian[:, ~is_free] @ fitted[~is_free]
    free = jacobian[:, is_free]
    try:
        # The matrix is positive definite, so pivoting would only add fill.
        factors = splu((free.T @ free).tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
    except RuntimeError:
        return given  # The weights differ by more than float64 can resolve.
    fitted[is_free] = factors.solve(free.T @ target)
    return fitted.reshape(given.shape) if np.isfinite(fitted).all() else given


def _held(is_fixed: np.ndarray, links: _Links) -> np.ndarray:
    """The fixed nodes, and the first node of each connected part that has none."""
    from scipy.sparse import coo_array, csgraph  # type: ignore[import-untyped]

    ends = links.first, links.second
    adjacency = coo_array((np.ones(len(links.first)), ends), shape=(len(is_fixed),) * 2)
    _, labels = csgraph.connected_components(adjacency, directed=False)
    parts, firsts = np.unique(labels, return_index=True)
    is_held = is_fixed.copy()
    is_held[firsts[~np.isin(parts, labels[is_fixed])]] = True
    return is_held


def _rows(stack: Any) -> np.ndarray:
    return np.asarray(stack.parameters if isinstance(stack, SE2 | SE3) else stack, np.float64)
