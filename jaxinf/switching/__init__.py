"""Linear-Gaussian models whose parameters follow a hidden Markov chain."""

from jaxinf.switching.model import SwitchingSSM
from jaxinf.switching.simulate import SwitchingSample, sample

__all__ = ["SwitchingSSM", "SwitchingSample", "sample"]
