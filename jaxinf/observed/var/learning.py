"""The autoregression as a family to fit."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core import lapack
from jaxinf._core.arguments import expect_shape
from jaxinf._core.maths import divide_or_zero, einsum, select
from jaxinf._core.starts import Stationary
from jaxinf._core.status import Check, Status
from jaxinf.gaussian import Gaussian
from jaxinf.kalman.model import data_checks
from jaxinf.learning import regression
from jaxinf.learning.family import Problem, Step
from jaxinf.learning.gaussian_step import fitted_gaussian
from jaxinf.learning.moments import Moments
from jaxinf.learning.patterns import FIXED, Kind, Pattern, Patterns
from jaxinf.learning.priors import InverseWishart, NormalInverseWishart, Prior
from jaxinf.learning.sequences import Sequences
from jaxinf.linalg.factor import rounding_level
from jaxinf.linalg.matrix import diagonal, outer
from jaxinf.observed.family import ObservedFamily
from jaxinf.observed.series import Lags
from jaxinf.observed.var import inference
from jaxinf.observed.var.model import VAR, as_model, checks, lags_of, side_by_side, weights_of, with_weights

WEIGHTS = "coefficients", "bias", "input_matrix"
FAR = 1 / 2  # of the noise


class VARFamily(ObservedFamily):
    """See `Family`."""

    def lags(self, model: VAR) -> Lags:
        return lags_of(model)

    def prepared(self, model: VAR, data: Sequences, dtype: np.dtype) -> VAR:
        observations, inputs = jax.tree.map(lambda leaf: np.broadcast_to(0, leaf.shape[1:]), data.groups[0])
        model = as_model(model, None if inputs is None else inputs[0].size, dtype)
        size = len(model.cov)
        if observations.ndim > 1 or size > 1:
            expect_shape(observations, "observations", (len(observations), size), f"cov has size {size}")
        return model

    def patterns(self, model: VAR) -> Patterns:
        kinds = dict.fromkeys(WEIGHTS, Kind.REAL) | {"cov": Kind.COVARIANCE}
        fields = {name: getattr(model, name) for name in kinds}
        return Patterns(
            {name: Pattern.free(kinds[name], p.shape) for name, p in fields.items() if p is not None}
        )

    def prior_kinds(self, model: VAR) -> Mapping[str, type[Prior]]:
        return {"coefficients": NormalInverseWishart, "cov": InverseWishart}

    def described(self, model: VAR, name: str, prior: Prior) -> Any:
        return model.cov if name == "cov" else (weights_of(model), model.cov)

    def expect_fittable(self, problem: Problem) -> None:
        if len(problem.priors) > 1:
            raise ValueError("prior names both 'cov' and 'coefficients', which covers it")
        order = len(problem.model.coefficients)
        if problem.model.initial is None and all(
            g.observations.shape[1] <= order for g in problem.data.groups
        ):
            raise ValueError(f"observations has no step after the first {order}, which are conditioned on")

    def checks(self, model: VAR, observations: Array, inputs: Array | None) -> list[Check]:
        lags = lags_of(model)
        series, definite = lags.padded(observations), jnp.isfinite(lapack.cholesky(model.cov)).all()
        if inputs is not None:
            used = inference.used_inputs(model, series, len(series))[: len(inputs)]
            inputs = jnp.where(used[:, None], inputs, 0)
        return [
            *checks(model),
            Check(definite, Status.INVALID_TRANSITION, "cov is singular, so the series has no density"),
            *data_checks(observations, inputs),
            *lags.start_checks(series),
        ]

    def _centred(self, model: VAR, observations: Array, inputs: Array | None) -> inference.Centred:
        lags = lags_of(model)
        return inference.centred(
            model, lags.padded(observations), None if inputs is None else lags.padded(inputs)
        )

    def _routed(self, problem: inference.Centred, closed: Any, engine: Any) -> Any:
        model, series, inputs, _ = problem
        return self.by_route(
            lambda: lags_of(model).has_gaps(series),
            lambda: closed(model, series, inputs),
            lambda: engine(model, series, inputs),
        )

    def unchecked_log_likelihood(self, model: VAR, observations: Array, inputs: Array | None) -> Array:
        problem = self._centred(model, observations, inputs)
        return self._routed(problem, inference.closed_log_likelihood, inference.filtered_log_likelihood)

    def ahead(self, model: VAR, observations: Array, inputs: Array | None, steps: int) -> tuple[Array, Array]:
        model, series, inputs, origin = inference.centred(model, observations, inputs)
        past, future = (None, None) if inputs is None else (inputs[:-steps], inputs[-steps:])
        window = series[-len(model.coefficients) :][::-1].ravel()
        state = self.by_route(
            lambda: jnp.isnan(window).any(),
            lambda: Gaussian(window, jnp.zeros((len(window), len(window)), window.dtype)),
            lambda: inference.last_state(model, series, past),
        )
        found = inference.values_ahead(model, state, future, steps)
        return found.mean + origin[None, : len(model.cov)], found.cov

    def statistics(self, model: VAR, observations: Array, inputs: Array | None) -> tuple[Array, Moments]:
        """The log-likelihood of one sequence, and the moments of the model's regressors and residuals."""
        problem = self._centred(model, observations, inputs)
        routes = inference.closed_statistics, inference.smoothed_statistics
        value, (weight, mean, scatter) = self._routed(problem, *routes)
        mean += jnp.pad(problem.origin, (0, len(model.cov)))
        kept = np.arange(len(mean))
        if model.bias is None:
            kept = np.delete(kept, model.coefficients[..., 0].size)
        return value, Moments(weight, mean[kept], scatter[np.ix_(kept, kept)])

    def has_em(self, problem: Problem) -> bool:
        return True

    def em_step(self, problem: Problem, model: VAR) -> Step:
        value, moments = problem.data.total(
            lambda group: group.map(lambda *one: self.statistics(model, *one))
        )
        weights, cov = _maximized(problem, model, moments, problem.patterns)
        if isinstance(model.initial, Stationary):
            # While the level or the scale is far off, the start's gradient would swamp the other steps.
            held = Pattern(Kind.REAL, np.full(model.coefficients.shape, FIXED))
            level = _maximized(problem, model, moments, Patterns(problem.patterns, coefficients=held))
            weights, cov = select(_moves(moments, model, *level, FAR), level, (weights, cov))
        cov, collapsed = _held_from_zero(cov, moments, problem.patterns["cov"])
        # Steps of the size of rounding would keep a closed form going for eight passes.
        moves = _moves(moments, model, weights, cov, rounding_level(cov.dtype))
        fitted = select(moves, with_weights(model, weights, cov), model)
        return Step(value + problem.log_prior(model), fitted, collapsed=collapsed)


