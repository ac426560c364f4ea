"""The schedule for accelerators: each level of the elimination tree in batches, updating to the right.

Batches have a fixed length and loops a run-time count, so the program does not grow with the graph. Members
past the end of a batch read whatever is there, and write out of bounds, which is dropped.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxinf._core import lapack
from jaxinf._core.maths import einsum
from jaxinf.linalg.sparse.plan import Panels, Tiles

Indices = Int[Array, " batch"]
Mask = Bool[Array, " batch"]

BATCH = 4096
NOWHERE = 2**31 - 1


class Products(NamedTuple):
    """A batch of updates: tiles[target] -= tiles[source] @ tiles[heads]ᵀ."""

    source: Indices
    target: Indices
    heads: Int[Array, "batch span"]
    outside: Mask  # whether the target is below the diagonal part of its panel


def factorize(
    panels: Panels, diagonal: Float[Array, "count size size"], off_diagonal: Float[Array, "edges size size"]
) -> Float[Array, " entries"]:
    """The tiles of the factor, flattened."""

    def pivot(panel: Indices, valid: Mask, tiles: Tiles) -> Tiles:
        own = _diagonal_tiles(panels, panel)
        half = jnp.tril(_square(tiles, own).mT)
        lower = lapack.cholesky(half + jnp.tril(half, -1).mT, symmetrize_input=False)
        identity = jnp.broadcast_to(jnp.eye(lower.shape[1], dtype=lower.dtype), lower.shape)
        inverse = lapack.solve_triangular(lower, identity, lower=True).mT
        return tiles.at[_only(valid[:, None], own)].set(_split(inverse, tiles), mode="drop")

    def divide(tile: Indices, valid: Mask, tiles: Tiles) -> Tiles:
        own, below = _owner(panels, tile)
        quotient = einsum("nik,nkj->nij", tiles[tile], _square(tiles, own))
        return tiles.at[_only(valid & below, tile)].set(quotient, mode="drop")

    def update(index: Indices, valid: Mask, tiles: Tiles) -> Tiles:
        source, target, heads, _ = _products(panels, index)
        change = einsum("nik,njk->nij", tiles[source], _square(tiles, heads))
        return tiles.at[_only(valid, target)].add(-change, mode="drop")

    def eliminate(level: Array, tiles: Tiles) -> Tiles:
        tiles = _over_panels(panels, level, pivot, tiles)
        tiles = _over_tiles(panels, level, divide, tiles)
        return _over_products(panels, level, update, tiles)

    return _over_levels(panels, eliminate, _assemble(panels, diagonal, off_diagonal)).reshape(-1)


def solve(panels: Panels, tiles: Tiles, x: Float[Array, "slots size"]) -> Float[Array, "slots size"]:
    """L⁻ᵀ L⁻¹ x."""

    def slots_of(panel: Indices) -> Int[Array, "batch span"]:
        return panel[:, None] * panels.span + jnp.arange(panels.span, dtype=panel.dtype)[None]

    def divide(subscripts: str, level: Array, x: Array) -> Array:
        def step(panel: Indices, valid: Mask, x: Array) -> Array:
            own, inverse = slots_of(panel), _square(tiles, _diagonal_tiles(panels, panel))
            quotient = einsum(subscripts, inverse, x[own].reshape(len(own), -1))
            return x.at[_only(valid[:, None], own)].set(quotient.reshape(*own.shape, -1), mode="drop")

        return _over_panels(panels, level, step, x)

    def push(tile: Indices, valid: Mask, x: Array) -> Array:
        own, below = slots_of(panels.owners[tile]), _owner(panels, tile)[1]
        change = einsum("nik,nk->ni", tiles[tile], x[own].reshape(len(own), -1))
        return x.at[_only(valid & below, panels.rows[tile])].add(-change, mode="drop")

    def pull(tile: Indices, valid: Mask, x: Array) -> Array:
        own, below = slots_of(panels.owners[tile]), _owner(panels, tile)[1]
        change = einsum("nik,ni->nk", tiles[tile], x[panels.rows[tile]]).reshape(*own.shape, -1)
        return x.at[_only((valid & below)[:, None], own)].add(-change, mode="drop")

    def forward(level: Array, x: Array) -> Array:
        return _over_tiles(panels, level, push, divide("nki,nk->ni", level, x))

    def backward(step: Array, x: Array) -> Array:
        level = panels.depth - 1 - step
        return divide("nik,nk->ni", level, _over_tiles(panels, level, pull, x))

    return _over_levels(panels, backward, _over_levels(panels, forward, x))


def invert(panels: Panels, tiles: Tiles) -> Tiles:
    """Z = L⁻ᵀ L⁻¹ on the pattern of L, by Takahashi's recurrence.

    For a panel J with rows R below it, and U = L[R, J] L[J, J]⁻¹:
    Z[R, J] = -Z[R, R] U and Z[J, J] = L[J, J]⁻ᵀ L[J, J]⁻¹ - Uᵀ Z[R, J]. The entries of Z[R, R] lie in just
    the tiles that the panel updated when it was eliminated.
    """

    def divide(tile: Indices, valid: Mask, u: Tiles) -> Tiles:
        quotient = einsum("nik,njk->nij", tiles[tile], _square(tiles, _owner(panels, tile)[0]))
        return u.at[_only(valid, tile)].set(quotient, mode="drop")

    # The same product makes U below a panel's diagonal part, and the first term of Z[J, J] within it.
    count = len(panels.rows)
    u = _in_batches(jnp.int32(0), jnp.int32(count), min(BATCH, count), divide, jnp.zeros_like(tiles))
    within = jnp.append(panels.rows // panels.span == panels.owners, False)

    def below_diagonal(index: Indices, valid: Mask, z: Tiles) -> Tiles:
        source, target, heads, outside = _products(panels, index)
        known = z[target]
        direct = einsum("nik,nkj->nij", known, _square(u, heads))
        mirrored = _split(einsum("nki,nkj->nij", known, u[source]), z)
        places = [_only(valid, source)[:, None], _only((valid & outside)[:, None], heads)]
        changes = jnp.concatenate([direct[:, None], mirrored], 1)
        return z.at[jnp.concatenate(places, 1)].add(-changes, mode="drop")

    def on_diagonal(tile: Indices, valid: Mask, z: Tiles) -> Tiles:
        own, below = _owner(panels, tile)
        change = _split(einsum("nki,nkj->nij", u[tile], z[tile]), z)
        return z.at[_only((valid & below)[:, None], own)].add(-change, mode="drop")

    def descend(step: Array, z: Tiles) -> Tiles:
        level = panels.depth - 1 - step
        z = _over_products(panels, level, below_diagonal, z)
        return _over_tiles(panels, level, on_diagonal, z)

    return _over_levels(panels, descend, jnp.where(within[:, None, None], u, 0))


def _assemble(panels: Panels, diagonal: Array, off_diagonal: Array) -> Tiles:
    """The matrix, in the layout of its factor."""
    size, span, edges = diagonal.shape[1], panels.span, panels.edges
    tiles = jnp.zeros((len(panels.rows) + 1, size, span, size), diagonal.dtype)
    padded = jnp.concatenate([diagonal, jnp.eye(size, dtype=diagonal.dtype)[None]])
    tile, column = panels.diagonal_places(jnp.arange(len(panels.blocks), dtype=jnp.int32))
    tiles = tiles.at[tile, :, column].set(padded[panels.blocks])
    blocks = off_diagonal[edges.numbers]
    lower = jnp.where(edges.flipped[:, None, None] == 1, blocks.mT, blocks)
    return tiles.at[edges.tiles, :, edges.columns].add(lower).reshape(-1, size, span * size)


Step = Callable[[Indices, Mask, Array], Array]


def _in_batches(start: Array, stop: Array, batch: int, step: Step, state: Array) -> Array:
    def run(number: Array, state: Array) -> Array:
        index = start + number * batch + jnp.arange(batch, dtype=start.dtype)
        return step(jnp.minimum(index, stop - 1), index < stop, state)

    return lax.fori_loop(jnp.int32(0), (stop - start + batch - 1) // batch, run, state)


def _over_levels(panels: Panels, step: Callable[[Array, Array], Array], state: Array) -> Array:
    return lax.fori_loop(0, panels.depth, step, state)


def _over_panels(panels: Panels, level: Array, step: Step, state: Array) -> Array:
    return _over(panels.levels.panels, panels.levels.panel_starts, level, BATCH // 16, step, state)


def _over_tiles(panels: Panels, level: Array, step: Step, state: Array) -> Array:
    return _over(panels.levels.tiles, panels.levels.tile_starts, level, BATCH, step, state)


def _over(items: Array, starts: Array, level: Array, batch: int, step: Step, state: Array) -> Array:
    def run(index: Indices, valid: Mask, state: Array) -> Array:
        return step(items[index], valid, state)

    return _in_batches(starts[level], starts[level + 1], min(batch, len(items)), run, state)


def _over_products(panels: Panels, level: Array, step: Step, state: Array) -> Array:
    if not len(panels.links.first):
        return state
    starts = panels.levels.product_starts
    return _in_batches(starts[level], starts[level + 1], min(BATCH, len(panels.rows)), step, state)


def _products(panels: Panels, index: Indices) -> Products:
    """Find products by search: a table of them would grow with the operations, not with the fill."""
    levels, links = panels.levels, panels.links
    rank = jnp.searchsorted(levels.products, index, side="right", method="scan_unrolled") - 1
    link = levels.links[rank]
    source = links.first[link] + index - levels.products[rank]
    row, panel = panels.rows[source], panels.rows[links.first[link]] // panels.span
    low, high = panels.starts[panel], panels.starts[panel + 1]

    def halve(_: Array, bounds: tuple[Indices, Indices]) -> tuple[Indices, Indices]:
        low, high = bounds
        middle = (low + high) >> 1
        after = panels.rows[middle] > row
        return jnp.where(after, low, middle), jnp.where(after, middle, high)

    target, _ = lax.fori_loop(0, len(panels.blocks).bit_length(), halve, (low, high))
    return Products(source, target, links.heads[link], row // panels.span != panel)


def _diagonal_tiles(panels: Panels, panel: Indices) -> Int[Array, "batch span"]:
    return panels.starts[panel][:, None] + jnp.arange(panels.span, dtype=panel.dtype)[None]


def _owner(panels: Panels, tile: Indices) -> tuple[Int[Array, "batch span"], Mask]:
    """The diagonal tiles of each tile's panel, and whether it lies below them."""
    own = _diagonal_tiles(panels, panels.owners[tile])
    return own, tile > own[:, -1]


def _square(tiles: Tiles, indices: Int[Array, "batch span"]) -> Float[Array, "batch width width"]:
    return tiles[indices].reshape(len(indices), -1, tiles.shape[2])


def _split(squares: Float[Array, "batch width width"], like: Tiles) -> Float[Array, "batch span size width"]:
    return squares.reshape(len(squares), -1, *like.shape[1:])


def _only(condition: Array, indices: Array) -> Array:
    return jnp.where(condition, indices, NOWHERE)
