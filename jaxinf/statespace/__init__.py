"""State-space models with any transition and emission, as the approximate engines see them."""

from jaxinf.statespace.conditionals import Conditional, Density, NonlinearGaussian
from jaxinf.statespace.model import GeneralSSM, NonlinearSSM
from jaxinf.statespace.simulate import sample

__all__ = ["Conditional", "Density", "GeneralSSM", "NonlinearGaussian", "NonlinearSSM", "sample"]
