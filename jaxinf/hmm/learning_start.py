"""A start for a hidden Markov model: a mixture that ignores time, and the moves between its components."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.maths import divide_or_zero, einsum, select
from jaxinf.emissions import Emission
from jaxinf.emissions.clusters import clustered, with_floor
from jaxinf.emissions.rules import Rules
from jaxinf.gaussian import TimeVarying
from jaxinf.hmm.banded import Banded
from jaxinf.hmm.learning_step import all_rows, by_group, chain_parameters, learns, with_parameters
from jaxinf.hmm.model import HMM, states_of
from jaxinf.hmm.numbers import Wide
from jaxinf.hmm.transitions import as_operator
from jaxinf.learning.counts import fitted_probabilities
from jaxinf.learning.sequences import Sequences

_MIXTURE_STEPS = 20
_FLOOR = 1e-3  # more would widen components that are far apart
# In nats for each step. Free states fit all clusters alike, and then take them in their order.
_PREFERENCE = 1e-2
_WORST_FIT = -1e6
# Of the logarithm of a segment's length, from key to key.
_SEGMENT_SPREAD = 0.25
_COMPARED_STEPS = 16


def initialized(
    model: HMM, data: Sequences, rules: Rules, key: Array, within: Any = True, refines: Array | bool = True
) -> HMM:
    """The start. A left-to-right chain has its states in the order of time, and so cuts each sequence.

    If it begins again after each row at which `within` is false, it cuts each such episode. `refines`
    improves the clusters by a mixture, which can undo them if the emission sees earlier steps.
    """
    rows, states, of_emission = all_rows(data), states_of(model), rules.under("emission")
    seen = (~jnp.isnan(rows).all(1)).astype(rows.dtype)
    feature_key, cluster_key, segment_key, emission_key, move_key = jax.random.split(key, 5)
    is_ordered, emission = _is_left_to_right(model), model.emission
    places = map(_places, by_group(seen, data), by_group(jnp.broadcast_to(within, seen.shape), data))
    weights = _segments(jnp.concatenate(list(places)), states, segment_key) * seen[:, None]

    @jax.jit
    def seeded(weights: Array) -> Emission:
        weights = with_floor(weights, seen)
        statistics = model.emission.first_statistics(rows, weights, of_emission, emission_key)
        return model.emission.fitted(statistics, of_emission).value

    if learns(of_emission):
        labels = clustered(emission.features(rows, feature_key), seen, states, emission.blur, cluster_key)
        labels *= seen[:, None]
        pooled = seeded(jnp.broadcast_to(seen[:, None], labels.shape))
        weights = jnp.where(is_ordered, weights, _matched(labels, pooled.expected(rows, of_emission)))
        emission = seeded(weights)
    count = jnp.where(is_ordered | jnp.logical_not(refines), 0, _MIXTURE_STEPS)
    emission, weights = _mixture(emission, weights, rows, seen, of_emission, count)

    parameters = chain_parameters(model)
    counts = {"initial": jnp.ones(states, rows.dtype)}
    if "transition" in parameters:
        # Every move that is allowed gets about one more, since EM never returns from zero.
        extra = jax.random.uniform(move_key, parameters["transition"].shape, rows.dtype, 0.5, 1.5)
        counts["transition"] = _moves(model.transition, by_group(weights, data)) + extra
    fitted = {
        name: fitted_probabilities(counts[name], probs, rules.patterns[name])
        for name, probs in parameters.items()
    }
    return with_parameters(model, fitted, emission)


def covering(start: HMM, given: HMM, data: Sequences, rules: Rules) -> HMM:
    """A start from some of the data, with its emission fitted again to all if it rules out any of them.

    EM never returns from the zero that a symbol gets if it is not among those data.
    """
    of_emission = rules.under("emission")
    if not (learns(of_emission) and given.emission.statistics_add):
        return start

    def of_part(part: Sequences, found: Emission, emission: Emission, rules: Rules) -> tuple[Array, Any]:
        rows = all_rows(part)
        seen, log = ~jnp.isnan(rows).all(1), found.expected(rows, rules)
        is_possible = jnp.isfinite(log.max(1))
        weights = jax.nn.softmax(jnp.where(is_possible[:, None], log, 0), 1)
        weights = with_floor(jnp.where(seen[:, None], weights, 0), seen.astype(rows.dtype))
        return (seen & ~is_possible).sum(dtype=rows.dtype), emission.statistics(rows, weights, rules)

    ruled_out, statistics = data.added(of_part, start.emission, given.emission, of_emission)
    emission = select(ruled_out > 0, given.emission.fitted(statistics, of_emission).value, start.emission)
    return with_parameters(start, chain_parameters(start), emission)


def stirred(model: HMM, data: Sequences, rules: Rules) -> tuple[HMM, Array]:
    """If all states emit alike, any chain is as likely. One that goes through them slowly parts them."""
    states, parameters, of_emission = states_of(model), chain_parameters(model), rules.under("emission")
    if states == 1 or not learns(of_emission):
        return model, jnp.bool(False)
    steps, dtype = data.observed_steps(), data.groups[0].observations.dtype
    rows = all_rows(data)
    first = (~jnp.isnan(rows).all(1)).argmax()
    sample = lax.dynamic_slice_in_dim(rows, first, min(_COMPARED_STEPS, len(rows)))
    log = model.emission.expected(sample, of_emission)
    gaps = jnp.where(log == log[:, :1], 0, abs(log - log[:, :1]))
    is_alike = (gaps <= jnp.finfo(dtype).eps ** (1 / 3)).all() & ~jnp.isnan(sample).all() & (steps > states)

    onward = jnp.minimum(states * len(data) / jnp.maximum(steps, 1).astype(dtype), 1)
    counts = {"initial": jnp.where(np.arange(states) == 0, 1, onward / states)}
    if "transition" in parameters:
        own = model.transition.lower if isinstance(model.transition, Banded) else np.arange(states)[:, None]
        ahead = np.broadcast_to(
            np.arange(parameters["transition"].shape[1]) - own, parameters["transition"].shape
        )
        counts["transition"] = jnp.where(ahead == 0, 1, jnp.where(ahead == 1, onward, onward / states))
    fitted = {n: fitted_probabilities(counts[n], probs, rules.patterns[n]) for n, probs in parameters.items()}
    return with_parameters(model, fitted, model.emission), is_alike


def _is_left_to_right(model: HMM) -> Array:
    """Whether no move goes back, and each state but the last leads on."""
    allowed = as_operator(model.transition).dense() > 0
    allowed = allowed.any(0) if isinstance(model.transition, TimeVarying) else allowed
    ahead = np.triu(np.ones(allowed.shape, bool), 1)
    return ~(allowed & ahead.T).any() & (allowed & ahead).any(1)[:-1].all() & (len(allowed) > 1)


def _places(seen: Array, within: Array) -> Float[Array, " row"]:
    """For each step of a group, the share of its episode's observed steps that have passed."""
    count = seen.cumsum(1)
    start = lax.cummax(jnp.where(within, 0, count), 1)
    end = lax.cummin(jnp.where(within, count[:, -1:], count), 1, reverse=True)
    return divide_or_zero(count - start - 0.5, end - start).ravel()


