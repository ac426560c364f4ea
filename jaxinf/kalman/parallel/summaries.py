"""The filtered covariance at the end of each lane, by an associative scan in factored form.

The elements are those of Särkkä and García-Fernández (IEEE Transactions on Automatic Control 66(1), 2021)
without their means. What a stretch's observations say of the state before it is held as n imagined sensors,
so a combination is an ordinary conditioning, and nothing is inverted or subtracted from a covariance.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.loop import at
from jaxinf._core.maths import divide_or_zero, select
from jaxinf.gaussian.algebra import Update, condition_in_loop
from jaxinf.kalman.forward import Spread
from jaxinf.kalman.model import Moment, in_force, unless_padding
from jaxinf.kalman.parallel.lanes import accumulated, lane, passed_on, repeated
from jaxinf.kalman.survey import sensor_noise
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.gram_schmidt import triangularize_in_loop
from jaxinf.linalg.matrix import apply, diagonal, identity_like, product, transposed


class Summary(NamedTuple):
    """Given the state x before a stretch, and its observations, the last state is response x + noise."""

    response: Array
    noise: Factor
    information: Factor  # about x: its loadings are the sensors' columns, and its variances their precisions


def guessed_starts(constant: Any, first: Spread, skipped: Array, xs: tuple[Moment, Array]) -> Spread:
    """The state in which each lane starts, if `first` is that of the lane after the `skipped` ones."""
    last, lanes = at(xs[0], len(xs[1]) - 1), xs[1].shape[-1]
    is_first = jnp.arange(lanes, dtype=jnp.int32) <= skipped

    def after(filtered: Factor) -> Spread:
        transition = in_force(constant, last)[0]
        ends = Spread(
            filtered, unless_padding(last, product(transition.matrix, filtered.loadings)), transition.cov
        )
        return select(is_first, repeated(first, lanes), passed_on(first, ends))

    # A known state, and the move that follows it.
    ones = identity_like(repeated(first.moved, lanes))
    known = after(Factor(ones, jnp.zeros_like(ones[0])))
    summaries = _summarized(constant, known, jnp.where(is_first, 0, known.moved), first, xs)
    rough = lane(summaries, jnp.minimum(skipped, lanes - 1))

    def combine(earlier: Summary, later: Summary) -> Summary:
        return _combine(select(_explodes(later) & earlier.response.any(), rough, earlier), later)

    return after(accumulated(combine, summaries).noise)


def _explodes(summary: Summary) -> Array:
    """Whether an unstable mode that no noise reaches has grown so far that a longer summary would be lost.

    The filter has forgotten that mode's start by the square of this growth, so any earlier belief will do.
    """
    response = summary.response
    growth = jnp.maximum(diagonal(response).sum() ** 2, jnp.abs((response * response.T).sum()))
    return growth > float(jnp.finfo(response.dtype).eps) ** -0.75


def _summarized(constant: Any, start: Spread, response: Array, first: Spread, xs: Any) -> Summary:
    """Filter each lane from a known state, and follow how its means depend on that state."""
    stand_in = _stand_in_precision(constant, at(xs[0], 0), first)

    def step(carried: Any, now: tuple[Moment, Array]) -> tuple[Any, Factor]:
        (predicted, response, _), (moment, observed) = carried, now
        transition, emission = in_force(constant, moment)
        update, filtered = condition_in_loop(predicted, emission.matrix, emission.cov, observed)
        innovations, response = responses(update, emission.matrix, response)
        moved, later = (
            unless_padding(moment, product(transition.matrix, x)) for x in (filtered.loadings, response)
        )
        precisions = jnp.where(observed & (update.precisions == 0), stand_in, update.precisions)
        predicted = Factor(moved, filtered.variances).plus(transition.cov)
        return (predicted, later, (response, filtered)), Factor(innovations, precisions)

    predicted = Factor(start.moved, start.filtered.variances).plus(start.noise)
    (*_, last), seen = lax.scan(step, (predicted, response, (response, start.filtered)), xs)
    rows, precisions = (lax.collapse(part, 0, 2) for part in seen)
    return Summary(*last, triangular(Factor(transposed(rows), precisions)))


def _stand_in_precision(constant: Any, moment: Moment, first: Spread) -> Array:
    """The precision that stands in for that of a sensor which the state before its stretch determines.

    A larger one would give weight to rounding errors. Like all of a guess, it is judged by the seams.
    """
    transition, emission = in_force(constant, moment)
    noise = sensor_noise(
        transition.matrix, transition.cov.diagonal(), emission.matrix, emission.cov.diagonal()
    )
    prior = Factor(first.moved, first.filtered.variances).diagonal()
    variances = jnp.where(noise > 0, noise**2, apply(emission.matrix**2, repeated(prior, noise.shape[-1])))
    return divide_or_zero(1, jnp.finfo(noise.dtype).eps * variances)


def _combine(earlier: Summary, later: Summary) -> Summary:
    sensors, precisions = transposed(later.information.loadings), later.information.variances
    noise = Factor(identity_like(sensors), divide_or_zero(1, precisions))
    update, between = condition_in_loop(earlier.noise, sensors, noise, precisions != 0)
    innovations, response = responses(update, sensors, earlier.response)
    both = (
        between.mapped(later.response).plus(later.noise),
        earlier.information.plus(Factor(transposed(innovations), update.precisions)),
    )
    # Side by side, they share their pivots' rounds.
    found = triangular(jax.tree.map(lambda *pair: jnp.stack(pair, -1), *both))
    return Summary(product(later.response, response), lane(found, 0), lane(found, 1))


def responses(update: Update, sensors: Array, response: Array) -> tuple[Array, Array]:
    """How the expected innovations and the filtered mean depend on x, given how the predicted mean does."""
    innovations = product(update.decorrelate, product(sensors, response))
    return innovations, response - product(update.gain, innovations)


def triangular(factor: Factor) -> Factor:
    """The same covariance in triangular form."""
    return triangularize_in_loop(factor, jnp.zeros_like(factor.loadings[:, 0]))[0]
