"""The verbs for any `Expandable` model. `jaxinf.verbs` documents them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.arguments import (
    as_count,
    as_float,
    as_lag,
    as_mask,
    expect_series,
    expect_shape,
    float_dtype,
)
from jaxinf._core.sample import PosteriorSample, Sample
from jaxinf._core.status import Check, Status, first_failure, refuse_invalid
from jaxinf.families.expandable import Expandable, Series
from jaxinf.hmm import HMMFiltered, HMMForecast, HMMPath
from jaxinf.hmm.chain import length_of
from jaxinf.hmm.model import as_series, stand_ins
from jaxinf.hmm.simulate import range_checks

# routine(model, series, traced options, *static options) → (a log-probability, what it found)
Routine = Callable[..., tuple[Array, Any]]


def filter(model: Expandable, observations: Any, *, inputs: Any = None, mask: Any = None) -> HMMFiltered:
    """See `jaxinf.filter`."""
    return HMMFiltered(*run(_filtered, model, observations, inputs, mask))


def smooth(
    model: Expandable, observations: Any, *, inputs: Any = None, mask: Any = None, pairwise: bool = False
) -> Any:
    """See `jaxinf.smooth`."""
    found, value, status = run(_smoothed, model, observations, inputs, mask, options=(bool(pairwise),))
    return model.smoothed_record(*found, value, status)


def fixed_lag_smoother(
    model: Expandable, observations: Any, lag: int, *, inputs: Any = None, mask: Any = None
) -> HMMFiltered:
    """See `jaxinf.smooth`."""
    return HMMFiltered(*run(_lagged, model, observations, inputs, mask, options=(as_lag(lag),)))


def log_likelihood(model: Expandable, observations: Any, *, inputs: Any = None, mask: Any = None) -> Array:
    """See `jaxinf.log_likelihood`."""
    return run(_log_likelihood, model, observations, inputs, mask)[1]


def decode(model: Expandable, observations: Any, *, inputs: Any = None, mask: Any = None) -> HMMPath:
    """See `jaxinf.decode`."""
    return HMMPath(*run(_best_path, model, observations, inputs, mask))


def forecast(
    model: Expandable, observations: Any, steps: int, *, inputs: Any = None, mask: Any = None
) -> HMMForecast:
    """See `jaxinf.forecast`."""
    steps = as_count(steps, "steps")
    (probs, mean, cov), value, status = run(
        _forecast, model, observations, inputs, mask, options=(steps,), ahead=steps
    )
    return HMMForecast(probs, mean, cov, value, status)


def sample_posterior(
    key: Array,
    model: Expandable,
    observations: Any,
    draws: int | None = None,
    *,
    inputs: Any = None,
    mask: Any = None,
) -> PosteriorSample:
    """See `jaxinf.sample_posterior`."""
    draws = None if draws is None else as_count(draws, "draws")
    return PosteriorSample(*run(_drawn_paths, model, observations, inputs, mask, key, (draws,)))


def sample(key: Array, model: Expandable, steps: int, *, inputs: Any = None) -> Sample:
    """See `jaxinf.sample`."""
    dtype, steps = float_dtype(model, inputs), as_count(steps, "steps")
    model, inputs = model.as_arrays(dtype), as_inputs(model, inputs, dtype, steps, f"steps is {steps}")
    model.expect_data(steps, None, None if inputs is None else inputs.shape)
    result = _sample(key, model, inputs, steps)
    refuse_invalid(
        result, result.status, lambda: checks(model, None, inputs) + range_checks(result.observations)
    )
    return result


def run(
    routine: Routine,
    model: Expandable,
    observations: Any,
    inputs: Any,
    mask: Any,
    traced: Any = None,
    options: tuple[Any, ...] = (),
    ahead: int = 0,
) -> tuple[Any, Array, Array]:
    """What a routine finds, its log-probability and the status, for arguments as users give them.

    The series gets `ahead` missing steps at its end, which the inputs must cover.
    """
    dtype = float_dtype(model, observations, inputs)
    model, observations = model.as_arrays(dtype), as_float(observations, "observations", dtype)
    expect_series(observations)
    steps = len(observations) + ahead
    because = f"observations has {len(observations)} steps" + f" and the forecast {ahead}" * (ahead > 0)
    inputs, mask = as_inputs(model, inputs, dtype, steps, because), as_mask(mask, observations)
    model.expect_data(steps, observations.shape, None if inputs is None else inputs.shape)
    result = _run(routine, model, observations, inputs, mask, traced, options, ahead)
    refuse_invalid(
        result, result[2], lambda: checks(model, *_series(observations, inputs, mask, ahead), ahead)
    )
    return result  # type: ignore[no-any-return]


def unchecked_log_likelihood(model: Expandable, observations: Array, inputs: Array | None) -> Array:
    """For arguments whose shapes have been checked. It is NaN for an invalid value."""
    return _run(_log_likelihood, model, observations, inputs, None, None, (), 0)[1]  # type: ignore[no-any-return]


def as_inputs(model: Expandable, inputs: Any, dtype: np.dtype, steps: int, because: str) -> Any:
    """The inputs in shape (time, input), or None."""
    expect_no_inputs(model, inputs)
    if inputs is None:
        return None
    inputs = as_float(inputs, "inputs", dtype)
    expect_shape(inputs, "inputs", (steps, *inputs.shape[1:2]), because)
    return inputs if inputs.ndim == 2 else inputs[:, None]


def expect_no_inputs(model: Expandable, inputs: Any) -> None:
    """Raise `ValueError` if there are inputs for a kind of model that never takes any."""
    if inputs is not None and not model.takes_inputs:
        raise ValueError(f"inputs is given, but a {type(model).__name__} takes none")


def checks(
    model: Expandable, observations: Array | None, inputs: Array | None, ahead: int = 0
) -> list[Check]:
    """The conditions on the values of a model and its data, which end in `ahead` steps to forecast."""
    if ahead and observations is not None:
        # Without observations no input counts as padding.
        of_inputs = [] if inputs is None else checks(model, None, inputs)
        return checks(model, observations, inputs) + of_inputs + model.forecast_checks(observations)
    if inputs is None:
        return list(model.checks(observations, None))
    finite = Check(jnp.isfinite(inputs), Status.INVALID_INPUTS, "inputs holds a NaN or infinite value")
    return [finite, *model.checks(observations, jnp.asarray(inputs))]


def _series(observations: Array, inputs: Array | None, mask: Array | None, ahead: int) -> Series:
    observations = as_series(observations, mask)
    if inputs is not None and not ahead:
        # A user may have padded the inputs as well as the observations.
        is_padding = jnp.arange(len(inputs), dtype=jnp.int32) >= length_of(observations)
        inputs = jnp.where(is_padding[:, None] & jnp.isnan(inputs), 0, inputs)
    return Series(jnp.pad(observations, [(0, ahead), (0, 0)], constant_values=jnp.nan), inputs)


def _vetted(
    model: Expandable, observations: Any, inputs: Any, ahead: int = 0
) -> tuple[Array, Expandable, Series]:
    status = first_failure(checks(model, observations, inputs, ahead))
    inputs = None if inputs is None else jnp.where(status == int(Status.SUCCESS), inputs, 0)
    model, observations = stand_ins(status, model, observations)
    return status, model, Series(observations, inputs)


def _blank_unless(condition: Array, tree: Any) -> Any:
    def blanked(leaf: Array) -> Array:
        return jnp.where(condition, leaf, jnp.nan if jnp.issubdtype(leaf.dtype, jnp.floating) else -1)

    return jax.tree.map(blanked, tree)


@partial(jax.jit, static_argnames=("routine", "options", "ahead"))
def _run(
    routine: Routine,
    model: Expandable,
    observations: Array,
    inputs: Any,
    mask: Any,
    traced: Any,
    options: tuple[Any, ...],
    ahead: int,
) -> tuple[Any, Array, Array]:
    status, model, series = _vetted(model, *_series(observations, inputs, mask, ahead), ahead)
    value, found = routine(model, series, traced, *options)
    value = _blank_unless(status == int(Status.SUCCESS), value)
    status = jnp.where(value == -jnp.inf, jnp.int32(Status.IMPOSSIBLE_OBSERVATIONS), status)
    return _blank_unless(status == int(Status.SUCCESS), found), value, status


@partial(jax.jit, static_argnames="steps")
def _sample(key: Array, model: Expandable, inputs: Any, steps: int) -> Sample:
    status, model, series = _vetted(model, None, inputs)
    states, observations = model.simulate(key, steps, series.inputs)
    status = jnp.where(status == int(Status.SUCCESS), first_failure(range_checks(observations)), status)
    states, observations = _blank_unless(status == int(Status.SUCCESS), (states, observations))
    return Sample(states, observations, status)


def _filtered(model: Expandable, series: Series, _: None) -> tuple[Array, Any]:
    return model.filtered(series)


def _smoothed(model: Expandable, series: Series, _: None, pairwise: bool) -> tuple[Array, Any]:
    return model.smoothed(series, pairwise)


def _lagged(model: Expandable, series: Series, _: None, lag: int) -> tuple[Array, Any]:
    if lag == 0:
        return model.filtered(series)
    if lag < len(series.observations) - 1:
        return model.lagged(series, lag)
    value, found = model.smoothed(series, False)
    return value, found[0]


def _log_likelihood(model: Expandable, series: Series, _: None) -> tuple[Array, Any]:
    return model.log_likelihood(series), None


def _best_path(model: Expandable, series: Series, _: None) -> tuple[Array, Any]:
    return model.best_path(series)


def _forecast(model: Expandable, series: Series, _: None, steps: int) -> tuple[Array, Any]:
    return model.forecast(series, steps)


def _drawn_paths(model: Expandable, series: Series, key: Array, draws: int | None) -> tuple[Array, Any]:
    value, paths = model.drawn_paths(series, key, draws or 1)
    return value, paths if draws else jax.tree.map(lambda leaf: leaf[0], paths)
