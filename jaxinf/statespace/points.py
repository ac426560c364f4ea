"""States and observations: a vector, a `Manifold`, or a pytree of these.

A point's coordinates are those of its parts, in the order of `jax.tree.leaves`. Covariances refer to them.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.arguments import as_array, as_float
from jaxinf.nonlinear.arguments import is_list_of_numbers, unravel
from jaxinf.nonlinear.chart import is_manifold


def as_point(value: Any, name: str, dtype: np.dtype, keep_integers: bool = False) -> Any:
    """The pytree with arrays as its leaves. This runs outside jit."""

    def converted(leaf: Any) -> Any:
        is_discrete = hasattr(leaf, "dtype") and getattr(leaf.dtype, "kind", "f") in "iub"
        return as_array(leaf, name) if keep_integers and is_discrete else as_float(leaf, name, dtype)

    return jax.tree.map(converted, value, is_leaf=is_list_of_numbers)


def parts_of(point: Any) -> tuple[list[Any], Any]:
    """The arrays and manifolds in a point, and the structure that holds them."""
    return jax.tree.flatten(point, is_leaf=is_manifold)


def _step_shape(part: Any) -> tuple[int, ...]:
    return (*part.shape, part.tangent_size) if is_manifold(part) else part.shape


def size_of(point: Any) -> int:
    """The number of coordinates."""
    return sum(math.prod(_step_shape(part)) for part in parts_of(point)[0])


def moved(point: Any, step: Array) -> Any:
    """The point after a step of shape (coordinates,)."""
    parts, structure = parts_of(point)
    shapes = [_step_shape(part) for part in parts]
    pieces = lax.split(step, [math.prod(shape) for shape in shapes]) if len(parts) > 1 else [step]
    return structure.unflatten(
        part.retract(piece.reshape(shape)) if is_manifold(part) else part + piece.reshape(shape)
        for part, piece, shape in zip(parts, pieces, shapes, strict=True)
    )


def step_between(start: Any, end: Any) -> Array:
    """The step for which `moved(start, step)` is `end`."""
    pairs = zip(parts_of(start)[0], parts_of(end)[0], strict=True)
    return jnp.concatenate([(a.step_to(b) if is_manifold(a) else b - a).ravel() for a, b in pairs])


def magnitude_of(point: Any) -> Array:
    """For each coordinate, the size that its rounding error is a share of."""
    return jnp.concatenate(
        [(p.magnitude() if is_manifold(p) else abs(p)).ravel() for p in parts_of(point)[0]]
    )


def from_table(table: Array, like: Any) -> Any | None:
    """The series of points that `Sequences` keeps as rows, or None if the rows have another length."""
    size = sum(leaf.size for leaf in jax.tree.leaves(like))
    if table.shape[1:] != (size,) and (table.ndim, size) != (1, 1):
        return None
    return jax.vmap(lambda row: unravel(row, like))(table.reshape(-1, size))


def layout_of(point: Any) -> tuple[Any, list[tuple[int, ...]]]:
    """The structure and the shapes, for comparison."""
    leaves, structure = jax.tree.flatten(point)
    return structure, [leaf.shape for leaf in leaves]


def described(point: Any) -> str:
    """The structure and the shapes, for a message."""
    if hasattr(point, "shape") and not is_manifold(point):
        return f"shape {point.shape}"
    return f"the form {jax.tree.map(lambda leaf: jnp.shape(leaf), point)}"


def conformed(value: Any, like: Any, leading: tuple[int, ...] = ()) -> Any | None:
    """`value` in the shapes of `like`, from which it may have left out axes of length one. Else None."""
    leaves, structure = jax.tree.leaves(value), layout_of(value)[0]
    expected, shapes = layout_of(like)
    shapes = [(*leading, *shape) for shape in shapes]

    def squeezed(shape: tuple[int, ...]) -> list[int]:
        return [*shape[: len(leading)], *(size for size in shape[len(leading) :] if size != 1)]

    # The structures of two registered dataclasses can compare equal. Their hashes tell them apart.
    if (structure, hash(structure)) != (expected, hash(expected)):
        return None
    if any(squeezed(leaf.shape) != squeezed(shape) for leaf, shape in zip(leaves, shapes, strict=True)):
        return None
    return structure.unflatten(leaf.reshape(shape) for leaf, shape in zip(leaves, shapes, strict=True))


def without_gaps(series: Any, mask: Array | None) -> tuple[Any, Array]:
    """A series of points with a harmless value in each gap, and which coordinates are observed at each step.

    A gap takes the first value observed in its place, which is in the domain of any density. A point on a
    manifold is missing as a whole. The mask has shape (time,) or (time, coordinates).
    """
    parts, structure = parts_of(series)
    steps, filled, observed, start = len(jax.tree.leaves(series)[0]), [], [], 0
    for part in parts:
        shape = _step_shape(part)
        size = math.prod(shape[1:])
        seen = jnp.ones(shape, bool)
        if mask is not None:
            own = mask[:, None] if mask.ndim == 1 else mask[:, start : start + size]
            seen = jnp.broadcast_to(own, (steps, size)).reshape(shape)
        if is_manifold(part):
            seen = seen.all(-1)
            for leaf in jax.tree.leaves(part):
                seen &= ~jnp.isnan(leaf).reshape(*part.shape, -1).any(-1)
            coordinates = jnp.broadcast_to(seen[..., None], shape)
        else:
            coordinates = seen = seen & ~jnp.isnan(part)
        filled.append(jax.tree.map(lambda leaf, seen=seen: _filled(leaf, seen), part))
        observed.append(coordinates.reshape(steps, size))
        start += size
    return structure.unflatten(filled), jnp.concatenate(observed, axis=1)


def _filled(values: Array, seen: Array) -> Array:
    seen = jnp.broadcast_to(seen.reshape(seen.shape + (1,) * (values.ndim - seen.ndim)), values.shape)
    first = jnp.take_along_axis(values, lax.argmax(seen, 0, np.int32)[None], 0, mode="promise_in_bounds")
    stand_in = jnp.where(seen.any(0, keepdims=True), lax.stop_gradient(first), jnp.ones_like(first))
    return jnp.where(seen, values, stand_in)
