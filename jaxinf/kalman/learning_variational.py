"""Variational Bayes for a linear-Gaussian model.

Averaged over a normal-inverse-Wishart posterior, a part's log-density is that at its typical parameters,
less a quadratic in its regressors. That quadratic is the likelihood of imagined sensors which read zero, so
the E-step is the ordinary smoother on a wider model (Barber and Chiappa, 2006).
"""

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import block_diag

from jaxinf._core.parallel import Order
from jaxinf._core.starts import Stationary
from jaxinf.gaussian import LinearGaussian
from jaxinf.kalman.learning_expectations import expectations
from jaxinf.kalman.learning_regressions import (
    maximized,
    patterns_of,
    regression_of,
    regressions,
    steps_of,
    with_regression,
)
from jaxinf.kalman.model import LinearGaussianSSM, is_varying
from jaxinf.learning.conjugate import divergence, log_determinant_gap
from jaxinf.learning.family import Problem, Step, Variational
from jaxinf.learning.moments import Moments
from jaxinf.learning.names import part
from jaxinf.learning.priors import InverseWishart, NormalInverseWishart
from jaxinf.learning.regression import inverse_root, regression_step


class _Belief(NamedTuple):
    """The posterior: typical parameters, and by part how certain they are."""

    model: LinearGaussianSSM
    strengths: dict[str, Array]  # of the coefficients that have a prior
    dofs: dict[str, Array]  # of the covariances that have one and are learnt


def variational(problem: Problem, order: Order) -> Variational:
    """The iteration. A learnt parameter without a prior gets the point estimate that maximises the bound."""
    priors: dict[str, Any] = {name.removesuffix(".cov"): prior for name, prior in problem.priors.items()}
    _expect_conjugate(problem, priors)
    # The first belief is all but certain of the given model, so that the first step is EM's.
    size = problem.data.observed_steps().astype(problem.data.groups[0].observations.dtype)
    certainty = float(jnp.finfo(size.dtype).eps) ** -2
    strengths = {n: p.strength * certainty for n, p in priors.items() if isinstance(p, NormalInverseWishart)}
    dofs = {n: p.dof + size for n, p in priors.items() if not problem.patterns[f"{n}.cov"].is_fixed}

    def finish(belief: _Belief) -> tuple[Any, dict[str, Any]]:
        return belief.model, {
            name: _posterior(belief, name.removesuffix(".cov"), p) for name, p in problem.priors.items()
        }

    return Variational(
        _Belief(problem.model, strengths, dofs), partial(_step, problem, order, priors), finish
    )


def _expect_conjugate(problem: Problem, priors: dict[str, Any]) -> None:
    parts = jax.tree.leaves(problem.model, is_leaf=lambda x: is_varying(x) or isinstance(x, Stationary))
    if any(is_varying(leaf) or isinstance(leaf, Stationary) for leaf in parts):
        raise ValueError("variational Bayes needs constant parameters, and a start that is not Stationary")
    if not priors:
        raise ValueError(
            "variational Bayes needs a prior, such as prior={'transition': NormalInverseWishart(...)}"
        )
    for name, prior in priors.items():
        coefficients, cov = patterns_of(problem, name)
        if isinstance(prior, NormalInverseWishart) and not coefficients.alone.all():
            raise ValueError(
                f"prior[{name!r}] covers coefficients that are fixed or tied, and then has no conjugate"
                f" posterior: give an InverseWishart for '{name}.cov' alone"
            )
        if not (cov.is_free or cov.is_fixed) or (cov.is_fixed and isinstance(prior, InverseWishart)):
            raise ValueError(
                f"{name}.cov has a prior but is tied or fixed, and then has no conjugate posterior"
            )


def _posterior(belief: _Belief, name: str, prior: Any) -> Any:
    coefficients, cov = regression_of(belief.model, name)
    dof = belief.dofs.get(name, prior.dof)
    if name in belief.strengths:
        return NormalInverseWishart(coefficients, belief.strengths[name], dof, cov * dof)
    return InverseWishart(dof, cov * dof)


