"""Paths of states given a whole series, by backward sampling.

The parent of a state is redrawn among its own ancestor and a few rivals drawn by weight, in proportion to the
transition's density. That leaves the backward kernel invariant, and its cost does not depend on the number of
particles (Dau and Chopin, On backward smoothing algorithms, 2023). Without a density the ancestor stays.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.loop import at
from jaxinf._core.maths import select
from jaxinf.particle.batches import has_density, log_densities
from jaxinf.particle.cloud import Cloud, picked, where_each
from jaxinf.particle.draws import seeds_for, uniforms
from jaxinf.particle.resampling import independent_draws, taken
from jaxinf.particle.series import READ, Now, Series

_RIVALS = 16


def history_of(flow: Any, cloud: Cloud, ancestors: Array, now: Now) -> tuple[Any, Array, Array]:
    """What `walk_back` needs of each step."""
    return cloud.particles, cloud.weights, ancestors


def walk_back(series: Series, history: Any, draws: int, read: Callable[[Any, Any, Array], Any]) -> Any:
    """For each step, `read(states, next states, indices of the states)`. The last step is its own next."""
    flow, nows = series.flow, series.nows
    last = len(nows.step) - 1

    def step(later: tuple[Any, Array], index: Array) -> tuple[Any, Any]:
        (children, chosen), (particles, weights, ancestors) = later, at(history, index)
        now, after = at(nows, index), at(nows, jnp.minimum(index + 1, last))
        seeds = seeds_for(now.seeds[READ], index, 2)
        pool = independent_draws(seeds[0], weights, draws + _RIVALS)
        law, inputs = flow.dynamics.at(after.moment).transition, after.moment.inputs
        if has_density(law):
            chosen = _redrawn(
                seeds[1], lambda x: log_densities(law, children, x, inputs), particles, chosen, pool
            )
        # Paths start at the last step, or before padding over which the model broke down.
        chosen = jnp.where(jnp.isnan(next_weight(index)) | (index == last), pool[:draws], chosen)
        states = picked(particles, chosen)
        return (states, taken(ancestors, chosen)), read(
            states, select(index == last, states, children), chosen
        )

    def next_weight(index: Array) -> Array:
        return at(history[1], jnp.minimum(index + 1, last))[0]

    zeros = jnp.zeros(draws, np.int32)
    return lax.scan(step, (picked(at(history[0], last), zeros), zeros), nows.step, reverse=True)[1]


def _redrawn(
    seed: Array, densities: Callable[[Any], Array], particles: Any, own: Array, pool: Array
) -> Array:
    """Metropolis steps from each path's own ancestor. Path i meets the rivals from `pool[i]` on."""
    draws, rivals = len(own), picked(particles, pool)

    def challenge(turn: Array, present: tuple[Array, Array]) -> tuple[Array, Array]:
        indices, states = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, turn, draws), (pool, rivals))
        density = densities(states)
        chances = uniforms(seeds_for(seed, turn, 1)[0], (draws,), density.dtype)
        return where_each(chances < jnp.exp(density - present[1]), (indices, density), present)

    return lax.fori_loop(np.int32(0), np.int32(_RIVALS), challenge, (own, densities(picked(particles, own))))[
        0
    ]
