"""What a fit returns."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxinf._core.records import record
from jaxinf._core.status import Result


@record
class Fit(Result):
    """The result of `fit`. Unless an argument is invalid, it holds the best model that was reached.

    Attributes:
        model: the fitted model, in the shapes of the given one.
        log_likelihood: of all the data under `model`.
        objective: what was maximised: the log-likelihood, plus the log prior if there is one, or the lower
            bound of variational Bayes.
        history: the objective at the start and after each iteration. The last value fills the rest.
        iterations: the number of passes over the data after the first.
        status: a code from `Status`.
        free_parameters: the number of values that the fit chose.
        observed_steps: the number of steps at which anything is observed.
        unvisited: for a model with discrete states, which of them the data never reach.
        collapsed: and which have closed in on so few values that their variance was held back from zero.
        parameters: for a `Parameterized` model, the fitted parameters.
        posterior: after variational Bayes, the posterior for each name in `prior`.
        uncertainty: standard errors, if they were asked for.
    """

    model: Any
    log_likelihood: Array
    objective: Array
    history: Array
    iterations: Array
    status: Array
    free_parameters: Any = None
    observed_steps: Any = None
    unvisited: Array | None = None
    collapsed: Array | None = None
    parameters: Any = None
    posterior: Any = None
    uncertainty: Any = None

    @property
    def aic(self) -> Array:
        """Akaike's information criterion. Lower is better."""
        return 2 * (self.free_parameters.astype(self.log_likelihood.dtype) - self.log_likelihood)

    @property
    def bic(self) -> Array:
        """Schwarz's Bayesian information criterion, with `observed_steps` as the size of the sample."""
        count, size = (
            n.astype(self.log_likelihood.dtype) for n in (self.free_parameters, self.observed_steps)
        )
        return count * jnp.log(size) - 2 * self.log_likelihood
