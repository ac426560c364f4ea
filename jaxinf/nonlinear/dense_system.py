"""The linear model as the triangular factor of a dense Jacobian."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core import lapack
from jaxinf._core.devices import AnyMesh
from jaxinf._core.maths import divide_or_zero, matmul
from jaxinf._core.members import rarely
from jaxinf._core.records import record
from jaxinf.linalg.qr import Triangle, is_dependent, length, safe_length, solve_upper, triangularize
from jaxinf.nonlinear.problem import Vector
from jaxinf.nonlinear.system import RADIUS_SLACK, SecondOrder, Step, System, shortened

MOST_DAMPING_TRIALS = 10


@record
class DenseSystem(System):
    """r + J p, reduced by J = Q R diag(column_norms)."""

    triangle: Triangle
    drift: Array | None = None  # for a factor that is reused: how far x has moved since it was formed

    @classmethod
    def of(
        cls, columns: Float[Array, "n m"], residual: Float[Array, " m"], mesh: AnyMesh | None = None
    ) -> Self:
        """The model with Jacobian `columns.T`."""
        return cls(triangularize(columns, residual, mesh))

    @classmethod
    def blank(cls, x: Vector) -> Self:
        """The model of a residual that is zero everywhere."""
        zeros = jnp.zeros_like(x)
        return cls(Triangle(jnp.zeros(2 * x.shape, x.dtype), zeros, zeros, jnp.zeros((), x.dtype)))

    @property
    def residual_norm(self) -> Array:
        return self.triangle.target_norm

    @property
    def column_norms(self) -> Vector:
        return self.triangle.column_norms

    @property
    def is_deficient(self) -> Array:
        return jnp.any(is_dependent(self.triangle.factor))

    @property
    def reducible(self) -> Array:
        return length(self.triangle.projection)

    def gradient(self, scale: Vector) -> Vector:
        cosines = matmul(self.triangle.projection, self.triangle.factor)
        return cosines * divide_or_zero(self.column_norms, scale)

    def along(self, step: Vector) -> tuple[Array, Array]:
        change = self._change(step)
        return jnp.sum(change * self.triangle.projection), jnp.sum(change**2)

    def restricted(self, free: Array | None, shift: Vector | None = None) -> Self:
        if free is None:
            return self
        start = (
            self if shift is None else self._with(projection=self.triangle.projection + self._change(shift))
        )

        def decoupled() -> DenseSystem:
            # A column of its own for each held parameter keeps the rank, which a column of zeros would not.
            held = jnp.diag((~free).astype(self.column_norms.dtype))
            columns = jnp.concatenate([jnp.where(free[:, None], self.triangle.factor.T, 0), held], axis=1)
            new = triangularize(columns, jnp.pad(start.triangle.projection, (0, len(free))))
            return self._with(factor=new.factor, projection=new.projection * new.target_norm)

        return rarely(~jnp.all(free), decoupled, start)

    def gauss_newton_step(self) -> Vector:
        """It leaves alone each parameter whose column depends on earlier ones."""
        solution = solve_upper(self.triangle.factor, self.triangle.projection)
        return -divide_or_zero(solution, self.column_norms) * self.residual_norm

    def shortest(self, gauss_newton: Vector, scale: Vector) -> Vector:
        def by_a_trace_of_damping() -> Vector:
            return self.damped(self._least_damping(gauss_newton, scale), scale).gauss_newton_step()

        return rarely(self.is_deficient, by_a_trace_of_damping, gauss_newton)

    def within(self, gauss_newton: Vector, scale: Vector, radius: Array) -> Step:
        edge = radius / self.residual_norm
        least = self._least_damping(gauss_newton, scale)

        def refine(search: _Search) -> _Search:
            """Newton's method on 1 / |step|, which is almost linear in the damping, within a bracket."""
            model = self.damped(search.damping, scale)
            vector = model.gauss_newton_step()
            extent = self.extent(vector, scale)
            is_short = extent <= (1 + RADIUS_SLACK) * edge
            done = is_short & ((extent >= (1 - RADIUS_SLACK) * edge) | (search.damping <= least))
            lower = jnp.where(is_short, search.lower, search.damping)
            upper = jnp.where(is_short, search.damping, search.upper)
            direction = scale * vector / (self.residual_norm * extent)
            newton = search.damping + (extent / edge - 1) / model._inverse_form(direction, scale)
            between = jnp.maximum(1e-3 * upper, jnp.sqrt(lower) * jnp.sqrt(upper))
            damping = jnp.where((lower < newton) & (newton < upper), newton, between)
            step = Step(shortened(vector, extent, edge), search.damping)
            return _Search(step, damping, lower, upper, done, search.trials + 1)

        def goes_on(search: _Search) -> Array:
            return ~search.done & (search.trials < MOST_DAMPING_TRIALS)

        extent = self.extent(gauss_newton, scale)
        upper = length(self.gradient(scale)) / edge
        # This guess is exact if the model curves in every direction as it does along the undamped step.
        guess = (self.reducible / extent) ** 2 * (extent / edge - 1)
        # Without full rank the model has many minimisers, and a trace of damping picks the shortest.
        damping = jnp.where((guess > least) & ~self.is_deficient, guess, least)
        done = ((extent <= (1 + RADIUS_SLACK) * edge) & ~self.is_deficient) | ~(upper > 0)
        # If the gradient has underflowed there is no search, and the step must still shrink with the region.
        step = Step.undamped(shortened(gauss_newton, extent, edge))
        start = _Search(step, damping, jnp.zeros_like(upper), upper, done, jnp.int32(0))
        return lax.while_loop(goes_on, refine, start).step

    def second_order_model(self, hessian: Callable[[Vector], Vector], scale: Vector) -> SecondOrder:
        eps = jnp.finfo(scale.dtype).eps
        matrix = jax.vmap(hessian)(jnp.eye(len(scale), dtype=scale.dtype))
        # This scaling removes the arbitrary scale of a parameter that has had no effect so far.
        size = jnp.sqrt(jnp.maximum(jnp.abs(jnp.diagonal(matrix)), (self.column_norms / scale) ** 2))
        size = jnp.where(size > 0, size, 1)
        curvatures, axes = lapack.eigh(matrix / size[:, None] / size[None, :])
        slopes = matmul(self.gradient(scale) / size, axes)
        largest = jnp.max(jnp.abs(curvatures))
        decrease = jnp.sum(divide_or_zero(slopes**2, jnp.maximum(jnp.abs(curvatures), eps * largest))) / 2
        # Strong coupling between two parameters must not hide what moving one of them alone would gain.
        decrease = jnp.maximum(decrease, jnp.mean(slopes**2) / 2)
        return SecondOrder(divide_or_zero(curvatures[0], largest), length(slopes), lambda: decrease)

    def summary(self) -> Self:
        return self

    def damped(self, damping: Array, scale: Vector) -> Self:
        """The model whose cost has ½ · damping · |scale · p|² added."""
        triangle = self.triangle
        columns = triangle.factor.T * self.column_norms[:, None]
        columns = jnp.concatenate([columns, jnp.diag(jnp.sqrt(damping) * scale)], axis=1)
        residual = jnp.pad(triangle.projection * self.residual_norm, (0, len(scale)))
        return self.of(columns, residual)

    def with_gradient(self, gradient: Vector, norm: Array) -> Self:
        """The model with the same JᵀJ and another residual r, given Jᵀr / |r| and |r|."""
        cosines = divide_or_zero(gradient, self.column_norms)
        projection = solve_upper(self.triangle.factor, cosines, transposed=True)
        return self._with(projection=projection, target_norm=norm)

    def with_curvature(self, bend: Float[Array, "n n"]) -> Self:
        """Newton's model: the same gradient, and the Hessian JᵀJ + bend with its negative curvatures flipped.

        `bend` is for parameters in units of 1 / column_norms. Formed as it stands the Hessian would have the
        square of J's condition number, so it is taken relative to JᵀJ + |bend|, whose factor QR gives.
        """
        factor, identity = self.triangle.factor, jnp.eye(len(bend), dtype=bend.dtype)
        columns = jnp.concatenate([factor.T, jnp.sqrt(safe_length(bend.ravel())) * identity], axis=1)
        bound = triangularize(columns, jnp.pad(self.triangle.projection, (0, len(bend))))
        rows = jax.vmap(lambda b: solve_upper(bound.factor, b))(identity)
        basis = jnp.where(
            is_dependent(bound.factor)[:, None], 0, divide_or_zero(rows, bound.column_norms[None])
        )
        images = matmul(basis, factor.T)
        curvatures, axes = lapack.eigh(matmul(images, images.T) + matmul(matmul(basis, bend), basis.T))
        roots = jnp.sqrt(jnp.maximum(jnp.abs(curvatures), jnp.finfo(bend.dtype).eps))
        columns = matmul(bound.factor.T * bound.column_norms[:, None], axes * roots[None])
        new = triangularize(columns, matmul(bound.projection * bound.target_norm, axes) / roots)
        norms = new.column_norms * self.column_norms
        return self._with(factor=new.factor, column_norms=norms, projection=new.projection * new.target_norm)

    def whitening_basis(self, free: Array | None = None) -> tuple[Float[Array, "n n"], Vector]:
        """Directions, as rows, that J maps to orthonormal vectors or to zero; and the curvature of the cost
        along each that is too small to tell from none. The row of a parameter that is not `free` is zero.
        """
        factor, has_effect = self.triangle.factor, self.column_norms > 0
        eps, identity = jnp.finfo(factor.dtype).eps, jnp.eye(len(factor), dtype=factor.dtype)
        basis = jax.vmap(lambda b: solve_upper(factor, b))(identity)
        is_null = is_dependent(factor)

        def off_the_null_space() -> Array:
            # Of all the changes of x that have one effect, this picks the shortest, as the steps do.
            null = jnp.where(is_null[:, None], basis, 0)
            gram = matmul(null, null.T) + jnp.where(is_null[:, None], 0, identity)
            within = matmul(matmul(basis, null.T), lapack.solve(gram, null))
            return jnp.where(is_null[:, None], basis, basis - within)

        basis = rarely(self.is_deficient, off_the_null_space, basis)
        floor = jnp.where(is_null, eps**0.5 * jnp.sum(basis**2, axis=1), 32 * eps)
        basis = basis / jnp.where(has_effect, self.column_norms, 1)[None, :]
        return basis if free is None else jnp.where(free[:, None], basis, 0), jnp.where(has_effect, floor, 0)

    def _with(self, **changes: Array) -> Self:
        return type(self)(dataclasses.replace(self.triangle, **changes), self.drift)

    def _change(self, step: Vector) -> Vector:
        """Qᵀ J p / |r|."""
        return matmul(self.triangle.factor, step * self.sensitivity())

    def _inverse_form(self, direction: Vector, scale: Vector) -> Array:
        """vᵀ D (JᵀJ)⁻¹ D v, for v = `direction` and D = diag(`scale`)."""
        scaled = direction * divide_or_zero(scale, self.column_norms)
        return jnp.sum(solve_upper(self.triangle.factor, scaled, transposed=True) ** 2)

    def _least_damping(self, gauss_newton: Vector, scale: Vector) -> Array:
        """Too little to slow any parameter down, and enough to stand out from a factor's rounding."""
        weakest = jnp.min(jnp.where(self.column_norms > 0, self.column_norms / scale, 1))
        # Nearly dependent columns leave a direction that is far weaker than any one of them.
        along_step = divide_or_zero(self.reducible, self.extent(gauss_newton, scale))
        return jnp.fmin(jnp.finfo(scale.dtype).eps ** 1.25 * weakest**2, 0.01 * along_step**2)


class _Search(NamedTuple):
    """The search for the damping whose step reaches the edge of the region."""

    step: Step
    damping: Array  # the next to try, between `lower` and `upper`
    lower: Array
    upper: Array
    done: Array
    trials: Array
