"""The most probable trajectory of a nonlinear model."""

from jaxinf.linearized.mode.smoother import IteratedSmoothed, IteratedSmoother

__all__ = ["IteratedSmoothed", "IteratedSmoother"]
