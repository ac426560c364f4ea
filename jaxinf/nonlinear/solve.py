"""The public front of the solver."""

import types
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.arguments import as_array, as_count, expect_shape, float_dtype
from jaxinf._core.maths import nan_unless
from jaxinf._core.records import record
from jaxinf._core.status import Result, Status
from jaxinf.nonlinear import arguments
from jaxinf.nonlinear.implicit import differentiable_minimum
from jaxinf.nonlinear.problem import Problem
from jaxinf.nonlinear.steps import LevenbergMarquardt, StepRule
from jaxinf.nonlinear.stopping import Stopping, default_tolerance

DEFAULT_MAX_ITERATIONS = 2000


@record
class Solution(Result):
    """What `least_squares` found. Under `vmap`, every field has one entry for each member.

    Attributes:
        x: The minimiser, with the structure of `x0`. After a failure it is the best point reached, or NaN if
            the residual or its Jacobian was not finite at the start.
        cost: ½|r(x)|².
        status: A `Status` code. `success` tests it, and `raise_if_failed()` explains it.
        iterations: The number of steps tried, rejected ones included.
    """

    x: Any
    cost: Array
    status: Array
    iterations: Array


def least_squares(
    residual: Callable[..., Any],
    x0: Any,
    args: tuple[Any, ...] = (),
    *,
    method: StepRule = LevenbergMarquardt(),  # noqa: B008 (records are frozen)
    tolerance: float | Array | None = None,
    max_iterations: int | Array | None = None,
) -> Solution:
    """Find a local minimum of ½|residual(x, *args)|².

    `x` and `cost` have exact derivatives of any order, in both modes, with respect to `args` and to whatever
    `residual` closes over. A solve that failed has derivative zero.

    Args:
        residual: A smooth, pure JAX function that returns any pytree of arrays. As with `jax.jit`, it is
            compiled once for each function object, so pass data that changes through `args`.
        x0: The start: any pytree of numbers and arrays. A list of numbers is taken as an array.
        args: Further arguments of `residual`. Arrays, floats, lists of numbers and pandas objects become
            traced arrays. Anything else (integers, strings, functions) arrives as it is, and compiles again
            when it or its contents change.
        method: `LevenbergMarquardt()` or `GaussNewton()`.
        tolerance: The relative accuracy wanted in x: by default 1e-10 in float64 and 1e-6 in float32. Where
            rounding allows less, the solve ends with success at the accuracy that it allows.
        max_iterations: The most steps to try, 2,000 by default.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from jaxinf.nonlinear import least_squares
        >>> def residual(p, t, y):
        ...     return p["size"] * jnp.exp(-p["rate"] * t) - y
        >>> t, y = jnp.arange(4.0), jnp.array([8.1, 3.9, 2.0, 1.1])
        >>> fit = lambda y: least_squares(residual, {"size": 1, "rate": 1}, args=(t, y))
        >>> print(f"{fit(y).x['rate']:.3f}", fit(y).success)
        0.701 True
        >>> print(f"{jax.grad(lambda y: fit(y).x['rate'])(y)[0]:.3f}")
        0.080

    Reference:
        Nocedal and Wright, Numerical Optimization, 2nd edition, chapters 4 and 10.
    """
    arguments.expect_callable(residual, args)
    if not isinstance(method, StepRule):
        raise ValueError(f"method is {method!r}: expected a step rule such as LevenbergMarquardt()")
    limits = _checked_tolerance(tolerance), _checked_max_iterations(max_iterations)
    # A callable object may be a pytree with arrays of its own, as a neural network is.
    is_plain = isinstance(residual, types.FunctionType)
    leaves, structure = arguments.flatten((None if is_plain else residual, args))
    start, start_structure = arguments.flatten(x0)
    dtype = float_dtype(start, leaves)
    arrays, skeleton = arguments.split(leaves, structure, dtype)
    solve = _solver_for(residual) if is_plain else _solver_for(_unused)
    return solve(arguments.as_start(start, dtype), arrays, method, limits, (start_structure, skeleton))


def _checked_tolerance(tolerance: Any) -> Any:
    if tolerance is None:
        return None
    value = as_array(tolerance, "tolerance")
    expect_shape(value, "tolerance", (), "one tolerance serves all parameters")
    if not isinstance(value, jax.core.Tracer) and not 0 <= float(value) < 1:
        raise ValueError(f"tolerance is {value}: expected a relative accuracy, at least 0 and below 1")
    return value


def _checked_max_iterations(count: Any) -> Any:
    if isinstance(count, jax.core.Tracer):
        expect_shape(count, "max_iterations", (), "it is a count")
    elif count is not None:
        return min(as_count(count, "max_iterations"), np.iinfo(np.int32).max)
    return count


_SOLVERS: weakref.WeakKeyDictionary[Callable[..., Any], Callable[..., Solution]] = weakref.WeakKeyDictionary()


def _unused() -> None:
    """Stands in for a residual that travels with the arguments."""


def _solver_for(function: Callable[..., Any]) -> Callable[..., Solution]:
    """The jitted solver of one residual.

    As a static argument, each passing lambda would stay in JAX's cache, with its compiled program and with
    the arrays and tracers that it closes over. This way they are freed with it.
    """
    if function not in _SOLVERS:
        reference = weakref.ref(function)

        def least_squares(start: Any, arrays: Any, method: Any, limits: Any, layout: Any) -> Solution:
            start_structure, skeleton = layout
            own, args = skeleton.filled(arrays)
            residual = reference() if own is None else own
            return _solve(lambda x: residual(x, *args), start, start_structure, method, *limits)  # type: ignore[misc]

        _SOLVERS[function] = jax.jit(least_squares, static_argnums=4)
    return _SOLVERS[function]


def _solve(
    residual: Callable[[Any], Any],
    start: list[Array],
    structure: Any,
    method: StepRule,
    tolerance: Array | None,
    max_iterations: Array | None,
) -> Solution:
    x0 = jnp.concatenate([leaf.ravel() for leaf in start])

    def flat_residual(x: Array) -> Array:
        return arguments.as_residual_vector(residual(arguments.unravel(x, start, structure)), x0.dtype)

    stopping = Stopping(
        jnp.asarray(default_tolerance(x0.dtype) if tolerance is None else tolerance, x0.dtype),
        jnp.asarray(DEFAULT_MAX_ITERATIONS if max_iterations is None else max_iterations, jnp.int32),
    )
    minimum = differentiable_minimum(Problem.traced(flat_residual, x0), x0, method, stopping)
    status = minimum.status
    has_answer = (status != int(Status.NONFINITE_RESIDUAL)) & (status != int(Status.NONFINITE_JACOBIAN))
    x, cost = nan_unless(has_answer, (minimum.x, minimum.cost))
    return Solution(arguments.unravel(x, start, structure), cost, status, minimum.iterations)
