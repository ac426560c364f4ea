"""`smooth` by `MeanField`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxinf._core.arguments import as_count
from jaxinf._core.maths import constant_unless, divide_or_zero, nan_unless, select
from jaxinf._core.members import rarely
from jaxinf._core.records import record
from jaxinf._core.status import Check, Result, Status, first_failure
from jaxinf.learning.mean_field import MeanField, smoothed
from jaxinf.learning.sweeps import at_rest, swept
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.matrix import apply, outer, product
from jaxinf.switching.methods import GPB2
from jaxinf.switching.model import SwitchingSSM
from jaxinf.switching.posing import Problem, call, posed
from jaxinf.switching.variational.sweeps import Posterior, like_the_bound, sweep
from jaxinf.switching.variational.terms import Terms, by_step, support_checks, terms_of


@record
class SwitchingMeanField(Result):
    """The result of `smooth` by `MeanField` for a `SwitchingSSM`.

    Attributes:
        probs, transition_counts: of the regimes, under the approximate posterior.
        mean, cov: of the states. After the last observation they are forecasts.
        lower_bound: on the log-likelihood. Its derivatives, and those of the fields above, are those of the
            posterior at rest, and so need convergence.
        history: the bound after each sweep, as a constant. The last value fills the rest.
        sweeps: their number.
        status: a code from `Status`. After `MAX_ITERATIONS` the bound still holds.
    """

    probs: Float[Array, "time regime"]
    transition_counts: Float[Array, "regime target"]
    mean: Float[Array, "time state"]
    cov: Float[Array, "time state state"]
    lower_bound: Float[Array, ""]
    history: Float[Array, " sweep"]
    sweeps: Int[Array, ""]
    status: Int[Array, ""]


def first_probs(problem: Problem) -> Float[Array, "time regime"]:
    """A start for the sweeps, which seldom leave the explanation that they begin with."""
    probs = GPB2().smooth(problem.model, problem.observations, inputs=problem.inputs).probs
    return jnp.where(jnp.isnan(probs), 1 / probs.shape[1], probs)


@smoothed.register(SwitchingSSM)
def _smooth(model: SwitchingSSM, observations: Any, inputs: Any, mask: Any, method: MeanField) -> Any:
    return call(_smoothed, model, observations, inputs, mask, method, pose=_posed)


def _terms(problem: Problem) -> Terms:
    return terms_of(problem.model.regimes, problem.observations, problem.inputs)  # type: ignore[no-any-return]


def _posed(*arguments: Any, ahead: int) -> tuple[Problem, list[Check]]:
    problem, checks = posed(*arguments, ahead=ahead)
    return problem, checks + support_checks(_terms(lax.stop_gradient(problem)))


_differentiable_sweep = partial(sweep, for_derivatives=True)


def _smoothed(problem: Problem, status: Array, method: MeanField) -> SwitchingMeanField:
    constant, method = lax.stop_gradient((problem, method))
    most, terms = as_count(method.max_sweeps, "max_sweeps"), _terms(constant)
    status = jnp.where(status == 0, first_failure(method.checks()), status)
    start = nan_unless(status == 0, first_probs(constant))
    advance = partial(sweep, constant.model.initial, constant.model.transition, terms)
    course = swept(
        advance, start, terms.within[:, None], most, most, jnp.asarray(method.tolerance, start.dtype)
    )

    value = course.posterior.bound
    failure = jnp.where(value == -jnp.inf, Status.IMPOSSIBLE_OBSERVATIONS.value, Status.OVERFLOW.value)
    status = jnp.where((status == 0) & ~jnp.isfinite(value), failure.astype(jnp.int32), status)
    problem = constant_unless(status == 0, problem)
    given = problem.model.initial, problem.model.transition, _terms(problem)
    found = at_rest(_differentiable_sweep, like_the_bound, given, course.posterior)
    usual = found.states.mean, found.states.cov
    moments = rarely(~terms.within[-1], lambda: _with_forecasts(*given, found), usual)
    probs, counts, (mean, cov), history = nan_unless(
        status == 0, (found.probs, found.counts, moments, course.history)
    )
    no_bound = jnp.where(status == Status.IMPOSSIBLE_OBSERVATIONS.value, value, jnp.nan)
    bound = jnp.where(status == 0, found.bound, no_bound)
    status = jnp.where((status == 0) & ~course.converged, jnp.int32(Status.MAX_ITERATIONS), status)
    return SwitchingMeanField(probs, counts, mean, cov, bound, history, course.sweeps, status)


def _with_forecasts(initial: Array, transition: Any, terms: Terms, found: Posterior) -> tuple[Array, Array]:
    """The moments of the states, carried through the padding by those that each regime has."""

    def mixed(probs: Array, means: Array, covs: Array) -> tuple[Array, Array]:
        mean = apply(means.T, probs)
        return mean, (probs[:, None, None] * (covs + jax.vmap(outer)(*[means - mean[None]] * 2))).sum(0)

    def moved(rows: Array, lower: Array, variances: Array, mean: Array, cov: Array) -> tuple[Array, Array]:
        matrix = rows[:, :-1]
        spread = product(product(matrix, cov), matrix.T) + Factor(lower, variances).cov()
        return apply(matrix, mean) + rows[:, -1], spread

    def advance(before: Any, now: Any) -> tuple[Any, Any]:
        (probs, *moments), (moves, (rows, noise), within, known) = before, now
        joint = probs[None] * moves.T
        sources = jax.vmap(mixed, (0, None, None))(
            divide_or_zero(joint, joint.sum(1, keepdims=True)), *moments
        )
        ahead = joint.sum(1), *jax.vmap(moved)(rows, noise.lower, noise.variances, *sources)
        after = select(within, (known[0], *(by_step(part, len(probs)) for part in known[1:])), ahead)
        return after, select(within, known[1:], mixed(*after))

    known, count = (found.probs, found.states.mean, found.states.cov), len(initial)
    moves = jnp.concatenate(
        [jnp.eye(count, dtype=initial.dtype)[None], by_step(transition, len(found.probs) - 1)]
    )
    start = initial, *(by_step(jnp.zeros_like(part[0]), count) for part in known[1:])
    return lax.scan(advance, start, (moves, terms.moves, terms.within, known))[1]  # type: ignore[no-any-return]
