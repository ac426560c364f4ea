"""The most probable path through a chain."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxinf._core.loop import at, put
from jaxinf.emissions.probabilities import log_of
from jaxinf.hmm.chain import Chain, reported
from jaxinf.hmm.numbers import Best
from jaxinf.hmm.schedule import first_largest, in_groups, largest, over_time, scan_rows
from jaxinf.hmm.transitions import Transition


def best_path(chain: Chain) -> tuple[Array, Int[Array, " time"]]:
    """The joint log-probability of the best path and the evidence, and the path."""
    prior, moves, log = log_of(chain.initial), chain.operator, chain.evidence.merged()
    search = in_groups(_search, log.size)
    states, possible = search(*lax.stop_gradient((prior, moves, log)), jnp.maximum(chain.length - 1, 0))
    # Summed along the path, the value has its derivatives for free.
    taken = moves.log_probability(states[:-1], states[1:])
    terms = jnp.concatenate([prior[states[:1]], taken]) + log[chain.times, states]
    value = jnp.where(possible, jnp.where(chain.times < chain.length, terms, 0).sum(), -jnp.inf)
    return reported(value, chain.valid), jnp.where(possible & chain.valid, states, -1)


def _search(
    prior: Array, moves: Transition, log: Float[Array, "time state"], last: Array
) -> tuple[Array, Array]:
    """The best path to step `last`, and whether it is possible.

    Only scores are stored. The way back repeats one column of each maximisation, which costs less than
    tracking where every maximum came from.
    """
    table = scan_rows(_advance, moves.forward().map(Best.of), prior, log)
    final, into = at(table, last), moves.backward().map(Best.of)
    states = over_time(_way_back, len(prior), into)(
        into, table, jnp.full(len(log), first_largest(final)), last
    )
    return states, largest(final, 0)[0] > -jnp.inf


def _advance(moves: Any, scores: Array, row: Array, t: Array) -> tuple[Array, Array]:
    """The log-probability of the best path into each state at step t, up to a constant."""
    # Both terms are kept near zero, or float32 would soon be too coarse to tell the paths apart.
    arriving = moves.at(t - 1).push(Best(scores)).log - largest(scores, 0)
    scores = jnp.where(t == 0, scores, arriving) + (row - largest(row, 0))
    return scores, scores


def _way_back(into: Any, table: Float[Array, "time state"], states: Array, last: Array) -> Array:
    """The path, given `states` filled with its state at step `last`."""

    def step(done: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (later, states), t = carry, len(table) - 1 - done
        scores = Best(at(table, t))
        state = jnp.where(t >= last, later, first_largest((scores * into.at(t).row(later, scores)).log))
        return state, put(states, t, state)

    # The count is fixed: under `vmap` on an accelerator, a varying one would copy the path at each step.
    return lax.fori_loop(jnp.int32(0), jnp.int32(len(table)), step, (states[0], states))[1]
