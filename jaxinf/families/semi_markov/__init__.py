"""Hidden semi-Markov models, whose states last for a time that has a distribution of its own."""

from jaxinf.families.semi_markov.model import SemiMarkovHMM, SemiMarkovSmoothed

__all__ = ["SemiMarkovHMM", "SemiMarkovSmoothed"]
