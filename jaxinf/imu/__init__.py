"""Inertial measurements: preintegration on the manifold, prediction, and a factor for graphs and windows."""

from jaxinf.imu.factors import error, factor, predict
from jaxinf.imu.preintegration import Noise, Preintegrated, preintegrate
from jaxinf.imu.state import State

__all__ = ["Noise", "Preintegrated", "State", "error", "factor", "predict", "preintegrate"]
