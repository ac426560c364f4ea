"""The E-step of a linear-Gaussian model: for each part, the moments of its regressors z and its noise e.

The noise is a difference of smoothed states, which is quick but fails in some cases: where noise is far
smaller than the state's uncertainty, singular, or seen in part, and where the start depends on the
transition. Its moments then come from the score. With G the gradient in Q, Σ E[e eᵀ] = n Q + 2 Q G Q
(Koopman, 1993).
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.maths import einsum, matmul, select, sqrt_or_zero
from jaxinf._core.members import rarely
from jaxinf._core.parallel import Order
from jaxinf.gaussian import Gaussian
from jaxinf.kalman import inference
from jaxinf.kalman.learning_regressions import (
    first_steps,
    regression_of,
    regressions,
    regressors_of,
    steps_of,
)
from jaxinf.kalman.model import LinearGaussianSSM, is_varying
from jaxinf.kalman.sums import Sums, sums_of
from jaxinf.learning.family import Problem
from jaxinf.learning.moments import Moments
from jaxinf.learning.names import part
from jaxinf.learning.regression import inverse_root
from jaxinf.learning.residual_moments import residual_moments
from jaxinf.learning.sequences import Group, Sequences

Widened = Callable[..., Any]
ROUNDING_MARGIN = 32


def expectations(
    problem: Problem, model: Any, widened: Widened | None = None, order: Order = None
) -> tuple[Array, dict[str, Moments]]:
    """The log-likelihood, and the moments of (z, e) for each of the `regressions`.

    Inference runs on `widened(model, observations, inputs)`, which may add noise or sensors.
    """
    is_plain = widened is None and isinstance(model.initial, Gaussian)
    is_plain &= not any(map(is_varying, jax.tree.leaves(model, is_leaf=is_varying)))

    def widen(model: Any, *sequence: Any) -> tuple[Any, ...]:
        model, observations, inputs = (model, *sequence) if widened is None else widened(model, *sequence)
        return first_steps(model, len(observations)), observations, inputs

    # With fixed matrices the states are no regressors, and the score alone will do. But its sums are not
    # centred, and an initial covariance is often far from its next value.
    learnt = [name for name, pattern in problem.patterns.items() if not pattern.is_fixed]
    smooths = any(name.endswith(".matrix") for name in learnt) or (is_plain and "initial.cov" in learnt)

    def smoothed(data: Sequences, model: Any) -> Any:
        return data.total(lambda group: _smoothed(model, group, widen, smooths, is_plain, order))

    def score_of(data: Sequences, model: Any) -> tuple[Array, Any]:
        def log_likelihood(model: LinearGaussianSSM, *sequence: Any) -> Array:
            model, observations, inputs = widen(model, *sequence)
            return inference.log_likelihood(model, observations, inputs=inputs, method=order)

        def total(model: LinearGaussianSSM) -> Array:
            return data.total(lambda group: group.map(lambda *one: log_likelihood(model, *one)))

        return jax.value_and_grad(total)(model)

    def by_score(moments: dict[str, Moments], value: Array, score: Any) -> tuple[Array, dict[str, Moments]]:
        return value, {name: _with_noise_from(score, model, name, found) for name, found in moments.items()}

    def partial_gaps(data: Sequences) -> Array:
        gaps = [jnp.isnan(group.observations) for group in data.groups]
        found = jnp.stack([(missing.any(2) & ~missing.all(2)).any() for missing in gaps]).any()
        return found.astype(data.groups[0].observations.dtype)

    if not (smooths and is_plain):
        moments, scored = problem.data.added(lambda *own: (smoothed(*own)[1], score_of(*own)), model)
        return by_score(moments, *scored)
    ((value, sizes), moments), gaps = problem.data.added(
        lambda *own: (smoothed(*own), partial_gaps(own[0])), model
    )
    doubts = dict.fromkeys(moments, jnp.bool(False))
    for name, found in moments.items():
        if not all(pattern.is_fixed for pattern in problem.patterns.under(name).values()):
            doubts[name] = ~_keeps_digits(regression_of(model, name), found, sizes[name])
    doubts["emission"] |= gaps > 0
    is_doubtful = jnp.stack(list(doubts.values())).any()
    value, scored = rarely(
        is_doubtful, lambda: by_score(moments, *problem.data.added(score_of, model)), (value, moments)
    )
    return value, {name: select(doubts[name], scored[name], found) for name, found in moments.items()}


def _smoothed(
    model: Any, group: Group, widened: Widened, smooths: bool, with_noise: bool, order: Order
) -> tuple[Any, Any]:
    """The moments of z, and if asked of e, with the log-likelihood and the squares that cancel in e."""

    def infer(own: Array, inputs: Any) -> tuple[Array, Array, Sums]:
        wide, observations, inputs = widened(model, own, inputs)
        if with_noise:
            return inference.smoothed_sums(wide, observations, inputs, order)
        found = inference.smooth(wide, observations, inputs=inputs, method=order)
        # A coordinate that a diffuse start leaves undetermined has an infinite variance, and tells nothing.
        covs = jnp.where(found.cov < jnp.inf, found.cov, 0)[: len(own)]
        return (
            found.log_likelihood,
            found.mean,
            sums_of(covs, found.lag_one_cov[: len(own) - 1], ~jnp.isnan(own)),
        )

    count, steps, _ = group.observations.shape
    n = jax.tree.leaves(model.transition.matrix)[0].shape[-1]
    values, states, sums = None, jnp.zeros((count, steps, n), group.observations.dtype), None
    if smooths:
        values, states, each = group.map(infer)
        sums = Sums(*(own.sum(0) for own in each))
    moments, sizes = {}, {}
    for name, fields in regressions(model).items():
        (coefficients, cov), used = (
            regression_of(model, name),
            jax.vmap(partial(steps_of, name))(group.observations),
        )
        regressors = regressors_of(model, name, states, group.inputs)
        if smooths and with_noise:
            targets = jnp.nan_to_num(group.observations) if name == "emission" else states
        else:
            targets, coefficients = (
                jnp.zeros((count, steps, len(cov)), cov.dtype),
                jnp.zeros_like(coefficients),
            )
        counted = steps if name.startswith(("transition", "emission")) else 1
        regressors, targets, used = (x[:, :counted] for x in (regressors, targets, used))
        found = residual_moments(
            regressors, targets, coefficients, used.astype(cov.dtype), int(name == "transition")
        )
        if sums is not None:
            matrix = part(model, f"{name}.matrix") if f"{name}.matrix" in fields else None
            spread, sizes[name] = _spread(name, sums, matrix, len(found.mean), with_noise)
            found = found._replace(scatter=found.scatter + spread)
        moments[name] = found
    moments, sizes = jax.tree.map(lambda leaf: leaf[None], (moments, sizes))
    return ((values, sizes) if smooths else None), moments


def _spread(name: str, sums: Sums, matrix: Any, size: int, with_noise: bool) -> tuple[Array, Any]:
    """What the states' covariances add to the scatter of (z, e), and the squares that cancel in it."""
    own = {"transition": sums.transition, "emission": sums.emission}.get(name, sums.initial)
    n, spread = len(own), jnp.zeros((size, size), own.dtype)
    if not with_noise:
        return (spread if matrix is None else spread.at[:n, :n].set(own)), None
    if matrix is None:
        return spread.at[-n:, -n:].set(own), jnp.diagonal(own)
    m = len(matrix)
    later, across = jnp.zeros((m, m), own.dtype), jnp.zeros_like(matrix)
    if name == "transition":
        later, across = sums.arriving, sums.across
    cross = across - matmul(matrix, own)
    squares = later - matmul(cross, matrix.T) - matmul(matrix, across.T)
    spread = spread.at[:n, :n].set(own).at[-m:, :n].set(cross).at[:n, -m:].set(cross.T)
    sizes = jnp.diagonal(later) + matmul(abs(matrix), sqrt_or_zero(jnp.diagonal(own))) ** 2
    return spread.at[-m:, -m:].set((squares + squares.T) / 2), sizes


