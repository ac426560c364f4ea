"""The sums over time of smoothed covariances, which are all that EM asks of them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinf._core.maths import einsum
from jaxinf.gaussian.flat import in_one_lane
from jaxinf.kalman.model import up_to_last


class Sums(NamedTuple):
    """The sum of Cov x[t] over the `steps_in` each part of a model, and what else the moves need."""

    initial: Array
    transition: Array
    emission: Array
    arriving: Array  # of Cov x[t + 1] over the moves
    across: Array  # of Cov(x[t + 1], x[t])


def steps_in(part: str, observed: Array) -> Array:
    """The steps whose state is a regressor in one part. Padding, and steps that are all gap, tell nothing."""
    if part == "emission":
        return observed.any(1)
    within = up_to_last(observed)
    return jnp.append(within[1:], False) if part == "transition" else within & (jnp.arange(len(within)) == 0)


def sums_of(covs: Array, lag_one: Array, observed: Array) -> Sums:
    """The sums of one series, or of a single lane."""
    if lanes := observed.shape[2:]:
        return in_one_lane(sums_of, lanes, covs, lag_one, observed)  # type: ignore[no-any-return]
    first, moves, seen = (steps_in(part, observed) for part in Sums._fields[:3])

    def total(used: Array, covs: Array) -> Array:
        return einsum("t,tij->ij", used.astype(covs.dtype), covs)

    return Sums(
        jnp.where(first[0], covs[0], 0),
        total(moves, covs),
        total(seen, covs),
        total(jnp.roll(moves, 1), covs),
        total(moves[:-1], lag_one),
    )
