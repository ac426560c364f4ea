"""Weighted Gaussians side by side on a last axis of lanes: their Kalman step, and their collapse.

A conditional here is a `LinearGaussian` whose arrays have the same lanes, and whose `cov` is a `Cov`.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxinf.gaussian import LinearGaussian
from jaxinf.gaussian.algebra import Update
from jaxinf.switching.covariances import Cov
from jaxinf.switching.weights import Weights


class Hypotheses(NamedTuple):
    """A mixture of Gaussians."""

    weights: Weights
    mean: Float[Array, "state lanes"]
    cov: Cov

    @property
    def lanes(self) -> int:
        return self.mean.shape[-1]

    def moved(self, transition: LinearGaussian, inputs: Array | None) -> "Hypotheses":
        """One step later. The factors grow wider, until `seen` or `narrowed`."""
        cov = self.cov.mapped(transition.matrix).plus(transition.cov)
        return Hypotheses(self.weights, mean_in_lanes(transition, self.mean, inputs), cov)

    def seen(self, emission: LinearGaussian, observation: Array, inputs: Array | None) -> "Hypotheses":
        """Given an observation with NaN in its gaps. The weights are multiplied by its density."""
        observed = jnp.broadcast_to(~jnp.isnan(observation)[:, None], (len(observation), self.lanes))
        value = jnp.where(observed, observation[:, None], 0)
        update, cov = self.cov.conditioned(emission.matrix, emission.cov, observed)
        error = jnp.where(observed, value - mean_in_lanes(emission, self.mean, inputs), 0)
        innovation = times(update.decorrelate, error)
        weights = self.weights.scaled(log_density(update, innovation))

        # A coordinate that a hypothesis determines either refutes it, or outweighs any density.
        determined = observed & (update.precisions == 0)
        sizes = times(jnp.abs(emission.matrix), jnp.abs(self.mean)) + jnp.abs(value)
        allowed = math.sqrt(jnp.finfo(value.dtype).eps) * times(jnp.abs(update.decorrelate), sizes)
        refuted = determined & (jnp.abs(innovation) > allowed)
        count = jnp.where(refuted, -len(value), determined.astype(jnp.int32)).sum(0, dtype=jnp.int32)
        weights = weights.only(count >= jnp.where(weights.order == 0, jnp.maximum(count, 0), 0).max())
        return Hypotheses(weights, self.mean + times(update.gain, innovation), cov)

    def collapsed(self, weights: Weights) -> tuple["Hypotheses", Weights]:
        """For each column of `weights`, the Gaussian with the moments of that mixture; and the shares in it.

        The weights have shape (members, groups). The lanes are the members, or else all pairs row by row.
        """
        total, shares = weights.shared()
        probs = shares.probs()
        mean, cov = jax.tree.map(
            lambda leaf: leaf.reshape(*leaf.shape[:-1], len(probs), self.lanes // len(probs)),
            (self.mean, self.cov),
        )
        # Measured from the heaviest member, a coordinate that all agree on gets no variance from rounding.
        heaviest = probs == probs.max(0, keepdims=True)
        origin = lax.stop_gradient(jnp.where(heaviest[None], mean, -jnp.inf).max(1))
        gaps = mean - origin[:, None]
        shift = (gaps * probs[None]).sum(1)
        return Hypotheses(total, origin + shift, cov.pooled(probs, gaps - shift[:, None])), shares

    def narrowed(self, sharpness: Array | None) -> "Hypotheses":
        """The same with square factors, as a loop carries them."""
        return self._replace(cov=self.cov.narrowed(sharpness))

    def within_range(self) -> tuple["Hypotheses", Array]:
        """Without those that are about to overflow, and whether any of these had weight."""
        limits = jnp.finfo(self.mean.dtype)
        ceiling = limits.max * limits.eps
        kept = ((self.cov.factor.diagonal() < ceiling) & (jnp.abs(self.mean) < math.sqrt(ceiling) * 256)).all(
            0
        )
        mean, cov = zero_unless(kept, (self.mean, self.cov))
        return Hypotheses(self.weights.only(kept), mean, cov), jnp.any(~kept & (self.weights.probs() != 0))

    def moments(self) -> "Moments":
        """As plain arrays."""
        return Moments.of(self.weights.probs(), self.mean, self.cov.matrix())


class Moments(NamedTuple):
    """The moments of a mixture, and of each part along a first axis."""

    probs: Array
    mean: Array
    cov: Array
    means: Array
    covs: Array

    @classmethod
    def of(cls, probs: Array, means: Array, covs: Array) -> "Moments":
        """From parts that lie along the last axis."""
        mean = (means * probs[None]).sum(1)
        gaps = means - mean[:, None]
        # Weighted first, since the square of a gap may overflow where it has no weight.
        cov = (covs * probs[None, None] + (gaps * probs[None])[:, None] * gaps[None]).sum(2)
        return cls(probs, mean, cov / 2 + cov.T / 2, means.T, jnp.moveaxis(covs, -1, 0))


def times(matrix: Float[Array, "rows inner lanes"], vector: Float[Array, "inner lanes"]) -> Array:
    """A x in each lane, in a form that XLA may fuse with its neighbours."""
    return (matrix * vector[None]).sum(1)


def mean_in_lanes(conditional: LinearGaussian, state: Array, inputs: Array | None) -> Array:
    """matrix x + bias + input_matrix u, where all lanes have the same inputs."""
    mean = times(conditional.matrix, state)
    if conditional.bias is not None:
        mean += conditional.bias
    if conditional.input_matrix is not None and inputs is not None:
        mean += times(conditional.input_matrix, inputs[:, None])
    return mean


def log_density(update: Update, innovation: Array) -> Array:
    """Of the coordinates that are neither missing nor determined."""
    normalizers = jnp.log(jnp.where(update.precisions != 0, update.precisions / math.tau, 1))
    return (normalizers - innovation * update.precisions * innovation).sum(0) / 2


def zero_unless(kept: Array, tree: Any) -> Any:
    """With zeros in the other lanes."""
    return jax.tree.map(lambda leaf: jnp.where(lax.expand_dims(kept, range(leaf.ndim - 1)), leaf, 0), tree)


def repeated(tree: Any, lanes: int) -> Any:
    """With that many lanes, in the order a a b b."""
    return jax.tree.map(lambda leaf: _spread(leaf[..., None], -1, lanes), tree)


def tiled(tree: Any, lanes: int) -> Any:
    """With that many lanes, in the order a b a b."""
    return jax.tree.map(lambda leaf: _spread(leaf[..., None, :], -2, lanes), tree)


def _spread(leaf: Array, axis: int, lanes: int) -> Array:
    shape = list(leaf.shape)
    shape[axis] = lanes // math.prod(shape[-2:])
    return jnp.broadcast_to(leaf, shape).reshape(*shape[:-2], lanes)
