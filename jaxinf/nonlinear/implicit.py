"""Derivatives of a solution, by the implicit function theorem.

At a minimum the gradient g = Jᵀr vanishes in the free parameters, so H dx = −dg, with H = JᵀJ + Σ rᵢ∇²rᵢ
the exact Hessian. A parameter that a bound holds moves with that bound. The rule can be differentiated again.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxinf._core.maths import constant_unless
from jaxinf._core.rules import with_its_rule
from jaxinf._core.status import Status
from jaxinf.nonlinear.minimize import Minimum, minimize
from jaxinf.nonlinear.problem import Problem, Vector, pull_back
from jaxinf.nonlinear.system import LinearSolver
from jaxinf.nonlinear.trust_region import Settings


@jax.custom_jvp
def differentiable_minimum(problem: Problem, x0: Vector, settings: Settings) -> Minimum:
    """`minimize`, with derivatives of `x` and `cost` with respect to every array in the problem."""
    return minimize(problem, x0, settings)


def _rule(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Minimum, Minimum]:
    problem, _, settings = primals
    minimum = with_its_rule(differentiable_minimum, *primals)
    changes = jax.tree.map(lambda leaf: SymbolicZero(jax.typeof(leaf).to_tangent_aval()), minimum)
    moving = {i: t for i, t in enumerate(jax.tree.leaves(tangents[0])) if not isinstance(t, SymbolicZero)}
    if not moving:
        return minimum, changes

    # A failed member may hold NaN anywhere, and zero times NaN is NaN. Selecting both what goes in and what
    # comes out keeps that from every other member, in either mode and at any order.
    succeeded = minimum.status == int(Status.SUCCESS)

    def gated(change: Array) -> Array:
        return jnp.where(succeeded, change, 0)

    problem, moving = constant_unless(succeeded, problem), jax.tree.map(gated, moving)
    x_change, cost_change = _changes(problem, minimum, settings.solver, moving)
    return minimum, changes._replace(x=gated(x_change), cost=gated(cost_change))


differentiable_minimum.defjvp(_rule, symbolic_zeros=True)


def _changes(
    problem: Problem, minimum: Minimum, solver: LinearSolver, moving: dict[int, Array]
) -> tuple[Vector, Array]:
    """dx and d(cost), given the changes of some of the problem's arrays, by position."""
    (problem, x), sides = problem.centered(minimum.x), minimum.sides
    problem = problem.without_dropped_nans(x)
    if (derivative := solver.own_derivative()) is not None:
        step, cost_change = derivative(problem, x, minimum.summary, moving)
        return jax.jvp(problem.point, (x,), (step,))[1], cost_change
    residual, free_change = solver.solution_change(
        problem, x, None if sides is None else sides == 0, minimum.summary
    )

    def with_free_parameters_still(values: dict[int, Array]) -> tuple[Vector, Array, Vector]:
        """x, r, and Jᵀr with r held fixed."""
        changed = dataclasses.replace(problem.with_leaves(values), chart=problem.chart)
        point = x if changed.box is None or sides is None else changed.box.pinned(x, sides)
        return point, changed.complete_residual(point), pull_back(changed.complete_residual, point, residual)

    leaves = jax.tree.leaves(problem)
    values = {i: leaves[i] for i in moving}
    _, (held_change, residual_change, turn) = jax.jvp(with_free_parameters_still, (values,), (moving,))
    # The cost is stationary in the free parameters, so their change does not move it.
    step = held_change + free_change(residual_change, turn)
    return jax.jvp(problem.point, (x,), (step,))[1], jnp.sum(residual * residual_change)
