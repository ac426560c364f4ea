"""A problem whose parameters are not a model, but build one."""

from typing import Any

from jax import Array

from jaxinf._core.records import record, static
from jaxinf._core.traced import Traced
from jaxinf.learning.family import Family, Problem
from jaxinf.learning.patterns import Patterns


@record
class BuiltProblem(Problem):
    """Its `model` is a pytree of parameters, from which `build` makes a prepared model of `built_family`."""

    build: Traced
    built_family: Family = static()

    def log_likelihood(self, model: Any) -> Array:
        return self.built_family.total_log_likelihood(self.build(model), self.data)


@record
class ClosedProblem(Problem):
    """A problem that holds whatever its model's functions close over, so that derivative rules reach that."""

    likelihood: Traced

    @classmethod
    def of(cls, problem: Problem) -> "ClosedProblem":
        """The same problem, for its own data only."""
        likelihood = Traced.of(problem.log_likelihood, problem.model)[0]
        return cls(problem.family, problem.model, problem.data, problem.patterns, problem.priors, likelihood)

    def log_likelihood(self, model: Any) -> Array:
        return self.likelihood(model)


def underlying(problem: Problem, model: Any) -> Problem:
    """The problem of evaluating the sequence model that `model` is, or builds."""
    if isinstance(problem, BuiltProblem):
        return Problem(problem.built_family, problem.build(model), problem.data, Patterns(), {})
    return Problem(problem.family, model, problem.data, Patterns(), {})
