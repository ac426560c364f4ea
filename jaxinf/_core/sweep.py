"""A loop over time in two parts, of which the dear one is skipped once it reaches a fixed point.

In a Kalman filter the dear part is the covariance recursion, which ignores the data, and the cheap part
is the recursion of the mean. A CPU takes the steps in blocks: a block is one kernel, and a block either
runs both parts or repeats the last plan. Nothing here is differentiable.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.kernel import one_kernel
from jaxinf._core.loop import at, put
from jaxinf._core.maths import select

# JAX 0.12 does not compile a loop as one kernel if two of its independent operations touch larger arrays.
LARGEST_BLOCK_BYTES = 2**18 - 1


class Recursion(NamedTuple):
    """The two parts of a step. They close over no array."""

    # (constants, state, x, what an earlier sweep kept here) -> the next state, a plan, something to keep
    prepare: Callable[[Any, Any, Any, Any], tuple[Any, Any, Any]]
    # (constants, plan, carry, x) -> the next carry, and the step's output
    advance: Callable[[Any, Any, Any, Any], tuple[Any, Any]]
    # (state, later state) -> whether they agree to rounding
    unchanged: Callable[[Any, Any], Array]
    reverse: bool = False
    # Whether what is kept is wanted at every step. If not, a skipped step only points to an earlier one.
    fills: bool = True


class Schedule(NamedTuple):
    """How to run a sweep. The default is a plain scan that skips nothing."""

    blocks: bool = False
    dear_kernel: bool = False  # whether the two parts together are safe to compile as one kernel
    cheap_kernel: bool = False


class Swept(NamedTuple):
    """The result of a sweep. What step t kept is row `rows[t]` of `kept`, or row t if there are no rows."""

    state: Any
    carry: Any
    outputs: Any
    kept: Any
    rows: Array | None

    def kept_by_step(self) -> Any:
        """What each step kept, time first."""
        return self.kept if self.rows is None else _take(self.kept, self.rows)


def sweep(
    recursion: Recursion,
    schedule: Schedule,
    constants: Any,
    start: tuple[Any, Any],
    xs: Any,
    keys: Array | None,
    earlier: Swept | None = None,
) -> Swept:
    """Run both parts along `xs`, from a state and a carry.

    Equal `keys` at neighbouring steps promise that `prepare` is the same function at both. Without keys
    nothing is skipped.
    """
    table, rows = (None, None) if earlier is None else (earlier.kept, earlier.rows)
    if schedule.blocks:
        return _Blocks(recursion, schedule, constants, start, xs, keys, table, rows).run()

    def step(both: tuple[Any, Any], now: tuple[Any, Any]) -> tuple[Any, Any]:
        return _step(recursion, constants, both, now)[:2]

    (state, carry), (outputs, kept) = lax.scan(step, start, (xs, table), reverse=recursion.reverse)
    return Swept(state, carry, outputs, kept, None)


def _step(recursion: Recursion, constants: Any, both: tuple[Any, Any], now: tuple[Any, Any]) -> tuple[Any, Any, Any]:
    state, plan, kept = recursion.prepare(constants, both[0], *now)
    carry, output = recursion.advance(constants, plan, both[1], now[0])
    return (state, carry), (output, kept), plan


def _take(tree: Any, rows: Array) -> Any:
    return jax.tree.map(lambda leaf: leaf.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False), tree)


def _zeros(shapes: Any, *leading: int) -> Any:
    return jax.tree.map(lambda leaf: jnp.zeros((*leading, *leaf.shape), leaf.dtype), shapes)


class _Watch(NamedTuple):
    """The search for a fixed point, counted in blocks."""

    anchor: Any  # the state when it last moved
    quiet: Array  # since then
    age: Array  # since the keys last changed


class _Blocks:
    """One sweep in blocks. The first block is the short one, so that later blocks overwrite its padding."""

    def __init__(
        self,
        recursion: Recursion,
        schedule: Schedule,
        constants: Any,
        start: tuple[Any, Any],
        xs: Any,
        keys: Array | None,
        table: Any,
        rows: Array | None,
    ) -> None:
        self.recursion, self.schedule, self.constants, self.start = recursion, schedule, constants, start
        self.xs, self.table, self.rows = xs, table, rows
        self.steps = len(jax.tree.leaves(xs)[0])
        one = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), (xs, table))
        _, self.results, self.plan = jax.eval_shape(lambda *a: _step(recursion, *a), constants, start, one)

        # Settling is noticed up to two blocks late, so short series take short blocks.
        row_bytes = max(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves((one, self.results)))
        fitting = LARGEST_BLOCK_BYTES // row_bytes
        self.size = min(self.steps, max(4, min(fitting, 64, max(8, self.steps // 64))))
        self.count = -(-self.steps // self.size)
        self.padding = self.count * self.size - self.steps
        self.repeats = None if keys is None or self.count < 3 else self._repeats(keys)

    def _repeats(self, keys: Array) -> Array:
        """For each block, whether all of its steps have the keys of the step before it."""
        same = (keys[1:] == keys[:-1]).reshape(self.steps - 1, -1)
        same = jnp.pad(same[::-1] if self.recursion.reverse else same, ((self.padding + 1, self.size), (0, 0)))
        return same.reshape(self.count + 1, -1).all(1)

    def _offset(self, block: Array) -> Array:
        travelled = jnp.maximum(block * self.size - self.padding, 0)
        return self.steps - self.size - travelled if self.recursion.reverse else travelled

    def _read(self, tree: Any, block: Array) -> Any:
        offset = self._offset(block)
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, offset, self.size, allow_negative_indices=False), tree)

    def _write(self, tree: Any, block: Array, values: Any) -> Any:
        def write(leaf: Array, value: Array) -> Array:
            value = jnp.broadcast_to(value, (self.size, *leaf.shape[1:]))
            return lax.dynamic_update_slice_in_dim(leaf, value, self._offset(block), 0, allow_negative_indices=False)

        return jax.tree.map(write, tree, values)

    def run(self) -> Swept:
        zero = jnp.int32(0)
        outputs, kept = _zeros(self.results, self.steps)
        skips = self.repeats is not None
        rows = jnp.arange(self.steps, dtype=jnp.int32) if skips and not self.recursion.fills else None
        first = zero, _Watch(self.start[0], zero, zero) if skips else None, Swept(*self.start, outputs, kept, rows)
        return lax.while_loop(lambda partial: partial[0] < self.count, self._dear_then_cheap, first)[2]

    def _dear_then_cheap(self, partial: tuple[Array, Any, Swept]) -> tuple[Array, Any, Swept]:
        block, watch, swept = partial
        table = self._read(self.table, block) if self.rows is None else _take(self.table, self._read(self.rows, block))
        length = jnp.where(block == 0, self.size - self.padding, self.size).astype(jnp.int32)
        repeats = None if self.repeats is None else at(self.repeats, block)
        dear = one_kernel(self._dear) if self.schedule.dear_kernel else self._dear
        both, plan, (outputs, kept), watch, settled = dear(
            self.constants, (swept.state, swept.carry), (self._read(self.xs, block), table), length, watch, repeats
        )
        written = self._write((swept.outputs, swept.kept), block, (outputs, kept))
        swept = Swept(both[0], both[1], written[0], written[1], swept.rows)
        if self.repeats is None:
            return block + 1, watch, swept

        last = 0 if self.recursion.reverse else self.size - 1
        cheap = one_kernel(self._cheap) if self.schedule.cheap_kernel else self._cheap
        repeated = at(kept, last) if self.recursion.fills else self._offset(block) + last

        def repeat(inner: tuple[Array, Any, Any]) -> tuple[Array, Any, Any]:
            block, carry, written = inner
            carry, outputs = cheap(self.constants, plan, carry, self._read(self.xs, block))
            return block + 1, carry, self._write(written, block, (outputs, repeated))

        target = "kept" if self.recursion.fills else "rows"
        first = block + 1, swept.carry, (swept.outputs, getattr(swept, target))
        block, carry, written = lax.while_loop(lambda inner: settled & at(self.repeats, inner[0]), repeat, first)
        return block, watch, swept._replace(carry=carry, outputs=written[0], **{target: written[1]})

    def _dear(self, constants: Any, both: Any, xs: Any, length: Array, watch: Any, repeats: Any) -> tuple[Any, ...]:
        def step(i: Array, partial: tuple[Any, Any, Any, Any]) -> tuple[Any, Any, Any, Any]:
            _, both, _, written = partial
            i = self.size - 1 - i if self.recursion.reverse else i
            # The barrier keeps XLA from reading the block again in every operation that uses the step.
            after, results, plan = _step(self.recursion, constants, both, lax.optimization_barrier(at(xs, i)))
            return both[0], after, plan, put(written, i, results)

        first = both[0], both, _zeros(self.plan), _zeros(self.results, self.size)
        before, both, plan, results = lax.fori_loop(jnp.int32(0), length, step, first)
        if watch is None:
            return both, plan, results, None, None

        # The last step must agree as well, or a cycle whose period divides the block would pass.
        state, unchanged = both[0], self.recursion.unchanged
        still = repeats & unchanged(watch.anchor, state) & unchanged(before, state)
        watch = _Watch(
            select(still, watch.anchor, state), jnp.where(still, watch.quiet + 1, 0), jnp.where(repeats, watch.age + 1, 0)
        )
        # A recursion that was slow to come this far is still creeping, so the wait grows with its age.
        return both, plan, results, watch, watch.quiet > watch.age // 16

    def _cheap(self, constants: Any, plan: Any, carry: Any, xs: Any) -> tuple[Any, Any]:
        advance, reverse = self.recursion.advance, self.recursion.reverse
        return lax.scan(lambda carry, x: advance(constants, plan, carry, x), carry, xs, reverse=reverse)