def _segments(places: Array, states: int, key: Array) -> Float[Array, "row state"]:
    """The steps, dealt to the states in runs of similar length."""
    dtype = places.dtype
    edges = jnp.cumsum(jnp.exp(_SEGMENT_SPREAD * jax.random.normal(key, (states,), dtype)))
    labels = (places[:, None] * edges[-1] >= edges[None, :-1]).sum(1, dtype=jnp.int32)
    return jax.nn.one_hot(labels, states, dtype=dtype)


def _matched(
    labels: Float[Array, "row cluster"], log: Float[Array, "row state"]
) -> Float[Array, "row state"]:
    """The clusters in the order of the states that suit them, which differ in what is fixed or zero."""
    relative = jnp.maximum(jnp.nan_to_num(log - log.max(1, keepdims=True), nan=0.0), _WORST_FIT)
    fits = divide_or_zero(einsum("tc,tk->ck", labels, relative), labels.sum(0)[:, None])
    places = jnp.arange(len(fits), dtype=jnp.int32)
    fits -= _PREFERENCE * abs(places[:, None] - places[None]).astype(fits.dtype) / len(fits)

    # The state with most to lose chooses first.
    def choose(_: Array, pairs: Array) -> Array:
        is_open = ~pairs.any(1, keepdims=True) & ~pairs.any(0, keepdims=True)
        best, worst = (jnp.where(is_open, sign * fits, -jnp.inf) for sign in (1, -1))
        state = (best.max(0) + worst.max(0)).argmax()
        stakes = jnp.where((best.max(0) + worst.max(0)).max() > _PREFERENCE, state, is_open.any(0).argmax())
        return pairs.at[best[:, stakes].argmax(), stakes].set(True)

    pairs = lax.fori_loop(0, len(fits), choose, jnp.zeros(fits.shape, bool))
    return labels[:, pairs.argmax(0)]


def _mixture(
    emission: Emission, weights: Array, rows: Array, seen: Array, rules: Rules, count: Array
) -> tuple[Emission, Array]:
    """The emission and each step's weights, after so many steps of EM for independent observations."""

    def advance(_: Array, state: tuple[Emission, Array]) -> tuple[Emission, Array]:
        emission, weights = state
        log = emission.expected(rows, rules) + jnp.log1p(weights.sum(0))[None]
        weights = jnp.nan_to_num(jax.nn.softmax(log, 1)) * seen[:, None]
        if not learns(rules):
            return emission, weights
        fitted = emission.fitted(emission.statistics(rows, with_floor(weights, seen, _FLOOR), rules), rules)
        collapsed = jnp.bool(False) if fitted.collapsed is None else fitted.collapsed.any()
        return select(collapsed, emission, fitted.value), weights

    return lax.fori_loop(0, count, advance, (emission, weights))


def _moves(transition: Any, weights: list[Array]) -> Array:
    """The weight of each pair of states at neighbouring steps, in the layout of the transition."""
    leaving, arriving = (
        Wide.of(jnp.concatenate([lax.collapse(part[:, steps], 0, 2) for part in weights]))
        for steps in (slice(None, -1), slice(1, None))
    )
    return as_operator(transition).flows(leaving, arriving).table().real()
