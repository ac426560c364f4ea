"""Conjugate priors, for the `prior=` of a fit. Each argument broadcasts against the parameter."""

import abc
import dataclasses
import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betaln, gammaln, multigammaln

from jaxinf._core.arguments import as_float, expect_broadcast
from jaxinf._core.maths import einsum
from jaxinf._core.records import record
from jaxinf._core.status import Check, Status
from jaxinf.learning.moments import Moments
from jaxinf.learning.regression import inverse_root

__all__ = ["Beta", "Dirichlet", "Gamma", "InverseWishart", "Normal", "NormalInverseWishart", "Prior"]


class Prior(abc.ABC):
    """The base of the priors. Variational Bayes returns its posteriors as these records too."""

    def shaped(self, shape: tuple[int, ...], dtype: np.dtype, name: str) -> Self:
        """The prior with arrays that fit a parameter of this shape, or a `ValueError`."""
        record: Any = self
        return dataclasses.replace(record, **{f: self.field(f, shape, dtype, name) for f in vars(self)})

    def field(self, field: str, shape: tuple[int, ...], dtype: np.dtype, name: str) -> Array:
        """One field as an array of this shape, or a `ValueError`."""
        return _broadcast(getattr(self, field), f"{name}.{field}", shape, dtype)

    def checks(self, name: str) -> list[Check]:
        """The conditions on the values of a `shaped` prior."""
        return [_positive(value, f"{name}.{field}") for field, value in vars(self).items()]

    @abc.abstractmethod
    def log_density(self, value: Any) -> Array:
        """The log-density of a `shaped` prior, summed over all of the parameter."""


