"""A Krylov method for equations that are not symmetric."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.loop import put
from jaxinf._core.maths import divide_or_zero, einsum
from jaxinf.linalg.conjugate_gradients import Operator
from jaxinf.linalg.qr import length, safe_length

MEMORY = 20
MOST_ITERATIONS = 500


class _Search(NamedTuple):
    x: Array
    rest: Array  # M (b − A x)
    directions: Array
    images: Array  # M A times each direction; they are orthonormal
    size: Array  # |M b|
    is_stuck: Array
    iterations: Array


def minimal_residual(product: Operator, b: Array, precondition: Operator) -> Array:
    """The x in the range of M for which M A x = M b, or NaN if it is not found.

    This is the generalised conjugate residual method (Eisenstat, Elman and Schultz, 1983), with the last few
    directions kept. M should be near A⁻¹, and may be singular.
    """
    eps, unit = float(jnp.finfo(b.dtype).eps), safe_length(b)

    def step(now: _Search) -> _Search:
        # The first pass only finds M b, so that M is compiled once.
        is_first = now.iterations == 0
        direction = divide_or_zero(now.rest, length(now.rest))
        image = precondition(jnp.where(is_first, divide_or_zero(b, unit), product(direction)))
        first = now._replace(rest=image, size=length(image), iterations=jnp.int32(1))
        overlaps = einsum("kn,n->k", now.images, image)
        image -= einsum("k,kn->n", overlaps, now.images)
        direction -= einsum("k,kn->n", overlaps, now.directions)
        image, direction = (divide_or_zero(vector, length(image)) for vector in (image, direction))
        stride, place = jnp.sum(now.rest * image), now.iterations % MEMORY
        directions, images = put((now.directions, now.images), place, (direction, image))
        later = _Search(
            now.x + stride * direction,
            now.rest - stride * image,
            directions,
            images,
            now.size,
            (jnp.abs(stride) <= 0.5 * length(now.rest)) & (length(now.rest) <= eps**0.5 * now.size),
            now.iterations + 1,
        )
        return _Search(*(jnp.where(is_first, a, b) for a, b in zip(first, later, strict=True)))

    def goes_on(now: _Search) -> Array:
        is_open = (length(now.rest) > eps**0.75 * now.size) & ~now.is_stuck
        return (now.iterations == 0) | (is_open & (now.iterations < MOST_ITERATIONS))

    zero, table = jnp.zeros_like(b), jnp.zeros((MEMORY, len(b)), b.dtype)
    start = _Search(zero, zero, table, table, jnp.zeros_like(unit), jnp.bool_(False), jnp.int32(0))
    end = lax.while_loop(goes_on, step, start)
    return jnp.where(length(end.rest) <= eps**0.5 * end.size, end.x * unit, jnp.nan)
