"""Solving a graph again and again as it grows."""

from jaxinf.graph.incremental.solver import Incremental

__all__ = ["Incremental"]
