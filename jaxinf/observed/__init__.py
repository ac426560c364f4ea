"""Markov models whose state is the last few observations: chains of symbols, and autoregressions."""

from jaxinf.observed.chain import ChainForecast, MarkovChain
from jaxinf.observed.var import VAR, VARForecast

__all__ = ["VAR", "ChainForecast", "MarkovChain", "VARForecast"]
