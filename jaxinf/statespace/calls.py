"""The way into every verb on a general model: conversion, compilation, and the refusal of invalid values."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxinf._core.arguments import as_array, as_float, expect_series, float_dtype
from jaxinf._core.status import first_failure, refuse_invalid
from jaxinf.kalman import LinearGaussianSSM, shapes
from jaxinf.nonlinear.arguments import is_list_of_numbers, split
from jaxinf.nonlinear.snapshot import snapshot
from jaxinf.statespace import conditionals
from jaxinf.statespace.model import GeneralSSM, NonlinearSSM
from jaxinf.statespace.points import as_point, described
from jaxinf.statespace.posing import posed

# Each program keeps its functions alive, and a lambda that is written in a loop is new each time.
_MOST_PROGRAMS = 128


def call(
    task: Callable[..., Any],
    model: Any,
    observations: Any,
    inputs: Any,
    mask: Any,
    *options: Any,
    ahead: int = 0,
) -> Any:
    """`task(problem, status, *options)` under jit, where `status` is that of the checks on the arguments.

    Python integers among the options are static. In a plain call an invalid value raises `ValueError`.
    """
    arguments = *converted(model, observations, inputs, mask), ahead
    result = compiled(_perform, task, arguments, options)
    refuse_invalid(result, result.status, lambda: posed(*jax.tree.map(_on_device, arguments))[1])
    return result


def _perform(task: Callable[..., Any], arguments: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    problem, checks = posed(*arguments)
    return task(problem, first_failure(checks), *options)


def _on_device(leaf: Any) -> Any:
    return jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf


def converted(
    model: Any, observations: Any, inputs: Any, mask: Any, dtype: Any = None
) -> tuple[Any, Any, Any, Any, np.dtype]:
    """The arguments of `posed`, with arrays of one dtype. This runs outside jit."""
    dtype = float_dtype(model, observations, inputs) if dtype is None else dtype
    if isinstance(model, LinearGaussianSSM) and isinstance(model.initial, conditionals.Conditional):
        model = NonlinearSSM(model.initial, model.transition, model.emission)
    if isinstance(model, LinearGaussianSSM):
        model = shapes.as_arrays(model, like=np.zeros((), dtype))[0]
    elif isinstance(model, NonlinearSSM | GeneralSSM):
        model = type(model)(
            *(conditionals.as_arrays(part, name, dtype) for name, part in vars(model).items())
        )
    else:
        raise ValueError(
            f"model is of type {type(model).__name__}, but this method is for a NonlinearSSM, a GeneralSSM or"
            " a LinearGaussianSSM"
        )
    if observations is not None:
        observations = _as_series(observations, dtype)
    if mask is not None and (mask := as_array(mask, "mask")).dtype != bool:
        raise ValueError(f"mask has dtype {mask.dtype}: expected booleans, true where a value is observed")
    return model, observations, None if inputs is None else as_float(inputs, "inputs", dtype), mask, dtype


def _as_series(observations: Any, dtype: np.dtype) -> Any:
    # A list is a series of steps. Only a tuple, a dict or a record holds the parts of one observation.
    is_flat = type(observations) is tuple and is_list_of_numbers(list(observations))
    if is_flat or isinstance(observations, list):
        observations = as_array(observations, "observations")
    observations = as_point(observations, "observations", dtype)
    leaves: list[Array] = jax.tree.leaves(observations)
    for leaf in leaves:
        expect_series(leaf)
    if len({len(leaf) for leaf in leaves}) != 1:
        raise ValueError(f"observations has {described(observations)}: expected one length, with time first")
    return observations


def compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """`jax.jit(function)(*arguments)`, in which every leaf that is no array or float is static."""
    leaves, structure = jax.tree.flatten(arguments)
    arrays, skeleton = split(leaves, structure, np.dtype(float))
    return _program(function, skeleton, function_states(arguments))(arrays)


def function_states(tree: Any) -> tuple[Hashable, ...]:
    """A cache key that changes with the attributes of the callable objects in a pytree."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Partial))
    return tuple(snapshot(node.func) for node in nodes if isinstance(node, Partial))


@functools.lru_cache(_MOST_PROGRAMS)
def _program(function: Callable[..., Any], skeleton: Any, states: Any) -> Callable[..., Any]:
    def state_space(arrays: list[Any]) -> Any:
        return function(*skeleton.filled(arrays))

    return jax.jit(state_space)
