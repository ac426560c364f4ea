"""Filtering, smoothing and the likelihood of a linear-Gaussian state-space model."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxinf._core.arguments import as_mask, blank_masked, expect_series
from jaxinf._core.records import record
from jaxinf._core.status import Check, Result, Status, refuse_invalid
from jaxinf.kalman.derivatives import infer
from jaxinf.kalman.model import LinearGaussianSSM, Problem, data_checks, factorized, up_to_last
from jaxinf.kalman.shapes import as_arrays, observations_by_coordinate, with_all_axes
from jaxinf.kalman.start import resolved
from jaxinf.kalman.tasks import Outcome, Task


@record
class GaussianFiltered(Result):
    """The Gaussian p(x[t] | y[..t]) at each step, and log p(y)."""

    mean: Float[Array, "time state"]
    cov: Float[Array, "time state state"]
    log_likelihood: Float[Array, ""]
    status: Array


@record
class GaussianSmoothed(Result):
    """The Gaussian p(x[t] | y) at each step, and log p(y). `lag_one_cov[t]` is Cov(x[t + 1], x[t] | y)."""

    mean: Float[Array, "time state"]
    cov: Float[Array, "time state state"]
    lag_one_cov: Float[Array, "time-1 state state"]
    log_likelihood: Float[Array, ""]
    status: Array


def filter(
    model: LinearGaussianSSM, observations: Any, *, inputs: Any = None, mask: Any = None
) -> GaussianFiltered:
    """The Kalman filter. See `jaxinf.filter`."""
    log_likelihood, status, (mean, cov), _ = _call("filter", model, observations, inputs, mask)
    return GaussianFiltered(mean, cov, log_likelihood, status)


def smooth(
    model: LinearGaussianSSM, observations: Any, *, inputs: Any = None, mask: Any = None
) -> GaussianSmoothed:
    """The Rauch-Tung-Striebel smoother. See `jaxinf.smooth`."""
    log_likelihood, status, (mean, cov, lag_one_cov), _ = _call("smooth", model, observations, inputs, mask)
    return GaussianSmoothed(mean, cov, lag_one_cov, log_likelihood, status)


def log_likelihood(
    model: LinearGaussianSSM, observations: Any, *, inputs: Any = None, mask: Any = None
) -> Array:
    """log p(observations), in memory that does not grow with the state. See `jaxinf.log_likelihood`."""
    return _call("likelihood", model, observations, inputs, mask).log_likelihood


def _call(task: Task, model: LinearGaussianSSM, observations: Any, inputs: Any, mask: Any) -> Outcome:
    model, data = as_arrays(model, observations=observations, inputs=inputs)
    expect_series(data["observations"])
    arguments = model, data["observations"], data["inputs"], as_mask(mask, data["observations"])
    outcome = _infer(task, *arguments)

    def checks() -> list[Check]:
        model, observations, inputs = _arguments(*arguments)
        return factorized(model)[1] + data_checks(observations, inputs)

    refuse_invalid(outcome, outcome.status, checks)
    return outcome


@functools.partial(jax.jit, static_argnums=0)
def _infer(task: Task, model: LinearGaussianSSM, observations: Array, inputs: Any, mask: Any) -> Outcome:
    outcome = infer(task, _problem(model, observations, inputs, mask))
    return outcome if outcome.undetermined is None else _with_infinities(outcome, outcome.undetermined)


def _with_infinities(outcome: Outcome, undetermined: Array) -> Outcome:
    """The outcome with an infinite variance, and no covariances, for each undetermined coordinate."""
    (mean, cov, *lag_one), status = outcome.values, outcome.status
    rows, columns = undetermined[:, :, None], undetermined[:, None]
    cov = jnp.where(rows | columns, np.diag(np.full(mean.shape[1], np.inf, mean.dtype))[None], cov)
    if lag_one:
        lag_one = [jnp.where(rows[1:] | columns[:-1], 0, lag_one[0])]
        status = jnp.where(undetermined.any(), Status.UNDETERMINED_START.value, status)
    return Outcome(outcome.log_likelihood, status, (mean, cov, *lag_one))


def _problem(model: LinearGaussianSSM, observations: Array, inputs: Any, mask: Any) -> Problem:
    model, observations, inputs = _arguments(model, observations, inputs, mask)
    initial, flat = resolved(model, inputs)
    loadings = jnp.asarray(np.eye(len(flat), dtype=observations.dtype)[:, flat]) if flat.any() else None
    return Problem(
        LinearGaussianSSM(initial, model.transition, model.emission), observations, inputs, loadings
    )


def _arguments(model: LinearGaussianSSM, observations: Array, inputs: Any, mask: Any) -> tuple[Any, ...]:
    model, inputs = with_all_axes(model, len(observations), inputs)
    observations = observations_by_coordinate(blank_masked(observations, mask), model)
    if inputs is not None:
        # A ragged batch may pad its inputs with NaN as well.
        inputs = jnp.where(up_to_last(~jnp.isnan(observations))[:, None] | ~jnp.isnan(inputs), inputs, 0)
    return model, observations, inputs
