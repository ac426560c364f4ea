"""The observations of landmarks, dealt to the devices of a mesh.

The Schur complement pairs the observations of each landmark, so these go to one device.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxinf._core.devices import AnyMesh, dealt, in_rows
from jaxinf.graph.formulation import Residuals, masked
from jaxinf.graph.topology import CACHED_STRUCTURES, Topology, to_device
from jaxinf.nonlinear.problem import Problem


class Deal(NamedTuple):
    """A stack of factors in equal runs, one for each device."""

    order: Any
    is_real: Any  # a short run is filled up with copies of a factor, which get no weight


@functools.lru_cache(CACHED_STRUCTURES)
def deal_for(topology: Topology, landmarks: str, devices: int) -> list[Deal | None]:
    """For each stack its deal, or None if it joins no landmark to a viewer, and so stays whole."""
    seen = [dict(slots).get(landmarks) if slots[1:] else None for slots in topology.slots]
    sightings = np.concatenate([own for own in seen if own is not None])
    counts = np.bincount(sightings)
    homes = (np.cumsum(counts) - counts) * devices // len(sightings)

    def deal(owners: np.ndarray) -> Deal:
        loads = np.bincount(owners, minlength=devices)
        is_real = (np.arange(loads.max())[None] < loads[:, None]).ravel()
        order = np.zeros(len(is_real), np.int32)
        order[is_real] = np.argsort(owners, kind="stable")
        return Deal(order, is_real)

    return [None if own is None else deal(homes[own]) for own in seen]


@functools.lru_cache(CACHED_STRUCTURES)
def deals_on_device(topology: Topology, landmarks: str, devices: int) -> list[Deal | None]:
    """`deal_for`, as arrays that need no copying for each solve."""
    return to_device(deal_for(topology, landmarks, devices))


def spread(problem: Problem, deals: list[Deal | None], mesh: AnyMesh) -> Problem:
    """The same problem, with its factors where the deals put them."""
    function = problem.function
    assert isinstance(function, Residuals)
    stacks, terms, dtype = list(function.stacks), list(problem.terms), function.layout[1][0].dtype
    for place, deal in enumerate(deals):
        if deal is None:
            continue
        stack, move = stacks[place], functools.partial(dealt, order=deal.order, mesh=mesh)
        indices, sources, data = jax.tree.map(move, (stack.indices, stack.sources, stack.data))
        stacks[place] = dataclasses.replace(stack, indices=indices, sources=sources, data=data)
        term = jax.tree.map(lambda leaf, move=move: move(leaf) if len(leaf) > 1 else leaf, terms[place])
        terms[place] = masked(term, in_rows(deal.is_real, mesh), dtype)
    return dataclasses.replace(
        problem, function=dataclasses.replace(function, stacks=stacks), terms=terms, mesh=mesh
    )
