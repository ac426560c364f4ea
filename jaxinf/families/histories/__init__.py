"""Models whose next state or observation depends on the last few states."""

from jaxinf.families.histories.higher_order import HigherOrderHMM
from jaxinf.families.histories.switching_mean import SwitchingMeanHMM

__all__ = ["HigherOrderHMM", "SwitchingMeanHMM"]
