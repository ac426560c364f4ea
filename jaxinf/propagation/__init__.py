"""Observations that are not Gaussian: their likelihoods, and Gaussian beliefs by matching moments."""

from jaxinf.propagation import likelihoods
from jaxinf.propagation.expectation import PropagationSmoothed
from jaxinf.propagation.methods import AssumedDensity, ExpectationPropagation, default_method

__all__ = ["AssumedDensity", "ExpectationPropagation", "PropagationSmoothed", "default_method", "likelihoods"]
