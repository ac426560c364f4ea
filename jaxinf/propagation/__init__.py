"""Observations that are not Gaussian: their likelihoods, and Gaussian beliefs by matching moments."""

from jaxinf.propagation import likelihoods

__all__ = ["likelihoods"]
