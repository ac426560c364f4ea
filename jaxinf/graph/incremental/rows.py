"""Stacks on the host with spare room at their end, so that their shapes seldom change."""

from typing import Any, NamedTuple

import jax
import numpy as np


class Rows(NamedTuple):
    """A pytree of arrays, of which the first `used` rows count.

    Nothing ever writes to those, so views of them stay valid, and so does an earlier `Rows` after `wipe`.
    """

    structure: Any
    leaves: list[np.ndarray]
    spare: list[np.ndarray]  # what the other rows hold
    used: int

    @classmethod
    def empty(cls, spare: Any) -> "Rows":
        """No rows and no room. `spare` is a stack of one."""
        leaves, structure = jax.tree.flatten(spare)
        return cls(structure, [leaf[:0] for leaf in leaves], leaves, 0)

    @property
    def capacity(self) -> int:
        """The number of rows, with the spare ones."""
        return len(self.leaves[0])

    @property
    def whole(self) -> Any:
        """All the rows."""
        return self.structure.unflatten(self.leaves)

    @property
    def live(self) -> Any:
        """A read-only view of the rows that count."""
        views = [leaf[: self.used] for leaf in self.leaves]
        for view in views:
            view.flags.writeable = False
        return self.structure.unflatten(views)

    def take(self, indices: Any) -> Any:
        """Copies of some rows."""
        return self.structure.unflatten([leaf.take(indices, axis=0) for leaf in self.leaves])

    def with_room(self, capacity: int) -> "Rows":
        """The same rows, with at least this capacity."""
        if (more := capacity - self.capacity) <= 0:
            return self
        pairs = zip(self.leaves, self.spare, strict=True)
        return self._replace(leaves=[np.concatenate([leaf, row.repeat(more, 0)]) for leaf, row in pairs])

    def appended(self, rows: Any) -> "Rows":
        """With further rows. If they do not fit, it is left with none to spare."""
        given = jax.tree.leaves(rows)
        used = self.used + len(given[0])
        dtypes = [_holding(leaf.dtype, new.dtype) for leaf, new in zip(self.leaves, given, strict=True)]
        leaves, spare = (
            [leaf.astype(dtype, copy=False) for leaf, dtype in zip(own, dtypes, strict=True)]
            for own in (self.with_room(used).leaves, self.spare)
        )
        for leaf, new in zip(leaves, given, strict=True):
            leaf[self.used : used] = new
        return Rows(self.structure, leaves, spare, used)

    def wipe(self) -> None:
        """Undo what `appended` has written into the spare rows."""
        for leaf, row in zip(self.leaves, self.spare, strict=True):
            leaf[self.used :] = row


def _holding(old: np.dtype, new: np.dtype) -> np.dtype:
    """A dtype for both. Measurements may be written as 1 at first, and as 1.5 later."""
    if old == new or old.kind == "f":
        return old
    return new if new.kind == "f" else np.promote_types(old, new)
