"""Many inertial readings as one measurement of relative motion."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxinf._core.arguments import as_array, as_float, expect_broadcast, expect_shape, float_dtype
from jaxinf._core.maths import nan_unless
from jaxinf._core.records import record
from jaxinf._core.status import Check, Result, Status, first_failure, refuse_invalid
from jaxinf.imu.integration import integrate
from jaxinf.imu.state import State


@record
class Noise:
    """The noise densities of a data sheet. Each is one number, or three for the axes.

    Attributes:
        accelerometer: White noise, in m/s²/√Hz. A reading has the deviation `accelerometer / √dt`.
        gyroscope: White noise, in rad/s/√Hz.
        accelerometer_walk: The random walk of the bias, in m/s³/√Hz. In a time t it drifts by this times √t.
        gyroscope_walk: The same, in rad/s²/√Hz.
    """

    accelerometer: Any
    gyroscope: Any
    accelerometer_walk: Any
    gyroscope_walk: Any


@record
class Preintegrated(Result):
    """The motion that a run of readings implies, apart from gravity and the first state, or a stack of such.

    Attributes:
        delta: The position, rotation and velocity that the readings lead to from rest at the identity,
            without gravity. Its bias is the one that was subtracted from them.
        duration: The sum of the intervals.
        bias_jacobian: The derivative of `delta`'s position, rotation (on the right) and velocity by the bias.
        cov: The covariance of `error`: position, rotation, velocity, and the drift of the two biases.
        status: A `Status` code. A member that failed holds NaN.
    """

    delta: State
    duration: Float[Array, "*stack"]
    bias_jacobian: Float[Array, "*stack 9 6"]
    cov: Float[Array, "*stack 15 15"]
    status: Int[Array, "*stack"]

    def __getitem__(self, index: Any) -> "Preintegrated":
        """Members of the stack, chosen along its leading axes."""
        delta = self.delta[index]
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(
            np.asarray(part, None if part else int) if isinstance(part, list) else part for part in parts
        )

        def members(leaf: Array) -> Array:
            return jnp.asarray(leaf)[parts + (slice(None),) * (leaf.ndim - len(self.delta.shape))]

        return dataclasses.replace(jax.tree.map(members, dataclasses.replace(self, delta=None)), delta=delta)  # type: ignore[arg-type]


def preintegrate(
    accelerometer: Float[Any, "*stack samples 3"],
    gyroscope: Float[Any, "*stack samples 3"],
    dt: Any,
    noise: Noise,
    *,
    bias: Any = (0,) * 6,
    mask: Any = None,
) -> Preintegrated:
    """Integrate the readings between two states, once, whatever those states turn out to be.

    Reference: Forster, Carlone, Dellaert and Scaramuzza, "On-manifold preintegration for real-time
    visual-inertial odometry" (2017).

    Args:
        accelerometer: Specific forces, each in the sensor's frame at the start of its interval.
        gyroscope: Angular rates, in rad/s.
        dt: The interval for which each reading holds: one number, or an array that broadcasts to
            (..., samples). Zero is allowed.
        noise: The sensor's noise densities.
        bias: The present guess, of shape (..., 6): the accelerometer's, then the gyroscope's.
        mask: Booleans that broadcast to (..., samples), false for padding. Padding takes no time, and may
            hold anything. Any other reading that is NaN is an error, since its motion is unknown.

    Example:
        >>> import jaxinf as ji
        >>> noise = ji.imu.Noise(2e-3, 2e-4, 3e-3, 2e-5)
        >>> measured = ji.imu.preintegrate([[2, 0, 0]] * 4, [[0, 0, 0]] * 4, 0.25, noise)
        >>> print(measured.delta.position, measured.delta.velocity)
        [1. 0. 0.] [2. 0. 0.]
    """
    if not isinstance(noise, Noise):
        raise ValueError(f"noise is of type {type(noise).__name__}: expected an imu.Noise")
    dtype = float_dtype(accelerometer, gyroscope, dt, noise, bias)
    forces, rates = as_float(accelerometer, "accelerometer", dtype), as_float(gyroscope, "gyroscope", dtype)
    if forces.ndim < 2 or forces.shape[-1] != 3 or not forces.shape[-2]:
        raise ValueError(
            f"accelerometer has shape {forces.shape}: expected (..., samples, 3), with samples ≥ 1"
        )
    expect_shape(rates, "gyroscope", forces.shape, f"accelerometer has shape {forces.shape}")
    mask, bias = as_array(True if mask is None else mask, "mask"), as_float(bias, "bias", dtype)
    if mask.dtype != bool:
        raise ValueError(f"mask has dtype {mask.dtype}: expected booleans, false for padding")
    if bias.shape[-1:] != (6,):
        raise ValueError(
            f"bias has shape {bias.shape}: expected (..., 6), the accelerometer's and the gyroscope's"
        )
    densities = [as_float(value, f"noise.{name}", dtype) for name, value in vars(noise).items()]
    given = forces, rates, as_float(dt, "dt", dtype), mask, bias, Noise(*densities)
    result = _preintegrate(*given)
    if not isinstance(result.status, jax.core.Tracer):
        refuse_invalid(result, np.asarray(result.status).max(initial=0), lambda: _checks(*_aligned(*given)))
    return result


def _aligned(
    forces: Array, rates: Array, dt: Array, mask: Array, bias: Array, noise: Noise
) -> tuple[Array, ...]:
    """The readings, intervals, biases and densities in full shapes, with zeros for padding."""

    def spread(array: Array, name: str, shape: tuple[int, ...], owner: str) -> Array:
        return jnp.broadcast_to(expect_broadcast(array, name, shape, owner), shape)

    samples = forces.shape[:-1]
    dt, mask = spread(dt, "dt", samples, "the samples"), spread(mask, "mask", samples, "the samples")
    densities = [spread(value, f"noise.{name}", (3,), "the axes") for name, value in vars(noise).items()]
    return (
        jnp.where(mask[..., None], forces, 0),
        jnp.where(mask[..., None], rates, 0),
        jnp.where(mask, dt, 0),
        spread(bias, "bias", (*samples[:-1], 6), "the biases of these runs"),
        jnp.concatenate(densities),
    )


def _checks(forces: Array, rates: Array, dt: Array, bias: Array, densities: Array) -> list[Check]:
    unknown = "holds a NaN or infinite reading: mask it if it is padding, and else interpolate it"
    is_density = (densities >= 0) & (densities < jnp.inf)
    return [
        Check(jnp.isfinite(forces), Status.INVALID_READINGS, f"accelerometer {unknown}"),
        Check(jnp.isfinite(rates), Status.INVALID_READINGS, f"gyroscope {unknown}"),
        Check((dt >= 0) & (dt < jnp.inf), Status.INVALID_INTERVALS, "dt is negative, infinite or NaN"),
        Check(jnp.isfinite(bias), Status.INVALID_READINGS, "bias is NaN or infinite"),
        Check(
            is_density.all(), Status.INVALID_WEIGHTS, "noise has a density that is negative, infinite or NaN"
        ),
    ]


@jax.jit
def _preintegrate(*given: Any) -> Preintegrated:
    function: Any = _one_run
    for _ in given[0].shape[:-2]:
        function = jax.vmap(function, (0, 0, 0, 0, None))
    return function(*_aligned(*given))


def _one_run(*arguments: Array) -> Preintegrated:
    status = first_failure(_checks(*arguments))
    is_valid = status == int(Status.SUCCESS)
    forces, rates, dt, bias, densities = (jnp.where(is_valid, argument, 0) for argument in arguments)
    delta, *rest = integrate(forces.T - bias[:3, None], rates.T - bias[3:, None], dt, densities)
    # Some drivers mark a lost reading with the largest number.
    is_in_range = jnp.isfinite(delta).all() & jnp.isfinite(rest[-1]).all()
    status = jnp.where(is_in_range, status, int(Status.INVALID_READINGS))
    results = jnp.concatenate([delta, bias]), *rest
    delta, duration, jacobian, cov = nan_unless(is_valid & is_in_range, results)
    return Preintegrated(State(delta), duration, jacobian, cov, status)
