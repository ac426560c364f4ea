"""Exact inference in linear-Gaussian state-space models."""

from jaxinf.kalman.inference import FilteredStates, SmoothedStates, filter, log_likelihood, smooth
from jaxinf.kalman.model import LinearGaussianSSM
from jaxinf.kalman.simulate import sample

__all__ = ["FilteredStates", "LinearGaussianSSM", "SmoothedStates", "filter", "log_likelihood", "sample", "smooth"]
