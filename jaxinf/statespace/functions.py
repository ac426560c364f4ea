"""The functions that users put into a model, in a form that can be passed through loops and rules."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxinf._core.records import record, static
from jaxinf._core.traced import Traced
from jaxinf.kalman.model import is_varying
from jaxinf.statespace.points import as_point

_NAMES_OF_INPUTS = ("u", "input", "inputs")


def as_pytree(function: Any) -> Any:
    """The function as a pytree without leaves. A network, which is a pytree already, keeps its own."""
    is_leaf = jax.tree_util.all_leaves([function])
    return Partial(function) if is_leaf and callable(function) else function


def as_parameters(parameters: Any, name: str, dtype: np.dtype) -> Any:
    """A pytree with its numbers as arrays of that dtype. Integer arrays and other objects are kept."""

    def converted(leaf: Any) -> Any:
        if is_varying(leaf):
            return as_point(leaf, name, dtype, keep_integers=True)
        is_key = isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        is_data = (
            type(leaf) in (int, float, list)
            or isinstance(leaf, Array | np.ndarray | np.generic)
            or hasattr(leaf, "to_numpy")
        )
        return as_point(leaf, name, dtype, keep_integers=True) if is_data and not is_key else leaf

    return jax.tree.map(converted, parameters, is_leaf=lambda node: is_varying(node) or _is_floats(node))


def _is_floats(node: Any) -> bool:
    if type(node) is not list or not node:
        return False
    return all(_is_floats(x) if type(x) is list else isinstance(x, int | float | np.number) for x in node)


@record
class Bound:
    """A user's function with its parameters, called as `bound(*arguments, inputs)`. It has no closure."""

    traced: Traced
    varying: list[Any]  # the parameters that are `TimeVarying`, or within a step their values
    takes_inputs: bool = static()

    def __call__(self, *arguments: Any) -> Any:
        return self.traced(self.varying, *arguments)


def bound(
    function: Any,
    name: str,
    parameters: Any,
    examples: dict[str, Any],
    inputs: Any,
    finish: Callable[[Any], Any],
) -> tuple[Bound, Any]:
    """`finish(function([parameters,] *examples[, inputs]))`, traced, and the shapes of its result."""
    if not callable(function):
        raise ValueError(f"{name} is of type {type(function).__name__}: expected a function")
    names = ["parameters"] * (parameters is not None) + list(examples)
    takes_inputs = _takes_inputs(function, name, names, inputs is not None)
    leaves, structure = jax.tree.flatten(parameters, is_leaf=is_varying)
    varying = [leaf for leaf in leaves if is_varying(leaf)]

    def call(now: list[Any], *arguments: Any) -> Any:
        values = iter(now)
        own = jax.tree.unflatten(structure, (next(values) if is_varying(leaf) else leaf for leaf in leaves))
        arguments = arguments if takes_inputs else arguments[:-1]
        with jax.default_matmul_precision("highest"):
            return finish(function(*(() if parameters is None else (own,)), *arguments))

    one_step = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), [v.values for v in varying])
    traced, result = Traced.of(call, one_step, *examples.values(), inputs)
    return Bound(traced, varying, takes_inputs), result


def _takes_inputs(function: Any, name: str, names: list[str], has_inputs: bool) -> bool:
    """Whether the function wants the inputs after the named arguments."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return has_inputs

    def binds(count: int) -> bool:
        try:
            signature.bind(*range(count))
        except TypeError:
            return False
        return True

    without, with_inputs = binds(len(names)), binds(len(names) + 1)
    call = f"{name}({', '.join(names)})"
    if with_inputs and not without and not has_inputs:
        raise ValueError(f"{name} takes {signature}, but inputs is missing, so it is called as {call}")
    if not (without or with_inputs):
        raise ValueError(f"{name} takes {signature}, but it is called as {call}, with the inputs last if any")
    if not (has_inputs and without and with_inputs):
        return has_inputs and with_inputs
    following = list(signature.parameters.values())[: len(names) + 1][-1]
    if following.kind is following.VAR_POSITIONAL or following.name in _NAMES_OF_INPUTS:
        return True
    raise ValueError(
        f"{name} has a default for {following.name!r}, which may or may not be meant for the inputs:"
        " remove the default if it is, and otherwise put a * before it"
    )
