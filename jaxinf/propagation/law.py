"""An emission whose coordinates are independent given a linear predictor, as engines use it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.records import record
from jaxinf._core.status import Check, Status
from jaxinf.gaussian import LinearGaussian
from jaxinf.kalman.model import mean_given
from jaxinf.propagation.scalars import Scalar
from jaxinf.statespace.laws import Law


@record
class PredictorLaw(Law):
    """y[i] ~ scalar(own[i], predictor[i]), where predictor = matrix x + bias + input_matrix u."""

    linear: LinearGaussian  # without a covariance
    scalar: Scalar
    own: Any  # parameters with one value for each coordinate

    @property
    def takes_inputs(self) -> bool:
        return self.linear.input_matrix is not None

    def predictor(self, state: Array, inputs: Array | None) -> Array:
        """The predictor of each coordinate."""
        return mean_given(self.linear, state, inputs)

    def sample(self, key: Array, state: Any, inputs: Array | None) -> Array:
        predictor = self.predictor(state, inputs)
        return jax.vmap(self.scalar.sample)(jax.random.split(key, len(predictor)), self.own, predictor)

    def log_density(
        self, value: Any, state: Any, inputs: Array | None, observed: Array | None = None
    ) -> Array:
        def term(own: Any, y: Array, predictor: Array, is_seen: Array) -> Array:
            offset = jnp.where(is_seen, predictor - self.scalar.origin(y), self.scalar.landmark(y))
            return jnp.where(is_seen, self.scalar.constant(own, y) + self.scalar.shape(own, y, offset), 0)

        observed = jnp.ones(len(value), bool) if observed is None else observed
        return jax.vmap(term)(self.own, value, self.predictor(state, inputs), observed).sum()

    def checks(self, name: str, status: Status) -> list[Check]:
        return self.scalar.checks(self.own, name, status)

    def observation_checks(self, observations: Any, observed: Array) -> list[Check]:
        holds, words = self.scalar.domain(observations)
        message = f"observations has a value that is not {words}"
        return [Check(holds | ~observed, Status.INVALID_OBSERVATIONS, message)]
