"""A loop over time in two parts, of which the dear one is skipped once it reaches a fixed point.

In a Kalman filter the dear part is the covariance recursion, which ignores the data, and the cheap part
is the recursion of the mean.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.loop import at, put
from jaxinf._core.maths import select


class Recursion(NamedTuple):
    """The two parts of a step. Each takes the step's number, and slices what it needs from `constants`."""

    # (constants, state, t) -> the next state, a plan for `advance`, and a part of the plan to keep
    prepare: Callable[[Any, Any, Array], tuple[Any, Any, Any]]
    # (constants, plan, carry, t) -> the next carry, and the step's output
    advance: Callable[[Any, Any, Any, Array], tuple[Any, Any]]
    # (constants, earlier state, state, t) -> whether the two states agree to rounding
    unchanged: Callable[[Any, Any, Any, Array], Array]
    reverse: bool = False


class Swept(NamedTuple):
    """The result of a sweep. What step t kept is row `rows[t]` of `table`."""

    state: Any
    carry: Any
    outputs: Any
    table: Any
    rows: Array | None  # None if every step has its own row

    def kept(self, t: Array) -> Any:
        """What step t kept."""
        return at(self.table, t if self.rows is None else at(self.rows, t))

    def by_step(self) -> Any:
        """What each step kept, time first."""
        if self.rows is None:
            return self.table
        return jax.tree.map(lambda leaf: leaf.at[self.rows].get(mode="promise_in_bounds"), self.table)


class _Watch(NamedTuple):
    anchor: Any  # the state when it last moved
    quiet: Array  # steps since then
    age: Array  # steps since the keys last changed


def sweep(recursion: Recursion, constants: Any, state: Any, carry: Any, steps: int, keys: Array | None) -> Swept:
    """Run both parts over `steps` steps.

    Equal rows `keys[t]` at neighbouring steps promise that `prepare` is the same function at both. Without
    keys nothing is skipped and the loop is a plain scan. Not differentiable.
    """
    prepare, advance, unchanged, reverse = recursion

    def whole_step(both: tuple[Any, Any], t: Array) -> tuple[Any, Any]:
        state, plan, kept = prepare(constants, both[0], t)
        carry, output = advance(constants, plan, both[1], t)
        return (state, carry), (output, kept)

    if keys is None:

        def counted(partial: tuple[Any, Array], _: None) -> tuple[Any, Any]:
            both, results = whole_step(*partial)
            return (both, partial[1] + (-1 if reverse else 1)), results

        first = (state, carry), jnp.int32(steps - 1 if reverse else 0)
        (both, _), results = lax.scan(counted, first, length=steps, reverse=reverse)
        return Swept(both[0], both[1], results[0], results[1], None)

    def time(done: Array) -> Array:
        return steps - 1 - done if reverse else done

    # repeats[t]: step t has the keys of the step that is taken just before it.
    same = (keys[1:] == keys[:-1]).all(tuple(range(1, keys.ndim)))
    repeats = jnp.pad(same, (0, 1) if reverse else (1, 0))

    def run_of_steps(partial: tuple[Array, Array, _Watch, Swept]) -> tuple[Array, Array, _Watch, Swept]:
        start, row, watch, swept = partial
        state, plan, kept = prepare(constants, swept.state, time(start))

        continues = at(repeats, time(start))
        still = continues & unchanged(constants, watch.anchor, state, time(start))
        watch = _Watch(
            select(still, watch.anchor, state),
            jnp.where(still, watch.quiet + 1, 0),
            jnp.where(continues, watch.age + 1, 0),
        )
        # A recursion that was slow to come this far is still creeping, so the wait grows with its age.
        settled = watch.quiet > watch.age // 16

        def goes_on(inner: tuple[Array, Any, Any]) -> Array:
            done = inner[0]
            return (done == start) | (settled & (done < steps) & at(repeats, time(done)))

        def cheap_step(inner: tuple[Array, Any, Any]) -> tuple[Array, Any, Any]:
            done, carry, written = inner
            carry, output = advance(constants, plan, carry, time(done))
            return done + 1, carry, put(written, time(done), (output, None if kept is None else row))

        inner = start, swept.carry, (swept.outputs, swept.rows)
        done, carry, (outputs, rows) = lax.while_loop(goes_on, cheap_step, inner)
        return done, row + 1, watch, Swept(state, carry, outputs, put(swept.table, row, kept), rows)

    zero = jnp.int32(0)
    shapes = jax.eval_shape(whole_step, (state, carry), zero)[1]
    outputs, table = jax.tree.map(lambda leaf: jnp.zeros((steps, *leaf.shape), leaf.dtype), shapes)
    empty = Swept(state, carry, outputs, table, None if table is None else jnp.zeros(steps, jnp.int32))
    return lax.while_loop(lambda p: p[0] < steps, run_of_steps, (zero, zero, _Watch(state, zero, zero), empty))[3]
