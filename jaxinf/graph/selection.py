"""Part of a graph, with its variables renumbered."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxinf._core.arguments import as_array
from jaxinf.gaussian.weights import Covariance, Information
from jaxinf.graph.model import Factor, Graph, MarginalPrior
from jaxinf.nonlinear.arguments import flatten


def rows_of(tree: Any, is_kept: np.ndarray, rank: int | None = None) -> Any:
    """Some rows of each array. Given a rank, an array of another rank or length is shared, and stays."""
    if is_kept.all():
        return tree
    rows, (leaves, structure) = np.flatnonzero(is_kept), flatten(tree)

    def chosen(leaf: Any) -> Any:
        array = as_array(leaf, "a factor's array")
        if rank is not None and (array.ndim != rank or len(array) != len(is_kept)):
            return leaf
        # A list stays one, since Python numbers have no say in the dtype.
        if isinstance(leaf, list) and len(rows):
            return [leaf[row] for row in rows]
        return _taken(array, rows) if isinstance(array, jax.Array) else array[rows]

    return structure.unflatten(map(chosen, leaves))


@jax.jit
def _taken(array: jax.Array, rows: Any) -> jax.Array:
    return array[rows]


def renumbered(graph: Graph, is_kept: dict[str, np.ndarray], is_used: dict[Any, np.ndarray]) -> Graph:
    """The graph on the variables that are kept, without the factors that are used up."""
    numbers = {kind: np.cumsum(own) - 1 for kind, own in is_kept.items()}

    def new(kind: str, indices: np.ndarray) -> np.ndarray:
        return numbers[kind][indices] if indices.size else indices

    factors: dict[Any, Any] = {}
    for name, factor in graph.factors.items():
        stays = ~is_used.get(name, np.zeros(factor.size, bool))
        if isinstance(factor, Factor):
            factors[name] = _factors(factor, stays, new)
        elif stays.any():
            factors[name] = _priors(factor, stays, new)
    fixed = {kind: new(kind, own[is_kept[kind][own]]) for kind, own in graph.fixed.items()}
    ids = {kind: _ids(graph, kind, len(own))[own] for kind, own in is_kept.items() if not own.all()}
    return Graph(factors, fixed, {**graph.ids, **ids})


def _factors(factor: Factor, stays: np.ndarray, new: Callable[[str, np.ndarray], np.ndarray]) -> Factor:
    return dataclasses.replace(
        factor,
        variables=[
            (kind, new(kind, own[stays])) for kind, own in zip(factor.kinds, factor.indices, strict=True)
        ],
        data=rows_of(factor.data, stays),
        weights=rows_of(
            factor.weights, stays, 3 if isinstance(factor.weights, Covariance | Information) else 2
        ),
        loss=rows_of(factor.loss, stays, 1),
        mask=rows_of(factor.mask, stays),
    )


def _priors(
    prior: MarginalPrior, stays: np.ndarray, new: Callable[[str, np.ndarray], np.ndarray]
) -> MarginalPrior:
    points, root, offset = rows_of((prior.points, prior.root, prior.offset), stays)
    variables = {kind: new(kind, own[stays]) for kind, own in prior.variables.items()}
    return dataclasses.replace(prior, variables=variables, points=points, root=root, offset=offset)


def _ids(graph: Graph, kind: str, count: int) -> np.ndarray:
    """The id of each variable. Those beyond the known ones continue from the largest."""
    known = graph.ids.get(kind, np.zeros(0, int))
    if len(known) > count:
        raise ValueError(
            f"ids[{kind!r}] has {len(known)} entries, but values[{kind!r}] holds {count} variables"
        )
    start = int(known.max()) + 1 if len(known) else 0
    return np.concatenate([known, np.arange(start, start + count - len(known), dtype=known.dtype)])
