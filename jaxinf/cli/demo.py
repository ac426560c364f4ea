"""`jaxinf demo`: each engine on a small problem."""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxinf as ji


def run() -> None:
    """Print the three reports."""
    with jax.enable_x64(True):
        for report in nile, earthquakes, decay:
            print(*report(), sep="\n  ", end="\n\n", flush=True)


def nile() -> Iterator[str]:
    """Smooth a random walk seen in noise, with Durbin and Koopman's variances."""
    years, flow = ji.datasets.nile()
    model = ji.LinearGaussianSSM(
        initial=ji.Gaussian(0.0, 1e7),
        transition=ji.LinearGaussian(1.0, 1469.2),
        emission=ji.LinearGaussian(1.0, 15098.5),
    )
    post = ji.smooth(model, flow).raise_if_failed()
    level, deviation = np.asarray(post.mean)[:, 0], np.sqrt(np.asarray(post.cov)[:, 0, 0])
    yield f"Kalman smoother: the flow of the Nile, {years[0]}-{years[-1]}"
    yield f"log-likelihood {post.log_likelihood:.4f}"
    for t in range(0, len(years), 20):
        yield f"{years[t]}  observed {flow[t]:4d}  level {level[t]:4.0f} +/- {deviation[t]:.0f}"
    yield f"the level falls fastest in {years[np.diff(level).argmin() + 1]}"


def earthquakes() -> Iterator[str]:
    """Decode quiet and active periods, with the two-state model of Zucchini and MacDonald."""
    years, counts = ji.datasets.earthquakes()
    rates = [15.421, 26.018]
    model = ji.HMM([1.0, 0.0], [[0.9284, 0.0716], [0.1190, 0.8810]], ji.emissions.Poisson(rates))
    states = np.asarray(ji.decode(model, counts).raise_if_failed().states)
    yield f"Hidden Markov model: major earthquakes, {years[0]}-{years[-1]}"
    yield f"log-likelihood {ji.log_likelihood(model, counts):.4f}"
    spells = [
        list(spell) for active, spell in itertools.groupby(years, lambda y: states[y - years[0]]) if active
    ]
    named = ", ".join(f"{spell[0]}-{spell[-1]}" if len(spell) > 1 else f"{spell[0]}" for spell in spells)
    yield f"active years ({rates[1]:.0f} a year, against {rates[0]:.0f}): {named}"


def decay() -> Iterator[str]:
    """Fit an exponential, and differentiate the fitted rate in the data."""
    times = np.arange(8) / 2
    measured = np.array([3.1, 2.0, 1.55, 1.0, 0.78, 0.5, 0.39, 0.24])

    def residual(p: dict[str, Array], y: Array) -> Array:
        return p["a"] * jnp.exp(-p["b"] * times) - y

    def rate(y: Array) -> tuple[Array, ji.Solution]:
        solution = ji.least_squares(residual, {"a": 1.0, "b": 1.0}, args=(y,))
        return solution.x["b"], solution

    differentiated = jax.jit(jax.grad(rate, has_aux=True))
    gradient, fit = differentiated(measured)
    fit.raise_if_failed()
    step = 1e-4 * np.eye(len(times))[0]
    above, below = (differentiated(measured + sign * step)[1].x["b"] for sign in (1, -1))
    yield f"Least squares: y = a exp(-b t) through {len(times)} points"
    yield f"a = {fit.x['a']:.6f}, b = {fit.x['b']:.6f}, cost {fit.cost:.6f}, {fit.iterations} iterations"
    slope = (above - below) / (2 * step[0])
    yield f"db/dy[0] = {gradient[0]:.6f} through the solver, {slope:.6f} by finite differences"
