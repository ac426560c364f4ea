"""Relatives of the hidden Markov model. Each expands to a chain that the recursions of `hmm` then run on."""

from jaxinf.families.expandable import Expandable
from jaxinf.families.learning import FAMILY
from jaxinf.families.verbs import (
    decode,
    filter,
    fixed_lag_smoother,
    forecast,
    log_likelihood,
    sample,
    sample_posterior,
    smooth,
)

__all__ = [
    "FAMILY",
    "Expandable",
    "decode",
    "filter",
    "fixed_lag_smoother",
    "forecast",
    "log_likelihood",
    "sample",
    "sample_posterior",
    "smooth",
]
