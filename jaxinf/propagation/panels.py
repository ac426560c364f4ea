"""Adaptive quadrature for a Gaussian times a likelihood that may be far away, sharp, or heavy-tailed.

The highest peak is found first. Clenshaw-Curtis panels around it are then split until mass and variance
are resolved. Their nodes include the ends, so no peak is lost between two panels.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.loop import at, put
from jaxinf.propagation.scalars import Scalar

_INTERVALS = 32  # between the nodes of a panel
_MOST_PANELS = 48
_MOST_ZOOMS = 24
# A log-density with more rounding error than this does not give moments that are worth having.
_MOST_NOISE = 0.03


class Product(NamedTuple):
    """N(offset; mean, variance) p(y | offset) ^ power."""

    scalar: Scalar
    own: Any
    y: Array
    mean: Array
    variance: Array
    power: Array

    def landmark(self) -> Array:
        """See `Scalar.landmark`."""
        return self.scalar.landmark(self.y)

    def log_likelihood(self, offset: Array) -> Array:
        """The logarithm of the second factor."""
        return self.power * (
            self.scalar.constant(self.own, self.y) + self.scalar.shape(self.own, self.y, offset)
        )

    def rises(self, anchor: Array, steps: Array) -> tuple[Array, Array]:
        """`Scalar.rise` of the second factor, for a vector of steps."""
        rises, sizes = jax.vmap(functools.partial(self.scalar.rise, self.own, self.y, anchor))(steps)
        return self.power * rises, sizes

    def logs(self, anchor: Array, steps: Array) -> tuple[Array, Array]:
        """The same for the whole product."""
        rises, sizes = self.rises(anchor, steps)
        fall = steps / self.variance * (anchor - self.mean + steps / 2)
        return rises - fall, sizes + jnp.abs(fall)


class _Panel(NamedTuple):
    """Places are steps from the highest peak."""

    start: Array
    end: Array
    values: Array  # of the product at the nodes, over its value at that peak
    sums: Array  # of the mass, and its first two moments in units of the peak's width
    error: Array
    cut: Array  # where to split it
    is_sound: Array


def adapted_rule(product: Product, is_wanted: Array) -> tuple[Array, Array, Array, Array]:
    """An anchor, the steps from it to the nodes, their weights, and whether these resolve the product."""
    anchor, width, reach = _highest_peak(product, is_wanted)
    deviation, centre = jnp.sqrt(product.variance), product.mean - anchor
    low, high = centre - reach, centre + reach
    inner = [
        -4 * width,
        4 * width,
        product.landmark() - anchor,
        centre - 5 * deviation,
        centre + 5 * deviation,
    ]
    edges = _sorted(jnp.clip(jnp.stack([low, high, jnp.zeros_like(low), *inner]), low, high))
    measure = jax.vmap(functools.partial(_measured, product, anchor, width))
    first = measure(edges[:-1], edges[1:])
    empty = jax.tree.map(lambda leaf: jnp.zeros((_MOST_PANELS, *leaf.shape[1:]), leaf.dtype), first)
    panels = jax.tree.map(lambda table, rows: table.at[: len(rows)].set(rows), empty, first)
    tolerance = math.sqrt(jnp.finfo(anchor.dtype).eps) / 8

    def errors(panels: _Panel) -> Array:
        mass, mean, square = panels.sums.sum(0)
        farthest = jnp.maximum(jnp.abs(panels.start), jnp.abs(panels.end)) / width
        variance = jnp.maximum(square / mass - (mean / mass) ** 2, 1)
        return panels.error / mass * jnp.maximum(farthest**2 / variance, 1)

    def split(state: tuple[_Panel, Array, Array]) -> tuple[_Panel, Array, Array]:
        panels, shares, count = state
        index = lax.argmax(shares, 0, np.int32)
        worst = at(panels, index)
        halves = measure(jnp.stack([worst.start, worst.cut]), jnp.stack([worst.cut, worst.end]))
        panels = put(put(panels, index, at(halves, 0)), count, at(halves, 1))
        return panels, errors(panels), count + 1

    panels, shares, count = lax.while_loop(
        lambda state: is_wanted & (state[1].max() > tolerance) & (state[2] < _MOST_PANELS),
        split,
        (panels, errors(panels), jnp.int32(len(edges) - 1)),
    )
    places, weights, _ = _rule(anchor.dtype)
    lengths, counts = (panels.end - panels.start)[:, None], panels.values > 0
    steps = jnp.where(counts, panels.start[:, None] + lengths * places[None], 0)
    is_sound = jnp.all(panels.is_sound | (np.arange(_MOST_PANELS, dtype=np.int32) >= count))
    is_resolved = (shares.max() <= tolerance) & is_sound
    return anchor, steps.ravel(), jnp.where(counts, lengths * weights[None], 0).ravel(), is_resolved


def _sorted(values: Array) -> Array:
    """`jnp.sort` for a few values, which unlike that can be part of a kernel."""
    is_later = np.tri(len(values), k=-1, dtype=bool)
    follows = jnp.where(is_later, values[:, None] >= values[None], values[:, None] > values[None])
    is_there = follows.sum(1, np.int32)[None] == np.arange(len(values), dtype=np.int32)[:, None]
    return jnp.where(is_there, values[None], 0).sum(1)


def _highest_peak(product: Product, is_wanted: Array) -> tuple[Array, Array, Array]:
    """Its place, roughly its width, and how far from the Gaussian's mean the product may matter."""
    deviation, dtype = jnp.sqrt(product.variance), product.mean.dtype
    ladder = np.concatenate([[0], 2.0 ** np.arange(40), -(2.0 ** np.arange(40))]).astype(dtype)
    probes = jnp.concatenate([product.mean + deviation * ladder, product.landmark()[None]])
    distances = jnp.abs(probes - product.mean)
    heights = _or_nothing(jax.vmap(product.log_likelihood)(probes) - (distances / deviation) ** 2 / 2)
    matters = heights >= heights.max() + 2 * math.log(jnp.finfo(dtype).eps)
    reach = 2 * jnp.where(matters, distances, 0).max() + 10 * deviation
    grid = np.linspace(-1, 1, _INTERVALS + 1, dtype=dtype)

    def zoom(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        anchor, width, _, count = state
        logs = _or_nothing(product.logs(anchor, width * grid)[0])
        is_sharp = (logs > logs.max() - 0.5).sum() < 3
        anchor += width * at(grid, lax.argmax(logs, 0, np.int32))
        return anchor, width * (2 / _INTERVALS), is_sharp & (count < _MOST_ZOOMS), count + 1

    anchor, distance = at((probes, distances), lax.argmax(heights, 0, np.int32))
    start = anchor, distance + deviation, is_wanted, jnp.int32(0)
    anchor, width, _, _ = lax.while_loop(lambda state: state[2], zoom, start)
    return anchor, 2 * width, reach


def _or_nothing(logs: Array) -> Array:
    """A log-density may well overflow to NaN where nothing is left of the product."""
    return jnp.where(jnp.isnan(logs), -jnp.inf, logs)


def _measured(product: Product, anchor: Array, width: Array, start: Array, end: Array) -> _Panel:
    (places, weights, checks), eps = _rule(anchor.dtype), float(jnp.finfo(anchor.dtype).eps)
    steps = start + (end - start) * places
    logs, sizes = product.logs(anchor, steps)
    values, length, s = jnp.exp(_or_nothing(logs)), (end - start) / width, steps / width
    sums = length * (jnp.stack([values, values * s, values * s * s]) * weights[None]).sum(1)
    noise = eps * jnp.where(values > 0, sizes, 0)
    error = jnp.abs((checks * values[None]).sum(1)).sum() - 4 * (weights * values * noise).sum()
    roughest = lax.argmax(jnp.abs(values[2:] - 2 * values[1:-1] + values[:-2]), 0, np.int32)
    cut = start + (end - start) * jnp.clip(at(places[1:], roughest), 0.25, 0.75)
    is_nan, counts = jnp.isnan(logs), values > eps
    is_cut_off = (is_nan[1:] & counts[:-1]) | (is_nan[:-1] & counts[1:])
    is_sound = ~is_cut_off.any() & ((values * noise).max() <= _MOST_NOISE)
    # Only a refined panel shows whether a NaN borders on anything that counts.
    error = jnp.where(is_cut_off.any(), values.max(), jnp.maximum(error, 0))
    return _Panel(start, end, values, sums, length * error, cut, is_sound)


@functools.cache
def _rule(dtype: np.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Nodes and weights on [0, 1], and rows that give two Chebyshev coefficients of two thirds the degree.

    The rule's error is far below those. One is even and one odd, so that no symmetry hides a feature.
    """
    degrees = np.arange(_INTERVALS + 1)
    angles = math.pi * degrees / _INTERVALS
    coefficients = np.linalg.inv(np.cos(np.outer(angles, degrees)))
    weights = (1 / (1 - degrees[::2] ** 2)) @ coefficients[::2]
    middle = 2 * _INTERVALS // 3
    places = (1 - np.cos(angles)) / 2
    return places.astype(dtype), weights.astype(dtype), coefficients[middle : middle + 2].astype(dtype)
