"""The iterated update: the emission is linearised again at the posterior, and the prior updated afresh.

With Jacobians this is Gauss-Newton on the posterior (Bell and Cathey, 1993), and with sigma points it is
posterior linearisation (García-Fernández and others, 2015). Each step is damped twice. The secant of the last
two proposals takes out an oscillation, and a line search on the negative log posterior stops a divergence.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.maths import divide_or_zero
from jaxinf.kalman.stepwise.spread import Spread
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.matrix import apply, invert_unit_lower, product
from jaxinf.linearized.linearizers import Linearization, Nodes, is_curved, linearize_steps, magnitudes
from jaxinf.linearized.spreads import added, conditioned, for_points, spread_of, triangular
from jaxinf.statespace.points import moved, step_between

MOST_HALVINGS = 30
SUFFICIENT_DECREASE = 0.1
# The cost cannot judge a step of less than a tenth of the posterior's deviation. This is its square.
SHORT_STEP = 0.01


class Sight(NamedTuple):
    """A linearised emission: residual = matrix ε + noise, where ε is the step from the prior's mean."""

    matrix: Array
    noise: Spread
    predicted: Any
    residual: Array  # zero in gaps


class _Iterate(NamedTuple):
    step: Array
    dual: Array  # the prior's covariance times this is the step, so the prior's cost needs no inverse
    spread: Spread
    proposal: Array  # the last undamped change of the step
    share: Array  # of it that was taken
    sight: Sight


class _Problem(NamedTuple):
    law: Any
    mean: Any
    observation: Any
    observed: Array
    inputs: Any

    def near(self, rule: Nodes | None, step: Array, factor: Factor) -> tuple[Linearization, Array]:
        """The linearisation at a step, and the residual there."""

        def function(further: Array) -> Any:
            return self.law.mean(moved(self.mean, step + further), self.inputs)

        sizes = magnitudes(self.mean) + jnp.abs(lax.stop_gradient(step))
        found = linearize_steps(rule, function, sizes, factor)
        return found, jnp.where(self.observed, step_between(found.predicted, self.observation), 0)

    def sight(self, rule: Nodes | None, step: Array, factor: Factor) -> tuple[Sight, Array]:
        """The same, as a linear model of the whole step."""
        (matrix, predicted, extra), residual = self.near(rule, step, factor)
        if is_curved(predicted):
            # The residual's own Jacobian, so that the fixed point is the mode.
            turn = jax.jacfwd(lambda z: -step_between(moved(predicted, z), self.observation))(0 * residual)
            turn = jnp.where(self.observed[:, None], turn, jnp.eye(len(turn), dtype=turn.dtype))
            matrix, extra = product(turn, matrix), None if extra is None else extra.mapped(turn)
        noise = added(spread_of(self.law.noise), None if extra is None else spread_of(extra))
        explained = apply(matrix, step)
        whole = jnp.where(self.observed, residual + explained, 0)
        return Sight(matrix, noise, moved(predicted, -explained), whole), residual


def iterated(
    iterations: int, rule: Nodes | None, law: Any, mean: Any, prior: Spread, *data: Any
) -> tuple[Sight, Array]:
    """The last linearisation, and the step from the mean. `data` is (observation, observed, inputs)."""
    problem = _Problem(law, mean, *data)

    def improve(now: _Iterate, _: None) -> tuple[_Iterate, None]:
        sight, residual = problem.sight(rule, now.step, now.spread.factor)
        (decorrelate, gain, precisions), spread = conditioned(prior, *sight[:2], problem.observed)
        innovation = apply(decorrelate, sight.residual)
        proposal = apply(gain, innovation) - now.step
        dual = apply(sight.matrix.T, apply(decorrelate.T, precisions * innovation))
        toward = now._replace(proposal=proposal, dual=dual - now.dual, sight=sight, spread=spread)
        share = _share(rule, *lax.stop_gradient((problem, prior, now, toward, residual)))
        spread = now.spread if rule is None else triangular(_mixed(now.spread, spread, share))
        step, dual = now.step + share * proposal, now.dual + share * toward.dual
        return _Iterate(step, dual, spread, proposal, share, sight), None

    origin = jnp.zeros_like(magnitudes(mean))
    shapes = jax.eval_shape(lambda: problem.sight(rule, origin, prior.factor)[0])
    blank = jax.tree.map(jnp.zeros_like, shapes)
    spread = prior if rule is None else prior._replace(factor=for_points(prior.factor))
    first = _Iterate(origin, origin, spread, origin, jnp.ones((), origin.dtype), blank)
    last = lax.scan(improve, first, None, iterations)[0]
    return last.sight, last.step


def _mixed(old: Spread, new: Spread, share: Array) -> Spread:
    def scaled(spread: Spread, by: Array) -> Spread:
        return Spread(Factor(spread.factor.loadings, by * spread.factor.variances), by * spread.slack, None)

    return added(scaled(new, share), scaled(old, 1 - share))


def _share(
    rule: Nodes | None, problem: _Problem, prior: Spread, now: _Iterate, toward: _Iterate, residual: Array
) -> Array:
    """How much of a proposed step to take."""
    matrix, noise, observed = *toward.sight[:2], problem.observed
    # An exact sensor has no cost of its own, so it gets a steep one.
    steep = jnp.any(problem.law.noise.factor.variances == 0).astype(matrix.dtype)
    steep *= float(jnp.finfo(matrix.dtype).eps) ** 0.5
    seen = prior.factor.mapped(matrix)
    rows, variances = noise.factor.plus(seen._replace(variances=steep * seen.variances))
    lower, pivots = triangular(spread_of(Factor(jnp.where(observed[:, None], rows, 0), variances))).factor
    decorrelate, precisions = invert_unit_lower(lower), divide_or_zero(1, pivots)

    def misfit(residual: Array) -> Array:
        white = apply(decorrelate, jnp.where(observed, residual, 0))
        return (white * precisions * white).sum()

    # Costs are twice the negative log posterior, and the full step promises to lower it by `promised`.
    curvature = (toward.dual * toward.proposal).sum()
    promised, before = curvature + misfit(apply(matrix, toward.proposal)), misfit(residual)

    def is_refused(trial: tuple[Array, Array]) -> Array:
        share, count = trial
        after = misfit(problem.near(rule, now.step + share * toward.proposal, now.spread.factor)[1])
        rise = after - before + share * (2 * (now.dual * toward.proposal).sum() + share * curvature)
        is_short = (share**2 * promised <= SHORT_STEP) & jnp.isfinite(rise)
        return ~((rise <= -2 * SUFFICIENT_DECREASE * share * promised) | is_short) & (count < MOST_HALVINGS)

    weights = divide_or_zero(1, toward.spread.factor.diagonal())
    difference = now.proposal - toward.proposal
    secant = now.share * divide_or_zero(
        (now.proposal * weights * difference).sum(), (difference * weights * difference).sum()
    )
    first = jnp.where(secant > 0, jnp.clip(secant, now.share / 4, 1), jnp.minimum(2 * now.share, 1))
    return lax.while_loop(is_refused, lambda trial: (trial[0] / 2, trial[1] + 1), (first, jnp.int32(0)))[0]
