"""Marks for the parameters of a `Parameterized` model that cannot take every value.

Each holds a start in natural units. The function that builds the model sees a plain array, always in range.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.records import record
from jaxinf.learning import priors
from jaxinf.learning.patterns import Kind
from jaxinf.linalg.factor import factorize

__all__ = ["Covariance", "Positive", "Probability", "Simplex", "StationaryAR"]


class Transform:
    """The base of the marks, and the treatment of a parameter that has none."""

    value: Any
    kind: ClassVar[Kind] = Kind.REAL
    axes: ClassVar[int] = 0  # the last axes that belong together
    prior_kinds: ClassVar[tuple[type[priors.Prior], ...]] = (priors.Normal,)
    fault: ClassVar[str] = "is NaN or infinite"

    @staticmethod
    def is_valid(learnt: Array) -> Array:
        """Whether the array that is learnt is in range."""
        return jnp.isfinite(learnt)

    @staticmethod
    def learnt(value: Array) -> Array:
        """The array of this `kind` that stands for a value."""
        return value

    @staticmethod
    def natural(learnt: Array) -> Array:
        """The inverse of `learnt`."""
        return learnt


@record
class Positive(Transform):
    """Variances, deviations, rates. An estimate may be zero, and a start of zero stays zero."""

    value: Any
    kind = Kind.POSITIVE
    prior_kinds = priors.Gamma, priors.InverseWishart, priors.Normal
    fault = "is negative, NaN or infinite"

    @staticmethod
    def is_valid(learnt: Array) -> Array:
        return (learnt >= 0) & (learnt < jnp.inf)


@record
class Probability(Transform):
    """Numbers from zero to one. A start at either end stays there."""

    value: Any
    kind = Kind.PROBABILITY
    prior_kinds = priors.Beta, priors.Normal
    fault = "is not between 0 and 1"

    @staticmethod
    def is_valid(learnt: Array) -> Array:
        return (learnt >= 0) & (learnt <= 1)


@record
class Simplex(Transform):
    """Distributions along the last axis. Zeros stay zero."""

    value: Any
    kind, axes = Kind.SIMPLEX, 1
    prior_kinds = (priors.Dirichlet,)
    fault = "is not a distribution along its last axis"

    @staticmethod
    def is_valid(learnt: Array) -> Array:
        return (learnt >= 0).all(-1) & (abs(learnt.sum(-1) - 1) <= 3e-5)


@record
class Covariance(Transform):
    """Covariance matrices in the last two axes. A variance of zero stays zero."""

    value: Any
    kind, axes = Kind.COVARIANCE, 2
    prior_kinds = (priors.InverseWishart,)
    fault = "is not a covariance: expected finite, symmetric, and no negative variance in any direction"

    @staticmethod
    def is_valid(learnt: Array) -> Array:
        return jax.vmap(factorize)(learnt.reshape(-1, *learnt.shape[-2:]))[1].reshape(learnt.shape[:-2])


@record
class StationaryAR(Transform):
    """On the last axis, the φ of a stationary x[t] = φ[0] x[t − 1] + φ[1] x[t − 2] + ... + noise.

    Those of an invertible moving average are −φ. What is learnt is the partial autocorrelations (Barndorff-
    Nielsen and Schou, 1973), so single coefficients cannot be fixed or tied.
    """

    value: Any
    kind, axes = Kind.PROBABILITY, 1
    fault = "does not hold the coefficients of a stationary autoregression"

    @staticmethod
    def is_valid(learnt: Array) -> Array:
        return ((learnt > 0) & (learnt < 1)).all(-1)

    @staticmethod
    def learnt(value: Array) -> Array:
        partial = []
        while value.shape[-1]:
            rest, last = lax.split(value, [value.shape[-1] - 1, 1], value.ndim - 1)
            value = (rest + last * rest[..., ::-1]) / (1 - last**2)
            partial.append(last)
        return (1 + jnp.concatenate(partial[::-1], -1)) / 2

    @staticmethod
    def natural(learnt: Array) -> Array:
        value = learnt[..., :0]
        for last in jnp.split(2 * learnt - 1, learnt.shape[-1], -1):
            value = jnp.concatenate([value - last * value[..., ::-1], last], -1)
        return value
