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
from jaxinf._core.status import Status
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
from jaxinf.linalg.matrix import apply, identity_like, invert_unit_lower, padded, product

# Rounding may move an estimate by about this share of its standard deviation.
MOST_ERROR = 1 / 256


class Fit(NamedTuple):
    """Least squares for δ, on the innovations so far."""

    normal: Factor  # the triangular factor of the normal equations, above a row for their right-hand side
    total: Array  # the log-likelihood at the best δ
    error: Array
    unused: Array  # the sources whose loadings are zero

    @classmethod
    def empty(cls, flat: Array) -> "Fit":
        """Before any observation, for sources with these loadings."""
        count, zero = flat.shape[1], jnp.zeros((), flat.dtype)
        normal = Factor(jnp.eye(count + 1, count, dtype=flat.dtype), jnp.zeros(count, flat.dtype))
        return cls(normal, zero, zero, (flat == 0).all(0))

    def given(self, innovations: Array, precisions: Array, log_normalizer: Array) -> "Fit":
        """After more innovations, whose columns are the responses to δ and then the value at δ = 0."""
        rows = self.normal.plus(Factor(innovations.T, precisions))
        normal, misfit = triangularize_in_loop(rows, jnp.zeros_like(self.normal.variances))
        term = log_normalizer - misfit.diagonal()[0] / 2
        return Fit(normal, *compensated_add(self.total, self.error, term), self.unused)

    def posterior(self, loadings: Array) -> tuple[Array, Factor]:
        """The mean and the factor of loadings δ."""
        lower, precisions = self.normal
        spread = product(loadings, invert_unit_lower(lower[:-1]).T)
        return -apply(spread, lower[-1]), Factor(spread, divide_or_zero(1, precisions))

    def log_likelihood(self) -> Array:
        """With δ integrated out."""
        precisions = self.normal.variances
        return self.total - jnp.log(jnp.where(precisions != 0, precisions / math.tau, 1)).sum() / 2

    def is_complete(self) -> Array:
        """Whether every source has a precision. Rounding can cancel a faint one exactly."""
        return jnp.all(self.unused | (self.normal.variances != 0))

    def is_sound(self) -> Array:
        """Whether rounding leaves digits of δ. It grows by the root of the variance inflation factors."""
        variances = self.posterior(identity_like(self.normal.loadings[:-1]))[1].diagonal()
        most = (MOST_ERROR / float(jnp.finfo(variances.dtype).eps)) ** 2
        return self.is_complete() & jnp.all(variances * self.normal.diagonal()[:-1] <= most)


class Refit(NamedTuple):
    """What the filter with δ on the side found."""

    log_likelihood: Array
    is_sound: Array
    start: Gaussian  # in factored form; see `refit`
    moments: Any  # if asked for: whether each step's fit is complete, and its filtered mean and covariance


def refit(problem: Problem, observed: Array, moments: bool) -> Refit:
    """Filter a problem whose covariances are factors, and whose flat sources are determined or zero.

    The backward passes need a proper start. They get the posterior of δ, widened. That leaves the means
    exact, and is so wide that its weight in a covariance is below the rounding error of those passes.
    """
    flat, initial = problem.flat, problem.model.initial
    assert flat is not None
    n, dtype = len(flat), flat.dtype
    constant, by_step = split_by_time(problem, None if moments else up_to_last(observed))

    def step(carried: Any, now: tuple[Moment, Array]) -> tuple[Any, Any]:
        (means, predicted, fit), (moment, seen) = carried, now
        transition, emission = in_force(constant, moment)
        update, filtered = condition_in_loop(predicted, emission.matrix, emission.cov, seen)
        # The columns are the responses to δ, and then the value at δ = 0.
        residual = moment.observation - mean_given(emission, means[:, -1], moment.inputs)
        residuals = jnp.column_stack([-product(emission.matrix, means[:, :-1]), residual])
        innovations = product(update.decorrelate, jnp.where(seen[:, None], residuals, 0))
        means += product(update.gain, innovations)
        normalizers = jnp.log(jnp.where(update.precisions != 0, update.precisions / math.tau, 1))
        fit = fit.given(innovations, update.precisions, normalizers.sum() / 2)

        found = None
        if moments:
            shift, spread = fit.posterior(means[:, :-1])
            found = fit.is_complete(), (means[:, -1] + shift, filtered.plus(spread).cov())
        later = (
            product(transition.matrix, means[:, :-1]),
            mean_given(transition, means[:, -1], moment.next_inputs),
        )
        means, loadings = (
            unless_padding(moment, x)
            for x in (jnp.column_stack(later), product(transition.matrix, filtered.loadings))
        )
        return (means, Factor(loadings, filtered.variances).plus(transition.cov), fit), found

    first = jnp.column_stack([flat, initial.mean]), given_sources(problem), Fit.empty(flat)
    (_, _, fit), found = lax.scan(step, first, (by_step, observed))

    shift, spread = fit.posterior(flat)
    wide = Factor(spread.loadings, spread.variances / float(jnp.finfo(dtype).eps) ** (2 / 3))
    start = Gaussian(
        initial.mean + shift, triangularize_in_loop(initial.cov.plus(wide), jnp.zeros(n, dtype))[0]
    )
    return Refit(fit.log_likelihood(), fit.is_sound(), start, found)


def given_sources(problem: Problem) -> Factor:
    """The factor of x[0] given δ, with 2 n sources.

    Noise along a flat direction changes nothing, and with some no sensor is an exact constraint on δ.
    """
    flat, (constant, by_step) = problem.flat, split_by_time(problem)
    assert flat is not None
    own = apply(flat.T**2, in_force(constant, at(by_step, 0))[0].cov.diagonal())
    exact, spare = jnp.any(jax.tree.leaves(problem.model.emission.cov)[1] == 0), (0, len(flat) - len(own))
    noise = Factor(padded(flat, (0, 0), spare), padded(jnp.where(exact & (own == 0), 1, own), spare))
    return problem.model.initial.cov.plus(noise)


def unless_sound(status: Array, is_sound: Array) -> Array:
    """The status so far, or else `FAINT_START`."""
    return jnp.where((status == Status.SUCCESS.value) & ~is_sound, Status.FAINT_START.value, status)


def restarted(problem: Problem, start: Gaussian, faint: Array) -> Problem:
    """The problem with this start, and with no flat sources if they are seen faintly."""
    assert problem.flat is not None
    model = dataclasses.replace(problem.model, initial=start)
    return problem._replace(model=model, flat=jnp.where(faint, 0, problem.flat))
