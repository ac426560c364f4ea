"""The parts of a graph as arrays that a file can hold, or an error that names what it cannot."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from jaxinf._core.arguments import as_array, expect_shape
from jaxinf.graph import Factor, Graph, MarginalPrior
from jaxinf.graph.indices import within
from jaxinf.lie.group import LieGroup


def expect_graph(graph: Any, values: Any) -> None:
    """Raise `ValueError` unless these are a graph and its values."""
    if not isinstance(graph, Graph):
        raise ValueError(f"graph is of type {type(graph).__name__}: expected a Graph")
    if not isinstance(values, Mapping):
        raise ValueError(
            f"values is of type {type(values).__name__}: expected a dict by kind, such as a solution's x"
        )


def plain_factors(
    graph: Graph, residuals: Collection[Callable[..., Any]], format_name: str, expected: str
) -> Iterator[tuple[str, Factor]]:
    """Each factor with its label. It has one of these residuals, and nothing that changes its cost."""
    for name, factor in graph.factors.items():
        label = f"factors[{name!r}]"
        if isinstance(factor, MarginalPrior):
            raise ValueError(
                f"{label} is a prior from marginalize, which a {format_name} file cannot hold: write the "
                "graph as it was before"
            )
        if factor.residual not in residuals or factor.args:
            residual = getattr(factor.residual, "__name__", type(factor.residual).__name__)
            raise ValueError(
                f"{label} has the residual {residual}, which a {format_name} file cannot hold: "
                f"expected {expected}"
            )
        for field in "loss", "mask":
            if getattr(factor, field) is not None:
                raise ValueError(
                    f"{label} has a {field}, which a {format_name} file cannot hold: remove it with "
                    f"dataclasses.replace(factor, {field}=None)"
                )
        if factor.size:
            yield label, factor


def finite_rows(stack: Any, name: str, width: int, count: int | None = None) -> np.ndarray:
    """A stack of arrays or of poses as rows of float64."""
    rows = np.asarray(as_array(stack.parameters if isinstance(stack, LieGroup) else stack, name), np.float64)
    shape = (len(np.atleast_1d(rows)) if count is None else count, width)
    expect_shape(rows, name, shape, f"the file takes {width} numbers for each")
    if len(bad := np.flatnonzero(~np.isfinite(rows).all(axis=1))):
        raise ValueError(f"{name} is NaN or infinite at index {bad[0]}: a file holds only finite numbers")
    return rows


def indices_of(factor: Factor, label: str, counts: list[tuple[Any, int]]) -> list[np.ndarray]:
    """The indices of the factor's variables, given the kind that each must have and the size of its stack."""
    if factor.kinds != (kinds := tuple(kind for kind, _ in counts)):
        raise ValueError(f"{label} joins the kinds {factor.kinds}: expected {kinds}")
    return [
        within(own, count, label, kind) for own, (kind, count) in zip(factor.indices, counts, strict=True)
    ]
