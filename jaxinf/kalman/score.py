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

from jaxinf._core.maths import compensated_add
from jaxinf._core.sweep import Recursion, Schedule, Swept, sweep
from jaxinf.gaussian import Gaussian, LinearGaussian, TimeVarying
from jaxinf.kalman.backward import recalled
from jaxinf.kalman.forward import Kept
from jaxinf.kalman.model import LinearGaussianSSM, Moment, Problem, in_force, map_parameters, split_by_time
from jaxinf.linalg.factor import Factor, rounding_level
from jaxinf.linalg.matrix import apply, diagonal, identity_like, outer, padded, product, transposed


class Curvature(NamedTuple):
    """The covariance recursion's state on entering step t."""

    information: Array  # N of step t + 1
    leverage: Array  # its product with Cov(x[t + 1], u[t]) given y[..t]
    variances: Array  # of u[t + 1], as the scale for noticing a fixed point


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
    totals: Any  # the gradients in the constant parameters
    errors: Any


def run_score(problem: Problem, forward: Swept, schedule: Schedule) -> Problem:
    """The gradient in each leaf of a problem, from its forward pass. A factor's is that of its covariance."""
    constant, moments, start = posed_for_score(problem, forward)
    xs, kept = (moments, forward.outputs), forward.kept
    swept = sweep(SCORING, schedule, constant, start, xs, kept.rows, kept)
    return gathered(problem, swept.outputs, swept.carry.totals, swept.carry.adjoint, swept.state.information)


def _parts(problem: Problem) -> Any:
    """The transition and the emission, with an array of the covariance's shape in place of each factor."""
    return jax.tree.map(
        lambda p: p.loadings if isinstance(p, Factor) else p,
        (problem.model.transition, problem.model.emission),
        is_leaf=lambda p: isinstance(p, Factor),
    )


def posed_for_score(problem: Problem, forward: Swept) -> tuple[Any, Moment, tuple[Curvature, Running]]:
    """The constants, the moments and the start of `SCORING`."""
    parts = _parts(problem)
    constant, moments = split_by_time(
        problem._replace(model=LinearGaussianSSM(problem.model.initial, *parts))
    )
    nothing, flat = (
        jnp.zeros_like(forward.carry.predicted),
        jax.tree.map(jnp.zeros_like, forward.state.filtered),
    )
    lanes = nothing.shape[1:]
    zeros = map_parameters(
        lambda p: jnp.zeros(p.shape[: p.ndim - len(lanes)] + lanes, p.dtype), lambda _: None, parts
    )
    return constant, moments, (Curvature(flat.loadings, *flat), Running(nothing, nothing, zeros, zeros))


def gathered(problem: Problem, outputs: Any, totals: Any, adjoint: Array, information: Array) -> Problem:
    """The gradient, from the outputs and totals of `SCORING`, and r and N of the first step."""
    by_step, observations, inputs = outputs
    transition, emission = map_parameters(
        lambda _, total, __: total,
        lambda values, _, stacked: TimeVarying(stacked[: len(values)]),
        _parts(problem),
        totals,
        by_step,
    )
    if inputs is not None:
        inputs = padded(inputs[0][:-1], (1, 0)) + inputs[1]
    initial = Gaussian(adjoint, (outer(adjoint, adjoint) - information) / 2)
    no_gradient = jax.tree.map(jnp.zeros_like, problem.flat)
    return Problem(LinearGaussianSSM(initial, transition, emission), observations, inputs, no_gradient)


def _sandwich(outside: Array, inside: Array) -> Array:
    return product(transposed(outside), product(inside, outside))


@jax.jit
def _prepare(
    constant: Any, later: Curvature, now: tuple[Moment, Any], kept: Kept
) -> tuple[Curvature, Plan, None]:
    transition, emission = in_force(constant, now[0])
    (decorrelate, gain, precisions), (loadings, variances), recall = kept
    information = _sandwich(transition.matrix, later.information)
    leverage = product(transposed(transition.matrix), later.leverage)

    sensors, full_gain = product(decorrelate, emission.matrix), product(gain, decorrelate)
    remains = identity_like(loadings) - product(gain, sensors)
    of_transition = Expected(product(later.leverage, transposed(loadings)), later.information)
    of_emission = Expected(
        product(transposed(full_gain), identity_like(loadings) - product(leverage, transposed(loadings))),
        product(transposed(decorrelate), precisions[:, None] * decorrelate)
        + _sandwich(full_gain, information),
    )
    earlier = Curvature(
        product(transposed(sensors), precisions[:, None] * sensors) + _sandwich(remains, information),
        product(transposed(sensors), transposed(recall.from_innovation))
        + product(transposed(remains), product(leverage, transposed(recall.from_posterior))),
        variances,
    )
    return earlier, Plan(kept._replace(recall=recall._replace(noise=None)), of_transition, of_emission), None


@jax.jit
def _advance(constant: Any, plan: Plan, running: Running, now: tuple[Moment, Any]) -> tuple[Running, Any]:
    (moment, (mean, innovation)), (update, filtered, recall) = now, plan.kept
    transition, emission = in_force(constant, moment)
    state = mean + apply(filtered.loadings, running.sources)
    carried = apply(transposed(transition.matrix), running.adjoint)
    surprise = update.precisions * innovation - apply(transposed(update.gain), carried)
    surprise = apply(transposed(update.decorrelate), surprise)

    gradients = (
        _gradient(transition, plan.transition, running.adjoint, state, moment.next_inputs),
        _gradient(emission, plan.emission, surprise, state, moment.inputs),
    )
    inputs = None
    if moment.inputs is not None:
        nothing = jnp.zeros((len(moment.inputs), *state.shape[1:]), state.dtype)
        pairs = (transition.input_matrix, running.adjoint), (emission.input_matrix, surprise)
        inputs = [nothing if matrix is None else apply(transposed(matrix), r) for matrix, r in pairs]

    terms = map_parameters(lambda _, term: term, lambda *_: None, constant, gradients)
    sums = jax.tree.map(compensated_add, running.totals, running.errors, terms)
    totals, errors = (jax.tree.map(lambda _, pair, i=i: pair[i], terms, sums) for i in (0, 1))
    adjoint = carried + apply(transposed(emission.matrix), surprise)
    by_step = map_parameters(lambda *_: None, lambda _, term: term, constant, gradients)
    return Running(adjoint, recalled(recall, innovation, running.sources), totals, errors), (
        by_step,
        -surprise,
        inputs,
    )


def _gradient(
    part: LinearGaussian, expected: Expected, adjoint: Array, state: Array, inputs: Any
) -> LinearGaussian:
    """One step's gradient in a conditional, given the gradient in its mean and the smoothed state."""
    return LinearGaussian(
        outer(adjoint, state) - expected.matrix,
        (outer(adjoint, adjoint) - expected.cov) / 2,
        None if part.bias is None else adjoint,
        None if part.input_matrix is None else outer(adjoint, inputs),
    )


def _unchanged(earlier: Curvature, later: Curvature) -> Array:
    roots = jnp.sqrt(jnp.abs(diagonal(later.information)))
    allowed = rounding_level(roots.dtype) * roots
    moved = jnp.abs(later.information - earlier.information) > outer(allowed, roots)
    return ~jnp.any(
        moved | (jnp.abs(later.leverage - earlier.leverage) > outer(allowed, jnp.sqrt(later.variances)))
    )


SCORING = Recursion(_prepare, _advance, _unchanged, reverse=True)
