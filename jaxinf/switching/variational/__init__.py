"""Structured variational inference in switching models, and their learning."""

from jaxinf.switching.variational.chains import SwitchedChains, switched_chains
from jaxinf.switching.variational.family import FAMILY
from jaxinf.switching.variational.smoothing import SwitchingMeanField

__all__ = ["FAMILY", "SwitchedChains", "SwitchingMeanField", "switched_chains"]
