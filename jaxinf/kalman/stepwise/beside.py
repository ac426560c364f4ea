"""The filter of `jaxinf.kalman.faint` as a step that stands alone. It has no derivatives."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf.gaussian import LinearGaussian
from jaxinf.kalman.faint import Fit, given_sources
from jaxinf.kalman.model import Problem
from jaxinf.kalman.stepwise.joint import Look, Move
from jaxinf.kalman.stepwise.means import Means, corrected, first_means, moved
from jaxinf.kalman.stepwise.revision import revise
from jaxinf.kalman.stepwise.spread import Spread, repeated, stacked_covs
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.gram_schmidt import triangularize_in_loop


class Beside(NamedTuple):
    """A belief given the flat sources δ, and the fit of δ beside it."""

    spread: Spread
    value: Means  # at δ = 0
    responses: Means  # to each source, along a first axis
    fit: Fit

    @classmethod
    def first(cls, problem: Problem, unseen: Array | None, lag: int) -> "Beside":
        """For a problem whose covariances are factors. The `unseen` sources stay flat."""
        flat, mean = problem.flat, problem.model.initial.mean
        assert flat is not None
        factor = triangularize_in_loop(given_sources(problem), jnp.zeros_like(mean))[0]
        spread = Spread(factor, jnp.zeros_like(factor.loadings), unseen)
        return cls(
            spread._replace(lagged=repeated(spread.as_lagged(), lag)),
            first_means(mean, lag),
            jax.vmap(lambda column: first_means(column, lag))(flat.T),
            Fit.empty(flat),
        )

    def after(
        self, move: Move | None, emission: LinearGaussian, observation: Array | None, inputs: Array | None
    ) -> "Beside":
        """After a move and then an observation, if any. `value` must have made the move already."""
        responses = self.responses
        if move is not None:
            responses = jax.vmap(lambda own: moved(own, LinearGaussian(move.matrix, None), None))(responses)
        look = None if observation is None else Look(emission.matrix, emission.cov, ~jnp.isnan(observation))
        spread, revision = revise(self.spread, move, look, None)
        if revision is None or observation is None:
            return self._replace(spread=spread, responses=responses)

        value, surprise = corrected(self.value, revision, emission, observation, inputs)
        silent = LinearGaussian(emission.matrix, None), 0 * observation, None
        responses, each = jax.vmap(lambda own: corrected(own, revision, *silent))(responses)
        innovations = jnp.column_stack([each.innovation.T, surprise.innovation])
        fit = self.fit.given(innovations, surprise.precisions, revision.log_normalizers.sum())
        return Beside(spread, value, responses, fit)

    def integrated(self, like: Means) -> tuple[Spread, Means]:
        """The ordinary belief, once δ is determined. What only serves a verdict is taken from `like`."""
        (loadings, variances), lagged, n = self.spread.factor, self.spread.lagged, len(like.state)
        shift, of_sources = self.fit.posterior(jax.vmap(_all_states, out_axes=1)(self.responses))
        if lagged is not None:
            loadings = jnp.concatenate([loadings, lagged.loadings.reshape(-1, n)])
        both = Factor(loadings, variances).plus(of_sources)
        (lower, pivots), rest = triangularize_in_loop(both, jnp.zeros_like(variances))

        states, earlier = _all_states(self.value) + shift, None
        if lagged is not None:
            own = stacked_covs(rest.loadings.reshape(len(lagged.cov), n, -1), rest.variances)
            lagged = lagged._replace(loadings=lower[n:].reshape(-1, n, n), cov=lagged.cov + own)
            earlier = states[n:].reshape(-1, n)
        total = self.fit.log_likelihood()
        return (
            self.spread._replace(factor=Factor(lower[:n], pivots), lagged=lagged),
            like._replace(state=states[:n], lagged=earlier, total=total, error=jnp.zeros_like(total)),
        )


def _all_states(means: Means) -> Array:
    return means.state if means.lagged is None else jnp.concatenate([means.state, means.lagged.ravel()])
