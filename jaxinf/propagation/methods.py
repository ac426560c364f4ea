"""The methods for emissions that are not Gaussian, and their verbs."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxinf._core.algorithm import Algorithm
from jaxinf._core.arguments import as_count
from jaxinf._core.records import record, static
from jaxinf.gaussian import Gaussian, LinearGaussian
from jaxinf.kalman import GaussianFiltered, GaussianForecast, GaussianSmoothed
from jaxinf.linearized import Linearized, Unscented
from jaxinf.linearized import online as linearized_online
from jaxinf.linearized.online import LinearizedBelief
from jaxinf.propagation import expectation, filtering, forecasting, online
from jaxinf.propagation.expectation import PropagationSmoothed
from jaxinf.propagation.likelihoods import Likelihood
from jaxinf.statespace import Density
from jaxinf.statespace.calls import call


@record
class AssumedDensity(Algorithm):
    """The filter that keeps the exact mean and covariance after each observed number, and forgets the rest.

    Its smoother uses the Gaussian factors that the filter put in place of the likelihoods.

    Args:
        linearizer: for a transition that is not linear, and for an emission with Gaussian noise.

    Reference: Bishop, Pattern Recognition and Machine Learning, section 10.7.

    >>> import jaxinf as ji
    >>> counts = ji.likelihoods.Poisson(1.0)
    >>> model = ji.NonlinearSSM(ji.Gaussian(0.0, 100.0), ji.LinearGaussian(1.0, 0.1), counts)
    >>> print(f"{ji.filter(model, [10_000], method=ji.AssumedDensity()).mean[0, 0]:.3f}")
    9.210
    """

    linearizer: Linearized = Unscented()

    def _checked(self) -> Linearized:
        if not isinstance(self.linearizer, Linearized):
            raise ValueError(f"linearizer is {self.linearizer!r}: expected one such as jaxinf.Unscented()")
        return self.linearizer.checked()

    def _answer(self, verb: str, task: Any, model: Any, data: tuple[Any, Any, Any], *steps: int) -> Any:
        if not has_likelihood(model, self):
            return getattr(self._checked(), verb)(model, data[0], *steps, inputs=data[1], mask=data[2])
        found = call(task, model, *data, self._checked(), *steps, ahead=sum(steps))
        return found.value if verb == "log_likelihood" else found

    def filter(
        self, model: Any, observations: Any, *, inputs: Any = None, mask: Any = None
    ) -> GaussianFiltered:
        """See `jaxinf.filter`."""
        return self._answer("filter", filtering.filter, model, (observations, inputs, mask))

    def smooth(
        self, model: Any, observations: Any, *, inputs: Any = None, mask: Any = None
    ) -> GaussianSmoothed:
        """See `jaxinf.smooth`."""
        return self._answer("smooth", filtering.smooth, model, (observations, inputs, mask))

    def log_likelihood(self, model: Any, observations: Any, *, inputs: Any = None, mask: Any = None) -> Array:
        """See `jaxinf.log_likelihood`."""
        return self._answer("log_likelihood", filtering.log_likelihood, model, (observations, inputs, mask))

    def forecast(
        self, model: Any, observations: Any, steps: int, *, inputs: Any = None, mask: Any = None
    ) -> GaussianForecast:
        """See `jaxinf.forecast`. The observation's moments are None for a `likelihoods.Custom`."""
        data = observations, inputs, mask
        return self._answer("forecast", forecasting.forecast, model, data, as_count(steps, "steps"))

    def begin(self, model: Any, *, lag: int = 0) -> LinearizedBelief:
        """See `jaxinf.begin`."""
        return replace(self._checked().begin(model, lag=lag), method=self)

    def update(
        self, model: Any, belief: Any, observation: Any, *, inputs: Any = None, mask: Any = None
    ) -> LinearizedBelief:
        """See `jaxinf.update`."""
        task = online.update if has_likelihood(model, self) else None
        return replace(
            linearized_online.update(model, self._lent(belief), observation, inputs, mask, task), method=self
        )

    def predict(self, model: Any, belief: Any, *, inputs: Any = None) -> LinearizedBelief:
        """See `jaxinf.predict`."""
        return replace(self.linearizer.predict(model, self._lent(belief), inputs=inputs), method=self)

    def _lent(self, belief: Any) -> LinearizedBelief:
        """The belief as one of the lineariser's."""
        if not isinstance(belief, LinearizedBelief):
            raise ValueError(
                f"belief is of type {type(belief).__name__}: expected the result of jaxinf.begin"
            )
        return replace(belief, method=self.linearizer)


@record
class ExpectationPropagation(Algorithm):
    """The smoother that matches the moments of each likelihood in the light of all the others.

    The transition must be a `LinearGaussian`. Derivatives are those of the fixed point.

    Args:
        max_iterations: after this many sweeps the status is `UNSETTLED_SITES`; static under `jit`.

    Reference: Bishop, Pattern Recognition and Machine Learning, section 10.7.
    """

    max_iterations: int = static(default=1000)

    def smooth(
        self, model: Any, observations: Any, *, inputs: Any = None, mask: Any = None
    ) -> PropagationSmoothed:
        """See `jaxinf.smooth`."""
        most = self._checked(model)
        if has_likelihood(model, self):
            return call(expectation.smooth, model, observations, inputs, mask, most)
        exact = Unscented().smooth(model, observations, inputs=inputs, mask=mask)
        power = jnp.ones(jnp.shape(jnp.asarray(observations)), exact.mean.dtype).reshape(len(exact.mean), -1)
        return PropagationSmoothed(**vars(exact), iterations=jnp.int32(0), power=power)

    def log_likelihood(self, model: Any, observations: Any, *, inputs: Any = None, mask: Any = None) -> Array:
        """See `jaxinf.log_likelihood`. Unlike a filter, it needs memory for every step."""
        most = self._checked(model)
        if has_likelihood(model, self):
            return call(expectation.smooth, model, observations, inputs, mask, most, False).value
        return Unscented().log_likelihood(model, observations, inputs=inputs, mask=mask)

    def _checked(self, model: Any) -> int:
        for name in ("transition", *("emission",) * (not has_likelihood(model, self))):
            if not isinstance(part := getattr(model, name, None), LinearGaussian):
                raise ValueError(
                    f"{name} is of type {type(part).__name__}, but ExpectationPropagation needs a"
                    " LinearGaussian: use AssumedDensity or Particle"
                )
        return as_count(self.max_iterations, "max_iterations")


def has_likelihood(model: Any, method: Algorithm) -> bool:
    """Whether the emission is from `likelihoods`, and not Gaussian. Raises `ValueError` if it is neither."""
    if isinstance(getattr(model, "emission", None), Density):
        raise ValueError(
            f"emission is a Density, but {type(method).__name__} needs a linear predictor: use"
            " likelihoods.Custom, or Particle"
        )
    return isinstance(getattr(model, "emission", None), Likelihood)


def default_method(model: Any, verb: str) -> Algorithm:
    """For a model with a `Likelihood`: the better smoother where it applies, and otherwise the filter."""
    is_linear = isinstance(model.initial, Gaussian) and isinstance(model.transition, LinearGaussian)
    return ExpectationPropagation() if verb == "smooth" and is_linear else AssumedDensity()
