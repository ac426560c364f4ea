"""Smoothing and posterior paths: exact inference in the linear model that the filter leaves behind.

Its states are the steps from each predicted mean, which stay small however far the series is from the origin.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf import kalman
from jaxinf._core.maths import nan_unless, select
from jaxinf._core.sample import PosteriorSample
from jaxinf._core.status import Status
from jaxinf.gaussian import Gaussian, LinearGaussian, TimeVarying
from jaxinf.kalman.stepwise.means import answered
from jaxinf.linalg.matrix import apply, product, symmetric_part
from jaxinf.linearized.derivatives import follow
from jaxinf.linearized.linearizers import transport
from jaxinf.linearized.series import Passed, Plan, verdict
from jaxinf.statespace.points import moved
from jaxinf.statespace.posing import Posed


class Linear(NamedTuple):
    """One step of the linear model."""

    move: Array  # from the coordinates at the last filtered mean
    move_cov: Array
    look: Array
    look_cov: Array
    residual: Array  # NaN in gaps


class Anchor(NamedTuple):
    """How the linear model's state at one step becomes a point."""

    mean: Any
    step: Array  # the state that stands for that mean
    turn: Array | None
    is_finite: Array

    def placed(self, state: Array) -> tuple[Any, Array | None]:
        """The point, and the matrix from changes of the state to the coordinates there."""
        if self.turn is None:
            return moved(self.mean, state - self.step), None
        step = apply(self.turn, state - self.step)
        turn: Any = transport(self.mean, step)
        return moved(self.mean, step), product(turn, self.turn)


def smooth(problem: Posed, status: Array, method: Any) -> kalman.GaussianSmoothed:
    """The task of `jaxinf.smooth`."""
    model, residuals, anchors, end = _linear_model(problem, status, method)
    found = kalman.smooth(model, residuals)
    (mean, turns), cov, lag_one = jax.vmap(Anchor.placed)(anchors, found.mean), found.cov, found.lag_one_cov
    if turns is not None:
        between = jax.vmap(lambda left, cov, right: product(product(left, cov), right.T))
        cov, lag_one = (
            jax.vmap(symmetric_part)(between(turns, cov, turns)),
            between(turns[1:], lag_one, turns[:-1]),
        )
    mean, cov = jax.vmap(nan_unless)(anchors.is_finite, (mean, cov))
    lag_one = jax.vmap(nan_unless)(anchors.is_finite[1:], lag_one)
    status = jnp.where(end.status == Status.SUCCESS.value, found.status, end.status)
    (mean, cov, lag_one), log_likelihood = answered(status, (mean, cov, lag_one), end.total)
    return kalman.GaussianSmoothed(mean, cov, lag_one, log_likelihood, status)


def sample_posterior(problem: Posed, status: Array, method: Any, key: Array, draws: Any) -> PosteriorSample:
    """The task of `jaxinf.sample_posterior`."""
    model, residuals, anchors, end = _linear_model(problem, status, method)
    found = kalman.sample_posterior(key, model, residuals, draws)

    def path(states: Array) -> Any:
        return jax.vmap(nan_unless)(anchors.is_finite, jax.vmap(Anchor.placed)(anchors, states)[0])

    status = jnp.where(end.status == Status.SUCCESS.value, found.status, end.status)
    states = (path if draws is None else jax.vmap(path))(found.states)
    return PosteriorSample(*answered(status, states, end.total), status)


def _read(passed: Passed) -> tuple[Linear, Anchor]:
    moment, _, move, _, look, posterior = passed
    residual = jnp.where(moment.observed, look.sight.residual, jnp.nan)
    linear = Linear(move.matrix, move.noise.cov(), look.sight.matrix, look.sight.noise.cov(), residual)
    step = apply(look.update.gain, look.innovation)
    anchor = Anchor(posterior.mean, step, look.turn, verdict(posterior, look) == Status.SUCCESS.value)
    # Over padding, a model that blows up must not reach the steps before.
    blank = jax.tree.map(jnp.zeros_like, (linear, anchor))
    blank = blank[0]._replace(residual=residual), blank[1]._replace(mean=anchor.mean)
    return select(anchor.is_finite, (linear, anchor), blank)


def _linear_model(problem: Posed, status: Array, method: Any) -> tuple[Any, Array, Anchor, Any]:
    end, (linear, anchors) = follow(Plan(method, _read), problem, status)
    moves = linear.move[1:]
    if anchors.turn is not None:
        moves = jax.vmap(product)(moves, anchors.turn[:-1])
    biases = -jax.vmap(apply)(moves, anchors.step[:-1])
    initial: Any = problem.initial
    model = kalman.LinearGaussianSSM(
        Gaussian(jnp.zeros_like(anchors.step[0]), initial.noise.matrix),
        LinearGaussian(TimeVarying(moves), TimeVarying(linear.move_cov[1:]), bias=TimeVarying(biases)),
        LinearGaussian(TimeVarying(linear.look), TimeVarying(linear.look_cov)),
    )
    return model, linear.residual, anchors, end
