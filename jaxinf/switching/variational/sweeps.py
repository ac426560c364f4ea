"""One sweep of mean field: the states given the regimes, and then the regimes given the states."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxinf.emissions import Evidence
from jaxinf.hmm import derivatives
from jaxinf.hmm.chain import Chain
from jaxinf.switching.variational.states import States, best_states, expected_log_densities, log_normalizer
from jaxinf.switching.variational.terms import Terms


class Posterior(NamedTuple):
    """Independent regimes and states, and the lower bound on the log-likelihood that they give."""

    bound: Float[Array, ""]
    probs: Float[Array, "time regime"]
    counts: Float[Array, "regime target"]
    evidence: Float[Array, "time regime"]  # what the chain of regimes was given
    states: States


def sweep(
    initial: Array, transition: Any, terms: Terms, probs: Array, for_derivatives: bool = False
) -> Posterior:
    """The posterior after both updates. Its bound holds whatever the `probs` were.

    The states' entropy is their log-normaliser less the log-densities that `probs` expect.
    """
    states = best_states(terms, probs, for_derivatives)
    log = expected_log_densities(terms, states)
    log -= jnp.where(probs > 0, probs * log, 0).sum(1, keepdims=True)
    value, (probs, counts, _) = derivatives.smoothed(_chain(initial, transition, terms, log), False)
    bound = jnp.where(states.log_normalizer == -jnp.inf, -jnp.inf, states.log_normalizer + value)
    return Posterior(bound, probs, counts, log, states)


def like_the_bound(initial: Array, transition: Any, terms: Terms, posterior: Posterior) -> Array:
    """A function with the slope of the bound at rest. That needs the two parts' scores, and no more."""
    chain = _chain(initial, transition, terms, posterior.evidence)
    return log_normalizer(terms, posterior.probs) + derivatives.with_score(
        jnp.zeros((), initial.dtype), chain
    )


def _chain(initial: Array, transition: Any, terms: Terms, log: Array) -> Chain:
    return Chain(initial, transition, Evidence(log), terms.within.sum(dtype=jnp.int32), jnp.bool(True))
