"""The verbs that take an observed Markov chain."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.arguments import as_count, float_dtype
from jaxinf._core.loop import at, scan
from jaxinf._core.sample import Sample
from jaxinf._core.starts import Stationary
from jaxinf._core.status import Status, first_failure, refuse_invalid
from jaxinf.emissions.probabilities import thresholds
from jaxinf.hmm import HMMForecast
from jaxinf.observed import family
from jaxinf.observed.chain.learning import FAMILY
from jaxinf.observed.chain.model import MarkovChain, as_model, checks, first_contexts


def log_likelihood(model: MarkovChain, observations: Any, *, inputs: Any = None, mask: Any = None) -> Array:
    """See `jaxinf.log_likelihood`."""
    return family.log_likelihood(FAMILY, model, observations, inputs, mask)


def forecast(
    model: MarkovChain, observations: Any, steps: int, *, inputs: Any = None, mask: Any = None
) -> HMMForecast:
    """`probs` are those of the symbols. See `jaxinf.forecast`."""
    probs, value, status = family.forecast(FAMILY, model, observations, steps, inputs, mask)
    return HMMForecast(probs, None, None, value, status)


def sample(key: Array, model: MarkovChain, steps: int, *, inputs: Any = None) -> Sample:
    """Draw symbols, as both `states` and `observations`. Without an `initial` they start stationary."""
    if inputs is not None:
        raise ValueError("inputs is given, but a MarkovChain takes none")
    model = as_model(model, float_dtype(model))
    model = MarkovChain(model.transition, Stationary()) if model.initial is None else model
    result = _sample(key, model, as_count(steps, "steps"))
    refuse_invalid(result, result.status, lambda: checks(model))
    return result


@functools.partial(jax.jit, static_argnums=2)
def _sample(key: Array, model: MarkovChain, steps: int) -> Sample:
    status, (symbols, *earlier) = first_failure(checks(model)), model.transition.shape
    draws = jax.random.uniform(key, (max(steps - len(earlier), 1) + 1,), model.transition.dtype)
    first = (thresholds(first_contexts(model)) <= draws[0]).sum(dtype=jnp.int32)
    later = scan(_move, thresholds(model.transition.reshape(-1, symbols)), first, draws[1:])[1]
    digits = first // (symbols ** np.arange(len(earlier), dtype=np.int32)[::-1]).astype(np.int32) % symbols
    series = jnp.where(status == Status.SUCCESS.value, jnp.concatenate([digits, later])[:steps], -1)
    return Sample(series, series, status)


def _move(table: Array, context: Array, draw: Array) -> tuple[Array, Array]:
    contexts, symbols = table.shape
    symbol = (at(table, context) <= draw).sum(dtype=jnp.int32)
    return (context * symbols + symbol) % contexts, symbol
