"""The step along a whole series, keeping from each only what a `Reading` takes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.arguments import as_mask, expect_series
from jaxinf._core.kernel import tuned
from jaxinf._core.status import Check, first_failure, refuse_invalid
from jaxinf._core.sweep import LARGEST_BLOCK_BYTES, Recursion, Schedule, sweep
from jaxinf.gaussian import LinearGaussian
from jaxinf.kalman.inference import _arguments
from jaxinf.kalman.model import (
    LinearGaussianSSM,
    Moment,
    Problem,
    data_checks,
    factorized,
    in_force,
    is_varying,
    shaping_covariances,
    split_by_time,
)
from jaxinf.kalman.shapes import as_arrays
from jaxinf.kalman.start import flat_coordinates
from jaxinf.kalman.stepwise.joint import Look, Move
from jaxinf.kalman.stepwise.means import Means, Surprise, corrected, first_means, moved, verdict
from jaxinf.kalman.stepwise.revision import Revision, fits_one_kernel, revise
from jaxinf.kalman.stepwise.spread import Noise, Spread, first_spread, with_noises
from jaxinf.kalman.stepwise.twin import sharpness
from jaxinf.linalg.factor import rounding_level, same_to_rounding
from jaxinf.linalg.matrix import diagonal, identity_like


class Pending(NamedTuple):
    """The covariance recursion's state: a filtered spread, and the move that is still to be made from it."""

    spread: Spread
    move: Move


class View(NamedTuple):
    """The covariances of one step."""

    before: Pending
    emission: LinearGaussian
    after: Spread
    sharpness: Array | None


class Reading(NamedTuple):
    """What to keep of each step."""

    of_covariances: Callable[[View], Any] = lambda _: None
    of_means: Callable[[Means, Surprise], Any] = lambda *_: None


class Series(NamedTuple):
    """A problem that is ready to follow."""

    constant: Any
    moments: Moment
    start: tuple[Pending, Means]
    keys: Array | None  # equal at neighbouring steps only if their covariances take the same step


class Followed(NamedTuple):
    """The end of a series, with the means already moved on, and the readings of its steps."""

    pending: Pending
    means: Means
    of_covariances: Any
    of_means: Any


def converted(model: LinearGaussianSSM, observations: Any, inputs: Any, mask: Any) -> tuple[Any, ...]:
    """A verb's arguments as arrays. This runs outside jit."""
    model, data = as_arrays(model, observations=observations, inputs=inputs)
    expect_series(data["observations"])
    return model, data["observations"], data["inputs"], as_mask(mask, data["observations"])


def posed(*arguments: Any) -> Problem:
    """The problem of the `converted` arguments, with its start as it was given."""
    return Problem(*_arguments(*arguments))


def checks_of(problem: Problem) -> list[Check]:
    """The checks on all values of a posed problem."""
    return factorized(problem.model, problem.inputs)[1] + data_checks(problem.observations, problem.inputs)


def call(function: Callable[..., Any], *given: Any, pose: Callable[..., Problem] = posed) -> Any:
    """Call a jitted function of (model, observations, inputs, mask), and refuse invalid values."""
    arguments = converted(*given)
    result = function(*arguments)
    refuse_invalid(result, result.status, lambda: checks_of(pose(*arguments)))
    return result


def series_of(problem: Problem, lag: int = 0) -> tuple[Series, Array]:
    """A posed problem as a series, and the status of its arguments."""
    model, checks = with_noises(problem.model, problem.inputs)
    mean = model.initial.mean
    spread = first_spread(model.initial.cov, flat_coordinates(problem.model.initial, len(mean)), lag)
    stay = Move(identity_like(spread.slack), Noise.none(len(mean), mean.dtype))
    keys = None if any(map(is_varying, shaping_covariances(model))) else jnp.isnan(problem.observations)
    start = Pending(spread, stay), first_means(mean, lag)
    series = Series(*split_by_time(problem._replace(model=model)), start, keys)
    return series, first_failure(checks + data_checks(problem.observations, problem.inputs))


def follow(reading: Reading, differentiable: bool, series: Series, status: Array) -> tuple[Followed, Array]:
    """Filter a series. Returns the status too, given that of the arguments."""
    plain = functools.partial(_swept, reading, differentiable, Schedule())
    if differentiable:
        followed = plain(series)
    else:
        spread, m = series.start[0].spread, series.moments.observation.shape[1]
        # XLA shares the work on a larger array among threads, which a kernel cannot do.
        rows = m + len(spread.slack) * (1 + spread.lag())
        light = rows * max(m, len(spread.slack)) * spread.slack.dtype.itemsize <= LARGEST_BLOCK_BYTES
        schedule = Schedule(blocks=True, dear_kernel=light and fits_one_kernel(spread, m), cheap_kernel=light)
        followed = tuned(plain, functools.partial(_swept, reading, False, schedule))(series)
    return followed, verdict(status, followed.pending.spread, followed.means)


def _swept(reading: Reading, differentiable: bool, schedule: Schedule, series: Series) -> Followed:
    parts = functools.partial(_prepare, reading, differentiable), functools.partial(_advance, reading)
    constant, moments, start, keys = series
    swept = sweep(Recursion(*parts, _unchanged), schedule, constant, start, moments, keys)
    return Followed(swept.state, swept.carry, swept.kept.by_step(), swept.outputs)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _prepare(
    reading: Reading, differentiable: bool, constant: Any, pending: Pending, moment: Moment, _: None
) -> tuple[Pending, Any, Any]:
    transition, emission = in_force(constant, moment)
    sharp = None
    if differentiable:
        sharp = sharpness(transition.matrix, transition.cov.matrix, emission.matrix, emission.cov.matrix)
    look = Look(emission.matrix, emission.cov, ~jnp.isnan(moment.observation))
    spread, revision = revise(*pending, look, sharp)
    kept = reading.of_covariances(View(pending, emission, spread, sharp))
    return Pending(spread, Move(transition.matrix, transition.cov)), revision, kept


@functools.partial(jax.jit, static_argnums=0)
def _advance(
    reading: Reading, constant: Any, revision: Revision, means: Means, moment: Moment
) -> tuple[Means, Any]:
    transition, emission = in_force(constant, moment)
    means, surprise = corrected(means, revision, emission, moment.observation, moment.inputs)
    return moved(means, transition, moment.next_inputs), reading.of_means(means, surprise)


def _unchanged(earlier: Pending, later: Pending) -> Array:
    a, b = earlier.spread, later.spread
    same = same_to_rounding(a.factor, b.factor)
    if a.flat is not None:
        same &= jnp.all(a.flat == b.flat)
    if a.lagged is not None and b.lagged is not None:
        # The loadings of an earlier state settle only `lag` steps after the factor does.
        deviations = jnp.sqrt(a.factor.variances)[None, None]
        variances = jax.vmap(diagonal)(a.lagged.cov) + ((a.lagged.loadings * deviations) ** 2).sum(2)
        roots, level = jnp.sqrt(variances), rounding_level(variances.dtype)
        moves = jnp.abs(a.lagged.loadings - b.lagged.loadings) * deviations > level * roots[..., None]
        moves |= jnp.abs(a.lagged.cov - b.lagged.cov) > level * roots[..., None] * roots[:, None]
        same &= ~jnp.any(moves)
        if a.lagged.flat is not None:
            same &= jnp.all(a.lagged.flat == b.lagged.flat)
    return same
