"""Derivatives of a fit, by the implicit function theorem. A fit that is not differentiated runs none of this.

They are those of the maximum, whichever method found it: the start and the method's options have none.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.maths import matmul
from jaxinf._core.rules import with_its_rule
from jaxinf.learning.curvature import curvature_at
from jaxinf.learning.descent import Objective
from jaxinf.learning.family import Problem


class Maximum(NamedTuple):
    """The parts of a fit that have derivatives."""

    model: Any
    log_likelihood: Array
    objective: Array


def _learns(problem: Problem) -> bool:
    return not all(pattern.is_fixed for pattern in problem.patterns.values())


@jax.custom_jvp
def as_function_of(problem: Problem, maximum: Maximum) -> Maximum:
    """The maximum, with its derivatives in the problem, whose model has its patterns."""
    return maximum


@as_function_of.defjvp
def _maximum_rule(
    primals: tuple[Problem, Maximum], tangents: tuple[Problem, Maximum]
) -> tuple[Maximum, Maximum]:
    (problem, maximum), (direction, _) = primals, tangents
    if not _learns(problem):

        def evaluated(p: Problem) -> Maximum:
            log_likelihood = p.log_likelihood(p.model)
            return Maximum(p.model, log_likelihood, log_likelihood + p.log_prior(p.model))

        return with_its_rule(as_function_of, *primals), jax.jvp(evaluated, (problem,), (direction,))[1]

    centre = Objective(problem).coordinates.point(maximum.model)
    step, moved = jax.jvp(lambda p: step_to_maximum(p, centre), (problem,), (direction,))

    def with_prior(p: Problem, step: Array) -> tuple[Any, Array]:
        model = Objective(p).model(centre, step)
        return model, p.log_prior(model)

    model, log_prior = jax.jvp(with_prior, (problem, step), (direction, moved))[1]
    # The objective is level in what is learnt, so its own derivative needs no Hessian.
    objective = jax.jvp(lambda p: Objective(p).value(centre, step), (problem,), (direction,))[1]
    return with_its_rule(as_function_of, *primals), Maximum(model, objective - log_prior, objective)


@jax.custom_jvp
def step_to_maximum(problem: Problem, centre: Array) -> Array:
    """Zero, since the centre is the maximum. Its derivatives say how that moves."""
    return jnp.zeros_like(centre)


@step_to_maximum.defjvp
def _step_rule(primals: tuple[Problem, Array], tangents: tuple[Problem, Array]) -> tuple[Array, Array]:
    (problem, centre), step = primals, with_its_rule(step_to_maximum, *primals)
    centre = lax.stop_gradient(centre)
    curvature = curvature_at(Objective(problem), centre, step)
    tilt = jax.jvp(lambda p: Objective(p)(centre, step).gradient, (problem,), tangents[:1])[1]
    return step, matmul(curvature.inverse(), jnp.where(curvature.units > 0, tilt, 0))


@jax.custom_jvp
def without_derivative(problem: Problem, result: Any) -> Any:
    """The result of variational Bayes, which refuses to be differentiated in the problem."""
    return result


@without_derivative.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise ValueError(
        "a fit by MeanField or VariationalBayes has no derivative: pass its arguments through"
        " jax.lax.stop_gradient, or use EM or Gradient with the same prior"
    )
