"""A diffuse start of which the first observations see some direction only faintly.

A fortnight of daily values determines six annual harmonics, but with errors of 1e15. A filter that passes
through such means keeps their rounding errors. This one filters given the flat sources δ, and fits δ on the
side by weighted Gram-Schmidt, so its estimates never feed back (de Jong, The diffuse Kalman filter, 1991).
It cannot skip steps, and loses a mode that decays unobserved, so it is not the usual way.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.loop import at
from jaxinf._core.maths import compensated_add, divide_or_zero
from jaxinf.gaussian import Gaussian
from jaxinf.gaussian.algebra import condition_in_loop
from jaxinf.kalman.model import (
    Moment,
    Problem,
    in_force,
    mean_given,
    split_by_time,
    unless_padding,
    up_to_last,
)
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.gram_schmidt import triangularize_in_loop
from jaxinf.linalg.matrix import apply, invert_unit_lower, padded, product


class Refit(NamedTuple):
    """What the filter with δ on the side found."""

    log_likelihood: Array
    start: Gaussian  # in factored form; see `refit`
    moments: Any  # the filtered means and covariances, if asked for. They hold once δ is determined


def refit(problem: Problem, observed: Array, moments: bool) -> Refit:
    """Filter a problem whose covariances are factors, and whose flat sources are determined or zero.

    The backward passes need a proper start. They get the posterior of δ, widened. That leaves the means
    exact, and is so wide that its weight in a covariance is below the rounding error of those passes.
    """
    flat, initial = problem.flat, problem.model.initial
    assert flat is not None
    (n, count), dtype = flat.shape, flat.dtype
    constant, by_step = split_by_time(problem, None if moments else up_to_last(observed))

    def step(carried: Any, now: tuple[Moment, Array]) -> tuple[Any, Any]:
        (means, predicted, fit, total), (moment, seen) = carried, now
        transition, emission = in_force(constant, moment)
        update, filtered = condition_in_loop(predicted, emission.matrix, emission.cov, seen)
        # The columns are the responses to δ, and then the value at δ = 0.
        residual = moment.observation - mean_given(emission, means[:, -1], moment.inputs)
        residuals = jnp.column_stack([-product(emission.matrix, means[:, :-1]), residual])
        innovations = product(update.decorrelate, jnp.where(seen[:, None], residuals, 0))
        means += product(update.gain, innovations)
        fit, misfit = triangularize_in_loop(
            fit.plus(Factor(innovations.T, update.precisions)), jnp.zeros(count, dtype)
        )
        normalizers = jnp.log(jnp.where(update.precisions != 0, update.precisions / math.tau, 1))
        total = compensated_add(total[0], total[1], (normalizers.sum() - misfit.diagonal()[0]) / 2)

        found = None
        if moments:
            shift, spread = _posterior(fit, means[:, :-1])
            found = means[:, -1] + shift, filtered.plus(spread).cov()
        later = (
            product(transition.matrix, means[:, :-1]),
            mean_given(transition, means[:, -1], moment.next_inputs),
        )
        means, loadings = (
            unless_padding(moment, x)
            for x in (jnp.column_stack(later), product(transition.matrix, filtered.loadings))
        )
        return (means, Factor(loadings, filtered.variances).plus(transition.cov), fit, total), found

    # Noise along a flat direction changes nothing, and with some no sensor is an exact constraint on δ.
    own = apply(flat.T**2, in_force(constant, at(by_step, 0))[0].cov.diagonal())
    exact = jnp.any(jax.tree.leaves(problem.model.emission.cov)[1] == 0)
    noise = Factor(
        padded(flat, (0, 0), (0, n - count)), padded(jnp.where(exact & (own == 0), 1, own), (0, n - count))
    )
    nothing, zero = (
        Factor(jnp.eye(count + 1, count, dtype=dtype), jnp.zeros(count, dtype)),
        jnp.zeros((), dtype),
    )
    first = jnp.column_stack([flat, initial.mean]), initial.cov.plus(noise), nothing, (zero, zero)
    (_, _, fit, (total, _)), found = lax.scan(step, first, (by_step, observed))

    volumes = jnp.log(jnp.where(fit.variances != 0, fit.variances / math.tau, 1))
    shift, spread = _posterior(fit, flat)
    wide = Factor(spread.loadings, spread.variances / float(jnp.finfo(dtype).eps) ** (2 / 3))
    start = Gaussian(
        initial.mean + shift, triangularize_in_loop(initial.cov.plus(wide), jnp.zeros(n, dtype))[0]
    )
    return Refit(total - volumes.sum() / 2, start, found)


def restarted(problem: Problem, start: Gaussian, faint: Array) -> Problem:
    """The problem with this start, and with no flat sources if they are seen faintly."""
    assert problem.flat is not None
    model = dataclasses.replace(problem.model, initial=start)
    return problem._replace(model=model, flat=jnp.where(faint, 0, problem.flat))


def _posterior(fit: Factor, loadings: Array) -> tuple[Array, Factor]:
    """The mean and the factor of loadings δ, from the triangular factor of the normal equations."""
    spread = product(loadings, invert_unit_lower(fit.loadings[:-1]).T)
    return -apply(spread, fit.loadings[-1]), Factor(spread, divide_or_zero(1, fit.variances))
