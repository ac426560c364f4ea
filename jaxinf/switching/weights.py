"""The probabilities of hypotheses, which neither underflow nor lose their derivatives at zero."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxinf.emissions.probabilities import is_zero

# The order of what no change of a probability could make possible.
NEVER = 1 << 20


class Weights(NamedTuple):
    """exp(log) × unit. Each zero among its factors is left out of `log`, and counted in `order`.

    So a hypothesis of probability zero is still followed, as it would be if its zeros were tiny, and `unit`,
    which is their product, gives the derivatives in them.
    """

    log: Array
    order: Array
    unit: Array

    @classmethod
    def of(cls, probs: Array) -> "Weights":
        zero = is_zero(probs)
        return cls(jnp.log(jnp.where(zero, 1, probs)), zero.astype(jnp.int32), jnp.where(zero, probs, 1))

    def probs(self) -> Array:
        """As plain numbers. A derivative at zero is capped, so that even its square stays finite."""
        return self.unit * jnp.exp(jnp.minimum(self.log, 0.4 * math.log(jnp.finfo(self.log.dtype).max)))

    def in_rows(self, count: int) -> "Weights":
        """As a table with that many rows."""
        return Weights(*(part.reshape(count, -1) for part in self))

    def times(self, other: "Weights") -> "Weights":
        """The product."""
        order = jnp.minimum(self.order + other.order, NEVER)
        return Weights(self.log + other.log, order, self.unit * other.unit)

    def scaled(self, log: Array) -> "Weights":
        """The product with exp(log), which stays finite if that has overflowed."""
        least = -jnp.finfo(log.dtype).max / 4
        return self._replace(log=jnp.where(self.log + log > least, self.log + log, least))

    def only(self, kept: Array) -> "Weights":
        """With the others ruled out."""
        return Weights(*(jnp.where(kept, *pair) for pair in zip(self, (0, NEVER, 0), strict=True)))

    def shared(self) -> tuple["Weights", "Weights"]:
        """The sum along the first axis, and each term's share. A sum of zeros is shared as in the limit."""
        lowest = self.order.min(0, keepdims=True)
        leads = self.order == lowest
        top = lax.stop_gradient(jnp.where(leads, self.log, -jnp.inf).max(0, keepdims=True))
        log_sum = jnp.log(jnp.exp(jnp.where(leads, self.log - top, -jnp.inf)).sum(0, keepdims=True))
        shares = Weights(self.log - top - log_sum, self.order - lowest, self.unit)
        # The sum is one but for rounding and its derivatives, or else zero.
        unit = shares.probs().sum(0, keepdims=True)
        unit = jnp.where(lowest == 0, 1 + (unit - lax.stop_gradient(unit)), unit)
        own = jnp.where(lowest == 0, self.unit / jnp.where(lowest == 0, unit, 1), leads.astype(unit.dtype))
        return Weights((top + log_sum)[0], lowest[0], unit[0]), shares._replace(unit=own)

    def logarithm(self) -> Array:
        """The logarithm, or zero for a weight of zero."""
        return jnp.where(self.order == 0, self.log + jnp.log(jnp.where(self.order == 0, self.unit, 1)), 0)
