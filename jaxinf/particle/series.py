"""The loop of a particle filter, and its derivative.

Values come from a plain pass. Derivatives come from a tracked pass with the same random numbers, in which
each weight also carries the derivative of the probability with which its particle was drawn (Ścibior and
Wood, Differentiable particle filtering without modifying the forward pass, 2021).
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxinf._core.loop import at
from jaxinf._core.maths import constant_unless, select
from jaxinf._core.members import in_any_member
from jaxinf._core.rules import with_its_rule
from jaxinf.kalman.stepwise.spread import change
from jaxinf.particle.cloud import Cloud, Moved, absorbed, resampled
from jaxinf.particle.draws import seeds_for
from jaxinf.statespace.simulate import no_answer

# The seeds of a step, by their use.
RESAMPLE, MOVE, RIVAL, READ = range(4)
USES = 4
# From this many particles × steps, reverse mode keeps only the start of each stretch of time.
_MOST_KEPT = 2**22


class Now(NamedTuple):
    """One step, or with time first all of them."""

    step: Array
    seeds: Array
    is_observed: Array
    moment: Any


class Flow(Protocol):
    """How the particles of a model move and are weighed. It is a pytree of arrays."""

    @property
    def may_be_pathwise(self) -> bool:
        """Whether `Moved.is_pathwise` can be true."""

    def forgetting(self, cloud: Cloud) -> Cloud:
        """The cloud without the derivatives that fade with time."""

    def shown(self, particles: Any) -> Any:
        """What a result holds of the particles. It has one form, whether they are tracked or not."""

    def completed(
        self, result: Any, run: Callable[["Series"], Any], series: "Series", is_moving: "Series", end: Cloud
    ) -> Any:
        """The result of the tracked `run(series)`, with the derivatives that its particles cannot see."""

    def first(self, log_weights: Array, now: Now, is_tracked: bool) -> Moved:
        """The particles of the first step."""

    def advanced(self, particles: Any, log_weights: Array, now: Now, is_tracked: bool) -> Moved:
        """The particles of a later step."""


class Series(NamedTuple):
    """A filter with its data."""

    flow: Any
    nows: Now
    length: Array  # without the padding
    start: Cloud


Reader = Callable[[Any, Cloud, Array, Now], Any]  # of the flow, the cloud, its ancestors and the step


def series_of(flow: Flow, moments: Any, observed: Array, matters: Array, seed: Array, start: Cloud) -> Series:
    """`observed` has shape (time, coordinates), and `matters` is false over padding."""
    steps = lax.iota(np.int32, len(observed))
    nows = Now(steps, seeds_for(seed, steps, USES), observed.any(1), moments)
    return Series(flow, nows, matters.sum(dtype=np.int32), start)


def follow(method: Any, series: Series, read: Reader | None = None) -> tuple[Cloud, Any]:
    """The last cloud, and what `read` makes of each step. Readings are NaN from a failure on.

    A failure over padding leaves the status and the log-likelihood alone.
    """

    def run(series: Series, plain: Any, is_moving: Any) -> Any:
        if plain is None:
            return _pass(method, read, series, None)
        end = plain[0]
        limit = series.length if read is None else np.int32(len(series.nows.step))
        limit = jnp.where(end.status == 0, limit, jnp.minimum(limit, end.failed_step))
        is_sound = (end.status == 0) | (end.failed_step >= series.length)
        series = constant_unless(is_sound, series)
        tracked = functools.partial(_pass, method, read, limit=limit)
        result = series.flow.completed(tracked(series), tracked, series, is_moving, end)
        return constant_unless(is_sound, result)

    end, readings = with_tracking(run, series)
    is_lost = (end.status != 0) & (series.nows.step >= end.failed_step)
    readings = jax.vmap(blanked)(is_lost, readings)
    is_sound = end.failed_step >= series.length
    last = blanked(end.status != 0, (end.particles, end.weights))
    status, failed_step = jnp.where(is_sound, 0, end.status), jnp.where(is_sound, -1, end.failed_step)
    return end._replace(particles=last[0], weights=last[1], status=status, failed_step=failed_step), readings


def blanked(condition: Array, tree: Any) -> Any:
    """The pytree, or if the condition holds NaN, and zero for integers."""
    return jax.tree.map(lambda leaf: jnp.where(condition, no_answer(leaf), leaf), tree)


def with_tracking(run: Callable[[Any, Any, Any], Any], arguments: Any) -> Any:
    """The values of `plain = run(arguments, None, None)`, with the derivatives of `run(arguments, plain, _)`.

    That last argument has a boolean for each leaf of the first: whether it is differentiated.
    """
    leaves, structure = jax.tree.flatten(arguments)

    @jax.custom_jvp
    def evaluate(leaves: list[Any]) -> Any:
        return run(jax.tree.unflatten(structure, leaves), None, None)

    @functools.partial(evaluate.defjvp, symbolic_zeros=True)
    def _(primals: tuple[list[Any]], tangents: tuple[list[Any]]) -> tuple[Any, Any]:
        (leaves,), plain = primals, with_its_rule(evaluate, *primals)
        moving = {i: slope for i, slope in enumerate(tangents[0]) if not isinstance(slope, SymbolicZero)}

        def tracked(values: dict[int, Array]) -> Any:
            own = jax.tree.unflatten(structure, [values.get(i, leaf) for i, leaf in enumerate(leaves)])
            return run(
                own,
                lax.stop_gradient(plain),
                jax.tree.unflatten(structure, [i in moving for i in range(len(leaves))]),
            )

        return plain, jax.jvp(tracked, ({i: leaves[i] for i in moving},), (moving,))[1]

    return evaluate(leaves)


def floats_of(tree: Any) -> list[Array]:
    """The leaves that can have derivatives."""
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]


def with_derivatives_of(
    terms: Callable[[Any], list[Array]], arguments: Any, is_needed: Array, result: Any
) -> Any:
    """The result. If needed, `floats_of(result)` gain the derivatives of `terms(arguments)`."""
    zeros = [jnp.zeros_like(leaf) for leaf in floats_of(result)]
    # Without the checkpoint, the branch that is not taken would fill a history with zeros.
    found = iter(lax.cond(in_any_member(is_needed), jax.checkpoint(terms), lambda _: zeros, arguments))
    return jax.tree.map(lambda leaf: leaf + _finite_change(next(found)) if floats_of(leaf) else leaf, result)


def _finite_change(value: Array) -> Array:
    return change(jnp.where(jnp.isfinite(value), value, 0))


def _pass(method: Any, read: Reader | None, series: Series, limit: Array | None) -> tuple[Cloud, Any]:
    """With a limit it is tracked, and the steps from the limit on have no derivative."""
    flow, nows, _, start = series
    is_tracked, count, steps = limit is not None, len(start.weights), len(nows.step)

    def gated(now: Now, tree: Any) -> Any:
        return tree if limit is None else constant_unless(now.step < limit, tree)

    def step(before: Cloud, now: Now) -> tuple[Cloud, Any, Array]:
        own, cloud, now = gated(now, (flow, before, now))
        particles, log_weights, ancestors, is_drawn = resampled(
            now.seeds[RESAMPLE], cloud, method, is_tracked
        )
        moved = own.advanced(particles, log_weights, now, is_tracked)
        cloud = absorbed(cloud, moved, now.is_observed, now.step)
        cloud, reading = gated(now, (cloud, read and read(own, cloud, ancestors, now)))
        if limit is not None:
            cloud = cloud._replace(total=jnp.where(now.step < limit, cloud.total, before.total))
        return cloud, reading, is_drawn & moved.is_pathwise

    now = at(nows, 0)
    own, now = gated(now, (flow, now))
    cloud = absorbed(start, own.first(start.log_weights, now, is_tracked), now.is_observed, now.step)
    cloud, first = gated(now, (cloud, read and read(own, cloud, lax.iota(np.int32, count), now)))
    later = jax.tree.map(lambda leaf: leaf[1:], nows)
    lag = math.isqrt(count) + 16
    if not is_tracked:
        cloud, rest = lax.scan(lambda cloud, now: step(cloud, now)[:2], cloud, later)
    elif flow.may_be_pathwise and steps > 2 * lag:
        cloud, rest = _with_lag(step, flow, cloud, later, lag)
    else:
        cloud, rest = _recomputed(lambda cloud, now: step(cloud, now)[:2], cloud, later, count)
    cloud = cloud._replace(particles=flow.shown(cloud.particles))
    return cloud, jax.tree.map(lambda one, others: jnp.concatenate([one[None], others]), first, rest)


def _with_lag(step: Callable[..., Any], flow: Flow, cloud: Cloud, nows: Now, lag: int) -> tuple[Cloud, Any]:
    """Follow derivatives back through between `lag` and twice as many resamplings, and no further.

    Ancestries merge, so the variance of a derivative along whole paths grows as time². Two copies of the
    cloud differ only in their derivatives. The older is read, and the younger replaces it after each `lag`.
    """

    def both(carry: tuple[Cloud, Cloud, Array], now: Now) -> tuple[Any, Any]:
        older, younger, age = carry
        older, reading, counts = step(older, now)
        younger = step(_with_values_of(carry[0], younger), now)[0]._replace(
            total=older.total, error=older.error
        )
        age += counts.astype(np.int32)
        is_over = age >= lag
        return select(is_over, (younger, flow.forgetting(younger), 0), (older, younger, age)), reading

    (cloud, _, _), readings = _recomputed(both, (cloud, cloud, jnp.int32(0)), nows, len(cloud.weights))
    return cloud, readings


def _with_values_of(source: Any, tree: Any) -> Any:
    """So that rounding cannot part two copies."""

    def merged(value: Array, leaf: Array) -> Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return value
        return lax.stop_gradient(value) + _finite_change(leaf)

    return jax.tree.map(merged, source, tree)


def _recomputed(step: Callable[..., Any], carry: Any, nows: Now, count: int) -> tuple[Any, Any]:
    """`lax.scan`, whose reverse mode keeps one cloud for each step or, if that is much, for √time steps."""
    step, steps = jax.checkpoint(step, prevent_cse=False), len(nows.step)
    if steps * count < _MOST_KEPT or steps < 16:
        return lax.scan(step, carry, nows)
    width = math.isqrt(steps)
    whole = steps - steps % width
    stretches = jax.tree.map(lambda leaf: leaf[:whole].reshape(-1, width, *leaf.shape[1:]), nows)
    stretch = jax.checkpoint(functools.partial(lax.scan, step), prevent_cse=False)
    carry, most = lax.scan(stretch, carry, stretches)
    carry, rest = lax.scan(step, carry, jax.tree.map(lambda leaf: leaf[whole:], nows))
    return carry, jax.tree.map(lambda a, b: jnp.concatenate([a.reshape(whole, *b.shape[1:]), b]), most, rest)
