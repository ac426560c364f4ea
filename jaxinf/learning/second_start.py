"""A second run of a fit, for discrete states that start alike or end so."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.maths import select
from jaxinf._core.members import rarely
from jaxinf._core.status import Status
from jaxinf.learning.family import Problem
from jaxinf.learning.posing import with_patterns
from jaxinf.learning.results import Fit


def may_be_alike(parameters: Any) -> bool:
    """Whether the states' rows may all be equal, as far as the host can tell."""
    leaves = jax.tree.leaves(parameters)
    known = [np.asarray(leaf) for leaf in leaves if not isinstance(leaf, jax.core.Tracer)]
    return bool(leaves) and all(map(_has_equal_rows, known))


def are_alike(parameters: Any) -> Array:
    """Whether they are."""
    return jnp.array([_has_equal_rows(leaf) for leaf in jax.tree.leaves(parameters)], bool).all()


def with_second_start(
    problem: Problem,
    run: Callable[[Problem], Fit],
    is_caught: Callable[[Fit], Array],
    second: Callable[[], Any],
) -> Fit:
    """`run(problem)` or, if that is caught and the run from `second()` is better, that one."""
    attempt = jax.jit(lambda start: run(with_patterns(problem, start)))

    # A loop, so that the method is compiled once.
    def advance(state: tuple[Array, Array, Fit]) -> tuple[Array, Array, Fit]:
        _, is_second, first = state
        fit = attempt(rarely(is_second, second, problem.model))
        is_sound = fit.success | (fit.status == Status.MAX_ITERATIONS.value)
        is_better = is_sound & ((fit.objective > first.objective) | (first.status == Status.COLLAPSED.value))
        return is_caught(fit) & ~is_second, jnp.bool(True), select(~is_second | is_better, fit, first)

    shapes = jax.eval_shape(attempt, problem.model)
    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    return lax.while_loop(lambda state: state[0], advance, (jnp.bool(True), jnp.bool(False), blank))[2]


def _has_equal_rows(leaf: Any) -> Any:
    rows = leaf if leaf.ndim else leaf[None]
    return (rows == rows[:1]).all()
