"""Starts for a switching model: one linear model, refitted to clusters of like stretches of the data."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.maths import divide_or_zero, select, sqrt_or_zero
from jaxinf.emissions.clusters import clustered
from jaxinf.hmm.banded import Banded
from jaxinf.hmm.learning_step import Counts, by_group
from jaxinf.hmm.model import states_of
from jaxinf.kalman import FAMILY as LINEAR
from jaxinf.learning.family import Problem
from jaxinf.learning.names import named_leaves, with_leaves
from jaxinf.learning.patterns import FIXED, Pattern, Patterns
from jaxinf.learning.sequences import Sequences
from jaxinf.switching.model import SwitchingSSM
from jaxinf.switching.variational.em import (
    Expectations,
    chain_of,
    expectations,
    has_closed_form,
    rules_of,
    stepped,
)
from jaxinf.switching.variational.regressions import for_each_regime, is_shared, learnt_parts
from jaxinf.switching.variational.states import States
from jaxinf.switching.variational.terms import eliminated

# Features are averaged over a window whose half-width is drawn between these, evenly in its logarithm.
_WINDOWS = 2, 16
_BLUR = 0.1
# Of the moves' noise: its size, its correlation with the state, and its mean. And the state's level.
_KINDS = 4
# Of EM in each round. In the first few the regimes stay as they were clustered.
_STEPS, _HELD_STEPS = 12, 6
# The probability of staying, beyond an even share.
_STICKINESS = 0.9


def initialized(problem: Problem, key: Array) -> SwitchingSSM:
    """See `Family.initialized`.

    Round zero fits the regimes to the data evenly. Each later one clusters one kind of feature of what that
    fit leaves, and fits the regimes to the clusters. The round with the highest bound wins.
    """
    linear_key, window_key, cluster_key = jax.random.split(key, 3)
    count, dtype = states_of(chain_of(problem.model)), problem.data.groups[0].observations.dtype
    problem = dataclasses.replace(problem, priors={})
    start = _with_sticky_chain(problem, _from_one_regime(problem, count, linear_key), count)
    if not (has_closed_form(problem) and learnt_parts(start.regimes, rules_of(problem).under("regimes"))):
        return start
    patterns = Patterns({n: p if n.startswith("regimes.") else _held(p) for n, p in problem.patterns.items()})
    problem = dataclasses.replace(problem, patterns=patterns)
    width = jnp.exp(jax.random.uniform(window_key, (), dtype, *np.log(_WINDOWS).tolist()))

    @jax.jit
    def improved(model: SwitchingSSM, probs: list[Array], holds: Array) -> Any:
        def inferred(own: Any, terms: Any, advance: Any, carried: Array) -> Any:
            found = advance(carried)
            return found._replace(probs=jnp.where(holds, carried, found.probs))

        found, posteriors = expectations(problem, model, probs, inferred)
        model = select(jnp.isfinite(found.bound), stepped(problem, model, found).next, model)
        return model, [own.probs for own in posteriors], found.bound, [own.states for own in posteriors]

    even = [
        jnp.full((*group.observations.shape[:2], count), 1 / count, dtype) for group in problem.data.groups
    ]
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(improved, start, even, jnp.bool(True))[2:])

    def one_round(known: Any, kind: Array) -> tuple[Any, Any]:
        table = _features(problem.data, known[1], width)[jnp.maximum(kind - 1, 0)]
        labels = clustered(table, (~jnp.isnan(table)).any(1).astype(dtype), count, _BLUR, cluster_key)
        first = known[0], select(kind == 0, even, by_group(labels, problem.data)), *blank
        model, _, bound, states = lax.fori_loop(
            0, _STEPS, lambda i, last: improved(*last[:2], (kind == 0) | (i < _HELD_STEPS)), first
        )
        return select(kind == 0, (model, states), known), (model, bound)

    models, bounds = lax.scan(one_round, (start, blank[1]), jnp.arange(_KINDS + 1, dtype=jnp.int32))[1]
    best = 1 + jnp.where(jnp.isfinite(bounds), bounds, -jnp.inf)[1:].argmax()
    return jax.tree.map(lambda leaf: leaf[best], models)  # type: ignore[no-any-return]


def _held(pattern: Pattern) -> Pattern:
    return Pattern(pattern.kind, np.full_like(pattern.labels, FIXED))


def _from_one_regime(problem: Problem, count: int, key: Array) -> SwitchingSSM:
    """The start of a linear-Gaussian model in the place of all that every regime learns."""
    leaves, patterns, averages = named_leaves(problem.model.regimes), Patterns(), {}
    for name, leaf in leaves.items():
        if name.endswith(".values"):
            averages[name] = leaf.mean(1) if leaf.ndim > (2 if ".bias" in name else 3) else leaf
            continue
        own = for_each_regime(name, problem.patterns[f"regimes.{name}"], count)
        labels = np.where(own.learnt.any(0) & ~own.learnt.all(0), FIXED, own.labels[0])
        patterns[name] = Pattern(own.kind, labels, own.scales[0])
        averages[name] = leaf if is_shared(name, leaf) else leaf.mean(0)
    linear = Problem(LINEAR, with_leaves(problem.model.regimes, averages), problem.data, patterns, {})
    found, new = named_leaves(LINEAR.initialized(linear, key)), {}
    for name, pattern in patterns.items():
        given, value = leaves[name], jnp.broadcast_to(found[name], leaves[name].shape)
        if name.endswith(".cov"):
            value = _in_own_units(name, given, value, pattern)
        new[f"regimes.{name}"] = jnp.where(np.broadcast_to(pattern.learnt, given.shape), value, given)
    return with_leaves(problem.model, new)  # type: ignore[no-any-return]


def _in_own_units(name: str, given: Array, found: Array, common: Pattern) -> Array:
    """The covariances that were given, with their zeros and ratios, at the scale of those that were found."""
    old, new = (jnp.diagonal(cov, axis1=-2, axis2=-1) for cov in (given, found))
    if not is_shared(name, given):
        old = jnp.broadcast_to(old.mean(0), old.shape)
    factors = sqrt_or_zero(divide_or_zero(new, old))
    scalable = ((np.broadcast_to(common.learnt, given.shape) | (given == 0)).all(-1)) & (factors > 0)
    factors = jnp.where(scalable, factors, 1)
    # Directions without noise are structure, which only one factor for all coordinates keeps.
    stacked = given.reshape(-1, *given.shape[-2:])
    is_oblique = ((jax.vmap(eliminated)(stacked).variances == 0) & (jnp.diagonal(stacked, 0, 1, 2) > 0)).any()
    factors = jnp.where(is_oblique, jnp.exp(jnp.log(factors).mean()), factors)
    return factors[..., None] * given * factors[..., None, :]


def _with_sticky_chain(problem: Problem, model: SwitchingSSM, count: int) -> SwitchingSSM:
    """The model with even first regimes that last, where the chain's zeros and constraints allow."""
    dtype = problem.data.groups[0].observations.dtype
    stays = np.eye(count, dtype=dtype)
    if isinstance(model.transition, Banded):
        stays = np.zeros(model.transition.probs.shape, dtype)
        stays[:, model.transition.lower] = 1
    ones = jnp.ones(count, dtype)
    counts = Counts(ones, jnp.asarray(_STICKINESS * stays + (1 - _STICKINESS) / count))
    return stepped(
        dataclasses.replace(problem, priors={}), model, Expectations(ones[0], counts, ones, {})
    ).next  # type: ignore[no-any-return]


