"""Structured mean field as a method of `smooth` and of `fit`. Each kind of model registers its own sweeps."""

from functools import singledispatch
from typing import Any, ClassVar

from jaxinf._core.algorithm import Algorithm
from jaxinf._core.records import record, static
from jaxinf.learning.family import Problem
from jaxinf.learning.methods import Method
from jaxinf.learning.results import Fit

# Between two M-steps. The posterior goes on from where it was, so it need not come to rest in each.
SWEEPS_PER_STEP = 2
WRONG_MODEL = "MeanField is for a SwitchingSSM, or a FactorialHMM whose emission is an AdditiveNormal"


@record
class MeanField(Method, Algorithm):
    """A posterior whose parts are independent of each other, while each keeps its dependence over time.

    The parts are the regimes and the states of a `SwitchingSSM`, or the chains of a `FactorialHMM` with an
    `AdditiveNormal` emission. A sweep smooths each part once, and never lowers a bound on the log-likelihood.
    `smooth` returns that as `lower_bound`. `fit` runs variational EM: its `objective` and `history` hold the
    bound, and its `log_likelihood` is NaN.

    Args:
        max_sweeps: the most sweeps of `smooth`, and of a fit's first E-step.
        max_iterations: the most M-steps of a fit.
        tolerance: sweeps end when the squares of the changes of all probabilities sum to less, or each is
            below the dtype's precision. A fit ends as `EM` does, with this many nats.

    References: Z. Ghahramani and M. Jordan, "Factorial hidden Markov models", Machine Learning 29, 1997.
    Z. Ghahramani and G. Hinton, "Variational learning for switching state-space models", Neural Computation
    12, 2000.
    """

    max_sweeps: int = static(default=1000)
    max_iterations: int = static(default=5000)
    tolerance: Any = 1e-9
    maximizes_bound: ClassVar[bool] = True

    def smooth(self, model: Any, observations: Any, *, inputs: Any = None, mask: Any = None) -> Any:
        """See `jaxinf.smooth`."""
        return smoothed(model, observations, inputs, mask, self)

    def run(self, problem: Problem, key: Any, progress: bool) -> Fit:
        return fitted(problem.model, problem, self, progress)


@singledispatch
def smoothed(model: Any, observations: Any, inputs: Any, mask: Any, method: MeanField) -> Any:
    """`smooth` for a kind of model."""
    raise ValueError(WRONG_MODEL)


@singledispatch
def fitted(model: Any, problem: Problem, method: MeanField, progress: bool) -> Fit:
    """Variational EM for the kind of model that the problem has."""
    raise ValueError(WRONG_MODEL)
