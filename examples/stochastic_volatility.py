"""Stochastic volatility: daily returns are normal, and their log-variance is a hidden autoregression.

A return is uncorrelated with its variance, so an extended or unscented filter would learn nothing from it.

    python -m examples.stochastic_volatility [--runs 100] [--float32]
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import norm

import jaxinf as ji
from examples.scoring import Scenario, report

PERSISTENCE, SHOCK = 0.97, 0.25


def log_density(change: Array, log_variance: Array) -> Array:
    return norm.logpdf(change, scale=jnp.exp(log_variance / 2))


def draw(key: Array, log_variance: Array) -> Array:
    return jnp.exp(log_variance / 2) * jax.random.normal(key, jnp.shape(log_variance))


def scenario() -> Scenario:
    """The state is the log-variance."""
    model = ji.NonlinearSSM(
        initial=ji.Gaussian(0.0, SHOCK**2 / (1 - PERSISTENCE**2)),
        transition=ji.LinearGaussian(PERSISTENCE, SHOCK**2),
        emission=ji.likelihoods.Custom(log_density, matrix=1.0, sample=draw),
    )
    estimators = {
        "assumed-density filter": lambda ys, key: ji.filter(model, ys, method=ji.AssumedDensity()),
        "1,000 particles": lambda ys, key: ji.filter(model, ys, method=ji.Particle(1000), key=key),
        "expectation propagation": lambda ys, key: ji.smooth(model, ys, method=ji.ExpectationPropagation()),
        "particle smoother": lambda ys, key: ji.smooth(model, ys, method=ji.Particle(1000), key=key),
    }
    return Scenario(model, 250, [0], estimators)


if __name__ == "__main__":
    report(scenario, __doc__)
