"""The verbs on a whole series of a general model, as they run under jit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.status import Status, first_failure
from jaxinf.linalg.matrix import symmetric_part
from jaxinf.particle.backward import history_of, walk_back
from jaxinf.particle.cloud import Cloud, empty_cloud, outcome
from jaxinf.particle.draws import seed_of
from jaxinf.particle.flow import GeneralFlow
from jaxinf.particle.jumps import without_derivative
from jaxinf.particle.moments import centered, cross_cov, moments_of
from jaxinf.particle.results import ParticleFiltered, ParticleForecast, ParticlePaths, ParticleSmoothed
from jaxinf.particle.series import Now, Series, blanked, follow, series_of
from jaxinf.statespace.conditionals import Conditional, Place
from jaxinf.statespace.laws import Several
from jaxinf.statespace.posing import Posed


class _ProposalPlace(Place):
    @property
    def given(self) -> dict[str, Any]:
        return dict(zip(("previous", "y")[-len(self.state.values) :], self.state.values, strict=True))


def dtype_of(problem: Posed) -> np.dtype:
    """The dtype of the computation."""
    return jax.tree.leaves(problem.moments.observation)[0].dtype


def _series(problem: Posed, status: Array, method: Any, key: Array) -> Series:
    moments, dtype = problem.moments, dtype_of(problem)
    state = jax.eval_shape(lambda law: law.sample(jax.random.key(0), None, None), problem.initial)
    observation, inputs = jax.eval_shape(
        lambda: jax.tree.map(lambda leaf: leaf[0], (moments.observation, moments.inputs))
    )
    laws, checks = [], []
    for name, given in (
        ("initial_proposal", Several((observation,))),
        ("proposal", Several((state, observation))),
    ):
        part: Conditional | None = getattr(method, name)
        place = _ProposalPlace(name, dtype, len(moments.observed) - 1, given, inputs, state)
        laws.append(None if part is None else part.law(place)[0])
        checks += [] if laws[-1] is None else laws[-1].checks(name, Status.INVALID_PROPOSAL)
    status = jnp.where(status == 0, first_failure(checks), status)
    flow = GeneralFlow(problem.initial, problem.dynamics, laws[0], laws[1])
    start = empty_cloud(method.n, dtype, status)
    return series_of(flow, moments, moments.observed, moments.matters, seed_of(key), start)


def likelihood(problem: Posed, status: Array, method: Any, key: Array) -> ParticlePaths:
    """A result without states."""
    return ParticlePaths(None, *outcome(follow(method, _series(problem, status, method, key))[0]))


def filtered(problem: Posed, status: Array, method: Any, key: Array) -> ParticleFiltered:
    """See `jaxinf.filter`."""

    def read(flow: Any, cloud: Cloud, ancestors: Array, now: Now) -> Any:
        kept = (cloud.particles, cloud.weights) if method.history else None
        return (*moments_of(cloud.particles, cloud.weights), cloud.effective_size), kept

    end, (summaries, kept) = follow(method, _series(problem, status, method, key), read)
    (mean, cov, sizes), (particles, weights) = summaries, kept or (end.particles, end.weights)
    return ParticleFiltered(mean, cov, sizes, particles, weights, *outcome(end))


def forecast(problem: Posed, status: Array, method: Any, key: Array, steps: int) -> ParticleForecast:
    """See `jaxinf.forecast`."""
    first = len(problem.moments.observed) - steps

    def read(flow: GeneralFlow, cloud: Cloud, ancestors: Array, now: Now) -> Any:
        def ahead() -> Any:
            return *moments_of(cloud.particles, cloud.weights), *flow.observation_moments(cloud, now)

        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(ahead))
        return jax.lax.cond(now.step >= first, ahead, lambda: nothing)

    end, readings = follow(method, _series(problem, status, method, key), read)
    mean, cov, observation_mean, observation_cov = jax.tree.map(lambda leaf: leaf[first:], readings)
    return ParticleForecast(mean, cov, observation_mean, observation_cov, *outcome(end))


def smoothed(problem: Posed, status: Array, method: Any, key: Array) -> ParticleSmoothed:
    """See `jaxinf.smooth`."""
    equal = jnp.full(method.n, 1 / method.n, dtype_of(problem))

    def read(states: Any, later: Any, indices: Array) -> Any:
        (mean, steps), shares = centered(states, equal), jnp.zeros_like(equal).at[indices].add(equal)
        lag_one_cov = cross_cov(equal, centered(later, equal)[1], steps)
        return mean, symmetric_part(cross_cov(equal, steps, steps)), lag_one_cov, 1 / (shares**2).sum()

    end, (mean, cov, lag_one_cov, sizes) = _paths(problem, status, method, key, method.n, read)
    return ParticleSmoothed(mean, cov, lag_one_cov[:-1], sizes, *outcome(end))


def paths(problem: Posed, status: Array, method: Any, key: Array, draws: int | None) -> ParticlePaths:
    """See `jaxinf.sample_posterior`."""
    end, states = _paths(problem, status, method, key, draws or 1, lambda states, *_: states)
    states = jax.tree.map(lambda leaf: leaf[:, 0] if draws is None else leaf.swapaxes(0, 1), states)
    return ParticlePaths(states, *outcome(end))


def _paths(
    problem: Posed, status: Array, method: Any, key: Array, draws: int, read: Any
) -> tuple[Cloud, Any]:
    series = without_derivative(
        _series(problem, status, method, key),
        "paths drawn backward among particles have no derivative: differentiate log_likelihood, filter or"
        " forecast, or put jax.lax.stop_gradient round the model",
    )
    end, history = follow(method, series, history_of)
    return end, blanked(end.status != 0, walk_back(series, history, draws, read))
