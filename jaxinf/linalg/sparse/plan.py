"""The layout of a sparse factor, and the tables that say how to compute it.

The columns of L are grouped into *panels* of `span` block columns that share one pattern of rows. A *slot*
is a block row or column in that order; a panel that is short of columns has spare slots, which hold the
identity. A *tile* is one block row of one panel, and the factor is a list of tiles, panel after panel:

    first `span` tiles of a panel   the inverse transpose of its diagonal part, so a solve only multiplies
    the panel's other tiles         its rows of L, by increasing slot
    one last tile                   zeros, which stand for any tile that is absent

A *link* joins a source panel to a later target panel in whose slots it has rows. It stands for subtracting
L[rows, source] L[target, source]ᵀ from the target, for the source's rows from the target's first on.
"""

from jax import Array
from jaxtyping import Float, Int

from jaxinf._core.records import record, static

Tiles = Float[Array, "tiles+1 size width"]


@record
class Links:
    """The updates between panels, in order of their targets."""

    starts: Int[Array, " panels+1"]  # the first link into each panel
    heads: Int[Array, "links span"]  # the source's tile in each slot of the target
    first: Int[Array, " links"]  # the source's tiles first:last take part
    last: Int[Array, " links"]


@record
class Edges:
    """Where the off-diagonal blocks of the matrix go, in order of their panels.

    A block goes below the diagonal, unless it is in a panel's diagonal part, which is read by its upper rows.
    """

    starts: Int[Array, " panels+1"]  # the first edge of each panel
    numbers: Int[Array, " edges"]  # the block's place in the caller's list
    tiles: Int[Array, " edges"]
    columns: Int[Array, " edges"]  # the block column within the tile
    flipped: Int[Array, " edges"]  # 1 if it goes in transposed


@record
class Levels:
    """Panels grouped by height in the elimination tree. Those of one level are independent."""

    panels: Int[Array, " panels"]  # level after level
    panel_starts: Int[Array, " levels+1"]
    tiles: Int[Array, " tiles"]
    tile_starts: Int[Array, " levels+1"]
    links: Int[Array, " links"]  # by the level of their sources
    products: Int[Array, " links+1"]  # in that order, a running count of the tiles that links take
    product_starts: Int[Array, " levels+1"]  # that count at the start of each level


@record
class Panels:
    """The pattern of a sparse factor."""

    starts: Int[Array, " panels+1"]  # the first tile of each panel
    rows: Int[Array, " tiles"]  # the slot of each tile's row
    owners: Int[Array, " tiles"]  # the panel of each tile
    slots: Int[Array, " count"]  # the slot of each block of the matrix
    blocks: Int[Array, " slots"]  # the block in each slot, or `count` in a spare one
    edges: Edges
    links: Links
    levels: Levels
    used: Int[Array, "2"] | None = None  # if the tables have spare room: how many panels and levels there are

    @property
    def count(self) -> Array | int:
        """The number of panels."""
        return len(self.starts) - 1 if self.used is None else self.used[0]

    @property
    def depth(self) -> Array | int:
        """The number of levels."""
        return len(self.levels.panel_starts) - 1 if self.used is None else self.used[1]

    @property
    def span(self) -> int:
        """The number of block columns in a panel."""
        return self.links.heads.shape[1]

    def diagonal_places(self, slots: Int[Array, " n"]) -> tuple[Int[Array, " n"], Int[Array, " n"]]:
        """The tile of each slot's diagonal block, and its block column within the tile."""
        return self.starts[slots // self.span] + slots % self.span, slots % self.span


@record
class Plan:
    """How to factorise matrices of one pattern. Pass it to compiled code as an argument."""

    rows: Int[Array, " edges"]
    columns: Int[Array, " edges"]
    panels: Panels | None  # None if the factor is so full that it is kept dense
    count: int = static()
    size: int = static()
