"""What a trajectory asks of a model's noises, and the linear model of the steps from that trajectory."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.loop import at
from jaxinf._core.maths import constant_unless
from jaxinf.gaussian import Gaussian, LinearGaussian, TimeVarying
from jaxinf.kalman import GaussianSmoothed, LinearGaussianSSM, smooth
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.matrix import apply
from jaxinf.nonlinear.chart import has_manifolds
from jaxinf.statespace.laws import GaussianLaw
from jaxinf.statespace.points import moved, size_of, step_between
from jaxinf.statespace.posing import Dynamics, Moment, Posed


class Errors(NamedTuple):
    """The noises that would give a trajectory and the observations. Unused ones are zero."""

    states: Array  # (time, state): the first is that of the initial law
    observations: Array  # (time, observed)


def errors_of(problem: Posed, path: Any) -> Errors:
    """The errors of a stack of points."""

    def of_move(before: Any, state: Any, moment: Moment) -> Array:
        error = step_between(problem.dynamics.at(moment).transition.mean(before, moment.inputs), state)
        return jnp.where(moment.matters, error, 0)

    initial: Any = problem.initial
    first = step_between(initial.mean(None, None), at(path, 0))
    later = jax.vmap(of_move)(*_pairs(problem, path))
    seen = jax.vmap(lambda state, moment: _of_look(problem.dynamics, state, moment))(path, problem.moments)
    return Errors(jnp.concatenate([first[None], later]), seen)


def _of_look(dynamics: Dynamics, state: Any, moment: Moment) -> Array:
    predicted = dynamics.at(moment).emission.mean(state, moment.inputs)
    return jnp.where(moment.observed, step_between(predicted, moment.observation), 0)


def _pairs(problem: Posed, path: Any) -> tuple[Any, Any, Moment]:
    return jax.tree.map(lambda x: x[:-1], path), *jax.tree.map(lambda x: x[1:], (path, problem.moments))


def linear_move(law: GaussianLaw, before: Any, state: Any, inputs: Array | None) -> LinearGaussian:
    """How a step from `state` depends on one from `before`, which is None for the initial law."""
    zero = jnp.zeros(size_of(state), law.noise.matrix.dtype)
    error = step_between(law.mean(before, inputs), state)

    def landing(step: Array, noise: Array) -> Array:
        mean = law.mean(None if before is None else moved(before, step), inputs)
        return step_between(state, moved(mean, noise))

    if not has_manifolds(state):
        return LinearGaussian(jax.jacfwd(landing)(zero, error), law.noise.matrix, -error)
    matrix, loadings = jax.jacfwd(landing, (0, 1))(zero, error)
    cov = jax.vmap(apply, (None, 0))(loadings, jax.vmap(apply, (None, 0), 1)(loadings, law.noise.matrix))
    return LinearGaussian(matrix, cov, -apply(loadings, error))


def steps_from(problem: Posed, path: Any) -> GaussianSmoothed:
    """The posterior of the steps from a trajectory, in the linear model there. Its mean is Gauss-Newton's."""

    def move(before: Any, state: Any, moment: Moment) -> LinearGaussian:
        law = problem.dynamics.at(moment).transition
        # A function may be undefined where it is not used, and zero times NaN would reach the gradient.
        linear = linear_move(*constant_unless(moment.matters, (law, before, state, moment.inputs)))
        matrix, bias = (jnp.where(moment.matters, part, 0) for part in (linear.matrix, linear.bias))
        return LinearGaussian(matrix, jnp.where(moment.matters, linear.cov, law.noise.matrix), bias)

    def look(state: Any, moment: Moment) -> tuple[Array, Array, Array]:
        def error(step: Array) -> tuple[Array, Array]:
            given = problem.dynamics, moved(state, step), moment
            value = _of_look(*constant_unless(moment.observed.any(), given))
            return -value, jnp.where(moment.observed, value, jnp.nan)

        cov = problem.dynamics.at(moment).emission.noise.matrix
        return *jax.jacfwd(error, has_aux=True)(jnp.zeros(size_of(state), cov.dtype)), cov

    initial: Any = problem.initial
    first, later = linear_move(initial, None, at(path, 0), None), jax.vmap(move)(*_pairs(problem, path))
    matrices, observations, covs = jax.vmap(look)(path, problem.moments)
    # A constant covariance is factored once.
    noise, sensor = (law.noise for law in problem.dynamics)
    is_constant = not (isinstance(noise, TimeVarying) or has_manifolds(path))
    model = LinearGaussianSSM(
        Gaussian(first.bias, first.cov),
        LinearGaussian(
            TimeVarying(later.matrix),
            noise.matrix if is_constant else TimeVarying(later.cov),
            TimeVarying(later.bias),
        ),
        LinearGaussian(
            TimeVarying(matrices), TimeVarying(covs) if isinstance(sensor, TimeVarying) else sensor.matrix
        ),
    )
    return smooth(model, observations)


def noise_factors(problem: Posed) -> tuple[Factor, Factor]:
    """The factor of each of the `Errors`, stacked over time."""

    def at_step(moment: Moment) -> tuple[Factor, Factor]:
        transition, emission = (law.noise.factor for law in problem.dynamics.at(moment))
        return transition, emission._replace(
            loadings=jnp.where(moment.observed[:, None], emission.loadings, 0)
        )

    initial: Any = problem.initial
    states, observations = jax.vmap(at_step)(lax.stop_gradient(problem.moments))
    return jax.tree.map(
        lambda stack, first: stack.at[0].set(first), states, initial.noise.factor
    ), observations
