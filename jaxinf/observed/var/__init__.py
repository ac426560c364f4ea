"""Autoregressions, of a vector or of a scalar."""

from jaxinf.observed.var.learning import FAMILY
from jaxinf.observed.var.model import VAR
from jaxinf.observed.var.verbs import forecast, log_likelihood, sample

__all__ = ["FAMILY", "VAR", "forecast", "log_likelihood", "sample"]
