"""The switching autoregression: for each state, a linear regression on the values before."""

import dataclasses
from collections.abc import Mapping
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.arguments import as_float, expect_input_count, expect_shape, reshaped
from jaxinf._core.maths import divide_or_zero, einsum
from jaxinf._core.members import rarely
from jaxinf._core.records import record
from jaxinf._core.status import Check, Status
from jaxinf.emissions import Evidence, LinearRegression
from jaxinf.emissions.linear_regression import (
    as_covs,
    as_matrices,
    origin_of,
    regression_checks,
    regression_patterns,
)
from jaxinf.emissions.regression import joined
from jaxinf.emissions.rules import Rules
from jaxinf.families.driven import driven
from jaxinf.families.expandable import Series
from jaxinf.families.input_output import DrivenChain
from jaxinf.hmm import derivatives
from jaxinf.hmm.chain import length_of
from jaxinf.hmm.inference import mixed_moments
from jaxinf.learning.patterns import Pattern, Patterns
from jaxinf.learning.priors import InverseWishart, NormalInverseWishart, Prior
from jaxinf.learning.regression import side_by_side
from jaxinf.learning.sequences import Sequences

_SLOPES = "coefficients", "input_matrices"  # in the order of the regressors


@record
class AutoregressiveHMM(DrivenChain):
    """In state k, y[t] = Σᵢ coefficients[k, i] y[t − 1 − i] + biases[k] + input_matrices[k] u[t] + noise.

    The likelihood conditions on the first `order` steps, and on each step whose lags are not all observed.

    Args:
        initial: shape (states,), the distribution of the state at step 0; or, with a matrix, `Stationary()`.
        transition: a matrix, a `LogisticTransition` or a `CustomTransition`.
        coefficients: shape (states, order, size, size).
        covs: of the noise, positive definite, of shape (states, size, size).
        biases: shape (states, size). None leaves them out, also from a fit.
        input_matrices: shape (states, size, inputs), or None.
        first_values: shape (order, size), the steps with which `sample` begins. By default they are zero.

    Axes of length one may be left out.

    >>> import jaxinf as ji
    >>> model = ji.AutoregressiveHMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], [1.0, -1.0], covs=[0.1, 0.1])
    >>> ji.decode(model, [2.0, 2.1, 1.9, -2.0, 2.2]).states.tolist()
    [0, 0, 0, 1, 1]

    Reference: H.-M. Krolzig, Markov-Switching Vector Autoregressions, 1997.
    """

    initial: Any
    transition: Any
    coefficients: Any
    covs: Any
    biases: Any = None
    input_matrices: Any = None
    first_values: Any = None

    def _fields(self, *names: str) -> dict[str, Array]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def as_arrays(self, dtype: np.dtype) -> "AutoregressiveHMM":
        model = AutoregressiveHMM(*self._chain_arrays(dtype), None, as_covs(self.covs, "covs", dtype))
        covs, states, size = model.covs, model._states, model.covs.shape[1]
        expect_shape(covs, "covs", (states, size, size), f"the model has {states} states")
        because = f"covs has shape {covs.shape}"
        order = max(as_float(self.coefficients, "coefficients", dtype).size // covs.size, 1)
        shapes = {"coefficients": (states, order, size, size), "biases": (states, size)}
        shapes["first_values"] = order, size
        arrays = {
            name: reshaped(as_float(value, name, dtype), name, shapes[name], because)
            for name, value in self._fields(*shapes).items()
        }
        if self.input_matrices is not None:
            arrays["input_matrices"] = as_matrices(self.input_matrices, "input_matrices", covs, because)
        return dataclasses.replace(model, **arrays)

    def expect_data(
        self, steps: int, observations: tuple[int, ...] | None, inputs: tuple[int, ...] | None
    ) -> None:
        self._expect_drive(inputs)
        if self.input_matrices is not None:
            expect_input_count(inputs, self.input_matrices.shape[2], "input_matrices")
        elif inputs is not None and not driven(self.transition).varies:
            raise ValueError("inputs is given, but the model has no input_matrices and no driven transition")
        size = self.covs.shape[1]
        if observations is not None and (len(observations) > 1 or size > 1):
            because = f"covs has size {size}"
            expect_shape(np.broadcast_to(0, observations), "observations", (observations[0], size), because)

    def checks(self, observations: Array | None, inputs: Array | None) -> list[Check]:
        found = self._chain_checks(observations, inputs) + regression_checks(
            self._fields(*_SLOPES, "biases", "covs", "first_values")
        )
        if observations is None:
            return found
        order, status = self.coefficients.shape[1], Status.INVALID_OBSERVATIONS
        is_short = (~jnp.isnan(observations).all(1)).sum() <= order
        return [
            *found,
            Check(~jnp.isinf(observations), status, "observations holds an infinite value; NaN marks a gap"),
            Check(
                is_short | self._is_predicted(observations).any(),
                status,
                f"observations has no step after {order} complete ones, so there is nothing to explain",
            ),
        ]

    def state_parameters(self) -> Any:
        return self._fields(*_SLOPES, "biases", "covs")

    def forecast_checks(self, observations: Array) -> list[Check]:
        order = self.coefficients.shape[1]
        message = (
            f"a forecast starts from the last {order} steps up to the last observation, which have a gap"
        )
        return [Check(~jnp.isnan(self._last_values(observations)), Status.INVALID_OBSERVATIONS, message)]

    def _lags(self, observations: Array) -> Float[Array, "time lag"]:
        """The values before each step, newest first."""
        return jnp.concatenate(self._delayed(observations, jnp.nan, 0), 1)

    def _delayed(self, values: Array, fill: Any, axis: int) -> list[Array]:
        """The values one step before each, then two, and so on up to the order."""
        order, steps = self.coefficients.shape[1], values.shape[axis]
        widths = [(order * (i == axis), 0) for i in range(values.ndim)]
        padded = jnp.pad(values, widths, constant_values=fill)
        return [lax.slice_in_dim(padded, i, i + steps, axis=axis) for i in reversed(range(order))]

    def _is_predicted(self, observations: Array) -> Array:
        seen = ~jnp.isnan(observations)
        return reduce(jnp.logical_and, self._delayed(seen.all(1), False, 0), seen.any(1))

    def _last_values(self, observations: Array) -> Float[Array, " lag"]:
        """The lags of the step after the last observation, in a series that goes on beyond it."""
        return self._lags(observations)[length_of(observations)]

    def _regressors(self, lags: Array, inputs: Any) -> Array:
        return lags if self.input_matrices is None else jnp.concatenate([lags, inputs], -1)

    def _rows(self, series: Series) -> Array:
        observations, inputs = series
        targets = jnp.where(self._is_predicted(observations)[:, None], observations, jnp.nan)
        return joined(targets, self._regressors(self._lags(observations), inputs))

    def _evidence(self, series: Series) -> Evidence:
        # Building the rows would take longer than all the arithmetic, so the lags stay views of one series.
        (observations, inputs), emission = series, self._emission()
        missing, is_predicted = jnp.isnan(observations), self._is_predicted(observations)[:, None]
        level = origin_of(observations)
        values = jnp.where(missing, 0, observations - level[None]).T
        blocks = [values, *self._delayed(values, 0, 1)]
        origins = [level] * len(blocks)
        if inputs is not None and self.input_matrices is not None:
            origins.append(origin_of(jnp.where(is_predicted, inputs, jnp.nan)))
            blocks.append(jnp.where(is_predicted, inputs - origins[-1][None], 0).T)
        log = jnp.where(is_predicted, emission.log_densities(blocks, jnp.concatenate(origins)), 0)
        return emission.with_partial_steps(log, missing & is_predicted, lambda: self._rows(series))

    def _emission(self) -> LinearRegression:
        parts = [_by_row(name, part) for name, part in self._fields(*_SLOPES).items()]
        return LinearRegression(jnp.concatenate(parts, 2), self.biases, self.covs)

    def _emission_rules(self, rules: Rules) -> Rules:
        own = {name: rules.patterns[name] for name in self._fields(*_SLOPES)}
        blocks = [
            Pattern(p.kind, _by_row(name, p.labels), _by_row(name, p.scales)) for name, p in own.items()
        ]
        patterns = Patterns({name: rules.patterns[name] for name in self._fields("biases", "covs")})
        patterns["weights"] = side_by_side(blocks, *self.covs.shape[:2])
        priors = {name: prior for name, prior in rules.priors.items() if name == "covs"}
        if (joint := rules.priors.get("coefficients")) is not None:
            if priors:
                raise ValueError("prior names both 'covs' and 'coefficients', which covers it")
            order = np.argsort(self._prior_order())
            strength = joint.strength[:, order][..., order]
            priors[""] = dataclasses.replace(joint, mean=joint.mean[..., order], strength=strength)
        return Rules(patterns, priors)

    def _prior_order(self) -> np.ndarray:
        """The regressors as a prior has them, which as for a `VAR` is with the bias before the inputs."""
        n, order = self.coefficients[0, :, 0].size, np.arange(self._emission().matrix().shape[2])
        return np.concatenate([order[:n], np.roll(order[n:], int(self.biases is not None))])

    def _with(self, initial: Any, transition: Any, emission: Any) -> "AutoregressiveHMM":
        states, order, size, _ = self.coefficients.shape
        lagged, of_inputs = jnp.split(emission.weights, [order * size], 2)
        return AutoregressiveHMM(
            initial,
            transition,
            lagged.reshape(states, size, order, size).swapaxes(1, 2),
            emission.covs,
            emission.biases,
            None if self.input_matrices is None else of_inputs,
            self.first_values,
        )

    def simulate(self, key: Array, steps: int, inputs: Any) -> tuple[Array, Array]:
        (chain_key, key), emission = jax.random.split(key), self._emission()
        states, (order, size) = self._walk(chain_key, steps, inputs), self.coefficients.shape[1:3]
        first = jnp.zeros((order, size), self.covs.dtype) if self.first_values is None else self.first_values

        def advance(lags: Array, step: tuple[Array, Array, Any]) -> tuple[Array, Array]:
            state, noise, inputs = step
            value = emission.moments_at(self._regressors(lags, inputs))[0][state] + noise
            return jnp.concatenate([value, lags[:-size]]), value

        later = jax.tree.map(lambda leaf: leaf[order:], (states, emission.noise(key, states), inputs))
        return states, jnp.concatenate([first, lax.scan(advance, first[::-1].ravel(), later)[1]])[:steps]

    def forecast(self, series: Series, steps: int) -> tuple[Array, tuple[Any, Any, Any]]:
        # Given a state, the next one says nothing more of the values so far. So the mean and the covariance
        # of the lags in each state follow exactly from those of the step before (Krolzig, chapter 4).
        chain, (states, order, size, _) = self.chain(series), self.coefficients.shape
        value, probs = derivatives.filtered(chain)
        probs, last = jnp.where(jnp.isfinite(value), probs, 0), self._last_values(series.observations)
        last, n, emission = jnp.where(jnp.isnan(last), 0, last), order * size, self._emission()
        # Values are measured from the last one, so that a high level does not round their spread away.
        level = lax.stop_gradient(last[:size])
        origin = jnp.tile(level, order)
        shift = jnp.broadcast_to(jnp.eye(n - size, n, dtype=last.dtype), (states, n - size, n))
        companions, older = jnp.concatenate([emission.weights[..., :n], shift], 1), (0, n - size)

        def advance(moments: tuple[Array, Array], t: Array) -> tuple[Array, Array]:
            inputs: Any = jax.tree.map(lambda leaf: leaf[t], series.inputs)
            moves = driven(self.transition)
            joint = probs[t - 1][:, None] * (moves.at(inputs[None])[0] if moves.varies else self.transition)
            means, covs = mixed_moments(divide_or_zero(joint, joint.sum(0, keepdims=True)).T, *moments)
            drifts = emission.offsets(jnp.concatenate([level, self._regressors(origin, inputs)]))
            means = einsum("kia,ka->ki", companions, means) + jnp.pad(drifts, ((0, 0), older))
            covs = einsum("kia,kab,kjb->kij", companions, covs, companions)
            return means, (covs + covs.mT) / 2 + jnp.pad(self.covs, ((0, 0), older, older))

        def step(moments: tuple[Array, Array], t: Array) -> tuple[Any, tuple[Array, Array]]:
            means, covs = moments = rarely(t >= chain.length, lambda: advance(moments, t), moments)
            return moments, (means[:, :size], covs[:, :size, :size])

        known = jnp.tile((last - origin)[None], (states, 1)), jnp.zeros((states, n, n), last.dtype)
        found = jax.tree.map(lambda leaf: leaf[-steps:], lax.scan(step, known, chain.times)[1])
        mean, cov = jax.vmap(mixed_moments)(probs[-steps:, None], *found)
        return value, (probs[-steps:], mean[:, 0] + level[None], cov[:, 0])

    def observed_steps(self, data: Sequences) -> Array:
        if data.longest <= (order := self.coefficients.shape[1]):
            raise ValueError(
                f"observations has at most {data.longest} steps, which the order of {order} takes as lags:"
                " there is nothing to fit"
            )
        return super().observed_steps(data)

    def patterns(self) -> Patterns:
        return Patterns(
            self._chain_patterns() | regression_patterns(self._fields(*_SLOPES, "biases", "covs"))
        )

    def prior_kinds(self) -> Mapping[str, type[Prior]]:
        return self._chain_priors() | {"coefficients": NormalInverseWishart, "covs": InverseWishart}

    def described(self, name: str) -> Any:
        if name != "coefficients":
            return super().described(name)
        return self._emission().matrix()[..., self._prior_order()], self.covs


def _by_row(name: str, array: Any) -> Any:
    """One of `_SLOPES` in the shape (state, size, regressor)."""
    array = array.swapaxes(1, 2) if name == "coefficients" else array
    return array.reshape(*array.shape[:2], -1)
