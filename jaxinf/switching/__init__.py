"""Linear-Gaussian models whose parameters follow a hidden Markov chain."""

from jaxinf.switching.methods import GPB2, IMM
from jaxinf.switching.model import SwitchingSSM
from jaxinf.switching.online import SwitchingBelief
from jaxinf.switching.results import SwitchingFiltered, SwitchingForecast, SwitchingSmoothed
from jaxinf.switching.simulate import SwitchingSample, sample
from jaxinf.switching.variational import FAMILY, SwitchedChains, switched_chains

__all__ = [
    "FAMILY",
    "GPB2",
    "IMM",
    "SwitchedChains",
    "SwitchingBelief",
    "SwitchingFiltered",
    "SwitchingForecast",
    "SwitchingSSM",
    "SwitchingSample",
    "SwitchingSmoothed",
    "sample",
    "switched_chains",
]
