"""A problem laid out for a loop over time, with the regimes in lanes."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.maths import select
from jaxinf.gaussian import Gaussian, LinearGaussian, TimeVarying
from jaxinf.kalman import LinearGaussianSSM
from jaxinf.kalman.model import is_varying, map_parameters, up_to_last
from jaxinf.kalman.stepwise import twin
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.matrix import identity_like, padded
from jaxinf.switching.covariances import Cov
from jaxinf.switching.hypotheses import Hypotheses
from jaxinf.switching.posing import Problem
from jaxinf.switching.weights import Weights


class Stage(NamedTuple):
    """The parameters of one step, and of the move into it."""

    chain: Any  # the `Weights` of each move between regimes
    transition: LinearGaussian
    emission: LinearGaussian


class Moment(NamedTuple):
    """What changes from step to step."""

    varying: Any
    observation: Array
    inputs: Array | None
    is_first: Array
    matters: Array  # false over padding


class Setting(NamedTuple):
    """What all steps share."""

    constant: Stage
    first_chain: Weights
    sharpness: Array | None  # None if nothing is differentiated

    def at(self, moment: Moment) -> Stage:
        """The stage of a step. The first begins with a move that changes nothing, and needs no own code."""
        stage = map_parameters(lambda own, _: own, lambda _, value: value, self.constant, moment.varying)
        still = jax.tree.map(jnp.zeros_like, stage.transition)
        still = dataclasses.replace(still, matrix=identity_like(still.matrix))
        chain, transition = select(moment.is_first, (self.first_chain, still), stage[:2])
        return Stage(chain, transition, stage.emission)


class Plan(NamedTuple):
    """All that a pass over time needs."""

    setting: Setting
    start: Hypotheses
    moments: Moment  # stacked


def planned(problem: Problem, differentiable: bool, ahead: int = 0) -> Plan:
    """The plan of a problem, with `ahead` further steps that are gaps."""
    model, observations = problem.model, problem.observations
    sharpness = sharpness_of(model.regimes) if differentiable else None
    stage, steps = stage_of(problem, sharpness), len(observations) + ahead
    observations = jnp.concatenate(
        [observations, jnp.full((ahead, observations.shape[1]), jnp.nan, observations.dtype)]
    )

    def for_each_step(values: Any) -> Any:
        return jax.tree.map(lambda leaf: padded(leaf, (steps - len(leaf), 0)), values)

    moments = Moment(
        map_parameters(lambda _: None, for_each_step, stage),
        observations,
        problem.inputs,
        jnp.arange(steps, dtype=jnp.int32) == 0,
        up_to_last(~jnp.isnan(observations)),
    )
    constant = map_parameters(lambda own: own, lambda _: TimeVarying(None), stage)
    start = hypotheses_of(model.initial, model.regimes.initial, problem.factors.initial.cov, sharpness)
    return Plan(Setting(constant, staying(model.initial), sharpness), start, moments)


def staying(like: Array) -> Weights:
    """The chain that leaves each regime where it is."""
    identity = jnp.eye(len(like), dtype=like.dtype)
    return Weights.of(identity).only(identity == 1)


def hypotheses_of(probs: Array, parts: Gaussian, factors: Factor, sharpness: Array | None) -> Hypotheses:
    """From Gaussians along a first axis."""
    mean, factors, cov = _in_lanes((parts.mean, factors, parts.cov), 0)
    return Hypotheses(Weights.of(probs), mean, Cov.of(factors, cov, sharpness))


def stage_of(problem: Problem, sharpness: Array | None) -> Stage:
    """The parameters in lanes. Those that were `TimeVarying` still are."""

    def in_lanes(name: str, make: Any) -> LinearGaussian:
        part, factor = (
            map_parameters(lambda own: _in_lanes(own, 0), lambda own: TimeVarying(_in_lanes(own, 1)), tree)
            for tree in (getattr(problem.model.regimes, name), getattr(problem.factors, name).cov)
        )
        if not is_varying(part.cov):
            return dataclasses.replace(part, cov=make(factor, part.cov, sharpness))
        covs = jax.vmap(make, (0, 0, None))(factor.values, part.cov.values, sharpness)
        return dataclasses.replace(part, cov=TimeVarying(covs))

    chain = map_parameters(Weights.of, lambda own: TimeVarying(Weights.of(own)), problem.model.transition)
    return Stage(chain, in_lanes("transition", Cov.of), in_lanes("emission", Cov.of_sensor))


def sharpness_of(regimes: LinearGaussianSSM) -> Array:
    """The most that any regime can soon learn about each coordinate. It guides rounding alone."""

    def typical(values: Array) -> Array:
        return jnp.sqrt((values * values).sum(0) / max(len(values), 1))

    f, h = (map_parameters(lambda own: own, typical, p) for p in (regimes.transition, regimes.emission))
    found = jax.vmap(twin.sharpness)(*lax.stop_gradient((f.matrix, f.cov, h.matrix, h.cov))).max(0)
    return jnp.where(jnp.isfinite(found), found, 0)


def _in_lanes(tree: Any, axis: int) -> Any:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, axis, -1), tree)
