"""What every way to fit provides."""

import abc
from typing import Any, ClassVar

import jax.numpy as jnp

from jaxinf._core.status import Check, Status
from jaxinf.learning.family import Problem
from jaxinf.learning.results import Fit


class Method(abc.ABC):
    """A way to fit. It is a record whose numbers are leaves."""

    tolerance: Any
    # Whether its objective is a lower bound, whose maximum has no standard errors and no derivative here.
    maximizes_bound: ClassVar[bool] = False

    @property
    def finds_poles(self) -> bool:
        """Whether it follows the gradient, which reaches a pole of the likelihood far sooner than EM."""
        return False

    def checks(self) -> list[Check]:
        """The conditions on its options."""
        return [
            Check(jnp.asarray(self.tolerance) >= 0, Status.INVALID_OPTION, "tolerance is negative or NaN")
        ]

    @abc.abstractmethod
    def run(self, problem: Problem, key: Any, progress: bool) -> Fit:
        """Fit a valid problem, whose model has its patterns. The result need not be differentiable."""
