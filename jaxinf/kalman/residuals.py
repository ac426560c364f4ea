"""The innovations of a linear-Gaussian model, for checking it against a series."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxinf._core.maths import sqrt_or_zero
from jaxinf._core.records import record
from jaxinf._core.status import Result
from jaxinf.kalman.calls import call, posed
from jaxinf.kalman.model import LinearGaussianSSM, Problem
from jaxinf.kalman.stepwise.means import Means, Surprise, answered
from jaxinf.kalman.stepwise.series import Reading, View, follow, series_of
from jaxinf.kalman.stepwise.twin import with_twin


@record
class Innovations(Result):
    """Each observation against its prediction from the steps before it.

    Attributes:
        predicted: the mean of y[t] given y[..t − 1], in gaps too.
        residuals: y[t] − predicted[t], and NaN in gaps.
        cov: their covariance, in gaps too. It is infinite where the prediction is still diffuse.
        standardized: each coordinate's residual given the observed coordinates before it, over its standard
            deviation. Under the model these are independent N(0, 1). NaN marks a coordinate that is missing,
            that is known exactly in advance, or that fixes a diffuse direction.
        step_log_likelihoods: log p(y[t] | y[..t − 1]), which add up to `log_likelihood`.
    """

    predicted: Float[Array, "time observed"]
    residuals: Float[Array, "time observed"]
    cov: Float[Array, "time observed observed"]
    standardized: Float[Array, "time observed"]
    step_log_likelihoods: Float[Array, " time"]
    log_likelihood: Float[Array, ""]
    status: Array


def innovations(
    model: LinearGaussianSSM, observations: Any, *, inputs: Any = None, mask: Any = None
) -> Innovations:
    """The one-step prediction errors. See `jaxinf.innovations`.

    Reference: Durbin and Koopman, Time Series Analysis by State Space Methods, section 7.5.
    """
    return call(_innovations, model, observations, inputs, mask)


def _cov(view: View) -> Array:
    return view.before.spread.through(view.before.move, True).through(view.emission).cov()


def _scores(_: Means, surprise: Surprise) -> tuple[Array, Array, Array]:
    standardized = surprise.innovation * sqrt_or_zero(surprise.precisions)
    return (
        surprise.predicted,
        jnp.where(surprise.precisions != 0, standardized, jnp.nan),
        surprise.log_density,
    )


@jax.jit
def _innovations(*arguments: Any) -> Innovations:
    def compute(differentiable: bool, problem: Problem) -> tuple[Any, Array]:
        end, status = follow(Reading(_cov, _scores), differentiable, *series_of(problem))
        (predicted, standardized, terms), observations = end.of_means, problem.observations
        # Until a faint start is determined, only the sum of the terms is known well.
        is_last = jnp.arange(len(terms), dtype=jnp.int32) == end.faint_until
        terms += jnp.where(is_last, end.means.total - terms.sum(), 0)
        residuals = jnp.where(jnp.isnan(observations), jnp.nan, observations - predicted)
        values = predicted, residuals, end.of_covariances, standardized, terms
        return answered(status, values, end.means.total), status

    (values, log_likelihood), status = with_twin(compute)(posed(*arguments))
    return Innovations(*values, log_likelihood, status)  # type: ignore[call-arg]
