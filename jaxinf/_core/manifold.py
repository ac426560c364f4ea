"""Parameters that are not vectors."""

import abc
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.retraction import inverse_retraction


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

        By default `retract` is inverted numerically. A closed form is faster, and is needed if the stored
        numbers jump in any other way than as angles do, by 2π.
        """
        invert = inverse_retraction
        for _ in self.shape:
            invert = jax.vmap(invert)
        return invert(self, other)

    def magnitude(self) -> Array:
        """For each entry of a step, the size that it is compared with: by default 1, as for angles."""
        return jnp.ones((*self.shape, self.tangent_size), jax.tree.leaves(self)[0].dtype)
