"""Filtering, smoothing and the score of a chain. These are values only: `derivatives` adds the rules."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.loop import put
from jaxinf._core.maths import compensated_add, nan_unless, select
from jaxinf._core.parallel import SEQUENTIAL, Order, Parallel, in_order, may_be_parallel
from jaxinf.emissions import Custom, Evidence
from jaxinf.emissions.probabilities import log_of
from jaxinf.hmm.chain import Chain, length_of, reported
from jaxinf.hmm.messages import both_messages, messages
from jaxinf.hmm.model import HMM, initial_of
from jaxinf.hmm.schedule import in_blocks, largest
from jaxinf.hmm.transitions import Transition, as_operator


class Marginals(NamedTuple):
    """The posterior of a chain given all its evidence."""

    probs: Float[Array, "time state"]
    transition_counts: Float[Array, "state target"]
    pairwise: Float[Array, "time-1 state target"] | None


class Score(NamedTuple):
    """The gradient of the log-likelihood in the fields of a chain."""

    initial: Float[Array, " state"]
    transition: Transition
    evidence: Evidence


def streamed_log_likelihood(
    model: HMM, series: Float[Array, "time coordinate"], valid: Array, order: Order = SEQUENTIAL
) -> Array:
    """The log-likelihood, a block of steps at a time, so that no table of likelihoods is held."""
    states = as_operator(model.transition).states
    if isinstance(model.emission, Custom) and order is None and may_be_parallel(order, len(series), states):
        model = HMM(model.initial, model.transition, model.emission.without_closure(series[0]))

    def parallel(block: int, *args: Any) -> Array:
        return _streamed(Parallel(block), *args)

    return in_order(order, partial(_streamed, SEQUENTIAL), parallel, len(series), states)(
        model, series, valid
    )


def _streamed(order: Order, model: HMM, series: Float[Array, "time coordinate"], valid: Array) -> Array:
    length, initial, operator = length_of(series), initial_of(model), as_operator(model.transition)
    blocks = in_blocks(
        series,
        entries_per_step=initial.size,
        fill=jnp.nan,
        steps=order.block if isinstance(order, Parallel) else None,
    )
    offsets = jnp.arange(blocks.shape[1], dtype=jnp.int32)

    def run(kind: Any) -> Array:
        transition, prior = operator.forward().map(kind.of), log_of(initial)

        def absorb(carry: tuple[Any, Array, tuple[Array, Array]], block: Array) -> tuple[Any, None]:
            before, done, sums = carry
            log = model.emission.evidence(block).merged()
            weights, first, shift = _weights(kind, log, jnp.where(done == 0, prior, 0), offsets)
            joint = messages(transition, weights, -done, select(done == 0, first, before), order)
            term = _log_likelihood(joint.sum(1), shift, done + offsets < length)
            return (joint[-1], done + len(block), compensated_add(*sums, term)), None

        zero = jnp.zeros((), series.dtype)
        return lax.scan(absorb, (kind.of(initial), jnp.int32(0), (zero, zero)), blocks)[0][2][0]

    return reported(operator.in_fitting_numbers(run), valid)


def forward_pass(kind: Any, chain: Chain) -> tuple[Array, Any, Any]:
    """The log-likelihood, then the filtered probabilities and each step's weights in some kind of number."""
    weights, first, shift = _weights(kind, chain.evidence.merged(), log_of(chain.initial), chain.times)
    joint = messages(chain.operator.forward().map(kind.of), weights, jnp.int32(0), first, chain.order)
    total = joint.sum(1)
    value = reported(_log_likelihood(total, shift, chain.times < chain.length), chain.valid)
    return value, joint / total, weights


def filtered(chain: Chain) -> tuple[Array, Float[Array, "time state"]]:
    """The log-likelihood, and the distribution of each state given the evidence so far."""

    def run(kind: Any) -> tuple[Array, Array]:
        value, probs, _ = forward_pass(kind, chain)
        return value, nan_unless(jnp.isfinite(value), probs.real())

    return chain.operator.in_fitting_numbers(run)


def smoothed(chain: Chain, pairwise: bool) -> tuple[Array, Marginals]:
    """The log-likelihood and the posterior."""

    def run(kind: Any) -> tuple[Array, Marginals]:
        both = _two_filters(kind, chain)

        def expected(moves: Transition) -> Transition:
            flows = moves.flows(both.leaving, both.arriving)
            return moves.map(lambda probs, flow: (flow * kind.of(probs)).real(), flows)

        counts = expected(chain.operator).total()
        pairs = expected(chain.operator.for_each(len(chain.times) - 1)).table() if pairwise else None
        marginals = Marginals((both.joint * both.back / both.overlap).real(), counts, pairs)
        return both.log_likelihood, nan_unless(jnp.isfinite(both.log_likelihood), marginals)

    return chain.operator.in_fitting_numbers(run)


