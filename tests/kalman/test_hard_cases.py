"""Small inputs that break ordinary filters, with answers from closed forms or many-digit arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxinf as ji
from tests.kalman.reference import assert_matches, build, dense, exact, random_model

YS = np.array([1.0, 3, 2, 5, 4])
QC = np.array([[1 / 3, 1 / 2], [1 / 2, 1]])
EYE = np.eye(2)
nan = np.nan


def tracker(mean=(0, 0), p=EYE, f=((1, 1), (0, 1)), q=QC, h=(1, 0), r=1):
    return build(mean, p, f, q, h, r)


def check(model, ys, log_likelihood, mean, variances, tolerance):
    post = ji.smooth(model, ys)
    assert post.success
    for value in post.log_likelihood, ji.filter(model, ys).log_likelihood, ji.log_likelihood(model, ys):
        assert_allclose(value, log_likelihood, rtol=tolerance)
    for actual, expected in zip([*post.mean[0], *np.diag(post.cov[0])], [*mean, *variances], strict=True):
        assert_allclose(actual, expected, rtol=tolerance, atol=0 if expected else tolerance)


@pytest.mark.optimized
@pytest.mark.hard_case
def test_k1_tiny_units(tolerance):
    model = build(0, 1e-12, 1, 1e-12, 1, 1e-12)
    check(model, YS * 1e-6, 59.0138228378, [1.0898876404e-6], [3.8202247191e-13], tolerance)


def test_each_coordinate_may_have_its_own_units(tolerance):
    rng = np.random.default_rng(0)
    model, ys = random_model(rng, 3, 2, ranks=(None, 2, None)), rng.normal(size=(5, 2))
    x, y = np.array([1e-7, 1, 1e8]), np.array([1e6, 1e-6])
    (mean, p), (f, q, *_), (h, r, *_) = (vars(part).values() for part in vars(model).values())
    xx = np.outer(x, x)
    scaled = build(
        mean * x, p * xx, f * np.outer(x, 1 / x), q * xx, h * np.outer(y, 1 / x), r * np.outer(y, y)
    )
    post = jax.tree.map(np.asarray, ji.smooth(scaled, ys * y))
    unscaled = {"mean": post.mean / x, "cov": post.cov / xx, "lag_one_cov": post.lag_one_cov / xx}
    assert_matches(unscaled | {"log_likelihood": post.log_likelihood}, dense(model, ys), tolerance)


@pytest.mark.optimized
@pytest.mark.hard_case
def test_k2_wide_prior(tolerance):
    # Many-digit values, since the tolerance here is tighter than ten printed decimals.
    model = tracker(p=1e8 * EYE, q=0.01 * QC, r=0.01)
    expected = exact(model, YS[:, None])
    assert_allclose(expected["log_likelihood"], -187.1202246807, rtol=1e-11)
    assert_allclose(expected["mean"][0], [1.2800511508, 1.0300511509], rtol=1e-9)
    assert_allclose(np.diag(expected["cov"][0]), [0.0075831202, 0.0104017477], rtol=1e-7)
    assert_matches(ji.smooth(model, YS), expected, tolerance)


@pytest.mark.parametrize(("n", "m"), [(3, 2), (6, 1), (16, 6)])
def test_wide_prior_on_dense_models(n, m, dtype):
    rng = np.random.default_rng(n)
    model, ys = random_model(rng, n, m), rng.normal(size=(n // m + 3, m))
    model = ji.LinearGaussianSSM(ji.Gaussian(np.zeros(n), 1e8 * np.eye(n)), model.transition, model.emission)
    assert_matches(ji.smooth(model, ys), exact(model, ys), 1e-8 if dtype == np.float64 else 1e-3)


def test_wide_prior_on_a_state_that_is_slow_to_show(dtype):
    # Smoothing shrinks a variance by 1e10, as in K2, which a factored form pays for with five digits.
    tolerance = 1e-8 if dtype == np.float64 else 1e-2
    dt = 0.01
    f = [[1, dt, dt**2 / 2], [0, 1, dt], [0, 0, 1]]
    model = build(np.zeros(3), 1e6 * np.eye(3), f, np.zeros((3, 3)), [1, 0, 0], 1)
    times = dt * np.arange(1000)
    ys = 1 + times - 0.3 * times**2 + np.random.default_rng(0).normal(size=1000)
    design = np.stack([times**0, times, times**2 / 2], axis=1)
    cov = np.linalg.inv(design.T @ design + np.eye(3) / 1e6)
    post = ji.smooth(model, ys)
    assert_allclose(post.cov[0], cov, rtol=tolerance)
    assert_allclose(post.mean[0], cov @ design.T @ ys, rtol=tolerance)


@pytest.mark.hard_case
def test_k3_no_process_noise(tolerance):
    first = [0.988372093, 0.9069767442], [0.3604651163, 0.0697674419]
    check(tracker(q=0 * QC), YS, -9.6765174769, *first, tolerance)


@pytest.mark.parametrize("n", [2, 20])
def test_decay_without_process_noise_is_not_run_backwards(n, tolerance):
    # The usual smoother gain is F⁻¹ here, and the variances underflow on the way.
    rng = np.random.default_rng(0)
    turn = np.linalg.qr(rng.normal(size=(n, n)))[0]
    f, h = turn @ np.diag(np.linspace(0.3, 1, n)) @ turn.T, rng.normal(size=(1, n))
    ys = rng.normal(size=400)
    design = np.concatenate([h @ np.linalg.matrix_power(f, t) for t in range(400)])
    cov = np.linalg.inv(design.T @ design + np.eye(n))
    post = ji.smooth(build(np.zeros(n), np.eye(n), f, 0 * f, h, 1), ys)
    assert_matches(
        {"mean": post.mean[0], "cov": post.cov[0]}, {"mean": cov @ design.T @ ys, "cov": cov}, tolerance
    )


@pytest.mark.optimized
@pytest.mark.hard_case
def test_k4_exact_observations(tolerance):
    model = tracker(f=[[0.5, 0.3], [1, 0]], q=np.diag([1, 0]), r=0)
    check(model, YS, -13.2347539912, [1, 0.6880733945], [0, 0.9174311927], tolerance)


def test_moving_average_whose_state_becomes_known(tolerance):
    model = tracker(f=[[0, 1], [0, 0]], q=np.outer([1, 0.4], [1, 0.4]), r=0)
    ys = np.random.default_rng(0).normal(size=(60, 1))
    assert_matches(ji.smooth(model, ys), dense(model, ys), tolerance)


@pytest.mark.hard_case
def test_k5_known_start(tolerance):
    post = ji.smooth(tracker(mean=(0, 1), p=0 * EYE, q=np.diag([0, 1])), YS)
    assert_allclose(post.log_likelihood, -10.093167046, rtol=tolerance)
    assert_allclose(post.mean[-1], [4.5882352941, 0.8235294118], rtol=tolerance)


@pytest.mark.hard_case
def test_k6_partial_gaps_with_correlated_noise(tolerance):
    model = tracker(h=EYE, r=[[1, 0.6], [0.6, 2]])
    ys = np.array([[1, 0.5], [nan, 1], [nan, nan], [4, nan], [5, 1.5]])
    check(model, ys, -9.9964397976, [0.6250994806, 0.4609228868], [0.4167742465, 0.3887053638], tolerance)
    gradient, in_ys = jax.grad(ji.log_likelihood, (0, 1))(model, ys)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    assert np.array_equal(in_ys == 0, np.isnan(ys))


@pytest.mark.optimized
@pytest.mark.hard_case
def test_k7_far_from_the_origin(dtype):
    value = ji.log_likelihood(tracker(mean=(1e4, 0)), YS + 1e4)
    assert_allclose(value, -10.2632410902, rtol=0, atol=1e-8 if dtype == np.float64 else 2e-3)


@pytest.mark.hard_case
def test_k9_second_derivative_with_singular_noise(dtype, tolerance):
    base = tracker()

    def log_likelihood(q):
        transition = ji.LinearGaussian(base.transition.matrix, jnp.diag(jnp.stack([0 * q, q**2])))
        return ji.log_likelihood(ji.LinearGaussianSSM(base.initial, transition, base.emission), YS)

    assert_allclose(jax.value_and_grad(log_likelihood)(0.5), [-9.888477197, -0.702613755], rtol=tolerance)
    assert_allclose(jax.hessian(log_likelihood)(0.5), -0.512081572, rtol=tolerance)
    if dtype == np.float64:  # the other modes reach the same rules
        assert_allclose(log_likelihood(0.5), -9.888477197, rtol=tolerance)
        assert_allclose(jax.jacfwd(log_likelihood)(0.5), -0.702613755, rtol=tolerance)
        assert_allclose(jax.grad(jax.grad(log_likelihood))(0.5), -0.512081572, rtol=tolerance)


@pytest.mark.optimized
@pytest.mark.parametrize("n", [3, 16])
def test_a_repeated_exact_sensor_adds_nothing_unless_it_disagrees(n, tolerance):
    rng = np.random.default_rng(0)
    once, ys = random_model(rng, n, 1, ranks=(None, None, 0)), rng.normal(size=(5, 1))
    sensors = ji.LinearGaussian(once.emission.matrix * np.array([[1], [0.3]]), np.zeros((2, 2)))
    twice = ji.LinearGaussianSSM(once.initial, once.transition, sensors)
    assert_matches(ji.smooth(twice, ys * [1, 0.3]), dense(once, ys), tolerance)
    post = ji.smooth(twice, ys * [1, 0.4])
    assert post.status == ji.Status.IMPOSSIBLE_OBSERVATIONS.value
    assert post.log_likelihood == -np.inf
    assert np.isnan(post.mean).all()


@pytest.mark.optimized
def test_a_noiseless_system_is_known_after_two_looks(tolerance):
    c, s = np.cos(0.3), np.sin(0.3)
    model = tracker(f=[[c, -s], [s, c]], q=0 * QC, h=[0.7, 0.2], r=0)
    states = np.stack([np.cos(0.3 * np.arange(50)), np.sin(0.3 * np.arange(50))], axis=1)
    ys = states @ model.emission.matrix.T
    post = ji.smooth(model, ys)
    assert_allclose(post.mean, states, atol=tolerance)
    assert_allclose(post.cov, 0, atol=tolerance)
    assert_allclose(post.log_likelihood, dense(model, ys[:2])["log_likelihood"], rtol=tolerance)


@pytest.mark.optimized
def test_a_long_sum_keeps_its_digits_in_float32():
    model, ys = build(0, 0, 0, 0, 1, 1), np.full(1_000_000, 0.6)
    value, gradient = jax.value_and_grad(ji.log_likelihood)(model, ys)
    assert_allclose(value, -5e5 * (0.36 + np.log(2 * np.pi)), rtol=1e-6)
    assert_allclose(gradient.emission.cov, 5e5 * (0.36 - 1), rtol=1e-6)


def test_an_exploding_variance_is_reported():
    post = ji.filter(build(0, 1, 10, 1, 1, 1), np.full(100, nan))
    assert post.status == ji.Status.OVERFLOW.value
    assert np.isnan(post.log_likelihood)


@pytest.mark.optimized
def test_a_large_bias_on_an_exact_sensor_is_no_contradiction(dtype):
    sensor = ji.LinearGaussian(1, 0, bias=1e6)
    model = ji.LinearGaussianSSM(ji.Gaussian(0.001, 0), ji.LinearGaussian(1.1, 0), sensor)
    ys = 1e6 + 0.001 * 1.1 ** np.arange(50)
    assert ji.log_likelihood(model, np.nextafter(ys.astype(dtype), dtype.type(0))) == 0


@pytest.mark.optimized
@pytest.mark.parametrize(("n", "rank"), [(3, 2), (6, 3), (14, 5)])
def test_exact_sensors_on_noise_of_low_rank(n, rank, dtype):
    # The first coordinates carry the whole density, and determine the others.
    for seed in range(100):
        rng = np.random.default_rng(seed)
        root, shocks = rng.normal(size=(n, rank)), rng.normal(size=(20, rank))
        q = root @ root.T
        value = ji.log_likelihood(build(np.zeros(n), q, 0 * q, q, np.eye(n), 0 * q), shocks @ root.T)
        expected = -(shocks**2).sum() / 2 - 10 * np.linalg.slogdet(2 * np.pi * q[:rank, :rank])[1]
        assert abs(value - expected) < (1e-6 if dtype == np.float64 else 0.1), seed


def test_an_exact_sensor_leaves_a_precise_one_alone(tolerance):
    model = build([0, 0], 1e7 * EYE, EYE, np.diag([1, 0]), EYE, np.diag([0, 1e-5]))
    post = ji.filter(model, [[1, 0.001], [2, 0.003]])
    assert_allclose([post.mean[-1, 1], post.cov[-1, 1, 1]], [0.002, 5e-6], rtol=tolerance)


def test_padding_cannot_overflow_the_likelihood_of_an_unstable_model():
    def log_likelihood(growth, ys):
        move = ji.LinearGaussian(growth, 1, input_matrix=1)
        model = ji.LinearGaussianSSM(ji.Gaussian(0, 1), move, ji.LinearGaussian(1, 1))
        return ji.log_likelihood(model, ys, inputs=ys / 10)

    for function in log_likelihood, jax.grad(log_likelihood), jax.hessian(log_likelihood):
        assert_allclose(function(1.1, np.r_[YS, np.full(2000, nan)]), function(1.1, YS), rtol=1e-5)
