"""The reduction of a mixture to fewer components.

Reference: A. Runnalls, "Kullback-Leibler approach to Gaussian mixture reduction", IEEE Transactions on
Aerospace and Electronic Systems 43(3), 2007.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.loop import at
from jaxinf.linalg.matrix import diagonal, outer
from jaxinf.switching.hypotheses import Hypotheses
from jaxinf.switching.weights import NEVER, Weights


class _Parts(NamedTuple):
    """Components along the last axes."""

    weight: Array
    mean: Array
    cov: Array
    log_det: Array
    is_unused: Array


def reduced(mixture: Hypotheses, count: int) -> tuple[Hypotheses, Weights]:
    """A mixture of `count` components, and the share of each old one in each new one."""
    groups = _groups(lax.stop_gradient(mixture), count)
    is_member = groups[:, None] == np.arange(count, dtype=np.int32)[None]
    return mixture.collapsed(mixture.weights.in_rows(mixture.lanes).only(is_member))


def _groups(mixture: Hypotheses, count: int) -> Array:
    """The group of each component, after merging the cheapest pair until that many are left."""
    places = np.arange(mixture.lanes, dtype=np.int32)
    if mixture.lanes <= count:
        return jnp.asarray(places)
    cov, limits = mixture.cov.factor.cov(), jnp.finfo(mixture.mean.dtype)
    weights = mixture.weights.shared()[1].probs()
    # What is singular gets a large but finite cost, in no units.
    floors = limits.eps**2 * (diagonal(cov) * weights[None]).sum(1) + limits.tiny
    parts = _Parts(weights, mixture.mean, cov, _log_det(cov, floors), mixture.weights.order >= NEVER)

    def merge(_: Array, partial: tuple[_Parts, Array, Array]) -> tuple[_Parts, Array, Array]:
        parts, costs, leaders = partial
        is_left = leaders == places
        candidates = jnp.where(
            is_left[:, None] & is_left[None] & (places[:, None] < places[None]), costs, jnp.inf
        )
        i = lax.argmin(candidates.min(1), 0, np.int32)
        j = lax.argmin(at(candidates, i), 0, np.int32)
        both = _merged(_lane(parts, i), _lane(parts, j), floors)[0]
        parts = jax.tree.map(lambda new, old: jnp.where(_like(places, old) == i, new, old), both, parts)
        row = _merged(both, parts, floors)[1]
        costs = jnp.where(places[:, None] == i, row[None], jnp.where(places[None] == i, row[:, None], costs))
        return parts, costs, jnp.where(leaders == j, i, leaders)

    rows, columns = (jax.tree.map(lambda leaf, k=k: jnp.expand_dims(leaf, k), parts) for k in (-1, -2))  # type: ignore[misc]
    start = parts, _merged(rows, columns, floors)[1], jnp.asarray(places)
    leaders = lax.fori_loop(0, mixture.lanes - count, merge, start)[2]
    return ((leaders == places)[None] & (places[None] < leaders[:, None])).sum(1, dtype=jnp.int32)


def _merged(a: _Parts, b: _Parts, floors: Array) -> tuple[_Parts, Array]:
    """Each pair as one Gaussian, and Runnalls' bound on the divergence that this causes."""
    weight = a.weight + b.weight
    share = jnp.where(
        weight > 0, b.weight / jnp.where(weight > 0, weight, 1), a.is_unused.astype(weight.dtype)
    )
    gap, rest = b.mean - a.mean, 1 - share
    cov = rest[None, None] * a.cov + share[None, None] * b.cov + outer(share[None] * gap, rest[None] * gap)
    both = _Parts(weight, a.mean + share[None] * gap, cov, _log_det(cov, floors), a.is_unused & b.is_unused)
    cost = a.weight * (both.log_det - a.log_det) + b.weight * (both.log_det - b.log_det)
    # Free places go first, so that nothing is merged while there is room.
    return both, jnp.where(a.is_unused | b.is_unused, -jnp.inf, jnp.nan_to_num(cost))


def _log_det(cov: Array, floors: Array) -> Array:
    """By elimination, in which no pivot falls below its rounding error."""
    least = 16 * jnp.finfo(cov.dtype).eps * diagonal(cov) + jnp.expand_dims(floors, range(1, cov.ndim - 1))
    total: Any = 0
    for floor in least:
        pivot = jnp.maximum(cov[0, 0], floor)
        total, cov = total + jnp.log(pivot), cov[1:, 1:] - outer(cov[1:, 0] / pivot[None], cov[0, 1:])
    return total


def _lane(parts: _Parts, index: Array) -> _Parts:
    return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, index, 1, leaf.ndim - 1), parts)


def _like(lanes: np.ndarray, leaf: Array) -> np.ndarray:
    return lanes.reshape((1,) * (leaf.ndim - 1) + lanes.shape)
