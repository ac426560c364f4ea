"""What fitting asks of a kind of model, and the problem that a method is given."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.records import record, static
from jaxinf._core.status import Check
from jaxinf.learning.names import part
from jaxinf.learning.patterns import Patterns
from jaxinf.learning.priors import Prior
from jaxinf.learning.results import Fit
from jaxinf.learning.sequences import Sequences


class Step(NamedTuple):
    """One E-step at a state, and the M-step after it. The state is a model, or a posterior over them."""

    objective: Array  # at the state: the log-likelihood, plus the log prior; or the lower bound
    next: Any
    unvisited: Array | None = None  # for each discrete state
    collapsed: Array | None = None


class Variational(NamedTuple):
    """Variational Bayes, as an iteration on the posterior over parameters."""

    start: Any
    step: Callable[[Any], Step]
    finish: Callable[[Any], tuple[Any, dict[str, Prior]]]  # a typical model, and the posteriors by name


@record
class Problem:
    """A model to start from, with every axis present and one dtype, and all that its fit depends on."""

    family: "Family" = static()
    model: Any
    data: Sequences  # with shapes (sequence, time, coordinate)
    patterns: Patterns = static()
    priors: dict[str, Prior]

    def log_likelihood(self, model: Any) -> Array:
        """Of all the data, differentiably."""
        return self.family.total_log_likelihood(model, self.data)

    def log_prior(self, model: Any) -> Array:
        """Zero if there is no prior."""
        terms = (p.log_density(self.family.described(model, name, p)) for name, p in self.priors.items())
        return sum(terms, jnp.zeros((), self.data.groups[0].observations.dtype))


class Family(abc.ABC):
    """A kind of model. Instances are static arguments, so they hold no arrays."""

    # Whether EM's steps can vanish short of the maximum, as they do where a variance tends to zero.
    em_crawls = False
    # Whether they can rest at a saddle, or at a probability that should not be zero. See `Escapes`.
    em_gets_caught = False
    # Whether a model holds a user's functions. Its likelihood and checks then take a `Parameterized` too.
    holds_functions = False
    # Whether it reads the data only through `Sequences.total` and the like, so that a mesh gathers none.
    runs_on_a_mesh = False

    @abc.abstractmethod
    def prepared(self, model: Any, data: Sequences, dtype: np.dtype) -> Any:
        """The model as arrays of that dtype in full shapes. Raises `ValueError` unless it fits the data."""

    @abc.abstractmethod
    def patterns(self, model: Any) -> Patterns:
        """What is learnt by default. An array that is left out cannot be learnt."""

    @abc.abstractmethod
    def checks(self, model: Any, observations: Array, inputs: Array | None) -> list[Check]:
        """The conditions on the values of the model and of one sequence."""

    @abc.abstractmethod
    def log_likelihood(self, model: Any, observations: Array, inputs: Array | None) -> Array:
        """Of one sequence, differentiably. It is NaN for an invalid model."""

    def checks_for(self, problem: Problem, method: Any) -> list[Check]:
        """What a method asks of the values, beyond `checks`."""
        return []

    def expect_usable(self, data: Sequences) -> None:
        """Raise `ValueError` if the sequences are on a mesh, from which a fit would gather them."""
        if not self.runs_on_a_mesh:
            data.expect_one_device("only an HMM or a LinearGaussianSSM can be fitted there")

    def for_data(self, model: Any, data: Sequences) -> "Family":
        """The family to compile for these data, which may know more about them. This runs outside jit."""
        return self

    def observed_steps(self, model: Any, data: Sequences) -> Array:
        """The number of steps that the likelihood covers."""
        return data.observed_steps()

    def total_log_likelihood(self, model: Any, data: Sequences) -> Array:
        """Of all the sequences."""
        return data.total(lambda group, own: group.map(lambda *one: self.log_likelihood(own, *one)), model)

    def has_em(self, problem: Problem) -> bool:
        """Whether `em_step` can learn all that the problem asks for."""
        return False

    def em_step(self, problem: Problem, model: Any) -> Step:
        """One iteration from `model`. The driver shortens a step that turns out not to gain."""
        raise NotImplementedError

    def in_units_of_data(self, problem: Problem) -> tuple[Any, Array]:
        """The start at the level and scale of the data, and whether it was so far that EM might get lost."""
        return problem.model, jnp.bool(False)

    def with_distinct_states(self, problem: Problem, run: Callable[[Problem], Fit]) -> Fit:
        """`run(problem)`, or a better run from another start if this one is caught with states alike."""
        return run(problem)

    def stirred(self, problem: Problem, model: Any) -> tuple[Any, Array]:
        """An equally likely model without a symmetry that has caught EM, and whether there is one."""
        return model, jnp.bool(False)

    def away_from_poles(self, problem: Problem, run: Callable[[Problem], Fit]) -> Fit:
        """`run(problem)`, kept from the points of infinite likelihood that a gradient method would find."""
        return run(problem)

    def as_fitted(self, problem: Problem, fitted: Any) -> tuple[Problem, Callable[[Any], Any]]:
        """The problem that `away_from_poles` maximised, and the way from its models to the user's kind."""
        return problem, lambda same: same

    def variational(self, problem: Problem) -> Variational:
        """The iteration of variational Bayes."""
        raise ValueError("this model has no variational Bayes")

    def initialized(self, problem: Problem, key: Array) -> Any:
        """A start from the data, which keeps what is fixed. Other keys give other starts."""
        raise ValueError("this model has no start from the data")

    def expect_fittable(self, problem: Problem) -> None:
        """Raise `ValueError` if the constraints leave a problem that has no answer."""
        return

    def degrees_of_freedom(self, problem: Problem) -> Array:
        """The number of values that the fit chooses."""
        counts = (p.degrees_of_freedom(part(problem.model, name)) for name, p in problem.patterns.items())
        return sum(counts, jnp.int32(0))

    def prior_kinds(self, model: Any) -> Mapping[str, type[Prior]]:
        """The names that can have a prior, and the type of each."""
        return {}

    def described(self, model: Any, name: str, prior: Prior) -> Any:
        """What a prior of that name is a density of: an array, or for a `NormalInverseWishart` (W, Σ)."""
        return part(model, name)

    def shaped_prior(self, model: Any, name: str, prior: Prior, dtype: np.dtype) -> Prior:
        """A user's prior with arrays that fit what it is `described` as, or a `ValueError`."""
        shape = jax.tree.leaves(self.described(model, name, prior))[0].shape
        return prior.shaped(shape, dtype, f"prior[{name!r}]")
