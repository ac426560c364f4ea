"""The covariance of a belief: a factor for its value, and beside it what a factor cannot hold."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.maths import einsum
from jaxinf._core.status import Check
from jaxinf.gaussian import TimeVarying
from jaxinf.gaussian.flat import mapped, moved, with_infinities
from jaxinf.kalman.model import LinearGaussianSSM, factorized, is_varying
from jaxinf.kalman.start import flat_loadings, resolved
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.matrix import SMALL, product, symmetric_part


class Lagged(NamedTuple):
    """Earlier states, oldest first, in the terms of `Spread`. Each is its mean + loadings u + w + flat δ."""

    loadings: Float[Array, "lag state state"]
    cov: Float[Array, "lag state state"]  # of w
    slack: Float[Array, "lag state state"]  # Cov(w, s)
    flat: Float[Array, "lag state diffuse"] | None


class Spread(NamedTuple):
    """x = mean + loadings u + s + flat δ, with u as in `factor`, and a flat prior on δ.

    A factor is not a differentiable function of a singular covariance. So the filter keeps `slack`, the
    covariance of s, at zero, and lets it carry the derivatives that the loadings do not.
    """

    factor: Factor
    slack: Float[Array, "state state"]
    flat: Float[Array, "state diffuse"] | None
    lagged: Lagged | None = None

    def cov(self) -> Float[Array, "state state"]:
        """The covariance, with an infinite variance and no covariances for a coordinate that is diffuse."""
        return _with_infinities(self.factor.cov() + symmetric_part(self.slack), self.flat)

    def lag(self) -> int:
        """The number of earlier states."""
        return 0 if self.lagged is None else len(self.lagged.cov)

    def lagged_covs(self, lagged: Lagged) -> Float[Array, "lag state state"]:
        """The covariances of earlier states."""
        covs = stacked_covs(lagged.loadings, self.factor.variances) + lagged.cov
        return jax.vmap(_with_infinities)(covs, lagged.flat)

    def through(self, conditional: Any, is_transition: bool = False) -> "Spread":
        """The spread of what a conditional makes of x, only to be read: its noise goes into `slack`."""
        matrix = conditional.matrix
        slack = product(product(matrix, self.slack), matrix.T) + conditional.cov.matrix
        flat = None if self.flat is None else flat_through(matrix, self.flat, is_transition)
        return Spread(self.factor.mapped(matrix), slack, flat)

    def as_lagged(self) -> Lagged:
        """x itself, as one of the earlier states."""
        return Lagged(self.factor.loadings, self.slack, self.slack, self.flat)


class Noise(NamedTuple):
    """A covariance of the model twice: a factor for values, and the matrix for derivatives."""

    factor: Factor
    matrix: Array

    @classmethod
    def none(cls, size: int, dtype: np.dtype) -> "Noise":
        """A covariance of zero."""
        return cls(Factor(jnp.eye(size, dtype=dtype), jnp.zeros(size, dtype)), jnp.zeros((size, size), dtype))


def with_noises(model: LinearGaussianSSM, inputs: Array | None) -> tuple[LinearGaussianSSM, list[Check]]:
    """The model with a Gaussian start and a `Noise` in place of each covariance, and its checks."""

    def paired(part: Any, factored: Any) -> Any:
        if is_varying(part.cov):
            return dataclasses.replace(part, cov=TimeVarying(Noise(factored.cov.values, part.cov.values)))
        return dataclasses.replace(part, cov=Noise(factored.cov, part.cov))

    factored, checks = factorized(*lax.stop_gradient((model, inputs)))
    parts = resolved(model, inputs)[0], model.transition, model.emission
    return LinearGaussianSSM(*map(paired, parts, vars(factored).values())), checks


def with_factors(model: LinearGaussianSSM) -> LinearGaussianSSM:
    """A model from `with_noises`, with only the factor of each."""

    def is_noise(part: Any) -> bool:
        return isinstance(part, Noise)

    return jax.tree.map(lambda part: part.factor if is_noise(part) else part, model, is_leaf=is_noise)


def first_spread(cov: Noise, flat: np.ndarray, lag: int) -> Spread:
    """The spread of the first state, which also stands in for the `lag` states before it."""
    spread = Spread(cov.factor, change(symmetric_part(cov.matrix)), flat_loadings(flat, cov.matrix.dtype))
    return spread._replace(lagged=repeated(spread.as_lagged(), lag))


def repeated(tree: Any, lag: int) -> Any:
    """`lag` copies along a first axis, or None for none."""
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (lag, *leaf.shape)), tree) if lag else None


def shifted(earlier: Any, latest: Any) -> Any:
    """The earlier values without the oldest, and then the latest."""
    if earlier is None:
        return None
    return jax.tree.map(lambda old, new: jnp.concatenate([old[1:], new[None]]), earlier, latest)


def change(value: Array) -> Array:
    """Zero, with the derivatives of `value`."""
    return value - lax.stop_gradient(value)


def flat_through(matrix: Array, flat: Array, is_transition: bool) -> Array:
    """matrix @ flat, with zeros where the terms cancel. A zero keeps its derivatives."""
    values = (moved if is_transition else mapped)(*lax.stop_gradient((matrix, flat)))
    return values + change(product(matrix, flat))


def stacked_product(a: Float[Array, "lag state inner"], b: Float[Array, "#lag inner columns"]) -> Array:
    """A B for each earlier state. Written out, since a large reduction is slow and cannot be in a kernel."""
    if a.shape[1] > SMALL or a.shape[2] > 3 * SMALL:
        return einsum("lik,lkj->lij", a, b) if len(b) > 1 else einsum("lik,kj->lij", a, b[0])
    return functools.reduce(jnp.add, (a[:, :, k, None] * b[:, None, k] for k in range(a.shape[2])))


def stacked_covs(loadings: Float[Array, "lag state sources"], variances: Array) -> Array:
    """`Factor.cov` for each earlier state."""
    covs = stacked_product(loadings * variances[None, None], loadings.swapaxes(1, 2))
    return jnp.where(np.tri(covs.shape[1], dtype=bool)[None], covs, covs.swapaxes(1, 2))


def _with_infinities(cov: Array, flat: Array | None) -> Array:
    return cov if flat is None else with_infinities(cov, (flat != 0).any(1))
