"""Derivatives of a solution, by the implicit function theorem.

At a minimum the gradient g = Jᵀr vanishes, so H dx = −dg, with H = JᵀJ + Σ rᵢ∇²rᵢ the exact Hessian. Formed
as it stands, H has the square of the Jacobian's condition number. So everything is expressed in a basis W
with J W = Q orthonormal, in which H is the identity plus the second term. Any constant W gives the same dx,
so the rule can be differentiated again.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxinf._core.kernel import tuned
from jaxinf._core.maths import matmul
from jaxinf._core.status import Status
from jaxinf.linalg.semidefinite import solve_semidefinite
from jaxinf.nonlinear.minimize import Minimum, minimize
from jaxinf.nonlinear.problem import Problem
from jaxinf.nonlinear.steps import StepRule
from jaxinf.nonlinear.stopping import Stopping
from jaxinf.nonlinear.system import Vector


@jax.custom_jvp
def differentiable_minimum(problem: Problem, x0: Vector, rule: StepRule, stopping: Stopping) -> Minimum:
    """`minimize`, with derivatives of `x` and `cost` with respect to the problem's data."""
    return minimize(problem, x0, rule, stopping)


def _rule(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Minimum, Minimum]:
    minimum = differentiable_minimum(*primals)
    changes = jax.tree.map(lambda leaf: SymbolicZero(jax.typeof(leaf).to_tangent_aval()), minimum)
    problem, data_changes = primals[0], tangents[0].data
    moving = {i: change for i, change in enumerate(data_changes) if not isinstance(change, SymbolicZero)}
    if not moving:
        return minimum, changes

    # A failed member may hold NaN anywhere, and zero times NaN is NaN. Selecting both what goes in and what
    # comes out keeps that from every other member, in either mode and at any order.
    succeeded = minimum.status == int(Status.SUCCESS)

    def gated(change: Array) -> Array:
        return jnp.where(succeeded, change, 0)

    problem = problem.with_data(
        {
            i: jnp.where(succeeded, leaf, lax.stop_gradient(leaf))
            for i, leaf in enumerate(problem.data)
            if isinstance(leaf, jax.core.Tracer) and jnp.issubdtype(leaf.dtype, jnp.inexact)
        }
    )
    x_change, cost_change = _changes(problem, minimum, {i: gated(change) for i, change in moving.items()})
    return minimum, changes._replace(x=gated(x_change), cost=gated(cost_change))


differentiable_minimum.defjvp(_rule, symbolic_zeros=True)


def _changes(problem: Problem, minimum: Minimum, moving: dict[int, Array]) -> tuple[Vector, Array]:
    """dx and d(cost), given the changes of some of the data, by position."""
    x = minimum.x
    basis, floor = lax.stop_gradient(minimum.system).whitening_basis()
    # On a CPU a batch goes member by member, to stay in cache. That saves a quarter of a gradient's time.
    orthonormal, residual, hessian = tuned(_local_model, _local_model)(problem, x, basis)

    def residual_and_gradient(values: dict[int, Array]) -> tuple[Array, Vector]:
        """r, and Jᵀr with r held fixed."""
        changed = problem.with_data(values)
        return changed.residual(x), changed.pull_back(x, residual)

    values = {i: problem.data[i] for i in moving}
    _, (residual_change, turn) = jax.jvp(residual_and_gradient, (values,), (moving,))
    gradient_change = matmul(orthonormal, residual_change) + matmul(basis, turn)
    x_change = -matmul(solve_semidefinite(hessian, gradient_change, floor), basis)
    # The cost is stationary in x, so only the data move it.
    return x_change, jnp.sum(residual * residual_change)


def _local_model(problem: Problem, x: Vector, basis: Array) -> tuple[Array, Array, Array]:
    """Qᵀ, r, and the Hessian in the basis whose vectors are the rows of `basis`."""
    orthonormal, residual = problem.linearize(x, basis)

    def bend(direction: Vector) -> Vector:
        """Σ rᵢ∇²rᵢ times a direction."""
        return jax.jvp(lambda x: problem.pull_back(x, residual), (x,), (direction,))[1]

    hessian = matmul(orthonormal, orthonormal.T) + matmul(jax.vmap(bend)(basis), basis.T)
    return orthonormal, residual, hessian
