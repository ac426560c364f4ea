"""Where the prediction of a series starts, and whether gaps keep it from its closed form.

A series has shape (..., time, coordinate), and is a NumPy or a JAX array.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.status import Check, Status


class Lags(NamedTuple):
    """How many values a prediction needs, and whether the first so many are conditioned on."""

    order: int
    conditioned: bool

    def padded(self, series: Any, fill: float = np.nan) -> Any:
        """The series with at least one step to predict."""
        lacking = self.order + 1 - series.shape[-2]
        if lacking <= 0:
            return series
        widths = [(0, 0)] * (series.ndim - 2) + [(0, lacking), (0, 0)]
        return _library(series).pad(series, widths, constant_values=fill)

    def lagged(self, series: Any) -> list[Any]:
        """The values 0, 1, ..., `order` steps before each step from `order` on."""
        return [series[self.order - lag : len(series) - lag] for lag in range(self.order + 1)]

    def usable(self, series: Any) -> Any:
        """For each step from `order` on, whether it and all that predicts it are observed."""
        return _complete_runs(series, self.order + 1)

    def start(self, series: Any) -> Any:
        """The step of the first values. To be conditioned on, they must all be observed."""
        library = _library(series)
        if not self.conditioned:
            return library.zeros(series.shape[:-2], np.int32)
        runs = _complete_runs(series, self.order)
        return library.where(runs.any(-1), runs.argmax(-1), series.shape[-2]).astype(np.int32)

    def has_gaps(self, series: Any) -> Any:
        """Whether a value that is predicted has a gap beside or just before it. Padding is no gap."""
        seen = ~_library(series).isnan(series[..., self.order :, :]).all(-1)
        steps = np.arange(seen.shape[-1], dtype=np.int32).reshape((1,) * (seen.ndim - 1) + (-1,))
        return (seen & ~self.usable(series) & (steps >= self.start(series)[..., None])).any()

    def from_start(self, series: Array, values: Array, fill: float = np.nan) -> Array:
        """`values`, which has a row for each step of the series, moved up to begin at its `start`."""
        if not self.conditioned:
            return values
        steps = self.start(series) + jnp.arange(len(series), dtype=jnp.int32)
        return jnp.take(values, steps, 0, mode="fill", fill_value=fill)

    def start_checks(self, series: Array) -> list[Check]:
        """The condition that there are first values to condition on, or else nothing to predict."""
        if not self.conditioned:
            return []
        is_short = (~jnp.isnan(series).all(1)).sum() <= self.order
        message = (
            f"observations has no {self.order} complete steps in a row to condition on: give the model an"
            " initial, such as jaxinf.Stationary()"
        )
        return [Check(is_short | (self.start(series) < len(series)), Status.INVALID_OBSERVATIONS, message)]


def _library(series: Any) -> Any:
    return np if isinstance(series, np.ndarray) else jnp


def _complete_runs(series: Any, length: int) -> Any:
    complete = ~_library(series).isnan(series).any(-1)
    count = complete.shape[-1] - length + 1
    return functools.reduce(operator.and_, (complete[..., i : i + count] for i in range(length)))
