"""The methods that iterate E-steps and M-steps."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax.numpy as jnp

from jaxinf._core.arguments import as_count
from jaxinf._core.records import record, static
from jaxinf.learning.acceleration import Accelerator
from jaxinf.learning.driver import Climb, climb
from jaxinf.learning.escapes import Escapes
from jaxinf.learning.family import Problem
from jaxinf.learning.gradient import Gradient
from jaxinf.learning.methods import Method
from jaxinf.learning.results import Fit

STEPS_BEFORE_GRADIENT = 20


@record
class EM(Method):
    """Expectation-maximisation, for maximum likelihood or, with a prior, the maximum a posteriori.

    Args:
        max_iterations: the most passes over the data.
        tolerance: in nats. The fit ends when a run of iterations, longer for a slower fit, has together
            gained less than this, or than the objective's rounding error.
        accelerate: whether later steps are extrapolated or, for a linear-Gaussian model, taken by L-BFGS.

    Reference: Bishop, Pattern Recognition and Machine Learning, sections 13.2.1 and 13.3.2.
    """

    max_iterations: int = static(default=5000)
    tolerance: Any = 1e-9
    accelerate: bool = static(default=True)

    def run(self, problem: Problem, key: Any, progress: bool) -> Fit:
        if not problem.family.has_em(problem):
            where = "" if problem.data.mesh is None else " on a mesh"
            raise ValueError(
                f"this model has no EM step for what is to be learnt{where}: use method=jaxinf.Gradient()"
            )
        learns = not all(pattern.is_fixed for pattern in problem.patterns.values())
        if not (learns and problem.family.em_crawls and self.finds_poles):
            if not (self.accelerate and learns):
                return self._iterated(problem, progress)
            escapes = Escapes(problem) if problem.family.em_gets_caught else None
            accelerator = Accelerator(problem.patterns)
            return self._iterated(problem, progress, accelerator=accelerator, escapes=escapes)
        shortcut = problem.family.in_units_of_data(problem)
        first = EM(STEPS_BEFORE_GRADIENT, self.tolerance)._iterated(problem, progress, shortcut=shortcut)
        rest = Gradient(max_iterations=self.max_iterations - STEPS_BEFORE_GRADIENT, tolerance=self.tolerance)
        return _joined(first, rest.run(dataclasses.replace(problem, model=first.model), key, progress))

    @property
    def finds_poles(self) -> bool:
        return self.accelerate and as_count(self.max_iterations, "max_iterations") > STEPS_BEFORE_GRADIENT

    def _iterated(self, problem: Problem, progress: bool, **aids: Any) -> Fit:
        step = functools.partial(problem.family.em_step, problem)
        ended = climbed(self, problem, step, problem.model, progress, **aids)
        return as_fit(ended, ended.state, ended.step.objective - problem.log_prior(ended.state))


@record
class VariationalBayes(Method):
    """A posterior over the parameters that is independent of the states, by maximising a lower bound.

    Args:
        max_iterations, tolerance: as for `EM`.

    Reference: M. Beal, Variational Algorithms for Approximate Bayesian Inference, 2003, chapters 3 and 5.
    """

    max_iterations: int = static(default=5000)
    tolerance: Any = 1e-6
    maximizes_bound: ClassVar[bool] = True

    def run(self, problem: Problem, key: Any, progress: bool) -> Fit:
        start, step, finish = problem.family.variational(problem)
        ended = climbed(self, problem, step, start, progress)
        model, posterior = finish(ended.state)
        return as_fit(ended, model, problem.log_likelihood(model), posterior=posterior)


def climbed(method: Any, problem: Problem, step: Any, start: Any, progress: bool, **aids: Any) -> Climb:
    """The driver's iteration, with the `max_iterations` and `tolerance` of a method."""
    return climb(
        step,
        start,
        size=problem.data.observed_steps(),
        max_iterations=as_count(method.max_iterations, "max_iterations"),
        tolerance=jnp.asarray(method.tolerance, problem.data.groups[0].observations.dtype),
        progress=progress,
        **aids,
    )


def _joined(first: Fit, second: Fit) -> Fit:
    """The fit that went on from where another ended."""
    steps = jnp.arange(len(first.history) + len(second.history) - 1, dtype=jnp.int32)
    earlier = jnp.take(first.history, steps, mode="clip")
    later = jnp.take(second.history, steps - first.iterations, mode="clip")
    history = jnp.where(steps < first.iterations, earlier, later)
    return dataclasses.replace(second, history=history, iterations=first.iterations + second.iterations)


def as_fit(ended: Climb, model: Any, log_likelihood: Any, **more: Any) -> Fit:
    """The result of an iteration."""
    objective, _, unvisited, collapsed = ended.step
    course = ended.history, ended.iterations, ended.status
    return Fit(model, log_likelihood, objective, *course, unvisited=unvisited, collapsed=collapsed, **more)
