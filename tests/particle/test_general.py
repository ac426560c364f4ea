"""Models given by samplers and densities."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from scipy.stats import norm

import jaxinf as ji
from jaxinf.particle.moments import moments_of
from tests.particle.replicates import assert_scattered_around, over_keys, slope_of

KEY = jax.random.key(0)
YS = np.r_[np.random.default_rng(0).normal(np.arange(60) // 7 % 2), np.nan, np.nan]
POINT = np.array([0.15, 1.2])


def flip(chance, key, on):
    return on ^ jax.random.bernoulli(key, chance)


def telegraph(p, log_density=lambda chance, new, old: jnp.log(jnp.where(new == old, 1 - chance, chance))):
    emission = ji.Density(log_density=lambda y, on: stats.norm.logpdf(y, jnp.where(on, p[1], 0)))
    return ji.GeneralSSM(
        ji.Density(lambda key: jax.random.bernoulli(key)), ji.Density(flip, log_density, p[0]), emission
    )


def forward_algorithm(p):
    weights = np.full(2, 0.5)
    for y in YS[:-2]:
        weights = weights * norm.pdf(y, [0, p[1]]) @ np.array([[1 - p[0], p[0]], [p[0], 1 - p[0]]])
    return np.log(weights.sum())


def test_the_score_of_discrete_states_from_a_proposal():
    def log_density(new, old, y):
        return jnp.log(jnp.where(new == old, 0.7, 0.3))

    method = ji.Particle(proposal=ji.Density(lambda key, on, y: flip(0.3, key, on), log_density))

    def log_likelihood(p, key):
        return ji.log_likelihood(telegraph(p), YS, method=method, key=key)

    values, scores = over_keys(lambda key: jax.value_and_grad(log_likelihood)(POINT, key))()
    assert_scattered_around(values, forward_algorithm(POINT), 0.3)
    assert_scattered_around(scores, [slope_of(forward_algorithm, POINT, way) for way in np.eye(2)], 1.5)


def boxed(width, root=0.0):
    def log_density(y, x):
        return stats.uniform.logpdf(y, x - width, 2 * width) + 0 * jnp.sqrt(y + root)

    walk = ji.Density(lambda key, x: x + jax.random.normal(key) / 10)
    return ji.GeneralSSM(ji.Density(lambda key: jax.random.normal(key)), walk, ji.Density(None, log_density))


def test_a_failure_gives_its_cause_and_its_step():
    run = jax.jit(lambda ys: ji.filter(boxed(1.0), ys, key=KEY))
    lost, undefined = run(np.array([0.5, 0.6, 50, 0.5])), run(np.array([0.5, -0.1, 0.5, 0.5]))
    assert (lost.status, lost.failed_step, lost.log_likelihood) == (ji.Status.VANISHED_WEIGHTS, 2, -np.inf)
    assert np.isnan(lost.mean).tolist() == [False, False, True, True]
    with pytest.raises(ji.InferenceError, match=r"VANISHED_WEIGHTS.*failed_step is 2"):
        lost.raise_if_failed()
    assert (undefined.status, undefined.failed_step) == (ji.Status.UNDEFINED_DENSITY, 1)
    assert run(np.full(4, 0.5)).raise_if_failed().failed_step == -1


def test_a_start_is_differentiated_past_the_edges_of_a_transition():
    walk = ji.Density(
        lambda key, x: x + jax.random.uniform(key, minval=-1),
        lambda new, x: stats.uniform.logpdf(new, x - 1, 2),
    )

    def later_mean(key, start):
        model = ji.GeneralSSM(ji.Gaussian(start, 1.0), walk, ji.LinearGaussian(1.0, 1.0))
        return ji.filter(model, np.full(2, np.nan), key=key).mean[1, 0]

    slopes = over_keys(lambda key: jax.jvp(lambda start: later_mean(key, start), (0.5,), (1.0,))[1])()
    assert_scattered_around(slopes, 1, 0.1)


def test_a_runaway_particle_leaves_the_moments_their_digits():
    mean, cov = jax.jit(moments_of)(np.float32([[1e20], [1], [2]]), np.float32([0, 0.5, 0.5]))
    np.testing.assert_allclose([mean[0], cov[0, 0]], [1.5, 0.25])


def test_memory_does_not_grow_with_particles_times_steps():
    count, ys = 10**5, np.zeros(10**4, np.float32)
    run = jax.jit(lambda ys: ji.filter(boxed(1.0), ys, method=ji.Particle(count), key=KEY))
    assert run.lower(ys).compile().memory_analysis().temp_size_in_bytes < 200 * count


def test_angles_are_averaged_across_the_cut():
    start = ji.Gaussian(ji.lie.SO2.exp(np.array([3.1])), 0.04)
    model = ji.NonlinearSSM(
        start, ji.NonlinearGaussian(lambda x: x, 1.0), ji.NonlinearGaussian(lambda x: x, 0.04)
    )
    seen = ji.lie.SO2.exp(np.array([[3.3]]))
    post = ji.filter(model, seen, method=ji.Particle(5000, history=True), key=KEY)
    np.testing.assert_allclose(post.mean.log(), [[3.2 - 2 * np.pi]], atol=0.01)
    np.testing.assert_allclose(post.cov, [[[0.02]]], rtol=0.1)
    assert post.weights.shape == (1, 5000)


@pytest.mark.parametrize(
    ("estimate", "message"),
    [
        (lambda p: ji.log_likelihood(boxed(p[0]), YS, key=KEY), "support of emission.log_density"),
        (lambda p: ji.smooth(boxed(1.0, p[0]), YS, key=KEY).mean.sum(), "paths drawn backward"),
        (lambda p: ji.log_likelihood(telegraph(p, None), YS, key=KEY), "transition.sample may jump"),
    ],
)
def test_a_derivative_that_cannot_be_consistent_is_refused(estimate, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(jax.grad(estimate), POINT)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (ji.Particle(0), "n is 0"),
        (ji.Particle(10**9), "at most"),
        (ji.Particle(10, "residual"), "resampling is"),
        (ji.Particle(10, threshold=5), "threshold is"),
        (ji.Particle(10, proposal=abs), "proposal is of type"),
    ],
)
def test_bad_options_are_refused(method, message):
    with pytest.raises(ValueError, match=message):
        ji.filter(boxed(1.0), YS, method=method, key=KEY)
