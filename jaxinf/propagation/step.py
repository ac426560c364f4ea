"""One update by matching moments, a coordinate at a time."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.loop import at
from jaxinf._core.status import Status
from jaxinf.kalman.stepwise.spread import Spread
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.matrix import apply, identity_like, outer, product
from jaxinf.linearized.spreads import differentiated_as, triangular
from jaxinf.linearized.step import Estimate
from jaxinf.propagation.chain import Sites
from jaxinf.propagation.law import PredictorLaw
from jaxinf.propagation.panels import Product
from jaxinf.propagation.tilting import Tilt, tilted


class Matched(NamedTuple):
    """What an update found."""

    estimate: Estimate
    sites: Sites
    log_density: Array
    status: Array


def offsets_at(law: PredictorLaw, state: Array, observation: Array, inputs: Array | None) -> Array:
    """Each coordinate's predictor, from its origin."""
    return law.predictor(state, inputs) - jax.vmap(law.scalar.origin)(observation)


def update(law: PredictorLaw, prior: Estimate, observation: Array, observed: Array, inputs: Any) -> Matched:
    """Match the moments that each observed coordinate leaves, in turn. The result is triangular."""

    def match(before: tuple[Array, Spread], now: Any) -> tuple[tuple[Array, Spread], Tilt]:
        (step, spread), (row, offset, own, y, is_seen) = before, now
        (loadings, variances), unfactored = spread.factor, apply(spread.slack, row)
        reach = apply(loadings.T, row)
        variance = (reach * variances * reach).sum() + (row * unfactored).sum()
        mean = offset + (row * step).sum()
        tilt = tilted(Product(law.scalar, own, y, mean, variance, jnp.ones_like(y)), is_seen)
        step += (apply(loadings, variances * reach) + unfactored) * tilt.slope
        return (step, _with_site(spread, row, reach, tilt)), tilt

    offsets = offsets_at(law, prior.mean, observation, inputs)
    start = jnp.zeros_like(prior.mean), triangular(prior.spread)
    coordinates = law.linear.matrix, offsets, law.own, observation, observed
    if len(offsets) == 1:
        (step, spread), tilt = match(start, at(coordinates, 0))
        tilts = jax.tree.map(lambda leaf: leaf[None], tilt)
    else:
        (step, spread), tilts = lax.scan(match, start, coordinates)
    estimate = Estimate(prior.mean + step, spread)
    sites = Sites(tilts.precision, tilts.slope, tilts.mean)
    return Matched(estimate, sites, tilts.log_mass.sum(), verdict(estimate, tilts.status.max()))


def verdict(estimate: Estimate, status: Array) -> Array:
    """The status, unless the estimate is not finite."""
    is_finite = jnp.isfinite(estimate.mean).all() & jnp.isfinite(estimate.spread.factor.diagonal()).all()
    return jnp.where(is_finite, status, Status.NONFINITE_MODEL.value)


def _with_site(spread: Spread, row: Array, reach: Array, tilt: Tilt) -> Spread:
    """Bierman's update, which unlike Gram-Schmidt takes a negative precision: it only scales each variance.

    Reference: Bierman, Factorization Methods for Discrete Sequential Estimation, section V.3.
    """
    (loadings, variances), precision = spread.factor, tilt.precision
    weighted, later = variances * reach, jnp.tri(len(row), k=-1, dtype=row.dtype)
    shares = weighted * reach
    whole = 1 / tilt.ratio - precision * (row * apply(spread.slack, row)).sum()
    # Each is 1 + precision × the variance from later sources, summed from the end at which nothing cancels.
    earlier = apply(later, shares)
    without = jnp.where(
        precision >= 0, 1 + precision * apply(later.T, shares), whole - precision * (earlier + shares)
    )
    within = jnp.where(precision >= 0, without + precision * shares, whole - precision * earlier)
    moved = loadings - product(loadings * weighted[None], later) * (precision * reach / without)[None]
    gain = apply(loadings, weighted) * (precision / whole)
    slack = _slack_after(spread.slack, row, gain, precision * tilt.ratio)
    return Spread(Factor(moved, variances * (without / within)), slack, None)


def _conditioned_slack(slack: Array, row: Array, gain: Array, weight: Array) -> Array:
    seen, rest = apply(slack, row), identity_like(slack) - outer(gain, row)
    return product(product(rest, slack - weight * outer(seen, seen)), rest.T)


@differentiated_as(_conditioned_slack)
def _slack_after(slack: Array, row: Array, gain: Array, weight: Array) -> Array:
    return jnp.zeros_like(slack)
