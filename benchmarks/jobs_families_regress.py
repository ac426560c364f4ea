"""Smoothing and EM for autoregressive hidden Markov models, beside dynamax and statsmodels."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.job import Job, jitted

ITERATIONS = 10


class Problem(NamedTuple):
    verb: str  # "smooth" or "EM"
    states: int
    size: int
    order: int
    steps: int

    def data(self):
        """Parameters (initial, transition, coefficients, covs, biases) near those that drew the series."""
        rng, k, d, p = np.random.default_rng(0), self.states, self.size, self.order
        # The peers start the chain after the first lags, which is the same if the start is stationary.
        initial, transition = np.full(k, 1 / k), 0.9 * np.eye(k) + 0.1 / k
        coefficients, biases = 0.4 * rng.normal(size=(k, p, d, d)) / np.sqrt(p * d), rng.normal(size=(k, d))
        ys, state = rng.normal(size=(self.steps, d)), 0
        for t in range(p, self.steps):
            state = state if rng.random() < 0.9 else rng.integers(k)
            ys[t] += np.einsum("lij,lj->i", coefficients[state], ys[t - p : t][::-1]) + biases[state]
        return (initial, transition, 0.8 * coefficients, np.tile(1.5 * np.eye(d), (k, 1, 1)), biases), ys


def ours(problem):
    import jaxinf as ji

    parameters, ys = problem.data()
    model, ys = jax.device_put((ji.AutoregressiveHMM(*parameters), ys))
    if problem.verb == "EM":
        # This makes one pass more than the peers do, for the likelihood of the result.
        method = ji.EM(max_iterations=ITERATIONS, accelerate=False, tolerance=0)
        return lambda: (ji.fit(model, ys, method=method).model.biases,)

    def run(model, ys):
        posterior = ji.smooth(model, ys)
        return posterior.probs[problem.order :], posterior.log_likelihood

    return jitted(run, model, ys)


def dynamax(problem):
    from dynamax.hidden_markov_model import LinearAutoregressiveHMM

    (initial, transition, coefficients, covs, biases), ys = jax.device_put(problem.data())
    model, p = LinearAutoregressiveHMM(problem.states, problem.size, problem.order), problem.order
    start, properties = model.initialize(
        initial_probs=initial,
        transition_matrix=transition,
        emission_weights=jnp.concatenate(list(coefficients.swapaxes(0, 1)), 2),
        emission_biases=biases,
        emission_covariances=covs,
    )

    def run(parameters, ys):
        ys, lags = ys[p:], model.compute_inputs(ys[p:], ys[:p])
        if problem.verb == "smooth":
            posterior = model.smoother(parameters, ys, lags)
            return posterior.smoothed_probs, posterior.marginal_loglik

        # `fit_em` compiles its step anew at each call, so this is its loop, compiled once.
        def iterate(_, parameters):
            statistics = jax.tree.map(lambda leaf: leaf[None], model.e_step(parameters, ys, lags)[0])
            state = model.initialize_m_step_state(parameters, properties)
            return model.m_step(parameters, properties, statistics, state)[0]

        return (jax.lax.fori_loop(0, ITERATIONS, iterate, parameters).emissions.biases,)

    return jitted(run, start, ys)


def statsmodels(problem):
    from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

    (_, transition, coefficients, covs, biases), ys = problem.data()
    k, p = problem.states, problem.order
    lags = np.hstack([ys[p - lag : -lag] for lag in range(1, p + 1)])
    model = MarkovRegression(ys[p:, 0], k, exog=lags, switching_variance=True)
    start = np.concatenate([part.ravel() for part in (transition.T[:-1], biases, coefficients.T, covs)])

    def run():
        if problem.verb == "smooth":
            posterior = model.smooth(start, return_raw=True)
            return posterior.smoothed_marginal_probabilities.T, posterior.llf
        fitted = model._fit_em(start, maxiter=ITERATIONS, tolerance=0, return_params=True)
        return (fitted[k * (k - 1) : k * k, None],)

    return run


def job(problem):
    verb = "smooth" if problem.verb == "smooth" else f"{ITERATIONS} EM iterations"
    model = f"{problem.states} states, order {problem.order}, {problem.size}-D, {problem.steps:,} steps"
    peers = (dynamax, statsmodels) if problem.size == 1 else (dynamax,)
    return Job(
        f"Families, autoregressive HMM, {verb}, {model}",
        partial(ours, problem),
        {peer.__name__: partial(peer, problem) for peer in peers},
        target=3,
        first_call_peer="dynamax",
        tolerance=1e-6 if problem.verb == "smooth" else 2e-2,
    )


JOBS = [job(Problem(verb, *sizes, 20_000)) for verb in ("smooth", "EM") for sizes in ((2, 1, 4), (4, 4, 2))]
