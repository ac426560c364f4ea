"""Gaussians, linear-Gaussian conditionals, and their algebra in factored form."""

from jaxinf.gaussian.distributions import Gaussian, LinearGaussian, TimeVarying
from jaxinf.gaussian.information import InformationGaussian, InformationNullSpace
from jaxinf.gaussian.weights import Covariance, Information, StandardDeviation

__all__ = [
    "Covariance",
    "Gaussian",
    "Information",
    "InformationGaussian",
    "InformationNullSpace",
    "LinearGaussian",
    "StandardDeviation",
    "TimeVarying",
]
