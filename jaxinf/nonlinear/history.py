"""The course of a solve."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.records import record
from jaxinf.linalg.qr import safe_length
from jaxinf.nonlinear.arguments import ravel
from jaxinf.nonlinear.trust_region import State


@record
class History:
    """Entry k describes iteration k, and entry 0 the start. Entries after the last one are NaN or false.

    Attributes:
        cost: At the best point so far.
        damping: The λ with which the step solves (JᵀJ + λD²) p = −Jᵀr, where D holds the largest norms that
            the columns of J have had. It is zero for a step that was not found by damping.
        step_size: The Euclidean length of the step.
        radius: Of the trust region |D p| ≤ radius, for the next step.
        accepted: Whether the solver moved.
    """

    cost: Array
    damping: Array
    step_size: Array
    radius: Array
    accepted: Array

    @classmethod
    def blank(cls, length: int, dtype: np.dtype) -> Self:
        """Room for `length` entries."""
        empty = jnp.full(length, jnp.nan, dtype)
        return cls(empty, empty, empty, empty, jnp.zeros(length, bool))

    def noted(self, index: Array, before: State, after: State) -> Self:
        """The history with the iteration that led from one state to the next."""
        cost, moved = (
            after.system.cost,
            jnp.any(ravel((after.x, after.anchor)) != ravel((before.x, before.anchor))) | before.is_start,
        )
        entry = History(cost, before.damping, safe_length(before.trial - before.x), after.radius, moved)
        return jax.tree.map(lambda column, value: column.at[index].set(value, mode="drop"), self, entry)
