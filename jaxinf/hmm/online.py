"""Filtering one observation at a time, in constant memory."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxinf._core.arguments import as_array, as_float, as_lag, expect_shape, float_dtype
from jaxinf._core.maths import compensated_add, nan_unless, select
from jaxinf._core.records import record
from jaxinf._core.status import Check, Result, Status, first_failure, refuse_invalid
from jaxinf.emissions import Emission, Evidence
from jaxinf.hmm.graded import Graded, Weight, moved_back, moved_on
from jaxinf.hmm.model import HMM, as_emission, as_model, as_series, checks, initial_of, stand_ins, vetted
from jaxinf.hmm.schedule import in_one_kernel
from jaxinf.hmm.transitions import Transition, Varying, as_operator


class _Window(NamedTuple):
    """The states before the present one, oldest first along the first axis of each leaf."""

    masses: Graded  # of each, given the observations up to it
    moves: Transition  # out of each
    weights: Weight  # the likelihoods of the state after each
    exists: Array  # false before the series began


class _Memory(NamedTuple):
    """What the next step needs. The joint probability of state and data is `mass * exp(log_scale)`."""

    mass: Graded
    log_scale: Array
    error: Array  # of the rounding in `log_scale`
    window: _Window | None


@record
class HMMBelief(Result):
    """What is known about the present state, from `begin`, `update` or `predict`.

    Attributes:
        probs: of the state.
        lagged_probs: of the `lag` states before it, oldest first, or None without a lag. The first state
            stands in for those before the series began.
        log_likelihood: of all observations so far; -inf if they are impossible, NaN after a bad argument.
        status: a code from `Status`. A belief that has failed stays failed, with NaN for its probabilities.
        memory: the probabilities with exponents of their own. Later steps read these, and not `probs`.
    """

    probs: Float[Array, " state"]
    lagged_probs: Float[Array, "lag state"] | None
    log_likelihood: Float[Array, ""]
    status: Int[Array, ""]
    memory: _Memory = dataclasses.field(repr=False)


def begin(model: HMM, *, lag: int = 0) -> HMMBelief:
    """The belief about the first state, before anything is observed. It sets the dtype of later steps.

    Args:
        model: an `HMM` whose transition is constant. Each later call may pass other values.
        lag: how many earlier states the belief covers too; static under `jit`. Each adds a backward step to
            an update, and a copy of the transition to the belief.

    >>> from jaxinf import emissions, hmm
    >>> model = hmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], emissions.Poisson([1.0, 5.0]))
    >>> belief = hmm.update(model, hmm.begin(model), 0)
    >>> belief = hmm.update(model, hmm.predict(model, belief), 3)
    >>> print(f"{belief.probs[1]:.3f}")
    0.228
    """
    model = as_model(model, float_dtype(model))
    _constant(model.transition)
    belief = _begin(model, as_lag(lag))
    refuse_invalid(belief.probs, belief.status, lambda: checks(model))
    return belief


def update(model: HMM, belief: HMMBelief, observation: Any, *, mask: Any = None) -> HMMBelief:
    """The belief after an observation of the present state. Of the model it reads only the emission.

    Args:
        model: as for `begin`.
        belief: from `begin`, `predict` or `update`.
        observation: a scalar or shape (coordinates,). NaN marks a missing value.
        mask: a boolean, or one for each coordinate, false where a value is missing.
    """
    dtype, states = _layout(belief)
    emission, observation = as_emission(model.emission, dtype), as_float(observation, "observation", dtype)
    mask = None if mask is None else as_array(mask, "mask")
    result = _update(emission, belief, observation, mask)
    refuse_invalid(
        result.probs, result.status, lambda: _checks(emission, _as_row(emission, states, observation, mask))
    )
    return result


def predict(model: HMM, belief: HMMBelief) -> HMMBelief:
    """The belief one step later, before that step is observed. Of the model it reads only the transition.

    Args:
        model, belief: as for `update`.
    """
    transition = _constant(model.transition).as_arrays(*_layout(belief))
    result = _predict(transition, belief)
    refuse_invalid(result.probs, result.status, transition.checks)
    return result


def _layout(belief: HMMBelief) -> tuple[np.dtype, int]:
    """The dtype and the number of states."""
    if not isinstance(belief, HMMBelief):
        raise ValueError(f"belief is a {type(belief).__name__}: expected one from begin, update or predict")
    if belief.probs.ndim != 1:
        raise ValueError(
            f"belief.probs has shape {belief.probs.shape}: expected (states,); use vmap for a batch"
        )
    return belief.probs.dtype, len(belief.probs)


def _constant(transition: Any) -> Transition:
    operator = as_operator(transition)
    if isinstance(operator, Varying):
        raise ValueError(
            "transition is a TimeVarying: online, give each predict a model with that move's value"
        )
    return operator


def _as_row(emission: Emission, states: int, observation: Array, mask: Array | None) -> Array:
    """The observation as a series of one step."""
    size = emission.coordinates(states) or observation.size
    emission.expect_observations((1, size), states)
    if observation.ndim > 0 or size > 1:
        because = f"the emission takes {size} value{'s' * (size > 1)} a step"
        expect_shape(observation, "observation", (size,), because)
    if mask is not None and (mask.dtype != bool or mask.shape not in ((), observation.shape)):
        raise ValueError(
            f"mask has dtype {mask.dtype} and shape {mask.shape}: expected a boolean, or one for each "
            "coordinate, true where a value is observed"
        )
    return as_series(observation[None], None if mask is None else mask[None])


def _checks(emission: Emission, row: Array) -> Sequence[Check]:
    return [*emission.parameter_checks(), *emission.observation_checks(row)]


@partial(jax.jit, static_argnames="lag")
def _begin(model: HMM, lag: int) -> HMMBelief:
    status, model, _ = vetted(model)
    initial = initial_of(model)
    zero = jnp.zeros((), initial.dtype)
    memory = _rescaled(_Memory(Graded.of(initial), zero, zero, None), zero)
    mass, window, lagged = memory.mass, None, None
    if lag:
        entry = _Window(
            mass, as_operator(model.transition), Weight.of(jnp.ones_like(initial)), jnp.bool_(False)
        )
        window, lagged = jax.tree.map(lambda x: jnp.broadcast_to(x, (lag, *x.shape)), (entry, _probs(mass)))
    return _reported(HMMBelief(_probs(mass), lagged, zero, status, memory._replace(window=window)))


@jax.jit
def _update(emission: Emission, belief: HMMBelief, observation: Array, mask: Array | None) -> HMMBelief:
    row = _as_row(emission, len(belief.probs), observation, mask)
    status = _continued(belief, _checks(emission, row))
    emission, row = stand_ins(status, emission, row)
    arguments = belief, emission.evidence(row), jnp.isnan(row).all(), status
    return in_one_kernel(_absorbed, belief.memory)(*arguments)


def _absorbed(belief: HMMBelief, evidence: Evidence, is_missing: Array, status: Array) -> HMMBelief:
    weights, shifts = Weight.of_evidence(evidence)
    memory, weight = _recalled(belief), weights[0]

    is_impossible = ((memory.mass * weight).size.exponent[0] == -jnp.inf).all()
    status = jnp.where((status == 0) & is_impossible, jnp.int32(Status.IMPOSSIBLE_OBSERVATIONS), status)
    # A failed belief goes on without its evidence, which keeps NaN out of the derivatives.
    weight = select(status == 0, weight, Weight.of(jnp.ones_like(weight.unit)))
    memory = _rescaled(memory._replace(mass=memory.mass * weight), shifts[0])

    lagged = None
    if (window := memory.window) is not None:
        window = window._replace(weights=_with_last(window.weights, window.weights[-1] * weight))
        memory, lagged = memory._replace(window=window), _smoothed(window, _probs(memory.mass))
    # The paths through zeros have no mass, but they have derivatives.
    log_likelihood = memory.log_scale + jnp.log(memory.mass.real().sum())
    # As in a series, the moves after the last observation take no part in these, nor in their derivatives.
    before = belief.lagged_probs, belief.log_likelihood
    lagged, log_likelihood = select(is_missing, before, (lagged, log_likelihood))
    return _reported(HMMBelief(_probs(memory.mass), lagged, log_likelihood, status, memory))


@jax.jit
def _predict(transition: Transition, belief: HMMBelief) -> HMMBelief:
    return in_one_kernel(_advanced, (transition, belief.memory))(transition, belief)


def _advanced(transition: Transition, belief: HMMBelief) -> HMMBelief:
    status = _continued(belief, transition.checks())
    transition, memory = stand_ins(status, transition)[0], _recalled(belief)
    window, lagged = memory.window, None
    if window is not None:
        _expect_like(window.moves, transition)
        entry = _Window(memory.mass, transition, Weight.of(jnp.ones_like(belief.probs)), jnp.bool_(True))
        window, lagged = jax.tree.map(_appended, (window, belief.lagged_probs), (entry, belief.probs))
    memory = memory._replace(mass=moved_on(memory.mass, transition), window=window)
    memory = _rescaled(memory, jnp.zeros_like(memory.log_scale))
    return _reported(HMMBelief(_probs(memory.mass), lagged, belief.log_likelihood, status, memory))


def _form(transition: Transition, leading: int = 0) -> Any:
    leaves, structure = jax.tree.flatten(transition)
    return structure, [leaf.shape[leading:] for leaf in leaves]


def _expect_like(earlier: Transition, transition: Transition) -> None:
    if _form(earlier, leading=1) != _form(transition):
        raise ValueError("transition differs in form from the one given to begin, which a lag does not allow")


def _continued(belief: HMMBelief, conditions: Sequence[Check]) -> Array:
    """The status: the first failure stays."""
    return jnp.where(belief.success, first_failure(conditions), belief.status)


def _recalled(belief: HMMBelief) -> _Memory:
    """The memory, with no derivative in its sizes even if the caller differentiates in the whole belief."""

    def is_sized(part: Any) -> bool:
        return isinstance(part, Graded | Weight)

    def steady(part: Any) -> Any:
        return type(part)(lax.stop_gradient(part.size), part.unit) if is_sized(part) else part

    return jax.tree.map(steady, belief.memory, is_leaf=is_sized)


def _rescaled(memory: _Memory, shift: Array) -> _Memory:
    """With the total of the mass, and `shift`, taken into the scale."""
    mass, unit, log_size = memory.mass.normalized()
    log_scale, error = compensated_add(memory.log_scale, memory.error, jnp.log(unit) + log_size + shift)
    return _Memory(mass, log_scale, lax.stop_gradient(error), memory.window)


def _probs(mass: Graded) -> Array:
    masses = mass.real()
    return masses / masses.sum()


def _smoothed(window: _Window, present: Array) -> Float[Array, "lag state"]:
    """The backward pass over the window."""

    def step(later: tuple[Graded, Array], entry: _Window) -> tuple[tuple[Graded, Array], Array]:
        back = moved_back((later[0] * entry.weights).normalized()[0], entry.moves)
        later = select(entry.exists, (back, entry.masses.overlap(back)), later)
        return later, later[1]

    return lax.scan(step, (Graded.of(jnp.ones_like(present)), present), window, reverse=True)[1]


def _appended(stack: Array, entry: Array) -> Array:
    return jnp.concatenate([stack[1:], entry[None]])


def _with_last(stack: Any, entry: Any) -> Any:
    return jax.tree.map(lambda leaf, last: leaf.at[-1].set(last), stack, entry)


def _reported(belief: HMMBelief) -> HMMBelief:
    """The belief as users see it after a failure."""
    probs, lagged, value = nan_unless(
        belief.success, (belief.probs, belief.lagged_probs, belief.log_likelihood)
    )
    value = jnp.where(belief.status == int(Status.IMPOSSIBLE_OBSERVATIONS), -jnp.inf, value)
    return HMMBelief(probs, lagged, value, belief.status, belief.memory)
