"""The linear-Gaussian model as a family to fit."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxinf._core.parallel import Order
from jaxinf._core.status import Check
from jaxinf.kalman import inference
from jaxinf.kalman.learning_expectations import expectations
from jaxinf.kalman.learning_floor import (
    Floored,
    as_fitted,
    away_from_poles,
    starts_are_known_to_differ,
    whole,
)
from jaxinf.kalman.learning_regressions import first_steps, maximized, regression_of, regressions
from jaxinf.kalman.learning_start import in_units_of_data, initialized
from jaxinf.kalman.learning_variational import variational
from jaxinf.kalman.model import LinearGaussianSSM, data_checks, factorized
from jaxinf.kalman.shapes import as_arrays, observations_by_coordinate, with_all_axes
from jaxinf.kalman.start import Diffuse
from jaxinf.learning.family import Family, Problem, Step, Variational
from jaxinf.learning.names import named_leaves, part
from jaxinf.learning.patterns import FIXED, Kind, Pattern, Patterns
from jaxinf.learning.priors import InverseWishart, NormalInverseWishart, Prior
from jaxinf.learning.results import Fit
from jaxinf.learning.sequences import Sequences


@dataclasses.dataclass(frozen=True)
class LinearGaussianFamily(Family):
    """See `Family`."""

    starts_differ: bool = False  # whether the first observations are known to vary in every direction
    order: Order = None
    em_crawls = True
    runs_on_a_mesh = True

    def for_data(self, model: LinearGaussianSSM, data: Sequences) -> Family:
        return LinearGaussianFamily(starts_are_known_to_differ(data), self.order)

    def prepared(self, model: LinearGaussianSSM, data: Sequences, dtype: np.dtype) -> LinearGaussianSSM:
        arrays = as_arrays(model, observations=np.zeros((), dtype))[0]
        observations, inputs = jax.tree.map(
            lambda leaf: np.broadcast_to(0, (data.longest, *leaf.shape[2:])), data.groups[0]
        )
        full = with_all_axes(arrays, len(observations), inputs)[0]
        observations_by_coordinate(observations, full)
        return dataclasses.replace(model, **vars(full))

    def patterns(self, model: LinearGaussianSSM) -> Patterns:
        free = {
            name: Pattern.free(Kind.COVARIANCE if name.endswith(".cov") else Kind.REAL, leaf.shape)
            for name, leaf in named_leaves(model).items()
            if not name.endswith(".values")
        }
        # A model from a builder knows its own structure.
        return Patterns(free | getattr(model, "own_patterns", dict)())

    def checks(self, model: LinearGaussianSSM, observations: Array, inputs: Array | None) -> list[Check]:
        plain = LinearGaussianSSM(model.initial, model.transition, model.emission)
        return factorized(plain)[1] + data_checks(observations, inputs)

    def log_likelihood(self, model: LinearGaussianSSM, observations: Array, inputs: Array | None) -> Array:
        model = first_steps(whole(model), len(observations))
        return inference.log_likelihood(model, observations, inputs=inputs, method=self.order)

    def prior_kinds(self, model: LinearGaussianSSM) -> Mapping[str, type[Prior]]:
        names = regressions(model)
        return dict.fromkeys(names, NormalInverseWishart) | {f"{name}.cov": InverseWishart for name in names}

    def described(self, model: LinearGaussianSSM, name: str, prior: Prior) -> Any:
        if isinstance(prior, NormalInverseWishart):
            return regression_of(model, name)
        return part(model, name)

    def expect_fittable(self, problem: Problem) -> None:
        def is_scalable(name: str) -> bool:
            pattern, value = problem.patterns.get(name), part(problem.model, name)
            if pattern is None or pattern.is_fixed:
                return False
            held = pattern.labels == FIXED
            return not (held if isinstance(value, jax.core.Tracer) else np.asarray(value)[held]).any()

        is_diffuse = isinstance(problem.model.initial, Diffuse)
        if is_diffuse and is_scalable("emission.matrix") and is_scalable("transition.cov"):
            raise ValueError(
                "with a Diffuse start the likelihood grows without limit as emission.matrix shrinks and"
                " transition.cov grows: hold one of them with fixed=, or name what to learn with free="
            )

    def has_em(self, problem: Problem) -> bool:
        # Coefficients under a time-varying covariance have no statistics of a fixed size.
        parts = regressions(problem.model)
        return all(p.is_fixed or name.rpartition(".")[0] in parts for name, p in problem.patterns.items())

    def em_step(self, problem: Problem, model: LinearGaussianSSM) -> Step:
        widened = (lambda floored, *data: (whole(floored), *data)) if isinstance(model, Floored) else None
        log_likelihood, moments = expectations(problem, model, widened, self.order)
        fitted = model
        for name, found in moments.items():
            fitted = maximized(problem, fitted, name, found)
        return Step(log_likelihood + problem.log_prior(model), fitted)

    def in_units_of_data(self, problem: Problem) -> tuple[Any, Array]:
        return in_units_of_data(problem)

    def away_from_poles(self, problem: Problem, run: Callable[[Problem], Fit]) -> Fit:
        return away_from_poles(problem, run, self.starts_differ)

    def as_fitted(self, problem: Problem, fitted: Any) -> tuple[Problem, Callable[[Any], Any]]:
        return as_fitted(problem, fitted)

    def variational(self, problem: Problem) -> Variational:
        return variational(problem, self.order)

    def initialized(self, problem: Problem, key: Array) -> LinearGaussianSSM:
        return initialized(problem, key)


FAMILY = LinearGaussianFamily()
