"""Telling classes of sequence apart, with one hidden Markov model for each."""

from jaxinf.families.classifier.model import HMMClassifier
from jaxinf.families.classifier.prediction import Classified, classify
from jaxinf.families.classifier.training import Discriminative, fit, initialize

__all__ = ["Classified", "Discriminative", "HMMClassifier", "classify", "fit", "initialize"]
