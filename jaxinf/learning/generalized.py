"""The M-step of generalised linear models: Newton's method on a batch of weighted regressions."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.maths import divide_or_zero, einsum
from jaxinf._core.status import Check, Status
from jaxinf.learning.patterns import FIXED, Kind, Pattern, Patterns
from jaxinf.learning.regression import constrained_minimum, side_by_side

_MOST_TRIALS = 25
# The next E-step changes the function, so it is not worth climbing once a step promises so little more.
_LAST_SHARE = 1e-2
# Of a linear predictor after a step has failed. Where the link is saturated, Newton's steps are huge.
_SAFE_CHANGE = 8.0


class Terms(NamedTuple):
    """Weighted log-likelihoods, their derivatives in the linear predictors, and minus the second ones."""

    value: Float[Array, "batch row"]
    slope: Float[Array, "batch output row"]
    curvature: Float[Array, "batch output output row"]


def softmax_terms(logits: Float[Array, "batch output row"], counts: Array) -> Terms:
    """The terms of expected counts of each output. A logit of -inf has none."""
    log = jax.nn.log_softmax(logits, 1)
    probs, totals = jnp.exp(log), counts.sum(1, keepdims=True)
    identity = np.eye(logits.shape[1], dtype=logits.dtype)[None, :, :, None]
    return Terms(
        jnp.where(counts > 0, counts * log, 0).sum(1),
        counts - totals * probs,
        (totals * probs)[:, :, None] * (identity - probs[:, None]),
    )


class _Search(NamedTuple):
    point: Array  # the change so far, with the intercept at the centre of the inputs
    value: Array
    step: Array  # the next to try
    promise: Array
    trials: Array


def fitted_generalized(
    terms: Callable[[Array], Terms],
    inputs: Float[Array, "row input"],
    weights: Float[Array, "batch row"],
    current: Float[Array, "batch output regressor"],
    pattern: Pattern,
) -> Array:
    """Coefficients, the last of which is an intercept, at which the concave `terms` are no lower.

    The weights are those within the terms. An intercept of -inf stays, and separable data end at the finite
    coefficients beyond which the gain is lost to rounding.
    """
    if pattern.is_fixed:
        return current
    eps, totals = jnp.finfo(current.dtype).eps, weights.sum(1)
    # Measured from one of its own values, a constant input is exactly zero and not a rounding error to fit.
    anchor, has_weight = jnp.asarray(inputs)[weights.argmax(1)], weights[:, None] > 0
    offsets = jnp.where(has_weight, inputs.T[None] - anchor[:, :, None], 0)
    mean = divide_or_zero(einsum("kt,kut->ku", weights, offsets), totals[:, None])
    centre, centred = anchor + mean, jnp.where(has_weight, offsets - mean[:, :, None], 0)
    design = jnp.concatenate([centred, jnp.ones_like(weights[:, None])], 1)
    # An intercept that is not free cannot absorb the centre, so its row is solved for in the raw inputs.
    shift = jnp.pad(centre, ((0, 0), (0, 1)))[:, None]
    is_free, identity = pattern.alone[..., -1:], np.eye(current.shape[2], dtype=current.dtype)
    basis = identity[None, None] + jnp.where(is_free, 0, shift)[..., None] * identity[-1][None, None, None]
    diagonal = np.eye(current.shape[1], dtype=current.dtype)[None, :, :, None]

    def predicted(coefficients: Array) -> Array:
        return (coefficients[..., None] * design[:, None]).sum(2)

    def joined(values: Array) -> Array:
        return values if pattern.is_untied else jnp.broadcast_to(values.sum(), values.shape)

    start = predicted(current.at[..., -1].add((current[..., :-1] * centre[:, None]).sum(2)))

    def tried(search: _Search) -> _Search:
        point = search.point + search.step
        value, slope, curvature = terms(start + predicted(einsum("kia,kiac->kic", point, basis)))
        value, curvature = joined(value.sum(1)), curvature + eps * abs(slope)[:, None] * diagonal
        slope = einsum("kiac,kic->kia", basis, einsum("kit,kct->kic", slope, design))
        hessian = einsum("kijct,kdt->kijcd", curvature[:, :, :, None] * design[:, None, None], design)
        step = constrained_minimum(einsum("kiac,kijcd,kjbd->kiajb", basis, hessian, basis), slope, pattern)
        step = jnp.where(current[..., -1:] > -jnp.inf, step, 0)
        promise = joined((slope * step).sum((1, 2)))
        gains = (value >= search.value - 4 * eps * abs(search.value)) & jnp.isfinite(value + promise)

        reach = abs(einsum("kia,kiac->kic", search.step, basis)) * abs(design).max(2)[:, None]
        share = jnp.minimum(divide_or_zero(_SAFE_CHANGE, joined(reach.sum(2).max(1))), 0.25)
        return _Search(
            jnp.where(gains[:, None, None], point, search.point),
            jnp.where(gains, value, search.value),
            jnp.where(gains[:, None, None], step, share[:, None, None] * search.step),
            jnp.where(gains, promise, share * search.promise),
            search.trials + 1,
        )

    first = joined(terms(start).value.sum(1))

    def promises(search: _Search) -> Array:
        least = jnp.maximum(eps * joined(totals), _LAST_SHARE * (search.value - first))
        # The first trial only finds a step, and the second takes it however small it is.
        return (search.trials < 2) | ((search.trials < _MOST_TRIALS) & (search.promise > least).any())

    zeros = jnp.zeros_like(current)
    search = _Search(zeros, jnp.full_like(first, -jnp.inf), zeros, jnp.zeros_like(first), jnp.int32(0))
    change = lax.while_loop(promises, tried, search).point
    return current + change.at[..., -1].add(-jnp.where(is_free, change * shift, 0).sum(2))


def linear_predictors(weights: Array, biases: Array, inputs: Array) -> Float[Array, "state output row"]:
    """With time last, where a CPU can vectorise over it."""
    return (weights[..., None] * inputs.T[None, None]).sum(2) + biases[..., None]


def logit_checks(weights: Array, biases: Array, name: str, status: Status) -> list[Check]:
    """The conditions on the parameters of a softmax for each state."""
    return [
        Check(jnp.isfinite(weights), status, f"{name}.weights holds a NaN or infinite value"),
        Check(biases < jnp.inf, status, f"{name}.biases holds NaN or +inf"),
        Check((biases > -jnp.inf).any(1), status, f"a row of {name}.biases is all -inf"),
    ]


def logit_patterns(weights: Array, biases: Array) -> Patterns:
    """All is learnt but what is forbidden, as far as that is known, and each state's first other output."""
    is_known = not isinstance(biases, jax.core.Tracer)
    learnt = np.asarray(biases) != -np.inf if is_known else np.ones(biases.shape, bool)
    learnt &= learnt.cumsum(1) > 1

    def pattern(shape: tuple[int, ...], learnt: np.ndarray) -> Pattern:
        return Pattern(Kind.REAL, np.where(learnt, Pattern.free(Kind.REAL, shape).labels, FIXED))

    return Patterns(weights=pattern(weights.shape, learnt[..., None]), biases=pattern(biases.shape, learnt))


def fitted_logits(
    weights: Array, biases: Array, counts: Float[Array, "state output row"], inputs: Array, patterns: Patterns
) -> tuple[Array, Array]:
    """The M-step of a softmax for each state."""
    fitted = fitted_generalized(
        lambda logits: softmax_terms(logits, counts),
        inputs,
        counts.sum(1),
        jnp.concatenate([weights, biases[..., None]], 2),
        side_by_side([patterns["weights"], patterns["biases"]], *biases.shape),
    )
    return fitted[..., :-1], fitted[..., -1]
