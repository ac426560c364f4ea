"""Simulation of a switching model."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf import kalman
from jaxinf._core.arguments import as_count, as_key
from jaxinf._core.loop import at
from jaxinf._core.maths import constant_unless, nan_unless
from jaxinf._core.records import record
from jaxinf._core.sample import Sample
from jaxinf.gaussian import TimeVarying
from jaxinf.hmm.simulate import walk
from jaxinf.hmm.transitions import as_operator
from jaxinf.kalman import LinearGaussianSSM
from jaxinf.kalman.model import map_parameters
from jaxinf.switching.model import SwitchingSSM
from jaxinf.switching.posing import Problem, call


@record
class SwitchingSample(Sample):
    """A simulated series with its `regimes`, which are -1 after a failure."""

    regimes: Array


def sample(key: Array, model: SwitchingSSM, steps: int, *, inputs: Any = None) -> SwitchingSample:
    """Draw regimes, states and observations. See `jaxinf.sample`."""
    steps = as_count(steps, "steps")
    return call(drawn, model, None, inputs, None, as_key(key), steps, ahead=steps)


def along(regimes: LinearGaussianSSM, path: Array) -> LinearGaussianSSM:
    """The linear-Gaussian model that holds on one path of regimes, given those of a `Problem`."""

    def chosen(part: Any, path: Array) -> Any:
        return map_parameters(
            lambda each: TimeVarying(each[path]), lambda each: TimeVarying(jax.vmap(at)(each, path)), part
        )

    return LinearGaussianSSM(
        at(regimes.initial, path[0]), chosen(regimes.transition, path[1:]), chosen(regimes.emission, path)
    )


def drawn(problem: Problem, status: Array, key: Array, steps: int) -> SwitchingSample:
    """A sample, given the status of the arguments."""
    model, inputs = constant_unless(status == 0, (problem.model, problem.inputs))
    chain_key, state_key = jax.random.split(key)
    path = walk(chain_key, model.initial, as_operator(model.transition), steps)
    series = kalman.sample(state_key, along(model.regimes, path), steps, inputs=inputs)
    status = jnp.where(status == 0, series.status, status)
    states, observations = nan_unless(status == 0, tuple(series))
    return SwitchingSample(states, observations, status, jnp.where(status == 0, path, -1))
