"""A law at many points at once.

Under `vmap`, the small products of a Gaussian law become reductions over a short axis, which a CPU does ten
times as slowly as one product of matrices.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.maths import einsum, sqrt_or_zero
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.gram_schmidt import triangularize_in_loop
from jaxinf.linalg.matrix import SMALL
from jaxinf.particle import draws
from jaxinf.particle.moments import is_curved
from jaxinf.particle.widening import Probe
from jaxinf.statespace.laws import DensityLaw, GaussianLaw, Law
from jaxinf.statespace.points import moved, step_between

# Up to this many terms, a product that fuses with its neighbours beats a library call.
_MOST_WRITTEN_OUT = 4


def has_density(law: Law) -> bool:
    """Whether a log-density was given. That of a singular Gaussian is NaN."""
    return not isinstance(law, DensityLaw) or law.terms is not None


def means_of(law: GaussianLaw, given: Any, inputs: Array | None, count: int) -> Any:
    """The mean for each of `count` states."""
    if not law.is_linear:
        return jax.vmap(law.mean, (0, None), axis_size=count)(given, inputs)
    origin = jnp.zeros(given.shape[1:], law.noise.matrix.dtype)
    return (
        _times(jax.jacfwd(law.mean)(origin, inputs), given.astype(origin.dtype))
        + law.mean(origin, inputs)[None]
    )


def drawn(
    seed: Array, count: int, law: Law, given: Any, inputs: Array | None, probe: Probe | None = None
) -> Any:
    """One draw for each of `count` states."""
    if not isinstance(law, GaussianLaw):
        return jax.vmap(law.sample, (0, 0, None))(draws.keys(seed, count), given, inputs)
    loadings, variances = law.noise.factor
    normals = draws.normals(seed, (len(variances), count), variances.dtype).T  # long rows fill the vectors
    steps = _times(loadings * sqrt_or_zero(variances)[None], normals)
    if probe is not None:
        steps += _times(probe.loadings(law.noise), draws.normals(~seed, normals.shape, normals.dtype))
    return jax.vmap(moved)(means_of(law, given, inputs, count), steps)


def log_likelihoods(law: Law, value: Any, states: Any, inputs: Array | None, observed: Array) -> Array:
    """The log-density of one observation given each state."""
    if not isinstance(law, GaussianLaw):
        return jax.vmap(lambda state: law.log_density(value, state, inputs, observed))(states)
    means = means_of(law, states, inputs, _count(states))
    return _of_errors(law, jax.vmap(step_between, (0, None))(means, value), observed)


def log_densities(law: Law, values: Any, given: Any, inputs: Array | None) -> Array:
    """Of each value given its own state.

    On a manifold it is per volume of steps from the value, so that two laws can be compared there.
    """
    if not isinstance(law, GaussianLaw):
        return jax.vmap(law.log_density, (0, 0, None))(values, given, inputs)
    means = means_of(law, given, inputs, _count(values))
    errors = jax.vmap(step_between)(means, values)
    zeros = jnp.zeros_like(errors[0])

    def log_volume(mean: Any, value: Any) -> Array:
        jacobian = jax.jacfwd(lambda step: step_between(mean, moved(value, step)))(zeros)
        return jnp.log(triangularize_in_loop(Factor(jacobian, zeros + 1), zeros)[0].variances).sum() / 2

    densities = _of_errors(law, errors, jnp.ones(len(zeros), bool))
    return densities + jax.vmap(log_volume)(means, values) if is_curved(values) else densities


def _count(stack: Any) -> int:
    return len(jax.tree.leaves(stack)[0])


def _times(matrix: Array, rows: Array) -> Array:
    if matrix.shape[1] > _MOST_WRITTEN_OUT:
        return einsum("nk,ik->ni", rows, matrix)
    return functools.reduce(jnp.add, (rows[:, k, None] * matrix[None, :, k] for k in range(matrix.shape[1])))


def _of_errors(law: GaussianLaw, errors: Array, observed: Array) -> Array:
    whitener, log_normalizer = law.whitening(observed)
    squares = _times(whitener, jnp.where(observed[None], errors, 0)) ** 2
    total = (
        squares.sum(1) if len(observed) > SMALL else functools.reduce(jnp.add, jnp.unstack(squares, axis=1))
    )
    return -(log_normalizer + total) / 2
