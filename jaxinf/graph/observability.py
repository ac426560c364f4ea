"""The directions in which a graph's factors say nothing."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core import lapack
from jaxinf._core.maths import divide_or_zero
from jaxinf._core.records import record
from jaxinf.graph.jacobian import by_kind
from jaxinf.graph.topology import Kind
from jaxinf.linalg.roots import column_lengths, compressed, rank_tolerance


@record
class NullSpace:
    """The null space of an information matrix. It has no derivative.

    Attributes:
        dimension: The number of directions in which the variables can move at no cost, to first order.
        basis: For each kind, steps of shape (directions, variables, tangent size). The first `dimension`
            directions span the null space and are orthonormal, and the rest are zero.
        singular_values: The least singular values of the Jacobian, from the smallest up, once its columns
            have length one. They show how clear the decision was.
    """

    dimension: Array
    basis: dict[str, Array]
    singular_values: Array


def dense_null_space(rows: Array, is_present: Array, kinds: tuple[Kind, ...]) -> NullSpace:
    """Of a dense Jacobian, among the coordinates that are present."""
    rows = lax.stop_gradient(rows)
    lengths = jnp.where(is_present, column_lengths(rows), 0)
    root = compressed(rows * divide_or_zero(1, lengths)[None])
    # An absent coordinate gets a singular value above all the others.
    top = 2 * len(lengths) ** 0.5
    _, values, axes = lapack.svd(jnp.concatenate([root, top * jnp.diag(~is_present).astype(root.dtype)]))
    values, axes = values[::-1], axes[::-1]
    is_null = values <= rank_tolerance(rows.dtype)
    directions = lapack.qr((axes / jnp.where(lengths > 0, lengths, 1)[None]).T)[0].T
    basis = jnp.where(is_null[:, None] & is_present[None], directions, 0)
    return NullSpace(
        jnp.sum(is_null, dtype=jnp.int32),
        jax.vmap(lambda direction: by_kind(direction, kinds))(basis),
        jnp.where(values < 0.75 * top, values, jnp.inf),
    )
