"""Exact inference in linear-Gaussian state-space models."""

from jaxinf.kalman.inference import GaussianFiltered, GaussianSmoothed, filter, log_likelihood, smooth
from jaxinf.kalman.learning import FAMILY
from jaxinf.kalman.model import LinearGaussianSSM
from jaxinf.kalman.simulate import sample

__all__ = [
    "FAMILY",
    "GaussianFiltered",
    "GaussianSmoothed",
    "LinearGaussianSSM",
    "filter",
    "log_likelihood",
    "sample",
    "smooth",
]
