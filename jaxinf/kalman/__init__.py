"""Exact inference in linear-Gaussian state-space models."""

from jaxinf.kalman.fixed_lag import fixed_lag_smoother
from jaxinf.kalman.forecasting import GaussianForecast, forecast
from jaxinf.kalman.inference import GaussianFiltered, GaussianSmoothed, filter, log_likelihood, smooth
from jaxinf.kalman.information import InformationFilter, InformationFiltered
from jaxinf.kalman.learning import FAMILY
from jaxinf.kalman.model import LinearGaussianSSM
from jaxinf.kalman.online import GaussianBelief, begin, predict, update
from jaxinf.kalman.posterior import sample_posterior
from jaxinf.kalman.residuals import Innovations, innovations
from jaxinf.kalman.simulate import sample
from jaxinf.kalman.start import Diffuse
from jaxinf.kalman.steady import SteadyState, steady_state

__all__ = [
    "FAMILY",
    "Diffuse",
    "GaussianBelief",
    "GaussianFiltered",
    "GaussianForecast",
    "GaussianSmoothed",
    "InformationFilter",
    "InformationFiltered",
    "Innovations",
    "LinearGaussianSSM",
    "SteadyState",
    "begin",
    "filter",
    "fixed_lag_smoother",
    "forecast",
    "innovations",
    "log_likelihood",
    "predict",
    "sample",
    "sample_posterior",
    "smooth",
    "steady_state",
    "update",
]
