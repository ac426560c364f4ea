"""The covariance of a graph's variables, without a dense inverse."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.arguments import float_dtype
from jaxinf._core.maths import divide_or_zero, einsum, nan_unless, sqrt_or_zero
from jaxinf._core.status import Check, Status, first_failure
from jaxinf.graph import soft_modes
from jaxinf.graph.elimination import Factored
from jaxinf.graph.formulation import Residuals, arguments_of, run
from jaxinf.graph.indices import Indices
from jaxinf.graph.jacobian import Jacobian, by_kind, column_norms, weighted_rows
from jaxinf.graph.model import Graph
from jaxinf.graph.solvers import SparseCholesky, solver_for
from jaxinf.graph.system import GraphSolver
from jaxinf.graph.topology import Topology, topology_of
from jaxinf.linalg.conjugate_gradients import Operator
from jaxinf.nonlinear.arguments import ravel
from jaxinf.nonlinear.problem import Problem, Vector

# A variance that owes more than the first to the vague prior is unknown, and from the second infinite.
PRIOR_SHARE, FREE_SHARE = 0.05, 0.5


def covariance(graph: Graph, values: Mapping[str, Any], variables: Mapping[str, Any] | None = None) -> Any:
    """Blocks of (JᵀΩJ)⁻¹ at `values`, in the tangent spaces of the variables.

    Robust losses enter through their weights, and J is taken at the first estimates of any priors. A fixed
    variable has zero variance. A coordinate that the factors leave free has infinite variance, and what the
    dtype cannot resolve is NaN. A plain call works in float64 whatever the dtype of its result.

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

    dtype = float_dtype(stacks, arguments_of(graph, topology))
    # In float64, the rounding error of a narrower prior would pass for information along the gauge.
    if topology.priors and topology.loose_parts:
        return at(stacks)
    if dtype == np.float64 or jax.default_backend() == "tpu" or _is_traced(graph, stacks, jnp.zeros(())):
        return at(stacks)
    # Float32 cannot resolve the largest graphs, nor very stiff links.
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
    jacobian = Jacobian.of(problem, weighted_rows(problem, point)[1])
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

    constant = lax.stop_gradient(jacobian)

    def factorize(jitter: Array) -> Factored:
        return elimination.factorize(constant, jnp.where(norms > 0, jitter, 1))

    jitter, factored = soft_modes.least_jitter(elimination, factorize, norms)
    modes = soft_modes.find(constant, partial(elimination.solve, factored), jitter, norms)

    def parts(vector: Vector) -> Any:
        return by_kind(vector, jacobian.kinds) if chosen is None else vector[chosen]

    def squares(root: Array) -> Any:
        return jax.tree.map(lambda rows: einsum("k...i,k...j->...ij", rows, rows), jax.vmap(parts)(root))

    def entries(jitter: Array) -> Any:
        factored = factorize(jitter)
        solve = partial(elimination.solve, factored)
        known = soft_modes.explained(modes, solve)
        if chosen is not None:
            rest = soft_modes.given(solve, known)
            return _joint(lambda b: rest(b) + soft_modes.times_square(modes.held, b), jacobian, chosen)
        blocks = elimination.inverse_diagonal(factored), squares(known), squares(modes.held)
        return _constant(jax.tree.map(lambda whole, less, more: whole - less + more, *blocks), jacobian)

    # Apart from the softest modes, the inverse is taken under two vague priors.
    both = lax.map(entries, jitter * jnp.array([1, 4], norms.dtype))
    result = jax.tree.map(_without_prior, both, squares(modes.free), parts(norms == 0), parts(units))
    status = first_failure(checks)
    return nan_unless((status == int(Status.SUCCESS)) & modes.is_reliable, result), status


def _joint(solve: Operator, jacobian: Jacobian, chosen: Array) -> Array:
    def product(v: Vector) -> Vector:
        return jacobian.pull(jacobian.push(v))

    def column(index: Array) -> Array:
        size = sum(kind.length * kind.tangent_size for kind in jacobian.kinds)
        unit = (jnp.arange(size, dtype=index.dtype) == index).astype(jacobian.dtype)
        return lax.custom_linear_solve(product, unit, lambda _, b: solve(b), symmetric=True)[chosen]

    columns = lax.map(column, chosen)
    return columns / 2 + columns.T / 2


@jax.custom_jvp
def _constant(blocks: Any, jacobian: Jacobian) -> Any:
    return blocks


@_constant.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise ValueError("the covariances of all variables have no derivative: choose some with variables=")


def _without_prior(both: Array, free: Array, is_untouched: Array, units: Array) -> Array:
    """The limit of a vanishing prior, from the blocks under a prior and under four times its information."""

    def outer(vector: Array, combine: Callable[[Array, Array], Array] = jnp.multiply) -> Array:
        return combine(vector[..., :, None], vector[..., None, :])

    weak, strong = both
    # The factor has ones on the diagonal of coordinates that no factor touches.
    free = free + jnp.where(outer(is_untouched), 10 * lax.stop_gradient(weak), 0)
    scale = sqrt_or_zero(jnp.diagonal(lax.stop_gradient(weak) + free, axis1=-2, axis2=-1))
    share = divide_or_zero(lax.stop_gradient(weak - strong) + free, outer(scale))
    own = jnp.where(units > 0, jnp.diagonal(share, axis1=-2, axis2=-1), 0)
    is_infinite = outer(own > FREE_SHARE) & (jnp.abs(share) > PRIOR_SHARE / 10)
    is_unknown = outer((own > PRIOR_SHARE) & (own <= FREE_SHARE), jnp.logical_or)
    # A free mode is found by iteration, which leaves a trace of it in coordinates that it does not move.
    is_trace = outer(own > FREE_SHARE, jnp.logical_or) & (jnp.abs(weak) < jnp.finfo(weak.dtype).eps)
    finite = jnp.where(is_trace, 0, weak + (weak - strong) / 3) * units[..., :, None] * units[..., None, :]
    return jnp.where(is_unknown, jnp.nan, jnp.where(is_infinite, jnp.sign(share) * jnp.inf, finite))
