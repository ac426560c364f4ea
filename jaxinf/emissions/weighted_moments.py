"""The centred moments of observations under each state's weights.

Powers about one centre serve all states in a single matrix product, which is four times as fast as centring
for each. They are used only if the result shows that little was lost to cancellation.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.maths import divide_or_zero, einsum
from jaxinf._core.members import rarely
from jaxinf.emissions.rows import by_block
from jaxinf.learning.moments import Moments, moments_of
from jaxinf.learning.regression import inverse_root

# From here a product for each state is as fast, and needs no table of powers.
_MOST_POWERS_SIZE = 32


def coordinate_moments(
    observations: Float[Array, "time size"], weights: Float[Array, "time state"]
) -> Moments:
    """The moments of each coordinate on its own where it is observed, with the axes (state, coordinate)."""

    def powers(x: Array, seen: Array) -> list[Array]:
        return [seen.astype(x.dtype), x, x * x]

    def of_state(own: Array) -> Moments:
        weights = jnp.where(jnp.isnan(observations.T), 0, own[None])
        return jax.vmap(moments_of)(observations.T[..., None], weights)

    centre, sums = _sums_of(powers, 3 * observations.shape[1], observations, weights)
    weight, firsts, squares = jnp.split(sums, 3, 1)
    moments, is_precise = _centred(weight, firsts[..., None], squares[..., None, None], centre[None, :, None])
    return rarely(~is_precise, lambda: lax.map(of_state, weights.T), moments)


def joint_moments(observations: Float[Array, "time size"], weights: Float[Array, "time state"]) -> Moments:
    """For each state, the moments of the steps without gaps."""
    size, complete = observations.shape[1], ~jnp.isnan(observations).any(1)

    def powers(x: Array, seen: Array) -> list[Array]:
        return [seen[:1].astype(x.dtype), x, *(x[i:] * x[i][None] for i in range(size))]

    def state_by_state() -> Moments:
        return lax.map(lambda own: moments_of(observations, jnp.where(complete, own, 0)), weights.T)

    if size > _MOST_POWERS_SIZE:
        return state_by_state()
    places = np.zeros((size, size), np.int32)
    places[np.triu_indices(size)] = 1 + size + np.arange(size * (size + 1) // 2)
    values = jnp.where(complete[:, None], observations, jnp.nan)
    centre, sums = _sums_of(powers, int(places.max()), values, weights)
    squares = sums[:, np.maximum(places, places.T)]
    moments, is_precise = _centred(sums[:, 0], sums[:, 1 : 1 + size], squares, centre[None])
    return rarely(~is_precise, state_by_state, moments)


def quick_moments(
    values: Float[Array, "time size"], weights: Float[Array, "time state"]
) -> tuple[Float[Array, " size"], Moments, Array]:
    """A centre, each state's moments from there, and whether they are precise. Gaps must have no weight."""
    centre, size = _centre(values), values.shape[1]

    def of_block(values: Array, weights: Array) -> Array:
        offsets = jnp.where(jnp.isnan(values.T), 0, values.T - centre[:, None])
        table = jnp.concatenate([offsets, jnp.ones_like(offsets[:1])])
        return einsum("kit,jt->kij", weights.T[:, None] * table[None], table)

    sums = by_block(of_block, (size + 1) * weights.shape[1], values, weights).sum(0)
    sums = (sums + sums.mT) / 2
    return centre, *_centred(sums[:, -1, -1], sums[:, -1, :-1], sums[:, :-1, :-1], 0 * centre[None])


def some_rows(values: Array) -> Array:
    """A few hundred steps from all over a series."""
    return values[:: max(1, len(values) // 257)]


def _centre(values: Array) -> Array:
    # Any point among the data will do.
    return jnp.nan_to_num(jnp.nanmean(some_rows(values), 0))


def _sums_of(
    powers: Callable[[Array, Array], list[Array]], count: int, values: Array, weights: Array
) -> tuple[Float[Array, " size"], Float[Array, "state power"]]:
    """A centre, and the weighted sums of the rows that `powers(offsets, seen)` makes, time last."""
    centre = _centre(values)

    def of_block(values: Array, weights: Array) -> Array:
        seen = ~jnp.isnan(values.T)
        table = jnp.concatenate(powers(jnp.where(seen, values.T - centre[:, None], 0), seen))
        return einsum("pt,tk->pk", table, weights)

    return centre, by_block(of_block, count, values, weights).sum(0).T


def _centred(weight: Array, sums: Array, squares: Array, centre: Array) -> tuple[Moments, Array]:
    """The moments, and whether they kept three quarters of their digits in every direction."""
    offsets = divide_or_zero(sums, weight[..., None])
    scatter = squares - weight[..., None, None] * (offsets[..., None] * offsets[..., None, :])
    raw, variances = (jnp.diagonal(matrix, axis1=-2, axis2=-1) for matrix in (squares, scatter))
    precisions = 1 / variances if sums.shape[-1] == 1 else (inverse_root(scatter)[0] ** 2).sum(-2)
    is_precise = (variances > 0) & (raw * precisions < float(jnp.finfo(raw.dtype).eps) ** -0.25)
    return Moments(weight, centre + offsets, scatter), (is_precise | (weight[..., None] == 0)).all()
