"""The moments of regressors and their residuals. Nothing here changes a result beyond rounding.

With few columns, a CPU spends its time on writing long tables whose rows are too short for vector
instructions. So it takes a cacheful of rows at a time, and turns them into columns.
"""

from functools import partial, reduce

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.kernel import Function, tuned
from jaxinf._core.maths import divide_or_zero, einsum
from jaxinf.learning.moments import Moments, moments_of, pooled

# XLA shares a longer product among threads, which costs more than it saves.
_BLOCK_ROWS = 1024
_FEWEST_BLOCKS = 4
_MOST_COLUMNS = 12


def residual_moments(
    regressors: Float[Array, "sequence time regressor"],
    targets: Float[Array, "sequence time size"],
    coefficients: Float[Array, "size regressor"],
    weights: Float[Array, "sequence time"],
    lead: int = 0,
) -> Moments:
    """The `moments_of` (z[t], y[t + lead] − C z[t]). The last `lead` steps must have no weight."""
    is_narrow = regressors.shape[2] > 0 and sum(coefficients.shape) <= _MOST_COLUMNS
    function: Function = partial(_at_once, lead)
    if is_narrow and weights[:, lead:].size >= _FEWEST_BLOCKS * _BLOCK_ROWS:
        function = tuned(function, partial(_by_block, lead))
    return function(regressors, targets, coefficients, weights)  # type: ignore[no-any-return]


def _at_once(lead: int, regressors: Array, targets: Array, coefficients: Array, weights: Array) -> Moments:
    residuals = jnp.roll(targets, -lead, 1) - einsum("stz,ez->ste", regressors, coefficients)
    return moments_of(lax.collapse(jnp.concatenate([regressors, residuals], 2), 0, 2), weights.ravel())


def _by_block(lead: int, regressors: Array, targets: Array, coefficients: Array, weights: Array) -> Moments:
    # The sequences go last, as in the smoother's lanes. A lead is then a shift, and needs no copy.
    shift, weights = lead * len(weights), weights.T.ravel()
    regressors, targets = (lax.collapse(table.T, 1) for table in (regressors, targets))
    rows, heaviest = len(weights) - shift, lax.argmax(weights, 0, jnp.int32)

    def columns(start: Array, count: int) -> Float[Array, "column row"]:
        z = lax.dynamic_slice_in_dim(regressors, start, count, 1, allow_negative_indices=False)
        y = lax.dynamic_slice_in_dim(targets, start + shift, count, 1, allow_negative_indices=False)
        z, y = lax.optimization_barrier((z, y))
        terms = (column[:, None] * own[None] for column, own in zip(coefficients.T, z, strict=True))
        return jnp.concatenate([z, y - reduce(jnp.add, terms)])

    # Measured from one row, the means of the blocks keep their digits under a high level.
    origin = jnp.where(weights[heaviest] > 0, columns(heaviest, 1), 0)

    def of_block(done: Array) -> Moments:
        # The last block overlaps the one before.
        start = jnp.minimum(done, rows - _BLOCK_ROWS)
        is_new = start + jnp.arange(_BLOCK_ROWS, dtype=jnp.int32) >= done
        own = jnp.where(is_new, lax.dynamic_slice_in_dim(weights, start, _BLOCK_ROWS), 0)
        offsets = jnp.where(own[None] > 0, columns(start, _BLOCK_ROWS) - origin, 0)
        mean = divide_or_zero(einsum("ir,r->i", offsets, own), own.sum())
        centred = offsets - mean[:, None]
        return Moments(own.sum(), mean, einsum("ir,jr->ij", centred * own[None], centred))

    found = pooled(lax.map(of_block, jnp.arange(0, rows, _BLOCK_ROWS, dtype=jnp.int32)))
    return found._replace(mean=origin[:, 0] + found.mean)
