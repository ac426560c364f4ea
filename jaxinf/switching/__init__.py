"""Linear-Gaussian models whose parameters follow a hidden Markov chain."""

from jaxinf.switching.methods import GPB2, IMM
from jaxinf.switching.model import SwitchingSSM
from jaxinf.switching.online import SwitchingBelief
from jaxinf.switching.results import SwitchingFiltered, SwitchingForecast, SwitchingSmoothed
from jaxinf.switching.simulate import SwitchingSample, sample

__all__ = [
    "GPB2",
    "IMM",
    "SwitchingBelief",
    "SwitchingFiltered",
    "SwitchingForecast",
    "SwitchingSSM",
    "SwitchingSample",
    "SwitchingSmoothed",
    "sample",
]
