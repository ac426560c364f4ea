"""Ancestors drawn in proportion to their weights.

A running sum of a million weights in float32 resolves a particle's share to a sixteenth. So the shares are
laid end to end in fixed point, where sums are exact: a word of whole slots, and a word for the fraction.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.kernel import one_kernel, tuned
from jaxinf._core.loop import at, put
from jaxinf.particle.draws import word_pairs

SCHEMES = ("systematic", "stratified", "multinomial")


def ancestors_of(seed: Array, weights: Array, scheme: str) -> Array:
    """One index for each particle. Particle i is expected len(weights) × its normalised weight times."""
    count = len(weights)
    if scheme == "multinomial":
        return independent_draws(seed, weights, count)
    offsets = seed[:1] if scheme == "systematic" else word_pairs(seed, (count,))[0]
    return jnp.minimum(_by_slot(*_shares(weights), offsets), _last_alive(weights))


def _all_at_once(whole: Array, parts: Array, offsets: Array) -> Array:
    """Slot k has its point at k + offset. Its ancestor is the number of shares that end before that."""
    slots, fractions = _ends(whole, parts)
    filled = slots + (taken(offsets, slots) < fractions).astype(np.int32)
    return lax.cumsum(jnp.zeros_like(slots).at[filled].add(1, mode="drop", indices_are_sorted=True))


def _one_by_one(whole: Array, parts: Array, offsets: Array) -> Array:
    """The same as two loops, which a CPU runs several times as fast as XLA's running sums."""
    count = np.int32(len(whole))

    def marked(whole: Array, parts: Array, offsets: Array, marks: Array) -> Array:
        def mark(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            slot, fraction, marks = carry
            fraction += at(parts, i)
            slot += at(whole, i) + (fraction < at(parts, i)).astype(np.int32)
            filled = slot + (at(offsets, slot) < fraction).astype(np.int32)
            return slot, fraction, put(marks, filled, jnp.int32(i + 1))

        return lax.fori_loop(np.int32(0), count, mark, (np.int32(0), np.uint32(0), marks))[2]

    def spread(marks: Array) -> Array:
        def carry_on(i: Array, marks: Array) -> Array:
            return put(marks, i, jnp.maximum(at(marks, i - 1), at(marks, i)))

        return lax.fori_loop(np.int32(1), count, carry_on, marks)

    return one_kernel(spread)(one_kernel(marked)(whole, parts, offsets, jnp.zeros(count + 1, np.int32)))[
        :count
    ]


_by_slot = tuned(_all_at_once, _one_by_one)


def independent_draws(seed: Array, weights: Array, draws: int) -> Array:
    """Independent indices, in no order."""
    count, (slots, fractions) = len(weights), _ends(*_shares(weights))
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


def _shares(weights: Array) -> tuple[Array, Array]:
    """The length of each particle's share, on a line of len(weights) slots."""
    shares = weights * (len(weights) / weights.sum())
    whole = jnp.floor(shares)
    return whole.astype(np.int32), ((shares - whole) * 2.0**31).astype(np.int32).astype(np.uint32) << 1


def _ends(whole: Array, parts: Array) -> tuple[Array, Array]:
    fractions = lax.cumsum(parts)
    # The sum wraps round, and is then less than what was added.
    return lax.cumsum(whole + (fractions < parts).astype(np.int32)), fractions


def _scaled(high: Array, low: Array, count: int) -> Array:
    """A uniform integer below `count`, from two words."""
    remainder = high % np.uint32(count)
    for digit in range(4):  # `count` leaves room for five more bits
        remainder = ((remainder << 5) | ((low >> (5 * digit)) & 31)) % np.uint32(count)
    return remainder.astype(np.int32)


def _last_alive(weights: Array) -> Array:
    """It gets the sliver that rounding may leave at the end of the line."""
    return jnp.where(weights > 0, lax.iota(np.int32, len(weights)), 0).max()
