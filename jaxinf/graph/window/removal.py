"""Marginalisation in a window: the factors on the variables that leave are folded into the prior."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.status import Check, Status
from jaxinf.graph.stacks import where_rows
from jaxinf.graph.window.arguments import Chosen
from jaxinf.graph.window.folding import folded
from jaxinf.graph.window.slots import Contents, known
from jaxinf.nonlinear.arguments import ravel

MARGIN = 1.25  # on the share of the factors that an average variable has


def marked(contents: Contents, chosen: dict[str, Chosen]) -> tuple[dict[str, Array], list[Check]]:
    """For each kind, the slots of the chosen variables."""
    marks, checks = {kind: jnp.zeros_like(own.is_held) for kind, own in contents.variables.items()}, []
    for kind, (ids, mask, _) in chosen.items():
        counts = jnp.broadcast_to(mask, ids.shape)
        matches = contents.variables[kind].matches(ids) & counts[:, None]
        marks[kind] = jnp.any(matches, axis=0)
        checks.append(known(~counts | jnp.any(matches, axis=1), f"variables[{kind!r}]", kind))
    return marks, checks


def oldest_if_full(contents: Contents, frames: tuple[str, ...]) -> dict[str, Chosen]:
    """If the first kind is full, the id of its oldest variable, for every kind that has that id."""
    lead = contents.variables[frames[0]]
    ids, is_full = lead.ids[jnp.argmax(lead.is_used & (lead.ranks == 0))][None], jnp.all(lead.is_used)
    return {kind: Chosen(ids, is_full & contents.variables[kind].find(ids)[1]) for kind in frames}


def with_landmarks(
    contents: Contents, marks: dict[str, Array], landmarks: tuple[str, ...], shared: bool
) -> dict[str, Array]:
    """The marks, and those of the landmarks that leave with them."""
    links = {name: own for name, own in contents.factors.items() if set(own.form.kinds) - set(landmarks)}
    is_seen = contents.reached({name: own.touches(marks) for name, own in links.items()})
    is_still_seen = contents.reached({name: own.is_used & ~own.touches(marks) for name, own in links.items()})
    any_leaves = jnp.any(ravel(marks))
    return marks | {
        kind: marks[kind]
        | (contents.variables[kind].is_used & any_leaves & (~is_still_seen[kind] | (shared & is_seen[kind])))
        for kind in landmarks
    }


def removed(contents: Contents, marks: dict[str, Array], usual_share: float) -> tuple[Contents, list[Check]]:
    """The contents without the marked variables and their factors, which are usually this share of all."""
    leaves = {name: own.touches(marks) for name, own in contents.factors.items()}
    is_neighbour, variables = contents.reached(leaves), {}
    is_involved = {kind: own.is_held | is_neighbour[kind] for kind, own in contents.variables.items()}
    for kind, own in contents.variables.items():
        first = where_rows(own.is_held & contents.first_estimates, own.first, own.values)
        held = dataclasses.replace(own, first=first, is_held=is_involved[kind])
        variables[kind] = held.without(marks[kind])

    leaving = dataclasses.replace(
        contents, factors={name: own.without(~leaves[name]) for name, own in contents.factors.items()}
    )
    # Reverse mode would keep several matrices the size of the prior for each step.
    fold = jax.checkpoint(folded, static_argnums=3)
    prior, is_finite = fold(
        leaving, contents.by_coordinate(is_involved), contents.by_coordinate(marks), usual_share
    )
    factors = {name: own.without(leaves[name]) for name, own in contents.factors.items()}
    message = "a factor on the variables that leave, or its Jacobian, is NaN or infinite: discard it first"
    rest = Contents(variables, factors, prior, contents.first_estimates)
    return rest, [Check(is_finite, Status.INVALID_VALUES, message)]
