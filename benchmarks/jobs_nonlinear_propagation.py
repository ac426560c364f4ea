"""Poisson counts: moment matching beside dynamax's conditional-moments filter.

The two are different approximations, so their means agree only loosely, and there is no target.
"""

import functools

import numpy as np

from benchmarks.job import Job, jitted


def _problem(steps, n, m):
    rng = np.random.default_rng(0)
    matrix, noise, rows = 0.95 * np.eye(n), 0.01 * np.eye(n), rng.normal(size=(m, n)) / np.sqrt(n)
    states = np.zeros((steps, n))
    for t in range(1, steps):
        states[t] = matrix @ states[t - 1] + 0.1 * rng.normal(size=n)
    return matrix, noise, rows, rng.poisson(np.exp(1 + states @ rows.T)).astype(float)


def _ours(verb, steps, n, m):
    import jaxinf as ji

    matrix, noise, rows, counts = _problem(steps, n, m)
    emission = ji.likelihoods.Poisson(rows, bias=np.ones(m))
    model = ji.NonlinearSSM(ji.Gaussian(np.zeros(n), 10 * noise), ji.LinearGaussian(matrix, noise), emission)
    return jitted(lambda model, counts: (getattr(ji, verb)(model, counts).mean,), model, counts)


def _dynamax(steps, n, m):
    import jax.numpy as jnp
    from dynamax import generalized_gaussian_ssm as peer

    matrix, noise, rows, counts = map(jnp.asarray, _problem(steps, n, m))

    def rates(x):
        return jnp.exp(1 + rows @ x)

    def run(counts):
        model = peer.ParamsGGSSM(
            jnp.zeros(n), 10 * noise, lambda x: matrix @ x, noise, rates, lambda x: jnp.diag(rates(x))
        )
        return (peer.conditional_moments_gaussian_filter(model, peer.UKFIntegrals(), counts).filtered_means,)

    return jitted(run, counts)


JOBS = [
    Job(
        f"Nonlinear, Poisson {name}, T={steps}, n={n}, m={m}",
        functools.partial(_ours, verb, steps, n, m),
        {"dynamax": functools.partial(_dynamax, steps, n, m)} if verb == "filter" else {},
        tolerance=0.3,
    )
    for name, verb in (("ADF", "filter"), ("EP", "smooth"))
    for steps, n, m in ((1000, 2, 1), (1000, 4, 20))
]
