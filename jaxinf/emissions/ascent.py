"""A few steps of L-BFGS that never lose, for an M-step that has no closed form."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.maths import divide_or_zero, select

_MOST_TRIALS = 30
_MEMORY = 8
_PROBES = 8
_LARGEST_ERROR = 0.1
# The next E-step changes the function, so it is not worth climbing once a step promises so little more.
_LAST_SHARE = 1e-3


class _Search(NamedTuple):
    point: Array
    value: Array
    slope: Array
    step: Array  # the next to try
    moves: Array  # the last steps, newest first
    bends: Array  # and how much the slope fell along each
    trials: Array


def ascended(terms: Callable[[list[Array]], Array], weights: Array, parameters: list[Array]) -> list[Array]:
    """Changes of some vectors that do not lower the weighted sum of the log-likelihoods `terms(changes)`.

    Each coordinate is scaled by its Fisher information, which stands in for a learning rate and for units.
    """
    ends = np.cumsum([len(vector) for vector in parameters])
    start = jnp.zeros(ends[-1], weights.dtype)

    def parts(point: Array) -> list[Array]:
        return jnp.split(point, ends[:-1])

    def total(point: Array) -> Array:
        return jnp.where(weights > 0, weights * terms(parts(point)), 0).sum()

    logs, pull = jax.vjp(lambda point: terms(parts(point)), start)
    logs, (slope,) = jnp.where(weights > 0, weights * logs, 0), pull(weights)

    # Sums of the terms' gradients with random signs have the sum of their squares as variance.
    def probe(information: Array, key: Array) -> tuple[Array, None]:
        signs = jax.random.rademacher(key, weights.shape, weights.dtype)
        return jnp.hypot(information, pull(signs * jnp.sqrt(weights / _PROBES))[0]), None

    roots = lax.scan(probe, jnp.zeros_like(start), jax.random.split(jax.random.key(0), _PROBES))[0]
    roots = jnp.maximum(roots, divide_or_zero(abs(slope), jnp.sqrt(weights.sum())))
    scales = jnp.concatenate([_scales(*own) for own in zip(parts(roots), parameters, strict=True)])
    first, rounding = logs.sum(), jnp.finfo(start.dtype).eps * abs(logs).sum()

    def promises(search: _Search) -> Array:
        gain = (search.slope * search.step).sum()
        return (search.trials < _MOST_TRIALS) & (
            gain > jnp.maximum(rounding, _LAST_SHARE * (search.value - first))
        )

    def tried(search: _Search) -> _Search:
        point = search.point + scales * search.step
        value, slope = jax.value_and_grad(total)(point)
        slope, promised = scales * slope, (search.slope * search.step).sum()
        gains = (value >= search.value + 1e-4 * promised) & (value < jnp.inf) & jnp.isfinite(slope).all()
        bend = search.slope - slope
        is_concave = (bend * search.step).sum() > 0
        pushed = (
            jnp.vstack([search.step[None], search.moves[:-1]]),
            jnp.vstack([bend[None], search.bends[:-1]]),
        )
        moves, bends = select(is_concave, pushed, (search.moves, search.bends))
        step = jnp.where(is_concave, _direction(slope, moves, bends), 2 * search.step)
        # The peak of the parabola through both values and the first slope.
        share = jnp.nan_to_num(promised / (2 * (promised + search.value - value)))
        shorter = search._replace(step=jnp.clip(share, 0.05, 0.5) * search.step, trials=search.trials + 1)
        return select(gains, _Search(point, value, slope, step, moves, bends, shorter.trials), shorter)

    empty = jnp.zeros((_MEMORY, len(start)), start.dtype)
    search = _Search(start, first, scales * slope, scales * slope, empty, empty, jnp.int32(0))
    return parts(lax.while_loop(promises, tried, search).point)


def _scales(roots: Array, values: Array) -> Array:
    """Standard errors, held to the size of the array or to its smallest error, whichever is larger.

    A saturated unit of a network has next to no information, and would be thrown far away.
    """
    errors = divide_or_zero(1, roots)
    limit = jnp.maximum(_LARGEST_ERROR * abs(values).mean(), divide_or_zero(1, roots.max()))
    return jnp.where(
        values == 0, errors, jnp.minimum(errors, jnp.maximum(limit, _LARGEST_ERROR * abs(values)))
    )


def _direction(slope: Array, moves: Array, bends: Array) -> Array:
    """The two-loop recursion (Nocedal and Wright, Numerical Optimization, algorithm 7.4)."""
    inverses = divide_or_zero(1, (moves * bends).sum(1))

    def down(direction: Array, pair: tuple[Array, ...]) -> tuple[Array, Array]:
        move, bend, inverse = pair
        share = inverse * (move * direction).sum()
        return direction - share * bend, share

    def up(direction: Array, pair: tuple[Array, ...]) -> tuple[Array, None]:
        move, bend, inverse, share = pair
        return direction + (share - inverse * (bend * direction).sum()) * move, None

    direction, shares = lax.scan(down, slope, (moves, bends, inverses))
    direction = divide_or_zero(direction, inverses[0] * (bends[0] * bends[0]).sum())
    return lax.scan(up, direction, (moves, bends, inverses, shares), reverse=True)[0]
