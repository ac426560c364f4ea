"""Marginalisation in a window: the factors on the variables that leave are folded into the prior."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.maths import constant_unless, einsum, sqrt_or_zero
from jaxinf._core.members import in_any_member
from jaxinf._core.status import Check, Status
from jaxinf.graph.dense import dense_rows
from jaxinf.graph.formulation import Residuals, total_cost
from jaxinf.graph.jacobian import Jacobian, weighted_rows
from jaxinf.graph.priors import step_between
from jaxinf.graph.stacks import take, where_rows
from jaxinf.graph.window.arguments import Chosen
from jaxinf.graph.window.problem import posed
from jaxinf.graph.window.slots import Contents, known
from jaxinf.linalg.roots import compressed, marginalized
from jaxinf.nonlinear.arguments import ravel

USUAL_SHARE = 1 / 5  # of the factors of a name that leave in one step; more take a slower path
USUAL_COUNT = 2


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


def removed(contents: Contents, marks: dict[str, Array]) -> tuple[Contents, list[Check]]:
    """The contents without the marked variables and their factors."""
    leaves = {name: own.touches(marks) for name, own in contents.factors.items()}
    is_neighbour, variables = contents.reached(leaves), {}
    for kind, own in contents.variables.items():
        first = where_rows(own.is_held & contents.first_estimates, own.first, own.values)
        held = dataclasses.replace(own, first=first, is_held=own.is_held | is_neighbour[kind])
        variables[kind] = held.without(marks[kind])

    leaving = dataclasses.replace(
        contents, factors={name: own.without(~leaves[name]) for name, own in contents.factors.items()}
    )
    # Reverse mode would keep several matrices the size of the prior for each step.
    root, offset, is_finite = jax.checkpoint(_prior)(leaving, contents.by_coordinate(marks))
    factors = {name: own.without(leaves[name]) for name, own in contents.factors.items()}
    message = "a factor on the variables that leave, or its Jacobian, is NaN or infinite: discard it first"
    rest = Contents(variables, factors, root, offset, contents.first_estimates)
    return rest, [Check(is_finite, Status.INVALID_VALUES, message)]


def _prior(contents: Contents, is_removed: Array) -> tuple[Array, Array, Array]:
    """The root and offset that these factors and the old prior leave, and whether all were finite."""
    problem, values = posed(lax.stop_gradient(contents))
    is_finite = jnp.isfinite(total_cost(problem.terms, problem.function(ravel(values))))
    rows = joint_root(constant_unless(is_finite, contents), USUAL_SHARE)
    is_finite = jnp.all(jnp.isfinite(rows))
    rows = marginalized(jnp.where(is_finite, rows, 0), jnp.append(is_removed, False))
    root, offset = rows[:, :-1], rows[:, -1]
    if contents.first_estimates:
        # The model was for steps from the present values, and the prior is for steps from the first ones.
        steps = {
            kind: where_rows(own.is_held, jax.vmap(step_between)(own.first, own.values), 0)
            for kind, own in constant_unless(is_finite, contents.variables).items()
        }
        offset -= einsum("kc,c->k", root, ravel(steps))
    return root, offset, is_finite


def joint_root(contents: Contents, usual_share: float = 1) -> Array:
    """A square root of [J r]ᵀ[J r], given the share of the slots for factors that is usually in use."""
    problem, values = posed(contents)
    assert isinstance(problem.function, Residuals)
    residuals, blocks = weighted_rows(problem, ravel(values))
    jacobian, count = Jacobian.of(problem, blocks), len(contents.factors)
    # What the weights miss of the robust cost is a constant.
    pieces = zip(problem.terms, problem.function(ravel(values)), residuals, strict=True)
    missed = [jnp.sum(term.rooted(raw) ** 2 - own**2) for term, raw, own in pieces if term.loss is not None]
    constant = sqrt_or_zero(jnp.stack(missed).sum(keepdims=True)) if missed else None
    in_use = [own.is_used for _, own in sorted(contents.factors.items())]

    def of(chosen: Callable[[int, Any], Any]) -> Array:
        blocks, indices, own = (
            [chosen(stack, part) for stack, part in enumerate(parts)]
            for parts in (jacobian.blocks, jacobian.indices, residuals[:count])
        )
        matrices = dense_rows(dataclasses.replace(jacobian, blocks=blocks, indices=indices))
        rows = [
            jnp.concatenate([matrix, side[..., None]], axis=2).reshape(-1, matrix.shape[2] + 1)
            for matrix, side in zip(matrices, own + residuals[count:], strict=True)
        ]
        last = [] if constant is None else [jnp.pad(constant[None], ((0, 0), (rows[0].shape[1] - 1, 0)))]
        # With the prior on top, no reflection touches its large constant before the last.
        return compressed(jnp.concatenate(rows[::-1] + last))

    limits = [min(max(round(usual_share * len(own)), USUAL_COUNT), len(own)) for own in in_use]
    if limits == [len(own) for own in in_use]:
        return of(lambda _, part: part)

    def few() -> Array:
        # Empty slots come last, and their rows are zero.
        chosen = [jnp.argsort(~own, stable=True)[:limit] for own, limit in zip(in_use, limits, strict=True)]
        return of(lambda stack, part: take(part, chosen[stack]))

    is_over = jnp.stack([jnp.sum(own) > limit for own, limit in zip(in_use, limits, strict=True)]).any()
    return lax.cond(in_any_member(is_over), lambda: of(lambda _, part: part), few)
