"""The filter one step at a time. With one key it draws what `filter` draws."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.arguments import as_array, float_dtype
from jaxinf._core.loop import at
from jaxinf._core.maths import constant_unless
from jaxinf.gaussian import Gaussian
from jaxinf.kalman import LinearGaussianSSM
from jaxinf.kalman.model import is_varying
from jaxinf.particle.cloud import Cloud, Moved, absorbed, empty_cloud, outcome, resampled
from jaxinf.particle.draws import seed_of, seeds_for
from jaxinf.particle.flow import GeneralFlow
from jaxinf.particle.jumps import without_derivative
from jaxinf.particle.moments import moments_of
from jaxinf.particle.results import ParticleBelief
from jaxinf.particle.series import RESAMPLE, USES, Now, blanked, with_tracking
from jaxinf.statespace import Density, GeneralSSM, NonlinearSSM
from jaxinf.statespace.calls import call
from jaxinf.statespace.points import as_point
from jaxinf.statespace.posing import Posed

# A call poses only the part of the model that it uses, since the others may need inputs that it lacks.
_STAY = Density(lambda key, state, *inputs: state)
_BLIND = Density(lambda key, state, *inputs: 0.0)


class Memory(NamedTuple):
    """What the next step needs."""

    cloud: Cloud
    seed: Array
    step: Array


def begin(method: Any, model: Any, key: Array) -> ParticleBelief:
    """See `jaxinf.begin`."""
    _expect_constant(model)
    like = np.zeros((), float_dtype(model))
    if not isinstance(model, LinearGaussianSSM) or isinstance(model.initial, Gaussian):
        model = GeneralSSM(model.initial, _STAY, Density(_constant, parameters=like))
    return call(_begin, model, None, None, None, method, key, like, ahead=1)


def predict(model: Any, belief: ParticleBelief, inputs: Any) -> ParticleBelief:
    """See `jaxinf.predict`."""
    _expect_constant(model)
    model = GeneralSSM(_start_like(belief), model.transition, _BLIND)
    like = np.zeros((), float_dtype(model, inputs))
    return call(
        _predict, model, None, _one_step(inputs, "inputs"), None, belief.method, belief.memory, like, ahead=1
    )


def update(model: Any, belief: ParticleBelief, observation: Any, inputs: Any, mask: Any) -> ParticleBelief:
    """See `jaxinf.update`."""
    _expect_constant(model)
    model = GeneralSSM(_start_like(belief), _STAY, model.emission)
    like = np.zeros((), float_dtype(model, observation, inputs))
    series = jax.tree.map(lambda leaf: leaf[None], as_point(observation, "observation", like.dtype))
    data = series, _one_step(inputs, "inputs"), _one_step(mask, "mask")
    return call(_update, model, *data, belief.method, belief.memory, like)


def _expect_constant(model: Any) -> None:
    if not isinstance(model, GeneralSSM | NonlinearSSM | LinearGaussianSSM):
        raise ValueError(f"model is of type {type(model).__name__}, which Particle cannot take step by step")
    if any(map(is_varying, jax.tree.leaves(model, is_leaf=is_varying))):
        raise ValueError("model holds a TimeVarying: pass each step's own values to update and predict")


def _one_step(value: Any, name: str) -> Any:
    return None if value is None else as_array(value, name)[None]


def _constant(value: Array, *unused: Any) -> Array:
    return value


def _start_like(belief: ParticleBelief) -> Density:
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape[1:], leaf.dtype), belief.particles)
    return Density(_first, parameters=(zeros, np.zeros((), belief.weights.dtype)))


def _first(pair: tuple[Any, Array], key: Array) -> Any:
    return pair[0]


def _begin(problem: Posed, status: Array, method: Any, key: Array, like: Array) -> ParticleBelief:
    def move(flow: GeneralFlow, cloud: Cloud, now: Now, is_tracked: bool) -> Moved:
        return flow.started(cloud.log_weights, now, is_tracked)

    memory = Memory(empty_cloud(method.n, like.dtype, status), seed_of(key), jnp.int32(0))
    return _belief(move, problem, status, method, memory, like)


def _predict(problem: Posed, status: Array, method: Any, memory: Memory, like: Array) -> ParticleBelief:
    def move(flow: GeneralFlow, cloud: Cloud, now: Now, is_tracked: bool) -> Moved:
        return flow.predicted(*resampled(now.seeds[RESAMPLE], cloud, method, is_tracked)[:2], now, is_tracked)

    return _belief(move, problem, status, method, memory._replace(step=memory.step + 1), like)


def _update(problem: Posed, status: Array, method: Any, memory: Memory, like: Array) -> ParticleBelief:
    def move(flow: GeneralFlow, cloud: Cloud, now: Now, is_tracked: bool) -> Moved:
        particles = cloud.particles
        if is_tracked and flow.has_edges(at(particles, 0), now):
            message = "the emission's support has edges, which only a whole series can be differentiated past"
            particles = without_derivative(particles, message)
        return flow.weighed(Moved(particles, cloud.log_weights, jnp.int32(0)), now, is_tracked)

    return _belief(move, problem, status, method, memory, like)


def _belief(
    move: Callable[..., Moved], problem: Posed, status: Array, method: Any, memory: Memory, like: Array
) -> ParticleBelief:
    def run(arguments: Any, plain: Cloud | None) -> Cloud:
        def gated(tree: Any) -> Any:
            return tree if plain is None else constant_unless(plain.status == 0, tree)

        flow, cloud, now = gated(arguments)
        return gated(absorbed(cloud, move(flow, cloud, now, plain is not None), now.is_observed, now.step))

    cloud = jax.tree.map(lambda x: x.astype(like.dtype) if x.dtype.kind == "f" else x, memory.cloud)
    cloud = cloud._replace(status=jnp.where(cloud.status == 0, status, cloud.status))
    moment = at(problem.moments, 0)
    is_observed = jnp.asarray(False) if moment.observed is None else moment.observed.any()
    now = Now(memory.step, seeds_for(memory.seed, memory.step, USES), is_observed, moment)
    cloud = with_tracking(run, (GeneralFlow(problem.initial, problem.dynamics, None, None), cloud, now))
    particles, weights = constant_unless(cloud.status == 0, (cloud.particles, cloud.weights))
    mean, cov, size, particles, weights = blanked(
        cloud.status != 0, (*moments_of(particles, weights), cloud.effective_size, particles, weights)
    )
    return ParticleBelief(
        mean, cov, size, particles, weights, *outcome(cloud), method, memory._replace(cloud=cloud)
    )
