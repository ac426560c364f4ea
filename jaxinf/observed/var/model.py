"""The model, the checks on it, and its form with a state: the last `order` values, newest first."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.arguments import as_float, reshaped
from jaxinf._core.records import record
from jaxinf._core.starts import Stationary
from jaxinf._core.status import Check, Status
from jaxinf.gaussian import Gaussian, LinearGaussian
from jaxinf.linalg.factor import factorize
from jaxinf.linalg.lyapunov import is_stable
from jaxinf.linalg.matrix import padded
from jaxinf.observed.series import Lags


@record
class VAR:
    """y[t] = Σᵢ coefficients[i] y[t − 1 − i] + bias + input_matrix inputs[t] + N(0, cov).

    Args:
        coefficients: shape (order, size, size).
        cov: shape (size, size). A likelihood needs it positive definite.
        bias: shape (size,). None leaves it out, also from a fit.
        input_matrix: shape (size, inputs), or None.
        initial: the distribution of the first `order` values: `Stationary()`, or a `Gaussian` of them in the
            order of time, flattened. By default they are conditioned on.

    Axes of length one may be left out, so a scalar AR(2) is `VAR([0.5, 0.2], 1.0)`.

    >>> import jaxinf as ji
    >>> print(f"{ji.log_likelihood(ji.VAR([0.5, 0.2], 1.0), [5.0, 2.0, 3.0]):.3f}")
    -1.419

    Reference: H. Lütkepohl, New Introduction to Multiple Time Series Analysis, 2005, chapters 2 and 3.
    """

    coefficients: Any
    cov: Any
    bias: Any = None
    input_matrix: Any = None
    initial: Any = None


def as_model(model: VAR, inputs: int | None, dtype: np.dtype) -> VAR:
    """The model as arrays in full shapes, given the number of inputs, or a `ValueError`."""
    cov, coefficients = as_float(model.cov, "cov", dtype), as_float(model.coefficients, "coefficients", dtype)
    size = max(len(cov), 1) if cov.ndim else 1
    order, because = (
        max(coefficients.size // size**2, 1),
        f"cov describes {size} coordinate{'s' * (size > 1)}",
    )

    def shaped(value: Any, name: str, *shape: int, because: str = because) -> Any:
        return None if value is None else reshaped(as_float(value, name, dtype), name, shape, because)

    if (inputs is None) != (model.input_matrix is None):
        raise ValueError(
            "input_matrix is set, but inputs is missing"
            if inputs is None
            else "inputs is given, but the model has no input_matrix"
        )
    initial = model.initial
    if isinstance(initial, Gaussian):
        mean, first = (
            as_float(initial.mean, "initial.mean", dtype),
            f"it covers {order} values of size {size}",
        )
        initial = Gaussian(
            shaped(
                mean.ravel() if mean.shape == (order, size) else mean,
                "initial.mean",
                order * size,
                because=first,
            ),
            shaped(initial.cov, "initial.cov", order * size, order * size, because=first),
        )
    elif not (initial is None or isinstance(initial, Stationary)):
        raise ValueError(f"initial is {initial!r}: expected None, jaxinf.Stationary() or a jaxinf.Gaussian")
    return VAR(
        cov=shaped(cov, "cov", size, size),
        coefficients=shaped(coefficients, "coefficients", order, size, size),
        bias=shaped(model.bias, "bias", size),
        input_matrix=shaped(
            model.input_matrix,
            "input_matrix",
            size,
            inputs or 0,
            because=f"{because}, and inputs has {inputs}",
        ),
        initial=initial,
    )


def lags_of(model: VAR) -> Lags:
    """Of a model from `as_model`."""
    return Lags(len(model.coefficients), model.initial is None)


def checks(model: VAR) -> list[Check]:
    """The conditions on the values in the model."""
    found = _gaussian_checks(vars(model) | {"initial": None}, "", Status.INVALID_TRANSITION)
    if isinstance(model.initial, Gaussian):
        found += _gaussian_checks(vars(model.initial), "initial.", Status.INVALID_INITIAL)
    if isinstance(model.initial, Stationary):
        message = (
            "coefficients has a root of modulus 1 or more, so there is no stationary distribution: give"
            " initial as a Gaussian of the first values"
        )
        found.append(Check(is_stable(companion(model).matrix), Status.INVALID_INITIAL, message))
    return found


def _gaussian_checks(fields: dict[str, Any], prefix: str, status: Status) -> list[Check]:
    message = "is not a covariance: expected symmetric, and no negative variance in any direction"
    return [
        *(
            Check(jnp.isfinite(value), status, f"{prefix}{name} has a NaN or infinite entry")
            for name, value in fields.items()
            if value is not None
        ),
        Check(factorize(fields["cov"])[1], status, f"{prefix}cov {message}"),
    ]


def side_by_side(coefficients: Any) -> Any:
    """The coefficients as the matrix that multiplies the state."""
    return coefficients.swapaxes(0, 1).reshape(coefficients.shape[1], -1)


def weights_of(model: VAR) -> Array:
    """The matrix that multiplies the regressors: the state, one if there is a bias, and any inputs."""
    more = [part.reshape(len(part), -1) for part in (model.bias, model.input_matrix) if part is not None]
    return jnp.concatenate([side_by_side(model.coefficients), *more], 1)


def with_weights(model: VAR, weights: Array, cov: Array) -> VAR:
    """The inverse of `weights_of`."""
    order, size, _ = model.coefficients.shape
    n, has_bias = order * size, model.bias is not None
    return dataclasses.replace(
        model,
        coefficients=weights[:, :n].reshape(size, order, size).swapaxes(0, 1),
        cov=cov,
        bias=weights[:, n] if has_bias else None,
        input_matrix=None if model.input_matrix is None else weights[:, n + has_bias :],
    )


def companion(model: VAR) -> LinearGaussian:
    """The transition of the state."""
    top = side_by_side(model.coefficients)
    size, n = top.shape
    older = 0, n - size
    return LinearGaussian(
        jnp.concatenate([top, jnp.eye(n - size, n, dtype=top.dtype)]),
        padded(model.cov, older, older),
        *(None if part is None else padded(part, older) for part in (model.bias, model.input_matrix)),
    )


def first_state(model: VAR) -> Gaussian | Stationary:
    """`initial`, in the order of the state."""
    if isinstance(model.initial, Stationary):
        return model.initial
    order = np.arange(len(model.initial.mean)).reshape(len(model.coefficients), -1)[::-1].ravel()
    return Gaussian(model.initial.mean[order], model.initial.cov[np.ix_(order, order)])


def state_inputs(inputs: Array, order: int) -> Array:
    """The inputs of each state. The first has none of its own, and a stationary start reads `inputs[0]`."""
    return jnp.concatenate([inputs[:1], inputs[order:]])
