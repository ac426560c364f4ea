"""Gaussian filters and smoothers for nonlinear models: linearisers in front of the factored update."""

from jaxinf.linearized.methods import Cubature, Extended, GaussHermite, Linearized, Unscented

__all__ = ["Cubature", "Extended", "GaussHermite", "Linearized", "Unscented"]
