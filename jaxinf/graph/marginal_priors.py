"""A graph's `MarginalPrior`s as the solver takes them, and the first estimates that they hold."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.status import Check, Status
from jaxinf.graph.model import Graph, MarginalPrior
from jaxinf.graph.priors import Priors
from jaxinf.graph.stacks import take
from jaxinf.graph.topology import Kind
from jaxinf.nonlinear.arguments import shapes_of


class PriorDescription(NamedTuple):
    """All of a `MarginalPrior` but what decides the dtype."""

    name: Any
    indices: dict[str, Array]
    first_estimates: bool


def has_first_estimates(graph: Graph) -> bool:
    """Whether any prior asks for them."""
    return any(isinstance(own, MarginalPrior) and own.first_estimates for own in graph.factors.values())


def priors_of(
    descriptions: Sequence[PriorDescription],
    numbers: Sequence[tuple[Any, Any, Any]],
    values: dict[str, Any],
    kinds: tuple[Kind, ...],
) -> tuple[tuple[Priors, ...], list[Check]]:
    """The priors with these points, roots and offsets, and the conditions on them."""
    result, checks, dtype = [], [], jax.tree.leaves(values)[0].dtype
    sizes = {kind.name: kind.tangent_size for kind in kinds}
    for (name, indices, _), own in zip(descriptions, numbers, strict=True):
        label = f"factors[{name!r}]"
        points, root, offset = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), own)
        variables = {kind: take(values[kind], places) for kind, places in indices.items()}
        width = sum(places.shape[1] * sizes[kind] for kind, places in indices.items())
        if not points:  # It is a constant, for which `Topology` has chosen a variable.
            points, root = lax.stop_gradient(variables), jnp.zeros((*offset.shape, width), dtype)
        if shapes_of(points) != shapes_of(variables):
            raise ValueError(
                f"{label} has points of another type or shape than its variables in values: "
                f"{shapes_of(points)} against {shapes_of(variables)}"
            )
        if offset.ndim != 2 or root.shape != (*offset.shape, width):
            raise ValueError(
                f"{label} has a root of shape {root.shape} and an offset of shape {offset.shape}: expected "
                f"(N, rows, {width}) and (N, rows)"
            )
        result.append(Priors(indices, points, root, offset))
        is_finite = jnp.isfinite(root).all(axis=(1, 2)) & jnp.isfinite(offset).all(axis=1)
        checks += [
            Check(holds, Status.INVALID_MARGINAL_PRIOR, f"{label} {fault}")
            for holds, fault in [
                (is_finite, "is NaN or infinite"),
                (jnp.all(root[:, -1] == 0, axis=1), "has a root whose last row is not zero"),
            ]
        ]
    return tuple(result), checks


def columns_by_kind(matrix: Array, indices: dict[str, Array], kinds: tuple[Kind, ...]) -> dict[str, Array]:
    """The columns of a stack of priors, with shape (N, rows, count, tangent size) for each of its kinds."""
    shapes = {
        kind.name: (indices[kind.name].shape[1], kind.tangent_size) for kind in kinds if kind.name in indices
    }
    pieces = lax.split(matrix, [count * size for count, size in shapes.values()], axis=2)
    return {
        name: piece.reshape(*matrix.shape[:2], *shape)
        for (name, shape), piece in zip(shapes.items(), pieces, strict=True)
    }


def first_estimates_of(priors: list[Priors], kinds: tuple[Kind, ...]) -> dict[str, tuple[Array, Any]] | None:
    """`Residuals.first`. A variable whose columns are zero, as under a masked factor, gets none."""
    if not priors:
        return None
    found: dict[str, list[Any]] = {}
    for own in priors:
        assert own.indices is not None
        for name, columns in columns_by_kind(own.root, own.indices, kinds).items():
            part = own.indices[name], jnp.any(columns != 0, axis=(1, 3)), own.points[name]
            found.setdefault(name, []).append(jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), part))
    first = {}
    for kind in kinds:
        if kind.name in found:
            indices, is_informed, points = jax.tree.map(lambda *own: jnp.concatenate(own), *found[kind.name])
            places = jnp.where(is_informed, jnp.arange(len(indices), dtype=jnp.int32), -1)
            chosen = jnp.full(kind.length, -1, jnp.int32).at[indices].max(places)
            first[kind.name] = chosen >= 0, take(points, jnp.maximum(chosen, 0))
    return first
