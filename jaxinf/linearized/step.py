"""One prediction and one update of a Gaussian belief about a point."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxinf.gaussian.algebra import Recall, Update
from jaxinf.kalman.stepwise.spread import Spread
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.matrix import apply
from jaxinf.linearized.iteration import Sight, iterated
from jaxinf.linearized.linearizers import Linearization, Nodes, is_curved, linearize, magnitudes, transport
from jaxinf.linearized.recall import Recalling
from jaxinf.linearized.spreads import added, conditioned, for_points, mapped, reduced, spread_of, triangular
from jaxinf.statespace.points import moved, size_of, step_between


class Estimate(NamedTuple):
    """x = moved(mean, δ), where δ is Gaussian with mean zero and this spread."""

    mean: Any
    spread: Spread

    def cov(self) -> Array:
        """The covariance of δ."""
        return self.spread.cov()


class Move(NamedTuple):
    """A linearised transition: the next δ is matrix δ + noise."""

    matrix: Array
    noise: Spread


class Look(NamedTuple):
    """What an update found. Steps are from the predicted mean."""

    sight: Sight
    update: Update
    innovation: Array  # decorrelated
    turn: Array | None  # from steps to the coordinates at the new mean
    log_density: Array
    is_contradicted: Array  # whether a coordinate that was known in advance differs from its prediction
    root: Factor | None  # of the prior, if it placed sigma points
    recall: Recall | None


def rule_for(method: Any, law: Any, point: Any) -> Nodes | None:
    """The method's sigma points, which a linear law does not need."""
    return None if law.is_linear else method.nodes(size_of(point))


def first_estimate(initial: Any) -> Estimate:
    """The initial `GaussianLaw` as an estimate."""
    return Estimate(initial.mean(None, None), triangular(spread_of(initial.noise)))


def noise_of(law: Any, found: Linearization) -> Spread:
    """The law's own noise, and what the linearisation leaves out."""
    return added(spread_of(law.noise), None if found.extra is None else spread_of(found.extra))


def predict(method: Any, law: Any, estimate: Estimate, inputs: Any) -> tuple[Estimate, Move]:
    """The estimate after a transition. Its factor is wide, until `update` or `reduced` reduces it.

    The factor that is given must be triangular, unless the state is on a manifold.
    """
    rule, spread = rule_for(method, law, estimate.mean), estimate.spread
    root = spread.factor
    if rule is not None:
        root = triangular(spread).factor if is_curved(estimate.mean) else for_points(root)
    found = linearize(rule, law, estimate.mean, root, inputs)
    move = Move(found.matrix, noise_of(law, found))
    return Estimate(found.predicted, added(mapped(spread, move.matrix), move.noise)), move


def update(
    method: Any,
    law: Any,
    prior: Estimate,
    observation: Any,
    observed: Array,
    inputs: Any,
    recalling: Recalling | None = None,
) -> tuple[Estimate, Look]:
    """The estimate after the observed coordinates are seen."""
    rule, spread = rule_for(method, law, prior.mean), prior.spread
    root = spread if rule is None else reduced(spread)
    points = None if rule is None else for_points(root.factor)
    step = None
    if method.iterations > 1 and not law.is_linear:
        sight, step = iterated(method.iterations, rule, law, prior.mean, root, observation, observed, inputs)
    else:
        found = linearize(rule, law, prior.mean, points or root.factor, inputs)
        residual = jnp.where(observed, step_between(found.predicted, observation), 0)
        sight = Sight(found.matrix, noise_of(law, found), found.predicted, residual)

    if recalling is None:
        (found_update, spread), recall = conditioned(root, sight.matrix, sight.noise, observed), None
    else:
        found_update, factor, recall = recalling(spread.factor, sight.matrix, sight.noise.factor, observed)
        spread = spread_of(factor)
    decorrelate, gain, precisions = found_update
    innovation = apply(decorrelate, sight.residual)
    step = apply(gain, innovation) if step is None else step
    log_normalizers = jnp.log(jnp.where(precisions != 0, precisions / math.tau, 1))
    log_density = (log_normalizers - innovation * precisions * innovation).sum() / 2

    sizes = magnitudes(observation) + apply(jnp.abs(sight.matrix), magnitudes(prior.mean))
    allowed = math.sqrt(jnp.finfo(step.dtype).eps) * apply(jnp.abs(decorrelate), sizes)
    differs = observed & (precisions == 0) & (jnp.abs(innovation) > lax.stop_gradient(allowed))
    turn = transport(prior.mean, step)
    look = Look(sight, found_update, innovation, turn, log_density, differs.any(), points, recall)
    return Estimate(moved(prior.mean, step), mapped(spread, turn)), look
