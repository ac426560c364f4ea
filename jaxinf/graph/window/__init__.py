"""A sliding window: a graph of fixed capacity, whose past is folded into one prior."""

from jaxinf.graph.window.front import Window

__all__ = ["Window"]
