"""The verbs that take an autoregression."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf import kalman
from jaxinf._core.arguments import as_count, as_float, expect_shape, float_dtype
from jaxinf._core.maths import constant_unless, nan_unless
from jaxinf._core.sample import Sample
from jaxinf._core.starts import Stationary
from jaxinf._core.status import Check, Status, first_failure, refuse_invalid
from jaxinf.gaussian import LinearGaussian
from jaxinf.kalman.model import data_checks
from jaxinf.observed import family
from jaxinf.observed.var.learning import FAMILY
from jaxinf.observed.var.model import VAR, as_model, checks, companion, first_state, state_inputs


def log_likelihood(model: VAR, observations: Any, *, inputs: Any = None, mask: Any = None) -> Array:
    """See `jaxinf.log_likelihood`."""
    return family.log_likelihood(FAMILY, model, observations, inputs, mask)


def forecast(
    model: VAR, observations: Any, steps: int, *, inputs: Any = None, mask: Any = None
) -> kalman.GaussianForecast:
    """The state is the observation, so both have the same moments. See `jaxinf.forecast`."""
    (mean, cov), value, status = family.forecast(FAMILY, model, observations, steps, inputs, mask)
    return kalman.GaussianForecast(mean, cov, mean, cov, value, status)


def sample(key: Array, model: VAR, steps: int, *, inputs: Any = None) -> Sample:
    """Draw values, as both `states` and `observations`. Without an `initial` they start stationary."""
    steps, dtype = as_count(steps, "steps"), float_dtype(model, inputs)
    if inputs is not None:
        inputs = as_float(inputs, "inputs", dtype)
        inputs = inputs[:, None] if inputs.ndim == 1 else inputs
        expect_shape(inputs, "inputs", (steps, *(inputs.shape[1:2] or (1,))), f"there are {steps} steps")
    model = as_model(model, None if inputs is None else inputs.shape[1], dtype)
    model = dataclasses.replace(model, initial=Stationary()) if model.initial is None else model
    result = _sample(key, model, steps, inputs)
    refuse_invalid(result, result.status, lambda: _checks(model, inputs))
    return result


def _checks(model: VAR, inputs: Array | None) -> list[Check]:
    return checks(model) + data_checks(None, inputs)


@functools.partial(jax.jit, static_argnums=2)
def _sample(key: Array, model: VAR, steps: int, inputs: Array | None) -> Sample:
    status = first_failure(_checks(*lax.stop_gradient((model, inputs))))
    valid, (order, size, _) = status == Status.SUCCESS.value, model.coefficients.shape
    model, inputs = constant_unless(valid, (model, inputs))
    newest = LinearGaussian(jnp.eye(size, order * size, dtype=model.cov.dtype), jnp.zeros_like(model.cov))
    hidden = kalman.LinearGaussianSSM(first_state(model), companion(model), newest)
    inputs = None if inputs is None else state_inputs(inputs, order)
    drawn = kalman.sample(key, hidden, max(steps - order, 0) + 1, inputs=inputs)
    first = drawn.states[0].reshape(order, size)[::-1]
    series = nan_unless(valid, jnp.concatenate([first, drawn.states[1:, :size]])[:steps])
    return Sample(series, series, jnp.where(valid, drawn.status, status))
