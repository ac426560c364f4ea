"""The steady state, against SciPy's Riccati solver, closed forms and finite differences."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import solve_discrete_are

import jaxinf as ji
from tests.kalman.reference import assert_matches, build, random_model

EYE = np.eye(3)
SECOND_IS_BLIND = np.array([[1, 0, 0], [0, 0, 0]])


def system(f, q, h=SECOND_IS_BLIND, r=((1, 0), (0, 1))):
    return build(np.zeros(3), EYE, f, q, h, r)


def by_scipy(model):
    (f, q), (h, r) = ((part.matrix, part.cov) for part in (model.transition, model.emission))
    p = solve_discrete_are(f.T, h.T, (q + q.T) / 2, (r + r.T) / 2)
    s = h @ p @ h.T + (r + r.T) / 2
    gain = np.linalg.solve(s, h @ p).T
    return {"gain": gain, "predicted_cov": p, "innovation_cov": s, "filtered_cov": p - gain @ s @ gain.T}


def unstable(seed, ranks):
    model = random_model(np.random.default_rng(seed), 3, 2, ranks)
    growing = dataclasses.replace(model.transition, matrix=1.4 * model.transition.matrix)
    return dataclasses.replace(model, transition=growing)


@pytest.mark.parametrize(
    "ranks", [(None, None, None), (None, 1, None), (None, 0, None), (None, 2, 1), (None, None, 0)]
)
def test_against_scipy(ranks, dtype):
    for seed in range(10):
        model = unstable(seed, ranks)
        assert_matches(ji.kalman.steady_state(model), by_scipy(model), 1e-8 if dtype == np.float64 else 1e-3)


def test_each_coordinate_may_have_its_own_units(tolerance):
    model, x, y = unstable(0, (None, 1, None)), np.array([1e-7, 1, 1e8]), np.array([1e6, 1e-6])
    (f, q), (h, r) = ((part.matrix, part.cov) for part in (model.transition, model.emission))
    found = ji.kalman.steady_state(
        system(f * np.outer(x, 1 / x), q * np.outer(x, x), h * np.outer(y, 1 / x), r * np.outer(y, y))
    )
    assert_allclose(np.asarray(found.gain) / np.outer(x, 1 / y), by_scipy(model)["gain"], atol=tolerance)


def test_a_slope_without_noise_becomes_known(tolerance):
    found = ji.kalman.steady_state(system([[1, 1, 0], [0, 1, 0], [0, 0, 0.5]], np.diag([1, 0, 3])))
    assert_allclose(found.predicted_cov, np.diag([(1 + np.sqrt(5)) / 2, 0, 4]), atol=tolerance)


def test_a_repeated_exact_sensor_adds_nothing(tolerance):
    once = random_model(np.random.default_rng(0), 3, 1, (None, None, 0))
    twice = dataclasses.replace(
        once, emission=ji.LinearGaussian(once.emission.matrix * [[1], [0.3]], 0 * EYE[1:, 1:])
    )
    assert_matches(ji.kalman.steady_state(twice), {"filtered_cov": by_scipy(once)["filtered_cov"]}, tolerance)


def test_a_lasting_mode_that_is_not_seen_has_no_steady_state(dtype):
    for seed in range(10):
        turn = np.linalg.qr(np.random.default_rng(seed).normal(size=(3, 3)))[0]
        for roots in [1, 1, 0.5], [0.5, 1.1, 0], [0.9, -1, 0.2]:
            found = ji.kalman.steady_state(
                system(turn @ np.diag(roots) @ turn.T, EYE, SECOND_IS_BLIND @ turn.T)
            )
            assert found.status == ji.Status.NO_STEADY_STATE.value
            assert np.isnan(found.gain).all()


def test_two_orders_of_derivatives_at_singular_noise(x64):
    model, rng = unstable(1, (None, 1, 1)), np.random.default_rng(0)
    direction = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), model)
    weights = {name: rng.normal(size=value.shape) for name, value in by_scipy(model).items()}

    def total(solve, t):
        found = solve(jax.tree.map(lambda p, d: p + t * d, model, direction))
        return sum((found[name] * weight).sum() for name, weight in weights.items())

    gradient = jax.grad(lambda t: total(lambda model: vars(ji.kalman.steady_state(model)), t))
    step = 1e-5
    below, at, above = (total(by_scipy, t) for t in (-step, 0, step))
    expected = (above - below) / (2 * step), (above - 2 * at + below) / step**2
    assert_allclose(jax.jit(lambda t: jax.jvp(gradient, (t,), (1.0,)))(0.0), expected, rtol=1e-4)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"transition\.cov is not a covariance"):
        ji.kalman.steady_state(system(EYE, -EYE))
    varying = ji.LinearGaussian(1, ji.TimeVarying([1, 2]))
    with pytest.raises(ValueError, match="TimeVarying"):
        ji.kalman.steady_state(ji.LinearGaussianSSM(ji.Diffuse(), varying, varying))
