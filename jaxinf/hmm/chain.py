"""What the recursions see of a model and its data: no emission family, only likelihoods."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxinf._core.parallel import SEQUENTIAL, Order
from jaxinf.emissions import Evidence
from jaxinf.hmm.model import HMM, initial_of
from jaxinf.hmm.transitions import Transition, as_operator


class Chain(NamedTuple):
    """A Markov chain with a likelihood for each state at each step.

    Steps from `length` on are padding. They take no part in the likelihood, the counts or the derivatives.
    """

    initial: Float[Array, " state"]
    transition: Any  # in any form that a model takes, or as an operator
    evidence: Evidence
    length: Int[Array, ""]
    valid: Bool[Array, ""]  # false makes every result NaN
    order: Order = SEQUENTIAL

    @property
    def operator(self) -> Transition:
        return as_operator(self.transition)

    @property
    def times(self) -> Int[Array, " time"]:
        return jnp.arange(len(self.evidence.log), dtype=jnp.int32)


def as_chain(
    model: HMM, series: Float[Array, "time coordinate"], valid: Array, order: Order = SEQUENTIAL
) -> Chain:
    """The chain of a model and a series."""
    evidence = model.emission.evidence(series)
    return Chain(initial_of(model), model.transition, evidence, length_of(series), valid, order)


def length_of(series: Float[Array, "time coordinate"]) -> Int[Array, ""]:
    """The number of steps up to the last one at which anything is observed."""
    counts = jnp.arange(1, len(series) + 1, dtype=jnp.int32)
    return jnp.where(jnp.isnan(series), 0, counts[:, None]).max()


def reported(log_likelihood: Array, valid: Array) -> Array:
    """A log-likelihood as users see it. A recursion that loses all its mass goes on in NaN."""
    return jnp.where(valid, jnp.where(jnp.isnan(log_likelihood), -jnp.inf, log_likelihood), jnp.nan)
