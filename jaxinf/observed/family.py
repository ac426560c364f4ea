"""What observed models share: a closed form for complete data, and an engine for data with gaps."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.arguments import as_array, as_count
from jaxinf._core.maths import constant_unless, nan_unless
from jaxinf._core.members import in_any_member
from jaxinf._core.status import Status, first_failure, refuse_invalid
from jaxinf.learning import front
from jaxinf.learning.family import Family
from jaxinf.learning.sequences import Group, Sequences, as_sequences
from jaxinf.observed.series import Lags


@dataclasses.dataclass(frozen=True)
class ObservedFamily(Family):
    """`gaps` says whether the data have any. If that is not known, both routes are compiled."""

    gaps: bool | None = None

    @abc.abstractmethod
    def lags(self, model: Any) -> Lags:
        """Of a `prepared` model."""

    @abc.abstractmethod
    def unchecked_log_likelihood(self, model: Any, observations: Array, inputs: Array | None) -> Array:
        """Of one sequence, for a valid model."""

    @abc.abstractmethod
    def ahead(self, model: Any, observations: Array, inputs: Array | None, steps: int) -> Any:
        """The moments or probabilities of the steps after a series, for a valid model."""

    def for_data(self, model: Any, data: Sequences, *, to_the_end: bool = False) -> Self:
        """The family that compiles only the route which these data take. `to_the_end` counts padding too."""
        if any(isinstance(group.observations, jax.core.Tracer) for group in data.groups):
            return self
        lags, gaps = self.lags(self.prepared(model, data, data.dtype_with(model))), False
        for group in data.groups:
            series = np.asarray(group.observations).reshape(*group.observations.shape[:2], -1)
            missing = np.isnan(series)
            if missing.any():
                gaps |= bool(lags.has_gaps(lags.padded(series)))
                gaps |= to_the_end and bool(missing[:, -lags.order :].any())
        return type(self)(gaps)

    def observed_steps(self, model: Any, data: Sequences) -> Array:
        lags = self.lags(model)

        def predicted(series: Array, _: Any) -> Array:
            series = lags.padded(series)
            seen = ~jnp.isnan(lags.from_start(series, series)).all(1)
            return seen[lags.order * lags.conditioned :].sum(dtype=jnp.int32)

        return data.total(lambda group: group.map(predicted))

    def by_route(
        self, has_gaps: Callable[[], Array], closed: Callable[[], Any], engine: Callable[[], Any]
    ) -> Any:
        """`closed()` if there are no gaps, and else `engine()`, which is right for any series."""
        if self.gaps is None:
            return lax.cond(in_any_member(has_gaps()), engine, closed)
        return engine() if self.gaps else closed()

    def log_likelihood(self, model: Any, observations: Array, inputs: Array | None) -> Array:
        arguments = model, observations, inputs
        valid = first_failure(self.checks(*lax.stop_gradient(arguments))) == Status.SUCCESS.value
        return nan_unless(valid, self.unchecked_log_likelihood(*constant_unless(valid, arguments)))


def log_likelihood(family: ObservedFamily, model: Any, observations: Any, inputs: Any, mask: Any) -> Array:
    """The verb, for one series."""
    data = as_sequences(observations, inputs, mask)
    return front.log_likelihood(_suited(family, model, data, observations, mask), model, data)


def forecast(
    family: ObservedFamily, model: Any, observations: Any, steps: int, inputs: Any, mask: Any
) -> tuple[Any, Array, Array]:
    """What the family finds `ahead`, the log-likelihood of the series, and the status."""
    if isinstance(observations, Sequences):
        raise ValueError("observations is a Sequences, but a forecast continues one series")
    steps, data = as_count(steps, "steps"), as_sequences(observations, None, mask)
    length = data.groups[0].observations.shape[1]
    if inputs is not None:
        inputs = as_array(inputs, "inputs")
        if inputs.ndim not in (1, 2) or len(inputs) != length + steps:
            raise ValueError(
                f"inputs has shape {inputs.shape}, but the series has {length} steps and the forecast"
                f" {steps}: expected ({length + steps}, inputs)"
            )
        data = as_sequences(observations, inputs[:length], mask)
    dtype = data.dtype_with(model)
    model = family.prepared(model, data, dtype)
    if length < family.lags(model).order:
        raise ValueError(f"observations has {length} steps: a forecast needs {family.lags(model).order}")
    family = _suited(family, model, data, observations, mask, to_the_end=True)
    inputs = None if inputs is None else inputs.astype(dtype).reshape(len(inputs), -1)
    group = data.by_coordinate(dtype).groups[0]
    result = _forecast(family, steps, model, group, inputs)
    refuse_invalid(result, result[-1], lambda: _forecast_checks(family, model, group.observations[0], inputs))
    return result


def _suited(
    family: ObservedFamily, model: Any, data: Sequences, given: Any, mask: Any, **options: bool
) -> Any:
    # Integers hold no NaN, even if they are traced.
    if mask is None and isinstance(given, jax.Array) and jnp.issubdtype(given.dtype, jnp.integer):
        return type(family)(False)
    return family.for_data(model, data, **options)


def _forecast_checks(family: ObservedFamily, model: Any, observations: Array, inputs: Array | None) -> Any:
    # Unlike padding, the steps ahead need their inputs and a start, so they count as observed.
    length, lags = len(observations), family.lags(model)
    checks = family.checks(model, observations, None if inputs is None else inputs[:length])
    checks += [
        check._replace(holds=lags.start(observations) < length) for check in lags.start_checks(observations)
    ]
    if inputs is None:
        return checks
    extended = jnp.pad(observations, ((0, len(inputs) - length), (0, 0)))
    return checks + family.checks(model, extended, inputs)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forecast(family: ObservedFamily, steps: int, model: Any, group: Group, inputs: Any) -> tuple[Any, ...]:
    arguments = model, group.observations[0], inputs
    status = first_failure(_forecast_checks(family, *lax.stop_gradient(arguments)))
    valid = status == Status.SUCCESS.value
    model, observations, inputs = constant_unless(valid, arguments)
    past = None if inputs is None else inputs[: len(observations)]
    value = nan_unless(valid, family.unchecked_log_likelihood(model, observations, past))
    found = family.ahead(model, observations, inputs, steps)
    finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(found)]).all()
    status = jnp.where(valid & ~finite, Status.OVERFLOW.value, status)
    status = jnp.where(value == -jnp.inf, Status.IMPOSSIBLE_OBSERVATIONS.value, status)
    return nan_unless(status == Status.SUCCESS.value, found), value, status
