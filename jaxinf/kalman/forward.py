"""The Kalman filter, on factors of the covariances."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.loop import at
from jaxinf._core.maths import compensated_add, matmul
from jaxinf._core.sweep import Recursion, Swept, sweep
from jaxinf.gaussian.algebra import Recall, Update, condition
from jaxinf.kalman.model import Problem, at_step, is_varying, mean_given
from jaxinf.linalg.factor import Factor, same_to_rounding


class Spread(NamedTuple):
    """The covariance recursion's state after step t. Given y[..t], x[t + 1] = moved u + noise + constant."""

    filtered: Factor
    moved: Array
    noise: Factor | None  # only if it varies with time


class Plan(NamedTuple):
    """What the recursion of the mean needs from that of the covariance."""

    update: Update
    log_normalizers: Array  # of each coordinate's density
    determined: Array  # observed, but known in advance with certainty


class Kept(NamedTuple):
    """What a backward pass needs from a step."""

    update: Update
    filtered: Factor
    recall: Recall


class Running(NamedTuple):
    """What the recursion of the mean carries."""

    predicted: Array
    total: Array  # of the log-likelihood, by coordinate
    error: Array
    largest_state: Array
    contradiction: Array  # the largest innovation of a determined coordinate


def run_forward(problem: Problem, observed: Array, keep: str, skip: bool) -> Swept:
    """Filter a problem whose covariances are factors, skipping settled covariances if `skip`.

    `keep` is "nothing", "moments" (means as outputs, covariances in the table) or "all" (means and
    innovations as outputs, `Kept` in the table).
    """
    initial, transition, emission = vars(problem.model).values()
    skip &= not any(is_varying(p) for part in (transition, emission) for p in (part.matrix, part.cov))
    spread = Spread(initial.cov, initial.cov.loadings, jax.tree.map(jnp.zeros_like, initial.cov))
    zeros = jnp.zeros(observed.shape[1], initial.mean.dtype)
    running = Running(initial.mean, zeros, zeros, jnp.zeros_like(initial.mean), zeros)
    recursion = Recursion(functools.partial(_prepare, keep), functools.partial(_advance, keep), _unchanged)
    return sweep(recursion, (problem, observed), spread, running, len(observed), observed if skip else None)


def contradicted(problem: Problem, running: Running) -> Array:
    """Whether a coordinate that had no variance left differed from its prediction by more than rounding."""
    matrix = jnp.abs(jax.tree.leaves(problem.model.emission.matrix)[0])
    scale = matmul(matrix.max(0) if matrix.ndim == 3 else matrix, running.largest_state)
    return jnp.any(running.contradiction > jnp.sqrt(jnp.finfo(scale.dtype).eps) * scale)


@functools.partial(jax.jit, static_argnums=0)
def _prepare(keep: str, constants: tuple[Problem, Array], spread: Spread, t: Array) -> tuple[Spread, Plan, Any]:
    problem, observed = constants[0], at(constants[1], t)
    model = at_step(problem.model, t)
    predicted = Factor(spread.moved, spread.filtered.variances).plus(spread.noise)
    update, filtered, recall = condition(predicted, model.emission.matrix, model.emission.cov, observed, keep == "all")

    informative = update.precisions != 0
    log_normalizers = jnp.log(jnp.where(informative, update.precisions / math.tau, 1)) / 2
    plan = Plan(update, log_normalizers, observed & ~informative)
    kept = Kept(update, filtered, recall) if recall else filtered.cov() if keep == "moments" else None
    return Spread(filtered, filtered.mapped(model.transition.matrix).loadings, model.transition.cov), plan, kept


@functools.partial(jax.jit, static_argnums=0)
def _advance(keep: str, constants: tuple[Problem, Array], plan: Plan, running: Running, t: Array) -> tuple[Running, Any]:
    problem = constants[0]
    model, y = at_step(problem.model, t), at(problem.observations, t)
    residual = y - mean_given(model.emission, running.predicted, at(problem.inputs, t))
    innovation = matmul(plan.update.decorrelate, jnp.where(jnp.isnan(y), 0, residual))
    mean = running.predicted + matmul(plan.update.gain, innovation)

    log_densities = plan.log_normalizers - innovation * plan.update.precisions * innovation / 2
    running = Running(
        mean_given(model.transition, mean, at(problem.inputs, t + 1)),
        *compensated_add(running.total, running.error, log_densities),
        jnp.maximum(running.largest_state, jnp.abs(mean)),
        jnp.maximum(running.contradiction, jnp.where(plan.determined, jnp.abs(innovation), 0)),
    )
    return running, {"nothing": None, "moments": mean, "all": (mean, innovation)}[keep]


def _unchanged(constants: Any, earlier: Spread, spread: Spread, t: Array) -> Array:
    return same_to_rounding(earlier.filtered, spread.filtered)
