"""Which directions of a diffuse start the observations determine, and when.

That depends only on the matrices and the gaps, and is mostly settled within a few steps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.loop import at, put
from jaxinf.gaussian.flat import Flat, eliminate, moved
from jaxinf.kalman.model import Problem, in_force, is_varying, split_by_time, unless_padding, up_to_last
from jaxinf.linalg.matrix import apply, product


class Survey(NamedTuple):
    """What the observations do to the flat sources."""

    seen: Array  # the loadings of x[0] on those that the whole series determines
    unseen: Array  # and on the others
    spends: Array  # for each step, the observed coordinates that determine one
    undetermined: Array  # for each step, the state's coordinates that are still flat after it
    determined_at: Array  # the last step that determines a source
    faint: Array  # whether some source is first seen so faintly that its estimate is wild


def may_be_faint(problem: Problem) -> bool:
    """False where the shapes rule out a `Survey.faint` that matters: one steady sensor of two sources."""
    if problem.flat is None:
        return False
    matrices = problem.model.transition.matrix, problem.model.emission.matrix
    return problem.flat.shape[1] > 2 or problem.observations.shape[-1] > 1 or any(map(is_varying, matrices))


def survey(problem: Problem, observed: Array, forecasts: bool) -> Survey:
    """Follow the flat sources until none is left. `forecasts` is as for `run_forward`."""
    assert problem.flat is not None
    (steps, m), (n, count), dtype = observed.shape, problem.flat.shape, problem.flat.dtype
    constant, moments = split_by_time(problem, None if forecasts else up_to_last(observed))
    no_finite_part = jnp.zeros((m + n, 0), dtype), jnp.zeros(m + n, dtype)

    strongest = _largest_entries(problem.model.emission.matrix)

    def step(t: Array, loadings: Array, found: Any) -> tuple[Array, Any]:
        (origin, spent, tables, last, faint), moment = found, at(moments, t)
        transition, emission = in_force(constant, moment)
        result = eliminate(Flat(loadings, origin), emission.matrix, at(observed, t), *no_finite_part)
        (left, origin), spends = result.left, result.weights[:m] != 0
        deviations = sensor_noise(
            transition.matrix, transition.cov.diagonal(), strongest, emission.cov.diagonal()
        )
        faint |= is_wild(strongest, result.coefficients[m:, :m] * deviations[None], deviations)
        tables = put(tables, t, (spends.any(1), (left != 0).any(1)))
        found = origin, spent | spends.any(0), tables, jnp.where(spends.any(), t, last), faint
        return unless_padding(moment, moved(transition.matrix, left)), found

    tables = jnp.zeros((steps, m), bool), jnp.zeros((steps, n), bool)
    first = problem.flat, jnp.zeros(count, bool), tables, jnp.int32(0), jnp.bool(False)
    origin, spent, tables, last, faint = _while_flat(step, steps, problem.flat, first)
    seen = jnp.where(spent.all(), problem.flat, jnp.where(spent[None], origin, 0))
    return Survey(seen, jnp.where(spent[None], 0, origin), tables[0], tables[1], last, faint)


def reached(problem: Problem, loadings: Array) -> Array:
    """For each step, the state's coordinates that depend on flat sources with these loadings on x[0]."""
    steps, (constant, moments) = len(problem.observations), split_by_time(problem)

    def step(t: Array, loadings: Array, table: Array) -> tuple[Array, Array]:
        later = moved(in_force(constant, at(moments, t))[0].matrix, loadings)
        # Only directions matter, and a source that decays must not underflow.
        largest = jnp.abs(later).max(0, keepdims=True)
        return later / jnp.where(largest == 0, 1, largest), put(table, t, (loadings != 0).any(1))

    return _while_flat(step, steps, loadings, jnp.zeros((steps, len(loadings)), bool))


def sensor_noise(f: Array, q: Array, h: Array, r: Array) -> Array:
    """Roughly each sensor's deviation from the first noise to reach it. `q` and `r` are variances."""

    def later(_: Array, partial: tuple[Array, Array]) -> tuple[Array, Array]:
        noise, moving = partial
        return jnp.where(noise > 0, noise, apply(h**2, moving)), apply(f**2, moving)

    return jnp.sqrt(lax.fori_loop(0, len(f), later, (r + apply(h**2, q), q))[0])


def is_wild(matrix: Array, errors: Array, deviations: Array) -> Array:
    """Whether a column of errors in the state moves the terms of a prediction by far more than its noise."""
    limit, terms = float(jnp.finfo(errors.dtype).eps) ** (-1 / 3), product(jnp.abs(matrix), jnp.abs(errors))
    return jnp.any((terms > limit * deviations[:, None]) & (deviations[:, None] > 0))


def _largest_entries(matrix: Any) -> Array:
    if not is_varying(matrix):
        return jnp.abs(matrix)

    def in_turn(values: Array) -> Array:
        # A loop, since a kernel cannot hold a long reduction.
        start = jnp.zeros_like(values[0])
        return lax.scan(lambda most, now: (jnp.maximum(most, jnp.abs(now)), None), start, values)[0]

    return lax.platform_dependent(matrix.values, cpu=in_turn, default=lambda values: jnp.abs(values).max(0))


def _while_flat(step: Callable[[Array, Array, Any], Any], steps: int, loadings: Array, found: Any) -> Any:
    return lax.while_loop(
        lambda state: (state[0] < steps) & jnp.any(state[1] != 0),
        lambda state: (state[0] + 1, *step(*state)),
        (jnp.int32(0), loadings, found),
    )[2]
