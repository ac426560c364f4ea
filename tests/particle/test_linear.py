"""A linear model against dense Gaussian algebra."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import multivariate_normal

import jaxinf as ji
from tests.particle.replicates import assert_scattered_around, over_keys, slope_of

NAN, KEY = np.nan, jax.random.key(0)
YS = np.array([[0.5, 1.0], [1.2, NAN], [NAN, NAN], [2.0, 0.4], [NAN, -0.6], [1.1, 0.3]])
INPUTS = np.array([0.0, 1.0, -1.0, 0.5, 0.0, -0.5, 1.0])
# A slope, the scales of Q and R, the first mean, and how far Q is from singular.
REGULAR, SINGULAR = np.array([0.8, 0.5, 1.5, 0.2, 1.0]), np.array([0.8, 0.5, 1.5, 0.2, 0.0])
DRIVE = np.array([[0.0], [0.5]])


def parts(p, xp):
    f, r = p[0] * xp.array([[1, 0.3], [0, 1]]), p[2] * xp.array([[1, 0.4], [0.4, 2]])
    return p[3] * xp.ones(2), f, p[1] * (xp.array([[0.25, 0.5], [0.5, 1]]) + p[4] * xp.eye(2)), r


def model_of(p):
    mean, f, q, r = parts(p, jnp)
    transition = ji.LinearGaussian(f, q, input_matrix=DRIVE)
    return ji.LinearGaussianSSM(ji.Gaussian(mean, np.eye(2)), transition, ji.LinearGaussian(np.eye(2), r))


def dense(p, ys=YS):
    """The log-likelihood, and the means and covariances of all states."""
    (first, f, q, r), steps = parts(p, np), len(ys)
    reach = np.linalg.inv(np.eye(2 * steps) - np.kron(np.eye(steps, k=-1), f))
    noise = np.kron(np.eye(steps), q)
    noise[:2, :2] = np.eye(2)
    mean, cov = reach @ np.r_[first, (INPUTS[1:steps, None] * DRIVE.T).ravel()], reach @ noise @ reach.T
    seen = ~np.isnan(ys.ravel())
    total, error = (cov + np.kron(np.eye(steps), r))[seen][:, seen], (ys.ravel() - mean)[seen]
    gain = cov[:, seen] @ np.linalg.inv(total)
    cov = (cov - gain @ cov[seen]).reshape(steps, 2, steps, 2).swapaxes(1, 2)
    return multivariate_normal.logpdf(error, cov=total), (mean + gain @ error).reshape(-1, 2), cov


def exact(p):
    log_likelihood, mean, cov = dense(p)
    return np.r_[log_likelihood, mean[-1], cov[-1, -1, 0]]


def estimates(n, key, p):
    post = ji.filter(model_of(p), YS, inputs=INPUTS[:6], method=ji.Particle(n), key=key)
    return jnp.concatenate([post.log_likelihood[None], post.mean[-1], post.cov[-1, 0]])


WITH_SLOPES = over_keys(lambda key, p, way: jax.jvp(functools.partial(estimates, 1600, key), (p,), (way,)))
POINTS = pytest.mark.parametrize("point", [REGULAR, SINGULAR], ids=["regular", "singular"])


@functools.cache
def fine(is_singular, *way):
    return WITH_SLOPES(SINGULAR if is_singular else REGULAR, np.array(way, float))


@POINTS
def test_estimates_and_their_derivatives(point):
    # The last way raises the rank of the singular Q.
    for way in np.array([[1.0, 0, 0, 1, 0], [0, 1, -1, 0, 0], [0, 0, 0, 0, 1]]):
        values, slopes = fine(point is SINGULAR, *way)
        assert_scattered_around(values, exact(point), 0.35)
        assert_scattered_around(slopes, slope_of(exact, point, way), 0.35)


def test_they_converge_at_the_monte_carlo_rate():
    def rough(key, p):
        return jax.jvp(lambda a, b: estimates(64, key, [a, p[1], p[2], b, p[4]]), (p[0], p[3]), (1.0, 1.0))

    run, way = over_keys(rough), np.array([1.0, 0, 0, 1, 0])
    for point in REGULAR, SINGULAR:
        expected = exact(point), slope_of(exact, point, way)
        for few, many, answer in zip(run(point), fine(point is SINGULAR, *way), expected, strict=True):
            assert 3.5 < np.linalg.norm(few - answer) / np.linalg.norm(many - answer) < 7


def test_an_invalid_member_is_nan_with_no_derivative():
    values, slopes = WITH_SLOPES(REGULAR * [1, -1, 1, 1, 1], np.ones(5))
    assert np.isnan(values).all()
    assert not slopes.any()


@POINTS
def test_smoothing(point):
    post = SMOOTH(point)
    _, mean, cov = dense(point)
    assert_scattered_around(post.mean, mean, 0.1)
    assert_scattered_around(post.cov, np.einsum("ttij->tij", cov), 0.1)
    assert_scattered_around(post.lag_one_cov, np.einsum("ttij->tij", cov[1:, :-1]), 0.1)


SMOOTH = over_keys(
    lambda key, p: ji.smooth(model_of(p), YS, inputs=INPUTS[:6], method=ji.Particle(2000), key=key), 20
)


def test_a_proposal_leaves_the_likelihood_unbiased_even_with_few_particles():
    proposal = ji.NonlinearGaussian(lambda previous, y: 0.6 * previous + 0.3 * y, np.eye(2))
    start = ji.NonlinearGaussian(lambda y: y / 2, np.eye(2))
    method = ji.Particle(4, "multinomial", proposal=proposal, initial_proposal=start)

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, None))
    def estimate(key, p):
        return ji.log_likelihood(model_of(p), YS, inputs=INPUTS[:6], method=method, key=key)

    keys = jax.random.split(KEY, 20_000)
    assert_scattered_around(np.exp(estimate(keys, REGULAR) - np.float32(dense(REGULAR)[0])), 1, 2)
    assert np.isnan(estimate(keys, SINGULAR)).all()


def test_forecasts_and_single_steps():
    model, method = jax.jit(model_of)(REGULAR), ji.Particle(20_000)
    ahead = ji.forecast(model, YS, 1, inputs=INPUTS, method=method, key=KEY)
    _, mean, cov = dense(REGULAR, np.r_[YS, [[NAN, NAN]]])
    np.testing.assert_allclose(ahead.observation_mean[0], mean[-1], atol=0.05)
    np.testing.assert_allclose(ahead.observation_cov[0], cov[-1, -1] + parts(REGULAR, np)[3], atol=0.08)
    belief = ji.begin(model, method=method, key=KEY)
    for y, push in zip(YS, INPUTS[1:], strict=True):
        belief = ji.predict(model, ji.update(model, belief, y), inputs=push)
    np.testing.assert_allclose(belief.mean, ahead.mean[0], atol=2e-3)
    np.testing.assert_allclose(belief.log_likelihood, ahead.log_likelihood, atol=2e-3)
