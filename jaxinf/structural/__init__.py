"""Builders of linear-Gaussian models: structural components, and continuous time."""

from jaxinf.structural.continuous import discretize

__all__ = ["discretize"]