def scored(chain: Chain) -> tuple[Array, Score]:
    """The log-likelihood and its gradient, which is zero if the value is not finite.

    Each entry is the mass of the paths through that parameter with the parameter left out. Nothing is
    divided by the parameter, so zeros need no special case.
    """
    log, factor = chain.evidence

    def run(kind: Any) -> tuple[Array, Score]:
        both = _two_filters(kind, chain, keep_ahead=factor is not None)
        back = both.back * both.counted
        first = kind.exp(chain.evidence.merged()[0] - both.shift[0]) * (both.back[0] * both.counted[0])
        initial = _saturated(chain.initial, first)
        transition = chain.operator.map(_saturated, chain.operator.flows(both.leaving, both.arriving))
        by_factor = None
        if factor is not None:
            unfactored = log - both.shift
            unfactored = kind.exp(put(unfactored, jnp.int32(0), unfactored[0] + log_of(chain.initial)))
            by_factor = _saturated(factor, both.ahead * unfactored * back)
        score = Score(initial, transition, Evidence((both.joint * back).real(), by_factor))
        finite = jnp.isfinite(both.log_likelihood)
        return both.log_likelihood, jax.tree.map(lambda leaf: jnp.where(finite, leaf, 0), score)

    return chain.operator.in_fitting_numbers(run)


class _TwoFilters(NamedTuple):
    """The forward and backward passes. A step has the posterior `joint * back / overlap`."""

    log_likelihood: Array
    shift: Float[Array, "time 1"]  # what `_weights` took out of the log-likelihoods
    ahead: Any  # `joint` without the step's own weight; None unless asked for
    joint: Any
    back: Any
    overlap: Any
    counted: Any  # 1 / overlap, and zero over padding
    leaving: Any  # the pair (t, t + 1) has the posterior leaving[t, i] A[i, j] arriving[t, j]
    arriving: Any


def _two_filters(kind: Any, chain: Chain, keep_ahead: bool = False) -> _TwoFilters:
    weights, first, shift = _weights(kind, chain.evidence.merged(), log_of(chain.initial), chain.times)
    last, real = jnp.maximum(chain.length - 1, 0), chain.times < chain.length
    onward, backward = chain.operator.forward().map(kind.of), chain.operator.backward().map(kind.of)
    forward, back = both_messages(
        onward, backward, weights, first, last, chain.order, weighted=not keep_ahead
    )
    ahead, joint = (forward, put(forward * weights, jnp.int32(0), first)) if keep_ahead else (None, forward)
    total, overlap = joint.sum(1), (joint * back).sum(1)
    counted = kind.of(real[:, None].astype(shift.dtype)) / overlap
    return _TwoFilters(
        reported(_log_likelihood(total, shift, real), chain.valid),
        shift,
        ahead,
        joint,
        back,
        overlap,
        counted,
        leaving=(joint / total)[:-1],
        arriving=(weights * back * counted)[1:],
    )


def _weights(kind: Any, log: Array, prior: Array, times: Array) -> tuple[Any, Any, Float[Array, "time 1"]]:
    """Each step's likelihoods over their largest, the same for the first step with the prior, and the logs.

    The first step stays apart because choosing it entry by entry triples the cost of `exp`.
    """
    shift, first_shift = largest(log, 1), largest(log[0] + prior, 0)
    # The shift goes first, so that a large common part does not round the prior away.
    first = kind.exp(log[0] - first_shift + prior)
    return kind.exp(log - shift), first, jnp.where(times[:, None] == 0, first_shift[0], shift)


def _log_likelihood(totals: Any, shift: Array, real: Array) -> Array:
    return jnp.where(real, (totals.log() + shift)[:, 0], 0).sum()


def _saturated(parameter: Array, mass: Any) -> Array:
    """At a zero the true gradient can pass any float. A finite one still vanishes against a zero tangent."""
    largest_float = float(jnp.finfo(parameter.dtype).max)
    # NaN is an overflow times the zero of padding.
    gradient = jnp.where(mass.real() > 0, mass.real(), 0)
    # The margin lets the gradients of many steps or members be added.
    return jnp.minimum(gradient, jnp.where(parameter == 0, largest_float * 2.0**-32, largest_float))