def _maximized(problem: Problem, model: VAR, moments: Moments, patterns: Patterns) -> tuple[Array, Array]:
    """The weights and the covariance after an M-step. The kernels take a batch of one."""
    lagged, *others = (patterns[name] for name in WEIGHTS if name in patterns)
    lagged, of_cov = Pattern(lagged.kind, *map(side_by_side, (lagged.labels, lagged.scales))), patterns["cov"]
    of_weights = regression.side_by_side([lagged, *others], 1, len(model.cov))
    arguments = moments, (weights_of(model), model.cov), next(iter(problem.priors.values()), None)
    moments, current, prior = jax.tree.map(lambda leaf: leaf[None], arguments)
    of_cov = Pattern(of_cov.kind, of_cov.labels[None], of_cov.scales[None])
    weights, cov = fitted_gaussian(moments, current, (of_weights, of_cov), prior)
    return weights[0], cov[0]


def _resolution(moments: Moments, size: int) -> Array:
    """The square of the rounding error in each coordinate of the data."""
    squares = divide_or_zero(diagonal(moments.scatter)[:size], moments.weight)
    eps = jnp.finfo(squares.dtype).eps
    return eps**2 * squares + (eps * moments.mean[:size]) ** 2


def _held_from_zero(cov: Array, moments: Moments, pattern: Pattern) -> tuple[Array, Array]:
    """The covariance, kept above the rounding of the data and of the step, and whether it had to be."""
    if pattern.is_fixed:
        return cov, jnp.zeros(len(cov), bool)
    size, limits = len(cov), jnp.finfo(cov.dtype)
    before = divide_or_zero(diagonal(moments.squares())[-size:], moments.weight)
    floor = 16 * size * limits.eps * before + _resolution(moments, size) + limits.tiny / limits.eps
    floor = jnp.where(pattern.learnt.diagonal(), floor, 0)
    sound = jnp.isfinite(lapack.cholesky(cov - jnp.diag(floor))).all()
    raised = pattern.imposed(cov + jnp.diag(floor + jnp.maximum(-diagonal(cov), 0)))
    return jnp.where(sound, cov, raised), jnp.broadcast_to(~sound, (size,))


def _moves(moments: Moments, model: VAR, weights: Array, cov: Array, share: float) -> Array:
    """Whether a step changes the predictions or the covariance by more than this share of the noise."""
    change, count, variances = weights - weights_of(model), weights.shape[1], diagonal(model.cov)
    spread = einsum("ia,ab,ib->i", change, moments.scatter[:count, :count], change)
    shift = einsum("ia,a->i", change, moments.mean[:count])
    still = (spread <= share**2 * variances * moments.weight).all()
    still &= (shift**2 <= share**2 * variances + _resolution(moments, len(cov))).all()
    return ~(still & (abs(cov - model.cov) <= share * outer(*[jnp.sqrt(variances)] * 2)).all())


FAMILY = VARFamily()
