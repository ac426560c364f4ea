"""The schedule for a CPU: one panel after another, gathering updates from the left, inside one kernel.

A kernel cannot call BLAS, and the compiler vectorises only a last axis along which each entry takes much
work: a cheap loop of a dozen entries becomes scalar code. So the arithmetic is written as rows times a small
matrix, never as rank-one updates. Indices are unsigned, which halves the cost of clamping them.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.loop import at, put
from jaxinf.linalg.sparse.plan import Panels, Tiles

# The panel being eliminated, with a row of tiles for every slot, so that updates need no table of positions.
Front = Float[Array, "slots size lanes"]

VECTOR_BYTES = 32
LARGEST_BLOCK = 15  # beyond it, a product of tiles is a reduction over more entries than a kernel can hold


def factorize(
    panels: Panels, diagonal: Float[Array, "count size size"], off_diagonal: Float[Array, "edges size size"]
) -> Float[Array, " entries"]:
    """The tiles of the factor, flattened."""
    panels = _unsigned(panels)
    size, span = diagonal.shape[1], panels.span
    width = span * size
    # Rows are padded to whole vectors, or their ends would be left to scalar code.
    lanes = width + -width % (VECTOR_BYTES // diagonal.dtype.itemsize)

    def eliminate(panel: Array, state: tuple[Tiles, Front]) -> tuple[Tiles, Front]:
        tiles, front = state
        front = _assemble(panels, panel, diagonal, off_diagonal, front)
        front = _update(panels, panel, tiles, front)
        inverse = _inverse_factor(_take(front, panel * span, span).reshape(width, lanes))

        def divide(tile: Array, tiles: Tiles) -> Tiles:
            rows = _take(front, at(panels.rows, tile), 1)[..., :width]
            return _place(tiles, tile, _times(rows, inverse))

        start, stop = _range(panels.starts, panel)
        return _loop(start + span, stop, divide, _place(tiles, start, inverse)), front

    tiles = jnp.zeros((len(panels.rows) + 1, size, width), diagonal.dtype)
    front = jnp.zeros((len(panels.blocks), size, lanes), diagonal.dtype)
    return _loop(0, panels.count, eliminate, (tiles, front))[0].reshape(-1)


def solve(panels: Panels, tiles: Tiles, x: Float[Array, "slots size"]) -> Float[Array, "slots size"]:
    """L⁻ᵀ L⁻¹ x."""
    panels = _unsigned(panels)
    span, width, count = panels.span, tiles.shape[2], panels.count

    def forward(panel: Array, x: Array) -> Array:
        start, stop = _range(panels.starts, panel)
        inverse = _take(tiles, start, span).reshape(width, width)
        y = _times(_take(x, panel * span, span).reshape(width), inverse)

        def push(tile: Array, x: Array) -> Array:
            return _subtract(x, at(panels.rows, tile), (_take(tiles, tile, 1) * y[None, None]).sum(2))

        return _loop(start + span, stop, push, _place(x, panel * span, y))

    def backward(step: Array, x: Array) -> Array:
        panel = count - 1 - step
        start, stop = _range(panels.starts, panel)

        def pull(tile: Array, y: Array) -> Array:
            return y - _times(at(x, at(panels.rows, tile)), at(tiles, tile))

        y = _loop(start + span, stop, pull, _take(x, panel * span, span).reshape(width))
        return _place(x, panel * span, (_take(tiles, start, span).reshape(width, width) * y[None]).sum(1))

    return _loop(0, count, backward, _loop(0, count, forward, x))


def invert(panels: Panels, tiles: Tiles) -> Tiles:
    """Tiles whose diagonal parts are those of Z = L⁻ᵀ L⁻¹, by Takahashi's recurrence.

    For a panel J with rows R below it, and T = L[J, J]⁻ᵀ:
    Z[R, J] = -Z[R, R] L[R, J] Tᵀ and Z[J, J] = T (Tᵀ - L[R, J]ᵀ Z[R, J]).
    """
    panels = _unsigned(panels)
    span, links, count, (_, size, width) = panels.span, panels.links, panels.count, tiles.shape

    def complete(step: Array, state: tuple[Tiles, Front]) -> tuple[Tiles, Front]:
        # Below the diagonal, `sums` gathers -Z[R, R] L[R, J]: each panel adds its part to those it drew on.
        sums, front = state
        panel = count - 1 - step
        start, stop = _range(panels.starts, panel)
        inverse = _take(tiles, start, span).reshape(width, width)
        transposed = inverse.T

        def divide(tile: Array, front: Front) -> Front:
            return _place(front, at(panels.rows, tile), _times(_take(sums, tile, 1), transposed))

        def project(tile: Array, rest: Array) -> Array:
            return rest - _times(at(tiles, tile).T, at(front, at(panels.rows, tile)))

        front = _loop(start + span, stop, divide, front)
        own = _times(inverse, _loop(start + span, stop, project, transposed))
        front = _place(front, panel * span, own)
        sums = _place(sums, start, own)
        if len(links.first):
            sums = _loop(*_range(links.starts, panel), lambda link, s: follow(panel, front, link, s), sums)
        return sums, front

    def follow(panel: Array, front: Front, link: Array, sums: Tiles) -> Tiles:
        heads, first, last = at((links.heads, links.first, links.last), link)
        head = _loop(
            0, span, lambda i, head: put(head, i, at(tiles, at(heads, i))), jnp.zeros_like(tiles[:span])
        )
        head = head.reshape(width, width)

        def direct(tile: Array, sums: Tiles) -> Tiles:
            return _subtract(sums, tile, _times(_take(front, at(panels.rows, tile), 1), head))

        def mirror(tile: Array, total: Array) -> Array:
            return total + _times(at(front, at(panels.rows, tile)).T, at(tiles, tile))

        below = first + (heads < last).sum(dtype=jnp.uint32)
        mirrored = _loop(below, last, mirror, jnp.zeros_like(head)).reshape(span, size, width)
        sums = _loop(first, last, direct, sums)
        return _loop(0, span, lambda i, sums: _subtract(sums, at(heads, i), _take(mirrored, i, 1)), sums)

    front = jnp.zeros((len(panels.blocks), size, width), tiles.dtype)
    return _loop(0, count, complete, (jnp.zeros_like(tiles), front))[0]


def _assemble(panels: Panels, panel: Array, diagonal: Array, off_diagonal: Array, front: Front) -> Front:
    """Put a panel's part of the matrix in the front."""
    (count, size, _), span, edges = diagonal.shape, panels.span, panels.edges

    def clear(tile: Array, front: Front) -> Front:
        return put(front, at(panels.rows, tile), jnp.zeros(front.shape[1:], front.dtype))

    def add(front: Front, row: Array, column: Array, block: Array) -> Front:
        corner = row, np.uint32(0), column * size
        return lax.dynamic_update_slice(front, lax.dynamic_slice(front, corner, block.shape) + block, corner)

    def add_diagonal(column: Array, front: Front) -> Front:
        slot = panel * span + column
        block = at(panels.blocks, slot)
        identity = np.eye(size, dtype=front.dtype)[None]
        return add(front, slot, column, jnp.where(block < count, _take(diagonal, block, 1), identity))

    def add_edge(edge: Array, front: Front) -> Front:
        block = _take(off_diagonal, at(edges.numbers, edge), 1)
        block = jnp.where(at(edges.flipped, edge) == 1, block.mT, block)
        return add(front, at(panels.rows, at(edges.tiles, edge)), at(edges.columns, edge), block)

    front = _loop(0, span, add_diagonal, _loop(*_range(panels.starts, panel), clear, front))
    return _loop(*_range(edges.starts, panel), add_edge, front) if len(off_diagonal) else front


