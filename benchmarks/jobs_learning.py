"""Iterations of EM for linear-Gaussian models, beside dynamax and pykalman."""

from functools import partial

import jax
import numpy as np

from benchmarks.job import Job, jitted
from benchmarks.jobs_kalman import Problem

ITERATIONS = 10


def ours(problem):
    import jaxinf as ji

    (mean, p, f, q, h, r), ys = problem.data()
    model = ji.LinearGaussianSSM(ji.Gaussian(mean, p), ji.LinearGaussian(f, q), ji.LinearGaussian(h, r))
    data = ji.Sequences(ys if problem.series else [ys])

    def run():
        method = ji.EM(ITERATIONS, tolerance=0, accelerate=False)
        fitted = ji.fit(model, data, method=method, fixed="initial").model
        return fitted.transition.matrix, fitted.transition.cov, fitted.emission.matrix, fitted.emission.cov

    return run


def dynamax(problem):
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    (mean, p, f, q, h, r), ys = problem.data()
    model = LinearGaussianSSM(
        problem.states, problem.sensors, has_dynamics_bias=False, has_emissions_bias=False
    )
    given = {"initial_mean": mean, "initial_covariance": p, "dynamics_weights": f, "dynamics_covariance": q}
    start, properties = model.initialize(**given, emission_weights=h, emission_covariance=r)

    # Its own `fit_em` compiles again on every call.
    def run(start, ys):
        def step(parameters, _):
            statistics = jax.vmap(partial(model.e_step, parameters))(ys)[0]
            fitted = model.m_step(parameters, properties, statistics, None)[0]
            return fitted._replace(initial=start.initial), None

        fitted = jax.lax.scan(step, start, length=ITERATIONS)[0]
        return fitted.dynamics.weights, fitted.dynamics.cov, fitted.emissions.weights, fitted.emissions.cov

    return jitted(run, start, ys if problem.series else ys[None])


def pykalman(problem):
    from pykalman import KalmanFilter

    (mean, p, f, q, h, r), ys = problem.data()
    names = ["transition_matrices", "transition_covariance", "observation_matrices", "observation_covariance"]

    def run():
        model = KalmanFilter(f, h, q, r, initial_state_mean=mean, initial_state_covariance=p)
        model.em(ys, n_iter=ITERATIONS, em_vars=names)
        return [np.asarray(getattr(model, name)) for name in names]

    return run


def job(problem, *peers):
    size = f"{problem.series} series of " * bool(problem.series) + f"{problem.steps:,} steps"
    name = f"Learning, linear-Gaussian EM, state {problem.states}, {size}"
    contenders = {peer.__name__: partial(peer, problem) for peer in peers}
    return Job(name, partial(ours, problem), contenders, target=5, tolerance=1e-5)


JOBS = [
    job(Problem("EM", 2, 1, 200), dynamax, pykalman),
    job(Problem("EM", 4, 2, 10_000), dynamax),
    job(Problem("EM", 16, 8, 2000), dynamax),
    job(Problem("EM", 4, 2, 200, series=200, shared=True), dynamax),
]
