"""What the recursions see of a model and its data: no emission family, only likelihoods."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxinf._core.members import in_any_member
from jaxinf.emissions import Evidence
from jaxinf.hmm.model import HMM


class Chain(NamedTuple):
    """A Markov chain with a likelihood for each state at each step.

    Steps from `length` on are padding. They take no part in the likelihood, the counts or the derivatives.
    """

    initial: Float[Array, " state"]
    transition: Float[Array, "state state"]
    evidence: Evidence
    length: Int[Array, ""]
    valid: Bool[Array, ""]  # false makes every result NaN

    @property
    def times(self) -> Int[Array, " time"]:
        return jnp.arange(len(self.evidence.log), dtype=jnp.int32)


def as_chain(model: HMM, series: Float[Array, "time coordinate"], valid: Array) -> Chain:
    """The chain of a model and a series."""
    return Chain(model.initial, model.transition, model.emission.evidence(series), length_of(series), valid)


def length_of(series: Float[Array, "time coordinate"]) -> Int[Array, ""]:
    """The number of steps up to the last one at which anything is observed."""
    counts = jnp.arange(1, len(series) + 1, dtype=jnp.int32)
    return jnp.where(jnp.isnan(series), 0, counts[:, None]).max()


def needs_range(transition: Float[Array, "state state"]) -> Bool[Array, ""]:
    """Whether some transition, in any member of a batch, is too rare for plain scaled probabilities.

    If every transition has probability at least p, then so has every predicted state. What underflows in a
    step is then at most `tiny / p²` of what is kept, and the next step forgets it.
    """
    limits = jnp.finfo(transition.dtype)
    return in_any_member((transition < float(limits.tiny) ** 0.5 / float(limits.eps)).any())


def reported(log_likelihood: Array, valid: Array) -> Array:
    """A log-likelihood as users see it. A recursion that loses all its mass goes on in NaN."""
    return jnp.where(valid, jnp.where(jnp.isnan(log_likelihood), -jnp.inf, log_likelihood), jnp.nan)
