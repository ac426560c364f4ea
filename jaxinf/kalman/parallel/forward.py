"""The filter in lanes: first a block's covariances, which ignore the data, and then its means."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.loop import at, put
from jaxinf._core.maths import divide_or_zero, select
from jaxinf._core.sweep import Swept, Table
from jaxinf.gaussian.algebra import Recall
from jaxinf.kalman.forward import Keep, Plan, Running, Spread, filtering, running_from
from jaxinf.kalman.model import Moment, in_force, unless_padding
from jaxinf.kalman.parallel.blocks import Filtered
from jaxinf.kalman.parallel.lanes import (
    Affine,
    accumulated,
    factors_differ,
    is_finite,
    lane,
    meets,
    passed_on,
    repeated,
    zeros_from,
)
from jaxinf.kalman.parallel.summaries import guessed_starts, responses
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.matrix import apply, identity_like, padded, product

# A lane whose seam is open starts again from where its neighbour ended. That soon closes it if the filter
# forgets, and it costs far less than the sequential engine.
MOST_ATTEMPTS = 8


def filter_block(keep: Keep, constant: Any, start: tuple[Spread, Array], xs: Any) -> Filtered:
    """Filter the steps `xs`, which are in lanes, from a covariance state and a predicted mean."""
    in_lanes = repeated(constant, xs[1].shape[-1])
    spread, (plans, kept), closed = _covariances(keep, constant, start[0], xs)
    transfers = _transfers(in_lanes, plans, xs[0])
    starts, running, outputs = _means(keep, in_lanes, start[1], transfers, plans, xs)

    # The terms of a predicted mean: what it carried in, and innovations, whose own may be far larger.
    gains = jax.vmap(product)(jnp.abs(plans.update.gain), jnp.abs(plans.update.decorrelate)).max(0)
    corrections = apply(gains, running.scale)
    moved = apply(jnp.abs(in_force(in_lanes, at(xs[0], len(xs[1]) - 1))[0].matrix), corrections)
    terms = jnp.abs(running.predicted) + apply(jnp.abs(transfers), jnp.abs(starts)) + corrections + moved
    closed &= meets(starts[..., 1:], running.predicted[..., :-1], terms[..., :-1])

    total, mean = (running.total - running.error).sum(-1), lane(running.predicted, -1)
    running = Running(
        mean, total, jnp.zeros_like(total), running.scale.max(-1), running.contradiction.max(-1)
    )
    return Filtered(Swept(spread, running, outputs, Table(kept, None), jnp.bool(True)), transfers, closed)


def _prepared(keep: Keep, constant: Any, start: Spread, xs: Any) -> tuple[Spread, tuple[Plan, Any]]:
    """The covariance recursion along a stretch."""

    def step(spread: Spread, now: Any) -> tuple[Spread, Any]:
        spread, *found = filtering(keep).prepare(constant, spread, now, None)
        return spread, tuple(found)

    return lax.scan(step, start, xs)


def _covariances(keep: Keep, constant: Any, first: Spread, xs: Any) -> tuple[Spread, Any, Array]:
    """The state after a block, each step's plan and what it keeps, and whether the seams closed."""
    lanes = xs[1].shape[-1]
    run = functools.partial(_prepared, keep, repeated(constant, lanes), xs=xs)
    shapes = jax.eval_shape(run, repeated(first._replace(flat=None), lanes))
    unknown, empty = zeros_from(shapes)
    skipped, first, head = _while_flat(keep, constant, first, xs, empty)
    flat, first = first.flat, first._replace(flat=None)
    places = jnp.arange(lanes, dtype=jnp.int32)

    def attempt(partial: Any) -> Any:
        count, starts, *_ = partial
        ends, tables = run(starts)
        arrived = passed_on(first, ends)
        differs = factors_differ(arrived.filtered, starts.filtered)
        is_open = (differs | ~is_finite((arrived, starts))) & (places > skipped)
        return count + 1, select(is_open, arrived, starts), is_open.any(), ends, tables

    guess = guessed_starts(repeated(constant, lanes), first, skipped, xs)
    _, starts, is_open, ends, (plans, kept) = lax.while_loop(
        lambda partial: partial[2] & (partial[0] < MOST_ATTEMPTS),
        attempt,
        (jnp.int32(0), guess, jnp.bool(True), unknown, empty),
    )
    if keep == "all":
        arrived = jnp.where(
            places > skipped, passed_on(first, ends).filtered.variances, starts.filtered.variances
        )
        recall = _across_seam(at(kept.recall, 0), starts.filtered.variances, arrived)
        kept = kept._replace(recall=put(kept.recall, 0, recall))
    tables, last = (plans, kept), lane(ends, -1)
    if flat is not None:
        tables, last = select(places < skipped, head, tables), select(skipped == lanes, first, last)
    return last._replace(flat=flat), tables, ~is_open


