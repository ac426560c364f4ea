import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxinf as ji
from tests.kalman.reference import build, driven_model, joint, random_model

KEY = jax.random.key(0)


@pytest.mark.parametrize("varying", [(), ("transition", "emission")])
def test_draws_have_the_moments_of_the_joint_gaussian(varying):
    rng, count = np.random.default_rng(0), 40_000
    model, inputs = driven_model(rng, 2, 2, 1, 3, varying), rng.normal(size=(3, 1))
    states, ys = jax.vmap(lambda key: ji.sample(key, model, 3, inputs=inputs))(jax.random.split(KEY, count))
    x_mean, y_mean, xx, yx, yy = joint(model, 3, inputs, np)
    draws = np.concatenate([states.reshape(count, -1), ys.reshape(count, -1)], axis=1) - np.r_[x_mean, y_mean]
    white = np.linalg.solve(np.linalg.cholesky(np.block([[xx, yx.T], [yx, yy]])), draws.T)
    assert_allclose(white.mean(1), 0, atol=4 / np.sqrt(count))
    assert_allclose(np.cov(white), np.eye(12), atol=5 * np.sqrt(2 / count))


def test_singular_noise_stays_in_its_range(tolerance):
    model = random_model(np.random.default_rng(0), 3, 1, ranks=(0, 1, 0))
    states, ys = map(np.asarray, ji.sample(KEY, model, 50))
    assert_allclose(states[0], model.initial.mean, rtol=tolerance)
    assert_allclose(ys, states @ model.emission.matrix.T, atol=tolerance)
    spread = np.linalg.svd(states[1:] - states[:-1] @ model.transition.matrix.T, compute_uv=False)
    assert spread[1] < tolerance * spread[0]


def test_a_single_step():
    assert ji.sample(KEY, random_model(np.random.default_rng(0), 3, 2), 1).observations.shape == (1, 2)


def test_bad_arguments():
    negative = build(0, 1, 1, -1, 1, 1)
    with pytest.raises(ValueError, match="steps is 0"):
        ji.sample(KEY, negative, 0)
    with pytest.raises(ValueError, match=r"transition\.cov"):
        ji.sample(KEY, negative, 3)
    traced = jax.jit(ji.sample, static_argnums=2)(KEY, negative, 3)
    assert traced.status == ji.Status.INVALID_TRANSITION.value
    assert np.isnan(traced.states).all()
    assert ji.sample(KEY, build(1, 1, 10, 1, 1, 1), 100).status == ji.Status.OVERFLOW.value
