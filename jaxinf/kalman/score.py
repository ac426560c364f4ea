"""The gradient of the log-likelihood, by the adjoint (disturbance) smoother.

With r and −N the gradient and Hessian of the log-likelihood in a step's predicted mean, the gradient in the
covariance of the noise that entered there is (r rᵀ − N) / 2, whether or not that is singular (Durbin and
Koopman, Time Series Analysis by State Space Methods, sections 4.5 and 7.3.3). The gradients in the matrices
need N P, which under a wide prior is a rounding error times a huge number. So it has its own recursion, in
the coordinates of `jaxinf.kalman.backward`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.loop import at
from jaxinf._core.maths import compensated_add, matmul
from jaxinf._core.sweep import Recursion, Swept, sweep
from jaxinf.gaussian import Gaussian, LinearGaussian, TimeVarying
from jaxinf.kalman.backward import recalled
from jaxinf.kalman.forward import Kept
from jaxinf.kalman.model import LinearGaussianSSM, Problem, at_step, is_varying
from jaxinf.linalg.factor import rounding_level
from jaxinf.linalg.matrix import diagonal, outer, product


class Curvature(NamedTuple):
    """N of step t + 1, and its product with Cov(x[t + 1], u[t]) given y[..t]."""

    information: Array
    leverage: Array


class Expected(NamedTuple):
    """The parts of a conditional's gradient that do not depend on the observed values."""

    matrix: Array
    cov: Array


class Plan(NamedTuple):
    """What the recursion of r needs from that of N."""

    kept: Kept
    transition: Expected
    emission: Expected


class Running(NamedTuple):
    """What the recursion of r carries into step t."""

    adjoint: Array  # r of step t + 1
    sources: Array  # the smoothed mean of u[t]
    totals: Any  # the gradients in the constant parameters, each with its rounding error


def run_score(problem: Problem, forward: Swept) -> Problem:
    """The gradient in every leaf of a problem, given with plain covariances, from its forward pass."""
    model, steps = problem.model, len(problem.observations)
    parts = model.transition, model.emission
    zeros = jax.tree.map(lambda p: None if is_varying(p) else jnp.zeros_like(p), parts, is_leaf=is_varying)
    nothing = jnp.zeros_like(model.initial.mean)
    flat = Curvature(outer(nothing, nothing), outer(nothing, nothing))
    recursion = Recursion(_prepare, _advance, _unchanged, reverse=True)
    running = Running(nothing, nothing, (zeros, zeros))
    swept = sweep(recursion, (problem, forward), flat, running, steps, forward.rows)

    by_step, observations, inputs = swept.outputs

    def gradient(parameter: Any, total: Any, stacked: Any) -> Any:
        return TimeVarying(stacked[: len(parameter.values)]) if is_varying(parameter) else total

    transition, emission = jax.tree.map(gradient, parts, swept.carry.totals[0], by_step, is_leaf=is_varying)
    if inputs is not None:
        inputs = jnp.pad(inputs[0][:-1], ((1, 0), (0, 0))) + inputs[1]
    adjoint = swept.carry.adjoint
    initial = Gaussian(adjoint, (outer(adjoint, adjoint) - swept.state.information) / 2)
    return Problem(LinearGaussianSSM(initial, transition, emission), observations, inputs)


@jax.jit
def _prepare(constants: tuple[Problem, Swept], later: Curvature, t: Array) -> tuple[Curvature, Plan, None]:
    model, kept = at_step(constants[0].model, t), constants[1].kept(t)
    (decorrelate, gain, precisions), (loadings, _), recall = kept
    move = model.transition.matrix
    information = product(move.T, product(later.information, move))
    leverage = product(move.T, later.leverage)

    sensors, full_gain = product(decorrelate, model.emission.matrix), product(gain, decorrelate)
    identity = jnp.eye(len(move), dtype=move.dtype)
    remains = identity - product(gain, sensors)
    transition = Expected(product(later.leverage, loadings.T), later.information)
    emission = Expected(
        product(full_gain.T, identity - product(leverage, loadings.T)),
        product(decorrelate.T * precisions[None], decorrelate) + product(full_gain.T, product(information, full_gain)),
    )
    earlier = Curvature(
        product(sensors.T * precisions[None], sensors) + product(remains.T, product(information, remains)),
        product(sensors.T, recall.from_innovation.T) + product(remains.T, product(leverage, recall.from_posterior.T)),
    )
    return earlier, Plan(kept, transition, emission), None


@jax.jit
def _advance(constants: tuple[Problem, Swept], plan: Plan, running: Running, t: Array) -> tuple[Running, Any]:
    (problem, forward), (update, filtered, recall) = constants, plan.kept
    model, (mean, innovation) = at_step(problem.model, t), at(forward.outputs, t)
    state = mean + matmul(filtered.loadings, running.sources)
    carried = matmul(running.adjoint, model.transition.matrix)
    surprise = matmul(update.precisions * innovation - matmul(carried, update.gain), update.decorrelate)

    gradients = (
        _gradient(model.transition, plan.transition, running.adjoint, state, at(problem.inputs, t + 1)),
        _gradient(model.emission, plan.emission, surprise, state, at(problem.inputs, t)),
    )
    inputs = None
    if problem.inputs is not None:
        pairs = (running.adjoint, model.transition.input_matrix), (surprise, model.emission.input_matrix)
        inputs = [jnp.zeros_like(problem.inputs[0]) if b is None else matmul(r, b) for r, b in pairs]

    parts = problem.model.transition, problem.model.emission

    def pick(varying: bool) -> Any:
        return jax.tree.map(lambda p, g: g if is_varying(p) == varying else None, parts, gradients, is_leaf=is_varying)

    sums = jax.tree.map(compensated_add, *running.totals, pick(False))
    totals = tuple(jax.tree.map(lambda _, pair, i=i: pair[i], running.totals[0], sums) for i in (0, 1))
    adjoint = carried + matmul(surprise, model.emission.matrix)
    return Running(adjoint, recalled(recall, innovation, running.sources), totals), (pick(True), -surprise, inputs)


def _gradient(part: LinearGaussian, expected: Expected, adjoint: Array, state: Array, inputs: Any) -> LinearGaussian:
    """One step's gradient in a conditional, given the gradient in its mean and the smoothed state."""
    return LinearGaussian(
        outer(adjoint, state) - expected.matrix,
        (outer(adjoint, adjoint) - expected.cov) / 2,
        None if part.bias is None else adjoint,
        None if part.input_matrix is None else outer(adjoint, inputs),
    )


def _unchanged(constants: tuple[Problem, Swept], earlier: Curvature, later: Curvature, t: Array) -> Array:
    scale = rounding_level(later.information.dtype) * jnp.sqrt(jnp.abs(diagonal(later.information)))
    deviations = jnp.sqrt(constants[1].kept(t).filtered.variances)
    columns = jnp.sqrt(jnp.abs(diagonal(later.information)))
    same_information = jnp.abs(later.information - earlier.information) <= outer(scale, columns)
    return jnp.all(same_information & (jnp.abs(later.leverage - earlier.leverage) <= outer(scale, deviations)))
