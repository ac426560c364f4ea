"""Switching filters on a manoeuvring target, beside filterpy's IMM."""

from functools import partial

import jax
import numpy as np

from benchmarks.job import Job, jitted


def target(regimes, axes, steps, series=None):
    """(π, A, F, Q, H, R) of constant-velocity regimes that differ in their noise, and observations."""
    rng, eye = np.random.default_rng(0), np.eye(axes)
    chain = 0.9 * np.eye(regimes) + 0.1 / regimes
    q = np.geomspace(0.01, 4, regimes)[:, None, None] * np.kron(eye, [[1 / 3, 1 / 2], [1 / 2, 1]])
    shape = (*([] if series is None else [series]), steps, axes)
    pushes = rng.normal(size=shape) * np.where(np.arange(steps) % 50 < 10, 2, 0.1)[:, None]
    ys = pushes.cumsum(-2).cumsum(-2) + rng.normal(size=shape)
    return (
        np.full(regimes, 1 / regimes),
        chain,
        np.kron(eye, [[1, 1], [0, 1]]),
        q,
        np.kron(eye, [[1, 0]]),
        eye,
    ), ys


def ours(method, verb, *sizes):
    import jaxinf as ji

    def run(parameters, ys):
        initial, chain, f, q, h, r = parameters
        start = ji.Gaussian(np.zeros(len(f)), np.eye(len(f)))
        regimes = ji.LinearGaussianSSM(start, ji.LinearGaussian(f, q), ji.LinearGaussian(h, r))
        model, algorithm = ji.SwitchingSSM(initial, chain, regimes), getattr(ji, method)()
        if verb == "gradient":
            return ji.log_likelihood(model, ys, method=algorithm)
        posterior = getattr(ji, verb)(model, ys, method=algorithm)
        return posterior.probs, posterior.mean, posterior.cov

    function = (lambda *given: jax.grad(run)(*given)) if verb == "gradient" else run
    return jitted(jax.vmap(function, (None, 0)) if len(sizes) > 3 else function, *target(*sizes))


def filterpy(*sizes):
    from filterpy.kalman import IMMEstimator, KalmanFilter

    (initial, chain, f, q, h, r), ys = target(*sizes)

    def run():
        filters = [KalmanFilter(len(f), len(h)) for _ in q]
        for one, noise in zip(filters, q, strict=True):
            one.x, one.F, one.Q, one.H, one.R = np.zeros(len(f)), f, noise, h, r
        # It applies the chain before the first observation too, which leaves a uniform start as it is.
        estimator, kept = IMMEstimator(filters, initial, chain), []
        for t, y in enumerate(ys):
            if t:
                estimator.predict()
            estimator.update(y)
            kept.append((estimator.mu.copy(), estimator.x.copy(), estimator.P.copy()))
        return tuple(map(np.array, zip(*kept, strict=True)))

    return run


def job(method, verb, regimes, axes, steps, *series):
    sizes, batch = (regimes, axes, steps, *series), "".join(f", {count} series" for count in series)
    has_peer = (method, verb, series) == ("IMM", "filter", ())
    return Job(
        f"Nonlinear, {method} {verb}, {regimes} regimes, state {2 * axes}, {steps:,} steps{batch}",
        partial(ours, method, verb, *sizes),
        {"filterpy": partial(filterpy, *sizes)} if has_peer else {},
        50 if has_peer else None,
    )


JOBS = [
    job("IMM", "filter", 2, 1, 2000),
    job("IMM", "filter", 3, 2, 2000),
    job("IMM", "filter", 4, 3, 2000),
    job("IMM", "filter", 3, 2, 200, 100),
    job("GPB2", "filter", 3, 2, 2000),
    job("GPB2", "smooth", 3, 2, 2000),
    job("GPB2", "gradient", 3, 2, 2000),
]
