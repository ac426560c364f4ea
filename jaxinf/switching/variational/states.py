"""The best Gaussian over the states, given the probabilities of the regimes.

A weighted sum of the regimes' log-densities is that of one blended move, and of imagined sensors that hold
what the regimes disagree about. So the Kalman smoother finds it.

Reference: D. Barber and S. Chiappa, "Unified inference for variational Bayesian linear Gaussian state-space
models", NIPS 2006.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxinf._core.maths import divide_or_zero, sqrt_or_zero
from jaxinf.gaussian import Gaussian, LinearGaussian, TimeVarying
from jaxinf.kalman import LinearGaussianSSM
from jaxinf.kalman.derivatives import infer
from jaxinf.kalman.model import Problem
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.gram_schmidt import triangularize_in_loop
from jaxinf.linalg.matrix import apply, outer, padded, product, symmetric_part
from jaxinf.switching.variational.terms import Terms, each, eliminated


class States(NamedTuple):
    """The posterior of the states. It means nothing over padding."""

    log_normalizer: Float[Array, ""]
    mean: Float[Array, "time state"]
    cov: Float[Array, "time state state"]
    lag_one_cov: Float[Array, "time-1 state state"]
    # Of [x[t − 1], 1, e], where e is the noise of the blended move into step t.
    move_mean: Float[Array, "time 2*state+1"]
    move_cov: Float[Array, "time 2*state+1 2*state+1"]
    shift: Float[Array, "time state state+1"]  # from the first regime's rows to the blended ones


class Residuals(NamedTuple):
    """Each regime's noise as `rows` @ v, for a Gaussian v that begins with the conditioning state."""

    rows: Float[Array, "time regime size v"]
    mean: Float[Array, "time v"]
    cov: Float[Array, "time v v"]


def _blend(rows: Array, whiten: Array, basis: Array, probs: Array) -> tuple[Array, Array, Array, Array]:
    """The shift and covariance of one blended move, its imagined sensors, and the log of its volume."""
    size = len(basis)
    whitened = jax.vmap(product, (0, None))(whiten, basis), jax.vmap(product)(whiten, rows - rows[:1])
    stacked = jnp.concatenate(whitened, 2).reshape(-1, 2 * size + 1)
    sums = product(stacked[:, :size].T * jnp.repeat(probs, size)[None], stacked)
    _, decorrelate, precisions = eliminated(sums[:, :size], 0)
    variances = divide_or_zero(1, precisions)
    solution = product(decorrelate.T * variances[None], product(decorrelate, sums[:, size:]))
    cov = Factor(product(basis, decorrelate.T), variances).cov()
    sensors = stacked[:, size:] - product(stacked[:, :size], solution)
    volume = jnp.log(jnp.where(variances > 0, 2 * np.pi * variances, 1)).sum() / 2
    return product(basis, solution), cov, sensors, volume


def _compressed(rows: Array, weights: Array) -> tuple[Array, Array]:
    """One sensor of unit variance for each coordinate of the state, and the squares that are left."""
    (lower, precisions), rest = triangularize_in_loop(Factor(rows.T, weights), jnp.zeros_like(rows[0, 1:]))
    return jnp.sqrt(precisions)[:, None] * lower.T, rest.diagonal()[0]


def blended(terms: Terms, probs: Array, for_derivatives: bool) -> tuple[Problem, Array, Array]:
    """The linear-Gaussian problem, what its log-likelihood lacks of the log-normaliser, and the shifts."""
    (moves, emissions, observed), within = terms, terms.within
    (steps, _, n, _), m = moves.rows.shape, observed.shape[1]
    shift, cov, disputes, volumes = jax.vmap(_blend)(moves.rows, moves.whiten, moves.noise.lower[:, 0], probs)
    # Over padding the state is dropped, so that it cannot overflow.
    rows = jnp.where(within[:, None, None], moves.rows[:, 0] + shift, 0)
    probs = jnp.where(within[:, None], probs, 0)
    weights = jnp.repeat(probs, n, 1)
    constant = (probs * (moves.peaks + emissions.peaks)).sum(1) + jnp.where(within, volumes, 0)
    constant = constant.at[0].add(-(weights[0] * disputes[0, :, -1] ** 2).sum() / 2)

    sensors = each(product)(emissions.whiten, emissions.rows).reshape(steps, -1, n + 1)
    sensors = jnp.concatenate([sensors, padded(disputes[1:], (0, 1))], 1)
    weights = jnp.concatenate([jnp.repeat(probs, m, 1), padded(weights[1:], (0, 1))], 1)
    if for_derivatives:  # a compressed root has none where its rank changes
        sensors *= sqrt_or_zero(weights)[..., None]
    else:
        sensors, squares = jax.vmap(_compressed)(sensors, weights)
        constant -= squares / 2
    count = sensors.shape[1]
    constant += jnp.where(within, count * np.log(2 * np.pi).item() / 2, 0).astype(constant.dtype)

    # What has no noise is the same in all regimes, and is observed as it is.
    exact = jax.vmap(product)(emissions.noise.decorrelate[:, 0], emissions.rows[:, 0])
    sensors = jnp.concatenate([sensors, exact], 1)
    used = jnp.concatenate(
        [
            jnp.broadcast_to(within[:, None], (steps, count)),
            observed & (emissions.noise.variances[:, 0] == 0),
        ],
        1,
    )
    model = LinearGaussianSSM(
        Gaussian(rows[0, :, -1], cov[0]),
        LinearGaussian(TimeVarying(rows[1:, :, :-1]), TimeVarying(cov[1:]), TimeVarying(rows[1:, :, -1])),
        LinearGaussian(
            TimeVarying(sensors[..., :-1]), jnp.diag(jnp.arange(count + m) < count).astype(cov.dtype)
        ),
    )
    return Problem(model, jnp.where(used, -sensors[..., -1], jnp.nan), None), constant.sum(), shift


