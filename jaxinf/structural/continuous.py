"""Continuous-time linear models, seen at discrete times."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.arguments import as_array, as_float, float_dtype, reshaped
from jaxinf._core.maths import nan_unless
from jaxinf._core.status import Check, Status, first_failure, refuse_invalid
from jaxinf.gaussian import LinearGaussian, TimeVarying
from jaxinf.linalg.factor import factorize
from jaxinf.structural.flow import MOST_DOUBLINGS, doublings, flows


def discretize(
    drift: Any,
    diffusion: Any,
    dt: Any = None,
    *,
    times: Any = None,
    bias: Any = None,
    input_matrix: Any = None,
) -> LinearGaussian:
    """The exact transition of dx = (drift x + bias + input_matrix u) dt + dw, where Cov(dw) = diffusion dt.

    Args:
        drift: shape (n, n). It may be singular, stiff or unstable.
        diffusion: shape (n, n), the covariance that the noise adds in a unit of time. It may be singular.
        dt: the length of every step.
        times: in place of `dt`, the time of each observation, in order. Times may repeat.
        bias: shape (n,).
        input_matrix: shape (n, inputs). `inputs[t]` is held over the interval that ends at step t.

    Returns:
        A `LinearGaussian`, whose fields are `TimeVarying` if `times` is given. Under a transformation, an
        invalid value makes it NaN.

    >>> import jaxinf as ji
    >>> step = ji.structural.discretize(drift=-1.0, diffusion=2.0, dt=0.5)
    >>> print(f"{step.matrix[0, 0]:.4f} {step.cov[0, 0]:.4f}")
    0.6065 0.6321
    """
    dtype = float_dtype(drift, diffusion, dt, times, bias, input_matrix)
    drift = as_float(drift, "drift", dtype)
    n = max(len(drift), 1) if drift.ndim else 1
    because = f"the state has {n} dimensions"

    def shaped(value: Any, name: str, *shape: int) -> Any:
        return reshaped(as_float(value, name, dtype), name, shape, because)

    if input_matrix is not None:
        given = as_array(input_matrix, "input_matrix")
        width = given.shape[-1] if given.ndim > 1 or (given.ndim == 1 and n == 1) else 1
        input_matrix = shaped(given, "input_matrix", n, width)
    bias = None if bias is None else shaped(bias, "bias", n)
    rates = LinearGaussian(
        shaped(drift, "drift", n, n), shaped(diffusion, "diffusion", n, n), bias, input_matrix
    )
    intervals = as_float(intervals_of(dt, times), "times", dtype)
    transition, status = _discretize(rates, intervals)
    refuse_invalid(transition, status, lambda: _checks(rates, intervals))
    return transition


def intervals_of(dt: Any, times: Any) -> Any:
    """The scalar `dt`, or the vector of intervals between `times`."""
    if (dt is None) == (times is None):
        raise ValueError("expected either dt, the length of a step, or times, the time of each observation")
    if times is None:
        dt = as_array(dt, "dt")
        if dt.ndim:
            raise ValueError(f"dt has shape {dt.shape}: expected a number. Give irregular steps as times=")
        return dt
    times = as_array(times, "times")
    if times.ndim != 1 or times.size == 0:
        raise ValueError(f"times has shape {times.shape}: expected (time,), with at least one step")
    if not isinstance(times, jax.core.Tracer):
        times = np.asarray(times)
    # Differences come before any rounding: float32 cannot tell the seconds of a Unix time apart.
    later, earlier = times[1:], times[:-1]
    if jnp.issubdtype(times.dtype, jnp.unsignedinteger):
        where = np.where if isinstance(times, np.ndarray) else jnp.where
        return where(later < earlier, -1.0, (later - earlier).astype(float))
    return later - earlier


def interval_check(intervals: Any) -> Check:
    """The condition on what `intervals_of` returns."""
    message = "times decreases, or is not finite" if intervals.ndim else "dt is negative, or is not finite"
    return Check((intervals >= 0) & (intervals < np.inf), Status.INVALID_TRANSITION, message)


def _checks(rates: LinearGaussian, intervals: Array) -> list[Check]:
    status = Status.INVALID_TRANSITION
    named = {"drift": rates.matrix, "bias": rates.bias, "input_matrix": rates.input_matrix}
    message = "is not a covariance: expected finite, symmetric, and no negative variance in any direction"
    return [
        interval_check(intervals),
        *(
            Check(jnp.isfinite(value), status, f"{name} has a NaN or infinite entry")
            for name, value in named.items()
            if value is not None
        ),
        Check(factorize(rates.cov)[1], status, f"diffusion {message}"),
        Check(
            doublings(rates.matrix, intervals) <= MOST_DOUBLINGS,
            status,
            "an interval is over 1e18 times the shortest time constant of drift",
        ),
    ]


@jax.jit
def _discretize(rates: LinearGaussian, intervals: Array) -> tuple[LinearGaussian, Array]:
    status = first_failure(_checks(*lax.stop_gradient((rates, intervals))))
    valid = status == Status.SUCCESS.value
    rates, intervals = jax.tree.map(lambda leaf: jnp.where(valid, leaf, 0), (rates, intervals))
    n = len(rates.matrix)
    columns = [part.reshape(n, -1) for part in (rates.bias, rates.input_matrix) if part is not None]
    forcing = jnp.concatenate([rates.matrix[:, :0], *columns], 1)
    flow = nan_unless(valid, flows(rates.matrix, forcing, rates.cov, intervals.reshape(-1)))
    has_bias = rates.bias is not None
    stacked = LinearGaussian(
        flow.matrix,
        flow.cov,
        flow.forcing[:, :, 0] if has_bias else None,
        None if rates.input_matrix is None else flow.forcing[:, :, int(has_bias) :],
    )
    return jax.tree.map(TimeVarying if intervals.ndim else lambda leaf: leaf[0], stacked), status
