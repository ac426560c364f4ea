"""One long series of a hidden Markov model, parallel in time, beside the parallel scans of dynamax."""

from functools import partial

import jax
import numpy as np

from benchmarks.job import Job, jitted

STEPS = 10**6


def data(states):
    """The initial distribution, the transition, and the log-likelihoods of states that last 10 steps."""
    rng = np.random.default_rng(0)
    transition = 0.8 * np.eye(states) + 0.2 * rng.dirichlet(np.full(states, 5), states)
    ys = rng.normal(2.0 * rng.integers(states, size=STEPS // 10).repeat(10))
    return np.full(states, 1 / states), transition, -0.5 * (ys[:, None] - 2.0 * np.arange(states)) ** 2


def ours(verb, states):
    import jaxinf as ji

    def run(initial, transition, log):
        model = ji.HMM(initial, transition, ji.emissions.LogLikelihoods())
        if verb == "gradient":
            return ji.log_likelihood(model, log, method=ji.Parallel())
        posterior = getattr(ji, verb)(model, log, method=ji.Parallel())
        return posterior.probs, posterior.log_likelihood

    return jitted(jax.value_and_grad(run, 2) if verb == "gradient" else run, *data(states))


def dynamax(verb, states):
    from dynamax.hidden_markov_model import parallel_inference

    def run(*arguments):
        if verb == "smooth":
            posterior = parallel_inference.hmm_smoother(*arguments)
            return posterior.smoothed_probs, posterior.marginal_loglik
        found = parallel_inference.hmm_filter(*arguments)
        return found.marginal_loglik if verb == "gradient" else (found.filtered_probs, found.marginal_loglik)

    return jitted(jax.value_and_grad(run, 2) if verb == "gradient" else run, *data(states))


JOBS = [
    Job(
        f"HMM {verb} in parallel, 4 states, {STEPS:,} steps",
        partial(ours, verb, 4),
        {"dynamax": partial(dynamax, verb, 4)},
        target=2,
        first_call_peer="dynamax",
    )
    for verb in ("filter", "smooth", "gradient")
]
