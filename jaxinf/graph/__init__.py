"""Sparse factor graphs: many small residuals, each on a few of many variables."""

from jaxinf.graph.covariance import covariance
from jaxinf.graph.factors import bal_reprojection, bearing_range, between, point, prior, reprojection
from jaxinf.graph.incremental import Incremental
from jaxinf.graph.initialization import initialize
from jaxinf.graph.marginalization import marginalize
from jaxinf.graph.model import Factor, Graph, MarginalPrior
from jaxinf.graph.null_space import null_space
from jaxinf.graph.observability import NullSpace
from jaxinf.graph.solve import solve
from jaxinf.graph.solvers import Schur, SparseCholesky
from jaxinf.graph.window import Window

__all__ = [
    "Factor",
    "Graph",
    "Incremental",
    "MarginalPrior",
    "NullSpace",
    "Schur",
    "SparseCholesky",
    "Window",
    "bal_reprojection",
    "bearing_range",
    "between",
    "covariance",
    "initialize",
    "marginalize",
    "null_space",
    "point",
    "prior",
    "reprojection",
    "solve",
]
