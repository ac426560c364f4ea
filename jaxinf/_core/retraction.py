"""The inverse of a manifold's `retract`, by damped Gauss-Newton on the stored numbers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core import lapack
from jaxinf._core.maths import matmul

MOST_TRIALS = 200
EXACT_STEPS = 4  # from the solution, each makes one more order of its derivatives exact


@jax.jit
def inverse_retraction(start: Any, end: Any) -> Array:
    """The step from one point to another, or NaN if none is found."""
    zero = jnp.zeros_like(start.magnitude())
    # A retraction may normalise what it stores.
    start, end = start.retract(zero), end.retract(zero)
    with jax.default_matmul_precision("highest"):
        constant = lax.stop_gradient((start, end))
        step = _least_turns(*constant, _search(*constant, zero))
        correct = _corrector(constant[0], step)
        step = lax.fori_loop(0, EXACT_STEPS, lambda _, step: step + correct(_gap(start, end, step)), step)
    return jnp.where(jnp.all(jnp.isfinite(step)), step, jnp.nan)


def _numbers(point: Any) -> Array:
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(point)])


def _gap(start: Any, end: Any, step: Array) -> Array:
    return _numbers(end) - _numbers(start.retract(step))


def _corrector(start: Any, step: Array) -> Callable[[Array], Array]:
    """From a gap to the change of the step that closes it, to first order."""
    basis, triangle = lapack.qr(jax.jacfwd(lambda step: _numbers(start.retract(step)))(step))
    return lambda gap: lapack.solve_triangular(triangle, matmul(gap, basis))


def _search(start: Any, end: Any, zero: Array) -> Array:
    """Progress is measured in steps, so the units of the stored numbers do not matter (Deuflhard, 2004)."""
    sizes, eps = start.magnitude(), float(jnp.finfo(zero.dtype).eps)
    units, numbers = 1 / jnp.where(sizes > 0, sizes, 1), jnp.abs(_numbers(end))

    def trial(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        step, reach, _, count = state
        correct, gap = _corrector(start, step), _gap(start, end, step)
        change = correct(gap)
        length = jnp.max(jnp.abs(change * units))
        tried = step + change * jnp.where(length > reach, reach / length, 1)
        is_better = jnp.max(jnp.abs(correct(_gap(start, end, tried)) * units)) <= length
        is_near = jnp.all(jnp.abs(gap) <= 4 * eps * numbers) | (length <= eps**0.5)
        # Rounding hides any progress of a step this short.
        is_near |= length <= 4 * eps * jnp.max(jnp.abs(correct(numbers) * units))
        reach = jnp.where(is_better, 2 * reach, jnp.minimum(reach, length) / 4)
        return jnp.where(is_better, tried, step), reach, is_near & jnp.isfinite(length), count + 1

    first = zero, jnp.ones((), zero.dtype), jnp.bool_(False), jnp.int32(0)
    step, _, is_near, _ = lax.while_loop(lambda state: ~state[2] & (state[3] < MOST_TRIALS), trial, first)
    return jnp.where(is_near, step, jnp.nan)


def _least_turns(start: Any, end: Any, step: Array) -> Array:
    """The step without whole turns. Across the cut of a wrapped angle, the search goes the long way round."""
    turns, correct = 2 * np.pi * jnp.round(step / (2 * np.pi)), _corrector(start, step)
    misses = jax.vmap(lambda turn: correct(_gap(start, end, step - turn)))(jnp.diag(turns))
    is_same = jnp.max(jnp.abs(misses), axis=1) <= jnp.finfo(step.dtype).eps ** 0.25
    return step - jnp.where(is_same, turns, 0)
