"""A floor under the initial covariance, where the likelihood would otherwise have no maximum.

With no more sequences than sensors, the initial mean can match every first observation in some direction,
and a variance of zero there has infinite likelihood. Holding `initial.cov` would not help, since a change of
the state's basis shrinks it as well. So the floor is a share of the noise that the state gathers.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.maths import einsum
from jaxinf._core.records import record
from jaxinf.kalman.model import LinearGaussianSSM, is_varying
from jaxinf.learning.family import Problem
from jaxinf.learning.names import named_leaves, part, with_leaves
from jaxinf.learning.regression import inverse_root

# The floor starts this far below the gathered noise, and below the covariance that it supports.
SHARE_OF_NOISE = 1e-3
SHARE_OF_START = 1 / 64


@record
class Floored(LinearGaussianSSM):
    """A model whose initial covariance is only the part above the floor."""

    shares: Array  # one number, or zero for a coordinate that is known at first


def _name(model: Any) -> str | None:
    return next(
        (name for name in named_leaves(model) if name.startswith("initial") and name.endswith(".cov")), None
    )


def _gathered(model: Any) -> Array:
    """The noise that builds up in as many steps as the state has coordinates."""
    matrix, noise = (
        p.values[0] if is_varying(p) else p for p in (model.transition.matrix, model.transition.cov)
    )
    total = lax.fori_loop(
        1, len(noise), lambda _, total: einsum("ia,ab,jb->ij", matrix, total, matrix) + noise, noise
    )
    return (total + total.T) / 2


def whole(model: Any) -> Any:
    """The model that a `Floored` one stands for."""
    if not isinstance(model, Floored):
        return model
    name = str(_name(model))
    cov, plain = part(model, name), LinearGaussianSSM(model.initial, model.transition, model.emission)
    return with_leaves(plain, {name: cov + model.shares * _gathered(model)})


def floored(problem: Problem) -> tuple[Problem, Callable[[Any], Any]]:
    """See `Family.bounded`."""
    model, name = problem.model, _name(problem.model)
    too_few = len(problem.data) <= problem.data.groups[0].observations.shape[2]
    if (
        name is None
        or not too_few
        or not problem.patterns[name].is_free
        or {name, name[:-4]} & set(problem.priors)
    ):
        return problem, lambda same: same
    cov = part(model, name)
    gathered, whiten = _gathered(model), inverse_root(cov)[0]
    share = jnp.minimum(SHARE_OF_NOISE, SHARE_OF_START / einsum("ai,ij,aj->", whiten, gathered, whiten))
    uncertain = jnp.diagonal(cov) > 0
    shares = jnp.where(uncertain[:, None] & uncertain[None], share, 0)
    above = with_leaves(model, {name: cov - shares * gathered})
    start = Floored(above.initial, above.transition, above.emission, shares)
    return dataclasses.replace(problem, model=start), lambda found: dataclasses.replace(
        model, **vars(whole(found))
    )
