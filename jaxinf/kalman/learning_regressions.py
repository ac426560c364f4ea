"""A linear-Gaussian model as three regressions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf.kalman.model import LinearGaussianSSM, is_varying
from jaxinf.kalman.sums import steps_in
from jaxinf.learning.family import Problem
from jaxinf.learning.gaussian_step import fitted_gaussian
from jaxinf.learning.moments import Moments
from jaxinf.learning.names import named_leaves, part, with_leaves
from jaxinf.learning.patterns import FIXED, Kind, Pattern
from jaxinf.learning.regression import side_by_side

COEFFICIENTS = "matrix", "mean", "bias", "input_matrix"


def regressions(model: LinearGaussianSSM) -> dict[str, list[str]]:
    """For each part with a constant covariance, the names of its constant coefficients, in their order."""
    leaves = named_leaves(model)
    parts = [name.removesuffix(".cov") for name in leaves if name.endswith(".cov")]
    return {name: [f"{name}.{f}" for f in COEFFICIENTS if f"{name}.{f}" in leaves] for name in parts}


def regression_of(model: Any, name: str) -> tuple[Array, Array]:
    """The coefficients of one part, side by side, and its covariance."""
    cov = part(model, f"{name}.cov")
    blocks = [part(model, field).reshape(len(cov), -1) for field in regressions(model)[name]]
    return jnp.concatenate([cov[:, :0], *blocks], 1), cov


def with_regression(model: Any, name: str, coefficients: Array, cov: Array) -> Any:
    """The model with new coefficients and a new covariance in one part."""
    leaves = {f"{name}.cov": cov}
    for field in regressions(model)[name]:
        old = part(model, field)
        width = old.size // len(cov)
        leaves[field], coefficients = coefficients[:, :width].reshape(old.shape), coefficients[:, width:]
    return with_leaves(model, leaves)


def patterns_of(problem: Problem, name: str) -> tuple[Pattern, Pattern]:
    """The patterns of one part's coefficients and covariance, as a batch of one."""
    cov = problem.patterns[f"{name}.cov"]
    rows, fields = len(cov.labels), regressions(problem.model)[name]
    blocks = [Pattern(Kind.REAL, np.full((rows, 0), FIXED)), *(problem.patterns[field] for field in fields)]
    return side_by_side(blocks, 1, rows), Pattern(cov.kind, cov.labels[None], cov.scales[None])


def maximized(problem: Problem, model: Any, name: str, moments: Moments) -> Any:
    """The model after the M-step of one part."""
    prior = problem.priors.get(name, problem.priors.get(f"{name}.cov"))
    moments, current, prior = jax.tree.map(lambda x: x[None], (moments, regression_of(model, name), prior))
    coefficients, cov = fitted_gaussian(moments, current, patterns_of(problem, name), prior)
    return with_regression(model, name, coefficients[0], cov[0])


def first_steps(model: Any, steps: int, kind: Any = LinearGaussianSSM) -> Any:
    """The model for a sequence that may be shorter than the longest."""

    def cut(part: Any, count: int) -> Any:
        return jax.tree.map(
            lambda p: jax.tree.map(lambda values: values[:count], p) if is_varying(p) else p,
            part,
            is_leaf=is_varying,
        )

    return kind(model.initial, cut(model.transition, steps - 1), cut(model.emission, steps))


def steps_of(name: str, observations: Array) -> Array:
    """The `steps_in` one part, for a series with NaN in its gaps."""
    return steps_in(name, ~jnp.isnan(observations))


def regressors_of(model: Any, name: str, states: Array, inputs: Array | None) -> Array:
    """The regressors of one part at each step."""
    ones = jnp.ones_like(states[..., :1])
    driving = inputs if inputs is None or name == "emission" else jnp.roll(inputs, -1, -2)
    columns: dict[str, Any] = {"matrix": states, "mean": ones, "bias": ones, "input_matrix": driving}
    return jnp.concatenate(
        [ones[..., :0], *(columns[f.rpartition(".")[2]] for f in regressions(model)[name])], -1
    )
