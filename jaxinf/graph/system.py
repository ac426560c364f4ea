"""A graph's linear model, solved by conjugate gradients with a factorisation as the preconditioner.

With a new, exact factor that takes one iteration. The same code serves when the factor is a few steps old,
when rounding has spoilt it, when it has only diagonal blocks, and for the exact Hessian of Newton's method
and of the derivative.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.maths import divide_or_zero, einsum
from jaxinf._core.members import rarely
from jaxinf._core.records import record, static
from jaxinf.graph.elimination import Elimination, Factored
from jaxinf.graph.formulation import Residuals
from jaxinf.graph.jacobian import Blocks, Jacobian, column_norms, linearize
from jaxinf.graph.stiffness import Stiffness, without_rounding
from jaxinf.linalg.conjugate_gradients import Ending, Iterate, Operator
from jaxinf.linalg.qr import length, safe_length
from jaxinf.nonlinear.iterative import FORCING, IterativeSolver, OperatorSystem, iteration_limit, scaled
from jaxinf.nonlinear.problem import Problem, Vector
from jaxinf.nonlinear.steps import LevenbergMarquardt
from jaxinf.nonlinear.stopping import rounding
from jaxinf.nonlinear.system import Step, System, shortened
from jaxinf.nonlinear.terms import Term
from jaxinf.nonlinear.trust_region import Settings, State

FIRST_DAMPING_WITH_LANDMARKS = 1e-4  # a point seen from nearby places is all but free along its ray
LEAST_DAMPING_WITH_LANDMARKS = 1e-10  # far below float32's jitter, which only the preconditioner has
DAMPING_FALL = 10  # the most in one step
DAMPING_FALL_WITH_LANDMARKS = 4
NEAR = 0.2  # a factor is kept after a step that removed at most this part of the residual,
FEW_ITERATIONS = 2  # and needed at most this many iterations
MOST_ITERATIONS_WITH_A_FACTOR = 200
FIRST_ESTIMATE_ERROR = 0.25
MOST_SLOPE_NOISE = 0.01


class Memory(NamedTuple):
    """The last factor, and how it has served."""

    factored: Factored
    norms: Vector  # the units that it is in
    damping: Array  # that it was formed with
    jitter: Array  # added to the diagonal, so that rounding or a gauge leaves it positive definite
    is_good: Array  # whether the last solve suggests that it will serve the next too
    has_soft_slope: Array  # whether the cost has sloped along a direction that seemed flat


@record
class GraphSolver(IterativeSolver):
    """The linear solver for one structure."""

    elimination: Any  # an `Elimination` or a `DenseElimination`
    has_gauge: bool = static()
    max_iterations: int | None = static()

    def prepared(self, problem: Problem, x0: Any, args: tuple[Any, ...]) -> "GraphSolver":
        is_exact = self.elimination.is_exact
        limit = MOST_ITERATIONS_WITH_A_FACTOR if is_exact else iteration_limit(self.max_iterations, problem)
        return dataclasses.replace(self, max_iterations=limit)

    def blank(self, problem: Problem, x: Vector, settings: Settings) -> "GraphSystem":
        def parts(problem: Problem, elimination: Elimination, x: Vector) -> tuple[Blocks, Factored]:
            _, blocks = linear_model(problem, x)
            return blocks, _factorize(elimination, Jacobian.of(problem, blocks), x, x)

        shapes = jax.eval_shape(parts, problem, self.elimination, x)
        blocks, factored = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        eps, zero = float(jnp.finfo(x.dtype).eps), jnp.zeros((), x.dtype)
        # Along a gauge, the gradient's rounding error is divided by the jitter.
        jitter = eps**0.65 if self.has_gauge else 8 * eps
        memory = Memory(factored, jnp.zeros_like(x), zero, zero + jitter, jnp.bool_(False), jnp.bool_(False))
        has_landmarks = self.elimination.landmarks is not None
        damping = zero + FIRST_DAMPING_WITH_LANDMARKS * has_landmarks
        return GraphSystem.blank(problem, x, self, settings, memory, blocks, damping, Stiffness.none(x.dtype))

    def model(self, problem: Problem, state: State, settings: Settings) -> "GraphSystem":
        assert isinstance(state.system, GraphSystem)
        residuals, blocks = linear_model(problem, state.trial)
        jacobian = Jacobian.of(problem, blocks)
        norms = column_norms(problem, jacobian)
        # The norms of landmarks differ widely without any stiff factor.
        residuals, stiffness = without_rounding(
            residuals, jacobian, norms, state.trial, checks_links=self.elimination.landmarks is None
        )
        norm = safe_length(problem.joined(residuals))
        gradient = jacobian.pull([divide_or_zero(residual, norm) for residual in residuals])
        moved = state.system.moved(problem, state.trial, norm, norms, gradient)
        return dataclasses.replace(moved, blocks=blocks, stiff=stiffness)

    def corrects(self, rule: Any) -> bool:
        return self.elimination.landmarks is not None and isinstance(rule, LevenbergMarquardt)

    def correction(self, problem: Problem, state: State) -> Vector:
        """A step for the landmarks alone: the model misses how their moves combine with their viewers'."""
        assert isinstance(state.system, GraphSystem)
        norms, damping = state.system.norms, state.damping + state.system.memory.jitter

        def step() -> Vector:
            residuals, blocks = linear_model(problem, state.trial)
            jacobian = Jacobian.of(problem, blocks)
            return self.elimination.landmark_step(jacobian, residuals, norms, damping)

        return rarely(state.damping > 0, step, jnp.zeros_like(state.x))

    def inverse(self, point: Array, norms: Vector, memory: Memory) -> Operator:
        units = jnp.where(memory.norms > 0, divide_or_zero(norms, memory.norms), 1)
        return scaled(lambda v: _solve(self.elimination, memory.factored, v), units)