def _keeps_digits(regression: tuple[Array, Array], moments: Moments, sizes: Array) -> Array:
    """Whether rounding leaves the noise two thirds of its digits in every direction."""
    (coefficients, cov), eps = regression, jnp.finfo(sizes.dtype).eps
    levels = matmul(abs(coefficients), jnp.sqrt(jnp.diagonal(moments.squares()))[: coefficients.shape[1]])
    errors = matmul(abs(inverse_root(cov)[0]), jnp.sqrt(eps * (sizes + eps * levels**2))) ** 2
    return (errors <= eps ** (2 / 3) * moments.weight).all() & (jnp.diagonal(cov) > 0).all()


def _with_noise_from(score: Any, model: Any, name: str, moments: Moments) -> Moments:
    cov, (in_coefficients, in_cov) = part(model, f"{name}.cov"), regression_of(score, name)
    (weight, mean, scatter), p = moments, in_coefficients.shape[1]
    products = matmul(cov, in_coefficients)
    change = 2 * einsum("ia,ab,bj->ij", cov, in_cov, cov)
    # From a poor start the sum cancels, or has rank one to rounding. The margin vanishes at a maximum.
    margin = ROUNDING_MARGIN * jnp.finfo(cov.dtype).eps * abs(jnp.diagonal(change))
    squares = weight * cov + change + jnp.diag(margin)
    # Only the regressors need centring. The noise's sums are about zero, and count as scatter.
    scatter = jnp.block([[scatter[:p, :p], products.T], [products, (squares + squares.T) / 2]])
    return Moments(weight, mean.at[p:].set(0), scatter)
