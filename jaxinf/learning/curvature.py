"""The exact Hessian of the objective at a fit, and the directions that it determines."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core import lapack
from jaxinf._core.maths import matmul
from jaxinf.learning.descent import Objective

# Each column in flight holds the tangents of a whole pass over the data.
COLUMNS_AT_ONCE = 32
# Towards a boundary the objective is −c root², whose slope in the root's logarithm is half its curvature.
# At any other maximum the slope is zero.
BOUNDARY_SLOPE = 0.1


class Curvature(NamedTuple):
    """Only `information` is differentiable. The rest is a choice of basis."""

    information: Array  # minus the Hessian
    gradient: Array
    at_boundary: Array  # the roots whose estimate is zero, which are held there
    units: Array  # of each coordinate that varies, else zero
    basis: Array  # eigenvectors as columns, in those units
    values: Array  # the eigenvalues
    doubt: Array  # an eigenvalue below this may be zero

    @property
    def is_null(self) -> Array:
        """Which columns of the basis the objective does not determine."""
        return abs(self.values) <= self.doubt

    def inverse(self) -> Array:
        """Of the information, within the directions that are determined."""
        kept = jnp.where(self.is_null[None], 0, self.basis)
        is_idle = ~kept.any(0) | (self.values == jnp.inf)
        kept = jnp.where(is_idle[None], 0, kept)
        inner = matmul(kept.T, matmul(self.information, kept)) + jnp.diag(is_idle.astype(kept.dtype))
        return matmul(kept, lapack.solve(inner, kept.T))


def curvature_at(objective: Objective, centre: Array, step: Array) -> Curvature:
    """The curvature a step from the centre, which is at or very near a stationary point."""
    count, eps = len(centre), float(jnp.finfo(centre.dtype).eps)

    def column(direction: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda step: objective(centre, step).gradient, (step,), (direction,))

    batches = -(-count // COLUMNS_AT_ONCE)
    directions = jnp.eye(batches * -(-count // batches), count, dtype=centre.dtype).reshape(
        batches, -1, count
    )
    gradients, columns = lax.map(jax.vmap(column, out_axes=(None, 0)), directions)
    free = objective.coordinates.free(centre)
    hessian = jnp.where(free[:, None] & free[None], columns.reshape(-1, count)[:count], 0)
    information, gradient = -(hessian + hessian.T) / 2, lax.stop_gradient(jnp.where(free, gradients[0], 0))

    constant, is_root = lax.stop_gradient(information), objective.coordinates.is_root
    own = jnp.diagonal(constant)
    at_boundary = is_root & (abs(gradient) > BOUNDARY_SLOPE * abs(own))
    varies = free & ~at_boundary
    # A coordinate on which nothing depends has a curvature of zero, or of rounding errors.
    is_flat = (own == 0) | ((own < 0) & (-own * jnp.where(is_root, 1, centre**2) < eps * objective.steps))
    units = jnp.where(varies, jnp.where(is_flat, 1, abs(own)) ** -0.5, 0)
    scaled = jnp.where((is_flat[:, None] | is_flat[None]), 0, constant * units[:, None] * units[None])
    # The held coordinates get an eigenvalue that no other can have, so that they mix with none.
    values, vectors = lapack.eigh(scaled + jnp.diag(jnp.where(varies, 0, count + 1).astype(own.dtype)))
    # Beside a curved ridge, the curvature along it is of the order of the gradient.
    doubt = 3 * jnp.linalg.norm(jnp.where(is_flat, 0, units * gradient)) + eps ** (2 / 3)
    values = jnp.where(jnp.where(varies[:, None], 0, vectors**2).sum(0) > 0.5, jnp.inf, values)
    return Curvature(information, gradient, at_boundary, units, units[:, None] * vectors, values, doubt)
