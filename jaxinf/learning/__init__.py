"""Fitting sequence models: the EM driver, constraints, priors and gradient methods."""

from jaxinf.learning.gradient import Gradient
from jaxinf.learning.methods import EM, VariationalBayes
from jaxinf.learning.results import Fit
from jaxinf.learning.sequences import Sequences

__all__ = ["EM", "Fit", "Gradient", "Sequences", "VariationalBayes"]
