"""Fitting and starting, for any family and method."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.arguments import as_count
from jaxinf._core.maths import constant_unless, select
from jaxinf._core.records import record, static
from jaxinf._core.status import Check, Status, first_failure, refuse_invalid
from jaxinf.learning.built import BuiltProblem, ClosedProblem, underlying
from jaxinf.learning.family import Family, Problem
from jaxinf.learning.implicit import Maximum, as_function_of, without_derivative
from jaxinf.learning.methods import Method
from jaxinf.learning.patterns import Patterns
from jaxinf.learning.posing import checks, given_shapes, in_shapes, with_patterns
from jaxinf.learning.results import Fit
from jaxinf.learning.sequences import Sequences
from jaxinf.learning.uncertainty import uncertainty_of


@record
class Options:
    """The arguments of `fit` that do not pose the problem."""

    method: Method
    key: Any
    restarts: int = static()
    progress: bool = static()
    uncertainty: bool = static()

    @classmethod
    def of(cls, method: Any, key: Any, restarts: Any, progress: Any, uncertainty: Any) -> "Options":
        """The options, or a `ValueError` if they do not go together."""
        if not isinstance(method, Method):
            raise ValueError(f"method is {method!r}: expected jaxinf.EM(), Gradient() or VariationalBayes()")
        if restarts != 0 and key is None:
            raise ValueError("restarts needs a key, such as key=jax.random.key(0)")
        if uncertainty and method.maximizes_bound:
            raise ValueError(
                "uncertainty is for EM and Gradient, not for a lower bound: after VariationalBayes, see"
                " fit.posterior"
            )
        return cls(
            method, key, restarts and as_count(restarts, "restarts"), bool(progress), bool(uncertainty)
        )


def fit(given: Any, problem: Problem, options: Options) -> Fit:
    """Fit a problem that was posed from the model `given`."""
    result = _fit(problem, options, given_shapes(given, problem))
    refuse_invalid(result, result.status, lambda: all_checks(problem, options.method))
    return result


@partial(jax.jit, static_argnames="shapes")
def _fit(problem: Problem, options: Options, shapes: Any) -> Fit:
    result = solved(problem, options, lambda model: in_shapes(model, shapes))
    return dataclasses.replace(result, model=in_shapes(result.model, shapes))


def all_checks(problem: Problem, method: Method) -> list[Check]:
    """The conditions on the values of a fit's arguments, and of the model that they build."""
    built = checks(underlying(problem, problem.model)) if isinstance(problem, BuiltProblem) else []
    return checks(problem) + built + method.checks() + problem.family.checks_for(problem, method)


def solved(problem: Problem, options: Options, reported: Callable[[Any], Any]) -> Fit:
    """The fit with its derivatives, for use under jit. Standard errors are those of `reported(model)`."""
    constant, method = lax.stop_gradient((problem, options.method))
    status = first_failure(all_checks(constant, method))
    valid = status == Status.SUCCESS.value
    # A start of NaN ends the loop at once.
    constant = with_patterns(constant, _nan_unless(valid, constant.model))
    whole = underlying(constant, constant.model)

    def run(problem: Problem) -> Fit:
        if options.restarts:
            return _best_of(problem, method, options.key, options.restarts, options.progress)
        return problem.family.with_distinct_states(
            problem, lambda own: method.run(own, options.key, options.progress)
        )

    result = problem.family.away_from_poles(constant, run) if method.finds_poles else run(constant)
    result = dataclasses.replace(
        result,
        status=jnp.where(valid, result.status, status),
        free_parameters=problem.family.degrees_of_freedom(constant),
        observed_steps=whole.family.observed_steps(whole.model, whole.data),
    )
    if method.maximizes_bound:
        return without_derivative(problem, result)
    problem, restored = with_patterns(problem, problem.model), lambda same: same
    if method.finds_poles:
        problem, restored = problem.family.as_fitted(problem, result.model)
    if whole.family.holds_functions:
        problem = ClosedProblem.of(problem)
    problem = constant_unless(result.success, problem)
    maximum = as_function_of(problem, Maximum(result.model, result.log_likelihood, result.objective))
    if options.uncertainty:
        result = dataclasses.replace(
            result,
            uncertainty=uncertainty_of(
                problem, result.model, result.success, lambda m: reported(restored(m))
            ),
        )
    maximum = maximum._replace(model=restored(maximum.model))
    return dataclasses.replace(result, **constant_unless(result.success, maximum)._asdict())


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
    family.expect_usable(data)
    dtype = data.dtype_with(model)
    problem = Problem(family, family.prepared(model, data, dtype), data.by_coordinate(dtype), Patterns(), {})
    value, status = _log_likelihood(problem)
    refuse_invalid(value, status, lambda: checks(problem))
    return value


@jax.jit
def _log_likelihood(problem: Problem) -> tuple[Array, Array]:
    return problem.log_likelihood(problem.model), first_failure(checks(lax.stop_gradient(problem)))
