"""Centred statistics, which add across sequences without the cancellation of raw sums of squares."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxinf._core.maths import divide_or_zero, einsum


class Moments(NamedTuple):
    """The total weight of some vectors, their mean, and their weighted sum of squares about that mean."""

    weight: Float[Array, "*batch"]
    mean: Float[Array, "*batch size"]
    scatter: Float[Array, "*batch size size"]

    def squares(self) -> Float[Array, "*batch size size"]:
        """The weighted sum of squares about zero."""
        return self.scatter + (self.weight[..., None] * self.mean)[..., None] * self.mean[..., None, :]


def moments_of(values: Float[Array, "rows size"], weights: Float[Array, " rows"]) -> Moments:
    """The moments of weighted rows. A row without weight may hold anything."""
    weight, used = weights.sum(), weights[:, None] > 0
    shares = divide_or_zero(weights, weight)
    # Measured from a row, a constant column has a scatter of exactly zero.
    origin = jnp.where(weight > 0, values[weights.argmax()], 0)
    offsets = jnp.where(used, values - origin[None], 0)
    mean = einsum("r,ri->i", shares, offsets)
    centred = offsets - mean[None]
    return Moments(weight, origin + mean, einsum("ri,rj->ij", weights[:, None] * centred, centred))


def pooled(parts: Moments) -> Moments:
    """The moments of the union of the parts along the first axis (Chan, Golub and LeVeque, 1983)."""
    if len(parts.weight) == 1:
        return jax.tree.map(lambda leaf: leaf[0], parts)
    if parts.weight.ndim > 1:
        return jax.vmap(pooled, 1)(parts)
    between = moments_of(parts.mean, parts.weight)
    return between._replace(scatter=between.scatter + parts.scatter.sum(0))


def added_up(statistics: Any) -> Any:
    """The sum of a pytree along the first axis of each leaf. `Moments` are pooled."""
    return jax.tree.map(
        lambda part: pooled(part) if isinstance(part, Moments) else part.sum(0, dtype=part.dtype),
        statistics,
        is_leaf=lambda part: isinstance(part, Moments),
    )
