"""What a run of steps does to any message, in any kind of number, for the scan that is parallel in time.

That is a matrix, whose row i is the recursion started from state i. Each row is normalised as the recursion's
own messages are, so it is exact where they are, and has a scale of its own. Rows can drift apart without
limit, and the one that leads may belong to a state that the chain cannot be in. So a scale's logarithm is
the sum of two floats, and the ratio of two rows that are far behind keeps its digits.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.associative import Summaries
from jaxinf._core.maths import select
from jaxinf._core.records import record
from jaxinf.hmm.numbers import Best, Numbers, Scaled, Wide
from jaxinf.hmm.schedule import largest, summed

_MOST_FUSED = 16


@record
class _Short(Scaled):
    """A short vector of scaled floats, whose products fuse into their neighbours.

    In lanes, those of `Scaled` are batched library calls, which take six times as long at four states.
    """

    def sum(self, axis: int) -> "_Short":
        return _Short(_fused_sum(self.value, axis))

    def push(self, matrix: Scaled) -> Any:
        return Numbers.push(self, matrix)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _fused_sum(values: Array, axis: int) -> Array:
    # `summed` keeps a sum from the library only along a later axis.
    return summed(values[None], axis + 1)[0]


@_fused_sum.defjvp
def _fused_sum_rule(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return primals[0].sum(axis, keepdims=True), tangents[0].sum(axis, keepdims=True)


def for_lanes(vector: Any) -> Any:
    """The vector in the kind of number that suits a scan in lanes."""
    is_short = isinstance(vector, Scaled) and len(vector.value) <= _MOST_FUSED
    return _Short(vector.value) if is_short else vector


class _Rows(NamedTuple):
    """A matrix up to a factor, or under `vmap` one row of it."""

    shape: Any  # sums to one, or is zero
    scale: Any
    level: Array | None  # the rest of the scale, in the units of `_level`; scaled floats need none


def summaries(advance: Callable[[Any, Any], Any], like: Any) -> Summaries:
    """For a recursion whose step is `advance(vector, x)`, which is linear, up to a factor.

    `like` is any vector of the same kind.
    """
    kind, leaf = type(like), jax.tree.leaves(like)[0]
    ones = jnp.ones_like(leaf)
    identity = _Rows(kind.of(jnp.diag(ones)), kind.of(ones), None if isinstance(like, Scaled) else 0 * ones)

    def extend(rows: _Rows, x: Any) -> _Rows:
        shape, total = jax.vmap(lambda row: _normalized(advance(row, x)))(rows.shape)
        return _rescaled(shape, rows, total, None)

    return Summaries(lambda x: extend(identity, x), _combine, lambda *pair: _through(*pair)[0], extend)


def _combine(earlier: _Rows, later: _Rows) -> _Rows:
    shape, total, level = jax.vmap(_through, (0, None))(earlier.shape, later)
    return _rescaled(shape, earlier, total, level)


def _through(vector: Any, rows: _Rows) -> tuple[Any, Any, Array | None]:
    """The vector times the matrix, as a shape, a scale and a level."""
    vector, scale, level = _normalized(vector)[0], rows.scale, None
    if rows.level is not None:
        # Levels are measured from that of the row which matters most to this vector.
        reached = _level(vector) + rows.level
        level = largest(jnp.where(reached == largest(reached, 0), rows.level, -jnp.inf), 0)
        level = jnp.where(level > -jnp.inf, level, 0)
        scale, level = _with_level(scale, _level(scale) + (rows.level - level)), level[0]
    shares, total = _normalized(vector * scale)
    return shares.push(rows.shape), total, level


def _normalized(vector: Any) -> tuple[Any, Any]:
    """The vector over its sum unless that is zero, and the sum."""
    total = vector.sum(0)
    if isinstance(vector, Scaled):
        # With no zero among the moves, a vector is zero only if the data are impossible.
        return vector / total, total[0]
    one = type(vector).of(jnp.ones_like(_level(total)))
    return vector / select(_level(total) > -jnp.inf, total, one), total[0]


def _rescaled(shape: Any, rows: _Rows, factor: Any, level: Array | None) -> _Rows:
    """Rows of this shape, with the scales of `rows` times a factor and a level."""
    scale = rows.scale * factor
    if rows.level is None:
        return _Rows(shape, scale / scale.sum(0), None)
    scale = scale.tidied() if isinstance(scale, Wide) else scale
    high, low = (rows.level, 0.0) if level is None else _two_sum(rows.level, level)
    high, low = _two_sum(high, low + _level(scale))
    return _Rows(shape, _with_level(scale, low), high)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and its error (Knuth), which is zero for -inf."""
    total = a + b
    part = total - a
    return total, jnp.where(total > -jnp.inf, (a - (total - part)) + (b - part), 0)


def _level(numbers: Wide | Best) -> Array:
    """The part of the numbers that a product adds up."""
    return numbers.exponent if isinstance(numbers, Wide) else numbers.log


def _with_level(numbers: Wide | Best, level: Array) -> Wide | Best:
    return dataclasses.replace(numbers, exponent=level) if isinstance(numbers, Wide) else Best(level)
