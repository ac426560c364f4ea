"""The step along a whole series, keeping from each only what a `Reading` takes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.kernel import tuned
from jaxinf._core.maths import select
from jaxinf._core.members import rarely
from jaxinf._core.status import first_failure
from jaxinf._core.sweep import LARGEST_BLOCK_BYTES, Recursion, Schedule, sweep
from jaxinf.gaussian import LinearGaussian
from jaxinf.kalman.faint import unless_sound
from jaxinf.kalman.model import (
    Moment,
    Problem,
    data_checks,
    in_force,
    is_varying,
    shaping_covariances,
    split_by_time,
)
from jaxinf.kalman.start import flat_coordinates
from jaxinf.kalman.stepwise.beside import Beside
from jaxinf.kalman.stepwise.joint import Look, Move
from jaxinf.kalman.stepwise.means import Means, Surprise, corrected, first_means, moved, verdict
from jaxinf.kalman.stepwise.revision import Revision, fits_one_kernel, revise
from jaxinf.kalman.stepwise.spread import Noise, Spread, first_spread, with_factors, with_noises
from jaxinf.kalman.stepwise.twin import sharpness
from jaxinf.kalman.survey import Survey, may_be_faint, survey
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
    doubtful: Problem | None  # with factors and flat sources, if it may see those faintly


class Followed(NamedTuple):
    """The end of a series, with the means already moved on, and the readings of its steps."""

    pending: Pending
    means: Means
    of_covariances: Any
    of_means: Any
    faint_until: Array  # after a faint start, the step that determined it; otherwise −1


def series_of(problem: Problem, lag: int = 0) -> tuple[Series, Array]:
    """A posed problem as a series, and the status of its arguments."""
    model, checks = with_noises(problem.model, problem.inputs)
    mean = model.initial.mean
    spread = first_spread(model.initial.cov, flat_coordinates(problem.model.initial, len(mean)), lag)
    stay = Move(identity_like(spread.slack), Noise.none(len(mean), mean.dtype))
    keys = None if any(map(is_varying, shaping_covariances(model))) else jnp.isnan(problem.observations)
    start = Pending(spread, stay), first_means(mean, lag)
    factored = problem._replace(model=with_factors(model), flat=spread.flat)
    doubtful = factored if may_be_faint(factored) else None
    series = Series(*split_by_time(problem._replace(model=model)), start, keys, doubtful)
    return series, first_failure(checks + data_checks(problem.observations, problem.inputs))


def follow(reading: Reading, differentiable: bool, series: Series, status: Array) -> tuple[Followed, Array]:
    """Filter a series. Returns the status too, given that of the arguments."""
    plain = functools.partial(_swept, reading, differentiable, Schedule())
    doubtful, series, is_sound = series.doubtful, series._replace(doubtful=None), jnp.bool(True)
    if differentiable:
        followed = plain(series)
    else:
        spread, m = series.start[0].spread, series.moments.observation.shape[1]
        # XLA shares the work on a larger array among threads, which a kernel cannot do.
        rows = m + len(spread.slack) * (1 + spread.lag())
        light = rows * max(m, len(spread.slack)) * spread.slack.dtype.itemsize <= LARGEST_BLOCK_BYTES
        schedule = Schedule(blocks=True, dear_kernel=light and fits_one_kernel(spread, m), cheap_kernel=light)
        followed = tuned(plain, functools.partial(_swept, reading, False, schedule))(series)
        if doubtful is not None:
            found = survey(doubtful, ~jnp.isnan(doubtful.observations), False)
            again = functools.partial(_again, reading, series, doubtful, found, followed)
            followed, is_sound = rarely(found.faint, again, (followed, is_sound))
    return followed, unless_sound(verdict(status, followed.pending.spread, followed.means), is_sound)


def _again(
    reading: Reading, series: Series, problem: Problem, found: Survey, usual: Followed
) -> tuple[Followed, Array]:
    """Follow a series whose start is seen faintly, and say whether its fit is sound.

    Each step is read from a belief that is made afresh, so none inherits the rounding of a wild one.
    """

    def step(carried: tuple[Beside, Pending, Means], moment: Moment) -> tuple[Any, Any]:
        (beside, pending, means), (transition, emission) = carried, in_force(series.constant, moment)
        _, revision, of_covariances = _prepare(reading, False, series.constant, pending, moment, None)
        of_means = _advance(reading, series.constant, revision, means, moment)[1]
        read = beside.fit.is_complete(), (of_covariances, of_means)
        beside = beside.after(pending.move, emission, moment.observation, moment.inputs)
        spread, means = beside.integrated(usual.means)
        value, means = (moved(each, transition, moment.next_inputs) for each in (beside.value, means))
        pending = Pending(spread, Move(transition.matrix, transition.cov))
        return (beside._replace(value=value), pending, means), read

    first = Beside.first(problem._replace(flat=found.seen), found.unseen, series.start[0].spread.lag())
    (beside, pending, means), (complete, read) = lax.scan(step, (first, *series.start), series.moments)
    later = jnp.arange(len(series.moments.observation), dtype=jnp.int32) > found.determined_at
    of_covariances, of_means = jax.vmap(select)(
        later & complete, read, (usual.of_covariances, usual.of_means)
    )
    return Followed(pending, means, of_covariances, of_means, found.determined_at), beside.fit.is_sound()


def _swept(reading: Reading, differentiable: bool, schedule: Schedule, series: Series) -> Followed:
    parts = functools.partial(_prepare, reading, differentiable), functools.partial(_advance, reading)
    constant, moments, start, keys, _ = series
    swept = sweep(Recursion(*parts, _unchanged), schedule, constant, start, moments, keys)
    return Followed(swept.state, swept.carry, swept.kept.by_step(), swept.outputs, jnp.int32(-1))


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
