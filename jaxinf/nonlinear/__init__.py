"""Nonlinear least squares: a trust-region solver whose solutions can be differentiated."""

from jaxinf.nonlinear.solve import Solution, least_squares
from jaxinf.nonlinear.steps import GaussNewton, LevenbergMarquardt

__all__ = ["GaussNewton", "LevenbergMarquardt", "Solution", "least_squares"]
