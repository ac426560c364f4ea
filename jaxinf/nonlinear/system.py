"""What the loop, the step rules and the implicit derivative ask of a linear solver."""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxinf._core.maths import divide_or_zero
from jaxinf.linalg.qr import safe_length
from jaxinf.nonlinear.problem import Problem, Vector

if TYPE_CHECKING:
    from jaxinf.nonlinear.trust_region import Settings, State

RADIUS_SLACK = 0.1  # the radius is a guess, so a step need not meet it more closely than this


class Step(NamedTuple):
    """A change of x, and the Levenberg-Marquardt damping that gave it."""

    vector: Vector
    damping: Array

    @classmethod
    def undamped(cls, vector: Vector) -> "Step":
        """A step that was found in another way."""
        return cls(vector, jnp.zeros((), vector.dtype))


class SecondOrder(NamedTuple):
    """What the exact Hessian says about a point, in parameters that are scaled to curvatures of order one."""

    least_curvature: Array  # over the largest
    slope: Array  # the length of the gradient
    newton_decrease: Callable[[], Array]  # as a fraction of |r|²


class System(abc.ABC):
    """The linear model of the residual at one point, r + J p.

    Changes of the residual are given as fractions of |r|, and changes of the cost as fractions of |r|². They
    have no units, and so stay in range where the cost itself would overflow or vanish. Whatever needs a solve
    may be asked only of a system that `restricted` returned.
    """

    is_iterative: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def residual_norm(self) -> Array:
        """|r|."""

    @property
    @abc.abstractmethod
    def column_norms(self) -> Vector:
        """How strongly the residual responds to each parameter."""

    @property
    @abc.abstractmethod
    def is_deficient(self) -> Array:
        """Whether some change of the parameters is known to leave the model as it is."""

    @property
    @abc.abstractmethod
    def reducible(self) -> Array:
        """|J p| / |r| for the Gauss-Newton step p: the part of the residual that the model can remove."""

    @property
    def cost(self) -> Array:
        """½|r|²."""
        return self.residual_norm**2 / 2

    @property
    def is_solved(self) -> Array | bool:
        """Whether the Gauss-Newton step is accurate enough to stop by."""
        return True

    @property
    def slope_noise(self) -> Array | None:
        """If even the slopes cannot judge the shortest steps: the |J p| / |r| up to which they cannot."""
        return None

    @property
    def slope_error(self) -> float:
        """For a Jacobian that is not the residual's own: how far its slopes may be off, over |J p| |r|."""
        return 0

    @property
    def forgets_scales(self) -> bool:
        """Whether steps are measured by the present column norms, and not by the largest so far."""
        return False

    @property
    def may_hide_a_saddle(self) -> Array:
        """Whether a symmetry, which costs the Jacobian rank, may have led to a saddle point."""
        return self.is_deficient

    @abc.abstractmethod
    def gradient(self, scale: Vector) -> Vector:
        """Jᵀr / (scale · |r|)."""

    @abc.abstractmethod
    def along(self, step: Vector) -> tuple[Array, Array]:
        """The slope rᵀJ p / |r|² and the curvature |J p|² / |r|² of the model's cost along a step."""

    @abc.abstractmethod
    def restricted(self, free: Array | None, shift: Vector | None = None) -> Self:
        """The model of steps that start `shift` away and move only the `free` parameters (None for all)."""

    @abc.abstractmethod
    def gauss_newton_step(self) -> Vector:
        """A minimiser of the model."""

    @abc.abstractmethod
    def shortest(self, gauss_newton: Vector, scale: Vector) -> Vector:
        """Of all minimisers of the model, the one with the least |scale · step|."""

    @abc.abstractmethod
    def within(self, gauss_newton: Vector, scale: Vector, radius: Array) -> Step:
        """Nearly the minimiser of the model on |scale · step| ≤ radius."""

    @abc.abstractmethod
    def second_order_model(self, hessian: Callable[[Vector], Vector], scale: Vector) -> SecondOrder:
        """`hessian` multiplies by the exact Hessian, in parameters measured in units of |r| / scale."""

    @abc.abstractmethod
    def summary(self) -> Any:
        """What `LinearSolver.solution_change` needs of the last model."""

    def first_radius(self, rule: Any, start_size: Array) -> Array:
        """The radius to begin with, given |scale · x0|."""
        return jnp.asarray(rule.first_radius(start_size, self.residual_norm))

    def for_region(self, rule: Any, before: "System", scale: Vector, radius: Array) -> Self:
        """The system, told of the next step's region, if it can afford only one solve for each step."""
        return self

    def sensitivity(self) -> Vector:
        """The factors that turn a change of each parameter into a fraction of |r|."""
        return divide_or_zero(self.column_norms, self.residual_norm)

    def extent(self, step: Vector, scale: Vector) -> Array:
        """|scale · step| / |r|."""
        return safe_length(scale * step) / self.residual_norm


class LinearSolver(abc.ABC):
    """How the linear model is held and solved."""

    def prepared(self, problem: Problem, x0: Any, args: tuple[Any, ...]) -> "LinearSolver":
        """The solver for one problem. Raises `ValueError` if it does not suit it."""
        return self

    def corrects(self, rule: Any) -> bool:
        """Whether `correction` is to be added to this rule's steps."""
        return False

    def correction(self, problem: Problem, state: "State") -> Vector:
        """A further move from the trial point, which is cheap to find and likely to lower the cost."""
        raise NotImplementedError

    def own_derivative(self) -> Callable[..., tuple[Vector, Array]] | None:
        """If a solve ends elsewhere than at a minimum: (problem, x, summary, changes) → (dx, d cost)."""
        return None

    @abc.abstractmethod
    def blank(self, problem: Problem, x: Vector, settings: "Settings") -> System:
        """The model of a residual that is zero everywhere."""

    @abc.abstractmethod
    def model(self, problem: Problem, state: "State", settings: "Settings") -> System:
        """The model at the trial point."""

    @abc.abstractmethod
    def solution_change(
        self, problem: Problem, x: Vector, free: Array | None, summary: Any
    ) -> tuple[Array, Callable[[Array, Vector], Vector]]:
        """At a minimum: the complete residual r, and the map from (dr, dJᵀ r) to dx = −H⁻¹(Jᵀdr + dJᵀ r).

        H is the exact Hessian in the free parameters. The map is linear, and differentiable in the rest.
        """


def shortened(step: Vector, extent: Array, limit: Array) -> Vector:
    """The step, cut back to the limit if its extent is clearly beyond it."""
    return step * jnp.where(extent > (1 + RADIUS_SLACK) * limit, limit / extent, 1)
