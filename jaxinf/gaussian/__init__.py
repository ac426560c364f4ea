"""Gaussians, linear-Gaussian conditionals, and their algebra in factored form."""

from jaxinf.gaussian.distributions import Gaussian, LinearGaussian, TimeVarying

__all__ = ["Gaussian", "LinearGaussian", "TimeVarying"]
