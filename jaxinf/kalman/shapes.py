"""From the model and data that a user passes to arrays of one dtype, with every axis present and checked."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxinf._core.arguments import as_float, expect_shape, float_dtype, reshaped
from jaxinf._core.starts import Stationary
from jaxinf.gaussian import Gaussian, LinearGaussian, TimeVarying
from jaxinf.kalman.model import LinearGaussianSSM, is_varying
from jaxinf.kalman.start import Diffuse, flat_coordinates


def as_arrays(model: LinearGaussianSSM, **data: Any) -> tuple[LinearGaussianSSM, dict[str, Any]]:
    """The model and the named data as arrays of one floating-point dtype. This runs outside jit."""
    dtype = float_dtype(model, data)

    def convert(parameter: Any, name: str, optional: bool) -> Any:
        if is_varying(parameter):
            return TimeVarying(as_float(parameter.values, name, dtype))
        return None if parameter is None and optional else as_float(parameter, name, dtype)

    def converted(part: Any, name: str, *kinds: type) -> Any:
        kind = next((kind for kind in kinds if isinstance(part, kind)), None)
        if kind is None:
            expected = " or ".join(f"jaxinf.{kind.__name__}" for kind in kinds)
            given = f"the class {part.__name__}" if isinstance(part, type) else f"a {type(part).__name__}"
            raise ValueError(f"{name} is {given}: expected a {expected}")
        if kind is Diffuse:
            if part.rest is None:
                return part
            return dataclasses.replace(part, rest=converted(part.rest, f"{name}.rest", Gaussian, Stationary))
        fields = vars(part).items()
        return kind(*(convert(p, f"{name}.{f}", f in ("bias", "input_matrix")) for f, p in fields))

    initial = converted(model.initial, "initial", Gaussian, Diffuse, Stationary)
    parts = [converted(getattr(model, name), name, LinearGaussian) for name in ("transition", "emission")]
    arrays = {name: convert(value, name, name == "inputs") for name, value in data.items()}
    return LinearGaussianSSM(initial, *parts), arrays


def with_all_axes(model: LinearGaussianSSM, steps: int, inputs: Any) -> tuple[LinearGaussianSSM, Any]:
    """The model and the inputs in their full shapes, or a `ValueError` that names what does not fit."""
    n = _state_size(model)
    state = f"the state has {n} dimensions"
    initial = _initial(model.initial, "initial", n, state)
    inputs = inputs_by_column(model, steps, inputs)
    k = 0 if inputs is None else inputs.shape[1]
    m = emission_size(model.emission, n)
    sensors = f"{state} and the emission has {m}"
    transition = conditional_with_all_axes(model.transition, "transition", (n, n, k), state, steps, steps - 1)
    emission = conditional_with_all_axes(model.emission, "emission", (m, n, k), sensors, steps, steps)
    return LinearGaussianSSM(initial, transition, emission), inputs


def observations_by_coordinate(observations: Any, model: LinearGaussianSSM) -> Any:
    """The observations with shape (time, observed), given a model that has all of its axes."""
    m = jax.tree.leaves(model.emission.cov)[0].shape[-1]
    if observations.ndim == 1 and m == 1:
        return observations[:, None]
    because = f"the emission has {m} dimensions" + " (use jax.vmap for a batch)" * (observations.ndim > 2)
    expect_shape(observations, "observations", (len(observations), m), because)
    return observations


def _state_size(model: LinearGaussianSSM) -> int:
    if not isinstance(model.initial, Gaussian):
        matrix = model.transition.matrix
        shape = matrix.values.shape[1:] if is_varying(matrix) else matrix.shape
        if 0 in shape:
            raise ValueError(f"transition.matrix has shape {shape}: expected at least one row")
        return shape[-1] if shape else 1
    mean = model.initial.mean
    if is_varying(mean):
        return 1  # and `_initial` refuses it
    if (mean.ndim > 1 and mean.size > 1) or mean.size == 0:
        raise ValueError(f"initial.mean has shape {mean.shape}: expected (state,). Use jax.vmap for a batch")
    return mean.size


def _initial(initial: Any, name: str, n: int, because: str) -> Any:
    if isinstance(initial, Diffuse):
        if not flat_coordinates(initial, n).all() and initial.rest is None:
            raise ValueError(
                "initial.rest is missing: coordinates that are not diffuse need a Gaussian or Stationary()"
            )
        return dataclasses.replace(initial, rest=_initial(initial.rest, "initial.rest", n, because))
    if not isinstance(initial, Gaussian):
        return initial
    if any(map(is_varying, vars(initial).values())):
        raise ValueError(f"{name} holds a TimeVarying, but it describes the first step alone")
    mean = initial.mean.reshape(-1) if initial.mean.size == 1 else initial.mean
    expect_shape(mean, f"{name}.mean", (n,), because)
    return Gaussian(mean, reshaped(initial.cov, f"{name}.cov", (n, n), because))


def inputs_by_column(model: LinearGaussianSSM, steps: int, inputs: Any) -> Any:
    """The inputs with shape (time, inputs), if the model takes any."""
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


def emission_size(emission: LinearGaussian, n: int) -> int:
    """The number of rows of an emission that may have left out axes."""
    shape = emission.matrix.values.shape[1:] if is_varying(emission.matrix) else emission.matrix.shape
    size = shape[-2] if len(shape) > 1 else shape[0] if shape and n == 1 else 1
    if size == 0:
        raise ValueError(f"emission.matrix has shape {shape}: expected at least one row")
    return size


def conditional_with_all_axes(
    part: LinearGaussian, name: str, sizes: tuple[int, int, int], because: str, steps: int, count: int
) -> LinearGaussian:
    """A conditional in its full shapes, given its rows, columns and inputs, and its `count` of values."""
    rows, n, k = sizes
    shapes = {"matrix": (rows, n), "cov": (rows, rows), "bias": (rows,), "input_matrix": (rows, k)}
    fields = {}
    for field, shape in shapes.items():
        parameter, label = getattr(part, field), f"{name}.{field}"
        reason = f"{because}, and inputs has {k} columns" if field == "input_matrix" else because
        if is_varying(parameter):
            values = parameter.values
            expect_shape(values, label, (count, *values.shape[1:]), f"{steps} steps have {count} {name}s")
            fields[field] = TimeVarying(reshaped(values, label, (count, *shape), reason, leading=1))
        elif parameter is not None:
            if parameter.shape[1:] == shape and parameter.size > np.prod(shape):
                reason += " (mark a parameter that changes with time as jaxinf.TimeVarying)"
            fields[field] = reshaped(parameter, label, shape, reason)
    return dataclasses.replace(part, **fields)
