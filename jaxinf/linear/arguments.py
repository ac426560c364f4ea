"""The shapes and the values that the linear solvers accept."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxinf._core.arguments import as_array, as_float, expect_broadcast, expect_shape, float_dtype
from jaxinf._core.status import Check, Status
from jaxinf.gaussian.distributions import Gaussian
from jaxinf.gaussian.weights import WEIGHT_KINDS

_RECORDS: dict[str, tuple[type, ...]] = {"prior": (Gaussian,), "weights": WEIGHT_KINDS}
_OPTIONAL = ("weights", "ridge", "rtol", "x0", "tolerance", "damping")


def as_floats(**named: Any) -> list[Any]:
    """The values as arrays of one dtype. Records keep their form, and what is optional may be None."""

    def convert(function: Any, value: Any, name: str) -> Any:
        if name in _RECORDS and isinstance(value, _RECORDS[name]):
            fields = (field.name for field in dataclasses.fields(value))  # type: ignore[arg-type]
            return type(value)(*(function(getattr(value, field), f"{name}.{field}") for field in fields))
        return None if value is None and name in _OPTIONAL else function(value, name)

    typed: list[Any] = []

    def array(value: Any, name: str) -> Any:
        converted = as_array(value, name)
        # Python numbers and lists of them have no precision of their own.
        if not isinstance(value, (float, list, tuple)) or isinstance(converted, Array):
            typed.append(converted)
        return converted

    arrays = {name: convert(array, value, name) for name, value in named.items()}
    dtype = float_dtype(typed)
    return [convert(lambda x, name: as_float(x, name, dtype), value, name) for name, value in arrays.items()]


def expect_matrix(a: Array) -> None:
    """Raise `ValueError` unless `a` is a matrix with at least one entry."""
    if a.ndim != 2 or a.size == 0:
        advice = {1: "; a single unknown is a[:, None]", 2: ""}.get(a.ndim, "; use jax.vmap for a batch")
        raise ValueError(f"a has shape {a.shape}: expected (rows, unknowns), at least one of each{advice}")


def expect_system(a: Array, b: Array) -> None:
    """Raise `ValueError` unless `a` is a matrix and `b` a vector with an entry for each row."""
    expect_matrix(a)
    expect_shape(b, "b", a.shape[:1], f"a has shape {a.shape}")


def per_unknown(value: Array | None, name: str, a: Array) -> Array:
    """A value for each column of `a`, zero by default."""
    if value is None:
        return jnp.zeros(a.shape[1], a.dtype)
    return jnp.broadcast_to(expect_broadcast(value, name, a.shape[1:], "the unknowns"), a.shape[1:])


def finite(value: Array, name: str, ignored: Array | None = None) -> Check:
    """That every entry is finite, apart from the `ignored` rows."""
    holds = jnp.isfinite(value)
    if ignored is not None:
        holds = holds.reshape(len(value), -1).all(1) | ignored
    return Check(holds, Status.INVALID_SYSTEM, f"{name} holds a NaN or infinite value")


def scalar_option(value: Array, name: str, holds: Array, expected: str) -> Check:
    """That an option, which must be a single number, is in its range."""
    expect_shape(value, name, (), "it is a single number")
    return Check(holds, Status.INVALID_OPTION, f"{name} is outside its range: expected {expected}")


def fraction(value: Array | None, name: str) -> list[Check]:
    """That a relative tolerance, if given, is one."""
    if value is None:
        return []
    return [scalar_option(value, name, (value >= 0) & (value < 1), "at least 0 and below 1")]