# These are jitted so that each is traced once.
@jax.jit
def linear_model(problem: Problem, x: Vector) -> tuple[list[Array], Blocks]:
    """The residuals and the Jacobian to take steps by, without the constants of the priors."""
    assert isinstance(problem.function, Residuals)
    residuals, blocks = linearize(problem, x if problem.chart is None else problem.chart.anchor, Term.model)
    count = len(problem.function.stacks)
    # The loop would copy a constant Jacobian in every iteration.
    pairs = zip(problem.function.priors, blocks[count:], strict=True)
    blocks = blocks[:count] + [[] if own[0] is priors.root else own for priors, own in pairs]
    return residuals[:count] + [own.at[:, -1].set(0) for own in residuals[count:]], blocks


@jax.jit
def _factorize(elimination: Elimination, jacobian: Jacobian, norms: Vector, extra: Array) -> Factored:
    return elimination.factorize_in(jacobian, divide_or_zero(1, norms), jnp.where(norms > 0, extra, 1))


@jax.jit
def _solve(elimination: Elimination, factored: Factored, b: Vector) -> Vector:
    return elimination.solve(factored, b)


def _slopes_where_flat(end: Iterate) -> Array:
    """Whether a solve ended on a flat direction along which the gradient is more than rounding error."""
    return end.ended(Ending.FLAT) & (end.energy > 8 * jnp.finfo(end.x.dtype).eps * length(end.direction))


