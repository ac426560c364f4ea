"""The linear model of the residual at one point, r + J p, as the loop and the step rules see it."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxinf._core.maths import divide_or_zero, matmul
from jaxinf._core.members import rarely
from jaxinf._core.records import record
from jaxinf.linalg.qr import Triangle, is_dependent, length, solve_upper, triangularize

Vector = Float[Array, " n"]


@record
class DenseSystem:
    """The model, held as the triangular factor of a dense Jacobian.

    Changes of the residual are given as fractions of |r|, and changes of the cost as fractions of |r|². They
    have no units, and so stay in range where the cost itself would overflow or vanish.
    """

    triangle: Triangle

    @classmethod
    def of(cls, columns: Float[Array, "n m"], residual: Float[Array, " m"]) -> Self:
        """The model with Jacobian `columns.T`."""
        return cls(triangularize(columns, residual))

    @classmethod
    def blank(cls, x: Vector) -> Self:
        """The model of a residual that is zero everywhere."""
        zeros = jnp.zeros_like(x)
        return cls(Triangle(jnp.zeros(2 * x.shape, x.dtype), zeros, zeros, jnp.zeros((), x.dtype)))

    @property
    def residual_norm(self) -> Array:
        """|r|."""
        return self.triangle.target_norm

    @property
    def column_norms(self) -> Vector:
        """How strongly the residual responds to each parameter."""
        return self.triangle.column_norms

    @property
    def is_deficient(self) -> Array:
        """Whether some change of the parameters leaves the model as it is."""
        return jnp.any(is_dependent(self.triangle.factor))

    @property
    def reducible(self) -> Array:
        """|J p| / |r| for the Gauss-Newton step p: the part of the residual that the model can remove."""
        return length(self.triangle.projection)

    def sensitivity(self) -> Vector:
        """The factors that turn a change of each parameter into a fraction of |r|."""
        return divide_or_zero(self.column_norms, self.residual_norm)

    def gradient(self, scale: Vector) -> Vector:
        """Jᵀr / (scale · |r|)."""
        cosines = matmul(self.triangle.projection, self.triangle.factor)
        return cosines * divide_or_zero(self.column_norms, scale)

    def along(self, step: Vector) -> tuple[Array, Array]:
        """The slope rᵀJ p / |r|² and the curvature |J p|² / |r|² of the model's cost along a step."""
        change = matmul(self.triangle.factor, step * self.sensitivity())
        return jnp.sum(change * self.triangle.projection), jnp.sum(change**2)

    def gauss_newton_step(self) -> Vector:
        """A minimiser of the model. It leaves alone each parameter whose column depends on earlier ones."""
        solution = solve_upper(self.triangle.factor, self.triangle.projection)
        return -divide_or_zero(solution, self.column_norms) * self.residual_norm

    def inverse_form(self, direction: Vector, scale: Vector) -> Array:
        """vᵀ D (JᵀJ)⁻¹ D v, for v = `direction` and D = diag(`scale`)."""
        scaled = direction * divide_or_zero(scale, self.column_norms)
        return jnp.sum(solve_upper(self.triangle.factor, scaled, transposed=True) ** 2)

    def damped(self, damping: Array, scale: Vector) -> "DenseSystem":
        """The model whose cost has ½ · damping · |scale · p|² added."""
        triangle = self.triangle
        columns = triangle.factor.T * self.column_norms[:, None]
        columns = jnp.concatenate([columns, jnp.diag(jnp.sqrt(damping) * scale)], axis=1)
        residual = jnp.pad(triangle.projection * self.residual_norm, (0, len(scale)))
        return self.of(columns, residual)

    def whitening_basis(self) -> tuple[Float[Array, "n n"], Vector]:
        """Directions, as rows, that J maps to orthonormal vectors or to zero; and the curvature of the cost
        along each that is too small to tell from none.
        """
        factor, has_effect = self.triangle.factor, self.column_norms > 0
        identity = jnp.eye(len(factor), dtype=factor.dtype)
        basis = jax.vmap(lambda b: solve_upper(factor, b))(identity)
        is_null = is_dependent(factor)

        def off_the_null_space() -> Array:
            # Of all the changes of x that have one effect, this picks the shortest, as the steps do.
            null = jnp.where(is_null[:, None], basis, 0)
            gram = matmul(null, null.T) + jnp.where(is_null[:, None], 0, identity)
            within = matmul(matmul(basis, null.T), jnp.linalg.solve(gram, null))
            return jnp.where(is_null[:, None], basis, basis - within)

        basis = rarely(self.is_deficient, off_the_null_space, basis)
        floor = jnp.finfo(factor.dtype).eps ** 0.5 * jnp.sum(basis**2, axis=1)
        basis = basis / jnp.where(has_effect, self.column_norms, 1)[None, :]
        return basis, jnp.where(is_null & has_effect, floor, 0)
