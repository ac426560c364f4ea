"""From a switching model as it is given to arrays of one dtype, in which every regime has every parameter."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinf._core.arguments import as_float, expect_shape, float_dtype
from jaxinf._core.starts import Stationary
from jaxinf.hmm.equilibrium import expect_constant
from jaxinf.hmm.transitions import as_operator, as_transition, expect_moves
from jaxinf.kalman import Diffuse, LinearGaussianSSM, shapes
from jaxinf.kalman.model import is_varying
from jaxinf.switching.model import SwitchingSSM


def as_arrays(model: SwitchingSSM, **data: Any) -> tuple[SwitchingSSM, dict[str, Any]]:
    """The model and the named data as arrays of one dtype, in the shapes given. This runs outside jit."""
    if not isinstance(model, SwitchingSSM):
        raise ValueError(f"model is of type {type(model).__name__}, but this method is for a SwitchingSSM")
    if not isinstance(model.regimes, LinearGaussianSSM):
        raise ValueError(
            f"regimes is of type {type(model.regimes).__name__}: expected one LinearGaussianSSM, whose"
            " parameters have a first axis of regimes"
        )
    if isinstance(model.regimes.initial, Diffuse):
        raise ValueError(
            "regimes.initial is Diffuse, under which regimes have no likelihoods to compare:"
            " use a wide Gaussian"
        )
    dtype, initial, count = float_dtype(model, data), model.initial, None
    if isinstance(initial, Stationary):
        expect_constant(as_operator(model.transition))
    else:
        initial = as_float(initial, "initial", dtype)
        if initial.ndim != 1 or initial.size == 0:
            raise ValueError(f"initial has shape {initial.shape}: expected (regimes,), with at least one")
        count = len(initial)
    regimes = shapes.as_arrays(model.regimes, like=np.zeros((), dtype))[0]
    arrays = {name: None if value is None else as_float(value, name, dtype) for name, value in data.items()}
    return SwitchingSSM(initial, as_transition(model.transition, dtype, count), regimes), arrays


def with_all_axes(model: SwitchingSSM, steps: int, inputs: Any) -> tuple[SwitchingSSM, Any]:
    """The model and the inputs in their full shapes. A shared parameter is repeated for each regime."""
    expect_moves(model.transition, steps, f"there are {steps} steps")
    count, regimes = as_operator(model.transition).states, model.regimes
    inputs = shapes.inputs_by_column(regimes, steps, inputs)
    n, m = (
        side_of(regimes.transition.matrix, "regimes.transition.matrix"),
        side_of(regimes.emission.cov, "regimes.emission.cov"),
    )
    k = 0 if inputs is None else inputs.shape[1]
    because = f"there are {count} regimes, transition.matrix is {n} by {n} and emission.cov {m} by {m}"

    def full(name: str, rows: int, values: int | None) -> Any:
        part = getattr(regimes, name)
        sizes = {"matrix": (rows, n), "cov": (rows, rows), "input_matrix": (rows, k)}
        fields = {
            field: for_each(
                given, f"regimes.{name}.{field}", count, sizes.get(field, (rows,)), values, because
            )
            for field, given in vars(part).items()
            if given is not None
        }
        return dataclasses.replace(part, **fields)

    parts = full("initial", n, None), full("transition", n, steps - 1), full("emission", m, steps)
    return dataclasses.replace(model, regimes=LinearGaussianSSM(*parts)), inputs


def side_of(square: Any, name: str) -> int:
    """The number of rows of a square matrix, or of each in a stack."""
    shape = square.values.shape[1:] if is_varying(square) else square.shape
    if 0 in shape:
        raise ValueError(f"{name} has shape {shape}: expected at least one row")
    if len(shape) > 1 and shape[-1] not in (1, shape[-2]):
        raise ValueError(f"{name} has shape {shape}: expected a square matrix, or a stack of them")
    return shape[-1] if len(shape) > 1 else 1


def for_each(
    parameter: Any, name: str, count: int, shape: tuple[int, ...], values: int | None, because: str
) -> Any:
    """A parameter for each regime. Its number of entries tells whether it was shared."""
    array = parameter
    time: tuple[int, ...] = ()
    if is_varying(parameter):
        if values is None:
            raise ValueError(f"{name} is a TimeVarying, but it describes the first step alone")
        array, time = parameter.values, (values,)
        expect_shape(array, name, (values, *array.shape[1:]), f"the steps need {values} values")
    given = array.shape[len(time) :]
    if not (_abridges(given, shape) or _abridges(given, (count, *shape))):
        raise ValueError(
            f"{name} has shape {array.shape}, but {because}: expected {(*time, count, *shape)},"
            f" or {(*time, *shape)} if it is shared"
        )
    array = array.reshape(*time, 1 if _abridges(given, shape) else count, *shape)
    array = jnp.broadcast_to(array, (*time, count, *shape))
    return jax.tree.map(lambda _: array, parameter)


def _abridges(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether `given` is the shape, perhaps without axes of length one."""
    same = [size for size in given if size != 1] == [size for size in shape if size != 1]
    return given == shape or (same and len(given) < len(shape))
