"""Markov models whose state is the last few observations: chains of symbols, and autoregressions."""

from jaxinf.observed.chain import MarkovChain
from jaxinf.observed.var import VAR

__all__ = ["VAR", "MarkovChain"]
