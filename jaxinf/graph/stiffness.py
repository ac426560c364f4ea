"""Factors that are far stiffer than their neighbours."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinf._core.maths import divide_or_zero
from jaxinf._core.members import rarely
from jaxinf.graph.jacobian import Jacobian, by_kind
from jaxinf.graph.stacks import take
from jaxinf.linalg.blocks import times
from jaxinf.nonlinear.problem import Vector

TIGHT = 0.999  # a tight prior's share of all the information on a coordinate
STIFF = 100  # times the usual norm of a column


class Stiffness(NamedTuple):
    """The costs that the model leaves out, and whether any factor between variables is stiff."""

    lost_in_priors: Array
    lost_in_links: Array
    has_links: Array

    @classmethod
    def none(cls, dtype: jnp.dtype) -> "Stiffness":
        """Of a graph without stiff factors."""
        return cls(jnp.zeros((), dtype), jnp.zeros((), dtype), jnp.bool_(False))


def without_rounding(
    residuals: list[Array], jacobian: Jacobian, norms: Vector, x: Vector, checks_links: bool
) -> tuple[list[Array], Stiffness]:
    """The residuals, with zero where a stiff factor is met to the last digits of x.

    No step can remove what is left there, and it may be larger than all that a step can remove.
    """
    kept, lost, stacks = list(residuals), jnp.zeros((), x.dtype), jacobian.by_stack()
    digits = by_kind(4 * jnp.finfo(x.dtype).eps * jnp.abs(x), jacobian.kinds)
    totals = by_kind(norms, jacobian.kinds)
    linked = dict(totals)
    for stack, own in enumerate(stacks):
        if len(own) == 1:
            [(kind, indices, block)] = own
            is_tight = jnp.sum(block**2, axis=1) >= TIGHT * take(totals[kind], indices) ** 2
            level = times(jnp.abs(block), jnp.where(is_tight, take(digits[kind], indices), 0))
            kept[stack], lost = _zeroed(kept[stack], level, lost)
            linked[kind] = linked[kind].at[indices].min(jnp.where(is_tight, 0, jnp.inf).astype(x.dtype))
    if not checks_links:
        return kept, Stiffness.none(x.dtype)._replace(lost_in_priors=lost)
    is_stiff = {kind: _outliers(own) for kind, own in linked.items()}
    has_links = jnp.stack([own.any() for own in is_stiff.values()]).any()

    def without_those_of_links() -> tuple[list[Array], Array]:
        rest, lost = list(kept), jnp.zeros((), x.dtype)
        moves = {kind: jnp.where(own, digits[kind], 0) for kind, own in is_stiff.items()}
        for stack, own in enumerate(stacks):
            if len(own) > 1:
                levels = [times(jnp.abs(block), take(moves[kind], indices)) for kind, indices, block in own]
                rest[stack], lost = _zeroed(rest[stack], jnp.stack(levels).max(axis=0), lost)
        return rest, lost

    rest, lost_in_links = rarely(has_links, without_those_of_links, (kept, jnp.zeros_like(lost)))
    return rest, Stiffness(lost, lost_in_links, has_links)


def _zeroed(residuals: Array, level: Array, lost: Array) -> tuple[Array, Array]:
    is_lost = jnp.abs(residuals) < level
    return jnp.where(is_lost, 0, residuals), lost + jnp.sum(jnp.where(is_lost, residuals, 0) ** 2) / 2


def _outliers(norms: Array) -> Array:
    """Where a variable's norm is far above the harmonic mean for the same coordinate."""
    count = jnp.sum(norms > 0, axis=0, dtype=norms.dtype, keepdims=True)
    return norms * jnp.sum(divide_or_zero(1, norms), axis=0, keepdims=True) > STIFF * count
