"""The linear-Gaussian model as a family to fit."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxinf._core.status import Check
from jaxinf.kalman import inference
from jaxinf.kalman.learning_expectations import expectations
from jaxinf.kalman.learning_floor import Floored, as_fitted, away_from_poles, whole
from jaxinf.kalman.learning_regressions import maximized, regression_of, regressions
from jaxinf.kalman.learning_start import initialized
from jaxinf.kalman.learning_variational import variational
from jaxinf.kalman.model import LinearGaussianSSM, data_checks, factorized, is_varying
from jaxinf.kalman.shapes import as_arrays, observations_by_coordinate, with_all_axes
from jaxinf.kalman.start import Diffuse
from jaxinf.learning.family import Family, Problem, Step, Variational
from jaxinf.learning.names import named_leaves, part
from jaxinf.learning.patterns import Kind, Pattern, Patterns
from jaxinf.learning.priors import InverseWishart, NormalInverseWishart, Prior
from jaxinf.learning.results import Fit
from jaxinf.learning.sequences import Sequences


class LinearGaussianFamily(Family):
    """See `Family`."""

    em_crawls = True

    def prepared(self, model: LinearGaussianSSM, data: Sequences, dtype: np.dtype) -> LinearGaussianSSM:
        arrays = as_arrays(model, observations=np.zeros((), dtype))[0]
        if len(data) > 1 and any(map(is_varying, jax.tree.leaves(arrays, is_leaf=is_varying))):
            lengths = {group.observations.shape[1] for group in data.groups}
            if len(lengths) > 1:
                raise ValueError("a TimeVarying parameter cannot serve sequences of such different lengths")
        observations, inputs = jax.tree.map(lambda leaf: np.broadcast_to(0, leaf.shape[1:]), data.groups[0])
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
        return inference.log_likelihood(whole(model), observations, inputs=inputs)

    def prior_kinds(self, model: LinearGaussianSSM) -> Mapping[str, type[Prior]]:
        names = regressions(model)
        return dict.fromkeys(names, NormalInverseWishart) | {f"{name}.cov": InverseWishart for name in names}

    def described(self, model: LinearGaussianSSM, name: str, prior: Prior) -> Any:
        if isinstance(prior, NormalInverseWishart):
            return regression_of(model, name)
        return part(model, name)

    def expect_fittable(self, problem: Problem) -> None:
        scalable = [problem.patterns.get(name) for name in ("emission.matrix", "transition.cov")]
        if isinstance(problem.model.initial, Diffuse) and all(p and p.learnt.all() for p in scalable):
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
        log_likelihood, moments = expectations(problem, model, widened)
        fitted = model
        for name, found in moments.items():
            fitted = maximized(problem, fitted, name, found)
        return Step(log_likelihood + problem.log_prior(model), fitted)

    def away_from_poles(self, problem: Problem, run: Callable[[Problem], Fit]) -> Fit:
        return away_from_poles(problem, run)

    def as_fitted(self, problem: Problem, fitted: Any) -> tuple[Problem, Callable[[Any], Any]]:
        return as_fitted(problem, fitted)

    def variational(self, problem: Problem) -> Variational:
        return variational(problem)

    def initialized(self, problem: Problem, key: Array) -> LinearGaussianSSM:
        return initialized(problem, key)


FAMILY = LinearGaussianFamily()
