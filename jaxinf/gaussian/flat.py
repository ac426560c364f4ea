"""Conditioning where some sources have a flat prior.

A variable that a flat source reaches says nothing of the finite sources. It only takes the flat one's place,
so it is subtracted from the other variables, and the rest is ordinary conditioning. Whether a flat source
reaches a variable is decided entry by entry, from the cancellation in that entry, which has no units.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxinf._core.kernel import one_kernel, tuned
from jaxinf._core.loop import at
from jaxinf._core.maths import divide_or_zero
from jaxinf.linalg.matrix import SMALL, outer, product


class Flat(NamedTuple):
    """Loadings on flat sources of equal weight. The column of a source that is spent is zero."""

    state: Float[Array, "state flat *lanes"]
    carried: Float[Array, "state flat *lanes"]  # of variables that only follow, such as the last sources


class Eliminated(NamedTuple):
    """The variables (y, x, carried), after some of (y, x) took the places of the flat sources."""

    finite: Float[Array, "variables sources"]  # what is left of their loadings on the finite sources
    floors: Float[Array, " pivots"]
    coefficients: Float[Array, "variables pivots"]  # on those that took a place
    weights: Float[Array, "pivots flat"]  # of each of those, on the source whose place it took
    left: Flat  # the loadings of x on the sources that y left flat, and of `carried` on all. They are rotated


class _Partial(NamedTuple):
    loadings: Float[Array, "variables flat"]
    places: Bool[Array, "pivots flat"]
    finite: Array
    floors: Array
    coefficients: Array


def mapped(matrix: Array, loadings: Array) -> Array:
    """matrix @ loadings, with zeros where the terms cancel."""
    return unless_cancelled(product(matrix, loadings), product(jnp.abs(matrix), jnp.abs(loadings)))


def moved(transition: Array, loadings: Array) -> Array:
    """`mapped` for a square matrix, whose diagonal has no units: there cos(π / 2) counts as zero."""
    result = mapped(transition, loadings)
    return jnp.where(jnp.abs(result) <= 8 * jnp.finfo(result.dtype).eps * jnp.abs(loadings), 0, result)


def with_infinities(cov: Float[Array, "n n"], is_flat: Bool[Array, " n"]) -> Float[Array, "n n"]:
    """The covariance, with an infinite variance and no covariances for each coordinate that is flat."""
    return jnp.where(is_flat[:, None] | is_flat[None], np.diag(np.full(len(cov), np.inf, cov.dtype)), cov)


def unless_cancelled(value: Array, magnitude: Array) -> Array:
    """A sum, or zero where it is so far below the magnitude of its terms that it may be their rounding."""
    # Dropping a real entry changes a parameter by this share. Keeping a false one would be far worse.
    return jnp.where(jnp.abs(value) < float(jnp.finfo(value.dtype).eps) ** 0.6 * magnitude, 0, value)


@jax.jit
def eliminate(flat: Flat, matrix: Array, observed: Array, finite: Array, floors: Array) -> Eliminated:
    """Give the flat sources to the observed coordinates of y = matrix x + noise, and then to those of x.

    `finite` holds the loadings of (y, x, carried) on the finite sources; `carried` may be left out there.
    """
    (m, n), count = matrix.shape, flat.state.shape[1]
    coefficients, weights = (
        jnp.zeros(shape, matrix.dtype) for shape in ((len(finite), m + n), (m + n, count))
    )
    nothing = Eliminated(finite, floors, coefficients, weights, flat)
    # Smaller problems are inside a kernel already, and larger ones have sums too long for one.
    fits = max(m, n) > SMALL and max(finite.size, (m + 2 * n) * count) < 4096
    take_places = tuned(_take_places, one_kernel(_take_places)) if fits else _take_places

    def eliminated() -> Eliminated:
        seen = jnp.where(observed[:, None], mapped(matrix, flat.state), 0)
        loadings, places = jnp.concatenate([seen, *flat]), jnp.zeros((m + n, count), bool)
        found = take_places(_Partial(loadings, places, finite, floors, coefficients))
        loadings, places = found.loadings, found.places
        left = Flat(jnp.where(places[m:].any(0)[None], loadings[m : m + n], 0), loadings[m + n :])
        weights = jnp.where(places, loadings[: m + n], 0)
        return Eliminated(found.finite, found.floors, found.coefficients, weights, left)

    return lax.cond(jnp.any(flat.state != 0), eliminated, lambda: nothing)


def _take_places(start: _Partial) -> _Partial:
    m = 2 * len(start.places) - len(start.loadings)
    steps = m + (start.loadings[: len(start.places)] != 0).any(0).sum(dtype=np.int32)
    return lax.fori_loop(np.int32(0), steps, functools.partial(_take_place, m), start)


def _take_place(m: int, step: Array, partial: _Partial) -> _Partial:
    loadings, places, finite, floors, coefficients = partial
    rows, columns = (np.arange(size, dtype=np.int32) for size in places.shape)
    free = jnp.where(places.any(0)[None], 0, loadings[: len(places)])
    # The coordinates of y have their order. Of x the largest goes first, which bounds the coefficients.
    pivot = jnp.where(step < m, step, lax.argmax(jnp.abs(free).max(1), 0, np.int32))
    row = at(free, pivot)

    # Householder's reflection onto the largest entry, which keeps the digits of small columns.
    chosen = (columns == lax.argmax(jnp.abs(row), 0, np.int32)) & (row != 0)
    largest = jnp.where(chosen, row, 0).sum()
    unit = divide_or_zero(row, largest)
    normal = unit + jnp.where(chosen, jnp.sqrt((unit * unit).sum()), 0)
    scaled = divide_or_zero(2 * normal, (normal * normal).sum())
    terms = loadings * normal[None]
    loadings = unless_cancelled(
        loadings - outer(terms.sum(1), scaled),
        jnp.abs(loadings) + outer(jnp.abs(terms).sum(1), jnp.abs(scaled)),
    )
    loadings = jnp.where((chosen & (largest > 0))[None], -loadings, loadings)

    column = jnp.where(chosen[None], loadings[: len(finite)], 0).sum(1)
    weight = at(column, pivot)
    column = jnp.where(column == weight, jnp.sign(weight), divide_or_zero(column, weight))
    inherited = column[: len(floors)] * (column[: len(floors)] * at(floors, pivot))
    return _Partial(
        loadings,
        places | ((rows == pivot)[:, None] & chosen[None]),
        finite - outer(column, at(finite, pivot)),
        floors + inherited,
        coefficients + jnp.where((rows == pivot)[None], column[:, None], 0),
    )


def in_one_lane(function: Any, lanes: tuple[int, ...], *arguments: Any) -> Any:
    """Call a function that knows no lanes on arguments that have none, or a single one."""
    results = function(
        *jax.tree.map(lambda leaf: leaf.reshape(leaf.shape[: leaf.ndim - len(lanes)]), arguments)
    )
    return jax.tree.map(lambda leaf: leaf.reshape(leaf.shape + lanes), results)
