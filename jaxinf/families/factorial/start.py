"""Starts for a factorial model, and the ways out of its symmetries."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.maths import divide_or_zero, einsum
from jaxinf.emissions import Emission
from jaxinf.emissions.clusters import clustered
from jaxinf.emissions.rules import Rules
from jaxinf.families.factorial.additive import AdditiveNormal
from jaxinf.hmm import HMM, learning_start
from jaxinf.hmm.learning_step import all_rows, learns
from jaxinf.learning.counts import fitted_probabilities
from jaxinf.learning.patterns import FIXED, Kind, Pattern, Patterns
from jaxinf.learning.regression import fitted_covariance
from jaxinf.learning.sequences import Sequences

MOST_CLUSTERS = 1024
# The share of the data's variance that a start leaves to noise at least, so that no chain commits early.
_NOISE_SHARE = 0.1
# In standard deviations of the noise, how far chains that are copies of each other are moved apart.
_PARTING = 0.05
_COMPARED_STEPS = 16


def initialized(
    initial: Array, transition: Array, emission: Emission, data: Sequences, rules: Rules, key: Array
) -> tuple[Array, Array, Emission]:
    """The fields of a start. The chains are nearly uniform over what is allowed."""
    move_key, key = jax.random.split(key)
    if isinstance(emission, AdditiveNormal):
        emission = _in_layers(emission, all_rows(data), rules.under("emission"), key)
    elif learns(rules.under("emission")):
        emission = _by_joint_state(emission, initial, data, rules, key)
    counts = jax.random.uniform(move_key, transition.shape, transition.dtype, 0.5, 1.5)
    counts += np.eye(initial.shape[1], dtype=counts.dtype)[None] * initial.shape[1]
    return (
        fitted_probabilities(jnp.ones_like(initial), initial, rules.patterns["initial"]),
        fitted_probabilities(counts, transition, rules.patterns["transition"]),
        emission,
    )


def _in_layers(emission: AdditiveNormal, rows: Array, rules: Rules, key: Array) -> AdditiveNormal:
    """Each chain takes the clusters of what the chains before it have left."""
    (chains, states, _), seen = emission.means.shape, ~jnp.isnan(rows)
    counted = seen.astype(rows.dtype)

    def average(values: Array) -> Array:
        return divide_or_zero(jnp.where(seen, values, 0).sum(0), counted.sum(0))

    def layer(left: Array, own: tuple[Array, Array]) -> tuple[Array, Array]:
        labels = clustered(left, counted.max(1), states, 0.0, own[0])
        sums, sizes = einsum("tk,ntd->nkd", labels, jnp.stack([jnp.where(seen, left, 0), counted]))
        means = jnp.where(learnt[own[1]], divide_or_zero(sums, sizes), emission.means[own[1]])
        return left - einsum("tk,kd->td", labels, means), means

    learnt = jnp.asarray(rules.patterns["means"].learnt)
    left, means = lax.scan(layer, rows, (jax.random.split(key, chains), jnp.arange(chains)))
    variances = average(left**2) + _NOISE_SHARE * average((rows - average(rows)[None]) ** 2)
    squares = jnp.diag(jnp.where(variances > 0, variances, jnp.diagonal(emission.cov)))[None]
    pattern = rules.patterns["cov"]
    pattern = Pattern(pattern.kind, pattern.labels[None], pattern.scales[None])
    cov = fitted_covariance(squares, jnp.ones(1, rows.dtype), emission.cov[None], pattern)[0]
    return AdditiveNormal(means, cov)


def _by_joint_state(
    emission: Emission, initial: Array, data: Sequences, rules: Rules, key: Array
) -> Emission:
    """The start of an ordinary model on the joint states."""
    states = initial.shape[1] ** len(initial)
    if states > MOST_CLUSTERS:
        raise ValueError(
            f"a start from the data takes up to {MOST_CLUSTERS:,} joint states, or an AdditiveNormal"
            f" emission, but there are {states:,}"
        )
    uniform = jnp.full((states, states), 1 / states, initial.dtype)
    held = {"initial": (states,), "transition": uniform.shape}
    patterns = rules.patterns | {
        name: Pattern(Kind.SIMPLEX, np.full(shape, FIXED)) for name, shape in held.items()
    }
    whole = HMM(uniform[0], uniform, emission)
    return learning_start.initialized(whole, data, Rules(Patterns(patterns), {}), key).emission


def stirred(
    initial: Array, transition: Array, emission: Emission, data: Sequences, rules: Rules
) -> tuple[Array, Array, Emission, Array]:
    """The fields of a model without the symmetries that EM cannot break, and whether it had any.

    A chain whose states emit alike can move in any way, so each such chain gets a pace of its own.
    """
    (chains, states), dtype, of_emission = initial.shape, initial.dtype, rules.under("emission")
    if states == 1 or not learns(of_emission):
        return initial, transition, emission, jnp.bool(False)
    tolerance, is_copy = jnp.finfo(dtype).eps ** (1 / 3), jnp.zeros(chains, bool)
    if isinstance(emission, AdditiveNormal):
        deviations = jnp.sqrt(jnp.diagonal(emission.cov))[None, None]
        effects = (emission.means - emission.means[:, :1]) / deviations
        is_idle = (abs(effects) <= tolerance).all((1, 2))
        same = (abs(effects[:, None] - effects[None]) <= tolerance).all((2, 3))
        is_copy = (same.sum(1) > 1) & ~is_idle
        # The changes sum to zero over the copies, so the likelihood has no slope along them.
        pattern, shares = (
            of_emission.patterns["means"],
            same.astype(dtype) / same.sum(1, keepdims=True).astype(dtype),
        )
        change = jax.random.normal(jax.random.key(0), effects.shape, dtype)
        change = _PARTING * deviations * (change - einsum("mn,nkd->mkd", shares, change))
        means = emission.means + jnp.where(is_copy[:, None, None] & pattern.alone, change, 0)
        emission = AdditiveNormal(means, emission.cov)
    else:
        log = emission.expected(jnp.asarray(data.groups[0].observations[0, :_COMPARED_STEPS]), of_emission)
        tables = [log.reshape(len(log), states**m, states, -1) for m in range(chains)]
        is_idle = jnp.stack(
            [((t == t[:, :, :1]) | (abs(t - t[:, :, :1]) <= tolerance)).all() for t in tables]
        )

    slowest = jnp.minimum(states * len(data) / jnp.maximum(data.observed_steps(), 1).astype(dtype), 1)
    onward = (slowest ** (1 - np.arange(chains, dtype=dtype) / chains))[:, None, None]
    ahead = (np.arange(states)[None] - np.arange(states)[:, None])[None]
    moves = jnp.where(ahead == 0, 1, jnp.where(ahead == 1, onward, onward / states))
    first = fitted_probabilities(
        jnp.where(is_idle[:, None], moves[:, 0] ** 2, initial), initial, rules.patterns["initial"]
    )
    moves = jnp.where(is_idle[:, None, None], moves, transition)
    moves = fitted_probabilities(moves, transition, rules.patterns["transition"])
    return first, moves, emission, (is_idle | is_copy).any()
