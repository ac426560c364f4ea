"""The backward step of the two-filter smoother.

Regressing a state on the next one, as Kim does, inverts the dynamics, and where those have little noise it
multiplies the error of every collapse. So the later observations are carried as an imagined sensor instead.
Its reading is their score in the state, which is sufficient on one path of regimes. Over several paths, the
sensor keeps the joint moments of the state and the score.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.maths import divide_or_zero
from jaxinf.gaussian.algebra import Update, rounding_level
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.gram_schmidt import triangularize
from jaxinf.linalg.matrix import SMALL, identity_like, invert_unit_lower, product, transposed
from jaxinf.switching.covariances import Cov
from jaxinf.switching.hypotheses import (
    Hypotheses,
    Moments,
    log_density,
    mean_in_lanes,
    repeated,
    tiled,
    times,
    zero_unless,
)
from jaxinf.switching.plan import Moment, Setting
from jaxinf.switching.weights import NEVER, Weights


class Future(NamedTuple):
    """For each hypothesis, what the later steps tell: a reading of `matrix` (x − `origin`) + `noise`."""

    reading: Hypotheses  # with the smoothed weights. It is uncertain as far as the later regimes are.
    origin: Float[Array, "state lanes"]
    matrix: Float[Array, "state state lanes"]
    noise: Cov

    @classmethod
    def empty(cls, own: Hypotheses) -> "Future":
        """That of the last step."""
        mean, cov = jax.tree.map(jnp.zeros_like, (own.mean, own.cov))
        return cls(Hypotheses(own.weights, mean, cov), own.mean, cov.factor.loadings, cov)


class _Branches(NamedTuple):
    """The next observation and the later reading together, as a sensor of the earlier state."""

    weights: Weights
    matrix: Array
    noise: Cov
    doubt: Cov  # of the later reading
    update: Update
    innovation: Array


def step_back(
    own: Hypotheses, later: Future, links: Weights, setting: Setting, moment: Moment, links_have_seen: bool
) -> tuple[Future, Moments, Array, Array]:
    """The future of the filtered hypotheses, their smoothed moments, the links' probabilities, and overflow.

    `links` has the shares of the branches in the later hypotheses, as `Hypotheses.collapsed` gives them. Here
    the branches lie in the other order, so that those of one earlier hypothesis can be collapsed.
    """
    (n, count), m, members = own.mean.shape, len(moment.observation), len(links.log)
    lanes, weights = count**2 if members == count else members, later.reading.weights
    if members == count:
        later = repeated(later, lanes)
    else:
        is_target = (links.order < NEVER) & (weights.order < NEVER)[None]
        is_target = is_target.reshape(count, -1, count).T.reshape(count, lanes)
        later = jax.tree.map(lambda leaf: _picked(leaf, is_target), later)
    (transition, emission), before = repeated(setting.at(moment)[1:], lanes), tiled(own, lanes)

    sensors = jnp.concatenate([emission.matrix, later.matrix])
    matrix = product(sensors, transition.matrix)
    noise = transition.cov.mapped(sensors).plus(emission.cov.padded(0, n)).plus(later.noise.padded(m, 0))
    predicted = mean_in_lanes(transition, before.mean, moment.inputs)
    error = jnp.concatenate(
        [
            jnp.nan_to_num(moment.observation)[:, None] - mean_in_lanes(emission, predicted, moment.inputs),
            later.reading.mean - times(later.matrix, predicted - later.origin),
        ]
    )
    observed = jnp.concatenate([~jnp.isnan(moment.observation), jnp.ones(n, bool)])[:, None]
    update, cov = before.cov.conditioned(matrix, noise, jnp.broadcast_to(observed, error.shape))
    innovation = times(update.decorrelate, jnp.where(observed, error, 0))

    news = slice(m if links_have_seen else 0, None)
    links = reweighed(links, update._replace(precisions=update.precisions[news]), innovation[news], count)
    pairs = links.times(weights.in_rows(1))
    joint = pairs if members == count else jax.tree.map(jnp.transpose, pairs).shared()[0].in_rows(count)
    cov = cov.plus(later.reading.cov.mapped(product(update.gain, update.decorrelate[:, m:])))
    joint = jax.tree.map(lambda leaf: leaf.T.ravel(), joint)
    each, overflows = Hypotheses(joint, before.mean + times(update.gain, innovation), cov).within_range()
    smoothed, shares = each.collapsed(each.weights.in_rows(lanes // count))
    weights, probs = smoothed.weights.shared()[1], shares.probs()

    update, innovation, matrix, noise = zero_unless(
        each.weights.order < NEVER, (update, innovation, matrix, noise)
    )
    branches = _Branches(each.weights, matrix, noise, later.reading.cov, update, innovation)
    future = _summed_up(own, branches, probs, setting.sharpness is not None)
    future = future._replace(reading=future.reading._replace(weights=weights))
    return future, smoothed._replace(weights=weights).moments(), pairs.probs(), overflows


def reweighed(links: Weights, update: Update, innovation: Array, count: int) -> Weights:
    """The shares after the densities of innovations, whose lanes are tiled by `count` earlier hypotheses."""

    def as_table(values: Array) -> Array:
        return values.reshape(-1, count).T.reshape(len(links.log), -1)

    # Densities on supports of different dimensions cannot be compared.
    ranks, matters = as_table((update.precisions != 0).sum(0, dtype=jnp.int32)), links.order < NEVER
    alike = jnp.all(
        ~matters | (ranks == jnp.where(matters, ranks, 0).max(0, keepdims=True)), 0, keepdims=True
    )
    return links.scaled(jnp.where(alike & matters, as_table(log_density(update, innovation)), 0)).shared()[1]


def _summed_up(own: Hypotheses, branches: _Branches, probs: Array, differentiable: bool) -> Future:
    """One sensor for the branches in each column of `probs`. It reads their score, made white."""
    (n, count), lanes, update = own.mean.shape, probs.size, branches.update
    slopes = transposed(product(update.decorrelate, branches.matrix))
    shares = update.precisions * probs.ravel()[None]
    information = lax.stop_gradient(Factor(slopes.reshape(n, -1, count), shares.reshape(-1, count)))
    floors = rounding_level(probs.dtype) ** 2 * information.diagonal()
    lower, pivots = triangularize(information, floors, n <= SMALL)[0]
    # A score of zero still has derivatives. For them alone, a faint sensor stands in where there is none.
    faint = divide_or_zero(math.sqrt(jnp.finfo(probs.dtype).eps), own.cov.factor.diagonal())
    faint = jnp.where(pivots == 0, faint, 0) if differentiable else jnp.zeros_like(pivots)
    whiten = divide_or_zero(1, jnp.sqrt(pivots + faint))[:, None] * invert_unit_lower(lower)
    score = product(tiled(whiten, lanes), slopes) * update.precisions[None]
    read = product(score, update.decorrelate)

    reading = Hypotheses(
        branches.weights, times(score, branches.innovation), branches.doubt.mapped(read[:, -n:])
    )
    reading = reading.collapsed(branches.weights.in_rows(len(probs)))[0]
    each = product(read, branches.matrix)
    matrix = (each.reshape(n, n, *probs.shape) * probs[None, None]).sum(2)
    noise = branches.noise.mapped(read).plus(tiled(own.cov, lanes).mapped(each - tiled(matrix, lanes)))
    noise = jax.tree.map(lambda leaf: leaf.reshape(*leaf.shape[:-1], *probs.shape), noise).pooled(probs)
    sharpness = None
    if differentiable:
        # A reading has unit variance, so nothing in it is wide.
        identity, sharpness = identity_like(matrix), jnp.zeros(n, probs.dtype)
        unit = Factor(identity, (faint > 0).astype(faint.dtype))
        matrix += identity * jnp.sqrt(faint)[None]
        noise = noise.plus(Cov.of_sensor(unit, unit.cov(), sharpness))
    return Future(reading.narrowed(sharpness), own.mean, matrix, noise.narrowed(sharpness))


def _picked(leaf: Array, is_target: Array) -> Any:
    chosen = lax.expand_dims(is_target, range(leaf.ndim - 1))
    return jnp.where(chosen, leaf[..., None], 0).sum(-2, dtype=leaf.dtype)
