"""From the model and data that a user passes to arrays of one dtype, with every axis present and checked."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxinf._core.arguments import as_float, expect_shape, float_dtype
from jaxinf.gaussian import Gaussian, LinearGaussian, TimeVarying
from jaxinf.kalman.model import LinearGaussianSSM, is_varying


def as_arrays(model: LinearGaussianSSM, **data: Any) -> tuple[LinearGaussianSSM, dict[str, Any]]:
    """The model and the named data as arrays of one floating-point dtype. This runs outside jit."""
    dtype = float_dtype(model, data)

    def convert(parameter: Any, name: str, optional: bool) -> Any:
        if is_varying(parameter):
            return TimeVarying(as_float(parameter.values, name, dtype))
        return None if parameter is None and optional else as_float(parameter, name, dtype)

    parts: dict[str, Any] = {}
    for name, kind in ("initial", Gaussian), ("transition", LinearGaussian), ("emission", LinearGaussian):
        part = getattr(model, name)
        if not isinstance(part, kind):
            raise ValueError(f"{name} is a {type(part).__name__}: expected a jaxinf.{kind.__name__}")
        fields = vars(part).items()
        parts[name] = kind(*(convert(p, f"{name}.{f}", f in ("bias", "input_matrix")) for f, p in fields))
    arrays = {name: convert(value, name, name == "inputs") for name, value in data.items()}
    return LinearGaussianSSM(**parts), arrays


def with_all_axes(model: LinearGaussianSSM, steps: int, inputs: Any) -> tuple[LinearGaussianSSM, Any]:
    """The model and the inputs in their full shapes, or a `ValueError` that names what does not fit."""
    if any(map(is_varying, vars(model.initial).values())):
        raise ValueError("initial holds a TimeVarying, but it describes the first step alone")
    if (model.initial.mean.ndim > 1 and model.initial.mean.size > 1) or model.initial.mean.size == 0:
        raise ValueError(
            f"initial.mean has shape {model.initial.mean.shape}: expected (state,). Use jax.vmap for a batch"
        )
    n = model.initial.mean.size
    state = f"the state has {n} dimensions"
    initial = Gaussian(
        model.initial.mean.reshape(n), _reshaped(model.initial.cov, "initial.cov", (n, n), state)
    )

    inputs = _inputs(model, steps, inputs)
    k = 0 if inputs is None else inputs.shape[1]
    m = _emission_size(model.emission, n)
    sensors = f"{state} and the emission has {m}"
    transition = _conditional(model.transition, "transition", (n, n, k), state, steps, steps - 1)
    emission = _conditional(model.emission, "emission", (m, n, k), sensors, steps, steps)
    return LinearGaussianSSM(initial, transition, emission), inputs


def observations_by_coordinate(observations: Any, model: LinearGaussianSSM) -> Any:
    """The observations with shape (time, observed), given a model that has all of its axes."""
    m = jax.tree.leaves(model.emission.cov)[0].shape[-1]
    if observations.ndim == 1 and m == 1:
        return observations[:, None]
    because = f"the emission has {m} dimensions" + " (use jax.vmap for a batch)" * (observations.ndim > 2)
    expect_shape(observations, "observations", (len(observations), m), because)
    return observations


def _inputs(model: LinearGaussianSSM, steps: int, inputs: Any) -> Any:
    driven = [name for name in ("transition", "emission") if getattr(model, name).input_matrix is not None]
    if inputs is None:
        if driven:
            raise ValueError(
                f"{driven[0]}.input_matrix is set, but inputs is missing: expected ({steps}, inputs)"
            )
        return None
    if not driven:
        raise ValueError("inputs is given, but neither transition nor emission has an input_matrix")
    if inputs.shape == (steps,):
        return inputs[:, None]
    width = inputs.shape[-1] if inputs.ndim > 1 else 1
    expect_shape(inputs, "inputs", (steps, width), f"there are {steps} steps")
    return inputs


def _emission_size(emission: LinearGaussian, n: int) -> int:
    shape = emission.matrix.values.shape[1:] if is_varying(emission.matrix) else emission.matrix.shape
    size = shape[-2] if len(shape) > 1 else shape[0] if shape and n == 1 else 1
    if size == 0:
        raise ValueError(f"emission.matrix has shape {shape}: expected at least one row")
    return size


def _conditional(
    part: LinearGaussian, name: str, sizes: tuple[int, int, int], because: str, steps: int, count: int
) -> LinearGaussian:
    rows, n, k = sizes
    shapes = {"matrix": (rows, n), "cov": (rows, rows), "bias": (rows,), "input_matrix": (rows, k)}
    fields = {}
    for field, shape in shapes.items():
        parameter, label = getattr(part, field), f"{name}.{field}"
        reason = f"{because}, and inputs has {k} columns" if field == "input_matrix" else because
        if is_varying(parameter):
            values = parameter.values
            expect_shape(values, label, (count, *values.shape[1:]), f"{steps} steps have {count} {name}s")
            fields[field] = TimeVarying(_reshaped(values, label, (count, *shape), reason, leading=1))
        elif parameter is not None:
            if parameter.shape[1:] == shape and parameter.size > np.prod(shape):
                reason += " (mark a parameter that changes with time as jaxinf.TimeVarying)"
            fields[field] = _reshaped(parameter, label, shape, reason)
    return dataclasses.replace(part, **fields)


def _reshaped(array: Any, name: str, shape: tuple[int, ...], because: str, leading: int = 0) -> Any:
    """The array in the given shape, from which it may have left out axes of length one."""
    given, wanted = ([size for size in sizes[leading:] if size != 1] for sizes in (array.shape, shape))
    if array.ndim < len(shape) and given == wanted:
        return array.reshape(shape)
    expect_shape(array, name, shape, because)
    return array
