"""Anderson acceleration, for a solve that seeks a zero of its model's gradient and not a minimum of the cost.

If the model's Jacobian is not the residual's own, the Gauss-Newton step may overshoot in a few directions
and circle in others, which no step length cures. How it changed along the last steps shows where it vanishes.

Reference: Walker and Ni, Anderson acceleration for fixed-point iterations, 2011.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinf._core.maths import divide_or_zero, einsum
from jaxinf.linalg.qr import safe_length
from jaxinf.nonlinear.problem import Vector

DEPTH = 12
LEAST_NEWS = 0.01  # the part of a change that the earlier ones must leave unexplained
OFF = -1


class Secants(NamedTuple):
    """How the Gauss-Newton step, and the point that it leads to, changed along the last steps."""

    changes: Array  # (DEPTH, n): of the scaled step, made orthonormal
    shifts: Array  # (DEPTH, n): of the point, in the same combinations
    last: Vector  # the Gauss-Newton step at the last point
    used: Array  # the number of rows in use, or `OFF`

    @classmethod
    def none(cls, x: Vector) -> "Secants":
        """With the acceleration off."""
        empty = jnp.zeros((DEPTH, len(x)), x.dtype)
        return cls(empty, empty, jnp.zeros_like(x), jnp.int32(OFF))

    def after(self, step: Vector, gauss_newton: Vector, scale: Vector) -> tuple["Secants", Vector]:
        """The record once `step` has led to a point with this Gauss-Newton step, and the step to take."""
        rows, whole = jnp.arange(DEPTH, dtype=jnp.int32)[:, None], gauss_newton - self.last

        def unexplained(secants: Secants, used: Array, move: Vector, shift: Vector) -> tuple[Vector, Vector]:
            shares = jnp.where(rows[:, 0] < used, einsum("kn,n->k", secants.changes, scale * move), 0)
            change = scale * move - einsum("k,kn->n", shares, secants.changes)
            return change, shift - einsum("k,kn->n", shares, secants.shifts)

        # The problem is not linear, so the record starts again when it is full or has no room for a change.
        news = safe_length(unexplained(self, self.used, whole, whole)[0])
        place = jnp.where(
            (self.used < DEPTH) & (news > LEAST_NEWS * safe_length(scale * whole)), self.used, 0
        )
        place = jnp.maximum(place, 0)
        change, shift = unexplained(self, place, whole, step + whole)
        unit = divide_or_zero(1, safe_length(change))
        secants = Secants(
            jnp.where(rows == place, unit * change[None], self.changes),
            jnp.where(rows == place, unit * shift[None], self.shifts),
            gauss_newton,
            jnp.where(self.used == OFF, 0, place + 1),
        )
        return secants, unexplained(secants, secants.used, gauss_newton, gauss_newton)[1]
