"""Path enumeration, which shares no code with the recursions."""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import mpmath
import numpy as np

from jaxinf import emissions, hmm

LEFT_TO_RIGHT = [[0.9, 0.1, 0.0], [0.0, 0.9, 0.1], [0.0, 0.0, 1.0]]
BAND = [[0.9, 0.1, 0.0], [0.9, 0.1, 0.0], [1.0, 0.0, 0.0]]  # the same, with room for a skip


def unit_normal(initial, transition, means, dtype):
    arrays = [np.asarray(field, dtype) for field in (initial, transition, means, np.ones(len(means)))]
    return hmm.HMM(*arrays[:2], emissions.Normal(*arrays[2:]))


def from_table(initial, transition):
    return hmm.HMM(initial, transition, emissions.LogLikelihoods())


class Exact(NamedTuple):
    log_likelihood: float
    probs: np.ndarray
    pairwise: np.ndarray
    best: float  # the log-probability of the best path
    by_initial: np.ndarray  # the gradient of the log-likelihood
    by_transition: np.ndarray


def enumerated(initial, transition, log):
    """Everything about a short chain, in arithmetic that has no limit on its exponent."""
    steps, states = log.shape
    exact = np.vectorize(lambda x: mpmath.mpf(float(x)), otypes=[object])
    initial, transition = exact(initial), exact(transition)
    matrices = np.broadcast_to(transition, (steps - 1, states, states))
    weights = np.vectorize(mpmath.exp, otypes=[object])(exact(np.where(np.isnan(log), 0, log)))
    shapes = (steps, states), (steps - 1, states, states), (states,), (states, states)
    probs, pairwise, by_initial, by_transition = (
        exact(np.zeros(shape)) if 0 not in shape else np.zeros(shape) for shape in shapes
    )
    masses = []
    for path in itertools.product(range(states), repeat=steps):
        moves = list(itertools.pairwise(path))
        factors = [matrices[t][move] for t, move in enumerate(moves)]
        evidence = mpmath.fprod(weights[range(steps), path])
        masses.append(initial[path[0]] * mpmath.fprod(factors) * evidence)
        probs[range(steps), path] += masses[-1]
        by_initial[path[0]] += mpmath.fprod(factors) * evidence
        for t, move in enumerate(moves):
            pairwise[t][move] += masses[-1]
            by_transition[move] += initial[path[0]] * mpmath.fprod(factors[:t] + factors[t + 1 :]) * evidence
    total = mpmath.fsum(masses)
    if total == 0:
        return None
    ratios = [(part / total).astype(float) for part in (probs, pairwise, by_initial, by_transition)]
    return Exact(float(mpmath.log(total)), *ratios[:2], float(mpmath.log(max(masses))), *ratios[2:])


def path_log_probability(initial, transition, log, path):
    initial, transition, log, path = (np.asarray(x) for x in (initial, transition, log, path))
    factors = np.append(transition[path[:-1], path[1:]], initial[path[0]]).astype(float)
    return np.log(factors).sum() + np.nansum(log[np.arange(len(path)), path].astype(float))


def polynomial(initial, transition, weights):
    """The log-likelihood, posterior and pairwise posterior as a plain sum of products, for autodiff."""
    steps, states = weights.shape
    paths = np.array(list(itertools.product(range(states), repeat=steps)))
    masses = initial[paths[:, 0]] * weights[0, paths[:, 0]]
    for t in range(1, steps):
        matrix = transition if transition.ndim == 2 else transition[t - 1]
        masses = masses * matrix[paths[:, t - 1], paths[:, t]] * weights[t, paths[:, t]]
    visits, shares = np.eye(states)[paths], masses / masses.sum()
    pairs = visits[:, :-1, :, None] * visits[:, 1:, None, :]
    return jnp.log(masses.sum()), jnp.tensordot(shares, visits, 1), jnp.tensordot(shares, pairs, 1)


def in_logs(initial, transition, log):
    """The log-likelihood, posterior, counts and best path's log-probability of a long chain, in float64."""
    with np.errstate(divide="ignore"):
        initial, moves, log = np.log(np.float64(initial)), np.log(np.float64(transition)), np.float64(log)
    ahead, back = np.zeros_like(log), np.zeros_like(log)
    ahead[0] = best = initial + log[0]
    for t in range(1, len(log)):
        ahead[t] = np.logaddexp.reduce(ahead[t - 1][:, None] + moves, 0) + log[t]
        best = (best[:, None] + moves).max(0) + log[t]
        back[-1 - t] = np.logaddexp.reduce(moves + log[-t] + back[-t], 1)
    total = np.logaddexp.reduce(ahead[-1])
    counts = sum(
        np.exp(a[:, None] + moves + b - total) for a, b in zip(ahead, (log + back)[1:], strict=False)
    )
    return total, np.exp(ahead + back - total), counts, best.max()


def random_distributions(rng, shape, zeros=0.0, smallest=1.0):
    """Rows that sum to one, with a share of zeros and entries down to about `smallest`."""
    probs = rng.uniform(0.2, 1, shape) * smallest ** (rng.random(shape) * (rng.random(shape) < 0.4))
    probs[rng.random(shape) < zeros] = 0
    np.put_along_axis(probs, rng.integers(shape[-1], size=(*shape[:-1], 1)), 1, -1)
    return probs / probs.sum(-1, keepdims=True)


def random_band(rng, states, width, lower, **rarity):
    """The same for the rows of a band, each of which stays within the states."""
    probs = np.zeros((states, width))
    for state in range(states):
        row = probs[state, max(lower - state, 0) : states + lower - state]
        row[:] = random_distributions(rng, row.shape, **rarity)
    return probs


def dense_of(band, lower):
    """The matrix of a band, or a stack of them."""
    band = np.asarray(band)
    states, width = band.shape[-2:]
    padded = np.zeros((*band.shape[:-1], states + width), band.dtype)
    for state in range(states):
        padded[..., state, state : state + width] = band[..., state, :]
    return padded[..., lower : lower + states]
