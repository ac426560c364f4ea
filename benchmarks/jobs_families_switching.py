"""Switching HMMs, against the ordinary HMM on their joint states."""

import functools
import math

import numpy as np

from benchmarks.job import Job, jitted

STEPS = 10_000


def switching(sizes, restart):
    import jaxinf as ji

    rng = np.random.default_rng(0)

    def chain(size):
        return rng.dirichlet(np.full(size, 5)), 0.7 * np.eye(size) + 0.3 * rng.dirichlet(
            np.full(size, 5), size
        )

    models = [ji.HMM(*chain(k), ji.emissions.Normal(rng.normal(0, 2, k), 1 + rng.random(k))) for k in sizes]
    return ji.SwitchingHMM(*chain(len(sizes)), models, restart), rng.normal(0, 2, STEPS)


def expanded(model):
    """The ordinary HMM, and the model that each of its states chooses."""
    import jaxinf as ji

    sizes, models = [len(own.initial) for own in model.models], model.models
    if model.restart:
        chosen, entry = np.repeat(np.arange(len(sizes)), sizes), np.concatenate([m.initial for m in models])
        initial, transition = model.initial[chosen] * entry, model.transition[np.ix_(chosen, chosen)] * entry
        for m, own in enumerate(models):
            transition[np.ix_(chosen == m, chosen == m)] = model.transition[m, m] * own.transition
        emitting = np.arange(len(chosen))
    else:
        initial = functools.reduce(np.kron, [own.initial for own in (model, *models)])
        transition = functools.reduce(np.kron, [own.transition for own in (model, *models)])
        chosen, *states = np.indices((len(sizes), *sizes)).reshape(len(sizes) + 1, -1)
        emitting = np.cumsum([0, *sizes])[chosen] + np.choose(chosen, states)
    means = np.concatenate([own.emission.means for own in models])[emitting]
    variances = np.concatenate([own.emission.variances for own in models])[emitting]
    return ji.HMM(initial, transition, ji.emissions.Normal(means, variances)), np.eye(len(sizes))[chosen]


def ours(verb, sizes, restart):
    import jaxinf as ji

    def answer(model, series):
        found = getattr(ji, verb)(model, series)
        return (found.probs.switch, found.transition_counts.switch) if verb == "smooth" else (found,)

    return jitted(answer, *switching(sizes, restart))


def ordinary(verb, sizes, restart):
    import jaxinf as ji

    def answer(model, chosen, series):
        found = getattr(ji, verb)(model, series)
        if verb != "smooth":
            return (found,)
        return found.probs @ chosen, chosen.T @ found.transition_counts @ chosen

    model, series = switching(sizes, restart)
    return jitted(answer, *expanded(model), series)


def job(verb, sizes, restart):
    states = sum(sizes) if restart else len(sizes) * math.prod(sizes)
    form = "restarting" if restart else "concurrent"
    return Job(
        f"Families, switching HMM, {len(sizes)} {form} models, {states} joint states, {verb}",
        functools.partial(ours, verb, sizes, restart),
        {"expanded HMM": functools.partial(ordinary, verb, sizes, restart)},
        target=5,
    )


JOBS = [
    job(verb, sizes, restart)
    for sizes, restart in [((4, 4, 5), False), ((10,) * 20, True)]
    for verb in ("log_likelihood", "smooth")
]
