"""The stationary start, against the vectorised Lyapunov equation and closed forms."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxinf as ji
from jaxinf.kalman.start import resolved
from tests.kalman.flat_prior import with_start
from tests.kalman.reference import driven_model, value_at
from tests.kalman.test_derivatives import assert_trees_close, random_like

YS = np.array([0.3, -0.2, 0.9])


def pair(matrix, cov=((1, 0), (0, 0)), initial=None, dtype=float):
    arrays = (np.asarray(values, dtype) for values in (matrix, cov, [1, 0], [[1, 0]], [[1]]))
    matrix, cov, bias, *emission = arrays
    transition = ji.LinearGaussian(matrix, cov, bias)
    return ji.LinearGaussianSSM(initial or ji.Stationary(), transition, ji.LinearGaussian(*emission))


def by_kronecker(model, inputs):
    f, q, b, driving = (value_at(parameter, 0) for parameter in vars(model.transition).values())
    cov = jnp.linalg.solve(jnp.eye(f.size) - jnp.kron(f, f), (q + q.T).ravel() / 2).reshape(f.shape)
    return ji.Gaussian(jnp.linalg.solve(jnp.eye(len(f)) - f, b + driving @ inputs[0]), cov)


def test_the_first_transition_and_inputs_hold_with_two_derivatives(x64):
    rng = np.random.default_rng(0)
    point = (
        with_start(driven_model(rng, 3, 1, 2, 3, ("transition",)), ji.Stationary()),
        rng.normal(size=(3, 2)),
    )
    assert np.abs(np.linalg.eigvals(point[0].transition.matrix.values[0])).max() < 1

    def curvature(start):
        def total(*point):
            return sum(
                jnp.sin(leaf + np.arange(leaf.size, dtype=float).reshape(leaf.shape)).sum()
                for leaf in vars(start(*point)).values()
            )

        return jax.jit(lambda *a: jax.jvp(jax.value_and_grad(total, (0, 1)), *a))(point, direction)

    direction = random_like(rng, point)
    assert_trees_close(curvature(lambda *p: resolved(*p)[0]), curvature(by_kronecker), 1e-10)


def test_roots_near_one_and_minus_one_keep_their_digits(dtype):
    eps = np.finfo(dtype).eps
    for gap in 0.1, np.sqrt(eps), 100 * eps:
        roots = dtype.type([1 - gap, gap - 1])
        start = resolved(pair(np.diag(roots), np.eye(2), dtype=dtype))[0]
        with mpmath.workdps(50):
            variances = [float(1 / (1 - mpmath.mpf(float(root)) ** 2)) for root in roots]
        assert_allclose(np.diag(start.cov), variances, rtol=8 * eps)
        assert_allclose(start.mean[0], 1 / (1 - float(roots[0])), rtol=8 * eps)


def test_a_double_root_near_one(x64):
    a, b = 2 * 0.999, -(0.999**2)
    variance = (1 - b) / ((1 + b) * (1 - b - a) * (1 - b + a))
    assert_allclose(resolved(pair([[a, b], [1, 0]]))[0].cov[0, 0], variance, rtol=1e-8)


def test_samples_and_forecasts_stay_stationary(x64):
    model = pair([[0.5, 0.3], [1, 0]])
    mean, variance = 1 / 0.2, 0.7 / (1.3 * (0.7**2 - 0.5**2))
    prior = ji.filter(model, np.nan * YS)
    assert_allclose(prior.mean, mean, rtol=1e-13)
    assert_allclose(prior.cov[:, 0, 0], variance, rtol=1e-13)
    states = jax.vmap(lambda key: ji.sample(key, model, 2).states)(jax.random.split(jax.random.key(0), 20000))
    assert_allclose(states.mean(0), mean, rtol=0.01)
    assert_allclose(states.var(0), variance, rtol=0.05)


TURN = [[np.cos(0.3), np.sin(0.3)], [-np.sin(0.3), np.cos(0.3)]]


@pytest.mark.parametrize(
    ("model", "message", "status"),
    [
        (pair(np.diag([0.5, 1.0])), "not stable", "INITIAL"),
        (pair(np.diag([-1.5, 0.0])), "not stable", "INITIAL"),
        (pair(TURN), "not stable", "INITIAL"),
        (pair([[1.7, -0.7], [1, 0]]), "not stable", "INITIAL"),
        (pair(np.diag([np.nan, 0.5])), r"transition\.matrix has a NaN", "TRANSITION"),
        (pair(np.eye(2) / 2, -np.eye(2)), r"transition\.cov is not a covariance", "TRANSITION"),
    ],
)
def test_what_has_no_stationary_distribution_is_refused(model, message, status, x64):
    with pytest.raises(ValueError, match=message):
        ji.filter(model, YS)
    assert jax.jit(ji.filter)(model, YS).status == ji.Status[f"INVALID_{status}"]


def test_the_rest_may_not_depend_on_diffuse_coordinates(x64):
    with pytest.raises(ValueError, match=r"depend on a diffuse coordinate \(first at index \[1, 0\]"):
        ji.log_likelihood(pair([[1, 0], [0.1, 0.5]], initial=ji.Diffuse(0, ji.Stationary())), YS)


def test_an_unstable_member_fails_alone(x64):
    def likelihood(root):
        return ji.log_likelihood(
            ji.LinearGaussianSSM(ji.Stationary(), ji.LinearGaussian(root, 1), ji.LinearGaussian(1, 0)), YS
        )

    def closed_form(root):
        squares = (1 - root**2) * YS[0] ** 2 + ((YS[1:] - root * YS[:-1]) ** 2).sum()
        return (jnp.log(1 - root**2) - squares - 3 * np.log(2 * np.pi)) / 2

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(likelihood)))(np.array([0.8, 1.2]))
    assert_allclose((values[0], slopes[0]), jax.value_and_grad(closed_form)(0.8), rtol=1e-12)
    assert np.isnan(values[1]) and slopes[1] == 0


def test_a_series_may_begin_with_equal_times():
    moves = ji.structural.discretize(-1.0, 4.0, times=[0, 0, 1], bias=3.0)
    start = resolved(ji.LinearGaussianSSM(ji.Stationary(), moves, None))[0]
    assert_allclose([start.mean.item(), start.cov.item()], [3, 2], rtol=1e-5)