@record
class GraphSystem(OperatorSystem):
    """The model as the blocks of its Jacobian. Its "Gauss-Newton step" has the damping in it."""

    is_iterative: ClassVar[bool] = False  # a step is short only if the model's minimum is near

    blocks: Blocks
    damping: Array  # in units of the squared column norms
    stiff: Stiffness

    @property
    def cost(self) -> Array:
        constants = sum(priors.constant for priors in self._function.priors)
        return self.norm**2 / 2 + self.stiff.lost_in_priors + self.stiff.lost_in_links + constants

    @property
    def slope_noise(self) -> Array:
        # Each move rounds the residuals of stiff links anew.
        return jnp.where(self.stiff.has_links, jnp.minimum(rounding(self.x, self), MOST_SLOPE_NOISE), 0)

    @property
    def slope_error(self) -> float:
        return 0 if self._function.first is None else FIRST_ESTIMATE_ERROR

    @property
    def _function(self) -> Residuals:
        function = self.context.problem.function
        assert isinstance(function, Residuals)
        return function

    @property
    def jacobian(self) -> Jacobian:
        """J."""
        return Jacobian.of(self.context.problem, self.blocks)

    @property
    def is_deficient(self) -> Array:
        return jnp.bool_(False)  # a variable without effect simply stays where it is

    @property
    def forgets_scales(self) -> bool:
        return self._has_landmarks  # or one that recedes would fill the region with a move of no effect

    def curvature(self) -> Operator:
        if self.context.settings.rule.is_second_order:
            return super().curvature()
        return lambda v: self.jacobian.pull(self.jacobian.push(v))

    def along(self, step: Vector) -> tuple[Array, Array]:
        slope, curvature = super().along(step)
        rule = self.context.settings.rule
        if rule.is_second_order:
            return slope, curvature
        if isinstance(rule, LevenbergMarquardt):
            # Its steps are multiples of the solution, along which the solve has found the curvature.
            multiple = divide_or_zero(slope, jnp.sum(self.cosines * self.solution))
            return slope, multiple**2 * (self.reducible**2 - self.damping * jnp.sum(self.solution**2))
        moving = jnp.where(self.norms > 0, divide_or_zero(step, self.norm), 0)
        # XLA would fuse a sum of squares with the products before it, into something five times slower.
        change = self.context.problem.joined(self.jacobian.push(moving))
        return slope, einsum("i,i->", change, change)

    def first_radius(self, rule: Any, start_size: Array) -> Array:
        if self._has_landmarks or not isinstance(rule, LevenbergMarquardt):
            return super().first_radius(rule, start_size)
        # The origin of a graph means nothing, and the far end of a chain moves much more than any link.
        return jnp.full_like(start_size, jnp.inf)

    def for_region(self, rule: Any, before: System, scale: Vector, radius: Array) -> Self:
        """The damping that would have brought the last step to the edge, were all curvatures as along it."""
        assert isinstance(before, GraphSystem)
        if not isinstance(rule, LevenbergMarquardt):
            return dataclasses.replace(self, damping=jnp.zeros_like(self.damping))
        fall, least = DAMPING_FALL, self.memory.jitter
        if self._has_landmarks:
            scale, fall = before.norms, DAMPING_FALL_WITH_LANDMARKS
            least = jnp.minimum(least, LEAST_DAMPING_WITH_LANDMARKS)
        excess = safe_length(scale * before.gauss_newton_step()) / radius - 1
        damping = jnp.maximum(before.damping + before._stiffness * excess, before.damping / fall)
        return dataclasses.replace(self, damping=jnp.where(damping > least, damping, 0))

    def restricted(self, free: Array | None, shift: Vector | None = None) -> Self:
        assert free is None and shift is None
        solver, memory = self.context.solver, self.memory
        assert isinstance(solver, GraphSolver)

        def refactored(memory: Memory) -> Memory:
            factored = _factorize(solver.elimination, self.jacobian, self.norms, self.damping + memory.jitter)
            return Memory(
                factored, self.norms, self.damping, memory.jitter, jnp.bool_(True), memory.has_soft_slope
            )

        def attempt(carry: tuple[Memory, Iterate | None]) -> tuple[Memory, Iterate]:
            # A `cond` would copy the factor when it is kept.
            memory = lax.while_loop(lambda memory: ~memory.is_good, refactored, carry[0])
            end = dataclasses.replace(self, memory=memory)._solve(self.norms)
            is_good = jnp.isfinite(end.energy)
            jitter = memory.jitter * jnp.where(is_good, 1, 10).astype(self.x.dtype)
            # It is no gauge, then, and the solve is repeated with a closer look.
            is_known = memory.has_soft_slope | self.stiff.has_links
            is_news = _slopes_where_flat(end) & ~is_known & (not self._has_landmarks)
            return memory._replace(
                jitter=jitter, is_good=is_good & ~is_news, has_soft_slope=memory.has_soft_slope | is_news
            ), end

        def goes_on(carry: tuple[Memory, Iterate]) -> Array:
            memory, end = carry
            return (end.iterations < 0) | (
                ~memory.is_good & (memory.jitter < 0.1) & jnp.isfinite(self.norms.sum() + self.norm)
            )

        is_like = (self.damping <= 2 * memory.damping) & (memory.damping <= 2 * self.damping)
        zero = jnp.zeros_like(self.x)
        untried = Iterate(zero, zero, zero, self.norm, self.norm, jnp.int32(0), jnp.int32(-1))
        memory, end = lax.while_loop(
            goes_on, attempt, (memory._replace(is_good=memory.is_good & is_like), untried)
        )

        solved = dataclasses.replace(self, solution=end.x, is_convex=~end.ended(Ending.CURVES_DOWN))
        is_exact = solver.elimination.is_exact
        # With landmarks, a new factor costs only as much as a few iterations.
        is_good = (
            is_exact
            & (not self._has_landmarks)
            & (solved.reducible <= NEAR)
            & (end.iterations <= FEW_ITERATIONS)
            & ~((self.stiff.has_links | memory.has_soft_slope) & end.ended(Ending.FLAT))
        )
        # With an old factor, a soft direction passes for flat.
        is_blind = (self.stiff.has_links | memory.has_soft_slope) & jnp.any(memory.norms != self.norms)
        is_accurate = end.ended(Ending.SOLVED) | (end.ended(Ending.FLAT) & ~is_blind)
        return dataclasses.replace(solved, memory=memory._replace(is_good=is_good), is_accurate=is_accurate)

    @property
    def is_solved(self) -> Array:
        return self.is_accurate & (self.damping <= self._stiffness / 2)

    def within(self, gauss_newton: Vector, scale: Vector, radius: Array) -> Step:
        if self.context.settings.rule.is_second_order:
            return super().within(gauss_newton, scale, radius)
        return Step(
            shortened(gauss_newton, self.extent(gauss_newton, scale), radius / self.norm), self.damping
        )

    @property
    def _has_landmarks(self) -> bool:
        solver = self.context.solver
        return isinstance(solver, GraphSolver) and solver.elimination.landmarks is not None

    @property
    def _stiffness(self) -> Array:
        """The curvature along the step, with the damping."""
        return divide_or_zero(self.reducible, length(self.solution)) ** 2

    def _product(self, scale: Vector) -> Operator:
        undamped, weights = super()._product(scale), self.damping * divide_or_zero(self.norms, scale) ** 2
        return lambda v: undamped(v) + weights * v

    def _solve(self, scale: Vector, edge: Array | None = None) -> Iterate:
        solver = self.context.solver
        assert isinstance(solver, GraphSolver)
        if not solver.elimination.is_exact or edge is not None:
            return super()._solve(scale, edge)
        gradient, eps = self.gradient(scale), float(jnp.finfo(scale.dtype).eps)
        size, is_wide = length(gradient), jnp.finfo(scale.dtype).bits > 32
        # In float32 the jitter hides a long graph's softest modes, and only further iterations find them.
        is_near = (lambda _, rest, __: rest <= FORCING * size) if is_wide else self._criterion(scale)
        if self._has_landmarks or self.context.settings.rule.is_second_order:
            return self.iterate(self._product(scale), scale, is_near)

        has_links = self.stiff.has_links | self.memory.has_soft_slope

        def is_solved(solution: Vector, rest: Array, iterations: Array) -> Array:
            # The variables of a stiff link move together so softly that the jitter holds them back.
            held_back = self.memory.jitter * length(solution)
            is_slight = held_back * length(solution) <= -FORCING * jnp.sum(gradient * solution)
            is_released = ~has_links | is_slight | (rest <= FORCING * held_back)
            is_noise = has_links & (rest <= (eps if is_wide else eps / 16))
            return (is_near(solution, rest, iterations) & is_released) | is_noise

        # A product by way of J resolves curvatures down to about eps². But the gauge of an old factor has a
        # little curvature here, and the solve would follow it far.
        looks_closer = has_links & jnp.all(self.memory.norms == self.norms)
        magnification = jnp.where(looks_closer, eps**-0.7, 1).astype(scale.dtype)
        return self.iterate(self._product(scale), scale, is_solved, magnification=magnification)
