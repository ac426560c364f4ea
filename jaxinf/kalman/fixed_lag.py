"""The fixed-lag smoother: the filter, with the last states carried along."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.arguments import as_lag
from jaxinf._core.loop import at
from jaxinf.kalman.calls import call, posed
from jaxinf.kalman.inference import GaussianFiltered, filter
from jaxinf.kalman.model import LinearGaussianSSM, Problem
from jaxinf.kalman.stepwise.means import answered
from jaxinf.kalman.stepwise.series import Reading, View, follow, series_of
from jaxinf.kalman.stepwise.spread import shifted
from jaxinf.kalman.stepwise.twin import with_twin


def _oldest_cov(view: View) -> Array:
    return view.after.lagged_covs(jax.tree.map(lambda leaf: leaf[:1], view.after.lagged))[0]


_OLDEST = Reading(_oldest_cov, lambda means, _: at(means.lagged, 0))


def fixed_lag_smoother(
    model: LinearGaussianSSM, observations: Any, lag: int, *, inputs: Any = None, mask: Any = None
) -> GaussianFiltered:
    """The Gaussian p(x[t] | y[..t + lag]) at each step. See `jaxinf.smooth`.

    Reference: Anderson and Moore, Optimal Filtering, section 7.3.
    """
    if as_lag(lag) == 0:
        return filter(model, observations, inputs=inputs, mask=mask)
    return call(functools.partial(_smooth, as_lag(lag)), model, observations, inputs, mask)


@functools.partial(jax.jit, static_argnums=0)
def _smooth(lag: int, *arguments: Any) -> GaussianFiltered:
    problem = posed(*arguments)
    lag = min(lag, len(problem.observations))

    def compute(differentiable: bool, problem: Problem) -> tuple[Any, Array]:
        end, status = follow(_OLDEST, differentiable, *series_of(problem, lag))
        spread, means, covs, oldest = end.pending.spread, end.means, end.of_covariances, end.of_means
        last = means.lagged, spread.lagged_covs(shifted(spread.lagged, spread.as_lagged()))
        moments = jax.tree.map(lambda early, late: jnp.concatenate([early[lag:], late]), (oldest, covs), last)
        return answered(status, moments, means.total), status

    ((mean, cov), log_likelihood), status = with_twin(compute)(problem)
    return GaussianFiltered(mean, cov, log_likelihood, status)
