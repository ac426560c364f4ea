"""What the solvers that use conjugate gradients share: the model as an operator, and the derivative."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.arguments import as_count
from jaxinf._core.maths import divide_or_zero
from jaxinf._core.members import rarely
from jaxinf._core.records import record, static
from jaxinf.linalg.conjugate_gradients import Ending, Iterate, Operator, conjugate_gradients
from jaxinf.linalg.qr import length, safe_length
from jaxinf.nonlinear.chart import Chart
from jaxinf.nonlinear.problem import Function, Problem, Vector
from jaxinf.nonlinear.stopping import rounding
from jaxinf.nonlinear.system import RADIUS_SLACK, LinearSolver, SecondOrder, Step, System
from jaxinf.nonlinear.trust_region import Settings

FORCING = 0.01  # how far a step's solve reduces the gradient of the model, until the end is near
LEAST_ITERATIONS = 20  # before a loose solve may end: in a narrow valley, the first few only find its floor
CURVATURE_TRIALS = 30


class IterativeSolver(LinearSolver):
    """A solver whose systems are `OperatorSystem`s."""

    max_iterations: int | None

    @abc.abstractmethod
    def inverse(self, point: Array, norms: Vector, memory: Any) -> Operator | None:
        """Roughly (JᵀJ)⁻¹ at a point, for parameters in units of 1 / norms. None is the identity."""

    def solution_change(
        self, problem: Problem, x: Vector, free: Array | None, summary: tuple[Vector, Any]
    ) -> tuple[Array, Callable[[Array, Vector], Vector]]:
        solver, point, (norms, memory) = lax.stop_gradient((self, problem.point(x), summary))
        units = divide_or_zero(1, norms if free is None else jnp.where(free, norms, 0))
        residual, pull = jax.vjp(problem.complete_residual, x)
        hessian = scaled(_hessian(problem.complete_residual, x), units)

        def solve(product: Operator, b: Vector) -> Vector:
            return solver._solve_semidefinite(product, b, solver.preconditioning(point, norms, memory, units))

        def change(residual_change: Array, turn: Vector) -> Vector:
            gradient_change = (pull(residual_change)[0] + turn) * units
            return -units * lax.custom_linear_solve(hessian, gradient_change, solve, symmetric=True)

        return residual, change

    def preconditioning(self, point: Array, norms: Vector, memory: Any, units: Vector) -> Operator | None:
        """`inverse` for parameters in other `units`, of which zero holds one still."""
        inverse = self.inverse(point, norms, memory)
        return None if inverse is None else scaled(inverse, divide_or_zero(1, norms * units))

    def _solve_semidefinite(self, product: Operator, b: Vector, precondition: Operator | None) -> Vector:
        """The shortest least-squares solution, or NaN if the iteration does not converge."""
        eps = float(jnp.finfo(b.dtype).eps)
        limit = self.max_iterations
        assert limit is not None

        def solve(b: Vector) -> tuple[Vector, Array]:
            size = safe_length(b)

            def attempt(carry: tuple[Vector, Array, Array, Array]) -> tuple[Vector, Array, Array, Array]:
                _, _, tolerance, tries = carry

                def is_solved(y: Vector, rest: Array, iterations: Array) -> Array:
                    # No iteration gets below the rounding error of a product, unless it diverges.
                    return rest <= tolerance + jnp.where(length(y) < 0.01 / eps, eps * length(y), 0)

                end = conjugate_gradients(product, divide_or_zero(b, size), is_solved, limit, precondition)
                return end.x * size, end.ended(Ending.SOLVED), 2 * end.least_rest, tries + 1

            # A trace of the null space in b makes the iteration turn away at last. A second run stops before
            # that.
            def goes_on(carry: tuple[Vector, Array, Array, Array]) -> Array:
                return ~carry[1] & (carry[2] < eps**0.4) & (carry[3] < 2)

            start = b, jnp.bool_(False), jnp.full((), eps**0.8, b.dtype), jnp.int32(0)
            return lax.while_loop(goes_on, attempt, start)[:2]

        # In reverse mode b can reach far into the null space, where no solution follows it. Then stage 1
        # projects it on the range, by solving for A b, and stage 2 solves for that projection.
        def stage(carry: tuple[Vector, Array]) -> tuple[Vector, Array]:
            before, index = carry
            solution, is_solved = solve(jnp.where(index == 0, b, jnp.where(index == 1, product(b), before)))
            is_last = (index == 2) | (is_solved == (index == 0))
            return jnp.where(is_solved, solution, jnp.nan), jnp.where(is_last, 3, index + 1)

        return lax.while_loop(lambda carry: carry[1] < 3, stage, (b, jnp.int32(0)))[0]


class _Context:
    """What all the models of one solve share. It stays out of the loop's state, which would copy it."""

    def __init__(self, problem: Problem, solver: IterativeSolver, settings: Settings) -> None:
        self.problem, self.solver, self.settings = problem, solver, settings


