"""Factors that marginalisation would lose in the rounding of far stiffer links."""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinf.graph.formulation import Residuals
from jaxinf.graph.marginal_priors import columns_by_kind
from jaxinf.graph.stacks import take
from jaxinf.linalg.roots import rank_tolerance
from jaxinf.nonlinear.problem import Problem


class _Ties(NamedTuple):
    """How strongly some factors or priors bear on one variable each."""

    kind: str
    indices: Array  # (N,)
    strengths: Array  # (N, tangent size): the largest entry of each column
    is_link: Array  # (N,): whether it joins the variable to another, and does not hold it in place
    has_loss: bool


def has_faint_factor(
    problem: Problem, rows: list[Array], is_removed: dict[str, Array], is_anchored: list[bool]
) -> Array:
    """Whether a factor or prior on a removed variable is below the rank tolerance of the links on it.

    What is left once the links have cancelled would then be dropped, or taken for an anchor. That does no
    harm if something stronger holds the variable in place, nor to a factor that its loss has switched off.

    Args:
        problem: Of a graph.
        rows: [J r] for each stack of factors, and then of priors.
        is_removed: For each kind.
        is_anchored: For each stack of priors.
    """
    function, dtype = problem.function, rows[0].dtype
    assert isinstance(function, Residuals)
    is_held = {kind: own & function.is_fixed.get(kind, False) for kind, own in is_removed.items()}
    ties, found = list(_ties(problem, rows, is_held, is_anchored)), jnp.bool_(False)
    for kind in function.kinds:
        links = anchors = jnp.zeros((kind.length, kind.tangent_size), dtype)
        own = [tie for tie in ties if tie.kind == kind.name]
        for tie in own:
            links = links.at[tie.indices].max(jnp.where(tie.is_link[:, None], tie.strengths, 0))
            anchors = anchors.at[tie.indices].max(jnp.where(tie.is_link[:, None], 0, tie.strengths))
        is_eliminated = (is_removed[kind.name] & ~is_held[kind.name])[:, None]
        least = rank_tolerance(dtype) * links
        least = jnp.where(is_eliminated & (anchors <= least), least, 0)
        for tie in (tie for tie in own if not tie.has_loss):
            # One small column alone is usually an accident of geometry.
            is_below = jnp.all(tie.strengths <= take(least, tie.indices), axis=1)
            found |= jnp.any(is_below & jnp.any(tie.strengths > 0, axis=1))
    return found


def _ties(
    problem: Problem, rows: list[Array], is_held: dict[str, Array], is_anchored: list[bool]
) -> Iterator[_Ties]:
    function = problem.function
    assert isinstance(function, Residuals)
    sizes = {kind.name: kind.tangent_size for kind in function.kinds}
    largest = [jnp.abs(own[..., :-1]).max(axis=1, initial=0) for own in rows]
    for stack, term, own in zip(function.stacks, problem.terms, largest, strict=False):
        slots, start = list(zip(stack.kinds, stack.indices, strict=True)), 0
        moving = jnp.stack([~take(is_held[kind], indices) for kind, indices in slots]).sum(0, dtype=jnp.int32)
        for kind, indices in slots:
            yield _Ties(kind, indices, own[:, start : start + sizes[kind]], moving > 1, term.loss is not None)
            start += sizes[kind]
    for priors, own, holds in zip(function.priors, largest[len(function.stacks) :], is_anchored, strict=True):
        assert priors.indices is not None
        for kind, columns in columns_by_kind(own[:, None], priors.indices, function.kinds).items():
            indices = priors.indices[kind].ravel()
            yield _Ties(
                kind, indices, columns.reshape(-1, sizes[kind]), ~jnp.full(len(indices), holds), False
            )
