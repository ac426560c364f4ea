"""Iterations of EM for Gaussian hidden Markov models, beside hmmlearn and dynamax."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.job import Job, jitted

ITERATIONS = 10


class Problem(NamedTuple):
    covariance: str  # "diagonal" or "full"
    states: int
    size: int
    steps: int
    series: int = 1

    def data(self):
        """A start (initial, transition, means, covariances), and series from a model that overlaps a lot."""
        rng = np.random.default_rng(0)
        n, d = self.states, self.size
        transition, initial = 0.8 * np.eye(n) + 0.2 * rng.dirichlet(np.full(n, 5), n), np.full(n, 1 / n)
        means, roots = rng.normal(size=(n, d)), np.eye(d) + 0.3 * rng.normal(size=(n, d, d)) / np.sqrt(d)
        edges, states = transition.cumsum(1)[:, :-1], [rng.choice(n, self.series)]
        for draws in rng.random((self.steps - 1, self.series, 1)):
            states.append((edges[states[-1]] <= draws).sum(1))
        path = np.transpose(states)
        ys = means[path] + np.einsum("stij,stj->sti", roots[path], rng.normal(size=(*path.shape, d)))
        covs = np.full((n, d), 2.0) if self.covariance == "diagonal" else np.tile(2 * np.eye(d), (n, 1, 1))
        return (initial, 0.5 * np.eye(n) + 0.5 / n, means + 0.5 * rng.normal(size=(n, d)), covs), ys


def ours(problem):
    import jaxinf as ji

    (initial, transition, *gaussians), ys = problem.data()
    family = ji.emissions.Normal if problem.covariance == "diagonal" else ji.emissions.MultivariateNormal
    start, data = jax.device_put((ji.HMM(initial, transition, family(*gaussians)), ji.Sequences(ys)))
    method = ji.EM(max_iterations=ITERATIONS, accelerate=False, tolerance=0)

    # This makes one pass more than the peers do, for the likelihood of the result.
    def run():
        model = ji.fit(start, data, method=method).model
        return model.transition, model.emission.means

    return run


def dynamax(problem):
    from dynamax.hidden_markov_model import DiagonalGaussianHMM, GaussianHMM

    (initial, transition, means, covs), ys = problem.data()
    # Its priors cannot be turned off, and move the answers a little.
    if problem.covariance == "diagonal":
        model, spread = DiagonalGaussianHMM, {"emission_scale_diags": jnp.sqrt(covs)}
    else:
        model, spread = GaussianHMM, {"emission_covariances": jnp.asarray(covs)}
    model = model(problem.states, problem.size)
    start, properties = model.initialize(
        initial_probs=jnp.asarray(initial),
        transition_matrix=jnp.asarray(transition),
        emission_means=jnp.asarray(means),
        **spread,
    )

    # `fit_em` compiles its step anew at each call, so this is its loop, compiled once.
    def run(parameters, ys):
        def iterate(_, parameters):
            statistics = jax.vmap(partial(model.e_step, parameters))(ys)[0]
            state = model.initialize_m_step_state(parameters, properties)
            return model.m_step(parameters, properties, statistics, state)[0]

        parameters = jax.lax.fori_loop(0, ITERATIONS, iterate, parameters)
        return parameters.transitions.transition_matrix, parameters.emissions.means

    return jitted(run, start, ys)


def hmmlearn(problem):
    from hmmlearn.hmm import GaussianHMM

    (initial, transition, means, covs), ys = problem.data()

    def run():
        model = GaussianHMM(
            problem.states,
            problem.covariance[:4],
            covars_prior=0,
            n_iter=ITERATIONS,
            tol=-np.inf,
            init_params="",
            implementation="scaling",
        )
        model.n_features, model.startprob_, model.transmat_ = problem.size, initial, transition
        model.means_, model.covars_ = means, covs
        model.fit(ys.reshape(-1, problem.size), [problem.steps] * problem.series)
        return model.transmat_, model.means_

    return run


def job(problem):
    length = f"{problem.series:,} × {problem.steps}" if problem.series > 1 else f"{problem.steps:,} steps"
    model = f"{problem.states} states, {problem.covariance} {problem.size}-D"
    return Job(
        f"HMM EM, {ITERATIONS} iterations, {model}, {length}",
        partial(ours, problem),
        {peer.__name__: partial(peer, problem) for peer in (hmmlearn, dynamax)},
        target=3,
        first_call_peer="dynamax",
        tolerance=5e-2,
    )


JOBS = [
    job(Problem(covariance, states, size, steps, series))
    for steps, series in ((20_000, 1), (50, 400))
    for covariance in ("diagonal", "full")
    for states, size in ((4, 2), (16, 8))
]
