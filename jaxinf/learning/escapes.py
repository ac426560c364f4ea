"""Ways out of the points at which EM comes to rest although they are no maximum.

A step multiplies each probability, so one that a poor start drove to nearly zero takes very long to return.
And states that are alike stay alike.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxinf.learning.acceleration import with_same_mass
from jaxinf.learning.family import Problem
from jaxinf.learning.names import named_leaves, with_leaves
from jaxinf.learning.patterns import Kind

# A probability is faint if it would account for fewer events than this in all the data.
FAINT_COUNT = 1e-2
LEAST_GROWTH = 1.05


class Escapes:
    """Each method returns a model to try, and whether it is worth a pass over the data."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.start = problem, named_leaves(problem.model)
        kinds = Kind.SIMPLEX, Kind.PROBABILITY
        self.patterns = {n: p for n, p in problem.patterns.items() if p.kind in kinds and not p.is_fixed}
        dtype = problem.data.groups[0].observations.dtype
        self.faint = FAINT_COUNT / jnp.maximum(problem.data.observed_steps(), 1).astype(dtype)

    def stirred(self, model: Any) -> tuple[Any, Array]:
        """See `Family.stirred`."""
        return self.problem.family.stirred(self.problem, model)

    def lifted(self, model: Any) -> tuple[Any, Array]:
        """A probe with no faint probability, from which a step shows those that would grow."""
        nearest_one = 1 - jnp.maximum(self.faint, 8 * jnp.finfo(self.faint.dtype).eps)
        return self._changed(model, lambda _, value: (jnp.clip(value, self.faint, nearest_one), True))

    def revived(self, model: Any, probe: Any, image: Any) -> tuple[Any, Array]:
        """The model with the faint probabilities that grew in the step from `probe` to `image`."""

        def grown(name: str, _: Array) -> tuple[Array, Array]:
            before, after = (named_leaves(one)[name] for one in (probe, image))
            return after, self._margin(name, after) > LEAST_GROWTH * self._margin(name, before)

        return self._changed(model, grown)

    def _margin(self, name: str, value: Array) -> Array:
        return jnp.minimum(value, 1 - value) if self.patterns[name].kind is Kind.PROBABILITY else value

    def _changed(self, model: Any, offer: Callable[[str, Array], tuple[Array, Any]]) -> tuple[Any, Array]:
        leaves, changed, differs = named_leaves(model), {}, jnp.bool(False)
        for name, pattern in self.patterns.items():
            value = leaves[name]
            new, wanted = offer(name, value)
            wanted &= pattern.movable(self.start[name]) & (self._margin(name, value) < self.faint)
            new = jnp.where(wanted, new, value)
            changed[name] = with_same_mass(pattern, value, new) if pattern.kind is Kind.SIMPLEX else new
            differs |= wanted.any()
        return with_leaves(model, changed), differs
