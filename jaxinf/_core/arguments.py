"""From what users pass (lists, NumPy, pandas, tracers) to arrays of one dtype and checked shapes."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def as_array(value: Any, name: str) -> Any:
    """A JAX or NumPy array. Host data stays there, so that nothing is dispatched before the jitted call.

    Entries that NumPy masks or pandas marks as absent become NaN.
    """
    if type(value) is np.ndarray and value.dtype.kind == "f":  # the usual case, spared the slower tests
        return value
    if isinstance(value, jax.Array):
        array: Any = value
    elif isinstance(value, list | tuple) and any(isinstance(x, jax.Array) for x in jax.tree.leaves(value)):
        array = jnp.asarray(value)
    elif isinstance(value, np.ma.MaskedArray):
        array = np.ma.filled(value.astype(np.result_type(value.dtype, np.float32)), np.nan)
    else:
        try:
            array = np.asarray(value)
            if array.dtype == object and hasattr(value, "to_numpy"):
                array = value.to_numpy(dtype=float, na_value=np.nan)
            elif array.dtype == object and value is not None:
                array = array.astype(float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is not a rectangular array of numbers: {error}") from None
    if not _is_real(array.dtype):
        raise ValueError(f"{name} has dtype {array.dtype}: expected real numbers")
    return array


@functools.cache
def _is_real(dtype: Any) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))


def float_dtype(*trees: Any) -> np.dtype:
    """The dtype to compute in: the widest among the floating-point arrays in `trees`, and at least float32.

    Python numbers, lists of them and integer arrays follow the others, or else JAX's default.
    """
    size = max(map(float_size, jax.tree.leaves(trees)), default=0)
    return jax.dtypes.canonicalize_dtype(np.float32 if 0 < size < 8 else np.float64)


def float_size(value: Any) -> int:
    """The bytes in each float of an array or a pandas object, or zero if it has no precision of its own."""
    if isinstance(value, (np.ndarray, np.generic, jax.Array)):
        is_float = jnp.issubdtype(value.dtype, jnp.floating) and not getattr(value, "weak_type", False)
        return value.dtype.itemsize if is_float else 0
    if not hasattr(value, "to_numpy"):
        return 0
    dtypes = [value.dtype] if hasattr(value, "dtype") else getattr(value, "dtypes", [])
    return max((dtype.itemsize for dtype in dtypes if getattr(dtype, "kind", None) == "f"), default=0)


def as_float(value: Any, name: str, dtype: np.dtype) -> Any:
    """`as_array`, in the given dtype."""
    array = as_array(value, name)
    same = array.dtype == dtype and not getattr(array, "weak_type", False)
    return array if same else array.astype(dtype)


def expect_shape(array: Any, name: str, expected: tuple[int, ...], because: str) -> None:
    """Raise `ValueError` unless the shape is the expected one."""
    if array.shape != expected:
        raise ValueError(f"{name} has shape {array.shape}, but {because}: expected {expected}")


def reshaped(array: Any, name: str, shape: tuple[int, ...], because: str, leading: int = 0) -> Any:
    """The array in the given shape, from which it may have left out axes of length one."""
    given, wanted = ([size for size in sizes[leading:] if size != 1] for sizes in (array.shape, shape))
    if array.ndim < len(shape) and given == wanted:
        return array.reshape(shape)
    expect_shape(array, name, shape, because)
    return array


def expect_broadcast(array: Any, name: str, shape: tuple[int, ...], owner: str, advice: str = "") -> Any:
    """The array with as many axes as `shape`. Raise `ValueError` unless it broadcasts to that shape."""
    padded = (1,) * (len(shape) - array.ndim) + array.shape
    if len(padded) > len(shape) or any(
        have not in (1, want) for have, want in zip(padded, shape, strict=True)
    ):
        raise ValueError(f"{name} has shape {array.shape}, but {owner} have shape {shape}{advice}")
    return array.reshape(padded)


def as_count(value: Any, name: str, least: int = 1) -> int:
    """A Python integer from `least` up, such as a number of steps."""
    try:
        count = operator.index(value)
    except TypeError:
        raise ValueError(f"{name} is {value!r}: expected an integer (static under jit)") from None
    if count < least:
        raise ValueError(f"{name} is {count}: expected at least {least}")
    return count


def as_key(key: Any) -> Array:
    """One typed random key, from one of either kind."""
    is_array = isinstance(key, jax.Array | np.ndarray)
    if is_array and jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0:
        return key
    if is_array and key.dtype == np.uint32 and key.ndim == 1:
        return jax.random.wrap_key_data(key)
    raise ValueError(f"key is {key!r}: expected one random key, such as jax.random.key(0)")


def as_lag(lag: Any) -> int:
    """A lag as a Python integer."""
    return as_count(lag, "lag", least=0)


def expect_series(observations: Any) -> None:
    """Raise `ValueError` unless there is a time axis with at least one step."""
    if observations.ndim == 0 or observations.shape[0] == 0:
        raise ValueError(
            f"observations has shape {observations.shape}: expected at least one step along the first axis"
        )


def as_mask(mask: Any, observations: Any) -> Any:
    """A boolean mask (true where observed) of steps or of single coordinates, or None."""
    if mask is None:
        return None
    mask = as_array(mask, "mask")
    if mask.dtype != bool:
        raise ValueError(f"mask has dtype {mask.dtype}: expected booleans, true where a value is observed")
    if mask.shape != observations.shape:
        because = f"observations has shape {observations.shape}"
        expect_shape(mask, "mask", observations.shape[:1], because)
    return mask


def blank_masked(observations: Array, mask: Array | None) -> Array:
    """The observations with NaN wherever the mask is false, so that "missing" has one form."""
    if mask is None:
        return observations
    return jnp.where(mask.reshape(mask.shape + (1,) * (observations.ndim - mask.ndim)), observations, jnp.nan)


def expect_input_count(inputs: tuple[int, ...] | None, count: int, name: str) -> None:
    """Raise `ValueError` unless inputs of this shape have the columns that a parameter is for."""
    if inputs is None or inputs[1] != count:
        found = "is missing" if inputs is None else f"has shape {inputs}"
        raise ValueError(f"inputs {found}, but {name} is for {count} input{'s' * (count != 1)} a step")
