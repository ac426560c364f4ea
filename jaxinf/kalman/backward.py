"""The Rauch-Tung-Striebel smoother, in the filter's own coordinates.

The filter writes x[t] = mean[t] + L[t] u[t] with independent sources u[t], and has regressed u[t − 1] on
u[t]. Smoothing u is then a contraction with nothing to invert, even where the usual gain P Fᵀ P⁻¹ is
undefined (singular predictions) or amplifies rounding errors (no process noise).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.sweep import Recursion, Schedule, Swept, sweep
from jaxinf.gaussian.algebra import Recall
from jaxinf.kalman.forward import Kept
from jaxinf.linalg.factor import Factor, same_to_rounding
from jaxinf.linalg.gram_schmidt import triangularize
from jaxinf.linalg.matrix import SMALL, apply, identity_like, product, transposed


class Smoothed(NamedTuple):
    """The covariance recursion's state on entering step t, given all observations."""

    sources: Factor  # of u[t]
    link: Array  # Cov(x[t + 1], u[t])


def run_backward(forward: Swept, schedule: Schedule) -> Swept:
    """Smooth. The outputs are the means, and Cov x[t] and Cov(x[t + 1], x[t]) are kept."""
    return sweep(
        SMOOTHING, schedule, None, at_the_end(forward), forward.outputs, forward.kept.rows, forward.kept
    )


def at_the_end(forward: Swept) -> tuple[Smoothed, Array]:
    """The smoother's state and carry on entering the last step."""
    loadings, variances = forward.state.filtered
    last = Smoothed(Factor(identity_like(loadings), variances), jnp.zeros_like(loadings))
    return last, jnp.zeros_like(forward.carry.predicted)


def recalled(recall: Recall, innovation: Array, sources: Array) -> Array:
    """The smoothed mean of u[t − 1], from that of u[t]."""
    return apply(recall.from_innovation, innovation) + apply(recall.from_posterior, sources)


@jax.jit
def _prepare(_: None, later: Smoothed, now: Any, kept: Kept) -> tuple[Smoothed, Any, Any]:
    loadings, recall = kept.filtered.loadings, kept.recall
    state, explained = later.sources.mapped(loadings), later.sources.mapped(recall.from_posterior)
    link = product(state.loadings * state.variances[None], transposed(explained.loadings))
    small = max(recall.from_innovation.shape[:2]) <= SMALL
    earlier = Smoothed(
        triangularize(explained.plus(recall.noise), jnp.zeros_like(state.variances), small)[0], link
    )
    return (
        earlier,
        (loadings, recall._replace(noise=None)),
        (state.cov(), product(later.link, transposed(loadings))),
    )


@jax.jit
def _advance(
    _: None, plan: tuple[Array, Recall], sources: Array, now: tuple[Array, Array]
) -> tuple[Array, Array]:
    (loadings, recall), (mean, innovation) = plan, now
    return recalled(recall, innovation, sources), mean + apply(loadings, sources)


def _unchanged(earlier: Smoothed, later: Smoothed) -> Array:
    return same_to_rounding(earlier.sources, later.sources)


SMOOTHING = Recursion(_prepare, _advance, _unchanged, reverse=True)
