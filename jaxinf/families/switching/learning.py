"""The M-step and the starts of a switching model, from those of the HMMs that it is made of."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.maths import divide_or_zero, einsum, select
from jaxinf.emissions.clusters import clustered
from jaxinf.emissions.rules import Rules
from jaxinf.families.expandable import Expectations
from jaxinf.families.switching.layouts import Switched
from jaxinf.hmm import HMM, learning_start
from jaxinf.hmm.learning import with_one_name
from jaxinf.hmm.learning_step import Counts, all_rows, by_group, chain_parameters, maximized, with_parameters
from jaxinf.hmm.transitions import as_operator
from jaxinf.learning.counts import fitted_probabilities
from jaxinf.learning.family import Step
from jaxinf.learning.sequences import Group, Sequences

# A start tells the models apart by the level, spread and roughness of windows this many steps long.
_WINDOW = 9
# Which of the three a candidate heeds. One that does not tell the models apart can drown one that does.
_VIEWS = np.array([[1, 0, 0], [1, 1, 1], [0, 1, 1]], bool)


def fitted(chains: Switched, value: Array, expectations: Expectations, data: Sequences, rules: Rules) -> Step:
    """The M-step. Each model learns its emission from the steps at which it is chosen."""
    (starts, moves), weights = expectations
    rows, chosen = all_rows(data), jnp.stack([own.sum(1) for own in weights], 1)

    def step(chain: HMM, first: Array, moved: Array, weights: Array, rules: Rules) -> Step:
        return maximized(chain, value, Counts(first, _laid_out(moved, chain)), rows, weights, rules)

    switch = step(chains.switch, starts.switch, moves.switch, chosen, with_one_name(rules))
    steps = list(map(step, chains.models, starts.models, moves.models, weights, _of_models(chains, rules)))
    unvisited, collapsed = (jnp.concatenate(flags) for flags in zip(*(own[2:] for own in steps), strict=True))
    return Step(value, Switched(switch.next[0], [own.next[0] for own in steps]), unvisited, collapsed)


def initialized(
    chains: Switched,
    data: Sequences,
    rules: Rules,
    key: Array,
    restart: bool,
    score: Callable[[Switched], Array],
) -> Switched:
    """The candidate with the best score. Each view gives two, in which the models take different clusters."""

    def scored(index: Array) -> tuple[Array, Switched]:
        view = jnp.asarray(_VIEWS)[index // 2]
        start = _candidate(chains, data, rules, jax.random.fold_in(key, index // 2), restart, view, index % 2)
        return score(start), start

    scores, starts = lax.map(scored, jnp.arange(2 * len(_VIEWS), dtype=jnp.int32))
    best = jnp.where(jnp.isnan(scores), -jnp.inf, scores).argmax()
    return jax.tree.map(lambda leaf: leaf[best], starts)  # type: ignore[no-any-return]


def _candidate(
    chains: Switched, data: Sequences, rules: Rules, key: Array, restart: bool, view: Array, turn: Array
) -> Switched:
    """A start in which each model has a cluster of like stretches of time. The key and the turn say which."""
    count, rows = len(chains.models), all_rows(data)
    cluster_key, order_key, *keys = jax.random.split(key, count + 2)
    seen = (~jnp.isnan(rows).all(1)).astype(rows.dtype)
    features = jnp.concatenate([lax.collapse(_local(group.observations), 0, 2) for group in data.groups])
    features = jnp.where(jnp.repeat(view, rows.shape[1])[None], features, jnp.nan)
    episodes = jax.random.permutation(order_key, clustered(features, seen, count, 0.0, cluster_key), 1)
    episodes = jnp.roll(episodes, turn, 1)
    labels = episodes * seen[:, None]

    models, tables = [], by_group(labels, data)
    for m, (model, own) in enumerate(zip(chains.models, _of_models(chains, rules), strict=True)):
        is_empty = ~(labels[:, m] > 0.5).any()
        stretches = Sequences.of(
            Group(jnp.where((table[..., m, None] > 0.5) | is_empty, group.observations, jnp.nan), None)
            for group, table in zip(data.groups, tables, strict=True)
        )
        within = (episodes[:, m] > 0.5) | is_empty | (not restart)
        models.append(learning_start.initialized(model, stretches, own, keys[m], within))
    moves = sum(
        (einsum("sti,stj->ij", table[:, :-1], table[:, 1:]) for table in tables), jnp.ones((), rows.dtype)
    )
    counts = {"initial": jnp.ones(count, rows.dtype), "transition": _laid_out(moves, chains.switch)}
    return Switched(_with_counts(chains.switch, counts, rules), models)


def stirred(chains: Switched, data: Sequences, rules: Rules) -> tuple[Switched, Array]:
    """Each model stirred if its states are alike. Twin models part once the switch starts unevenly."""
    found = [
        learning_start.stirred(model, data, own)
        for model, own in zip(chains.models, _of_models(chains, rules), strict=True)
    ]
    models = [select(is_alike, new, old) for (new, is_alike), old in zip(found, chains.models, strict=True)]
    twins = [_are_twins(*pair) for pair in itertools.pairwise(chains.models)]
    has_twins = jnp.stack([jnp.bool(False), *twins]).any()
    tilt = jnp.asarray(1 / np.arange(1, len(models) + 1) ** 4, data.groups[0].observations.dtype)
    switch = select(has_twins, _with_counts(chains.switch, {"initial": tilt}, rules), chains.switch)
    return Switched(switch, models), jnp.stack([has_twins, *(is_alike for _, is_alike in found)]).any()


def _of_models(chains: Switched, rules: Rules) -> list[Rules]:
    return [with_one_name(rules.under(f"models.{m}")) for m in range(len(chains.models))]


def _laid_out(moves: Array, chain: HMM) -> Array:
    """A square table in the layout of the chain's transition, which may be banded."""
    _, gather = jax.vjp(lambda transition: jnp.asarray(as_operator(transition).dense()), chain.transition)
    return jax.tree.leaves(gather(moves))[0]  # type: ignore[no-any-return]


def _with_counts(chain: HMM, counts: dict[str, Array], rules: Rules) -> HMM:
    patterns, present = with_one_name(rules).patterns, chain_parameters(chain)
    found = {n: fitted_probabilities(counts[n], present[n], patterns[n]) for n in counts if n in present}
    return with_parameters(chain, found, chain.emission)


def _local(observations: Array) -> Array:
    """For (sequence, time, coordinate), the mean, the deviation and the mean change around each step."""

    def mean(values: Array) -> Array:
        seen = ~jnp.isnan(values)
        total, count = (
            lax.reduce_window(table, 0.0, lax.add, (1, _WINDOW, 1), (1, 1, 1), "SAME")
            for table in (jnp.where(seen, values, 0), seen.astype(values.dtype))
        )
        return jnp.where(count > 0, divide_or_zero(total, count), jnp.nan)

    level, changes = mean(observations), jnp.diff(observations, axis=1, prepend=jnp.nan)
    return jnp.concatenate([level, mean(abs(observations - level)), mean(abs(changes))], 2)


def _are_twins(first: HMM, second: HMM) -> Array:
    shapes = [(jax.tree.structure(one), [x.shape for x in jax.tree.leaves(one)]) for one in (first, second)]
    if shapes[0] != shapes[1]:
        return jnp.bool(False)

    def are_close(a: Array, b: Array) -> Array:
        return abs(a - b).max() <= jnp.finfo(a.dtype).eps ** (1 / 3) * abs(a).max()

    return jnp.stack(jax.tree.leaves(jax.tree.map(are_close, first, second))).all()