def _across_seam(recall: Recall, assumed: Array, arrived: Array) -> Recall:
    """A lane's first regression, for the sources that its neighbour ended with.

    A source that is only rounding error may have any variance on either side, and a backward pass that took
    one for the other would be wrong in the first digit.
    """
    fresh, (loadings, variances) = (assumed == 0) & (arrived != 0), recall.noise
    ratios = jnp.where(assumed == 0, 1, divide_or_zero(jnp.sqrt(arrived), jnp.sqrt(assumed)))[:, None]
    # The noise's leading sources are the recalled ones, so one without variance leaves its place free.
    spare, own = (0, len(variances) - len(fresh)), np.eye(*loadings.shape[:2], dtype=loadings.dtype)
    fresh, arrived = padded(fresh, spare), padded(arrived, spare)
    noise = Factor(jnp.where(fresh, own[..., None], ratios * loadings), jnp.where(fresh, arrived, variances))
    return Recall(ratios * recall.from_innovation, ratios * recall.from_posterior, noise)


def _while_flat(keep: Keep, constant: Any, first: Spread, xs: Any, empty: Any) -> tuple[Array, Spread, Any]:
    """Take lanes one by one while a source is flat. Returns their number, the next state and the tables."""
    if first.flat is None:
        return jnp.int32(0), first, None

    def one_lane(partial: Any) -> Any:
        index, spread, tables = partial
        spread, own = _prepared(keep, constant, spread, lane(xs, index))
        into_lane = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=-1)
        return index + 1, spread, jax.tree.map(into_lane, tables, own)

    def is_flat(partial: Any) -> Array:
        return (partial[0] < xs[1].shape[-1]) & jnp.any(partial[1].flat.state != 0)

    return lax.while_loop(is_flat, one_lane, (jnp.int32(0), first, empty))


def _transfers(constant: Any, plans: Plan, moments: Moment) -> Array:
    def step(response: Array, now: tuple[Plan, Moment]) -> tuple[Array, None]:
        transition, emission = in_force(constant, now[1])
        response = responses(now[0].update, emission.matrix, response)[1]
        return unless_padding(now[1], product(transition.matrix, response)), None

    return lax.scan(step, identity_like(in_force(constant, at(moments, 0))[0].matrix), (plans, moments))[0]


def _means(
    keep: Keep, constant: Any, first: Array, transfers: Array, plans: Plan, xs: Any
) -> tuple[Array, Running, Any]:
    """Each lane's first predicted mean, its last carry and its outputs.

    The recursion is affine, so the gaps at the seams give every start's error. From zero that is the usual
    scan. Done again, it adds up errors and not means, which may be far from the origin.
    """

    def run(starts: Array) -> tuple[Running, Any]:
        def step(running: Running, now: Any) -> tuple[Running, Any]:
            return filtering(keep).advance(constant, now[0], running, now[1])

        return lax.scan(step, running_from(starts, xs[1].shape[1]), (plans, xs))

    def correct(_: Array, starts: Array) -> Array:
        ends = run(starts)[0].predicted
        gaps = Affine(transfers, ends - jnp.roll(starts, -1, -1))
        errors = passed_on(jnp.zeros_like(first), accumulated(Affine.then, gaps).offset)
        return passed_on(first, ends + apply(transfers, errors))

    starts = lax.fori_loop(0, 2, correct, passed_on(first, jnp.zeros_like(transfers[0])))
    return starts, *run(starts)
