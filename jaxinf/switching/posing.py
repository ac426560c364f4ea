"""The way into every verb on a switching model: one checked problem, and the refusal of invalid values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.arguments import as_mask, blank_masked, expect_series
from jaxinf._core.maths import select
from jaxinf._core.starts import Stationary
from jaxinf._core.status import Check, Status, first_failure, refuse_invalid
from jaxinf.emissions.probabilities import distribution_checks
from jaxinf.gaussian import TimeVarying
from jaxinf.hmm.equilibrium import equilibrium, uniqueness_check
from jaxinf.hmm.transitions import as_operator
from jaxinf.kalman import LinearGaussianSSM
from jaxinf.kalman.model import data_checks, factorized, is_varying, up_to_last
from jaxinf.kalman.shapes import observations_by_coordinate
from jaxinf.kalman.start import resolved
from jaxinf.statespace.calls import compiled
from jaxinf.switching.model import SwitchingSSM
from jaxinf.switching.shapes import as_arrays, with_all_axes


class Problem(NamedTuple):
    """A model with its data. Its starts are explicit, and each parameter of `regimes` has a regime axis."""

    model: SwitchingSSM  # whose transition is a matrix, or a `TimeVarying` of them
    observations: Any  # (time, observed), with NaN in the gaps; or None
    inputs: Array | None  # (time, inputs), also for the steps ahead
    factors: LinearGaussianSSM  # the regimes with a `Factor` for each covariance, and no derivatives


def call(
    task: Callable[..., Any],
    model: SwitchingSSM,
    observations: Any,
    inputs: Any,
    mask: Any,
    *options: Any,
    ahead: int = 0,
    convert: Callable[..., Any] = as_arrays,
    pose: Callable[..., Any] | None = None,
) -> Any:
    """`task(problem, status, *options)` under jit, where `status` is that of the checks on the arguments.

    Python integers among the options are static. In a plain call an invalid value raises `ValueError`.
    Another kind of model brings its own `as_arrays` and `posed`, as `convert` and `pose`.
    """
    pose = pose or posed
    model, data = convert(model, observations=observations, inputs=inputs)
    if observations is None and not ahead:
        raise ValueError("observations is None: expected a series, with time first")
    if observations is not None:
        expect_series(data["observations"])
    arguments = model, data["observations"], data["inputs"], as_mask(mask, data["observations"])
    result = compiled(_perform, task, pose, arguments, ahead, options)
    refuse_invalid(result, result.status, lambda: pose(*jax.tree.map(jnp.asarray, arguments), ahead=ahead)[1])
    return result


def _perform(
    task: Callable[..., Any], pose: Callable[..., Any], arguments: Any, ahead: int, options: tuple[Any, ...]
) -> Any:
    problem, checks = pose(*arguments, ahead=ahead)
    return task(problem, first_failure(checks), *options)


def posed(
    model: SwitchingSSM, observations: Any, inputs: Any, mask: Any, *, ahead: int = 0
) -> tuple[Problem, list[Check]]:
    """The problem of converted arguments, and the checks on their values. It has `ahead` further steps."""
    model, inputs = with_all_axes(model, ahead + (0 if observations is None else len(observations)), inputs)
    if observations is not None:
        observations = observations_by_coordinate(blank_masked(observations, mask), model.regimes)
        if inputs is not None and not ahead:
            # A ragged batch may pad its inputs with NaN as well.
            inputs = jnp.where(up_to_last(~jnp.isnan(observations))[:, None] | ~jnp.isnan(inputs), inputs, 0)
    initial, transition, checks = _chain(model)
    regimes, factors, regime_checks = _regimes(model.regimes, inputs)
    problem = Problem(SwitchingSSM(initial, transition, regimes), observations, inputs, factors)
    return problem, checks + regime_checks + data_checks(observations, inputs)


def _chain(model: SwitchingSSM) -> tuple[Array, Any, list[Check]]:
    operator = as_operator(model.transition)
    if is_varying(model.transition):
        transition = TimeVarying(jax.vmap(lambda one: as_operator(one).dense())(model.transition.values))
    else:
        transition = operator.dense()  # type: ignore[assignment]
    if not isinstance(model.initial, Stationary):
        checks = distribution_checks(model.initial, "initial", Status.INVALID_INITIAL)
        return model.initial, transition, [*checks, *operator.checks()]
    checks = [*operator.checks(), uniqueness_check(operator)]
    valid = select(first_failure(checks) == 0, transition, jnp.ones_like(operator.dense()))
    return equilibrium(valid), transition, checks


def _regimes(regimes: LinearGaussianSSM, inputs: Any) -> tuple[LinearGaussianSSM, Any, list[Check]]:
    """The regimes with Gaussian starts, their factors, and their checks."""
    labels: list[tuple[Status, str]] = []

    def examined(regime: LinearGaussianSSM) -> tuple[Any, Any, list[Array]]:
        factors, checks = factorized(*lax.stop_gradient((regime, inputs)))
        labels[:] = [(check.status, f"regimes.{check.message}") for check in checks]
        return resolved(regime, inputs)[0], factors, [check.holds for check in checks]

    def swapped(tree: Any) -> Any:
        """Time and regimes change places."""
        return jax.tree.map(
            lambda node: jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), node) if is_varying(node) else node,
            tree,
            is_leaf=is_varying,
        )

    # One by one, since batched LAPACK calls can deadlock.
    start, factors, holds = lax.map(examined, swapped(regimes))
    checks = [Check(held, *label) for held, label in zip(holds, labels, strict=True)]
    return LinearGaussianSSM(start, regimes.transition, regimes.emission), swapped(factors), checks