def _broadcast(value: Any, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    array = as_float(value, name, dtype)
    if array.squeeze().shape == tuple(size for size in shape if size != 1):
        return array.reshape(shape)
    return jnp.broadcast_to(expect_broadcast(array, name, shape, "the values that it describes"), shape)


def _matrices(value: Any, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Square matrices from themselves, from one diagonal, or from a multiple of the identity."""
    array = as_float(value, name, dtype)
    if array.ndim < 2 and shape[-1] > 1:
        array = jnp.diag(_broadcast(array, name, shape[-1:], dtype))
    return _broadcast(array, name, shape, dtype)


def _positive(value: Array, name: str) -> Check:
    return Check((value > 0) & (value < jnp.inf), Status.INVALID_PRIOR, f"{name} is not positive and finite")


def _definite(matrices: Array, name: str) -> Check:
    positive = (jnp.diagonal(matrices, axis1=-2, axis2=-1) > 0).all(-1)
    holds = positive & jnp.isfinite(inverse_root(matrices)[1])
    return Check(holds, Status.INVALID_PRIOR, f"{name} is not positive definite")


@record
class Dirichlet(Prior):
    """For distributions along the last axis. A MAP fit adds `concentration` − 1 to each count.

    It covers the entries that are not zero, so structural zeros stay.
    """

    concentration: Any

    def log_density(self, value: Array) -> Array:
        # A flat prior lets an entry reach zero, and the density must not jump when it does.
        used = (value > 0) | (self.concentration == 1)
        own = (self.concentration - 1) * jnp.log(jnp.where(value > 0, value, 1)) - gammaln(self.concentration)
        return jnp.where(used, own, 0).sum() + gammaln(jnp.where(used, self.concentration, 0).sum(-1)).sum()


@record
class Beta(Prior):
    """For probabilities. A MAP fit adds a − 1 successes and b − 1 failures."""

    a: Any
    b: Any

    def log_density(self, value: Array) -> Array:
        used = ((value > 0) | (self.a == 1)) & ((value < 1) | (self.b == 1))
        own = (self.a - 1) * jnp.log(jnp.where(value > 0, value, 1)) - betaln(self.a, self.b)
        own += (self.b - 1) * jnp.log1p(-jnp.where(value < 1, value, 0))
        return jnp.where(used, own, 0).sum()


@record
class Gamma(Prior):
    """For rates, with mean `shape` / `rate`. A MAP fit adds `shape` − 1 events in `rate` steps."""

    shape: Any
    rate: Any

    def log_density(self, value: Array) -> Array:
        own = (self.shape - 1) * jnp.log(jnp.where(value > 0, value, 1)) - self.rate * value
        used = (value > 0) | (self.shape == 1)
        return jnp.where(used, own + self.shape * jnp.log(self.rate) - gammaln(self.shape), 0).sum()


@record
class Normal(Prior):
    """For the parameters of a `Parameterized` model, each entry on its own."""

    mean: Any
    variance: Any

    def checks(self, name: str) -> list[Check]:
        finite = Check(jnp.isfinite(self.mean), Status.INVALID_PRIOR, f"{name}.mean is not finite")
        return [finite, _positive(self.variance, f"{name}.variance")]

    def log_density(self, value: Array) -> Array:
        return -((value - self.mean) ** 2 / self.variance + jnp.log(math.tau * self.variance)).sum() / 2


@record
class InverseWishart(Prior):
    """For a covariance of size n, with mode `scale` / (`dof` + n + 1). For a variance, n is 1.

    Attributes:
        dof: the degrees of freedom, above n − 1.
        scale: a matrix, its diagonal, or a number that multiplies the identity.
    """

    dof: Any
    scale: Any

    def shaped(self, shape: tuple[int, ...], dtype: np.dtype, name: str) -> "InverseWishart":
        dof = _broadcast(self.dof, f"{name}.dof", shape[:-2], dtype)
        return InverseWishart(dof, _matrices(self.scale, f"{name}.scale", shape, dtype))

    def checks(self, name: str) -> list[Check]:
        size = self.scale.shape[-1]
        return [
            _positive(self.dof - (size - 1), f"{name}.dof − {size - 1}"),
            _definite(self.scale, f"{name}.scale"),
        ]

    def log_density(self, value: Array) -> Array:
        size = value.shape[-1]
        whiten, log_determinant = inverse_root(value)
        trace = einsum("...ai,...ij,...aj->...", whiten, self.scale, whiten)
        normalizer = self.dof * (inverse_root(self.scale)[1] - size * math.log(2)) / 2
        normalizer -= multigammaln(self.dof / 2, size)
        return (normalizer - ((self.dof + size + 1) * log_determinant + trace) / 2).sum()

    def added_to(self, squares: Array, weight: Array) -> tuple[Array, Array]:
        """The statistics of a covariance's M-step, with those of this prior."""
        return squares + self.scale, weight + self.dof + squares.shape[-1] + 1


@record
class NormalInverseWishart(Prior):
    """For the coefficients W and the covariance Σ of a Gaussian y = W z + noise, together.

    Σ is `InverseWishart(dof, scale)`, and W given Σ is as certain of `mean` as after observing regressors
    with the sum of squares `strength`. For a plain Gaussian W is the mean, and `strength` a number of
    observations. For a `LinearGaussian` W has the columns of `matrix`, `bias` and `input_matrix`.

    Attributes:
        mean: in the shape of W.
        strength: a matrix, its diagonal, or a number that multiplies the identity.
        dof, scale: as for `InverseWishart`.
    """

    mean: Any
    strength: Any
    dof: Any
    scale: Any

    @property
    def noise(self) -> InverseWishart:
        """The prior of the covariance alone."""
        return InverseWishart(self.dof, self.scale)

    def shaped(self, shape: tuple[int, ...], dtype: np.dtype, name: str) -> "NormalInverseWishart":
        """`shape` is that of W: (..., rows, regressors)."""
        *batch, rows, regressors = shape
        mean = as_float(self.mean, f"{name}.mean", dtype)
        if regressors == 1 and mean.ndim < len(shape) and mean.shape[-2:] != (rows, 1):
            mean = _broadcast(mean, f"{name}.mean", shape[:-1], dtype)[..., None]
        noise = self.noise.shaped((*batch, rows, rows), dtype, name)
        strength = _matrices(self.strength, f"{name}.strength", (*batch, regressors, regressors), dtype)
        return NormalInverseWishart(
            _broadcast(mean, f"{name}.mean", shape, dtype), strength, noise.dof, noise.scale
        )

    def checks(self, name: str) -> list[Check]:
        finite = Check(jnp.isfinite(self.mean), Status.INVALID_PRIOR, f"{name}.mean is not finite")
        return [finite, _definite(self.strength, f"{name}.strength"), *self.noise.checks(name)]

    def log_density(self, value: tuple[Array, Array]) -> Array:
        """`value` is (W, Σ)."""
        coefficients, cov = value
        rows, regressors = coefficients.shape[-2:]
        whiten, log_determinant = inverse_root(cov)
        offsets = einsum("...ai,...ij->...aj", whiten, coefficients - self.mean)
        distance = einsum("...ai,...ij,...aj->...", offsets, self.strength, offsets)
        normalizer = rows * (inverse_root(self.strength)[1] - regressors * math.log(math.tau))
        return (normalizer - regressors * log_determinant - distance).sum() / 2 + self.noise.log_density(cov)

    def added_to(self, moments: Moments, coefficients: Array) -> Moments:
        """The moments of (z, y − W z) with the prior's imagined observations, which add no weight.

        The covariance's M-step then takes `noise.added_to(squares, weight + regressors)`.
        """
        identity = jnp.broadcast_to(
            jnp.eye(self.strength.shape[-1], dtype=self.mean.dtype), self.strength.shape
        )
        rows = jnp.concatenate([identity, self.mean - coefficients], -2)
        return moments._replace(
            scatter=moments.scatter + einsum("...ia,...ab,...jb->...ij", rows, self.strength, rows)
        )
