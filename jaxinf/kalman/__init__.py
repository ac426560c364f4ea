"""Exact inference in linear-Gaussian state-space models."""

from jaxinf.kalman.inference import GaussianFiltered, GaussianSmoothed, filter, log_likelihood, smooth
from jaxinf.kalman.learning import FAMILY
from jaxinf.kalman.model import LinearGaussianSSM
from jaxinf.kalman.simulate import sample
from jaxinf.kalman.start import Diffuse

__all__ = [
    "FAMILY",
    "Diffuse",
    "GaussianFiltered",
    "GaussianSmoothed",
    "LinearGaussianSSM",
    "filter",
    "log_likelihood",
    "sample",
    "smooth",
]
