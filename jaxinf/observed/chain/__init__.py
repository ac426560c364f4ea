"""Markov chains whose symbols are observed."""

from jaxinf.observed.chain.learning import FAMILY
from jaxinf.observed.chain.model import MarkovChain
from jaxinf.observed.chain.verbs import forecast, log_likelihood, sample

__all__ = ["FAMILY", "MarkovChain", "forecast", "log_likelihood", "sample"]
