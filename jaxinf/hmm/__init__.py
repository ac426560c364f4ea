"""Hidden Markov models."""

from jaxinf.hmm.inference import decode, filter, log_likelihood, smooth
from jaxinf.hmm.model import HMM
from jaxinf.hmm.results import HMMFiltered, HMMPath, HMMSmoothed
from jaxinf.hmm.simulate import sample

__all__ = [
    "HMM",
    "HMMFiltered",
    "HMMPath",
    "HMMSmoothed",
    "decode",
    "filter",
    "log_likelihood",
    "sample",
    "smooth",
]
