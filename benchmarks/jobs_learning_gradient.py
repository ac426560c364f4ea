"""Whole maximum-likelihood fits by gradient, beside statsmodels. Both start from the same parameters.

Ours is a plain `ji.fit` call, host time included. Statsmodels returns only its parameters, which is its
fastest mode. Its default tolerance leaves their third digit open, so the jobs compare log-likelihoods.
"""

from functools import partial

import numpy as np
from scipy.signal import lfilter

from benchmarks.job import Job

PERIOD = 4


def _ours(model, series, **options):
    import jaxinf as ji

    return lambda: (ji.fit(model, series, method=ji.Gradient(), **options).log_likelihood,)


def _theirs(model, start, diffuse_states=0):
    # Statsmodels counts ½ log 2π for each diffuse state.
    offset = diffuse_states * np.log(2 * np.pi) / 2
    return lambda: (model.loglike(model.fit(start, disp=False, return_params=True)) + offset,)


def nile(library):
    import jaxinf as ji

    series = np.asarray(ji.datasets.nile().values, float)
    if library == "jaxinf":
        model = ji.LinearGaussianSSM(ji.Diffuse(), ji.LinearGaussian(1.0, 1e4), ji.LinearGaussian(1.0, 1e4))
        return _ours(model, series, free=["transition.cov", "emission.cov"])
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    return _theirs(UnobservedComponents(series, "llevel", use_exact_diffuse=True), [1e4, 1e4], 1)


def arma(library, steps=3000):
    series = lfilter([1, 0.4], [1, -1.2, 0.5], np.random.default_rng(0).normal(size=steps))
    if library == "statsmodels":
        from statsmodels.tsa.statespace.sarimax import SARIMAX

        return _theirs(SARIMAX(series, order=(2, 0, 1)), [0.5, 0.0, 0.0, 2.0])
    import jax.numpy as jnp

    import jaxinf as ji

    def build(p):
        matrix, loadings = jnp.stack([p["ar"], jnp.array([1.0, 0.0])], 1), jnp.append(1.0, -p["ma"])
        transition = ji.LinearGaussian(matrix, p["noise"] * jnp.outer(loadings, loadings))
        return ji.LinearGaussianSSM(ji.Stationary(), transition, ji.LinearGaussian([1.0, 0.0], 0.0))

    marks = ji.transforms
    start = {
        "ar": marks.StationaryAR([0.5, 0.0]),
        "ma": marks.StationaryAR([0.0]),
        "noise": marks.Positive(2.0),
    }
    return _ours(ji.Parameterized(build, start), series)


def level_and_season(library, steps=2000):
    noise = np.random.default_rng(0).normal(size=(3, steps))
    series = noise[0] + 0.3 * noise[1].cumsum() + lfilter([0.2], np.ones(PERIOD), noise[2])
    if library == "statsmodels":
        from statsmodels.tsa.statespace.structural import UnobservedComponents

        model = UnobservedComponents(series, "llevel", seasonal=PERIOD, use_exact_diffuse=True)
        return _theirs(model, [1.0, 1.0, 1.0], PERIOD)
    import jaxinf as ji

    matrix = np.eye(PERIOD, k=-1)
    matrix[0, 0], matrix[1] = 1, np.append(0, -np.ones(PERIOD - 1))
    noisy = (np.arange(PERIOD) < 2).astype(float)
    model = ji.LinearGaussianSSM(
        ji.Diffuse(), ji.LinearGaussian(matrix, np.diag(noisy)), ji.LinearGaussian(noisy, 1.0)
    )
    return _ours(model, series, free={"transition.cov": np.diag(noisy > 0), "emission.cov": True})


def regimes(library, steps):
    rng = np.random.default_rng(0)
    series = 4 + 5 * ((rng.random(steps) < 0.04).cumsum() % 2) + 2 * rng.normal(size=steps)
    if library == "statsmodels":
        from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

        model, start = MarkovRegression(series, 2), [0.8, 0.2, 3.0, 8.0, 9.0]
        return lambda: (model.loglike(model.fit(start, em_iter=0, return_params=True)),)
    import jaxinf as ji

    model = ji.HMM(ji.Stationary(), [[0.8, 0.2], [0.2, 0.8]], ji.emissions.Normal([3.0, 8.0], [9.0, 9.0]))
    return _ours(model, series, tied={"emission.variances": "states"})


JOBS = [
    Job(
        f"gradient fit: {name}",
        partial(task, "jaxinf"),
        {"statsmodels": partial(task, "statsmodels")},
        10,
        tolerance=1e-6,
    )
    for name, task in {
        "Nile, local level": nile,
        "ARMA(2, 1), 3,000 steps": arma,
        "level and quarterly season, 2,000 steps": level_and_season,
        "two regimes, 226 steps": partial(regimes, steps=226),
        "two regimes, 3,000 steps": partial(regimes, steps=3000),
    }.items()
]
