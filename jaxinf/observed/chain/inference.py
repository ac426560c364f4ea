"""Likelihoods and counts: by counting, or with gaps by a hidden Markov model over contexts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxinf import hmm
from jaxinf.emissions import Categorical
from jaxinf.emissions.probabilities import is_zero, log_of
from jaxinf.observed.chain.model import MarkovChain, between_contexts, first_contexts, lags_of

Series = Float[Array, "time 1"]


def counted(model: MarkovChain, series: Series) -> Array:
    """How often each transition is seen whole."""
    lags, table = lags_of(model), model.transition
    oldest_first = lags.lagged(jnp.nan_to_num(series[:, 0]).astype(jnp.int32))[::-1]
    places = functools.reduce(lambda place, symbol: place * len(table) + symbol, oldest_first)
    counts = jnp.zeros(table.size, jnp.int32).at[places].add(lags.usable(series).astype(jnp.int32))
    return counts.reshape(table.shape).astype(table.dtype)


def of_counts(transition: Array, counts: Array) -> Array:
    """The log-probability of these transitions."""
    zero = is_zero(transition)
    value = (counts * jnp.log(jnp.where(zero, 1, transition))).sum()
    return jnp.where((zero & (counts > 0)).any(), -jnp.inf, value)


def matching(model: MarkovChain, window: Series) -> Float[Array, " context"]:
    """One at the contexts that agree with the observed ones among `order` symbols, and else zero."""
    agrees = jnp.isnan(window) | (window == np.arange(len(model.transition), dtype=window.dtype)[None])
    return functools.reduce(jnp.kron, agrees.astype(window.dtype))


def of_start(model: MarkovChain, series: Series) -> tuple[Array, Float[Array, " context"]]:
    """The log-probability of the first symbols, and the distribution of their context given them."""
    lags = lags_of(model)
    joint = matching(model, lags.from_start(series, series)[: lags.order])
    if not lags.conditioned:
        joint *= first_contexts(model)
    total = joint.sum()
    probs = jnp.where(is_zero(total), 1 / len(joint), joint / jnp.where(is_zero(total), 1, total))
    return jnp.zeros_like(total) if lags.conditioned else log_of(total), probs


def hidden(model: MarkovChain, series: Series) -> tuple[Array, hmm.HMM, Series]:
    """The log-probability of the first symbols, and the rest as a hidden Markov model with its series."""
    lags, symbols, (value, probs) = lags_of(model), len(model.transition), of_start(model, series)
    newest = np.tile(np.eye(symbols, dtype=probs.dtype), (len(probs) // symbols, 1))
    rest = lags.from_start(series, series)[lags.order - 1 :].at[0].set(jnp.nan)
    return value, hmm.HMM(probs, between_contexts(model.transition), Categorical(newest)), rest


def closed_log_likelihood(model: MarkovChain, series: Series) -> Array:
    """For a series without gaps."""
    return _added(of_start(model, series)[0], of_counts(model.transition, counted(model, series)))


def hidden_log_likelihood(model: MarkovChain, series: Series) -> Array:
    """For any series."""
    value, over_contexts, rest = hidden(model, series)
    return _added(value, hmm.log_likelihood(over_contexts, rest))


def _added(first: Array, rest: Array) -> Array:
    # Impossible data have no gradient, whichever part is to blame.
    return jnp.where(first + rest == -jnp.inf, -jnp.inf, first + rest)


def counts_from_score(model: MarkovChain, score: MarkovChain) -> MarkovChain:
    """Counts whose M-step climbs this gradient. For an ordinary likelihood they are the expected counts.

    A stationary start can give negative ones. Adding a multiple of a distribution moves no fixed point.
    """

    def counts(probs: Array, slopes: Array) -> Array:
        slopes = jnp.where(is_zero(probs), 0, slopes)
        return probs * (slopes - 2 * jnp.minimum(slopes.min(-1, keepdims=True), 0))

    return jax.tree.map(counts, model, score)


def last_context(model: MarkovChain, series: Series) -> Float[Array, " context"]:
    """The distribution of the context at the end of any series."""
    lags = lags_of(model)
    probs = hmm.filter(*hidden(model, series)[1:]).probs
    return probs[len(probs) - 1 - lags.start(series)]


def symbols_ahead(transition: Array, contexts: Array, steps: int) -> Float[Array, "steps symbol"]:
    """The distribution of each of the next symbols."""
    symbols = len(transition)

    def step(contexts: Array, _: None) -> tuple[Array, Array]:
        joint = (contexts.reshape(symbols, -1, 1) * transition.reshape(symbols, -1, symbols)).sum(0)
        joint /= joint.sum()
        return joint.ravel(), joint.sum(0)

    return lax.scan(step, contexts, length=steps)[1]
