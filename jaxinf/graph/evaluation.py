"""The cost and the errors of a graph at given values."""

from collections.abc import Mapping
from typing import Any

from jax import Array

from jaxinf._core.maths import nan_unless
from jaxinf._core.status import Check, Status, first_failure
from jaxinf.graph.formulation import run, total_cost
from jaxinf.graph.model import Graph
from jaxinf.graph.topology import topology_of
from jaxinf.nonlinear.problem import Problem


def cost(graph: Graph, values: Mapping[str, Any]) -> Array:
    """`Graph.cost`."""
    return run(_cost, graph, *topology_of(graph, values), None)


def errors(graph: Graph, values: Mapping[str, Any]) -> dict[Any, Array]:
    """`Graph.errors`."""
    topology, stacks = topology_of(graph, values)
    names = topology.names + [prior.name for prior in topology.priors]
    return dict(zip(names, run(_errors, graph, topology, stacks, None), strict=True))


def _errors(problem: Problem, point: Array, checks: list[Check], *_: Any) -> tuple[list[Array], Array]:
    whitened = [term.whitened(raw) for term, raw in zip(problem.terms, problem.function(point), strict=True)]
    return _if_valid(whitened, checks)


def _cost(problem: Problem, point: Array, checks: list[Check], *_: Any) -> tuple[Array, Array]:
    return _if_valid(total_cost(problem.terms, problem.function(point)), checks)


def _if_valid(result: Any, checks: list[Check]) -> tuple[Any, Array]:
    status = first_failure(checks)
    return nan_unless(status == int(Status.SUCCESS), result), status
