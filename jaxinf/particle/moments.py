"""Means and covariances of weighted points."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.loop import at
from jaxinf._core.maths import einsum
from jaxinf.linalg.matrix import symmetric_part
from jaxinf.nonlinear.chart import is_manifold
from jaxinf.statespace.points import moved, parts_of, step_between

_STEPS_TO_THE_MEAN = 6


def is_curved(point: Any) -> bool:
    """Whether some part is a `Manifold`."""
    return any(map(is_manifold, parts_of(point)[0]))


def centered(points: Any, weights: Array) -> tuple[Any, Array]:
    """The mean, and the step from it to each point. On a manifold, the mean is where the steps balance.

    Integers count as numbers, and a point of weight zero may hold anything.
    """
    points = jax.tree.map(lambda leaf: leaf.astype(weights.dtype), points)

    def steps_from(mean: Any) -> Array:
        return jnp.where(weights[:, None] > 0, jax.vmap(step_between, (None, 0))(mean, points), 0)

    def improved(mean: Any, _: None = None) -> tuple[Any, None]:
        return moved(mean, einsum("n,ni->i", weights, steps_from(mean))), None

    if is_curved(points):
        heaviest = at(points, lax.argmax(weights, 0, np.int32))
        mean = lax.scan(improved, lax.stop_gradient(heaviest), length=_STEPS_TO_THE_MEAN)[0]
        return mean, steps_from(mean)
    # Steps from a point that has weight keep their digits, far from the origin and beside a runaway.
    typical = jnp.where(weights * len(weights) > 0.5, lax.iota(np.int32, len(weights)), 0).max()
    mean = improved(lax.stop_gradient(at(points, typical)))[0]
    return mean, steps_from(mean)


def cross_cov(weights: Array, first: Array, second: Array) -> Array:
    """Of two sets of steps from `centered`."""
    return einsum("ni,nj->ij", weights[:, None] * first, second)


def moments_of(points: Any, weights: Array) -> tuple[Any, Array]:
    """The mean and the covariance."""
    mean, steps = centered(points, weights)
    return mean, symmetric_part(cross_cov(weights, steps, steps))
