"""Whether what arrives is tied to the rest, in time that does not grow with the graph."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxinf.graph.topology import MOST_PARTS_NAMED, described

GROUND, EARLIER = "ground", "earlier"  # the second stands for all the variables that were there before

Slots = list[tuple[str, np.ndarray]]


def is_grounded(
    was_grounded: bool, before: dict[str, int], after: dict[str, int], joined: Iterable[Slots]
) -> bool:
    """Whether the graph is held in place, or else is one piece that may move as a whole.

    `before` and `after` count the variables of each kind. Each of `joined` lists the variables of a stack of
    factors. A stack with one slot holds its variables in place. Raises `ValueError` for any other graph.
    """
    parents: dict[Any, Any] = {EARLIER: GROUND} if was_grounded else {}

    def root(node: Any) -> Any:
        while node in parents:
            parents[node] = parents.get(parents[node], parents[node])
            node = parents[node]
        return node

    has_ground = was_grounded
    for slots in joined:
        has_ground |= len(slots) == 1
        nodes = [
            [(kind, i) if i >= before.get(kind, 0) else EARLIER for i in own.tolist()] for kind, own in slots
        ]
        for first, *others in zip(*nodes, strict=True):
            for other in others or [GROUND]:
                if (a := root(first)) != (b := root(other)):
                    parents[a] = b

    parts: dict[Any, dict[str, list[int]]] = {}
    for kind, count in after.items():
        for index in range(before.get(kind, 0), count):
            parts.setdefault(root((kind, index)), {}).setdefault(kind, []).append(index)
    main = root(EARLIER if before else GROUND if has_ground else next(iter(parts), None))
    if has_ground and root(GROUND) != main:
        raise ValueError(
            "nothing ties the variables that are held in place to the earlier ones: add a factor"
        )
    if loose := [part for label, part in parts.items() if label != main][:MOST_PARTS_NAMED]:
        names = "; ".join(described({kind: np.array(own) for kind, own in part.items()}) for part in loose)
        raise ValueError(
            f"nothing ties these variables to the rest of the graph: {names}. Add each variable together "
            "with a factor, or fix it"
        )
    return has_ground
