"""Structured mean field: each chain in turn is smoothed against what the others leave of the series."""

from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.maths import einsum
from jaxinf.emissions import Evidence, MultivariateNormal
from jaxinf.families.expandable import Series
from jaxinf.families.factorial.additive import AdditiveNormal
from jaxinf.families.factorial.model import FactorialHMM
from jaxinf.hmm import derivatives
from jaxinf.hmm.chain import Chain, length_of, reported
from jaxinf.learning.regression import inverse_root
from jaxinf.learning.sweeps import Course, swept

# Under the true noise the first chain would explain all it can, and the others could not take it back. So a
# cold start first takes this many sweeps in which the doubt about the chains counts as noise, less each time.
_WARMING_SWEEPS = 16
# Two chains at once take the square of the states, so larger ones are warmed one at a time.
_MOST_PAIRED_STATES = 16
_TILT = 0.05


class Posterior(NamedTuple):
    """Independent chains, and the lower bound on the log-likelihood that they give."""

    bound: Float[Array, ""]
    probs: Float[Array, "chain time state"]
    counts: Float[Array, "chain state target"]


class _Part(NamedTuple):
    initial: Array
    transition: Array
    means: Array
    probs: Array


@jax.jit
def sweep(model: Any, observations: Array, probs: Array) -> Posterior:
    """The posterior after each chain has been made the best one given the others.

    A chain's part of the bound is its own log-likelihood, less the log-density of the residuals that it
    leaves. The bound is the sum of those parts and the log-density of the last residuals.
    """
    emission, length = model.emission, length_of(observations)

    def update(residuals: Array, own: _Part) -> tuple[Array, tuple[Array, ...]]:
        alone, chain, shift = _given_the_others(own, emission.cov, residuals, length)
        value, (probs, counts, _) = derivatives.smoothed(chain, False)
        residuals = alone - einsum("tk,kd->td", probs, own.means)
        fit = emission.noise().evidence(residuals).log
        return residuals, (value + (shift - fit).sum(), fit.sum(), probs, counts)

    parts, fits, probs, counts = lax.scan(update, *_parted(model, observations, probs))[1]
    return Posterior(reported(parts.sum() + fits[-1], jnp.bool(True)), probs, counts)


def _parted(model: FactorialHMM, observations: Array, probs: Array) -> tuple[Array, _Part]:
    """What the chains together leave of the series, and each chain's part."""
    emission, values = cast(AdditiveNormal, model.emission).centred(observations)
    means = emission.means
    return values - einsum("mtk,mkd->td", probs, means), _Part(model.initial, model.transition, means, probs)


def _given_the_others(own: _Part, cov: Array, residuals: Array, length: Array) -> tuple[Array, Chain, Array]:
    """What the others leave of the series, the chain that explains it, and the shift of its evidence."""
    alone = residuals + einsum("tk,kd->td", own.probs, own.means)
    log = MultivariateNormal(own.means, cov).evidence(alone).log
    shift = lax.stop_gradient(log.max(1, keepdims=True))
    return alone, Chain(own.initial, own.transition, Evidence(log - shift), length, jnp.bool(True)), shift


def like_the_bound(model: Any, observations: Array, posterior: Posterior) -> Array:
    """A function with the slope of the bound at rest. That needs each chain's score, and no more."""
    probs = posterior.probs
    residuals, parts = _parted(model, observations, probs)

    def of_chain(own: _Part) -> Array:
        chain = _given_the_others(own, model.emission.cov, residuals, length_of(observations))[1]
        return derivatives.with_score(jnp.zeros((), probs.dtype), chain)

    fit = model.emission.noise().evidence(residuals).log.sum()
    return lax.map(of_chain, parts).sum() - (len(probs) - 1) * fit  # type: ignore[no-any-return]


def warmed(model: Any, observations: Array) -> Float[Array, "chain time state"]:
    """A start for the sweeps. It has no meaning for the bound."""
    emission, (chains, states), dtype = model.emission, model.initial.shape, model.initial.dtype
    probs = jnp.full((chains, len(observations), states), 1 / states, dtype)
    if chains == 1:
        return probs
    # The margin keeps the sum definite when the noise is far smaller than the spread.
    spread = emission.spread() * (1 + np.eye(len(emission.cov), dtype=dtype) / 1024)
    whiten = inverse_root(emission.cov)[0]
    ratio = 1 + einsum("ai,ij,aj->", whiten, spread, whiten)

    def advance(probs: Array, done: Array) -> tuple[Array, None]:
        share = ratio ** (-done.astype(dtype) / (_WARMING_SWEEPS - 1))
        noisier = AdditiveNormal(emission.means, emission.cov + share * spread)
        blurred = FactorialHMM(model.initial, model.transition, noisier)
        if states > _MOST_PAIRED_STATES:
            return sweep(blurred, observations, probs).probs, None
        return _in_pairs(blurred, observations, probs, 1 + done % (chains - 1)), None

    probs = lax.scan(advance, probs, jnp.arange(_WARMING_SWEEPS, dtype=jnp.int32))[0]
    # Where two explanations are equally good, their average is a saddle point of the bound.
    probs *= jax.random.uniform(jax.random.key(0), (chains, 1, states), dtype, 1 - _TILT, 1 + _TILT)
    return probs / probs.sum(2, keepdims=True)


def _in_pairs(model: FactorialHMM, observations: Array, probs: Array, distance: Array) -> Array:
    """Each chain is smoothed jointly with the one so far after it, so that the two can trade their parts."""
    residuals, parts = _parted(model, observations, probs)

    def update(state: tuple[Array, Array], first: Array) -> tuple[tuple[Array, Array], None]:
        (residuals, probs), pair = state, jnp.stack([first, (first + distance) % len(state[1])])
        own = jax.tree.map(lambda leaf: leaf[pair], parts._replace(probs=probs))
        alone = residuals + einsum("mtk,mkd->td", own.probs, own.means)
        emission = AdditiveNormal(own.means, cast(AdditiveNormal, model.emission).cov)
        both = FactorialHMM(own.initial, own.transition, emission)
        found = both.smoothed(Series(alone, None), False)[1][0].swapaxes(0, 1)
        return (alone - einsum("mtk,mkd->td", found, own.means), probs.at[pair].set(found)), None

    return lax.scan(update, (residuals, probs), jnp.arange(len(probs), dtype=jnp.int32))[0][1]


def settled(
    model: Any, observations: Array, probs: Array, allowed: Any, most: int, tolerance: Array
) -> Course:
    """Sweep until the probabilities rest, at most `allowed` times. The history has `most` entries."""
    seen = ~jnp.isnan(observations).all(1)
    return swept(partial(sweep, model, observations), probs, seen[None, :, None], allowed, most, tolerance)
