"""What the verbs return for `Particle`."""

import dataclasses
from typing import Any

from jax import Array
from jaxtyping import Float

from jaxinf._core.records import record
from jaxinf._core.status import Result


@record
class ParticleFiltered(Result):
    """The filtered particles, summarised at each step. From `failed_step` on the summaries are NaN.

    Attributes:
        mean, cov: of the state. `mean` has the form of the state, and `cov` is of the steps from it.
        effective_sample_size: 1 / Σ weights², before any resampling.
        particles, weights: of the last step or, with `history=True`, of every step. Weights sum to one.
        log_likelihood: the log of an unbiased estimate of the likelihood.
        status: a `Status` code.
        failed_step: the step at which the filter failed, or -1.
    """

    mean: Any
    cov: Float[Array, "time state state"]
    effective_sample_size: Float[Array, " time"]
    particles: Any
    weights: Float[Array, "*time count"]
    log_likelihood: Float[Array, ""]
    status: Array
    failed_step: Array


@record
class ParticleSmoothed(Result):
    """The moments of as many backward paths as there are particles.

    Attributes:
        lag_one_cov: Cov(x[t + 1], x[t]).
        effective_sample_size: 1 / Σ share², over the particles that the paths visit at each step.
        mean, cov, log_likelihood, status, failed_step: as for `ParticleFiltered`.
    """

    mean: Any
    cov: Float[Array, "time state state"]
    lag_one_cov: Float[Array, "time-1 state state"]
    effective_sample_size: Float[Array, " time"]
    log_likelihood: Float[Array, ""]
    status: Array
    failed_step: Array


@record
class ParticlePaths(Result):
    """The fields of `PosteriorSample`, and the step at which the filter failed, or -1."""

    states: Any
    log_likelihood: Float[Array, ""]
    status: Array
    failed_step: Array


@record
class ParticleForecast(Result):
    """The moments of the state and of the observation at each step after a series, and its log-likelihood."""

    mean: Any
    cov: Float[Array, "steps state state"]
    observation_mean: Any
    observation_cov: Float[Array, "steps observed observed"]
    log_likelihood: Float[Array, ""]
    status: Array
    failed_step: Array


@record
class ParticleBelief(Result):
    """The fields of `ParticleFiltered` for the present step, from `begin`, `update` or `predict`."""

    mean: Any
    cov: Float[Array, "state state"]
    effective_sample_size: Float[Array, ""]
    particles: Any
    weights: Float[Array, " count"]
    log_likelihood: Float[Array, ""]
    status: Array
    failed_step: Array
    method: Any
    memory: Any = dataclasses.field(repr=False)
