"""Higher-order chains beside their ordinary expansion, and Hamilton's model beside statsmodels."""

from functools import partial

import jax
import numpy as np

from benchmarks.job import Job, jitted


def higher_order(states, order, steps, expanded):
    import jaxinf as ji

    rng, histories = np.random.default_rng(0), states**order
    transition = rng.dirichlet(np.full(states, 2), (states,) * order)
    initial, means = np.full(histories, 1 / histories), 2.0 * np.arange(states)
    model = ji.HigherOrderHMM(initial, transition, ji.emissions.Normal(means, np.ones(states)))
    ys = np.array(ji.sample(jax.random.key(0), model, steps).observations)
    # Without the first observations, the expansion needs no special first step.
    ys[: order - 1] = np.nan
    if expanded:
        matrix, before = np.zeros((histories, histories)), np.arange(histories)[:, None]
        matrix[before, before * states % histories + np.arange(states)] = transition.reshape(-1, states)
        model = ji.HMM(initial, matrix, ji.emissions.Normal(np.resize(means, histories), np.ones(histories)))

    def run(model, ys):
        found = ji.smooth(model, ys[order - 1 :] if expanded else ys)
        probs = found.probs.reshape(-1, histories // states, states).sum(1) if expanded else found.probs
        return probs[-(steps - order) :], found.log_likelihood

    return jitted(run, model, ys)


STAY, LEAVE, MEANS, COEFFICIENTS, VARIANCE = 0.8, 0.1, [-1.0, 1.5], [0.3, -0.1, -0.2, 0.1], 0.6


def hamilton_series(steps):
    rng, regime, deviations, ys = np.random.default_rng(0), 1, np.zeros(4), []
    for _ in range(steps):
        regime = int(rng.random() > (STAY, LEAVE)[regime])
        deviations = np.r_[deviations @ COEFFICIENTS + rng.normal(0, VARIANCE**0.5), deviations[:-1]]
        ys.append(MEANS[regime] + deviations[0])
    return np.array(ys)


def hamilton(verb, steps):
    import jaxinf as ji

    def smooth(model, ys):
        found = ji.smooth(model, ys)
        return found.probs[4:], found.log_likelihood

    def fit(model, ys):
        return (ji.fit(model, ys).log_likelihood,)

    stay, leave, *rest = map(np.array, _parameters(verb))
    model = ji.SwitchingMeanHMM(ji.Stationary(), np.array([[stay, 1 - stay], [leave, 1 - leave]]), *rest)
    return jitted(fit if verb == "fit" else smooth, model, hamilton_series(steps))


def statsmodels(verb, steps):
    from statsmodels.tsa.regime_switching.markov_autoregression import MarkovAutoregression

    model = MarkovAutoregression(hamilton_series(steps), k_regimes=2, order=4, switching_ar=False)
    stay, leave, means, coefficients, variance = _parameters(verb)
    parameters = np.r_[stay, leave, means, variance, coefficients]

    def smooth():
        found = model.smooth(parameters, return_raw=True)
        return found.smoothed_marginal_probabilities.T, found.llf

    def fit():
        return (model.loglike(model.fit(parameters, return_params=True)),)

    return fit if verb == "fit" else smooth


def _parameters(verb):
    if verb == "fit":
        return 0.7, 0.3, [0.0, 1.0], [0.0] * 4, 1.0
    return STAY, LEAVE, MEANS, COEFFICIENTS, VARIANCE


JOBS = [
    *(
        Job(
            f"Families, smooth order {order}, {states} states, 2,000 steps",
            partial(higher_order, states, order, 2000, False),
            {"expanded HMM": partial(higher_order, states, order, 2000, True)},
            target=5,
        )
        for states, order in [(6, 3), (2, 8)]
    ),
    *(
        Job(
            f"Families, {verb} Hamilton's AR(4), {steps:,} steps",
            partial(hamilton, verb, steps),
            {"statsmodels": partial(statsmodels, verb, steps)},
            target=3,
        )
        for verb, steps in [("smooth", 10_000), ("fit", 500)]
    ),
]