@record
class OperatorSystem(System):
    """The model as its point and its gradient."""

    is_iterative: ClassVar[bool] = True

    context: _Context = static()
    chart: Chart | None
    widening: Array | None
    memory: Any  # what the solver's preconditioner keeps
    x: Vector
    norm: Array
    norms: Vector
    cosines: Vector  # Jᵀr / (norms · |r|)
    free: Array
    solution: Vector  # the Gauss-Newton step, in units of |r| / norms
    is_accurate: Array
    is_convex: Array  # along every direction that the solve for that step tried

    @classmethod
    def blank(
        cls, problem: Problem, x: Vector, solver: IterativeSolver, settings: Settings, memory: Any, *more: Any
    ) -> Self:
        """The model of a residual that is zero everywhere."""
        zero, place = jnp.zeros_like(x), (problem.chart, problem.widening)
        numbers = (
            jnp.zeros((), x.dtype),
            zero,
            zero,
            jnp.ones(x.shape, bool),
            zero,
            jnp.bool_(False),
            jnp.bool_(True),
        )
        return cls(_Context(problem, solver, settings), *place, memory, x, *numbers, *more)

    def moved(self, problem: Problem, x: Vector, norm: Array, norms: Vector, gradient: Vector) -> Self:
        """The model at another point, given |r|, the column norms and Jᵀr / |r| there."""
        return dataclasses.replace(
            self,
            chart=problem.chart,
            widening=problem.widening,
            x=x,
            norm=norm,
            norms=norms,
            cosines=divide_or_zero(gradient, norms),
        )

    @property
    def problem(self) -> Problem:
        """The problem, in the coordinates of x."""
        return dataclasses.replace(self.context.problem, chart=self.chart, widening=self.widening)

    def curvature(self) -> Operator:
        """Multiplication by the model's Hessian."""
        if self.context.settings.rule.is_second_order:
            return _hessian(self.problem.residual, self.x)
        _, push = jax.linearize(self.problem.model, self.x)
        return lambda v: jax.linear_transpose(push, self.x)(push(v))[0]

    def iterate(
        self,
        product: Operator,
        scale: Vector,
        is_solved: Callable[..., Array],
        edge: Array | None = None,
        magnification: Array | float = 1.0,
    ) -> Iterate:
        """Conjugate gradients on the free parameters, in units of |r| / scale.

        A direction counts as flat once its curvature times `magnification` is lost in rounding.
        """
        solver, units = self.context.solver, divide_or_zero(1, jnp.where(self.free, scale, 0))
        assert solver.max_iterations is not None
        precondition = solver.preconditioning(self.problem.point(self.x), self.norms, self.memory, units)
        return conjugate_gradients(
            lambda v: magnification * product(v),
            -magnification * self.gradient(scale),
            lambda x, rest, count: is_solved(x, rest / magnification, count),
            solver.max_iterations,
            precondition,
            edge,
        )

    @property
    def residual_norm(self) -> Array:
        return self.norm

    @property
    def column_norms(self) -> Vector:
        return self.norms

    @property
    def is_deficient(self) -> Array:
        return jnp.any(self.free & (self.norms == 0))

    @property
    def reducible(self) -> Array:
        return self._reduction(self.solution)

    @property
    def is_solved(self) -> Array:
        return self.is_accurate

    @property
    def may_hide_a_saddle(self) -> Array:
        return jnp.bool_(True)  # the rank is not known

    def gradient(self, scale: Vector) -> Vector:
        return jnp.where(self.free, self.cosines, 0) * divide_or_zero(self.norms, scale)

    def along(self, step: Vector) -> tuple[Array, Array]:
        scaled = step * self.sensitivity()
        return jnp.sum(scaled * self.cosines), jnp.sum(scaled * self._product(self.norms)(scaled))

    def restricted(self, free: Array | None, shift: Vector | None = None) -> Self:
        cosines = self.cosines
        if shift is not None:
            cosines = cosines + self._product(self.norms)(shift * self.sensitivity())
        system = dataclasses.replace(self, cosines=cosines, free=self.free if free is None else free)
        end = system._solve(self.norms)
        is_accurate = end.ended(Ending.SOLVED) & system._may_end(end.x)
        is_convex = ~end.ended(Ending.CURVES_DOWN)
        return dataclasses.replace(system, solution=end.x, is_accurate=is_accurate, is_convex=is_convex)

    def gauss_newton_step(self) -> Vector:
        return divide_or_zero(self.solution, self.norms) * self.norm

    def shortest(self, gauss_newton: Vector, scale: Vector) -> Vector:
        # From zero, the iteration keeps out of the null space. It does not move if the cost curves down.
        descent = -divide_or_zero(self.gradient(self.norms), self.norms) * self.norm
        return jnp.where(jnp.any(gauss_newton != 0), gauss_newton, descent)

    def within(self, gauss_newton: Vector, scale: Vector, radius: Array) -> Step:
        edge = radius / self.norm

        def to_the_edge() -> Vector:
            return divide_or_zero(self._solve(scale, edge).x, scale) * self.norm

        is_outside = self.extent(gauss_newton, scale) > (1 + RADIUS_SLACK) * edge
        return Step.undamped(rarely(is_outside | ~self.is_convex, to_the_edge, gauss_newton))

    def second_order_model(self, hessian: Operator, scale: Vector) -> SecondOrder:
        # In these units the largest curvature is of order one.
        norms = jnp.where(self.norms > 0, self.norms, scale)
        product, slopes = scaled(hessian, scale / norms), self.gradient(norms)
        probe = jnp.where(self.free, jnp.cos(jnp.arange(len(scale), dtype=scale.dtype) ** 2), 0)
        level = float(jnp.finfo(scale.dtype).eps) ** 0.5
        search = conjugate_gradients(product, probe, lambda _, rest, __: rest <= level, CURVATURE_TRIALS)
        curves_down = search.ended(Ending.CURVES_DOWN)

        def newton() -> Array:
            size, limit = length(slopes), self.context.solver.max_iterations
            assert limit is not None
            end = conjugate_gradients(product, slopes, lambda _, rest, __: rest <= FORCING * size, limit)
            gain = jnp.maximum(jnp.sum(slopes * end.x), jnp.mean(slopes**2)) / 2
            return jnp.where(end.ended(Ending.UNFINISHED), jnp.inf, gain)

        return SecondOrder(-curves_down.astype(scale.dtype), length(slopes), newton)

    def summary(self) -> tuple[Vector, Any]:
        return self.norms, self.memory

    def _product(self, scale: Vector) -> Operator:
        return scaled(self.curvature(), divide_or_zero(1, scale))

    def _reduction(self, solution: Vector) -> Array:
        return jnp.sqrt(jnp.abs(jnp.sum(self.cosines * solution)))

    def _may_end(self, solution: Vector) -> Array:
        """Whether a step is so small that the solver might stop because of it."""
        tolerance = jnp.maximum(self.context.settings.stopping.tolerance, jnp.finfo(self.x.dtype).eps)
        is_short = length(solution) <= tolerance * safe_length(self.x * self.sensitivity())
        return is_short | (self._reduction(solution) <= 2 * rounding(self.x, self))

    def _solve(self, scale: Vector, edge: Array | None = None) -> Iterate:
        """Minimise the model, in units of |r| / scale. An `edge` is given only if the step will reach it."""
        product = self._product(jnp.where(self.free, scale, 0))
        return self.iterate(product, scale, self._criterion(scale, edge), edge)

    def _criterion(self, scale: Vector, edge: Array | None = None) -> Callable[[Vector, Array, Array], Array]:
        """When that solve may end."""
        eps = float(jnp.finfo(scale.dtype).eps)
        size = length(self.gradient(scale))
        # Below the gradient's own rounding error, a singular system has no solution.
        noise = jnp.minimum(eps * len(scale) ** 0.5, size / 4)

        def is_solved(solution: Vector, rest: Array, iterations: Array) -> Array:
            # A loose solve misses weak directions, along which the true step may be far from small.
            is_tight = edge is not None or (iterations < LEAST_ITERATIONS) | self._may_end(solution)
            return rest <= jnp.where(is_tight, eps**0.5 * size, FORCING * size) + noise

        return is_solved


def iteration_limit(given: int | None, problem: Problem) -> int:
    """The most iterations for one linear solve."""
    return min(2000 + 10 * problem.columns, 20_000) if given is None else as_count(given, "max_iterations")


def scaled(product: Operator, units: Vector) -> Operator:
    """A symmetric operator, for a vector that is given in `units`."""
    return lambda v: product(v * units) * units


def _hessian(residual: Function, x: Vector) -> Operator:
    def gradient(x: Vector) -> Vector:
        value, pull = jax.vjp(residual, x)
        return pull(value)[0]

    return jax.linearize(gradient, x)[1]
