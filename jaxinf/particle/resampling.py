"""Ancestors drawn in proportion to their weights.

A running sum of a million weights in float32 resolves a particle's share to a sixteenth. So the shares are
laid end to end in fixed point, where sums are exact: a word of whole slots, and a word for the fraction.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf.particle.draws import word_pairs

SCHEMES = ("systematic", "stratified", "multinomial")


def ancestors_of(seed: Array, weights: Array, scheme: str) -> Array:
    """One index for each particle. Particle i is expected len(weights) × its normalised weight times."""
    count = len(weights)
    if scheme == "multinomial":
        return independent_draws(seed, weights, count)
    slots, fractions = _ends(weights)
    offsets = seed[0] if scheme == "systematic" else taken(word_pairs(seed, (count + 1,))[0], slots)
    # Slot k has its point at k + offset. Its ancestor is the number of shares that end before that.
    filled = slots + (offsets < fractions).astype(np.int32)
    marks = jnp.zeros(count, np.int32).at[filled].add(1, mode="drop", indices_are_sorted=True)
    return jnp.minimum(lax.cumsum(marks), _last_alive(weights))


def independent_draws(seed: Array, weights: Array, draws: int) -> Array:
    """Independent indices, in no order."""
    count, (slots, fractions) = len(weights), _ends(weights)
    slot, fraction = word_pairs(seed, (draws,))
    slot = _scaled(slot, fraction, count)
    fraction = word_pairs(~seed, (draws,))[0]

    def halve(level: Array, found: Array) -> Array:
        trial = found + (np.int32(1 << (count.bit_length() - 1)) >> level)
        end = jnp.minimum(trial, count) - 1
        whole = taken(slots, end)
        is_before = (whole < slot) | ((whole == slot) & (taken(fractions, end) <= fraction))
        return jnp.where(is_before, trial, found)

    found = lax.fori_loop(np.int32(0), np.int32(count.bit_length()), halve, jnp.zeros(draws, np.int32))
    return jnp.minimum(found, _last_alive(weights))


def taken(stack: Array, indices: Array) -> Array:
    """`stack[indices]`, for indices that are not negative."""
    return stack.at[indices].get(mode="clip", wrap_negative_indices=False)


def _ends(weights: Array) -> tuple[Array, Array]:
    """Where the share of each particle ends, on a line of len(weights) slots."""
    shares = weights * (len(weights) / weights.sum())
    whole = jnp.floor(shares)
    parts = ((shares - whole) * 2.0**31).astype(np.int32).astype(np.uint32) << 1
    fractions = lax.cumsum(parts)
    # The sum wraps round, and is then less than what was added.
    return lax.cumsum(whole.astype(np.int32) + (fractions < parts).astype(np.int32)), fractions


def _scaled(high: Array, low: Array, count: int) -> Array:
    """A uniform integer below `count`, from two words."""
    remainder = high % np.uint32(count)
    for digit in range(4):  # `count` leaves room for five more bits
        remainder = ((remainder << 5) | ((low >> (5 * digit)) & 31)) % np.uint32(count)
    return remainder.astype(np.int32)


def _last_alive(weights: Array) -> Array:
    """It gets the sliver that rounding may leave at the end of the line."""
    return jnp.where(weights > 0, lax.iota(np.int32, len(weights)), 0).max()
