"""Sparse block Cholesky: a pattern is analysed once on the host, then factorised and solved on the device."""

from jaxinf.linalg.sparse.analysis import analyze
from jaxinf.linalg.sparse.cholesky import factorize, inverse_diagonal, solve
from jaxinf.linalg.sparse.growing import GrowingPattern, Room
from jaxinf.linalg.sparse.plan import Plan

__all__ = ["GrowingPattern", "Plan", "Room", "analyze", "factorize", "inverse_diagonal", "solve"]
