"""A model with mixtures as a switching problem, whose regimes are the components of the noise."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinf._core.arguments import float_dtype
from jaxinf._core.status import Check, Status
from jaxinf.gaussian import Gaussian, TimeVarying
from jaxinf.kalman import Diffuse, LinearGaussianSSM, shapes
from jaxinf.kalman.model import is_varying
from jaxinf.linalg.factor import Factor
from jaxinf.mixtures.distribution import GaussianMixture
from jaxinf.switching import posing
from jaxinf.switching.model import SwitchingSSM
from jaxinf.switching.plan import Plan, hypotheses_of, planned


class Mixed(NamedTuple):
    """A model taken apart. `plain` has placeholders where the mixtures were, if there were any."""

    plain: LinearGaussianSSM
    start: GaussianMixture | None
    noise: GaussianMixture | None


class Problem(NamedTuple):
    """A `switching.posing.Problem`, whose start is replaced by a mixture, perhaps of one Gaussian."""

    switching: posing.Problem
    start: GaussianMixture
    factors: Factor  # of the start


def has_mixture(model: Any) -> bool:
    """Whether it is a `LinearGaussianSSM` with a `GaussianMixture` in it."""
    return isinstance(model, LinearGaussianSSM) and (
        is_noise_mixed(model) or isinstance(model.initial, GaussianMixture)
    )


def is_noise_mixed(model: LinearGaussianSSM) -> bool:
    """Whether the emission's noise is a mixture."""
    return isinstance(getattr(model.emission, "cov", None), GaussianMixture)


def call(task: Callable[..., Any], model: Any, *arguments: Any, ahead: int = 0) -> Any:
    """As `switching.posing.call`."""
    return posing.call(task, model, *arguments, ahead=ahead, convert=_as_arrays, pose=_posed)


def _as_arrays(model: Any, **data: Any) -> tuple[Mixed, dict[str, Any]]:
    if not isinstance(model, LinearGaussianSSM):
        raise ValueError(
            f"model is of type {type(model).__name__}, but this method is for a LinearGaussianSSM"
        )
    if isinstance(model.initial, Diffuse):
        raise ValueError(
            "initial is Diffuse, under which components have no likelihoods to compare: use a wide Gaussian"
        )
    dtype, start, noise = float_dtype(model, data), None, None
    if isinstance(model.initial, GaussianMixture):
        start = model.initial.as_arrays("initial", dtype)
        model = dataclasses.replace(model, initial=Gaussian(0, 0))
    if is_noise_mixed(model):
        noise = model.emission.cov.as_arrays("emission.cov", dtype)
        model = dataclasses.replace(model, emission=dataclasses.replace(model.emission, cov=0))
    given = {name: value for name, value in data.items() if value is not None}
    plain, arrays = shapes.as_arrays(model, like=np.zeros((), dtype), **given)
    return Mixed(plain, start, noise), data | arrays


def _posed(
    model: Mixed, observations: Any, inputs: Any, mask: Any, *, ahead: int
) -> tuple[Problem, list[Check]]:
    plain, start, noise = model
    checks: list[Check] = []
    if start is not None:
        start = start.with_all_axes("initial")
        factors, checks = start.factorized("initial", Status.INVALID_INITIAL)
        plain = dataclasses.replace(plain, initial=Gaussian(start.means[0], start.covs[0]))
    if noise is not None:
        noise = noise.with_all_axes("emission.cov")
        checks += noise.factorized("emission.cov", Status.INVALID_EMISSION)[1]
        plain = dataclasses.replace(plain, emission=dataclasses.replace(plain.emission, cov=noise.covs[0]))
    plain = shapes.with_all_axes(plain, ahead + (0 if observations is None else len(observations)), inputs)[0]

    weights = jnp.ones(1, jax.tree.leaves(plain)[0].dtype)
    if noise is not None:
        weights, plain = (
            noise.weights,
            dataclasses.replace(plain, emission=_by_component(plain.emission, noise)),
        )
    regimes = SwitchingSSM(weights, jnp.tile(weights[None], (len(weights), 1)), plain)
    problem, others = posing.posed(regimes, observations, inputs, mask, ahead=ahead)
    if start is None:
        first, factors = jax.tree.map(
            lambda leaf: leaf[:1], (problem.model.regimes.initial, problem.factors.initial.cov)
        )
        start = GaussianMixture(jnp.ones(1, weights.dtype), first.mean, first.cov)
    checks += [check._replace(message=check.message.removeprefix("regimes.")) for check in others]
    return Problem(problem, start, factors), checks


def _by_component(emission: Any, noise: GaussianMixture) -> Any:
    bias = noise.means
    if is_varying(emission.bias):
        bias = TimeVarying(emission.bias.values[:, None] + bias[None])
    elif emission.bias is not None:
        bias = emission.bias[None] + bias
    return dataclasses.replace(emission, cov=noise.covs, bias=bias)


def plan_of(problem: Problem, differentiable: bool, ahead: int = 0) -> Plan:
    """The plan in which all hypotheses share one transition, and a row of the chain weighs the noises."""
    setting, _, moments = planned(problem.switching, differentiable, ahead)

    def with_one_transition(stage: Any) -> Any:
        return stage._replace(transition=jax.tree.map(lambda leaf: leaf[..., :1], stage.transition))

    setting = setting._replace(
        constant=with_one_transition(setting.constant), first_chain=setting.constant.chain
    )
    parts = Gaussian(problem.start.means, problem.start.covs)
    start = hypotheses_of(problem.start.weights, parts, problem.factors, setting.sharpness)
    return Plan(setting, start, moments._replace(varying=with_one_transition(moments.varying)))
