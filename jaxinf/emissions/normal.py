"""Normal observations."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxinf._core.arguments import expect_shape
from jaxinf._core.records import record
from jaxinf._core.status import Check, Status
from jaxinf.emissions.base import Emission, Evidence, by_coordinate, independent_coordinates, split_missing


@record
class Normal(Emission):
    """In state k the observation is normal, with independent coordinates.

    Args:
        means: shape (states,) for a scalar series, or (states, coordinates).
        variances: positive, in the shape of `means`.

    >>> from jaxinf import emissions, hmm
    >>> model = hmm.HMM([1.0], [[1.0]], emissions.Normal(means=[0.0], variances=[1.0]))
    >>> print(f"{hmm.log_likelihood(model, [0.0]):.4f}")
    -0.9189
    """

    means: Float[Array, "state *coordinate"]
    variances: Float[Array, "state *coordinate"]

    def coordinates(self, states: int) -> int:
        size = independent_coordinates(self.means, "emission.means", states)
        because = f"emission.means has shape {self.means.shape}"
        expect_shape(self.variances, "emission.variances", self.means.shape, because)
        return size

    def parameter_checks(self) -> list[Check]:
        status = Status.INVALID_EMISSION
        positive = (self.variances > 0) & (self.variances < jnp.inf)
        return [
            Check(jnp.isfinite(self.means), status, "emission.means holds a NaN or infinite value"),
            Check(positive, status, "emission.variances holds a value that is not positive and finite"),
        ]

    def observation_checks(self, observations: Float[Array, "time coordinate"]) -> list[Check]:
        message = "observations holds an infinite value; NaN marks a missing one"
        return [Check(~jnp.isinf(observations), Status.INVALID_OBSERVATIONS, message)]

    def evidence(self, observations: Float[Array, "time coordinate"]) -> Evidence:
        values, missing = split_missing(observations)
        deviations = jnp.sqrt(by_coordinate(self.variances))
        # Scaling before squaring keeps the range, whatever the units.
        standardized = (values - by_coordinate(self.means)) * (1 / deviations)
        log = -0.5 * standardized * standardized - (jnp.log(deviations) + 0.5 * math.log(2 * math.pi))
        return Evidence(jnp.where(missing, 0, log).sum(0))

    def sample(self, key: Array, states: Array) -> Array:
        means = self.means[states]
        return means + jnp.sqrt(self.variances)[states] * jax.random.normal(key, means.shape, means.dtype)
