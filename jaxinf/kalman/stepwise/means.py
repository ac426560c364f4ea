"""One step of the means and the log-likelihood, given that of the covariances."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.maths import compensated_add, nan_unless
from jaxinf._core.status import Status
from jaxinf.gaussian import LinearGaussian
from jaxinf.kalman.model import mean_given
from jaxinf.kalman.stepwise.revision import Revision
from jaxinf.kalman.stepwise.spread import Spread, repeated, shifted
from jaxinf.linalg.matrix import apply


class Means(NamedTuple):
    """What the recursion of the mean carries."""

    state: Array
    lagged: Array | None
    total: Array  # of the log-likelihood
    error: Array  # its rounding error
    scale: Array  # the largest magnitude that each coordinate has had
    contradicted: Array  # whether a determined coordinate differed from its prediction


class Surprise(NamedTuple):
    """One observation against its prediction."""

    predicted: Array
    innovation: Array  # decorrelated
    precisions: Array
    log_density: Array


def first_means(mean: Array, lag: int) -> Means:
    """The means before anything is observed."""
    zero = jnp.zeros((), mean.dtype)
    return Means(mean, repeated(mean, lag), zero, zero, jnp.zeros_like(mean), jnp.bool(False))


def moved(means: Means, transition: LinearGaussian, inputs: Array | None) -> Means:
    """The means one step later."""
    state = mean_given(transition, means.state, inputs)
    return means._replace(state=state, lagged=shifted(means.lagged, means.state))


def corrected(
    means: Means, revision: Revision, emission: LinearGaussian, observation: Array, inputs: Array | None
) -> tuple[Means, Surprise]:
    """The means after an observation, in which NaN marks a gap."""
    (decorrelate, gain, precisions), observed, n = revision.update, ~jnp.isnan(observation), len(means.state)
    predicted = mean_given(emission, means.state, inputs)
    innovation = apply(decorrelate, jnp.where(observed, observation - predicted, 0))
    state = means.state + apply(gain[:n], innovation)
    lagged = means.lagged
    if lagged is not None:
        lagged += apply(gain[n:], innovation).reshape(lagged.shape)
    log_density = (revision.log_normalizers - innovation * precisions * innovation / 2).sum()

    scale = lax.stop_gradient(jnp.maximum(means.scale, jnp.abs(state)))
    magnitudes = apply(jnp.abs(emission.matrix), scale) + jnp.where(observed, jnp.abs(observation), 0)
    allowed = math.sqrt(jnp.finfo(state.dtype).eps) * apply(jnp.abs(decorrelate), magnitudes)
    contradicted = means.contradicted | jnp.any(revision.determined & (jnp.abs(innovation) > allowed))
    total, error = compensated_add(means.total, means.error, log_density)
    means = Means(state, lagged, total, lax.stop_gradient(error), scale, contradicted)
    return means, Surprise(predicted, innovation, precisions, log_density)


def verdict(status: Array, spread: Spread, means: Means) -> Array:
    """The status so far, or else what has gone wrong in the recursion."""
    sizes = spread.factor.diagonal(), means.scale, means.total, spread.flat
    in_range = jnp.stack([jnp.isfinite(size).all() for size in jax.tree.leaves(sizes)]).all()
    found = jnp.where(means.contradicted, Status.IMPOSSIBLE_OBSERVATIONS.value, Status.SUCCESS.value)
    found = jnp.where(in_range, found, Status.OVERFLOW.value).astype(jnp.int32)
    return jnp.where(status == Status.SUCCESS.value, found, status)


def answered(status: Array, values: Any, log_likelihood: Array) -> tuple[Any, Array]:
    """The values and the log-likelihood, or after a failure NaN, and −inf for impossible observations."""
    values, log_likelihood = nan_unless(status == Status.SUCCESS.value, (values, log_likelihood))
    return values, jnp.where(status == Status.IMPOSSIBLE_OBSERVATIONS.value, -jnp.inf, log_likelihood)
