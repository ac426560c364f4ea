"""Curve fits and their gradients, beside optimistix and SciPy."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.job import Job, jitted


class Peak(NamedTuple):
    """A Gaussian peak on a constant background: four parameters."""

    points: int
    fits: int | None = None

    def data(self):
        rng = np.random.default_rng(0)
        t, start = np.linspace(-4, 4, self.points), np.array([2.0, 0.0, 1.0, 0.5])
        truths = start + rng.uniform(-1, 1, (self.fits or 1, 4)) * [0.8, 0.6, 0.3, 0.3]
        y = self.residual(np, truths.T[..., None], t, 0)
        y += 0.05 * rng.normal(size=y.shape)
        return start, t, y if self.fits else y[0]

    @staticmethod
    def residual(xp, x, t, y):
        return x[0] * xp.exp(-0.5 * ((t - x[1]) / x[2]) ** 2) + x[3] - y

    @staticmethod
    def jacobian(x, t, y):
        u = (t - x[1]) / x[2]
        bell = np.exp(-0.5 * u**2)
        slope = x[0] * bell * u / x[2]
        return np.stack([bell, slope, slope * u, np.ones_like(t)], axis=1)


class Neuron(NamedTuple):
    """One tanh unit with a weight for each of many inputs."""

    points: int
    parameters: int
    fits: int | None = None

    def data(self):
        rng = np.random.default_rng(0)
        t = rng.normal(size=(self.points, self.parameters)) / np.sqrt(self.parameters)
        y = np.tanh(rng.normal(size=(self.fits or 1, self.parameters)) @ t.T)
        y += 0.05 * rng.normal(size=y.shape)
        return np.zeros(self.parameters), t, y if self.fits else y[0]

    @staticmethod
    def residual(xp, x, t, y):
        return xp.tanh(t @ x) - y

    @staticmethod
    def jacobian(x, t, y):
        return t / np.cosh(t @ x)[:, None] ** 2


def in_jax(problem, fit, gradient):
    """The call to time, given `fit(start, t, y)`, which returns x for one data set."""
    if problem.fits:
        fit = jax.vmap(fit, (None, None, 0))
    if gradient:
        return jitted(jax.value_and_grad(lambda *data: jnp.sum(fit(*data) ** 2), 2), *problem.data())
    return jitted(fit, *problem.data())


def ours(problem, gradient=False, plain=False):
    from jaxinf.nonlinear import least_squares

    def residual(x, t, y):
        return problem.residual(jnp, x, t, y)

    def fit(start, t, y):
        return least_squares(residual, start, (t, y)).x

    return partial(fit, *problem.data()) if plain else in_jax(problem, fit, gradient)


def optimistix(problem, gradient=False, normal_equations=False):
    import lineax
    import optimistix

    # It has no default tolerance. These are a hundred times looser than jaxinf's.
    tolerance = 1e-8 if jax.config.jax_enable_x64 else 1e-4
    linear_solver = lineax.Normal(lineax.Cholesky()) if normal_equations else lineax.QR()
    solver = optimistix.LevenbergMarquardt(tolerance, tolerance, linear_solver=linear_solver)

    def residual(x, args):
        return problem.residual(jnp, x, *args)

    def fit(start, t, y):
        return optimistix.least_squares(residual, solver, start, (t, y), throw=False).value

    return in_jax(problem, fit, gradient)


def scipy(problem, method):
    from scipy.optimize import least_squares

    start, *args = problem.data()
    residual = partial(problem.residual, np)
    return lambda: least_squares(residual, start, problem.jacobian, method=method, args=args).x


def beside_optimistix(name, problem, target, gradient=False, x64=True):
    peer = partial(optimistix, problem, gradient)
    peers = {"optimistix": peer, "optimistix (Cholesky)": partial(peer, normal_equations=True)}
    contender = partial(ours, problem, gradient)
    return Job(f"Least squares, {name}", contender, peers, target, "optimistix", 1e-6 if x64 else 1e-3, x64)


def large(name, problem):
    peers = {
        "optimistix (Cholesky)": partial(optimistix, problem, normal_equations=True),
        "SciPy trf": partial(scipy, problem, "trf"),
    }
    return Job(f"Least squares, {name}", partial(ours, problem), peers, 3, "optimistix (Cholesky)")


JOBS = [
    beside_optimistix("5,000 fits of 4 parameters to 64 points", Peak(64, 5000), 4),
    beside_optimistix("5,000 fits in float32", Peak(64, 5000), None, x64=False),
    beside_optimistix("value and gradient through 5,000 fits", Peak(64, 5000), 4, gradient=True),
    beside_optimistix("200 fits of 12 parameters to 500 points", Neuron(500, 12, 200), None),
    Job(
        "Least squares, one plain call, 4 parameters, 64 points",
        partial(ours, Peak(64), plain=True),
        {"SciPy lm": partial(scipy, Peak(64), "lm")},
        target=10,
    ),
    large("1,000,000 residuals, 20 parameters", Neuron(1_000_000, 20)),
    large("2,000 residuals, 500 parameters", Neuron(2000, 500)),
]
