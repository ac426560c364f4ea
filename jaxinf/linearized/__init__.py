"""Gaussian filters and smoothers for nonlinear models: linearisers in front of the factored update."""

from jaxinf.linearized.methods import Cubature, Extended, GaussHermite, Linearized, Unscented
from jaxinf.linearized.online import LinearizedBelief

__all__ = ["Cubature", "Extended", "GaussHermite", "Linearized", "LinearizedBelief", "Unscented"]
