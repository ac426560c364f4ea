"""The mixture of Gaussians."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.arguments import as_float
from jaxinf._core.loop import at
from jaxinf._core.records import record
from jaxinf._core.status import Check, Status
from jaxinf.emissions.probabilities import distribution_checks, thresholds
from jaxinf.gaussian import Gaussian
from jaxinf.kalman.model import NOT_A_COVARIANCE, is_varying
from jaxinf.linalg.factor import Factor, factorize
from jaxinf.statespace.conditionals import Conditional, Place, law_of
from jaxinf.statespace.laws import Law
from jaxinf.switching.shapes import for_each, side_of
from jaxinf.switching.weights import Weights


@record
class GaussianMixture(Conditional):
    """The distribution Σ weights[k] N(means[k], covs[k]).

    It may be a model's `initial`, or stand for the `cov` of a `LinearGaussian` emission, as its noise.

    Attributes:
        weights: shape (components,), summing to one. Zeros are allowed.
        means: shape (components, n), or (n,) if all share it.
        covs: shape (components, n, n), or (n, n) if all share it. Zero variances are allowed.

    Axes of length one may be left out.

    >>> import jaxinf as ji
    >>> start = ji.GaussianMixture([0.5, 0.5], means=[-1.0, 1.0], covs=1.0)
    >>> step = ji.LinearGaussian(1.0, 1.0)
    >>> [f"{p:.3f}" for p in ji.filter(ji.LinearGaussianSSM(start, step, step), [1.0]).probs[0]]
    ['0.269', '0.731']
    """

    weights: Any
    means: Any
    covs: Any

    def as_arrays(self, name: str, dtype: np.dtype) -> "GaussianMixture":
        if any(map(is_varying, vars(self).values())):
            raise ValueError(f"{name} holds a TimeVarying, but a GaussianMixture is the same at every step")
        return GaussianMixture(*(as_float(p, f"{name}.{field}", dtype) for field, p in vars(self).items()))

    def with_all_axes(self, name: str) -> "GaussianMixture":
        """In its full shapes, in which each component has a mean and a covariance."""
        if self.weights.ndim != 1 or self.weights.size == 0:
            raise ValueError(f"{name}.weights has shape {self.weights.shape}: expected (components,)")
        count, n = len(self.weights), side_of(self.covs, f"{name}.covs")
        because = f"there are {count} components, and covs is {n} by {n}"
        means = for_each(self.means, f"{name}.means", count, (n,), None, because)
        return GaussianMixture(
            self.weights, means, for_each(self.covs, f"{name}.covs", count, (n, n), None, because)
        )

    def factorized(self, name: str, status: Status) -> tuple[Factor, list[Check]]:
        """The factors of a mixture that has all its axes, and the checks on its values."""
        factors, is_valid = lax.map(factorize, lax.stop_gradient(self.covs))
        return factors, [
            *distribution_checks(self.weights, f"{name}.weights", status),
            Check(jnp.isfinite(self.means), status, f"{name}.means has a NaN or infinite entry"),
            Check(is_valid, status, f"{name}.covs {NOT_A_COVARIANCE}"),
        ]

    def component(self, key: Array) -> Array:
        """The index of a component, drawn by weight."""
        return (thresholds(self.weights) <= jax.random.uniform(key, (), self.weights.dtype)).sum(
            dtype=jnp.int32
        )

    def law(self, place: Place) -> tuple[Law, Any]:
        if place.name != "initial":
            raise ValueError(f"{place.name} is a GaussianMixture, which does not depend on the state")
        mixture = self.with_all_axes(place.name)
        return MixtureLaw(mixture), jax.ShapeDtypeStruct(mixture.means.shape[1:], place.dtype)


@record
class MixtureLaw(Law):
    """A `GaussianMixture` with all its axes, as the start of a general model."""

    mixture: GaussianMixture

    @property
    def takes_inputs(self) -> bool:
        return False

    def sample(self, key: Array, state: Any, inputs: Array | None) -> Any:
        choice, draw = jax.random.split(key)
        chosen = at((self.mixture.means, self.mixture.covs), self.mixture.component(choice))
        return _gaussian(*chosen).sample(draw, None, None)

    def log_density(
        self, value: Any, state: Any, inputs: Array | None, observed: Array | None = None
    ) -> Array:
        def of_component(mean: Array, cov: Array) -> Array:
            return _gaussian(mean, cov).log_density(value, None, None, observed)

        logs = jax.vmap(of_component)(self.mixture.means, self.mixture.covs)
        # A singular component has no density, and neither has the mixture.
        return jnp.where(
            jnp.isnan(logs).any(),
            jnp.nan,
            Weights.of(self.mixture.weights).scaled(logs).shared()[0].logarithm(),
        )

    def checks(self, name: str, status: Status) -> list[Check]:
        return self.mixture.factorized(name, status)[1]


def _gaussian(mean: Array, cov: Array) -> Law:
    return law_of(Gaussian(mean, cov), Place("initial", mean.dtype))[0]
