"""Hidden Markov models."""

from jaxinf.hmm.banded import Banded
from jaxinf.hmm.equilibrium import stationary
from jaxinf.hmm.inference import decode, filter, log_likelihood, smooth
from jaxinf.hmm.model import HMM
from jaxinf.hmm.results import HMMFiltered, HMMPath, HMMSmoothed
from jaxinf.hmm.simulate import sample

__all__ = [
    "HMM",
    "Banded",
    "HMMFiltered",
    "HMMPath",
    "HMMSmoothed",
    "decode",
    "filter",
    "log_likelihood",
    "sample",
    "smooth",
    "stationary",
]
