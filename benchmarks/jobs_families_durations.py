"""The semi-Markov model, beside the ordinary HMM whose states are the pairs (state, age)."""

from functools import partial

import numpy as np

from benchmarks.job import Job, jitted

STEPS = 5000


def data(states, longest):
    """The parameters (initial, transition, durations, means), and observations drawn from them."""
    rng = np.random.default_rng(0)
    transition = rng.dirichlet(np.full(states, 5), states) * (1 - np.eye(states))
    transition /= transition.sum(1, keepdims=True)
    durations, means, path, state = rng.dirichlet(np.full(longest, 5), states), 2.0 * np.arange(states), [], 0
    while len(path) < STEPS:
        path += [state] * (1 + rng.choice(longest, p=durations[state]))
        state = rng.choice(states, p=transition[state])
    return (np.full(states, 1 / states), transition, durations, means), rng.normal(means[path[:STEPS]])


def expand(initial, transition, durations, means):
    """The initial distribution, the transition and the means of the ordinary model."""
    states, longest = durations.shape
    hazards, first = durations / durations[:, ::-1].cumsum(1)[:, ::-1], np.eye(longest)[0]
    ending = hazards.reshape(-1, 1) * np.kron(transition, np.tile(first, (longest, 1)))
    ageing = (1 - hazards).reshape(-1, 1) * np.kron(np.eye(states), np.eye(longest, k=1))
    return np.kron(initial, first), ending + ageing, means.repeat(longest)


def answer(verb, model, ys, longest):
    import jaxinf as ji

    if verb == "likelihood":
        return (ji.log_likelihood(model, ys),)
    if verb == "Viterbi":
        return (ji.decode(model, ys).states // longest,)
    return (ji.smooth(model, ys).probs.reshape(STEPS, -1, longest).sum(2),)


def ours(verb, *sizes):
    import jaxinf as ji

    (*chain, means), ys = data(*sizes)
    model = ji.SemiMarkovHMM(*chain, ji.emissions.Normal(means, np.ones_like(means)))
    return jitted(partial(answer, verb, longest=1), model, ys)


def expanded(verb, *sizes):
    import jaxinf as ji

    parameters, ys = data(*sizes)
    *chain, means = expand(*parameters)
    model = ji.HMM(*chain, ji.emissions.Normal(means, np.ones_like(means)))
    return jitted(partial(answer, verb, longest=sizes[1]), model, ys)


JOBS = [
    Job(
        f"Families, semi-Markov {verb}, {states} states × {longest} durations",
        partial(ours, verb, states, longest),
        {"expanded HMM": partial(expanded, verb, states, longest)},
        target=5,
    )
    for verb, states, longest in [("likelihood", 5, 40), ("smooth", 5, 40), ("Viterbi", 5, 40)]
]
