"""The methods that linearise a model, and their verbs."""

import abc
import math
import numbers
from typing import Any

from jax import Array

from jaxinf._core.algorithm import Algorithm
from jaxinf._core.arguments import as_count, as_key, as_lag
from jaxinf._core.records import record, static
from jaxinf._core.sample import PosteriorSample
from jaxinf.kalman import GaussianFiltered, GaussianForecast, GaussianSmoothed, Innovations
from jaxinf.linearized import online, smoothing, tasks
from jaxinf.linearized.linearizers import Nodes, on_axes, on_grid
from jaxinf.statespace.calls import call

MOST_POINTS = 20_000
MOST_ORDER = 100


class Linearized(Algorithm, abc.ABC):
    """A Gaussian filter and smoother that replaces each function by a linear one. All options are static."""

    iterations: int

    @abc.abstractmethod
    def nodes(self, size: int) -> Nodes | None:
        """The sigma points for a state with that many coordinates, or None to use Jacobians."""

    def checked(self) -> "Linearized":
        """The method itself. Raises `ValueError` for an invalid option."""
        as_count(self.iterations, "iterations")
        return self

    def filter(
        self, model: Any, observations: Any, *, inputs: Any = None, mask: Any = None
    ) -> GaussianFiltered:
        """See `jaxinf.filter`."""
        return call(tasks.filter, model, observations, inputs, mask, self.checked())

    def smooth(
        self, model: Any, observations: Any, *, inputs: Any = None, mask: Any = None
    ) -> GaussianSmoothed:
        """See `jaxinf.smooth`."""
        return call(smoothing.smooth, model, observations, inputs, mask, self.checked())

    def log_likelihood(self, model: Any, observations: Any, *, inputs: Any = None, mask: Any = None) -> Array:
        """See `jaxinf.log_likelihood`."""
        return call(tasks.log_likelihood, model, observations, inputs, mask, self.checked()).value

    def innovations(
        self, model: Any, observations: Any, *, inputs: Any = None, mask: Any = None
    ) -> Innovations:
        """See `jaxinf.innovations`."""
        return call(tasks.innovations, model, observations, inputs, mask, self.checked())

    def forecast(
        self, model: Any, observations: Any, steps: int, *, inputs: Any = None, mask: Any = None
    ) -> GaussianForecast:
        """See `jaxinf.forecast`."""
        steps = as_count(steps, "steps")
        return call(tasks.forecast, model, observations, inputs, mask, self.checked(), steps, ahead=steps)

    def sample_posterior(
        self,
        key: Array,
        model: Any,
        observations: Any,
        draws: Any = None,
        *,
        inputs: Any = None,
        mask: Any = None,
    ) -> PosteriorSample:
        """See `jaxinf.sample_posterior`."""
        options = self.checked(), as_key(key), None if draws is None else as_count(draws, "draws")
        return call(smoothing.sample_posterior, model, observations, inputs, mask, *options)

    def begin(self, model: Any, *, lag: int = 0) -> online.LinearizedBelief:
        """See `jaxinf.begin`."""
        if as_lag(lag):
            raise ValueError(f"lag is {lag}, but {type(self).__name__} has no fixed-lag smoother")
        return online.begin(self.checked(), model)

    def update(
        self, model: Any, belief: Any, observation: Any, *, inputs: Any = None, mask: Any = None
    ) -> Any:
        """See `jaxinf.update`."""
        return online.update(model, belief, observation, inputs, mask)

    def predict(self, model: Any, belief: Any, *, inputs: Any = None) -> Any:
        """See `jaxinf.predict`."""
        return online.predict(model, belief, inputs)


@record
class Extended(Linearized):
    """The extended Kalman filter and smoother, with Jacobians by automatic differentiation.

    Args:
        iterations: how often each update linearises the emission. More than one gives damped Gauss-Newton
            steps towards the mode of that step's posterior.

    Reference: Särkkä and Svensson, Bayesian Filtering and Smoothing, sections 7.2, 7.4 and 13.1.
    """

    iterations: int = static(default=1, kw_only=True)

    def nodes(self, size: int) -> None:
        return None


@record
class Unscented(Linearized):
    """The unscented Kalman filter and smoother, with 2n + 1 points for n coordinates.

    Args:
        alpha, kappa: the points lie alpha √(n + kappa) deviations from the mean.
        beta: the extra weight of the centre in a covariance. Below −alpha² kappa / n it could make one
            indefinite, and that value is used instead.
        iterations: how often each update linearises the emission. Later passes use the posterior's points.

    Reference: Särkkä and Svensson, Bayesian Filtering and Smoothing, sections 8.8 and 10.4.
    """

    alpha: float = static(default=1.0)
    beta: float = static(default=2.0)
    kappa: float = static(default=0.0)
    iterations: int = static(default=1, kw_only=True)

    def checked(self) -> Linearized:
        for name in ("alpha", "beta", "kappa"):
            value = getattr(self, name)
            if not (isinstance(value, numbers.Real) and math.isfinite(value)):
                raise ValueError(f"{name} is {value!r}: expected a finite Python number")
        if not 1e-6 <= self.alpha <= 1e6:
            raise ValueError(f"alpha is {self.alpha}: expected a number from 1e-6 to 1e6")
        return super().checked()

    def nodes(self, size: int) -> Nodes:
        if size + self.kappa <= 0:
            raise ValueError(f"kappa is {self.kappa}: expected more than −{size}, for {size} coordinates")
        return on_axes(size, self.alpha**2 * (size + self.kappa), 1 - self.alpha**2 + self.beta)


@record
class Cubature(Linearized):
    """The cubature Kalman filter and smoother, with 2n points of equal weight for n coordinates.

    Args:
        iterations: as for `Unscented`.

    Reference: Arasaratnam and Haykin, Cubature Kalman filters, 2009.
    """

    iterations: int = static(default=1, kw_only=True)

    def nodes(self, size: int) -> Nodes:
        return on_axes(size, size)


@record
class GaussHermite(Linearized):
    """The Gauss-Hermite filter and smoother, with orderⁿ points for n coordinates, and at most 20,000.

    Args:
        order: from 2 to 100. Means are exact for polynomials of degree below twice this in each coordinate.
        iterations: as for `Unscented`.

    Reference: Särkkä and Svensson, Bayesian Filtering and Smoothing, section 8.3.
    """

    order: int = static(default=3)
    iterations: int = static(default=1, kw_only=True)

    def checked(self) -> Linearized:
        if not 2 <= as_count(self.order, "order") <= MOST_ORDER:
            raise ValueError(f"order is {self.order}: expected 2 to {MOST_ORDER}")
        return super().checked()

    def nodes(self, size: int) -> Nodes:
        if int(self.order) ** size > MOST_POINTS:
            raise ValueError(
                f"order is {self.order}, which for {size} coordinates is more than {MOST_POINTS:,} points:"
                " use a lower order, or Unscented"
            )
        return on_grid(size, self.order)
