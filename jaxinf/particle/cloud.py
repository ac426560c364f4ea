"""Weighted particles, and the steps that every particle filter shares."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.maths import compensated_add, select
from jaxinf._core.members import in_any_member
from jaxinf._core.status import Status
from jaxinf.kalman.stepwise.spread import change
from jaxinf.particle.resampling import ancestors_of, taken


class Cloud(NamedTuple):
    """The state of a filter. After a failure only `total`, `status` and `failed_step` mean anything."""

    particles: Any  # a pytree, with particles on the first axis
    log_weights: Array  # normalised
    weights: Array
    effective_size: Array
    total: Array  # the log-likelihood
    error: Array  # of that sum
    status: Array
    failed_step: Array


class Moved(NamedTuple):
    """Particles after a step, with weights that are not yet normalised."""

    particles: Any
    log_weights: Array
    status: Array  # a failure that the weights do not show
    is_pathwise: Any = False  # whether a derivative follows each particle's own ancestry


def empty_cloud(count: int, dtype: np.dtype, status: Array) -> Cloud:
    """Equal weights, before any particle is drawn."""
    zero, log_weights = jnp.zeros((), dtype), jnp.full(count, -math.log(count), dtype)
    weights = jnp.full(count, 1 / count, dtype)
    return Cloud(None, log_weights, weights, zero + count, zero, zero, status, jnp.int32(-1))


def picked(stack: Any, indices: Array) -> Any:
    """Some of the particles."""
    return jax.tree.map(lambda leaf: taken(leaf, indices), stack)


def where_each(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`select`, with one condition for each particle."""
    return jax.vmap(select)(condition, if_true, if_false)


def renormalized(log_weights: Array) -> Array:
    """The same values, with the derivatives of weights whose sum is constant."""
    return log_weights - change(jax.nn.logsumexp(log_weights))


def resampled(seed: Array, cloud: Cloud, method: Any, is_tracked: bool) -> tuple[Any, Array, Array, Array]:
    """Particles, their log-weights and their ancestors for the next step, and whether any were drawn."""
    count = len(cloud.weights)
    is_due = (cloud.effective_size < method.threshold * count) | (method.threshold >= 1)
    kept = cloud.particles, cloud.log_weights, lax.iota(np.int32, count)

    def drawn() -> tuple[Any, Array, Array]:
        ancestors = ancestors_of(seed, lax.stop_gradient(cloud.weights), method.resampling)
        log_weights = jnp.full_like(cloud.log_weights, -math.log(count))
        if is_tracked:
            # How often a particle is drawn depends on the parameters, and its copies keep that derivative.
            log_weights = renormalized(log_weights + change(taken(cloud.log_weights, ancestors)))
        return select(is_due, (picked(cloud.particles, ancestors), log_weights, ancestors), kept)

    return *(
        drawn() if method.threshold >= 1 else lax.cond(in_any_member(is_due), drawn, lambda: kept)
    ), is_due


def absorbed(cloud: Cloud, moved: Moved, is_observed: Array | bool, step: Array) -> Cloud:
    """The cloud with new particles. The sum of their weights is the step's factor of the likelihood."""
    top = lax.stop_gradient(moved.log_weights).max()
    weights = jnp.exp(moved.log_weights - top)
    mass = weights.sum()
    term = top + jnp.log(mass)
    status = jnp.where(jnp.isfinite(term), np.int32(0), np.int32(Status.UNDEFINED_DENSITY))
    # Not every backend's maximum passes a NaN on.
    has_vanished = (moved.log_weights == -jnp.inf).all()
    status = jnp.where(has_vanished, np.int32(Status.VANISHED_WEIGHTS), status)
    status = jnp.where(moved.status != 0, moved.status, status)
    was_sound = cloud.status == 0
    counts = was_sound & (status == 0) & is_observed
    total, error = select(counts, compensated_add(cloud.total, cloud.error, term), (cloud.total, cloud.error))
    return Cloud(
        moved.particles,
        moved.log_weights - term,
        weights / mass,
        lax.stop_gradient(mass**2 / (weights**2).sum()),
        total,
        error,
        jnp.where(was_sound, status, cloud.status),
        jnp.where(was_sound & (status != 0), step, cloud.failed_step),
    )


def outcome(end: Cloud) -> tuple[Array, Array, Array]:
    """The log-likelihood, the status and the failed step.

    If every weight vanished the estimate of the likelihood is zero, which keeps it unbiased.
    """
    failed = jnp.where(end.status == Status.VANISHED_WEIGHTS.value, -jnp.inf, jnp.nan).astype(end.total.dtype)
    return jnp.where(end.status == 0, end.total, failed), end.status, end.failed_step
