"""Residuals beyond the working precision, from ordinary matrix products.

Each operand is split into leading bits and the rest. Products of leading parts, and their sums, are exact, so
rounding touches only terms that are 2²⁴ times smaller in float64 and 2¹⁰ times in float32. Unlike double-word
arithmetic this runs at the speed of BLAS, and a fused multiply-add cannot spoil it.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxinf.linalg.matrix import product
from jaxinf.linear.scaling import binary_scale
from jaxinf.linear.schedule import transposed_product

# The parts of this many entries stay in cache. Splitting a tall matrix all at once takes seven times as long.
BLOCK_ENTRIES = 2**16


def residual_and_gradient(
    a: Float[Array, "m n"], x: Float[Array, "n k"], b: Float[Array, "m k"], c: Float[Array, "n k"]
) -> tuple[Float[Array, "m k"], Float[Array, "n k"]]:
    """r = b − A x and Aᵀr − c, for a matrix whose entries are below two in magnitude."""
    m, n = a.shape
    count = -(-m // max(BLOCK_ENTRIES // n, 256))
    size = -(-m // count)
    if count == 1:
        r, exact, rest = _for_rows(a, x, b, None)
        return r, (exact - c) + rest

    def add_block(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        residual, total, error = state
        # The last block overlaps the one before it.
        start = jnp.minimum(index * size, m - size)
        is_new = (start + np.arange(size, dtype=np.int32) >= index * size)[:, None]
        rows, targets = (lax.dynamic_slice_in_dim(array, start, size) for array in (a, b))
        r, exact, rest = _for_rows(rows, x, targets, is_new)
        total, lost = _two_sum(total, exact)
        return lax.dynamic_update_slice_in_dim(residual, r, start, 0), total, error + (lost + rest)

    r, total, error = lax.fori_loop(np.int32(0), np.int32(count), add_block, (b, -c, jnp.zeros_like(c)))
    return r, total + error


def excess(weights: Array, regressors: Array, level: Array) -> Array:
    """weights regressors − level, beyond the working precision: its rounding would shift every residual."""
    columns = binary_scale(regressors[None], 0)
    rows = binary_scale(weights * columns[None], 1)[:, None]
    scaled = (regressors / columns)[:, None]
    found = residual_and_gradient(weights * columns[None] / rows, scaled, level[:, None] / rows, 0 * scaled)
    return -(rows * found[0])[:, 0]


def _for_rows(a: Array, x: Array, b: Array, counts: Array | None) -> tuple[Array, Array, Array]:
    """r, and Aᵀr over the rows that count, as an exact part and a small one."""
    # The room left for carries suits terms of mixed sign. A sum that outgrows it is only rounded as usual.
    bits = (jnp.finfo(a.dtype).nmant - math.ceil(math.log2(max(a.shape)) / 2)) // 2 - 1

    def leading(array: Array, unit: Array | float) -> Array:
        steps = lax.round(array * (1 / unit) * 2.0**bits, lax.RoundingMethod.TO_NEAREST_EVEN)
        return steps * 2.0**-bits * unit

    a_high, x_high = leading(a, 1.0), leading(x, binary_scale(x, 0)[None])
    a_low = a - a_high
    rough, error = _two_sum(b, -product(a_high, x_high))
    rest = error - product(a_high, x - x_high) - product(a_low, x)
    r = rough + rest
    r_high = leading(r, binary_scale(r, 0)[None])
    parts = r_high, (rough - r_high) + rest, r
    high, low, whole = parts if counts is None else (jnp.where(counts, part, 0) for part in parts)
    return (
        r,
        transposed_product(a_high, high),
        transposed_product(a_high, low) + transposed_product(a_low, whole),
    )


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what rounding took from it."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)
