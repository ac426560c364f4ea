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

from jaxinf._core.loop import at
from jaxinf._core.maths import divide_or_zero
from jaxinf.linalg.matrix import outer, product


class Flat(NamedTuple):
    """Loadings on flat sources of equal weight. The column of a source that is spent is zero."""

    state: Float[Array, "state flat *lanes"]
    carried: Float[Array, "state flat *lanes"]  # of variables that only follow, such as the last sources


class Eliminated(NamedTuple):
    """The variables (y, x, carried), after some of (y, x) took the places of the flat sources."""

    loadings: Float[Array, "variables flat"]  # on the flat sources, which are rotated
    places: Bool[Array, "pivots flat"]  # which of (y, x) took which source's place
    finite: Float[Array, "variables sources"]  # what is left of the loadings on the finite sources
    floors: Float[Array, " pivots"]

    def weights(self) -> Float[Array, "pivots flat"]:
        """The loading of each of (y, x) on the source whose place it took."""
        return jnp.where(self.places, self.loadings[: len(self.places)], 0)

    def coefficients(self) -> Float[Array, "variables pivots"]:
        """The regression of every variable on each of those that took a place."""
        columns = product(self.loadings, self.places.T.astype(self.loadings.dtype))
        return divide_or_zero(columns, self.weights().sum(1)[None])

    def remaining(self, m: int) -> Float[Array, "state flat"]:
        """The loadings of x on the sources that the m coordinates of y left flat."""
        return jnp.where(self.places[m:].any(0)[None], self.loadings[m : len(self.places)], 0)


def mapped(matrix: Array, loadings: Array) -> Array:
    """matrix @ loadings, with zeros where the terms cancel."""
    return _unless_cancelled(product(matrix, loadings), product(jnp.abs(matrix), jnp.abs(loadings)))


def moved(transition: Array, loadings: Array) -> Array:
    """`mapped` for a square matrix, whose diagonal has no units: there cos(π / 2) counts as zero."""
    result = mapped(transition, loadings)
    return jnp.where(jnp.abs(result) <= 8 * jnp.finfo(result.dtype).eps * jnp.abs(loadings), 0, result)


def _unless_cancelled(value: Array, magnitude: Array) -> Array:
    # Dropping a real entry changes a parameter by this share. Keeping a false one would be far worse.
    return jnp.where(jnp.abs(value) < float(jnp.finfo(value.dtype).eps) ** 0.6 * magnitude, 0, value)


@jax.jit
def eliminate(flat: Flat, matrix: Array, observed: Array, finite: Array, floors: Array) -> Eliminated:
    """Give the flat sources to the observed coordinates of y = matrix x + noise, and then to those of x.

    `finite` holds the loadings of (y, x, carried) on the finite sources; `carried` may be left out there.
    """
    (m, n), count = matrix.shape, flat.state.shape[1]
    nothing = Eliminated(
        jnp.zeros((m + 2 * n, count), matrix.dtype), jnp.zeros((m + n, count), bool), finite, floors
    )

    def take_places() -> Eliminated:
        seen = jnp.where(observed[:, None], mapped(matrix, flat.state), 0)
        start = nothing._replace(loadings=jnp.concatenate([seen, *flat]))
        return lax.fori_loop(np.int32(0), np.int32(m + count), functools.partial(_take_place, m), start)

    return lax.cond(jnp.any(flat.state != 0), take_places, lambda: nothing)


def _take_place(m: int, step: Array, partial: Eliminated) -> Eliminated:
    loadings, places, finite, floors = partial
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
    loadings = _unless_cancelled(
        loadings - outer(terms.sum(1), scaled),
        jnp.abs(loadings) + outer(jnp.abs(terms).sum(1), jnp.abs(scaled)),
    )
    loadings = jnp.where((chosen & (largest > 0))[None], -loadings, loadings)

    column = jnp.where(chosen[None], loadings[: len(finite)], 0).sum(1)
    weight = at(column, pivot)
    column = jnp.where(column == weight, jnp.sign(weight), divide_or_zero(column, weight))
    inherited = column[: len(floors)] * (column[: len(floors)] * at(floors, pivot))
    return Eliminated(
        loadings,
        places | ((rows == pivot)[:, None] & chosen[None]),
        finite - outer(column, at(finite, pivot)),
        floors + inherited,
    )


def in_one_lane(function: Any, lanes: tuple[int, ...], *arguments: Any) -> Any:
    """Call a function that knows no lanes on arguments that have none, or a single one."""
    results = function(
        *jax.tree.map(lambda leaf: leaf.reshape(leaf.shape[: leaf.ndim - len(lanes)]), arguments)
    )
    return jax.tree.map(lambda leaf: leaf.reshape(leaf.shape + lanes), results)
