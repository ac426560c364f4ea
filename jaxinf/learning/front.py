"""Fitting and starting, for any family and method."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.arguments import as_count
from jaxinf._core.maths import select
from jaxinf._core.status import Status, first_failure, refuse_invalid
from jaxinf.learning.family import Family, Problem
from jaxinf.learning.methods import Method
from jaxinf.learning.patterns import Patterns
from jaxinf.learning.posing import checks, given_shapes, in_shapes, with_patterns
from jaxinf.learning.results import Fit
from jaxinf.learning.sequences import Sequences


def fit(given: Any, problem: Problem, method: Method, key: Any, restarts: int, **flags: bool) -> Fit:
    """Fit a problem that was posed from the model `given`. The flags are `progress` and `uncertainty`."""
    if not isinstance(method, Method):
        raise ValueError(f"method is {method!r}: expected jaxinf.EM(), Gradient() or VariationalBayes()")
    if restarts != 0 and key is None:
        raise ValueError("restarts needs a key, such as key=jax.random.key(0)")
    restarts = restarts and as_count(restarts, "restarts")
    result = _fit(problem, method, key, restarts, given_shapes(given, problem), **flags)
    refuse_invalid(result, result.status, lambda: checks(problem) + method.checks())
    return result


@partial(jax.jit, static_argnames=("restarts", "shapes", "progress", "uncertainty"))
def _fit(
    problem: Problem, method: Method, key: Any, restarts: int, shapes: Any, progress: bool, uncertainty: bool
) -> Fit:
    constant = lax.stop_gradient(problem)
    status = first_failure(checks(constant) + method.checks())
    valid = status == Status.SUCCESS.value
    # A start of NaN ends the loop at once.
    constant = with_patterns(constant, _nan_unless(valid, constant.model))
    method = lax.stop_gradient(method)
    result = (
        _best_of(constant, method, key, restarts, progress)
        if restarts
        else method.run(constant, key, progress)
    )
    return dataclasses.replace(
        result,
        model=in_shapes(result.model, shapes),
        status=jnp.where(valid, result.status, status),
        free_parameters=problem.family.degrees_of_freedom(constant),
        observed_steps=problem.data.observed_steps(),
    )


def _nan_unless(valid: Array, tree: Any) -> Any:
    return jax.tree.map(
        lambda x: jnp.where(valid, x, jnp.nan) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree
    )


def _best_of(problem: Problem, method: Method, key: Array, restarts: int, progress: bool) -> Fit:
    """The best fit from the given start and from starts drawn from the data."""

    def attempt(index: Array) -> Fit:
        start_key, run_key = jax.random.split(jax.random.fold_in(key, index))
        start = select(index == 0, problem.model, problem.family.initialized(problem, start_key))
        return method.run(with_patterns(problem, start), run_key, progress)

    # On a CPU the members of a batch would only wait for the slowest.
    indices = jnp.arange(restarts + 1, dtype=jnp.int32)
    fits = lax.map(attempt, indices) if jax.default_backend() == "cpu" else jax.vmap(attempt)(indices)
    # A collapsed state has as high a likelihood as it likes.
    sound = fits.success | (fits.status == Status.MAX_ITERATIONS.value)
    scores = jnp.where((sound | ~sound.any()) & ~jnp.isnan(fits.objective), fits.objective, -jnp.inf)
    return jax.tree.map(lambda leaf: leaf[scores.argmax()], fits)


def initialize(given: Any, problem: Problem, key: Any) -> Any:
    """A start from the data for a problem that was posed from the model `given`."""
    model, status = _initialize(
        problem, jax.random.key(0) if key is None else key, given_shapes(given, problem)
    )
    refuse_invalid(model, status, lambda: checks(problem))
    return model


@partial(jax.jit, static_argnames="shapes")
def _initialize(problem: Problem, key: Array, shapes: Any) -> tuple[Any, Array]:
    problem = lax.stop_gradient(problem)
    status = first_failure(checks(problem))
    start = problem.family.initialized(with_patterns(problem, problem.model), key)
    model = _nan_unless(status == Status.SUCCESS.value, with_patterns(problem, start).model)
    return in_shapes(model, shapes), status


def log_likelihood(family: Family, model: Any, data: Sequences) -> Array:
    """The log-likelihood of several sequences."""
    dtype = data.dtype_with(model)
    problem = Problem(family, family.prepared(model, data, dtype), data.by_coordinate(dtype), Patterns(), {})
    value, status = _log_likelihood(problem)
    refuse_invalid(value, status, lambda: checks(problem))
    return value


@jax.jit
def _log_likelihood(problem: Problem) -> tuple[Array, Array]:
    return problem.log_likelihood(problem.model), first_failure(checks(lax.stop_gradient(problem)))