def _update(panels: Panels, panel: Array, tiles: Tiles, front: Front) -> Front:
    """Subtract from the front what each earlier panel contributes."""
    links, (_, size, width), lanes = panels.links, tiles.shape, front.shape[2]

    def follow(link: Array, state: tuple[Front, Array]) -> tuple[Front, Array]:
        def transpose(slot: Array, head: Array) -> Array:
            tile = at(tiles, at(at(links.heads, link), slot))
            return lax.dynamic_update_slice_in_dim(head, tile.T, slot * size, 1)

        def subtract(tile: Array, front: Front) -> Front:
            return _subtract(front, at(panels.rows, tile), _times(_take(tiles, tile, 1), head))

        head = _loop(0, panels.span, transpose, state[1])
        return _loop(at(links.first, link), at(links.last, link), subtract, state[0]), head

    if not len(links.first):
        return front
    return _loop(*_range(links.starts, panel), follow, (front, jnp.zeros((width, lanes), front.dtype)))[0]


def _inverse_factor(a: Float[Array, "width lanes"]) -> Float[Array, "width width"]:
    """L⁻ᵀ for A = L Lᵀ, from A's upper triangle. Row operations turn [A I] into [Lᵀ L⁻¹]."""
    width, lanes = a.shape
    given = jnp.concatenate([a, np.eye(width, lanes, dtype=a.dtype)], 1)

    def reduce(k: Array, done: Array) -> Array:
        row = at(given, k) - (lax.dynamic_slice_in_dim(done, k, 1, 1) * done).sum(0)
        return put(done, k, row * lax.rsqrt(at(row, k)))

    return _loop(0, width, reduce, jnp.zeros_like(given))[:, lanes : lanes + width].T


def _times(rows: Array, matrix: Array) -> Array:
    return (rows[..., None] * lax.expand_dims(matrix, range(rows.ndim - 1))).sum(-2)


def _loop(start: Any, stop: Any, step: Callable[[Array, Any], Any], state: Any) -> Any:
    return lax.while_loop(
        lambda carry: carry[0] < stop, lambda carry: (carry[0] + 1, step(*carry)), (jnp.uint32(start), state)
    )[1]


def _range(starts: Array, group: Array) -> tuple[Array, Array]:
    return at(starts, group), at(starts, group + 1)


def _take(array: Array, start: Array, count: int) -> Array:
    return lax.dynamic_slice_in_dim(array, start, count)


def _place(array: Array, start: Array, values: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(array, values.reshape(-1, *array.shape[1:]), start, 0)


def _subtract(array: Array, start: Array, values: Array) -> Array:
    # With a reshape between the slice and its update, the compiler would copy the slice: a quarter slower.
    return _place(array, start, _take(array, start, len(values)) - values)


def _unsigned(panels: Panels) -> Panels:
    return jax.tree.map(lambda table: table.astype(jnp.uint32), panels)
