"""The particle filter as a `method=`."""

import dataclasses
import numbers
from typing import Any, ClassVar

from jax import Array

from jaxinf._core.algorithm import Algorithm
from jaxinf._core.arguments import as_count, as_key, float_dtype
from jaxinf._core.records import record, static
from jaxinf.particle import online, tasks
from jaxinf.particle.resampling import SCHEMES
from jaxinf.particle.results import (
    ParticleBelief,
    ParticleFiltered,
    ParticleForecast,
    ParticlePaths,
    ParticleSmoothed,
)
from jaxinf.statespace import Density, NonlinearGaussian
from jaxinf.statespace.calls import call

_MOST_PARTICLES = 10**8
_PROPOSALS = "proposal", "initial_proposal"


@record
class Particle(Algorithm):
    """Sampling-importance-resampling. On a `SwitchingSSM` the particles are over regimes alone.

    The likelihood's estimate is unbiased. Derivatives of `log_likelihood`, `filter` and `forecast` are
    consistent estimates of the exact ones, and not the slopes of the estimate at a fixed key.

    Args:
        n: the number of particles, up to 10⁸.
        resampling: "systematic", "stratified" or "multinomial".
        threshold: resample when the effective sample size is below this share of n. At 1, always.
        proposal: draws in place of the transition, and sees the observation. It is a `Density` with
            `sample(key, previous, y)` and `log_density(x, previous, y)`, or a `NonlinearGaussian` with
            `function(previous, y)`. A step with a missing coordinate uses the transition.
        initial_proposal: the same for the first step, without `previous`.
        history: whether `filter` returns the particles and weights of every step.

    Reference: Bishop, Pattern Recognition and Machine Learning, section 13.3.4.
    """

    n: int = static(default=1000)
    resampling: str = static(default="systematic")
    threshold: float = static(default=0.5)
    proposal: Any = None
    initial_proposal: Any = None
    history: bool = static(default=False)

    is_random: ClassVar[bool] = True

    def filter(
        self, model: Any, observations: Any, *, key: Array, inputs: Any = None, mask: Any = None
    ) -> ParticleFiltered:
        """See `jaxinf.filter`."""
        return self._call(tasks.filtered, model, observations, inputs, mask, key)

    def log_likelihood(
        self, model: Any, observations: Any, *, key: Array, inputs: Any = None, mask: Any = None
    ) -> Array:
        """See `jaxinf.log_likelihood`."""
        return self._call(tasks.likelihood, model, observations, inputs, mask, key).log_likelihood

    def smooth(
        self, model: Any, observations: Any, *, key: Array, inputs: Any = None, mask: Any = None
    ) -> ParticleSmoothed:
        """See `jaxinf.smooth`."""
        return self._call(tasks.smoothed, model, observations, inputs, mask, key)

    def sample_posterior(
        self,
        key: Array,
        model: Any,
        observations: Any,
        draws: int | None,
        *,
        inputs: Any = None,
        mask: Any = None,
    ) -> ParticlePaths:
        """See `jaxinf.sample_posterior`. All paths are drawn from one run of the filter."""
        draws = None if draws is None else as_count(draws, "draws")
        return self._call(tasks.paths, model, observations, inputs, mask, as_key(key), draws)

    def forecast(
        self, model: Any, observations: Any, steps: int, *, key: Array, inputs: Any = None, mask: Any = None
    ) -> ParticleForecast:
        """See `jaxinf.forecast`."""
        steps = as_count(steps, "steps")
        return self._call(tasks.forecast, model, observations, inputs, mask, key, steps, ahead=steps)

    def begin(self, model: Any, *, key: Array, lag: int = 0) -> ParticleBelief:
        """See `jaxinf.begin`."""
        if lag != 0:
            raise ValueError(f"lag is {lag}, but Particle has no fixed-lag smoother")
        if self.has_proposal:
            raise ValueError("method has a proposal, but predict draws before the observation is known")
        return online.begin(self.checked(), model, key)

    def update(
        self, model: Any, belief: ParticleBelief, observation: Any, *, inputs: Any = None, mask: Any = None
    ) -> ParticleBelief:
        """See `jaxinf.update`."""
        return online.update(model, belief, observation, inputs, mask)

    def predict(self, model: Any, belief: ParticleBelief, *, inputs: Any = None) -> ParticleBelief:
        """See `jaxinf.predict`."""
        return online.predict(model, belief, inputs)

    @property
    def has_proposal(self) -> bool:
        """Whether either proposal is given."""
        return self.proposal is not None or self.initial_proposal is not None

    def checked(self) -> "Particle":
        """Itself, or `ValueError` if an option is invalid."""
        if as_count(self.n, "n") > _MOST_PARTICLES:
            raise ValueError(f"n is {self.n}: expected at most {_MOST_PARTICLES} particles")
        if self.resampling not in SCHEMES:
            raise ValueError(f"resampling is {self.resampling!r}: expected one of {', '.join(SCHEMES)}")
        if not (isinstance(self.threshold, numbers.Real) and 0 <= float(self.threshold) <= 1):
            raise ValueError(f"threshold is {self.threshold!r}: expected a share of n, from 0 to 1")
        for name in _PROPOSALS:
            if not isinstance(part := getattr(self, name), Density | NonlinearGaussian | None):
                raise ValueError(
                    f"{name} is of type {type(part).__name__}: expected a Density or a NonlinearGaussian"
                )
        return dataclasses.replace(self, n=int(self.n), threshold=float(self.threshold))

    def _call(
        self, task: Any, model: Any, observations: Any, inputs: Any, mask: Any, *options: Any, ahead: int = 0
    ) -> Any:
        method = self.checked()
        for name in _PROPOSALS:
            if (part := getattr(self, name)) is not None:
                part = part.as_arrays(name, float_dtype(model, observations, inputs))
                method = dataclasses.replace(method, **{name: part})
        return call(task, model, observations, inputs, mask, method, *options, ahead=ahead)
