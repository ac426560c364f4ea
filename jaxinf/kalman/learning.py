"""The linear-Gaussian model as a family to fit.

The statistics of the noise come from the score, and not from differences of smoothed moments: with G the
gradient in Q, the noise has Σ E[e eᵀ] = n Q + 2 Q G Q (Koopman, 1993). That is exact for singular Q and for
gaps in single coordinates, and keeps the digits of noise that is far smaller than the state.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.maths import einsum, matmul
from jaxinf._core.status import Check
from jaxinf.kalman import inference
from jaxinf.kalman.model import LinearGaussianSSM, data_checks, factorized, is_varying, up_to_last
from jaxinf.kalman.shapes import as_arrays, observations_by_coordinate, with_all_axes
from jaxinf.learning.family import Family, Problem, Step
from jaxinf.learning.gaussian_step import fitted_gaussian
from jaxinf.learning.moments import Moments, moments_of
from jaxinf.learning.names import named_leaves, part, with_leaves
from jaxinf.learning.patterns import FIXED, Kind, Pattern, Patterns
from jaxinf.learning.priors import InverseWishart, NormalInverseWishart, Prior
from jaxinf.learning.regression import side_by_side
from jaxinf.learning.sequences import Group, Sequences

COEFFICIENTS = "matrix", "mean", "bias", "input_matrix"


def regressions(model: LinearGaussianSSM) -> dict[str, list[str]]:
    """For each part with a constant covariance, the names of its constant coefficients, in their order."""
    leaves = named_leaves(model)
    parts = [name.removesuffix(".cov") for name in leaves if name.endswith(".cov")]
    return {name: [f"{name}.{f}" for f in COEFFICIENTS if f"{name}.{f}" in leaves] for name in parts}


def coefficients_of(model: Any, name: str) -> Array:
    """The coefficients of one part, side by side."""
    cov = part(model, f"{name}.cov")
    blocks = [part(model, field).reshape(len(cov), -1) for field in regressions(model)[name]]
    return jnp.concatenate([cov[:, :0], *blocks], 1)


def with_regression(model: Any, name: str, coefficients: Array, cov: Array) -> Any:
    """The model with new coefficients and a new covariance in one part."""
    leaves = {f"{name}.cov": cov}
    for field in regressions(model)[name]:
        old = part(model, field)
        width = old.size // len(cov)
        leaves[field], coefficients = coefficients[:, :width].reshape(old.shape), coefficients[:, width:]
    return with_leaves(model, leaves)


class LinearGaussianFamily(Family):
    """See `Family`."""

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
        leaves = named_leaves(model)
        return Patterns(
            {
                name: Pattern.free(Kind.COVARIANCE if name.endswith(".cov") else Kind.REAL, leaf.shape)
                for name, leaf in leaves.items()
                if not name.endswith(".values")
            }
        )

    def checks(self, model: LinearGaussianSSM, observations: Array, inputs: Array | None) -> list[Check]:
        plain = LinearGaussianSSM(model.initial, model.transition, model.emission)
        return factorized(plain)[1] + data_checks(observations, inputs)

    def log_likelihood(self, model: LinearGaussianSSM, observations: Array, inputs: Array | None) -> Array:
        return inference.log_likelihood(model, observations, inputs=inputs)

    def prior_kinds(self, model: LinearGaussianSSM) -> Mapping[str, type[Prior]]:
        names = regressions(model)
        return dict.fromkeys(names, NormalInverseWishart) | {f"{name}.cov": InverseWishart for name in names}

    def described(self, model: LinearGaussianSSM, name: str, prior: Prior) -> Any:
        if isinstance(prior, NormalInverseWishart):
            return coefficients_of(model, name), part(model, f"{name}.cov")
        return part(model, name)

    def has_em(self, problem: Problem) -> bool:
        # Coefficients under a time-varying covariance have no statistics of a fixed size.
        parts = regressions(problem.model)
        return all(p.is_fixed or name.rpartition(".")[0] in parts for name, p in problem.patterns.items())

    def em_step(self, problem: Problem, model: LinearGaussianSSM) -> Step:
        log_likelihood, moments = expectations(model, problem.data)
        fitted = model
        for name, fields in regressions(model).items():
            coefficients, cov = coefficients_of(model, name), part(model, f"{name}.cov")
            own = problem.patterns[f"{name}.cov"]
            blocks = [
                Pattern(Kind.REAL, np.full((len(cov), 0), FIXED)),
                *(problem.patterns[f] for f in fields),
            ]
            patterns = (
                side_by_side(blocks, 1, len(cov)),
                Pattern(own.kind, own.labels[None], own.scales[None]),
            )
            prior = problem.priors.get(name, problem.priors.get(f"{name}.cov"))
            statistics, current, prior = jax.tree.map(
                lambda x: x[None], (moments[name], (coefficients, cov), prior)
            )
            coefficients, cov = fitted_gaussian(statistics, current, patterns, prior)
            fitted = with_regression(fitted, name, coefficients[0], cov[0])
        return Step(log_likelihood + problem.log_prior(model), fitted)


def expectations(model: LinearGaussianSSM, data: Sequences) -> tuple[Array, dict[str, Moments]]:
    """The log-likelihood, and for each of the `regressions` the moments of its regressors and residuals."""
    log_likelihood, score = jax.value_and_grad(FAMILY.total_log_likelihood)(model, data)
    regressors = data.total(lambda group: _regressors(model, group))
    moments = {}
    for name, (weight, mean, scatter) in regressors.items():
        cov = part(model, f"{name}.cov")
        products = matmul(cov, coefficients_of(score, name))
        squares = weight * cov + 2 * einsum("ia,ab,bj->ij", cov, part(score, f"{name}.cov"), cov)
        # Only the regressors need centring: the residuals are small, and may keep a mean of zero.
        moments[name] = _joined(Moments(weight, mean, scatter), products, (squares + squares.T) / 2)
    return log_likelihood, moments


def _joined(regressors: Moments, products: Array, squares: Array) -> Moments:
    weight, mean, scatter = regressors
    mean = jnp.concatenate([mean, jnp.zeros_like(squares[0])])
    return Moments(weight, mean, jnp.block([[scatter, products.T], [products, squares]]))


def _regressors(model: LinearGaussianSSM, group: Group) -> dict[str, Moments]:
    def of_sequence(observations: Array, inputs: Array | None) -> dict[str, Moments]:
        posterior = inference.smooth(model, observations, inputs=inputs)
        observed, ones = ~jnp.isnan(observations), jnp.ones_like(observations[:, :1])
        within, found = up_to_last(observed), {}
        for name, fields in regressions(model).items():
            if name == "transition":
                used = jnp.append(within[1:], False)
            else:
                used = observed.any(1) if name == "emission" else within & (jnp.arange(len(within)) == 0)
            driving = inputs if inputs is None or name == "emission" else jnp.roll(inputs, -1, 0)
            columns: dict[str, Any] = {
                "matrix": posterior.mean,
                "mean": ones,
                "bias": ones,
                "input_matrix": driving,
            }
            values = jnp.concatenate([ones[:, :0], *(columns[f.rpartition(".")[2]] for f in fields)], 1)
            found[name] = moments_of(values, used.astype(values.dtype))
            if f"{name}.matrix" in fields:
                spread = jnp.where(used[:, None, None], posterior.cov, 0).sum(0)
                scatter = found[name].scatter + jnp.pad(spread, (0, values.shape[1] - len(spread)))
                found[name] = found[name]._replace(scatter=scatter)
        return found

    return group.map(of_sequence)


FAMILY = LinearGaussianFamily()
