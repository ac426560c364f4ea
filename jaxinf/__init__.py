"""Differentiable probabilistic inference in JAX."""

from jaxinf._core.status import InferenceError, Status
from jaxinf.gaussian import Gaussian, LinearGaussian, TimeVarying
from jaxinf.kalman import LinearGaussianSSM, filter, smooth, log_likelihood, sample
