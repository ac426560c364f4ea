"""A model with its data, as one checked problem that can be scanned over time."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.arguments import expect_shape
from jaxinf._core.starts import Stationary
from jaxinf._core.status import Check, Status
from jaxinf.gaussian import TimeVarying
from jaxinf.kalman import shapes
from jaxinf.kalman.model import LinearGaussianSSM, data_checks, map_parameters, up_to_last
from jaxinf.kalman.start import Diffuse, resolved, start_checks
from jaxinf.learning.names import named_leaves
from jaxinf.statespace.conditionals import Density, Place, law_of
from jaxinf.statespace.laws import Law
from jaxinf.statespace.model import NonlinearSSM
from jaxinf.statespace.points import conformed, described, from_table, size_of, without_gaps

_STATUSES = {
    "initial": Status.INVALID_INITIAL,
    "transition": Status.INVALID_TRANSITION,
    "emission": Status.INVALID_EMISSION,
}


class Moment(NamedTuple):
    """What changes from step to step. The transition is the one into the step, and unused at the first."""

    varying: Any
    observation: Any  # with a harmless value in each gap
    observed: Any  # for each coordinate
    inputs: Array | None
    matters: Any  # false over padding, after the last observation


class Dynamics(NamedTuple):
    """The constant parts of the transition and the emission."""

    transition: Any
    emission: Any

    def at(self, moment: Moment) -> "Dynamics":
        """The laws of one step."""
        return map_parameters(lambda constant, _: constant, lambda _, value: value, self, moment.varying)


class Posed(NamedTuple):
    """A problem, all in arrays. A loop over `moments` gets its laws from `dynamics.at(moment)`."""

    initial: Law
    dynamics: Dynamics
    moments: Moment  # stacked, with time first


def posed(
    model: Any, observations: Any, inputs: Array | None, mask: Array | None, dtype: np.dtype, ahead: int = 0
) -> tuple[Posed, list[Check]]:
    """The problem of converted arguments, and the checks on their values. It has `ahead` further steps.

    Those are gaps that matter. The observations may be None.
    """
    length = 0 if observations is None else len(jax.tree.leaves(observations)[0])
    steps = length + ahead
    checks: list[Check] = []
    if inputs is not None:
        inputs = inputs[:, None] if inputs.shape == (steps,) else inputs
        expect_shape(inputs, "inputs", (steps, *inputs.shape[1:][-1:]), f"there are {steps} steps")
    if isinstance(model, LinearGaussianSSM):
        model, checks = _as_nonlinear(model, steps, inputs)

    one_input = None if inputs is None else _one(inputs)
    initial, state = law_of(model.initial, Place("initial", dtype))
    transition, _ = law_of(model.transition, Place("transition", dtype, steps, state, one_input, state))
    given = _one(observations) if isinstance(model.emission, Density) else None
    emission, value = law_of(model.emission, Place("emission", dtype, steps, state, one_input, given))
    if inputs is not None and not (transition.takes_inputs or emission.takes_inputs):
        raise ValueError("inputs is given, but neither transition nor emission takes them")

    observed = matters = None
    if observations is not None:
        observations, observed = _series(observations, mask, value, ahead)
        matters = jnp.ones(steps, bool) if ahead else up_to_last(observed)
        checks += [check for leaf in jax.tree.leaves(observations) for check in data_checks(leaf, None)]
        checks += emission.observation_checks(observations, observed)
        if inputs is not None:
            # A ragged batch may pad its inputs with NaN as well.
            stand_in = jnp.where(jnp.isnan(inputs[:1]), 0, jax.lax.stop_gradient(inputs[:1]))
            inputs = jnp.where(matters[:, None] | ~jnp.isnan(inputs), inputs, stand_in)

    laws = {"initial": initial, "transition": transition, "emission": emission}
    checks = [
        check for name, law in laws.items() for check in _checks(name, getattr(model, name), law)
    ] + checks
    dynamics = Dynamics(transition, emission)
    constant = map_parameters(lambda constant: constant, lambda _: TimeVarying(None), dynamics)
    varying = map_parameters(lambda _: None, lambda values: _for_each_step(values, steps), dynamics)
    moments = Moment(varying, observations, observed, inputs, matters)
    return Posed(initial, constant, moments), checks + data_checks(None, inputs)


def _one(stack: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), stack)


def _as_nonlinear(model: LinearGaussianSSM, steps: int, inputs: Any) -> tuple[NonlinearSSM, list[Check]]:
    if isinstance(model.initial, Diffuse):
        raise ValueError("initial is Diffuse, which only the exact Kalman filter takes: leave out method=")
    if not isinstance(model.initial, Stationary):
        return NonlinearSSM(model.initial, model.transition, model.emission), []
    model, inputs = shapes.with_all_axes(model, steps, inputs)
    return NonlinearSSM(resolved(model, inputs)[0], model.transition, model.emission), start_checks(model)


def _series(observations: Any, mask: Array | None, value: Any, ahead: int) -> tuple[Any, Array]:
    length = len(jax.tree.leaves(observations)[0])
    series = conformed(observations, value, (length,))
    if series is None and hasattr(observations, "dtype"):
        series = from_table(observations, value)
    if series is None:
        raise ValueError(
            f"observations has {described(observations)}, but the emission gives {described(value)} at each"
            " step. Time is the first axis, and jax.vmap is for a batch"
        )
    if mask is not None and mask.shape != (length,):
        if hasattr(observations, "dtype") and mask.shape == observations.shape:
            mask = mask.reshape(length, -1)
        expect_shape(mask, "mask", (length, size_of(value)), f"observations has {described(observations)}")
    if ahead:
        series = jax.tree.map(lambda leaf: _extended(leaf, ahead, jnp.nan), series)
        mask = None if mask is None else _extended(mask, ahead, False)
    return without_gaps(series, mask)


def _extended(stack: Array, count: int, value: Any) -> Array:
    return jnp.concatenate([stack, jnp.full((count, *stack.shape[1:]), value, stack.dtype)])


def _for_each_step(values: Any, steps: int) -> Any:
    """A transition's values get a copy in front, for the first step."""

    def full(leaf: Array) -> Array:
        first = leaf[:1] if len(leaf) else jnp.ones((1, *leaf.shape[1:]), leaf.dtype)
        return leaf if len(leaf) == steps else jnp.concatenate([jax.lax.stop_gradient(first), leaf])

    return jax.tree.map(full, values)


def _checks(name: str, part: Any, law: Law) -> list[Check]:
    status, checks = _STATUSES[name], []
    for field, leaf in named_leaves(part).items():
        if (
            field.split(".")[0] != "cov"
            and isinstance(leaf, Array)
            and jnp.issubdtype(leaf.dtype, jnp.floating)
        ):
            # What a user's function makes of an infinite parameter is its own affair.
            is_own = field.split(".")[0] in ("parameters", "function", "sample", "log_density")
            holds = ~jnp.isnan(leaf) if is_own else jnp.isfinite(leaf)
            checks.append(Check(holds, status, f"{name}.{field} has a NaN or infinite entry"))
    return checks + law.checks(name, status)
