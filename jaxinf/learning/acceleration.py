"""Extrapolation of EM's steps, which near a maximum shrink by a nearly constant factor."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinf._core import lapack
from jaxinf._core.maths import divide_or_zero, einsum, select
from jaxinf.learning.names import named_leaves, with_leaves
from jaxinf.learning.patterns import Kind, Pattern, Patterns
from jaxinf.learning.regression import inverse_root

# The first steps are plain, so that the fit heads for the maximum that the textbook algorithm finds.
PLAIN_STEPS = 10
# An extrapolation leaves at least this share of a variance or a probability. EM never returns from zero.
LEAST_SHARE = 1 / 8


class _Memory(NamedTuple):
    step: Array  # the last EM step
    chained: Array  # whether the present point is where that step led
    travelled: Array  # by each entry, as its unit of length
    reach: Array  # the longest extrapolation that is allowed, in steps


class Accelerator:
    """Squared extrapolation (Varadhan and Roland, 2008), in the parameters that are learnt."""

    def __init__(self, patterns: Patterns) -> None:
        self.patterns = {name: pattern for name, pattern in patterns.items() if not pattern.is_fixed}

    def _flat(self, model: Any) -> Array:
        leaves = named_leaves(model)
        flat = jnp.concatenate([leaves[name].ravel() for name in self.patterns])
        return jnp.where(flat == -jnp.inf, 0, flat)  # a logit of -inf never moves

    def _moved(self, model: Any, change: Array) -> Any:
        leaves, moved = named_leaves(model), {}
        for name, pattern in self.patterns.items():
            own, change = change[: leaves[name].size], change[leaves[name].size :]
            moved[name] = _within_range(pattern, leaves[name], own.reshape(leaves[name].shape))
        return with_leaves(model, moved)

    def begin(self, model: Any) -> _Memory:
        """The memory before the first step."""
        zeros = jnp.zeros_like(self._flat(model))
        return _Memory(zeros, jnp.bool(False), zeros, jnp.full((), 4, zeros.dtype))

    def propose(
        self,
        memory: _Memory,
        iteration: Array,
        model: Any,
        image: Any,
        gained: Array,
        was_extrapolated: Array,
    ) -> tuple[Any, Array, _Memory]:
        """The next trial, whether it is extrapolated, and the memory. `image` is EM's step from `model`."""
        here = self._flat(model)
        step = self._flat(image) - here
        travelled = memory.travelled + abs(step)
        units = divide_or_zero(1, travelled + jnp.sqrt(jnp.finfo(here.dtype).eps) * abs(here))
        bend = step - memory.step
        length = jnp.sqrt(divide_or_zero(jnp.sum((units * memory.step) ** 2), jnp.sum((units * bend) ** 2)))
        length = jnp.clip(length, 1, memory.reach)
        extrapolates = gained & memory.chained & (iteration >= PLAIN_STEPS) & (length > 1)
        trial = self._moved(image, 2 * (length - 1) * memory.step + (length**2 - 1) * bend)
        reach = jnp.where(extrapolates & (length == memory.reach), 4 * length, memory.reach)
        reach = jnp.where(was_extrapolated & ~gained, jnp.maximum(reach / 4, 4), reach)
        chained = ~extrapolates & ~(was_extrapolated & gained) & (gained | was_extrapolated)
        return select(extrapolates, trial, image), extrapolates, _Memory(step, chained, travelled, reach)


def _within_range(pattern: Pattern, value: Array, change: Array) -> Array:
    """The value after as much of the change as keeps it valid."""
    change = jnp.where(pattern.movable(value), change, 0)
    if pattern.kind is Kind.REAL:
        return value + change
    if pattern.kind is Kind.COVARIANCE:
        whiten = inverse_root(value)[0]
        shrinkage = -lapack.eigh(einsum("...ai,...ij,...bj->...ab", whiten, change, whiten))[0].min()
        return value + change * ((1 - LEAST_SHARE) / jnp.maximum(shrinkage, 1 - LEAST_SHARE))
    moved = jnp.maximum(value + change, LEAST_SHARE * value)
    if pattern.kind is Kind.PROBABILITY:
        return jnp.minimum(moved, 1 - LEAST_SHARE * (1 - value))
    return with_same_mass(pattern, value, moved) if pattern.kind is Kind.SIMPLEX else moved


def with_same_mass(pattern: Pattern, value: Array, moved: Array) -> Array:
    """The distributions `moved`, with their learnt entries scaled to the sum that they have in `value`."""
    before, after = (jnp.where(pattern.learnt, v, 0).sum(-1, keepdims=True) for v in (value, moved))
    return jnp.where(pattern.learnt, moved * divide_or_zero(before, after), value)