def _features(data: Sequences, states: list[States], width: Array) -> Array:
    """For each of the `_KINDS`, local averages at every step of all sequences. They are NaN in gaps."""
    reach = _WINDOWS[1]
    kernel = jnp.maximum(1 - abs(jnp.arange(-reach, reach + 1).astype(width.dtype)) / (width + 1), 0)

    def of_sequence(observations: Array, own: States) -> Array:
        n, seen = own.mean.shape[1], ~jnp.isnan(observations).all(1, keepdims=True)
        before, noise = own.move_mean[:, :n], own.move_mean[:, n + 1 :].at[0].set(0)
        values = jnp.stack([jnp.ones_like(noise), noise, noise**2, before, before**2, noise * before])
        values = jnp.pad(jnp.where(seen[None], values, 0), ((0, 0), (reach, reach), (0, 0)))

        def add(i: Array, total: Array) -> Array:
            return total + kernel[i] * lax.dynamic_slice_in_dim(values, i, len(seen), 1)

        sums = lax.fori_loop(0, len(kernel), add, jnp.zeros_like(values[:, reach:-reach]))
        drift, squares, level, spread, products = divide_or_zero(sums[1:], sums[:1])
        sizes = jnp.log(jnp.where(squares > 0, squares, jnp.nan))
        slopes = divide_or_zero(products, sqrt_or_zero(squares) * sqrt_or_zero(spread))
        return jnp.where(seen[None], jnp.stack([sizes, slopes, drift, level]), jnp.nan)

    groups = zip(data.groups, states, strict=True)
    tables = [jax.vmap(of_sequence, out_axes=1)(group.observations, own) for group, own in groups]
    return jnp.concatenate([lax.collapse(table, 1, 3) for table in tables], 1)
