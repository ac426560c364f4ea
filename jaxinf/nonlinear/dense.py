"""The default linear solver: a dense Jacobian, reduced with the accuracy of QR."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.kernel import tuned
from jaxinf._core.maths import divide_or_zero, einsum, matmul
from jaxinf._core.members import rarely
from jaxinf._core.records import record, static
from jaxinf._core.rules import with_its_rule
from jaxinf.linalg.matrix import product
from jaxinf.linalg.qr import is_small
from jaxinf.linalg.semidefinite import solve_semidefinite
from jaxinf.nonlinear.dense_system import DenseSystem
from jaxinf.nonlinear.problem import Problem, Vector, bend, linearize, unit_gradient
from jaxinf.nonlinear.system import LinearSolver
from jaxinf.nonlinear.trust_region import Settings, State, free_parameters

# A Jacobian and its factor cost about as much as n / 4 gradients.
LEAST_COLUMNS_TO_REUSE = 8
LEAST_COLUMNS_TO_REUSE_FROM_AFAR = 64
SLOWEST_RATE = 0.4  # at which steps may shrink under an old factor
NEAR = 0.02  # a relative change of x


@record
class Dense(LinearSolver):
    """Form the Jacobian and factor it. This is the default.

    Attributes:
        max_entries: With m residuals and n parameters, a larger (m + n) · n is refused. The default
            is 4 GiB in float64, and a solve holds a few arrays of that size.
    """

    max_entries: int = static(default=2**29)

    def prepared(self, problem: Problem, x0: Any, args: tuple[Any, ...]) -> "Dense":
        self.expect_to_fit(problem, "use linear_solver=ConjugateGradients() or minibatch_least_squares")
        return self

    def expect_to_fit(self, problem: Problem, advice: str) -> None:
        """Raise `ValueError` if the Jacobian is too large to form."""
        devices = 1 if problem.mesh is None else problem.mesh.size
        if (problem.rows // devices + problem.columns) * problem.columns > self.max_entries:
            raise ValueError(
                f"a dense Jacobian of {problem.rows:,} residuals and {problem.columns:,} parameters, with "
                f"its factor, has over {self.max_entries:,} entries: {advice}, or raise Dense(max_entries=)"
            )

    def blank(self, problem: Problem, x: Vector, settings: Settings) -> DenseSystem:
        blank = DenseSystem.blank(x)
        is_costly = problem.columns >= LEAST_COLUMNS_TO_REUSE and not is_small(problem.columns, problem.rows)
        reuses = is_costly and not settings.rule.is_second_order
        return dataclasses.replace(blank, drift=jnp.zeros((), x.dtype)) if reuses else blank

    def model(self, problem: Problem, state: State, settings: Settings) -> DenseSystem:
        assert isinstance(state.system, DenseSystem)
        if settings.rule.is_second_order:
            return _newton_model(problem, state.trial)

        def fresh() -> DenseSystem:
            return DenseSystem.of(*linearize(problem.model, state.trial), problem.mesh)

        if state.system.drift is None:
            return fresh()
        old, is_kept = _with_the_old_factor(problem, state, state.system, settings)
        return rarely(
            ~is_kept, lambda: dataclasses.replace(fresh(), drift=jnp.zeros_like(old.residual_norm)), old
        )

    def solution_change(
        self, problem: Problem, x: Vector, free: Array | None, summary: DenseSystem
    ) -> tuple[Array, Callable[[Array, Vector], Vector]]:
        # Formed as it stands, H has the square of the Jacobian's condition number. In a basis W with J W = Q
        # orthonormal it is the identity plus a second-order term. Any constant W gives the same dx.
        basis, floor = lax.stop_gradient(summary).whitening_basis(free)
        # On a CPU a batch goes member by member, to stay in cache. That saves a quarter of a gradient's time.
        orthonormal, residual, bent = with_its_rule(tuned(_local_model, _local_model), problem, x, basis)
        hessian = einsum("ik,jk->ij", orthonormal, orthonormal) + product(bent, basis.T)

        def change(residual_change: Array, turn: Vector) -> Vector:
            gradient_change = matmul(orthonormal, residual_change) + matmul(basis, turn)
            return -matmul(solve_semidefinite(hessian, gradient_change, floor), basis)

        return residual, change


def _with_the_old_factor(
    problem: Problem, state: State, before: DenseSystem, settings: Settings
) -> tuple[DenseSystem, Array]:
    """The model from the gradient at the trial point and the factor at hand, and whether it will do.

    Such models lead to the same minimum. They do while the steps shrink fast, but a factor from afar does not
    get to end the solve, since the Jacobian may have lost much of its strength on the way.
    """
    x = state.trial
    assert before.drift is not None
    move = jnp.max(divide_or_zero(jnp.abs(x - state.x), jnp.maximum(state.progress.reach, jnp.abs(x))))
    # Far from the origin every move looks small. One that changes the residual much must be smaller still.
    drift = before.drift + jnp.where(state.promise <= 0.1 * before.residual_norm, move, 1e4 * move)

    def attempt() -> tuple[DenseSystem, Array]:
        old = before.with_gradient(*unit_gradient(problem.model, x, problem.model(x)))
        reduced = old.restricted(free_parameters(problem.box, x, old))
        is_fast = reduced.reducible * old.residual_norm <= SLOWEST_RATE * state.promise
        ends = settings.stopping.has_converged(x, reduced, reduced.gauss_newton_step(), state.progress, 0)
        is_rejected = old.residual_norm > 1.01 * before.residual_norm
        return dataclasses.replace(old, drift=drift), jnp.where(ends, drift <= NEAR, is_fast) | is_rejected

    is_worth_trying = (drift <= NEAR) | (problem.columns >= LEAST_COLUMNS_TO_REUSE_FROM_AFAR)
    return rarely(
        is_worth_trying & ~state.is_start & ~before.is_deficient, attempt, (before, jnp.bool_(False))
    )


def _local_model(problem: Problem, x: Vector, basis: Array) -> tuple[Array, Array, Array]:
    """Qᵀ, r, and `bend` for the rows of `basis`."""
    orthonormal, residual = linearize(problem.complete_residual, x, basis)
    return orthonormal, residual, bend(problem.complete_residual, x, residual, basis)


def _newton_model(problem: Problem, x: Vector) -> DenseSystem:
    columns, residual = linearize(problem.residual, x)
    system = DenseSystem.of(columns, residual, problem.mesh)
    units, free = divide_or_zero(1, system.column_norms), free_parameters(problem.box, x, system)
    # The curvature in a parameter that a bound holds must not be flipped into the others.
    units = units if free is None else jnp.where(free, units, 0)
    second_order = bend(problem.residual, x, residual, jnp.diag(units)) * units[None]
    is_usable = jnp.all(jnp.isfinite(second_order)) & jnp.all(jnp.isfinite(system.column_norms))
    return rarely(is_usable, lambda: system.with_curvature(second_order), system)
