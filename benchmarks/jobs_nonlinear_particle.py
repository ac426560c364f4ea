"""Bootstrap particle filters, beside cuthbert and `particles`, which needs NumPy below 2 and is optional.

All resample systematically when the effective sample size is below half. Each returns the means, the
covariances and the log-likelihood, which agree only to Monte Carlo error.
"""

import math
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.job import Job, jitted

VOLATILITY, TRACKING = "stochastic volatility", "tracking in a plane"


class Problem(NamedTuple):
    model: str
    count: int
    steps: int

    def dynamics(self):
        """F and the root of Q. The first state is standard normal."""
        if self.model == VOLATILITY:
            return np.array([[0.95]]), np.array([[0.3]])
        cov = 0.05 * np.kron([[1 / 3, 1 / 2], [1 / 2, 1]], np.eye(2))
        return np.kron([[1, 1], [0, 0.9]], np.eye(2)), np.linalg.cholesky(cov)

    def data(self):
        rng, (f, root) = np.random.default_rng(0), self.dynamics()
        states = [rng.normal(size=len(f))]
        for _ in range(self.steps - 1):
            states.append(f @ states[-1] + root @ rng.normal(size=len(f)))
        seen = np.array(states)[:, :2]
        noise = rng.normal(size=seen.shape)
        return np.exp(seen / 2) * noise if self.model == VOLATILITY else seen + 2 * noise

    def log_density(self, xp, y, x):
        """Of one state, or of a stack of them."""
        if self.model == VOLATILITY:
            return -(math.log(math.tau) + x[..., 0] + y[0] ** 2 * xp.exp(-x[..., 0])) / 2
        return -math.log(4 * math.tau) - ((y[0] - x[..., 0]) ** 2 + (y[1] - x[..., 1]) ** 2) / 8


def ours(problem):
    import jaxinf as ji

    f, root = problem.dynamics()
    emission = ji.LinearGaussian(np.eye(2, 4), 4 * np.eye(2))
    if problem.model == VOLATILITY:
        emission = ji.Density(log_density=lambda y, x: problem.log_density(jnp, y, x))
    start = ji.Gaussian(np.zeros(len(f)), np.eye(len(f)))
    model = ji.GeneralSSM(start, ji.LinearGaussian(f, root @ root.T), emission)

    def run(key, ys):
        post = ji.filter(model, ys, method=ji.Particle(problem.count), key=key)
        return post.mean, post.cov, post.log_likelihood

    return jitted(run, jax.random.key(0), problem.data())


def cuthbert(problem):
    import cuthbert
    from cuthbert.smc import particle_filter
    from cuthbertlib.resampling import adaptive, systematic

    f, root = problem.dynamics()

    def run(key, ys):
        def move(key, x, t):
            # Its prior comes one step before the first observation, so the first move is the identity.
            return jnp.where(t > 0, f @ x + root @ jax.random.normal(key, x.shape), x)

        method = particle_filter.build_filter(
            lambda key: jax.random.normal(key, (len(f),)),
            move,
            lambda previous, x, t: problem.log_density(jnp, ys[t], x),
            problem.count,
            adaptive.ess_decorator(systematic.resampling, 0.5),
        )
        first, later = jax.random.split(key)
        states = cuthbert.filter(method, jnp.arange(len(ys)), method.init_prepare(key=first), key=later)
        weights, points = jax.nn.softmax(states.log_weights[1:]), states.particles[1:]
        mean = jnp.einsum("tn,tni->ti", weights, points)
        steps = points - mean[:, None]
        return mean, (weights[..., None] * steps).mT @ steps, states.log_normalizing_constant[-1]

    return jitted(run, jax.random.key(0), problem.data())


def particles(problem):
    import particles
    from particles.collectors import Moments

    (f, root), ys, rng = problem.dynamics(), problem.data(), np.random.default_rng(1)

    class Bootstrap(particles.FeynmanKac):
        def M0(self, count):
            return rng.standard_normal((count, len(f)))

        def M(self, t, x):
            noise = rng.standard_normal(x.shape)
            return x * f[0, 0] + noise * root[0, 0] if len(f) == 1 else x @ f.T + noise @ root.T

        def logG(self, t, previous, x):
            return problem.log_density(np, ys[t], x)

    def moments(weights, x):
        mean = weights @ x
        steps = x - mean
        return mean, (weights * steps.T) @ steps

    def run():
        # Its resampling draws from NumPy's global generator. Seeded, every call gives the same answer.
        np.random.seed(1)
        rng.bit_generator.state = np.random.default_rng(1).bit_generator.state
        filtered = particles.SMC(fk=Bootstrap(len(ys)), N=problem.count, collect=[Moments(mom_func=moments)])
        filtered.run()
        return *map(np.array, zip(*filtered.summaries.moments, strict=True)), filtered.logLt

    return run


PEERS = [cuthbert] + [particles] * (find_spec("particles") is not None)
JOBS = [
    Job(
        f"Nonlinear, particle filter, {problem.model}, {problem.count:,} particles, {problem.steps:,} steps",
        partial(ours, problem),
        {peer.__name__: partial(peer, problem) for peer in PEERS},
        target=2,
        tolerance=30 / math.sqrt(problem.count),
    )
    for model in (VOLATILITY, TRACKING)
    for problem in (Problem(model, 100, 1000), Problem(model, 3000, 300), Problem(model, 100_000, 30))
]
