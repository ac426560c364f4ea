"""The derivative of a solve with first-estimate Jacobians.

Such a solve ends where g = J₀ᵀr vanishes, with r at the solution and J₀ at the first estimates. That is the
gradient of no cost, so ∂g/∂x is not symmetric, and the cost is not quite stationary.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.maths import divide_or_zero
from jaxinf._core.records import record
from jaxinf.graph.formulation import Residuals, total_cost
from jaxinf.graph.jacobian import Jacobian, by_kind
from jaxinf.graph.priors import moved
from jaxinf.graph.system import GraphSolver, linear_model
from jaxinf.linalg.conjugate_gradients import Operator
from jaxinf.linalg.minimal_residual import minimal_residual
from jaxinf.nonlinear.arguments import ravel
from jaxinf.nonlinear.iterative import scaled
from jaxinf.nonlinear.problem import Problem, Vector, pull_back
from jaxinf.nonlinear.trust_region import Settings


@record
class FirstEstimateSolver(GraphSolver):
    """The linear solver for a problem whose `Residuals.first` is given."""

    def blank(self, problem: Problem, x: Vector, settings: Settings) -> Any:
        if settings.rule.is_second_order:
            raise ValueError(
                "Newton() needs a cost's own Hessian, and first-estimate Jacobians belong to no cost: use "
                "another method, or first_estimates=False"
            )
        return super().blank(problem, x, settings)

    def own_derivative(self) -> Callable[..., tuple[Vector, Array]]:
        return self._changes

    def _changes(
        self, problem: Problem, x: Vector, summary: tuple[Vector, Any], moving: dict[int, Array]
    ) -> tuple[Vector, Array]:
        solver, constant, at, (norms, memory) = lax.stop_gradient((self, problem, x, summary))
        units = divide_or_zero(1, norms)
        jacobian = Jacobian.of(constant, linear_model(constant, at)[1])
        factor = solver.preconditioning(constant.point(at), norms, memory, units)

        def precondition(b: Vector) -> Vector:
            # A pseudoinverse, so that the solution does not move along a gauge.
            return solver._solve_semidefinite(
                scaled(lambda v: jacobian.pull(jacobian.push(v)), units), b, factor
            )

        def solve(product: Operator, b: Vector) -> Vector:
            return minimal_residual(product, b, precondition)

        def changed(values: dict[int, Array]) -> tuple[Vector, Array]:
            return _field(dataclasses.replace(problem.with_leaves(values), chart=problem.chart), x)

        leaves = jax.tree.leaves(problem)
        _, (push, direct) = jax.jvp(changed, ({i: leaves[i] for i in moving},), (moving,))
        _, respond = jax.linearize(lambda x: _field(problem, x), x)
        product = scaled(lambda v: respond(v)[0], units)
        step = -units * lax.custom_linear_solve(product, push * units, solve, solve)
        return step, direct + respond(step)[1]


@jax.jit
def _field(problem: Problem, x: Vector) -> tuple[Vector, Array]:
    """g, and the cost."""
    function, point = problem.function, problem.point(x)
    assert isinstance(function, Residuals)
    cost, slopes = jax.value_and_grad(total_cost, 1)(problem.terms, function(point))
    first, count = function.at_first_estimates(function.values(point)), len(function.stacks)

    def near_the_first_estimates(step: Vector) -> Array:
        values = {kind: moved(first[kind], steps) for kind, steps in by_kind(step, function.kinds).items()}
        return ravel([stack(values) for stack in function.stacks] or [step[:0]])

    field = pull_back(near_the_first_estimates, jnp.zeros_like(x), ravel(slopes[:count] or [x[:0]]))
    columns = [priors.columns(function.kinds) for priors in function.priors]
    roots = list(zip(columns, function.prior_jacobians(function.values(point)), strict=True))
    return field + Jacobian([], [], roots, (), function.kinds).pull(slopes[count:]), cost
