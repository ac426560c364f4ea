"""The M-steps against generic optimisers and dense algebra, and the priors against SciPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxinf as ji
from jaxinf.learning.constraints import constrained
from jaxinf.learning.counts import fitted_probabilities
from jaxinf.learning.moments import moments_of, pooled
from jaxinf.learning.patterns import FIXED, ZERO, Kind, Pattern, Patterns
from jaxinf.learning.regression import fitted_covariance, regression_step
from jaxinf.learning.residual_moments import residual_moments

RNG = np.random.default_rng(0)
NOISE = np.array([[[2.0, 0.9], [0.9, 1.0]], [[1.0, -0.3], [-0.3, 0.5]]])


def pattern(kind, shape, **options):
    asked = {"fixed": None, "free": None, "tied": None} | {
        key: {"x": value} for key, value in options.items()
    }
    return constrained(Patterns({"x": Pattern.free(kind, shape)}), **asked)["x"]


def test_pooled_moments_equal_those_of_the_union_far_from_the_origin():
    values, weights = (1e4 + RNG.normal(size=(3, 50, 2))).astype("f4"), RNG.random((3, 50), "f4")
    weights[1], values[1] = 0, np.nan
    found = jax.jit(lambda *a: pooled(jax.vmap(moments_of)(*a)))(values, weights)
    rows, weights = values[::2].reshape(-1, 2).astype(float), weights[::2].ravel()
    assert_allclose(found.mean, np.average(rows, 0, weights), rtol=1e-7)
    assert_allclose(found.scatter / found.weight, np.cov(rows.T, aweights=weights, ddof=0), atol=1e-4)


@pytest.mark.parametrize(
    "labels",
    [
        np.arange(12).reshape(2, 2, 3),
        [[[0, FIXED, 1], [2, 3, FIXED]], [[4, 4, 5], [FIXED, 6, 7]]],
        [[[0, 1, 2], [1, 0, 3]], [[0, 1, 4], [1, 0, 4]]],
    ],
    ids=["free", "fixed entries", "ties across regressions"],
)
@pytest.mark.parametrize(("origin", "dtype", "tolerance"), [(0, "f8", 1e-9), (300, "f4", 2e-3)])
def test_regression_is_generalised_least_squares(labels, origin, dtype, tolerance):
    own = Pattern(Kind.REAL, labels)
    z = np.concatenate([origin + RNG.normal(size=(2, 40, 2)), np.ones((2, 40, 1))], 2).astype(dtype)
    e = RNG.normal(size=(2, 40, 2)).astype(dtype)
    basis = (own.labels[None] == np.arange(own.count)[:, None, None, None]).astype(float)
    whiten = np.linalg.inv(np.linalg.cholesky(NOISE))
    design = np.einsum("kai,lkij,ktj->ktal", whiten, basis, z).reshape(-1, own.count)
    best = np.tensordot(np.linalg.lstsq(design, np.einsum("kai,kti->kta", whiten, e).ravel())[0], basis, 1)

    def step(rows, cov):
        change, left = regression_step(jax.vmap(moments_of)(rows, rows[..., 2]), cov, own)
        return change, left.squares()

    with jax.enable_x64(dtype == "f8"):
        change, squares = jax.jit(step)(np.concatenate([z, e], 2), NOISE.astype(dtype))
        if not own.alone[
            1, 1, 2
        ]:  # A tied intercept cannot centre the regressors, and the next step refines.
            rows = np.concatenate([z, e - z @ np.asarray(change).mT], 2)
            more, squares = jax.jit(step)(rows, NOISE.astype(dtype))
            change += more
    assert_allclose(z @ np.asarray(change, float).mT, z @ best.mT, atol=tolerance)
    assert_allclose(squares, (e - z @ best.mT).mT @ (e - z @ best.mT), atol=40 * tolerance)


@pytest.mark.parametrize(
    "own",
    [
        pattern(Kind.COVARIANCE, (2, 2, 2), tied="states"),
        pattern(Kind.COVARIANCE, (2, 2, 2), tied=("states", "isotropic")),
        pattern(Kind.COVARIANCE, (2, 2, 2), fixed=np.array([[[1, 0], [0, 0]], [[0, 1], [1, 0]]], bool)),
        Pattern(Kind.COVARIANCE, [[[0, 0], [0, 0]], [[1, ZERO], [ZERO, 0]]], NOISE),
    ],
    ids=["shared", "shared and isotropic", "fixed entries", "scaled"],
)
def test_a_patterned_covariance_is_the_maximum(own, x64):
    squares, weight = np.array([[[300.0, -40], [-40, 20]], [[5, 1], [1, 9]]]), np.array([10.0, 30])
    start = np.asarray(own.imposed(NOISE))

    def cost(values):
        cov = np.where(own.learnt, own.scales * values[np.maximum(own.labels, 0)], start)
        if np.linalg.eigvalsh(cov).min() <= 0:
            return np.inf
        return weight @ np.linalg.slogdet(cov)[1] + np.trace(np.linalg.solve(cov, squares), 0, 1, 2).sum()

    found = start
    for _ in range(30):
        found = np.asarray(jax.jit(fitted_covariance, static_argnums=3)(squares, weight, found, own))
    values = np.zeros(own.count)
    values[own.labels[own.learnt]] = found[own.learnt] / own.scales[own.learnt]
    assert_allclose(found, own.imposed(found), rtol=1e-12)
    assert_allclose(found[~own.learnt], start[~own.learnt])
    assert optimize.minimize(cost, values, method="Nelder-Mead").fun > cost(values) - 1e-7


def test_probabilities_share_what_the_fixed_ones_leave(x64):
    current = np.array([[0.5, 0.25, 0.25], [0.0, 0.5, 0.5], [0.2, 0.3, 0.5]])
    counts = np.array([[9.0, 1, 3], [5, 1, 3], [0, 0, 0]])
    own = pattern(Kind.SIMPLEX, (3, 3), fixed=np.arange(9).reshape(3, 3) == 0)
    expected = [[0.5, 0.125, 0.375], [0, 0.25, 0.75], current[2]]
    assert_allclose(fitted_probabilities(counts, current, own), expected)
    assert own.degrees_of_freedom(current) == 1 + 1 + 2

    sticky = pattern(Kind.SIMPLEX, (3, 3), tied=np.eye(3, dtype=int))
    found = fitted_probabilities(counts, np.full((3, 3), 1 / 3), sticky)
    assert_allclose(found, np.where(np.eye(3), 10 / 22, 6 / 22))
    assert sticky.degrees_of_freedom(found) == 1


def test_the_densities_of_the_priors(x64):
    def density(prior, value):
        return prior.shaped(jax.tree.leaves(value)[0].shape, np.dtype(float), "prior").log_density(value)

    p, w, strength = np.array([0.2, 0.3, 0.5]), RNG.normal(size=(2, 3)), np.diag([1.0, 2, 3]) + 0.5
    assert_allclose(density(ji.priors.Dirichlet([1, 2, 3]), p), stats.dirichlet([1, 2, 3]).logpdf(p))
    assert_allclose(density(ji.priors.Beta(2, 3), p), stats.beta(2, 3).logpdf(p).sum())
    assert_allclose(density(ji.priors.Gamma(2, 4), p), stats.gamma(2, scale=1 / 4).logpdf(p).sum())
    expected = stats.invwishart(5, NOISE[1]).logpdf(NOISE[0])
    expected += stats.matrix_normal(np.ones((2, 3)), NOISE[0], np.linalg.inv(strength)).logpdf(w)
    assert_allclose(
        density(ji.priors.NormalInverseWishart(1, strength, 5, NOISE[1]), (w, NOISE[0])), expected
    )


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (Kind.REAL, {"fixed": [True, False]}, r"has shape \(2,\), but the parameter has shape \(2, 2\)"),
        (Kind.REAL, {"fixed": np.eye(2)}, "has dtype float64"),
        (Kind.COVARIANCE, {"fixed": np.tri(2, dtype=bool)}, "not symmetric"),
        (Kind.COVARIANCE, {"tied": "states"}, "does not apply"),
        (Kind.REAL, {"tied": "spherical"}, "expected one of"),
        (Kind.SIMPLEX, {"tied": np.array([[0, 1], [0, 2]])}, "joins distributions in part"),
    ],
)
def test_constraints_that_make_no_sense_are_refused(kind, options, message):
    with pytest.raises(ValueError, match=message):
        pattern(kind, (2, 2), **options)


@pytest.mark.parametrize("lengths", [[50_000] + [3] * 2000, 2 ** np.arange(17), RNG.integers(1, 300, 500)])
def test_packing_follows_the_total_length(lengths):
    data = ji.Sequences([np.full(length, i) for i, length in enumerate(lengths)])
    values = np.concatenate([group.observations.ravel() for group in data.groups])
    assert len(data.groups) <= 4
    assert len(values) <= 1.5 * sum(lengths) + 2**13
    assert np.bincount(values[~np.isnan(values)].astype(int)).tolist() == list(lengths)


@pytest.mark.parametrize("lead", [0, 1])
def test_residual_moments_of_long_sequences_keep_their_digits_under_a_high_level(lead):
    rng, coefficients = np.random.default_rng(0), np.float32([[1, 0, 0], [0, 2, 0]])
    regressors = rng.normal(size=(3, 1500, 3)).astype(np.float32) + np.float32([1e5, 0, 0])
    regressors[..., 2] = 0.1
    noise = rng.normal(size=(3, 1500, 2))
    targets = np.roll(regressors @ coefficients.T + noise, lead, 1).astype(np.float32)
    used = rng.random((3, 1500)) < 0.8
    used[:, 1500 - lead :] = used[:, :400] = False
    rows = np.concatenate([regressors, np.roll(targets, -lead, 1) - regressors @ coefficients.T], 2)[used]
    regressors[~used] = np.nan
    found = jax.jit(residual_moments, static_argnums=4)(
        regressors, targets, coefficients, np.float32(used), lead
    )
    assert found.weight == int(used.sum())
    assert_allclose(found.mean, rows.mean(0, np.float64), rtol=1e-6, atol=1e-6)
    assert_allclose(found.scatter / found.weight, np.cov(rows.T, bias=True), atol=3e-6)
    assert not found.scatter[2].any()
