"""Several hidden Markov models, of which an upper chain chooses one at each step."""

from jaxinf.families.switching.layouts import Switched
from jaxinf.families.switching.model import SwitchingHMM

__all__ = ["Switched", "SwitchingHMM"]
