"""The derivative in a direction that gives a singular Gaussian new room, where no particle goes.

By Price's theorem a change C of a covariance changes an expectation by tr(C H) / 2, where H is its Hessian in
the mean. So each particle is pushed by a z + C z, with z standard normal, and the derivative is half the
mixed one in the number a and in C. C is the part of the change that the covariance's factor does not follow.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.maths import einsum, sqrt_or_zero
from jaxinf.kalman.stepwise.spread import Noise, change
from jaxinf.particle.moments import moments_of
from jaxinf.particle.series import floats_of, with_derivatives_of


class Probe(NamedTuple):
    """The push on the draws of one law."""

    amount: Array  # zero
    scales: Array  # of each coordinate, so that the variance does not depend on units

    def loadings(self, noise: Noise) -> Array:
        """The matrix by which standard normals push. Its value is zero."""
        loadings = jnp.diag(self.amount * self.scales) + change(noise.matrix) / self.scales[None]
        return jnp.where(is_singular(noise), loadings, 0)


def is_singular(noise: Noise) -> Array:
    """Whether it has no density, at any step."""
    return (noise.factor.variances <= 0).any()


def noises_in(tree: Any) -> list[Noise]:
    """The covariances of the Gaussian laws in a pytree."""
    return [node for node in jax.tree.leaves(tree, is_leaf=_is_noise) if _is_noise(node)]


def with_widening(
    result: Any, run: Callable[[Any, Probe], Any], arguments: Any, noises: list[Noise], particles: Any
) -> Any:
    """The result of `run`, with what it lacks of the derivative in `noises`, which are in `arguments`."""
    count, dtype = len(jax.tree.leaves(particles)[0]), noises[0].matrix.dtype
    spreads = sqrt_or_zero(jnp.diag(moments_of(particles, jnp.full(count, 1 / count, dtype))[1]))
    scales = jnp.where(jnp.isfinite(spreads) & (spreads > 0), spreads, 1)

    def slopes(arguments: Any) -> list[Array]:
        def probed(amount: Array) -> list[Array]:
            return floats_of(run(arguments, Probe(amount, scales)))

        return jax.jvp(probed, (jnp.zeros((), dtype),), (jnp.full((), 0.5, dtype),))[1]

    is_needed = jnp.stack([is_singular(noise) for noise in noises]).any()
    return with_derivatives_of(
        slopes, jax.tree.map(_unfollowed, arguments, is_leaf=_is_noise), is_needed, result
    )


def _is_noise(node: Any) -> bool:
    return isinstance(node, Noise) and node.matrix is not None


def _unfollowed(node: Any) -> Any:
    """A constant, except that a covariance's matrix keeps the derivative that its factor lacks."""
    still = lax.stop_gradient(node)
    if not _is_noise(node):
        return still
    loadings, variances = node.factor
    root = loadings * sqrt_or_zero(variances)[..., None, :]
    return still._replace(
        matrix=still.matrix + change(node.matrix - einsum("...ik,...jk->...ij", root, root))
    )
