"""Differentiable probabilistic inference in JAX."""

from jaxinf import datasets, emissions
from jaxinf._core.sample import Sample
from jaxinf._core.status import InferenceError, Status
from jaxinf.gaussian import Gaussian, LinearGaussian, TimeVarying
from jaxinf.hmm import HMM, HMMFiltered, HMMPath, HMMSmoothed
from jaxinf.kalman import GaussianFiltered, GaussianSmoothed, LinearGaussianSSM
from jaxinf.nonlinear import GaussNewton, LevenbergMarquardt, Solution, least_squares
from jaxinf.verbs import decode, filter, log_likelihood, sample, smooth

__version__ = "0.1.0"

__all__ = [
    "HMM",
    "GaussNewton",
    "Gaussian",
    "GaussianFiltered",
    "GaussianSmoothed",
    "HMMFiltered",
    "HMMPath",
    "HMMSmoothed",
    "InferenceError",
    "LevenbergMarquardt",
    "LinearGaussian",
    "LinearGaussianSSM",
    "Sample",
    "Solution",
    "Status",
    "TimeVarying",
    "datasets",
    "decode",
    "emissions",
    "filter",
    "least_squares",
    "log_likelihood",
    "sample",
    "smooth",
]