def _step(problem: Problem, order: Order, priors: dict[str, Any], belief: _Belief) -> Step:
    bound, moments = expectations(problem, belief.model, partial(_widened, belief.strengths), order)
    after = _Belief(belief.model, {}, {})
    for name, found in moments.items():
        if name not in priors:
            after = after._replace(model=maximized(problem, after.model, name, found))
            continue
        prior, posterior = priors[name], _posterior(belief, name, priors[name])
        if name in belief.dofs:
            bound -= found.weight * log_determinant_gap(posterior) / 2
        else:
            prior = dataclasses.replace(prior, scale=posterior.scale)
        if name in belief.strengths:
            rows, regressors = posterior.mean.shape
            if name in ("transition", "emission"):
                bound += (
                    found.weight * regressors * math.log(math.tau) / 2
                )  # the imagined sensors' normaliser
            else:
                bound -= found.weight * rows / posterior.strength[0, 0] / 2
        bound -= divergence(posterior, prior)
        after = _updated(problem, after, name, prior, found)
    return Step(bound, after)


def _updated(problem: Problem, belief: _Belief, name: str, prior: Any, moments: Moments) -> _Belief:
    (coefficients, cov), (pattern, of_cov) = regression_of(belief.model, name), patterns_of(problem, name)
    strengths, dofs, p = dict(belief.strengths), dict(belief.dofs), coefficients.shape[1]
    if isinstance(prior, NormalInverseWishart):
        moments = prior.added_to(moments, coefficients)
        strengths[name] = moments.squares()[:p, :p]
    change, left = regression_step(jax.tree.map(lambda leaf: leaf[None], moments), cov[None], pattern)
    if not of_cov.is_fixed:
        dofs[name] = prior.dof + moments.weight
        cov = (prior.scale + left.squares()[0]) / dofs[name]
    return _Belief(with_regression(belief.model, name, coefficients + change[0], cov), strengths, dofs)


def _widened(strengths: dict[str, Array], model: Any, observations: Array, inputs: Array | None) -> Any:
    """The model and data with the imagined sensors. The inputs gain those of the next step."""
    n, k = model.emission.matrix.shape[1], 0 if inputs is None else inputs.shape[1]
    # A sensor's row has columns for the state, one, this step's inputs and the next step's.
    starts = {"matrix": 0, "bias": n, "input_matrix": n + 1}

    def spread(name: str, rows: Array) -> Array:
        full, used = jnp.zeros((len(rows), n + 1 + 2 * k), rows.dtype), 0
        for field in regressions(model)[name]:
            width, own = part(model, field)[0].size, field.rpartition(".")[2]
            start = starts[own] + k * (name == "transition" and own == "input_matrix")
            full, used = full.at[:, start : start + width].set(rows[:, used : used + width]), used + width
        return full

    sensors, readings = [spread("emission", regression_of(model, "emission")[0])], [observations]
    for name in sorted({"transition", "emission"} & set(strengths)):
        whiten = inverse_root(strengths[name])[0] * math.sqrt(len(part(model, f"{name}.cov")))
        sensors.append(spread(name, whiten))
        zeros = jnp.zeros((len(observations), len(whiten)), whiten.dtype)
        readings.append(jnp.where(steps_of(name, observations)[:, None], zeros, jnp.nan))
    rows, transition = jnp.concatenate(sensors), model.transition
    cov = block_diag(model.emission.cov, jnp.eye(len(rows) - observations.shape[1], dtype=rows.dtype))
    emission = LinearGaussian(rows[:, :n], cov, rows[:, n], rows[:, n + 1 :] if k else None)
    if inputs is not None:
        inputs = jnp.concatenate([inputs, jnp.roll(inputs, -1, 0)], 1)
    if transition.input_matrix is not None:
        transition = dataclasses.replace(
            transition, input_matrix=jnp.pad(transition.input_matrix, ((0, 0), (0, k)))
        )
    return LinearGaussianSSM(model.initial, transition, emission), jnp.concatenate(readings, 1), inputs
