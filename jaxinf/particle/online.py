"""The filter one step at a time. With one key it draws what `filter` draws."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.arguments import float_dtype
from jaxinf._core.loop import at
from jaxinf._core.maths import constant_unless
from jaxinf.particle.cloud import Cloud, Moved, absorbed, empty_cloud, outcome, resampled
from jaxinf.particle.draws import seed_of, seeds_for
from jaxinf.particle.flow import GeneralFlow
from jaxinf.particle.jumps import without_derivative
from jaxinf.particle.moments import moments_of
from jaxinf.particle.results import ParticleBelief
from jaxinf.particle.series import RESAMPLE, USES, Now, blanked, with_tracking
from jaxinf.statespace.one_step import call_to_begin, call_to_predict, call_to_update
from jaxinf.statespace.posing import Posed

_EDGES = "the {}'s support has edges, which only a whole series can be differentiated past"


class Memory(NamedTuple):
    """What the next step needs."""

    cloud: Cloud
    seed: Array
    step: Array


def begin(method: Any, model: Any, key: Array) -> ParticleBelief:
    """See `jaxinf.begin`."""
    return call_to_begin(_begin, model, method, key, np.zeros((), float_dtype(model)))


def predict(model: Any, belief: ParticleBelief, inputs: Any) -> ParticleBelief:
    """See `jaxinf.predict`."""
    state, like = _examples(belief, model, inputs)
    return call_to_predict(_predict, model, state, inputs, belief.method, belief.memory, like)


def update(model: Any, belief: ParticleBelief, observation: Any, inputs: Any, mask: Any) -> ParticleBelief:
    """See `jaxinf.update`."""
    state, like = _examples(belief, model, observation, inputs)
    return call_to_update(
        _update, model, state, observation, inputs, mask, belief.method, belief.memory, like
    )


def _examples(belief: ParticleBelief, *arguments: Any) -> tuple[Any, Any]:
    """A state, and a number with the dtype of the step."""
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape[1:], leaf.dtype), belief.particles)
    return state, np.zeros((), float_dtype(belief.weights, *arguments))


def _begin(problem: Posed, status: Array, method: Any, key: Array, like: Array) -> ParticleBelief:
    def move(flow: GeneralFlow, cloud: Cloud, now: Now, is_tracked: bool) -> Moved:
        return flow.started(cloud.log_weights, now, is_tracked)

    memory = Memory(empty_cloud(method.n, like.dtype, status), seed_of(key), jnp.int32(0))
    return _belief(move, problem, status, method, memory, like)


def _predict(problem: Posed, status: Array, method: Any, memory: Memory, like: Array) -> ParticleBelief:
    def move(flow: GeneralFlow, cloud: Cloud, now: Now, is_tracked: bool) -> Moved:
        if is_tracked and flow.moves_with_edges(at(cloud.particles, 0), now):
            cloud = cloud._replace(particles=without_derivative(cloud.particles, _EDGES.format("transition")))
        return flow.predicted(*resampled(now.seeds[RESAMPLE], cloud, method, is_tracked)[:2], now, is_tracked)

    return _belief(move, problem, status, method, memory._replace(step=memory.step + 1), like)


def _update(problem: Posed, status: Array, method: Any, memory: Memory, like: Array) -> ParticleBelief:
    def move(flow: GeneralFlow, cloud: Cloud, now: Now, is_tracked: bool) -> Moved:
        particles = cloud.particles
        if is_tracked and flow.has_edges(at(particles, 0), now):
            particles = without_derivative(particles, _EDGES.format("emission"))
        return flow.weighed(Moved(particles, cloud.log_weights, jnp.int32(0)), now, is_tracked)

    return _belief(move, problem, status, method, memory, like)


def _belief(
    move: Callable[..., Moved], problem: Posed, status: Array, method: Any, memory: Memory, like: Array
) -> ParticleBelief:
    def run(arguments: Any, plain: Cloud | None, is_moving: Any) -> Cloud:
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
