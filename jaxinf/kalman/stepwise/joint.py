"""The observation, the state and the earlier states of one step, as rows on independent sources.

A diffuse part is removed first: an observed coordinate that sees it is spent on fixing one of its directions,
and says nothing else (Durbin and Koopman, Time Series Analysis by State Space Methods, section 6.4).
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxinf._core.loop import at, put
from jaxinf._core.maths import divide_or_zero, sqrt_or_zero
from jaxinf.gaussian.flat import unless_cancelled
from jaxinf.kalman.stepwise.spread import Noise, Spread, change, flat_through
from jaxinf.linalg.matrix import apply, invert_unit_lower, outer, padded, product


class Move(NamedTuple):
    """The part of a transition that covariances depend on."""

    matrix: Float[Array, "state state"]
    cov: Noise


class Look(NamedTuple):
    """The part of an emission and its observation that covariances depend on."""

    matrix: Float[Array, "observed state"]
    cov: Noise
    observed: Bool[Array, " observed"]


class Absorbed(NamedTuple):
    """What an observation does to the diffuse part. The states are x and then the earlier ones."""

    decorrelate: Float[Array, "observed observed"]
    gain: Float[Array, "states observed"]
    weights: Float[Array, " observed"]  # on the flat source that each fixes; zero unless it is spent


def joint_rows(
    state: Array, lagged: Array, move: Move | None, look: Look | None, noises: list[Array], absorbed: Any
) -> tuple[Array, Array]:
    """The rows of y, and those of x above the earlier states, before anything finite is regressed.

    `state` and `lagged` are the rows on the belief's sources, and `noises` those of each noise on its own.
    """
    if move is not None:
        state = jnp.concatenate([product(move.matrix, state), noises[0]], axis=1)
    sensors = state[:0]
    if look is not None:
        sensors = jnp.concatenate([product(look.matrix, state), noises[-1]], axis=1)
        sensors = jnp.where(look.observed[:, None], sensors, 0)
    width = sensors.shape[1]
    states = jnp.concatenate([padded(rows, (0, 0), (0, width - rows.shape[1])) for rows in (state, lagged)])
    if absorbed is None:
        return sensors, states
    sensors = product(absorbed.decorrelate, sensors)
    return jnp.where(absorbed.weights[:, None] != 0, 0, sensors), states - product(absorbed.gain, sensors)


def absorb(spread: Spread, move: Move | None, look: Look | None) -> tuple[Absorbed | None, Array | None]:
    """What a step does to the diffuse part, and what is left of that, in x above the earlier states."""
    if spread.flat is None:
        return None, None
    flat = spread.flat if move is None else flat_through(move.matrix, spread.flat, True)
    earlier: Any = flat[:0] if spread.lagged is None else spread.lagged.flat
    states = jnp.concatenate([flat, earlier.reshape(-1, flat.shape[1])])
    if look is None:
        return None, states

    m = len(look.matrix)
    rows = jnp.concatenate(
        [jnp.where(look.observed[:, None], flat_through(look.matrix, flat, False), 0), states]
    )
    empty = jnp.zeros((m, len(rows)), rows.dtype), jnp.zeros(m, rows.dtype)
    rows, (columns, weights) = lax.fori_loop(0, m, _spend, (rows, empty))
    decorrelate = invert_unit_lower(columns.T[:m] + np.eye(m, dtype=rows.dtype))
    return Absorbed(decorrelate, columns.T[m:], weights), rows[m:]


def _spend(j: Array, partial: tuple[Array, Any]) -> tuple[Array, Any]:
    """Regress the later rows on row j. A reflection turns that into one source, so the rank falls exactly."""
    rows, found = partial
    # A source that has decayed or grown over a gap may have no square within range.
    size = lax.stop_gradient(jnp.abs(at(rows, j)).max())
    row = divide_or_zero(at(rows, j), size)
    length = sqrt_or_zero((row * row).sum())
    later = np.arange(len(rows), dtype=np.int32) > jnp.int32(j)
    column = jnp.where(later, divide_or_zero(divide_or_zero(apply(rows, row), size), length**2), 0)

    largest = np.arange(len(row), dtype=np.int32) == lax.argmax(jnp.abs(row), 0, np.int32)
    axis = row + jnp.where(largest, jnp.sign(row) * length, 0)
    scaled = axis * divide_or_zero(2, (axis * axis).sum())
    magnitudes = jnp.abs(rows) + outer(apply(jnp.abs(rows), jnp.abs(axis)), jnp.abs(scaled))
    rows -= outer(apply(rows, axis), scaled)
    rows = lax.stop_gradient(unless_cancelled(rows, magnitudes)) + change(rows)
    return jnp.where(largest[None] & (size != 0), 0, rows), put(found, j, (column, size * length))
