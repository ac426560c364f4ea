"""The exact diffuse start. Most tests share one shape: three states, two sensors and six steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import block_diag

import jaxinf as ji
from tests.kalman.flat_prior import filtered_limit, generalized_least_squares, limit, with_start
from tests.kalman.reference import assert_matches, build, driven_model, random_model, with_gaps
from tests.kalman.test_derivatives import assert_trees_close, moments, random_like

ALL, NAN = np.ones(3, bool), np.nan
YS = np.array([[0.3, NAN], [NAN, NAN], [1.2, -0.7], [NAN, 0.4], [2.1, 1.0], [1.6, 0.2]])
TREND = [[1, 1, 0], [0, 1, 0], [0, 0, 0.5]]
QUARTER = [[np.cos(np.pi / 2), 1, 0], [-1, np.cos(np.pi / 2), 0], [0, 0, 1]]


def case(f, q, h, r):
    return build(np.zeros(3), np.eye(3), f, np.diag(q), h, np.diag(r))


CASES = {
    "dense": random_model(np.random.default_rng(0), 3, 2),
    "singular noise": random_model(np.random.default_rng(1), 3, 2, (None, 1, 1)),
    "two sensors of one sum": case(TREND, [1, 0.1, 2], [[1, 0, 1], [0.3, 0, 0.3]], [1, 2]),
    "exact sensors": case(TREND, [0, 1, 1], [[1, 0, 0], [0.5, 0, 1]], [0, 0]),
    "no process noise": case(TREND, [0, 0, 0], [[1, 0, 1], [0, 0, 1]], [1, 2]),
    "redundant levels": case(np.eye(3), [1, 2, 3], [[1, 0.3, 0], [0, 0, 1]], [1, 2]),
    "a lag that is never seen": case([[1, 0, 0], [1, 0, 0], [0, 0, 1]], [1, 0, 1], np.eye(3)[::2], [1, 2]),
    "a mode that is never seen": case(TREND, [1, 1, 1], [[1, 0, 0], [0, 1, 0]], [1, 2]),
}

FAINT = case([[1, 0.5, 0], [0, 1, 0.5], [0.2, 0, 1]], [1, 2, 3], [[1e-12, 0, 2e-12], [1, 0.5, 0]], [1, 2])


def assert_same_posterior(result, expected, tolerance, every_mean=True):
    infinite = np.isinf(expected["cov"])
    assert_array_equal(np.isposinf(result.cov), infinite)
    arbitrary = np.diagonal(infinite, axis1=1, axis2=2) & (not every_mean)

    def comparable(fields):
        return fields | {
            "cov": np.where(infinite, 0, fields["cov"]),
            "mean": np.where(arbitrary, 0, fields["mean"]),
        }

    assert_matches(comparable(vars(result)), comparable(expected), tolerance)


@pytest.mark.parametrize("name", CASES)
def test_against_the_limit_of_a_wide_prior(name, tolerance):
    model, expected = with_start(CASES[name], ji.Diffuse()), limit(CASES[name], ALL, YS)
    post = ji.smooth(model, YS)
    assert_same_posterior(post, expected, tolerance)
    assert post.status == (ji.Status.UNDETERMINED_START if np.isinf(expected["cov"]).any() else 0)
    assert_allclose(ji.log_likelihood(model, YS), expected["log_likelihood"], rtol=tolerance)
    filtered = ji.filter(model, YS).raise_if_failed()
    assert_same_posterior(filtered, filtered_limit(CASES[name], ALL, YS), tolerance, every_mean=False)


@pytest.mark.parametrize("name", ["dense", "two sensors of one sum", "exact sensors"])
def test_the_units_of_the_state_do_not_matter(name, tolerance):
    (_, transition, emission), units = vars(CASES[name]).values(), np.array([1e-7, 1e6, 3.0])
    squares = np.outer(units, units)
    model = ji.LinearGaussianSSM(
        ji.Diffuse(),
        ji.LinearGaussian(transition.matrix * np.outer(units, 1 / units), transition.cov * squares),
        ji.LinearGaussian(emission.matrix / units, emission.cov),
    )
    post = jax.tree.map(np.asarray, ji.smooth(model, YS))
    back = {
        "mean": post.mean / units,
        "cov": post.cov / squares,
        "lag_one_cov": post.lag_one_cov / squares,
        "log_likelihood": post.log_likelihood - np.log(units).sum(),
    }
    assert_matches(back, limit(CASES[name], ALL, YS), tolerance)


def test_a_faint_first_look_costs_no_digits(tolerance):
    model = with_start(FAINT, ji.Diffuse())
    assert_same_posterior(ji.smooth(model, YS), limit(FAINT, ALL, YS), tolerance)
    filtered, expected = ji.filter(model, YS), filtered_limit(FAINT, ALL, YS)
    assert_matches({"mean": filtered.mean[4:]}, {"mean": expected["mean"][4:]}, tolerance)
    assert_matches({"cov": filtered.cov[4:]}, {"cov": expected["cov"][4:]}, tolerance)
    likelihoods = filtered.log_likelihood, ji.log_likelihood(model, YS)
    assert_allclose(likelihoods, expected["log_likelihood"], rtol=tolerance)


def test_a_faint_look_beside_an_exact_sensor_that_noise_reaches_late(tolerance):
    model = case(FAINT.transition.matrix, [0, 0, 3], [[1e-6, 0, 2e-6], [1, 0.5, 0]], [1, 0])
    assert_same_posterior(ji.smooth(with_start(model, ji.Diffuse()), YS), limit(model, ALL, YS), tolerance)


def test_a_rounded_cosine_determines_nothing(tolerance):
    rounded = case(QUARTER, [1, 1, 1], np.eye(3)[::2], [1, 2])
    exact = case(np.round(QUARTER), [1, 1, 1], np.eye(3)[::2], [1, 2])
    ys = np.where(np.isnan(YS) & (np.arange(6) == 3)[:, None], 0.8, YS)
    assert_same_posterior(ji.smooth(with_start(rounded, ji.Diffuse()), ys), limit(exact, ALL, ys), tolerance)


def test_nothing_observed_and_bad_values(x64):
    model = with_start(CASES["dense"], ji.Diffuse())
    post = ji.smooth(model, NAN * YS)
    assert post.log_likelihood == 0 and post.status == ji.Status.UNDETERMINED_START
    assert np.isposinf(np.diagonal(post.cov, axis1=1, axis2=2)).all()
    with pytest.raises(ValueError, match=r"transition\.matrix has a NaN"):
        ji.smooth(with_start(case(NAN * np.eye(3), ALL, np.eye(2, 3), [1, 1]), ji.Diffuse()), YS)
    twice = with_start(case(TREND, [1, 1, 1], [[1, 0, 1], [1, 0, 1]], [0, 0]), ji.Diffuse())
    assert ji.smooth(twice, YS).status == ji.Status.IMPOSSIBLE_OBSERVATIONS
    agreeing = ji.log_likelihood(twice, YS[:, [0, 0]])
    assert_allclose(agreeing, ji.log_likelihood(twice, YS * [1, NAN]), rtol=1e-12)


def both_forms(flat, seen):
    """Our posterior and the dense one, as functions of a model with a Gaussian start, data and inputs."""

    def ours(verb):
        return lambda m, ys, u: verb(with_start(m, ji.Diffuse(flat, m.initial)), ys, inputs=u)

    def dense(model, ys, inputs, seen=seen):
        return generalized_least_squares(model, flat, ys, inputs, seen, jnp)

    return ours, dense


def test_derivatives_of_a_partial_start_with_inputs_and_time_variation(x64):
    rng = np.random.default_rng(2)
    ys = np.array([[NAN, NAN], [0.3, NAN], [1.2, -0.7], [NAN, 0.4]])
    point = driven_model(rng, 3, 2, 1, 4, ("matrix", "bias")), ys, rng.normal(size=(4, 1))
    (ours, dense), direction = (
        both_forms(np.array([True, False, True]), ~np.isnan(ys)),
        random_like(rng, point),
    )
    smoothed = jax.jit(lambda *a: jax.jvp(lambda *p: moments(ours(ji.smooth)(*p)), *a))(point, direction)
    expected = jax.jit(lambda *a: jax.jvp(dense, *a))(point, direction)
    assert_trees_close(smoothed, expected, 1e-9)


@pytest.mark.parametrize(
    "model", [CASES["dense"], CASES["two sensors of one sum"], CASES["exact sensors"], FAINT]
)
def test_gradient_and_hessian(model, x64):
    # Most directions change which observation is the first to determine something.
    point = model, YS
    direction = random_like(np.random.default_rng(3), point)
    assert_trees_close(OUR_CURVATURE(point, direction), DENSE_CURVATURE(point, direction), 1e-9)


def diffuse_likelihood(model, ys):
    return ji.log_likelihood(with_start(model, ji.Diffuse()), ys)


def dense_likelihood(model, ys):
    return generalized_least_squares(model, ALL, ys, None, ~np.isnan(YS), jnp)["log_likelihood"]


OUR_CURVATURE, DENSE_CURVATURE = (
    jax.jit(lambda point, direction, f=f: jax.jvp(jax.grad(f, (0, 1)), point, direction))
    for f in (diffuse_likelihood, dense_likelihood)
)


def test_derivatives_where_a_direction_stays_undetermined(x64):
    def at(step):
        return case(np.eye(3), [1 + step, 2, 3], [[1, 0.3 + step, 0], [0, 0, 1]], [1, 2 - step]), YS

    direction, step = jax.tree.map(np.subtract, at(1), at(0)), 1e-4
    direction = direction[0], np.zeros_like(YS)
    slope, curvature = (
        sum(map(np.vdot, *map(jax.tree.leaves, (each, direction))))
        for each in OUR_CURVATURE(at(0), direction)
    )
    below, here, above = (limit(at(s)[0], ALL, YS)["log_likelihood"] for s in (-step, 0, step))
    assert_allclose(slope, (above - below) / (2 * step), rtol=1e-6)
    assert_allclose(curvature, (above - 2 * here + below) / step**2, rtol=1e-4)


def test_gradient_of_filtered_moments(x64):
    def total(model):
        result = ji.filter(with_start(model, ji.Diffuse()), YS)
        return jnp.sin(result.mean).sum() + jnp.where(jnp.isinf(result.cov), 0, result.cov).sum()

    model, step = CASES["dense"], 1e-6
    direction = random_like(np.random.default_rng(4), model)
    above, below = (total(jax.tree.map(lambda p, d, s=s: p + s * d, model, direction)) for s in (step, -step))
    slope = sum(map(np.vdot, *map(jax.tree.leaves, (jax.jit(jax.grad(total))(model), direction))))
    assert_allclose(slope, (above - below) / (2 * step), rtol=1e-6)


def test_batches_with_shared_and_with_different_gaps(x64):
    redundant, rng = with_start(CASES["redundant levels"], ji.Diffuse()), np.random.default_rng(5)
    batched, gaps = jax.jit(jax.vmap(ji.smooth, (None, 0))), with_gaps(rng, rng.normal(size=(3, 6, 2)), 0.6)
    faint, shared = with_start(FAINT, ji.Diffuse()), YS + rng.normal(size=(3, 6, 2))
    for model, batch in (faint, shared), (redundant, shared), (redundant, gaps):
        apart = jax.tree.map(lambda *leaves: np.stack(leaves), *(ji.smooth(model, ys) for ys in batch))
        jax.tree.map(
            lambda a, b: assert_allclose(a, b, atol=1e-12, equal_nan=False), batched(model, batch), apart
        )


def test_a_long_seasonal_series_against_statsmodels(tolerance):
    rng = np.random.default_rng(6)
    ys = rng.normal(size=400).cumsum() + np.resize(rng.normal(size=12), 400)
    ys[[0, 3, 4, 15, 16, 27, 200]] = NAN
    season = np.eye(11, k=-1) - np.eye(11, 1)
    matrix, noise = block_diag([[1, 1], [0, 1]], season, 0.6), np.diag([1, 0.01, 0.1, *[0] * 10, 0.3])
    model = ji.LinearGaussianSSM(
        ji.Diffuse(range(13), ji.Stationary()),
        ji.LinearGaussian(matrix, noise),
        ji.LinearGaussian([1, 0, 1, *[0] * 10, 1], 0.5),
    )
    # From UnobservedComponents in statsmodels 0.15: level, slope, season and autoregression.
    means = [
        [2.6034738497, 0.1705691721, -1.4167554356, 0.0657051735],
        [5.9847221877, 0.1775649947, 2.3458041985, -0.0624787068],
        [14.4553676605, 0.1495438393, 2.2221026283, -0.0220825575],
        [2.7352366213, 0.0233889703, 2.2073140473, 0.0826992137],
    ]
    variances = [
        [2.3072892495, 0.1132517784, 0.5656997695, 0.4618634938],
        [1.1808664698, 0.0537068562, 0.7444643533, 0.4531390303],
        [0.9664366659, 0.0503611924, 0.2892133432, 0.4469772024],
        [0.9787116098, 0.11320702, 0.4347452075, 0.4471036991],
    ]
    found, places = ji.smooth(model, ys), np.ix_([0, 15, 200, 399], [0, 1, 2, 13])
    assert_allclose(np.asarray(found.mean)[places], means, rtol=tolerance, atol=tolerance)
    assert_allclose(np.einsum("tii->ti", found.cov)[places], variances, rtol=tolerance, atol=tolerance)
    assert_allclose(found.log_likelihood, -688.630330070 + 13 * np.log(2 * np.pi) / 2, rtol=tolerance)


def test_nile(x64):
    flow = ji.datasets.nile().values
    level = ji.LinearGaussianSSM(ji.Diffuse(), ji.LinearGaussian(1, 1000), ji.LinearGaussian(1, 10000))
    fit = ji.fit(level, flow, free=["transition.cov", "emission.cov"]).raise_if_failed()
    assert_allclose(fit.model.emission.cov, 15098.5, rtol=0, atol=0.05)
    assert_allclose(fit.model.transition.cov, 1469.2, rtol=0, atol=0.05)
    assert_allclose(fit.log_likelihood, -632.5456, rtol=0, atol=5e-5)


def test_indices_and_booleans_are_not_confused():
    structures = [
        jax.tree.structure(ji.Diffuse(given)) for given in ([True, False], [1, 0], np.array([1, 0]))
    ]
    assert structures[0] != structures[1] == structures[2]


@pytest.mark.parametrize(
    ("initial", "message"),
    [
        (ji.Diffuse([0]), r"initial\.rest is missing"),
        (ji.Diffuse([3], ji.Stationary()), r"is \(3,\), but the state has 3"),
        (ji.Diffuse([True, False], ji.Stationary()), "has 2 booleans, but the state has 3"),
        (ji.Diffuse(0, ji.Gaussian(np.zeros(2), np.eye(2))), r"initial\.rest\.mean has shape \(2,\)"),
        (ji.Diffuse(0, ji.Diffuse()), r"initial\.rest is a Diffuse"),
        (ji.Diffuse, "initial is the class Diffuse"),
    ],
)
def test_a_start_that_does_not_fit_is_refused(initial, message):
    with pytest.raises(ValueError, match=message):
        ji.filter(with_start(CASES["dense"], initial), YS)


def test_there_is_nothing_to_sample():
    with pytest.raises(ValueError, match="no distribution to draw from"):
        ji.sample(jax.random.key(0), with_start(CASES["dense"], ji.Diffuse()), 3)
