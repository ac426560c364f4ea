"""Stretches of time in lanes, on a last axis, and the passage from one lane to the next."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.associative import prefixes
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.matrix import apply, product


def zeros_from(shapes: Any) -> Any:
    """Zeros in the shapes that `jax.eval_shape` gives."""
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)


def repeated(tree: Any, lanes: int) -> Any:
    """The same in every lane."""
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf[..., None], (*leaf.shape, lanes)), tree)


def lane(tree: Any, index: int | Array) -> Any:
    """One lane, without that axis."""
    return jax.tree.map(lambda leaf: leaf[..., index], tree)


def passed_on(first: Any, ends: Any, reverse: bool = False) -> Any:
    """For each lane what the one before it ends with, and `first` for the lane that has none before it."""

    def shift(own: Array, others: Array) -> Array:
        parts = (others[..., 1:], own[..., None]) if reverse else (own[..., None], others[..., :-1])
        return jnp.concatenate(parts, -1)

    return jax.tree.map(shift, first, ends)


def accumulated(combine: Callable[[Any, Any], Any], summaries: Any, reverse: bool = False) -> Any:
    """Each lane's summary combined with all that are taken before it."""
    order = slice(None, None, -1 if reverse else 1)
    found = prefixes(combine, jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0)[order], summaries))
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf[order], 0, -1), found)


class Affine(NamedTuple):
    """The map x ↦ matrix x + offset."""

    matrix: Array
    offset: Array

    def then(self, later: "Affine") -> "Affine":
        """This map, and then another."""
        return Affine(product(later.matrix, self.matrix), later.offset + apply(later.matrix, self.offset))

    @classmethod
    def constant(cls, value: Array) -> "Affine":
        """The map that forgets its argument."""
        return cls(jnp.zeros((len(value), *value.shape), value.dtype), value)


def seam_level(dtype: np.dtype) -> float:
    """The share by which the two sides of a seam may differ. In float32 it is six roundings for each step."""
    return float(jnp.finfo(dtype).eps) ** (2 / 3)


def meets(start: Array, end: Array, scale: Array) -> Array:
    """Whether all seams close, given the size of the terms that were rounded on the way to each."""
    limits = jnp.finfo(end.dtype)
    return jnp.all(jnp.abs(start - end) <= seam_level(end.dtype) * scale + limits.tiny / limits.eps)


def factors_differ(a: Factor, b: Factor) -> Array:
    """For each lane, whether two triangular factors fail to describe the same sources."""
    deviations, dtype = jnp.sqrt(jnp.maximum(a.variances, b.variances)), a.variances.dtype
    # A pivot this far below its coordinate's deviation is rounding error, in the sequential engine too.
    noise = 4 * jnp.finfo(dtype).eps * jnp.sqrt(a.diagonal())
    allowed = seam_level(dtype) / 2 * deviations + noise
    agree = jnp.abs(a.loadings - b.loadings) * deviations[None] <= (
        allowed[:, None] + seam_level(dtype) * jnp.abs(a.loadings) * deviations[None]
    )
    return ~(agree.all(1) & (jnp.abs(jnp.sqrt(a.variances) - jnp.sqrt(b.variances)) <= allowed)).all(0)


def is_finite(tree: Any) -> Array:
    """For each lane, whether all of its entries are finite."""
    flags = [jnp.isfinite(leaf).all(tuple(range(leaf.ndim - 1))) for leaf in jax.tree.leaves(tree)]
    return jnp.stack(flags).all(0)
