"""Filtering, smoothing and the score of a chain. These are values only: `derivatives` adds the rules."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.maths import compensated_add, nan_unless
from jaxinf.emissions import Evidence
from jaxinf.hmm import messages
from jaxinf.hmm.chain import Chain, length_of, needs_range, reported, with_prior
from jaxinf.hmm.model import HMM
from jaxinf.hmm.numbers import Scaled, Wide
from jaxinf.hmm.schedule import in_blocks, largest


class Marginals(NamedTuple):
    """The posterior of a chain given all its evidence."""

    probs: Float[Array, "time state"]
    transition_counts: Float[Array, "state state"]
    pairwise: Float[Array, "time-1 state state"] | None


class Score(NamedTuple):
    """The gradient of the log-likelihood in the fields of a chain."""

    initial: Float[Array, " state"]
    transition: Float[Array, "state state"]
    evidence: Evidence


def streamed_log_likelihood(model: HMM, series: Float[Array, "time coordinate"], valid: Array) -> Array:
    """The log-likelihood, a block of steps at a time, so that no table of likelihoods is held."""
    length = length_of(series)
    blocks = in_blocks(series, entries_per_step=model.initial.size * series.shape[1], fill=jnp.nan)
    offsets = jnp.arange(blocks.shape[1], dtype=jnp.int32)

    def run(kind: Any) -> Array:
        transition = kind.of(model.transition)

        def absorb(carry: tuple[Any, Array, tuple[Array, Array]], block: Array) -> tuple[Any, None]:
            before, start, sums = carry
            times = start + offsets
            weights, shift = _weights(kind, model.emission.evidence(block).merged(), model.initial, times)
            joint = messages.forward(transition, weights, times, before)
            term = _log_likelihood(joint.sum(1), shift, times < length)
            return (joint[-1], start + len(block), compensated_add(*sums, term)), None

        zero = jnp.zeros((), series.dtype)
        return lax.scan(absorb, (kind.of(model.initial), jnp.int32(0), (zero, zero)), blocks)[0][2][0]

    return reported(_in_fitting_numbers(run, model.transition), valid)


def filtered(chain: Chain) -> tuple[Array, Float[Array, "time state"]]:
    """The log-likelihood, and the distribution of each state given the evidence so far."""

    def run(kind: Any) -> tuple[Array, Array]:
        weights, shift = _weights(kind, chain.evidence.merged(), chain.initial, chain.times)
        joint = messages.forward(kind.of(chain.transition), weights, chain.times, kind.of(chain.initial))
        total = joint.sum(1)
        value = reported(_log_likelihood(total, shift, chain.times < chain.length), chain.valid)
        return value, nan_unless(jnp.isfinite(value), (joint / total).real())

    return _in_fitting_numbers(run, chain.transition)


def smoothed(chain: Chain, pairwise: bool) -> tuple[Array, Marginals]:
    """The log-likelihood and the posterior."""

    def run(kind: Any) -> tuple[Array, Marginals]:
        both, transition = _two_filters(kind, chain), kind.of(chain.transition)
        counts = (both.leaving.outer_sum(both.arriving) * transition).real()
        pairs = (
            (both.leaving[:, :, None] * transition[None] * both.arriving[:, None]).real()
            if pairwise
            else None
        )
        marginals = Marginals(both.probs, counts, pairs)
        return both.log_likelihood, nan_unless(jnp.isfinite(both.log_likelihood), marginals)

    return _in_fitting_numbers(run, chain.transition)


def scored(chain: Chain) -> tuple[Array, Score]:
    """The log-likelihood and its gradient, which is zero if the value is not finite.

    Each entry is the mass of the paths through that parameter with the parameter left out. Nothing is
    divided by the parameter, so zeros need no special case.
    """
    log, factor = chain.evidence

    def run(kind: Any) -> tuple[Array, Score]:
        both, real = _two_filters(kind, chain), (chain.times < chain.length)[:, None]
        first = kind.exp(chain.evidence.merged()[0] - both.shift[0]) * both.others[0]
        initial = _saturated(jnp.where(real[0], first.real(), 0), chain.initial)
        transition = _saturated(both.leaving.outer_sum(both.arriving).real(), chain.transition)
        by_factor = None
        if factor is not None:
            unfactored = kind.exp(with_prior(log - both.shift, chain.initial, chain.times))
            by_factor = _saturated(jnp.where(real, (unfactored * both.others).real(), 0), factor)
        score = Score(initial, transition, Evidence(jnp.where(real, both.probs, 0), by_factor))
        finite = jnp.isfinite(both.log_likelihood)
        return both.log_likelihood, jax.tree.map(lambda leaf: jnp.where(finite, leaf, 0), score)

    return _in_fitting_numbers(run, chain.transition)


class _TwoFilters(NamedTuple):
    log_likelihood: Array
    probs: Float[Array, "time state"]
    shift: Float[Array, "time 1"]  # what `_weights` took out of the log-likelihoods
    others: Any  # the posterior of each step with its own weight left out
    leaving: Any  # the pair (t, t + 1) has the posterior leaving[t, i] A[i, j] arriving[t, j]
    arriving: Any


def _two_filters(kind: Any, chain: Chain) -> _TwoFilters:
    weights, shift = _weights(kind, chain.evidence.merged(), chain.initial, chain.times)
    ahead, back = messages.both_ways(kind.of(chain.transition), weights, chain.length)
    joint, real = ahead * weights, chain.times < chain.length
    total = joint.sum(1)
    back = back / (joint * back).sum(1)
    moves = kind.of(real[1:, None].astype(shift.dtype))
    return _TwoFilters(
        log_likelihood=reported(_log_likelihood(total, shift, real), chain.valid),
        probs=(joint * back).real(),
        shift=shift,
        others=ahead * back,
        leaving=(joint / total)[:-1],
        arriving=(weights * back)[1:] * moves,
    )


def _in_fitting_numbers(run: Callable[[Any], Any], transition: Array) -> Any:
    return lax.cond(needs_range(transition), partial(run, Wide), partial(run, Scaled))


def _weights(kind: Any, log: Array, initial: Array, times: Array) -> tuple[Any, Float[Array, "time 1"]]:
    """The likelihoods, times the prior at step zero, over the largest of each step; and the log of that."""
    shift = largest(with_prior(log, initial, times), 1)
    # The shift goes first, so that a large common part does not round the prior away.
    return kind.exp(with_prior(log - shift, initial, times)), shift


def _log_likelihood(totals: Any, shift: Array, real: Array) -> Array:
    return jnp.where(real, (totals.log() + shift)[:, 0], 0).sum()


def _saturated(gradient: Array, parameter: Array) -> Array:
    """At a zero the true gradient can pass any float. A finite one still vanishes against a zero tangent."""
    largest_float = float(jnp.finfo(gradient.dtype).max)
    # The margin lets the gradients of many steps or members be added.
    return jnp.minimum(gradient, jnp.where(parameter == 0, largest_float * 2.0**-32, largest_float))
