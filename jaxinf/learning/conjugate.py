"""What variational Bayes needs of a conjugate posterior: expected logarithms, and the divergence.

An expected logarithm is given as its gap from the logarithm at a typical value, so that a model's own
likelihood serves for the rest. Terms that grow with the counts are cancelled by hand, for float32.
All records are `shaped`. In a `Dirichlet` posterior, a concentration of zero marks an entry that is left out.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import digamma, gammaln

from jaxinf._core.maths import divide_or_zero, einsum
from jaxinf.learning.priors import Beta, Dirichlet, Gamma, InverseWishart, NormalInverseWishart, Prior
from jaxinf.learning.regression import inverse_root

_SERIES_FROM = 16  # where the asymptotic series below are within 2e-14


def log_gap(shape: Array) -> Array:
    """E log x − log E x for a gamma variable, which is ψ(shape) − log(shape)."""
    x = 1 / jnp.maximum(shape, _SERIES_FROM)
    series = -x / 2 - x**2 * (1 / 12 - x**2 * (1 / 120 - x**2 * (1 / 252 - x**2 / 240)))
    return jnp.where(shape < _SERIES_FROM, digamma(shape) - jnp.log(shape), series)


def dirichlet_log_gap(posterior: Dirichlet) -> Array:
    """E log p − log E p for each entry, and zero where one is left out."""
    counts = posterior.concentration
    return jnp.where(counts > 0, log_gap(counts) - log_gap(counts.sum(-1, keepdims=True)), 0)


def as_dirichlet(beta: Beta) -> Dirichlet:
    """The same distribution, over a last axis of (success, failure)."""
    return Dirichlet(jnp.stack([beta.a, beta.b], -1))


def typical_covariance(posterior: InverseWishart | NormalInverseWishart) -> Array:
    """The inverse of the expected precision."""
    return posterior.scale / posterior.dof[..., None, None]


def log_determinant_gap(posterior: InverseWishart | NormalInverseWishart) -> Array:
    """E log |Σ| minus the log-determinant of the `typical_covariance`. It is positive.

    With n rows, E log N(y | W z, Σ) is log N(y | mean z, typical) − ½ (this + n zᵀ strength⁻¹ z).
    """
    dof, lost = posterior.dof[..., None], _lost_degrees(posterior)
    return -(log_gap((dof - lost) / 2) + jnp.log1p(-lost / dof)).sum(-1)


def divergence(posterior: Prior, prior: Any) -> Array:
    """The Kullback-Leibler divergence KL(posterior ‖ prior) of two records of one type, summed."""
    match posterior:
        case Gamma(shape, rate):
            ratio = (shape / prior.shape) * (prior.rate / rate)
            return (_of_shapes(shape, prior.shape) + _of_means(ratio, prior.shape)).sum()
        case Beta():
            return divergence(as_dirichlet(posterior), as_dirichlet(prior))
        case Dirichlet(concentration):
            return _of_dirichlets(concentration, jnp.where(concentration > 0, prior.concentration, 0))
        case InverseWishart():
            return _of_inverse_wisharts(posterior, prior)
        case NormalInverseWishart():
            return _of_inverse_wisharts(posterior.noise, prior.noise) + _of_coefficients(posterior, prior)
    raise TypeError(f"{type(posterior).__name__} is no conjugate prior")


def _log_gamma_rest(shape: Array) -> Array:
    """log Γ(a) − (a log a − a)."""
    x = 1 / jnp.maximum(shape, _SERIES_FROM)
    series = jnp.log(math.tau * x) / 2 + x * (1 / 12 - x**2 * (1 / 360 - x**2 * (1 / 1260 - x**2 / 1680)))
    return jnp.where(shape < _SERIES_FROM, gammaln(shape) - shape * (jnp.log(shape) - 1), series)


def _of_shapes(shape: Array, prior_shape: Array) -> Array:
    """The divergence of two gamma distributions with one mean."""
    return (shape - prior_shape) * log_gap(shape) - _log_gamma_rest(shape) + _log_gamma_rest(prior_shape)


def _of_means(ratio: Array, prior_shape: Array) -> Array:
    """What a ratio of their means adds to that."""
    return prior_shape * (ratio - 1 - jnp.log(ratio))


def _of_dirichlets(counts: Array, prior_counts: Array) -> Array:
    total, prior_total = counts.sum(-1, keepdims=True), prior_counts.sum(-1, keepdims=True)
    ratio = divide_or_zero(counts, prior_counts) * divide_or_zero(prior_total, total)
    entries = jnp.where(counts > 0, _of_shapes(counts, prior_counts) + _of_means(ratio, prior_counts), 0)
    return entries.sum() - jnp.where(total > 0, _of_shapes(total, prior_total), 0).sum()


def _lost_degrees(posterior: InverseWishart | NormalInverseWishart) -> Array:
    """0, 1, ..., n − 1 along a new last axis: Bartlett's decomposition has a χ² of dof − i for each i."""
    lost = jnp.arange(posterior.scale.shape[-1], dtype=posterior.scale.dtype)
    return jnp.broadcast_to(lost, posterior.scale.shape[:-1])


def _compared(matrix: Array, prior_matrix: Array) -> tuple[Array, Array]:
    """tr(matrix⁻¹ prior_matrix), and the logarithm of the ratio of their determinants."""
    whiten, log_determinant = inverse_root(matrix)
    trace = einsum("...ai,...ij,...aj->...", whiten, prior_matrix, whiten)
    return trace, log_determinant - inverse_root(prior_matrix)[1]


def _of_inverse_wisharts(posterior: InverseWishart, prior: InverseWishart) -> Array:
    shapes, prior_shapes = ((p.dof[..., None] - _lost_degrees(p)) / 2 for p in (posterior, prior))
    trace, log_ratio = _compared(posterior.scale, prior.scale)
    of_degrees = _of_shapes(shapes, prior_shapes) + prior_shapes * jnp.log(prior_shapes / shapes)
    return of_degrees.sum() + (prior.dof * (log_ratio - shapes.shape[-1]) + posterior.dof * trace).sum() / 2


def _of_coefficients(posterior: NormalInverseWishart, prior: NormalInverseWishart) -> Array:
    rows, regressors = posterior.mean.shape[-2:]
    trace, log_ratio = _compared(posterior.strength, prior.strength)
    whiten = inverse_root(typical_covariance(posterior))[0]
    offsets = einsum("...ai,...ij->...aj", whiten, posterior.mean - prior.mean)
    distance = einsum("...ai,...ij,...aj->...", offsets, prior.strength, offsets)
    return (rows * (trace - regressors + log_ratio) + distance).sum() / 2
