"""Builders of linear-Gaussian models: structural components, and continuous time."""

from jaxinf.structural.builders import (
    autoregression,
    constant_velocity,
    local_level,
    local_linear_trend,
    seasonal,
)
from jaxinf.structural.continuous import discretize
from jaxinf.structural.model import StructuralSSM

__all__ = [
    "StructuralSSM",
    "autoregression",
    "constant_velocity",
    "discretize",
    "local_level",
    "local_linear_trend",
    "seasonal",
]
