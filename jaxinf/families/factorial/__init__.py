"""Factorial hidden Markov models: several independent chains behind one series."""

from jaxinf.families.factorial.additive import AdditiveNormal
from jaxinf.families.factorial.mean_field import MeanFieldSmoothed
from jaxinf.families.factorial.model import FactorialHMM

__all__ = ["AdditiveNormal", "FactorialHMM", "MeanFieldSmoothed"]