def log_normalizer(terms: Terms, probs: Array) -> Array:
    """That of `best_states` alone, with derivatives."""
    problem, constant, _ = blended(terms, probs, True)
    return infer("likelihood", problem).log_likelihood + constant


@partial(jax.jit, static_argnums=2)
def best_states(terms: Terms, probs: Float[Array, "time regime"], for_derivatives: bool = False) -> States:
    """The Gaussian that is proportional to the exponential of the expected log-density."""
    problem, constant, shift = blended(terms, probs, for_derivatives)
    value, _, (mean, cov, lag_one_cov), _ = infer("smooth", problem)

    # As a difference of states, noise would lose its digits beside their uncertainty. The score keeps them.
    def of_noise(noise: Array, before: Array, score: LinearGaussian) -> tuple[Array, Array, Array]:
        pull, spread = score.bias.values, 2 * symmetric_part(score.cov.values)
        own = noise + product(product(noise, spread - outer(pull, pull)), noise)
        return apply(noise, pull), own, product(noise, score.matrix.values - outer(pull, before))

    model, score = problem.model, infer("score", problem).values.model.transition
    later = jax.vmap(of_noise)(model.transition.cov.values, mean[:-1], score)
    first = mean[0] - model.initial.mean, cov[0], jnp.zeros_like(cov[0])
    noise, own, across = (jnp.concatenate([a[None], b]) for a, b in zip(first, later, strict=True))
    before, spread = _with_one(padded(mean[:-1], (1, 0)), padded(cov[:-1], (1, 0)))
    across = padded(across, (0, 0), (0, 0), (0, 1))
    joint = jnp.concatenate([before, noise], 1), jnp.block([[spread, across.mT], [across, own]])
    return States(value + constant, mean, cov, lag_one_cov, *joint, shift)


def _with_one(mean: Array, cov: Array) -> tuple[Array, Array]:
    return jnp.concatenate([mean, jnp.ones_like(mean[:, :1])], 1), padded(cov, (0, 0), (0, 1), (0, 1))


def residuals(terms: Terms, states: States) -> tuple[Residuals, Residuals]:
    """Those of the moves and of the emissions."""
    rows = states.shift[:, None] - (terms.moves.rows - terms.moves.rows[:, :1])
    identity = jnp.broadcast_to(jnp.eye(rows.shape[2], dtype=rows.dtype), rows[..., 1:].shape)
    return (
        Residuals(jnp.concatenate([rows, identity], 3), states.move_mean, states.move_cov),
        Residuals(-terms.emissions.rows, *_with_one(states.mean, states.cov)),
    )


def expected_log_densities(terms: Terms, states: States) -> Float[Array, "time regime"]:
    """Of each regime's move and emission together. They are zero over padding."""

    def squares(whiten: Array, own: Residuals) -> Array:
        rows = jax.vmap(product)(whiten, own.rows).reshape(-1, len(own.mean))
        each_row = apply(rows, own.mean) ** 2 + (product(rows, own.cov) * rows).sum(1)
        return each_row.reshape(len(whiten), -1).sum(1)

    moves, emissions = (
        term.peaks - jax.vmap(squares)(term.whiten, own) / 2
        for term, own in zip(terms[:2], residuals(terms, states), strict=True)
    )
    return jnp.where(terms.within[:, None], moves + emissions, 0)
