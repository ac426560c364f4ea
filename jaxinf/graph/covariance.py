"""The covariance of a graph's variables, without a dense inverse."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.arguments import float_dtype
from jaxinf._core.maths import divide_or_zero, nan_unless, sqrt_or_zero
from jaxinf._core.status import Check, Status, first_failure
from jaxinf.graph.elimination import Elimination, Factored
from jaxinf.graph.formulation import Residuals, run
from jaxinf.graph.indices import Indices
from jaxinf.graph.jacobian import Jacobian, by_kind, column_norms, linearize
from jaxinf.graph.model import Graph
from jaxinf.graph.solvers import SparseCholesky, solver_for
from jaxinf.graph.system import GraphSolver
from jaxinf.graph.topology import Topology, topology_of
from jaxinf.nonlinear.arguments import ravel
from jaxinf.nonlinear.problem import Problem, Vector
from jaxinf.nonlinear.terms import Term

PRIOR_SHARE = 0.05  # a variance that owes more than this to the vague prior counts as infinite


def covariance(graph: Graph, values: Mapping[str, Any], variables: Mapping[str, Any] | None = None) -> Any:
    """Blocks of (JᵀΩJ)⁻¹ at `values`, in the tangent spaces of the variables.

    Robust losses enter through their weights. A fixed variable has zero variance. A coordinate that the
    factors do not determine, to the precision of the dtype, has infinite variance. A plain call works in
    float64 whatever the dtype of its result.

    Args:
        graph: The factors.
        values: Usually a solution.
        variables: Indices by kind, such as `{"poses": [3, -1]}`, for the joint covariance of those variables
            as one matrix, in the order given. Without it, the result is a dict with the covariance of every
            variable by itself, of shape (n, tangent size, tangent size) for each kind.

    Example:
        >>> import jaxinf as ji
        >>> walk = ji.graph.Graph([ji.graph.between("x", [0, 1], [1, 2], [1.0, 1.0])], fixed={"x": [0]})
        >>> ji.graph.covariance(walk, {"x": [0.0, 1.0, 2.0]}, {"x": [1, 2]}).round(3).tolist()
        [[1.0, 1.0], [1.0, 2.0]]
    """
    topology, stacks = topology_of(graph, values)
    solver = solver_for(SparseCholesky() if variables is None else None, topology)
    assert isinstance(solver, GraphSolver)
    chosen = None if variables is None else _coordinates(topology, variables)

    def at(stacks: dict[str, Any]) -> Any:
        return run(_covariance, graph, topology, stacks, (solver.elimination, chosen))

    dtype = float_dtype(stacks, [(factor.data, factor.args) for factor in graph.factors.values()])
    if dtype == np.float64 or jax.default_backend() == "tpu" or _is_traced(graph, stacks, jnp.zeros(())):
        return at(stacks)
    # JᵀΩJ has the square of J's condition number, which a loop of forty poses takes beyond float32.
    with jax.enable_x64(True):
        wide = at(jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), stacks))
    if _is_traced(wide):  # A residual closes over a tracer, whose transformation goes on in float32.
        return at(stacks)
    return jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf, dtype)), wide)


def _is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def _coordinates(topology: Topology, variables: Any) -> np.ndarray:
    if not isinstance(variables, Mapping) or not variables:
        raise ValueError(
            f"variables is {variables!r}: expected indices by kind, such as {{'poses': [3, -1]}}"
        )
    sizes = [kind.length * kind.tangent_size for kind in topology.kinds.values()]
    starts, parts = dict(zip(topology.kinds, np.cumsum([0, *sizes]), strict=False)), []
    for kind, given in Indices(variables, "variables").items():
        indices, size = topology.checked(kind, given, "variables"), topology.kinds[kind].tangent_size
        parts.append((starts[kind] + size * indices[:, None] + np.arange(size)).ravel())
    return np.concatenate(parts).astype(np.int32)


def _covariance(
    problem: Problem, point: Array, checks: list[Check], values: Any, options: Any
) -> tuple[Any, Array]:
    elimination, chosen = options
    jacobian = Jacobian.of(problem, _weighted_blocks(problem, point))
    norms = lax.stop_gradient(column_norms(problem, jacobian))
    jacobian = jacobian.scaled(divide_or_zero(1, norms))
    assert isinstance(problem.function, Residuals)
    is_fixed = ravel(
        [
            jnp.repeat(
                problem.function.is_fixed.get(kind.name, jnp.zeros(kind.length, bool)), kind.tangent_size
            )
            for kind in jacobian.kinds
        ]
    )
    units = jnp.where(is_fixed, 0, 1 / jnp.where(norms > 0, norms, 1))

    def entries(jitter: Array) -> Any:
        factored = elimination.factorize(lax.stop_gradient(jacobian), jnp.full_like(norms, jitter))
        if chosen is None:
            return _constant(elimination.inverse_diagonal(factored), jacobian)
        return _joint(elimination, factored, jacobian, jitter, chosen)

    # The inverse is taken under two vague priors. What the factors determine is the same under both.
    jitter = _least_jitter(elimination, lax.stop_gradient(jacobian), norms)
    both = lax.map(entries, jitter * jnp.array([1, 4], norms.dtype))
    result = jax.tree.map(
        _without_prior, both, by_kind(units, jacobian.kinds) if chosen is None else units[chosen]
    )
    status = first_failure(checks)
    return nan_unless(status == int(Status.SUCCESS), result), status


def _weighted_blocks(problem: Problem, point: Array) -> list[list[Array]]:
    residuals, blocks = linearize(problem, point, Term.whitened)
    roots = [
        sqrt_or_zero(dataclasses.replace(term, whitener=None).robust_weight(residual))
        for term, residual in zip(problem.terms, residuals, strict=True)
    ]
    return [[root[..., None] * block for block in own] for root, own in zip(roots, blocks, strict=True)]


def _least_jitter(elimination: Elimination, jacobian: Jacobian, norms: Vector) -> Array:
    """The least multiple of the identity that makes the matrix positive definite despite rounding."""

    def fails(jitter: Array) -> Array:
        factored = elimination.factorize(jacobian, jnp.full_like(norms, jitter / 4))
        return ~jnp.all(jnp.isfinite(elimination.solve(factored, jnp.ones_like(norms)))) & (jitter < 1e-3)

    def retry(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        return carry[0] * 4, fails(carry[0] * 4)

    start = jnp.full((), 2 * jnp.finfo(norms.dtype).eps, norms.dtype), jnp.bool_(True)
    return lax.while_loop(lambda carry: carry[1], retry, start)[0]


def _joint(
    elimination: Elimination, factored: Factored, jacobian: Jacobian, jitter: Array, chosen: Array
) -> Array:
    def product(v: Vector) -> Vector:
        return jacobian.pull(jacobian.push(v)) + jitter * v

    def column(index: Array) -> Array:
        size = sum(kind.length * kind.tangent_size for kind in jacobian.kinds)
        unit = (jnp.arange(size, dtype=index.dtype) == index).astype(jitter.dtype)
        solve: Callable[..., Vector] = lambda _, b: elimination.solve(factored, b)  # noqa: E731
        return lax.custom_linear_solve(product, unit, solve, symmetric=True)[chosen]

    columns = lax.map(column, chosen)
    return columns / 2 + columns.T / 2


@jax.custom_jvp
def _constant(blocks: Any, jacobian: Jacobian) -> Any:
    return blocks


@_constant.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise ValueError("the covariances of all variables have no derivative: choose some with variables=")


def _without_prior(both: Array, units: Array) -> Array:
    """The limit of a vanishing prior, from the blocks under a prior and under four times its information."""
    weak, strong = both
    scale = sqrt_or_zero(jnp.diagonal(lax.stop_gradient(weak), axis1=-2, axis2=-1))
    share = divide_or_zero(lax.stop_gradient(weak - strong), scale[..., :, None] * scale[..., None, :])
    is_unknown = (jnp.diagonal(share, axis1=-2, axis2=-1) > PRIOR_SHARE) & (units > 0)
    is_infinite = is_unknown[..., :, None] & is_unknown[..., None, :] & (jnp.abs(share) > PRIOR_SHARE / 10)
    finite = (weak + (weak - strong) / 3) * units[..., :, None] * units[..., None, :]
    return jnp.where(is_infinite, jnp.sign(share) * jnp.inf, finite)
