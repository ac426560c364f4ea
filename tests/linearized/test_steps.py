"""The linearisers, the iterated update, and states on manifolds."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq, minimize_scalar

import jaxinf as ji
from jaxinf.linalg.factor import Factor
from jaxinf.linearized.linearizers import linearize_steps
from tests.linearized import reference

LOWER, PIVOTS = np.array([[1, 0, 0], [0.5, 1, 0], [-0.3, 0.8, 1]]), np.array([0.5, 0.2, 0.3])
MEAN, COV = np.array([2.0, -1.0, 0.5]), LOWER * PIVOTS @ LOWER.T


def curved(xp, x):
    return xp.stack([100 + x[0] * x[1], xp.exp(x[2] / 2) + xp.sin(x[0])])


@functools.partial(jax.jit, static_argnums=0)
def moments(method, mean, factor):
    matrix, predicted, extra = linearize_steps(
        method.nodes(3), lambda step: curved(jnp, mean + step), jnp.abs(mean), factor
    )
    return predicted, factor.mapped(matrix).plus(extra).cov(), factor.cov() @ matrix.T


@pytest.mark.parametrize(
    ("method", "textbook"),
    [
        (ji.Unscented(1e-3), reference.unscented(3, 1e-3)),
        (ji.Unscented(0.8, 1.0, -1.0), reference.unscented(3, 0.8, 1.0, -1.0)),
        # The textbook's covariance may be indefinite here, so beta is raised to the least that is safe.
        (ji.Unscented(1.0, 0.0, -2.0), reference.unscented(3, 1.0, 2 / 3, -2.0)),
        (ji.GaussHermite(3), reference.hermite(3, 3)),
        (ji.GaussHermite(4), reference.hermite(3, 4)),
    ],
)
def test_sigma_points_in_float32_have_the_textbooks_moments(method, textbook):
    found = moments(method, np.float32(MEAN), Factor(np.float32(LOWER), np.float32(PIVOTS)))
    for a, b in zip(found, textbook(functools.partial(curved, np), MEAN, COV), strict=True):
        assert_allclose(a, b, rtol=1e-4, atol=2e-5)


def test_sigma_points_may_pass_half_a_turn():
    def turned(step):
        return ji.lie.SO2.exp(3 + step)

    vague = Factor(np.ones((1, 1), np.float32), np.full(1, 16, np.float32))
    found = jax.jit(lambda: linearize_steps(ji.Unscented().nodes(1), turned, jnp.ones(1), vague))()
    assert_allclose([found.matrix[0, 0], found.predicted.angle], [1, 3], rtol=1e-5)


def sensor(xp, weights, x):
    return weights[0] * x + weights[1] * xp.arctan(x) + weights[2] * x**2 + weights[3] * xp.sqrt(x + 50)


@functools.partial(jax.jit, static_argnums=0)
def updated(method, weights, mean, p, r, y):
    look = ji.NonlinearGaussian(functools.partial(sensor, jnp, weights), r)
    model = ji.NonlinearSSM(ji.Gaussian(mean, p), ji.LinearGaussian(1.0, 1.0), look)
    post = ji.filter(model, y[None], method=method)
    return post.mean[0, 0], post.cov[0, 0, 0], post.log_likelihood


EXTENDED, HERMITE = ji.Extended(iterations=20), ji.GaussHermite(5, iterations=40)
HARD = [
    ([0.0, 1, 0, 0], 3.0, 100.0, 0.01, 0.0),  # undamped steps diverge
    ([0.0, 0, 1, 0], 1.0, 1.0, 0.5, -1.0),  # undamped steps circle
    ([0.0, 0, 0, 1], 0.0, 400.0, 0.01, 2.0),  # a full step leaves the domain
]


@pytest.mark.usefixtures("x64")
class TestIteration:
    @pytest.mark.parametrize("method", [EXTENDED, HERMITE])
    @pytest.mark.hard_case
    def test_the_observation_counts_once(self, method):
        found = updated(method, np.array([1.0, 0, 0, 0]), 0.0, 1.0, 1.0, 1.0)
        assert_allclose(found, [0.5, 0.5, -np.log(4 * np.pi) / 2 - 0.25], rtol=1e-12)

    @pytest.mark.parametrize(("weights", "mean", "p", "r", "y"), HARD)
    def test_jacobians_reach_the_mode(self, weights, mean, p, r, y):
        def cost(x):
            return (x - mean) ** 2 / p + (y - sensor(np, weights, x)) ** 2 / r

        mode = minimize_scalar(cost, bounds=(-49, 5), options={"xatol": 1e-10}).x
        assert_allclose(updated(EXTENDED, np.array(weights), mean, p, r, y)[0], mode, atol=1e-5)

    def test_an_exact_sensor_is_met(self):
        weights = np.array([0.01, 1, 0, 0])
        root = brentq(lambda x: sensor(np, weights, x) - 0.3, -5, 5)
        assert_allclose(updated(EXTENDED, weights, 3.0, 1.0, 0.0, 0.3)[:2], [root, 0], atol=1e-10)

    @pytest.mark.parametrize(("weights", "mean", "p", "r", "y"), HARD[:2])
    def test_sigma_points_reach_their_own_posterior(self, weights, mean, p, r, y):
        centre, variance, _ = map(float, updated(HERMITE, np.array(weights), mean, p, r, y))
        function = functools.partial(sensor, np, weights)
        expected, s, c = reference.hermite(1, 5)(function, np.array([centre]), np.array([[variance]]))
        slope = c.item() / variance
        gain = p * slope / (slope**2 * (p - variance) + s.item() + r)
        again = mean + gain * (y - expected.item() - slope * (mean - centre)), p - gain * slope * p
        assert_allclose([centre, variance], again, rtol=1e-5)


@pytest.mark.usefixtures("x64")
def test_angles_cross_the_cut_and_poses_carry_their_covariance():
    """The pose is one linear update in its tangent space, and the heading is smoothed as if unwrapped."""
    so2, se2, p = ji.lie.SO2, ji.lie.SE2, np.array([0.1, 0.4, 0.2, 0.3])
    twist, angles = np.array([[1.0, -0.5, 0.8], [np.nan] * 3]), np.array([[3.2], [3.5]])

    @jax.jit
    def run():
        start = so2.exp(jnp.array([3.0])), se2.exp(jnp.array([5.0, 1.0, 3.0]))
        same = ji.NonlinearGaussian(lambda x: x, np.diag(p))
        model = ji.NonlinearSSM(ji.Gaussian(start, np.diag(p)), same, same)
        seen = so2.exp(angles - 2 * np.pi), jax.vmap(start[1].retract)(twist)
        post = ji.smooth(model, seen, method=ji.Extended())
        return post.mean[0].log(), jax.vmap(start[1].step_to)(post.mean[1]), post.cov

    heading, steps, cov = run()
    assert_allclose(heading[:, 0] + 2 * np.pi, np.linalg.solve([[3, -1], [-1, 2]], [3 + 3.2, 3.5]))
    assert_allclose(steps[0], twist[0] / 2)
    x, y, turn = twist[0] / 2
    adjoint = np.array([[0, -turn, y], [turn, 0, -x], [0, 0, 0]])
    series = [np.linalg.matrix_power(-adjoint, k) / np.prod(np.arange(1, k + 2)) for k in range(15)]
    assert_allclose(cov[0, 1:, 1:], sum(series) * p[1:] / 2 @ sum(series).T)
