"""The switching model as a family to fit. Its likelihood is that of a filter, by default GPB2."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxinf import hmm, kalman
from jaxinf._core.status import Check
from jaxinf.emissions.rules import prefixed
from jaxinf.hmm.model import states_of
from jaxinf.kalman.learning_regressions import regressions
from jaxinf.kalman.shapes import observations_by_coordinate
from jaxinf.learning.family import Family, Problem
from jaxinf.learning.mean_field import MeanField
from jaxinf.learning.names import named_leaves, with_leaves
from jaxinf.learning.patterns import FIXED, Pattern, Patterns
from jaxinf.learning.posing import by_sequence
from jaxinf.learning.priors import NormalInverseWishart, Prior
from jaxinf.learning.results import Fit
from jaxinf.learning.second_start import are_alike, may_be_alike, with_second_start
from jaxinf.learning.sequences import Sequences
from jaxinf.switching.methods import GPB2, Collapsing
from jaxinf.switching.model import SwitchingSSM
from jaxinf.switching.shapes import as_arrays, with_all_axes
from jaxinf.switching.variational import em
from jaxinf.switching.variational.posing import cut_to, of_sequence
from jaxinf.switching.variational.regressions import is_shared, regression_of
from jaxinf.switching.variational.start import initialized

_START_COV, _NOISE = "regimes.initial.cov", "regimes.transition.cov"
# What a change of the state's basis moves, apart from those two.
_IN_BASIS = "regimes.initial.mean", "regimes.emission.matrix", "regimes.transition"


@dataclasses.dataclass(frozen=True)
class SwitchingFamily(Family):
    """See `Family`."""

    method: type[Collapsing] = GPB2
    may_be_alike: bool = False  # whether the regimes may start with the same parameters

    def by(self, method: Any) -> "SwitchingFamily":
        """The family whose likelihood is that of this filter."""
        if not (method is None or isinstance(method, Collapsing)):
            raise ValueError(f"the likelihood is to come from {method!r}: expected jaxinf.GPB2() or IMM()")
        return self if method is None else SwitchingFamily(type(method))

    def for_data(self, model: SwitchingSSM, data: Sequences) -> Family:
        own = _own_parameters(self.prepared(model, data, data.dtype_with(model)))
        several = states_of(em.chain_of(as_arrays(model)[0])) > 1
        return SwitchingFamily(self.method, several and may_be_alike(own))

    def prepared(self, model: SwitchingSSM, data: Sequences, dtype: np.dtype) -> SwitchingSSM:
        arrays = as_arrays(model, like=np.zeros((), dtype))[0]
        observations, inputs = jax.tree.map(
            lambda leaf: np.broadcast_to(0, (data.longest, *leaf.shape[2:])), data.groups[0]
        )
        full = jax.eval_shape(
            lambda given: with_all_axes(given, len(observations), inputs)[0], arrays
        ).regimes
        observations_by_coordinate(observations, full)
        leaves = {}
        for name, wanted in named_leaves(full).items():
            given, axis = named_leaves(arrays.regimes)[name], int(name.endswith(".values"))
            shared = wanted.shape[:axis] + wanted.shape[axis + 1 :]
            is_own = given.size == wanted.size and (wanted.shape[axis] > 1 or given.ndim == wanted.ndim)
            leaves[name] = given.reshape(wanted.shape if is_own else shared)
        regimes = with_leaves(arrays.regimes, leaves)
        return dataclasses.replace(
            model, initial=arrays.initial, transition=arrays.transition, regimes=regimes
        )

    def patterns(self, model: SwitchingSSM) -> Patterns:
        regimes = prefixed("regimes", kalman.FAMILY.patterns(model.regimes))
        patterns = Patterns(hmm.FAMILY.patterns(em.chain_of(model)) | regimes)
        # A model from a builder knows its own structure.
        patterns |= getattr(model, "own_patterns", dict)()
        # Each regime begins few sequences, and its likelihood grows as its start closes in on them.
        if _START_COV in patterns:
            own = patterns[_START_COV]
            patterns[_START_COV] = Pattern(own.kind, np.minimum(own.labels, FIXED))
        return patterns

    def checks(self, model: SwitchingSSM, observations: Array, inputs: Array | None) -> list[Check]:
        return of_sequence(model, observations, inputs)[1]

    def checks_for(self, problem: Problem, method: Any) -> list[Check]:
        return by_sequence(problem, em.checks) if isinstance(method, MeanField) else []

    def log_likelihood(self, model: SwitchingSSM, observations: Array, inputs: Array | None) -> Array:
        method = self.method()  # type: ignore[call-arg]
        return method.log_likelihood(cut_to(model, len(observations)), observations, inputs=inputs)  # type: ignore[no-any-return]

    def prior_kinds(self, model: SwitchingSSM) -> Mapping[str, type[Prior]]:
        kinds = dict(kalman.FAMILY.prior_kinds(model.regimes))
        leaves = named_leaves(model.regimes)
        for name, fields in regressions(model.regimes).items():
            # A joint prior is on whole regressions.
            if len({is_shared(field, leaves[field]) for field in (*fields, f"{name}.cov")}) > 1:
                del kinds[name]
        return {**hmm.FAMILY.prior_kinds(em.chain_of(model)), **prefixed("regimes", kinds)}

    def described(self, model: SwitchingSSM, name: str, prior: Prior) -> Any:
        if not name.startswith("regimes."):
            return hmm.FAMILY.described(em.chain_of(model), name, prior)
        if isinstance(prior, NormalInverseWishart):
            return regression_of(model.regimes, name.removeprefix("regimes."))
        return super().described(model, name, prior)

    def with_distinct_states(self, problem: Problem, run: Callable[[Problem], Fit]) -> Fit:
        if not self.may_be_alike:
            return run(problem)
        alike = are_alike(_own_parameters(problem.model))
        return with_second_start(
            problem, run, lambda _: alike, lambda: initialized(problem, jax.random.key(0))
        )

    def away_from_poles(self, problem: Problem, run: Callable[[Problem], Fit]) -> Fit:
        return run(self._in_one_basis(problem))

    def as_fitted(self, problem: Problem, fitted: Any) -> tuple[Problem, Callable[[Any], Any]]:
        return self._in_one_basis(problem), lambda same: same

    def initialized(self, problem: Problem, key: Array) -> SwitchingSSM:
        return initialized(problem, key)

    def _in_one_basis(self, problem: Problem) -> Problem:
        """The problem with the first regime's process noise held, if all it could add is a change of basis.

        Beside a fixed initial covariance, that change shrinks the start, and the noise would grow for ever.
        """
        patterns, defaults = problem.patterns, self.patterns(problem.model)
        if _NOISE not in patterns or _START_COV not in patterns or not patterns[_START_COV].is_fixed:
            return problem
        noise = patterns[_NOISE]
        moved = [
            name for name in named_leaves(problem.model) if name.startswith(_IN_BASIS) and name != _NOISE
        ]
        if noise.labels.shape[-1] == 1:
            moved = [name for name in moved if not name.startswith("regimes.transition.matrix")]
        is_redundant = all(name in patterns and patterns[name] == defaults[name] for name in moved)
        has_prior = any(
            name.startswith("regimes.") and name != "regimes.emission.cov" for name in problem.priors
        )
        if not is_redundant or has_prior or (noise.labels == FIXED).any():
            return problem
        first = noise.labels if is_shared(_NOISE, noise.labels) else noise.labels[0]
        labels = np.where(noise.learnt & np.isin(noise.labels, first), FIXED, noise.labels)
        held = Patterns(patterns | {_NOISE: Pattern(noise.kind, labels, noise.scales)})
        return dataclasses.replace(problem, patterns=held)


def _own_parameters(model: SwitchingSSM) -> list[Any]:
    """The constant parameters of the moves and emissions that each regime has for itself."""
    leaves = named_leaves(model.regimes).items()
    return [
        a
        for name, a in leaves
        if not (name.startswith("initial") or name.endswith(".values") or is_shared(name, a))
    ]


FAMILY = SwitchingFamily()
