"""Fitting sequence models: the EM driver, constraints, priors and gradient methods."""

from jaxinf.learning.em import EM, VariationalBayes
from jaxinf.learning.gradient import Gradient
from jaxinf.learning.parameterized import Parameterized
from jaxinf.learning.results import Fit
from jaxinf.learning.sequences import Sequences
from jaxinf.learning.uncertainty import FitUncertainty

__all__ = ["EM", "Fit", "FitUncertainty", "Gradient", "Parameterized", "Sequences", "VariationalBayes"]
