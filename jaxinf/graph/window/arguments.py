"""From what users pass to a window to arrays of checked shapes, on the host."""

import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxinf._core.arguments import as_array, as_float
from jaxinf._core.manifold import Manifold
from jaxinf.graph.formulation import as_factor_mask
from jaxinf.graph.indices import integer_vector
from jaxinf.graph.model import Factor
from jaxinf.graph.window.slots import Form
from jaxinf.nonlinear import arguments

LARGEST_ID = 2**31 - 1


class Chosen(NamedTuple):
    """Some variables of one kind. Those that are masked are ignored."""

    ids: Any
    mask: Any
    values: Any = None


class NewFactors(NamedTuple):
    """A `Factor` whose indices are arrays, so that new ones do not compile again."""

    form: Form
    ids: list[Any]
    data: Any
    args: list[Any]
    weights: Any
    loss: Any
    mask: Any


def by_name(given: Any, name: str, declared: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A dict whose keys are strings, and among those that the window was made with."""
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise ValueError(f"{name} is of type {type(given).__name__}: expected a dict by name")
    for key in given:
        if declared is not None and key not in declared:
            raise ValueError(f"{name} has {key!r}, but the window was made with only {list(declared)}")
    return dict(given)


def as_ids(ids: Any, name: str) -> Any:
    """A vector of ids, in a dtype that JAX will not wrap."""
    if isinstance(ids, jax.Array) and ids.ndim < 2 and ids.dtype.kind == "i" and ids.dtype.itemsize >= 4:
        return ids if ids.ndim else ids[None]
    array = integer_vector(ids, name)
    if isinstance(array, np.ndarray) and array.size and max(int(array.max()), -int(array.min())) > LARGEST_ID:
        raise ValueError(f"{name} has an id out of range: expected ids from 0 to {LARGEST_ID}")
    return array.astype(
        np.int32 if isinstance(array, np.ndarray) else jax.dtypes.canonicalize_dtype(np.int64)
    )


def as_chosen(ids: Any, mask: Any, name: str, values: Any = None) -> Chosen:
    """Ids, with a mask of the same length."""
    ids, mask = as_ids(ids, name), as_array(True if mask is None else mask, f"the mask of {name}")
    if mask.dtype != bool or mask.shape not in ((), ids.shape):
        raise ValueError(
            f"the mask of {name} has shape {mask.shape} and dtype {mask.dtype}: expected one boolean, or "
            f"one for each of the {len(ids)} ids"
        )
    return Chosen(ids, mask, values)


def as_variables(value: Any, name: str, dtype: np.dtype) -> Any:
    """A manifold or an array, in the window's dtype."""
    if isinstance(value, Manifold):
        return jax.tree.map(lambda leaf: as_float(leaf, name, dtype), value)
    return as_float(value, name, dtype)


def new_variables(given: Any, name: str, dtype: np.dtype) -> Chosen:
    """From (ids, values) or (ids, values, mask)."""
    if not isinstance(given, tuple) or len(given) not in (2, 3):
        raise ValueError(f"{name} must be a tuple (ids, values) or (ids, values, mask)")
    ids, values, mask = (*given, None)[:3]
    return as_chosen(ids, mask, name, as_variables(values, name, dtype))


def new_factors(factor: Any, name: str, dtype: np.dtype) -> NewFactors:
    """From a `Factor`, whose indices are ids."""
    label = f"factors[{name!r}]"
    if not isinstance(factor, Factor):
        raise ValueError(f"{label} is of type {type(factor).__name__}: expected a Factor")
    if not callable(factor.residual) or not isinstance(factor.args, tuple):
        raise ValueError(f"{label} needs a function as its residual and a tuple as its args")
    # A callable object may be a pytree with arrays of its own, as a neural network is.
    function: Any = factor.residual
    call = factor.args
    if not isinstance(function, types.FunctionType):
        function, call = None, (function, *call)
    args, skeleton = arguments.split(*arguments.flatten(call), dtype)

    def as_arrays(tree: Any, what: str) -> Any:
        leaves, structure = arguments.flatten(tree)
        return structure.unflatten(as_array(leaf, f"the {what} of {label}") for leaf in leaves)

    mask = factor.mask
    if mask is not None and np.ndim(mask) == 0:
        mask = (
            np.broadcast_to(mask, factor.size)
            if np.isscalar(mask)
            else jax.numpy.broadcast_to(mask, factor.size)
        )
    return NewFactors(
        Form(function, factor.kinds, skeleton),
        [as_ids(ids, f"variables of {label}") for ids in factor.indices],
        as_arrays(factor.data, "data"),
        args,
        as_arrays(factor.weights, "weights"),
        factor.loss,
        as_factor_mask(mask, name, factor.size),
    )
