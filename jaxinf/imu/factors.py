"""What a preintegrated measurement says about two states."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxinf.gaussian.weights import Covariance
from jaxinf.graph.model import Factor
from jaxinf.imu.preintegration import Preintegrated
from jaxinf.imu.stacks import over_stacks, stage, with_jacobian
from jaxinf.imu.state import BIAS, POSITION, ROTATION, VELOCITY, State
from jaxinf.lie import SO3, quaternions
from jaxinf.lie.components import Operand, Vector
from jaxinf.lie.schedule import kept


def predict(state: State, measured: Preintegrated, gravity: Float[Any, " 3"]) -> State:
    """The state after the readings, corrected to first order for the state's bias. Stacks broadcast.

    `gravity` is the acceleration of free fall in the world's frame, such as (0, 0, −9.81).
    """
    return State(over_stacks(_predict, _state(state, "state"), *_operands(measured, gravity)))


def error(first: State, second: State, measured: Preintegrated, gravity: Any) -> Float[Array, "*stack 15"]:
    """The motion between two states less the measured one: position, rotation, velocity and the two biases.

    Position and velocity are in the first state's frame. The error's covariance is `measured.cov`.
    """
    return over_stacks(
        _error, _state(first, "first"), _state(second, "second"), *_operands(measured, gravity)
    )


def factor(
    kind: str,
    first: Any,
    second: Any,
    measured: Preintegrated,
    gravity: Any,
    *,
    loss: Any = None,
    mask: Any = None,
) -> Factor:
    """The inertial factors between pairs of `State`s, with the random walk of their biases.

    Args:
        kind: The kind of the states.
        first: The index of each earlier state.
        second: The index of each later state.
        measured: One measurement, or a stack with one for each pair. Its covariance is the weight.
        gravity: The acceleration of free fall in the world's frame.
        loss: As in `Factor`.
        mask: As in `Factor`.
    """
    _expect_measurement(measured)
    if not measured.delta.shape:
        measured = jax.tree.map(lambda leaf: leaf[None], measured)
    _refuse_exact(measured.cov, mask)
    data = dataclasses.replace(measured, cov=None, status=None)  # type: ignore[arg-type]
    return Factor(
        error, [(kind, first), (kind, second)], data, (gravity,), Covariance(measured.cov), loss, mask
    )


def _refuse_exact(cov: Array, mask: Any) -> None:
    """In a plain call, name the causes of a singular covariance. Compiled code gets `INVALID_WEIGHTS`."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((cov, mask))):
        return
    is_exact = np.any(np.diagonal(np.asarray(cov), axis1=-2, axis2=-1) == 0, axis=-1)
    if mask is not None and np.shape(mask) != is_exact.shape:
        return
    if len(exact := np.flatnonzero(np.logical_and(is_exact, True if mask is None else mask))):
        raise ValueError(
            f"measured[{exact[0]}] has a variance of zero: a factor needs a positive duration (or a false "
            "mask) and four positive noise densities"
        )


def _expect_measurement(measured: Any) -> None:
    if not isinstance(measured, Preintegrated):
        raise TypeError(f"measured is a {type(measured).__name__}: expected the result of imu.preintegrate")


def _state(state: Any, name: str) -> Operand:
    if not isinstance(state, State):
        raise TypeError(f"{name} is a {type(state).__name__}: expected an imu.State")
    return state._operand()._replace(name=name)


def _operands(measured: Preintegrated, gravity: Any) -> list[Operand]:
    _expect_measurement(measured)
    return [
        _state(measured.delta, "measured.delta"),
        Operand(measured.bias_jacobian, "measured.bias_jacobian", (9, 6)),
        Operand(measured.duration, "measured.duration", ()),
        Operand(gravity, "gravity", (3,)),
    ]


def _corrected(bias: Array, delta: Array, jacobian: Array) -> tuple[Array, Array]:
    """(Δp, Δv) and Δq for another bias, to first order."""
    position, turn, velocity = jnp.split(jnp.sum(jacobian * (bias - delta[BIAS])[None], axis=1), 3)
    rotation = stage(quaternions.product, delta[ROTATION], stage(quaternions.exp, turn))
    return jnp.concatenate([delta[POSITION] + position, delta[VELOCITY] + velocity]), rotation


def _free_fall(velocity: Array, duration: Array, gravity: Array) -> Array:
    """The changes of position and velocity of a body whose accelerometer reads zero."""
    return jnp.concatenate([(velocity + gravity * duration / 2) * duration, gravity * duration])


def _rotate_pair(q: Vector, pair: Vector) -> Vector:
    return *quaternions.rotate(q, pair[:3]), *quaternions.rotate(q, pair[3:])


def _predict(state: Array, delta: Array, jacobian: Array, duration: Array, gravity: Array) -> Array:
    gained, turn = _corrected(state[BIAS], delta, jacobian)
    moved = _free_fall(state[VELOCITY], duration, gravity) + stage(_rotate_pair, state[ROTATION], gained)
    rotation = stage(SO3._compose, state[ROTATION], turn)
    return jnp.concatenate([state[POSITION] + moved[:3], rotation, state[VELOCITY] + moved[3:], state[BIAS]])


@with_jacobian
def _error(
    first: Array, second: Array, delta: Array, jacobian: Array, duration: Array, gravity: Array
) -> Array:
    gained, turn = _corrected(first[BIAS], delta, jacobian)
    change, back = second - first, first[ROTATION] * np.array([-1, -1, -1, 1], first.dtype)
    moved = jnp.concatenate([change[POSITION], change[VELOCITY]]) - _free_fall(
        first[VELOCITY], duration, gravity
    )
    excess = stage(_rotate_pair, back, kept(moved)) - gained
    rotation = stage(SO3._between, turn, stage(quaternions.product, back, second[ROTATION]))
    return jnp.concatenate([excess[:3], stage(quaternions.log, rotation), excess[3:], change[BIAS]])
