"""Linear-Gaussian models whose start or emission noise is a mixture of Gaussians."""

from jaxinf.mixtures.distribution import GaussianMixture
from jaxinf.mixtures.inference import (
    GaussianSum,
    MixtureForecast,
    MixturePosterior,
    expect_method,
    filter,
    forecast,
    log_likelihood,
    sample,
    smooth,
)
from jaxinf.mixtures.posing import has_mixture

__all__ = [
    "GaussianMixture",
    "GaussianSum",
    "MixtureForecast",
    "MixturePosterior",
    "expect_method",
    "filter",
    "forecast",
    "has_mixture",
    "log_likelihood",
    "sample",
    "smooth",
]
