"""The public front of the graph solver."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.devices import is_sharded
from jaxinf._core.placement import placed
from jaxinf._core.status import Check
from jaxinf.graph.dealing import deals_on_device, spread
from jaxinf.graph.first_estimates import FirstEstimateSolver
from jaxinf.graph.formulation import Residuals, run
from jaxinf.graph.marginal_priors import has_first_estimates
from jaxinf.graph.model import Graph
from jaxinf.graph.solvers import solver_for
from jaxinf.graph.stopping import ByCost, default_tolerance
from jaxinf.graph.topology import topology_of
from jaxinf.nonlinear.formulation import Objective
from jaxinf.nonlinear.problem import Problem
from jaxinf.nonlinear.solve import Options, Solution, checked_options, iteration_limit, solve_problem
from jaxinf.nonlinear.steps import StepRule


@placed
def solve(
    graph: Graph,
    values: Mapping[str, Any],
    *,
    method: StepRule | None = None,
    linear_solver: Any = None,
    tolerance: float | Array | None = None,
    max_iterations: int | Array | None = None,
    history: bool = False,
    allow_disconnected: bool = False,
    mesh: Any = None,
) -> Solution:
    """Find a local minimum of `graph.cost`, starting from `values`.

    `x` and `cost` have exact derivatives with respect to the factors' data, args, weights and losses,
    whatever their residuals close over, and the values of fixed variables.

    Where a `MarginalPrior` has first estimates, the solve ends where the residuals are orthogonal to the
    Jacobian at those estimates. That is the minimum only as long as the variables stay near them.

    Args:
        graph: The factors.
        values: A dict from each kind of variable to its stack. `x` is a dict like it.
        method: A step rule of `least_squares`; `LevenbergMarquardt()` by default.
        linear_solver: `SparseCholesky()`, `Schur()`, `ConjugateGradients()` or `Dense()`. By default
            `Schur()` if most variables are landmarks, and else `SparseCholesky()`.
        tolerance: The part of the residual's norm that a further step may still remove: by default 1e-8 in
            float64 and 1e-4 in float32.
        max_iterations: The most steps to try, 2,000 by default.
        history: Whether to record the cost, damping and step size of each iteration.
        allow_disconnected: Whether to accept variables that nothing ties to the rest. If not, `ValueError`
            names them.
        mesh: A `jax.sharding.Mesh` to spread the observations of landmarks over, for `Schur`. By default,
            that of any sharded data.

    Example:
        >>> import jaxinf as ji
        >>> turns = ji.lie.SE2([[1, 0, 2.1]] * 3)
        >>> edges = ji.graph.between("poses", [0, 1, 2], [1, 2, 0], turns)
        >>> loop = ji.graph.Graph([edges], fixed={"poses": [0]})
        >>> sol = ji.solve(loop, {"poses": ji.lie.SE2([[0, 0, 0], [1, 0, 2], [0, 1, -2]])})
        >>> print(f"{sol.x['poses'].parameters[1, 2]:.4f}", sol.success)
        2.0944 True
    """
    topology, stacks = topology_of(graph, values)
    if not allow_disconnected:
        topology.expect_connected()
    solver = solver_for(linear_solver, topology, has_first_estimates(graph), mesh)
    elimination, deals = getattr(solver, "elimination", None), None
    if elimination is not None and getattr(elimination, "mesh", None) is not None:
        deals = deals_on_device(topology, elimination.landmarks, mesh.size)
    elif isinstance(mesh, jax.sharding.Mesh) or any(map(is_sharded, jax.tree.leaves(graph))):
        raise ValueError(
            "only the observations of landmarks can be spread over a mesh: use linear_solver=Schur(), or"
            " solve on one device"
        )
    if isinstance(solver, FirstEstimateSolver) and getattr(method, "geodesic", False):
        raise ValueError(
            "geodesic=True needs the residuals' own Jacobian, and this graph has first-estimate Jacobians: "
            "use another method, or marginalize with first_estimates=False"
        )
    options = checked_options(Objective(), method, solver, tolerance, max_iterations, False, history)
    return run(_solve, graph, topology, stacks, (options, topology.roles, deals))


def _solve(
    problem: Problem, start: Array, checks: list[Check], values: Any, given: tuple[Any, ...]
) -> tuple[Solution, Array]:
    options, roles, deals = given
    if deals is not None:
        problem = spread(problem, deals, options.linear_solver.elimination.mesh)
    solution = solve_graph(problem, start, checks, values, options, roles)
    return solution, solution.status


def solve_graph(
    problem: Problem,
    start: Array,
    checks: list[Check],
    values: Any,
    options: Options,
    roles: tuple[Array, Array],
) -> Solution:
    """Solve a problem that `problem_of` made. `roles` are as `Topology.roles` gives them."""
    default = default_tolerance(start.dtype)
    tolerance = jnp.asarray(default if options.tolerance is None else options.tolerance, start.dtype)
    has_prior, is_landmark = roles
    has_loss = any(term.loss is not None for term in problem.terms)
    stopping = ByCost(tolerance, iteration_limit(options), has_prior, is_landmark, has_loss)
    solution = solve_problem(problem, start, checks, values, (), options, stopping)
    assert isinstance(problem.function, Residuals)
    return dataclasses.replace(solution, x=problem.function.with_fixed(solution.x))
