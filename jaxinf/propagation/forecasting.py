"""Forecasts of states, and of observations that are not Gaussian."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.maths import constant_unless
from jaxinf.kalman import GaussianForecast
from jaxinf.kalman.stepwise.means import answered
from jaxinf.linalg.matrix import diagonal, outer, product, symmetric_part
from jaxinf.propagation import filtering
from jaxinf.propagation.panels import Product
from jaxinf.propagation.scalars import Binary, Count, HeavyTailed
from jaxinf.propagation.tilting import tilted
from jaxinf.statespace.posing import Moment, Posed


def forecast(problem: Posed, status: Array, linearizer: Any, steps: int) -> GaussianForecast:
    """The task of `jaxinf.forecast`, for a problem that ends in that many gaps."""
    filtered = filtering.filter(problem, status, linearizer)
    dynamics, moments = constant_unless(filtered.success, (problem.dynamics, problem.moments))

    def observed(now: tuple[Moment, Array, Array]) -> tuple[Any, Any]:
        (moment, mean, cov), law = now, dynamics.at(now[0]).emission
        spread = symmetric_part(product(product(law.linear.matrix, cov), law.linear.matrix.T))
        return _moments(law.scalar, law.own, law.predictor(mean, moment.inputs), spread)

    ahead = jax.tree.map(lambda leaf: leaf[-steps:], (moments, filtered.mean, filtered.cov))
    found, total = answered(filtered.status, (*ahead[1:], *lax.map(observed, ahead)), filtered.log_likelihood)
    return GaussianForecast(*found, total, filtered.status)  # type: ignore[call-arg]


def _moments(scalar: Any, own: Any, mean: Array, cov: Array) -> tuple[Any, Any]:
    """Of the observation, given those of its predictor. A user's density has none that are known."""
    if isinstance(scalar, Count):
        rates = jnp.exp(mean + diagonal(cov) / 2)
        return rates, outer(rates, rates) * jnp.expm1(cov) + jnp.diag(rates)
    if isinstance(scalar, HeavyTailed):
        scale, dof = own
        return mean, cov + jnp.diag(
            jnp.where(dof > 2, scale**2 * dof / jnp.where(dof > 2, dof - 2, 1), jnp.inf)
        )
    return _binary_moments(mean, cov) if isinstance(scalar, Binary) else (None, None)


def _binary_moments(mean: Array, cov: Array) -> tuple[Array, Array]:
    def rarer(now: tuple[Array, Array]) -> Array:
        one = jnp.ones_like(now[0])
        return jnp.exp(tilted(Product(Binary(), None, one, *now, one), jnp.bool(True)).log_mass)

    variances = diagonal(cov)
    rare = lax.map(rarer, (jnp.where(mean < 0, mean, -mean), variances))
    found = jnp.diag(rare * (1 - rare))
    if len(mean) > 1:
        i, j = (indices.astype(np.int32) for indices in np.triu_indices(len(mean), 1))
        pairs = lax.map(_binary_covariance, (mean[i], mean[j], variances[i], variances[j], cov[i, j]))
        found = found.at[i, j].set(pairs).at[j, i].set(pairs)
    return jnp.where(mean < 0, rare, 1 - rare), found


@jax.checkpoint
def _binary_covariance(pair: tuple[Array, ...]) -> Array:
    """Logistic noise is a scale mixture of Gaussians, to each of which Plackett's formula applies."""
    first, second, first_variance, second_variance, covariance = pair
    noises, shares, places, weights = _rules(first.dtype)
    left, right = (
        jnp.sqrt(first_variance + noises)[:, None, None],
        jnp.sqrt(second_variance + noises)[None, :, None],
    )
    a, b, top = first / left, second / right, jnp.arcsin(covariance / (left * right))
    angles = top * places[None, None]
    densities = jnp.exp(-(a**2 + b**2 - 2 * a * b * jnp.sin(angles)) / (2 * jnp.cos(angles) ** 2))
    return (np.outer(shares, shares) * (top * densities * weights[None, None]).sum(2)).sum() / math.tau


@functools.cache
def _rules(dtype: np.dtype) -> list[np.ndarray]:
    """The mixture's variances and shares, from Kolmogorov's distribution, and a Gauss rule on [0, 1]."""
    k, terms = np.geomspace(0.2, 4.2, 24), np.arange(1, 60)[:, None]
    shares = ((-1.0) ** (terms - 1) * terms**2 * k**2 * np.exp(-2 * terms**2 * k**2)).sum(0)
    places, weights = np.polynomial.legendre.leggauss(48)
    return [x.astype(dtype) for x in (4 * k**2, shares / shares.sum(), (places + 1) / 2, weights / 2)]
