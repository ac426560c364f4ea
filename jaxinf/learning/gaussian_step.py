"""The M-step of a Gaussian y = W z + noise, with or without a prior."""

from jax import Array

from jaxinf.learning.moments import Moments
from jaxinf.learning.patterns import Pattern
from jaxinf.learning.priors import InverseWishart, NormalInverseWishart, Prior
from jaxinf.learning.regression import fitted_covariance, regression_step


def fitted_gaussian(
    moments: Moments, current: tuple[Array, Array], patterns: tuple[Pattern, Pattern], prior: Prior | None
) -> tuple[Array, Array]:
    """The coefficients W that are best at the present covariance, and the covariance that is best at those.

    Args:
        moments: of (z, y − W z) at the present W, for a batch of regressions.
        current: W, of shape (batch, rows, regressors), and the covariance, of shape (batch, rows, rows).
        patterns: of the two, in those shapes.
        prior: a `NormalInverseWishart`, or an `InverseWishart` for the covariance alone, in those shapes.
    """
    coefficients, cov = current
    weight = moments.weight
    if isinstance(prior, NormalInverseWishart):
        moments, weight = prior.added_to(moments, coefficients), weight + coefficients.shape[-1]
        prior = prior.noise
    change, left = regression_step(moments, cov, patterns[0])
    squares = left.squares()
    if isinstance(prior, InverseWishart):
        squares, weight = prior.added_to(squares, weight)
    return coefficients + change, fitted_covariance(squares, weight, cov, patterns[1])
