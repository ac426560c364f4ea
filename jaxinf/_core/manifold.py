"""Parameters that are not vectors."""

import abc
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

INVERSION_STEPS = 10


class Manifold(abc.ABC):
    """A point, or a stack of points, that a solver moves by `retract`. A subclass must be a `record`.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxinf as ji
        >>> @ji.record
        ... class Positive(ji.Manifold):
        ...     value: jnp.ndarray
        ...     tangent_size = 1
        ...     def retract(self, step):
        ...         return Positive(self.value * jnp.exp(step))
        >>> sol = ji.least_squares(lambda p: jnp.log(p.value / 0.01), Positive(jnp.ones(1)))
        >>> print(f"{sol.x.value[0]:.4f}")
        0.0100
    """

    @property
    @abc.abstractmethod
    def tangent_size(self) -> int:
        """The degrees of freedom of one point."""

    @abc.abstractmethod
    def retract(self, step: Array) -> Self:
        """The points moved by steps of shape (*shape, tangent_size). It is smooth, and zero moves nothing."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the stack: by default, that of the first array without its last axis."""
        return jnp.shape(jax.tree.leaves(self)[0])[:-1]

    def step_to(self, other: Self) -> Array:
        """The step by which `retract` takes one point to a nearby one. Marginalisation needs it.

        By default it is found by Gauss-Newton on the stored numbers. A closed form is faster.
        """
        start, end = (
            self.retract(jnp.zeros_like(self.magnitude())),
            other.retract(jnp.zeros_like(self.magnitude())),
        )

        def gap(step: Array) -> Array:
            pairs = zip(jax.tree.leaves(start.retract(step)), jax.tree.leaves(end), strict=True)
            return jnp.concatenate([jnp.ravel(a - b) for a, b in pairs])

        def improve(step: Array, _: None) -> tuple[Array, None]:
            with jax.default_matmul_precision("highest"):
                basis, triangle = jnp.linalg.qr(jax.jacfwd(gap)(step))
                return step - jax.scipy.linalg.solve_triangular(triangle, gap(step) @ basis), None

        return jax.lax.scan(improve, jnp.zeros_like(self.magnitude()), length=INVERSION_STEPS)[0]

    def magnitude(self) -> Array:
        """For each entry of a step, the size that it is compared with: by default 1, as for angles."""
        return jnp.ones((*self.shape, self.tangent_size), jax.tree.leaves(self)[0].dtype)
