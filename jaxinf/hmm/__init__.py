"""Hidden Markov models."""

from jaxinf.hmm.banded import Banded
from jaxinf.hmm.equilibrium import stationary
from jaxinf.hmm.inference import (
    decode,
    filter,
    fixed_lag_smoother,
    forecast,
    log_likelihood,
    sample_posterior,
    smooth,
)
from jaxinf.hmm.learning import FAMILY
from jaxinf.hmm.model import HMM
from jaxinf.hmm.online import HMMBelief, begin, predict, update
from jaxinf.hmm.results import HMMFiltered, HMMForecast, HMMPath, HMMSmoothed
from jaxinf.hmm.simulate import sample

__all__ = [
    "FAMILY",
    "HMM",
    "Banded",
    "HMMBelief",
    "HMMFiltered",
    "HMMForecast",
    "HMMPath",
    "HMMSmoothed",
    "begin",
    "decode",
    "filter",
    "fixed_lag_smoother",
    "forecast",
    "log_likelihood",
    "predict",
    "sample",
    "sample_posterior",
    "smooth",
    "stationary",
    "update",
]
