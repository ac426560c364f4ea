"""Any `Expandable` model as a family to fit."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.status import Check
from jaxinf.emissions import Emission
from jaxinf.emissions.rules import Rules
from jaxinf.families import verbs
from jaxinf.families.expandable import Expandable, Expectations, Series
from jaxinf.learning.family import Family, Problem, Step
from jaxinf.learning.names import named_leaves, part
from jaxinf.learning.patterns import Patterns
from jaxinf.learning.priors import Prior
from jaxinf.learning.results import Fit
from jaxinf.learning.second_start import are_alike, may_be_alike, with_second_start
from jaxinf.learning.sequences import Sequences


@dataclasses.dataclass(frozen=True)
class ExpandableFamily(Family):
    """See `Family`."""

    may_be_caught: bool = False  # with states alike. If not, a fit need not compile a start from the data

    em_gets_caught = True

    def for_data(self, model: Expandable, data: Sequences) -> Family:
        if model.states_can_merge:
            return ExpandableFamily(True)
        return ExpandableFamily(may_be_alike(model.as_arrays(data.dtype_with(model)).state_parameters()))

    def prepared(self, model: Expandable, data: Sequences, dtype: np.dtype) -> Expandable:
        model = model.as_arrays(dtype)
        observations, inputs = max(data.groups, key=lambda group: group.observations.shape[1])
        verbs.expect_no_inputs(model, inputs)
        shape = None if inputs is None else (data.longest, *(inputs.shape[2:] or (1,)))
        model.expect_data(data.longest, observations.shape[1:], shape)
        return model

    def patterns(self, model: Expandable) -> Patterns:
        return model.patterns()

    def checks(self, model: Expandable, observations: Array, inputs: Array | None) -> list[Check]:
        return verbs.checks(model, observations, inputs)

    def log_likelihood(self, model: Expandable, observations: Array, inputs: Array | None) -> Array:
        return verbs.unchecked_log_likelihood(model, observations, inputs)

    def observed_steps(self, model: Expandable, data: Sequences) -> Array:
        return model.observed_steps(data)

    def degrees_of_freedom(self, problem: Problem) -> Array:
        return super().degrees_of_freedom(problem) - int(problem.model.redundant_parameters(problem.patterns))

    def prior_kinds(self, model: Expandable) -> Mapping[str, type[Prior]]:
        return model.prior_kinds()

    def described(self, model: Expandable, name: str, prior: Prior) -> Any:
        emission, own = _owner(model, name)
        return model.described(name) if emission is None else emission.described(own)

    def shaped_prior(self, model: Expandable, name: str, prior: Prior, dtype: np.dtype) -> Prior:
        emission, own = _owner(model, name)
        if emission is None:
            return super().shaped_prior(model, name, prior, dtype)
        return emission.shaped_prior(own, prior, f"prior[{name!r}]")

    def has_em(self, problem: Problem) -> bool:
        return bool(problem.model.has_em(rules_of(problem)))

    def em_step(self, problem: Problem, model: Expandable) -> Step:
        value, expectations = expected(model.expected, problem.data)
        # An invalid problem starts from NaN, which a recursion would report as impossible data.
        is_invalid = jnp.stack(
            [jnp.isnan(named_leaves(model)[name]).any() for name in problem.patterns]
        ).any()
        value = jnp.where(is_invalid, jnp.nan, value)
        return model.fitted(value + problem.log_prior(model), expectations, problem.data, rules_of(problem))

    def with_distinct_states(self, problem: Problem, run: Callable[[Problem], Fit]) -> Fit:
        if not self.may_be_caught:
            return run(problem)
        given, rules = problem.model, rules_of(problem)._replace(priors={})
        starts_alike = are_alike(given.state_parameters()) & self.stirred(problem, given)[1]

        def is_caught(fit: Fit) -> Array:
            return starts_alike | (fit.success & fit.model.has_merged_states())

        return with_second_start(problem, run, is_caught, lambda: given.parted(problem.data, rules))

    def stirred(self, problem: Problem, model: Expandable) -> tuple[Expandable, Array]:
        return model.stirred(problem.data, rules_of(problem))

    def initialized(self, problem: Problem, key: Array) -> Any:
        return problem.model.initialized(problem.data, rules_of(problem)._replace(priors={}), key)


def rules_of(problem: Problem) -> Rules:
    """What the M-steps are told."""
    return Rules(problem.patterns, problem.priors)


def expected(
    of_one: Callable[[Series], tuple[Array, Expectations]], data: Sequences
) -> tuple[Array, Expectations]:
    """The E-steps of all sequences, with their totals added and their rows in the order of `all_rows`."""
    found = [group.map(lambda *one: of_one(Series(*one))) for group in data.groups]
    sums = [jax.tree.map(lambda leaf: leaf.sum(0), (value, own.totals)) for value, own in found]
    value, totals = jax.tree.map(lambda *parts: jnp.stack(parts).sum(0), *sums)
    rows = [jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), own.rows) for _, own in found]
    return value, Expectations(totals, jax.tree.map(lambda *parts: jnp.concatenate(parts), *rows))


def _owner(model: Expandable, name: str) -> tuple[Emission | None, str]:
    """The emission that a name lies in, if any, and the name within it."""
    fields = name.split(".")
    for count in range(1, len(fields) + 1):
        if isinstance(owner := part(model, ".".join(fields[:count])), Emission):
            return owner, ".".join(fields[count:])
    return None, name


FAMILY = ExpandableFamily()
