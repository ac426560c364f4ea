"""Observation families: how each discrete state gives rise to what is observed."""

from jaxinf.emissions.base import Emission, Evidence
from jaxinf.emissions.categorical import Categorical
from jaxinf.emissions.log_likelihoods import LogLikelihoods
from jaxinf.emissions.normal import Normal
from jaxinf.emissions.poisson import Poisson

__all__ = ["Categorical", "Emission", "Evidence", "LogLikelihoods", "Normal", "Poisson"]
