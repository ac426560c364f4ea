"""Smoothing, decoding and gradients of hidden Markov models, beside hmmlearn and dynamax."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.job import Job, jitted


class Problem(NamedTuple):
    verb: str  # "smooth", "Viterbi" or "gradient"
    states: int
    steps: int
    series: int | None = None  # a batch shares its parameters, and its loss is the sum
    zeros: bool = False  # whether a state can only stay or move to the next

    def data(self):
        """Parameters (initial, transition, means, variances), and observations drawn from them."""
        rng = np.random.default_rng(0)
        n = self.states
        if self.zeros:
            rate = n / self.steps
            transition = (1 - rate) * np.eye(n) + rate * np.eye(n, k=1)
            transition[-1, -1], initial = 1, np.eye(n)[0]
        else:
            transition, initial = 0.8 * np.eye(n) + 0.2 * rng.dirichlet(np.full(n, 5), n), np.full(n, 1 / n)
        means, variances = 2.0 * np.arange(n), rng.uniform(0.5, 1.5, n)
        edges, states = transition.cumsum(1)[:, :-1], [rng.choice(n, self.series or 1, p=initial)]
        for draws in rng.random((self.steps - 1, self.series or 1, 1)):
            states.append((edges[states[-1]] <= draws).sum(1))
        path = np.transpose(states)
        ys = rng.normal(means[path], np.sqrt(variances[path]))
        return (initial, transition, means, variances), ys if self.series else ys[0]

    def in_jax(self, function):
        """The call to time, given `function(parameters, ys)` for one series."""

        def total(parameters, ys):
            return jax.vmap(function, (None, 0))(parameters, ys).sum()

        timed = total if self.series else function
        return jitted(jax.value_and_grad(timed) if self.verb == "gradient" else timed, *self.data())


def ours(problem):
    import jaxinf as ji

    def run(parameters, ys):
        model = ji.HMM(*parameters[:2], ji.emissions.Normal(*parameters[2:]))
        if problem.verb == "gradient":
            return ji.log_likelihood(model, ys)
        if problem.verb == "Viterbi":
            return ji.decode(model, ys).states
        posterior = ji.smooth(model, ys)
        return posterior.probs, posterior.log_likelihood

    return problem.in_jax(run)


def dynamax(problem):
    from dynamax.hidden_markov_model import inference

    def run(parameters, ys):
        initial, transition, means, variances = parameters
        table = -0.5 * ((ys[:, None] - means) ** 2 / variances + jnp.log(2 * np.pi * variances))
        if problem.verb == "gradient":
            return inference.hmm_filter(initial, transition, table).marginal_loglik
        if problem.verb == "Viterbi":
            return inference.hmm_posterior_mode(initial, transition, table)
        posterior = inference.hmm_smoother(initial, transition, table)
        return posterior.smoothed_probs, posterior.marginal_loglik

    return problem.in_jax(run)


def hmmlearn(problem):
    from hmmlearn.hmm import GaussianHMM

    (initial, transition, means, variances), ys = problem.data()
    # Its scaled mode is the faster one, but underflows on chains with zeros.
    model = GaussianHMM(problem.states, implementation="log" if problem.zeros else "scaling")
    model.n_features, model.startprob_, model.transmat_ = 1, initial, transition
    model.means_, model.covars_ = means[:, None], variances[:, None]
    if problem.verb == "Viterbi":
        return lambda: model.decode(ys[:, None])[1]
    return lambda: model.score_samples(ys[:, None])[::-1]


def job(problem, peers, target):
    size = f"{problem.series:,} × {problem.steps}" if problem.series else f"{problem.steps:,} steps"
    return Job(
        f"HMM {problem.verb}, {problem.states} states, {size}" + (", zeros" if problem.zeros else ""),
        partial(ours, problem),
        {peer.__name__: partial(peer, problem) for peer in peers},
        target,
        first_call_peer="dynamax" if dynamax in peers else None,
    )


def jobs():
    for states in 4, 8, 16, 64:
        yield job(Problem("smooth", states, 10_000), [hmmlearn, dynamax], 2.5 if states < 16 else 4)
    for states in 4, 16, 64:
        yield job(Problem("smooth", states, 10_000, zeros=True), [hmmlearn], 3)
    for states in 4, 16, 64:
        yield job(Problem("Viterbi", states, 10_000), [hmmlearn, dynamax], 2)
    for states in 4, 16:
        yield job(Problem("gradient", states, 10_000), [dynamax], 20)
        yield job(Problem("gradient", states, 200, series=1000), [dynamax], 8)


JOBS = list(jobs())
