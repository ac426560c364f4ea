"""The information form against dense algebra, exact rational arithmetic and finite differences."""

import itertools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal

import jaxinf as ji
from jaxinf import InformationGaussian, Status
from tests.lowering import assert_lowers

N = 5
EYE = np.eye(N)
LINKS = np.diff(EYE, axis=0)
CHAIN = LINKS.T @ LINKS


def proper(seed):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(N, 2 * N))
    mean, cov = rng.normal(size=N), root @ root.T
    return mean, cov, InformationGaussian(np.linalg.inv(cov), np.linalg.solve(cov, mean))


def assert_moments(form, mean, cov):
    assert_allclose(form.matrix, np.linalg.inv(cov), rtol=1e-9, atol=1e-12)
    assert_allclose(form.vector, np.linalg.solve(cov, mean), rtol=1e-9, atol=1e-12)


def test_agrees_with_the_algebra_of_moments(x64):
    mean, cov, form = proper(0)
    assert_moments(InformationGaussian.from_moments(ji.Gaussian(mean, cov)), mean, cov)
    assert_allclose(form.to_moments().mean, mean)
    assert_allclose(form.to_moments().cov, cov)
    assert_moments(form.marginal([4, 0, -3]), mean[[4, 0, 2]], cov[np.ix_([4, 0, 2], [4, 0, 2])])
    gain = cov[2:, :2] @ np.linalg.inv(cov[:2, :2])
    given = form.condition([1, 0], [7, 3])
    assert_moments(given, mean[2:] + gain @ ([3, 7] - mean[:2]), cov[2:, 2:] - gain @ cov[:2, 2:])
    points = np.stack([mean + 1, 0 * mean])
    expected = multivariate_normal(mean, cov).logpdf(points)
    assert_allclose(form.log_density(points), expected)
    assert_allclose(form.log_normalizer(), -expected[1])
    placed = given.embed([4, 0, 1], N)
    assert_array_equal(np.asarray(placed.matrix)[np.ix_([4, 0, 1], [4, 0, 1])], given.matrix)
    assert_array_equal(placed.vector, np.append(given.vector, 0)[[1, 2, 3, 3, 0]])


def test_update_is_the_kalman_update_of_what_was_observed(x64):
    mean, cov, form = proper(1)
    bias, noise, _ = proper(2)
    matrix, y = np.random.default_rng(3).normal(size=(N, N)), np.array([1, 2, 3, 4, np.nan])
    posterior = form.update(ji.LinearGaussian(matrix, noise, bias, np.ones(N)), y, inputs=2)
    h = matrix[:4]
    gain = cov @ h.T @ np.linalg.inv(h @ cov @ h.T + noise[:4, :4])
    assert_moments(posterior, mean + gain @ (y[:4] - h @ mean - bias[:4] - 2), cov - gain @ h @ cov)


def exact(rows, targets, removed):
    """In fractions: the Schur complement of [Ω ξ], its rank, Ω's, and which coordinates Ω determines."""
    n = rows.shape[1]
    table = np.column_stack([rows.T @ rows, rows.T @ targets]).astype(object) * Fraction(1)
    pivots = np.zeros(n, bool)
    for k in range(n):
        if k == removed:
            schur = table[k:, k:].astype(float)
        if table[k, k]:
            pivots[k], row = True, table[k] / table[k, k]
            table -= np.outer(table[:, k], row)
            table[k] = row
    determined = pivots & (table[:, :n][:, ~pivots] == 0).all(1)
    return schur, int(pivots[removed:].sum()), int(pivots.sum()), determined, table[:, n].astype(float)


def test_singular_forms_in_any_units_agree_with_exact_arithmetic(dtype):
    # Above 12 coordinates, Cholesky is tried first.
    n, count = (N, 100) if dtype == np.float64 else (14, 30)
    rng, close = np.random.default_rng(n), 1e4 * np.finfo(dtype).eps
    ranks = set()
    for _ in range(count):
        shape = rng.integers(1, n + 3), n
        rows = rng.integers(-3, 4, shape) * (rng.random(shape) < 2.5 / n)
        targets, units = rng.integers(-5, 6, len(rows)), 10 ** rng.uniform(-8, 8, n)
        schur, kept_rank, rank, determined, mean = exact(rows, targets, 2)
        scaled = (rows * units).astype(dtype)
        form = InformationGaussian(scaled.T @ scaled, scaled.T @ targets.astype(dtype))
        ranks.add((int(rank - kept_rank), bool(kept_rank)))

        null = form.null_space()
        assert null.dimension == n - rank
        assert_array_equal(null.determined, determined)
        basis = np.asarray(null.basis) * units[:, None]
        assert not basis[:, n - rank :].any()
        basis = basis[:, : n - rank] / np.linalg.norm(basis[:, : n - rank], axis=0)
        assert_allclose(rows @ basis, 0, atol=close)
        assert rank == n or np.linalg.matrix_rank(basis) == n - rank

        moments = form.to_moments()
        variances = np.diag(moments.cov) * units**2
        expected = np.diag(np.linalg.pinv(rows.T @ rows, 1e-12))
        assert_allclose(variances, np.where(determined, expected, np.inf), rtol=close)
        assert_allclose((np.asarray(moments.mean) * units)[determined], mean[determined], close, close)

        marginal, kept = form.marginalize([0, 1]), units[2:]
        assert_allclose(np.asarray(marginal.matrix) / np.outer(kept, kept), schur[:, :-1], atol=close)
        assert_allclose(np.asarray(marginal.vector) / kept, schur[:, -1], atol=close)
        padded = marginal.embed(slice(2, None), n)
        assert padded.status() == Status.SUCCESS
        assert padded.null_space().dimension == n - kept_rank
        assert_array_equal(padded.null_space().determined[2:], determined[2:])
    assert {(1, True), (2, True)} <= ranks


def test_what_cancels_leaves_no_information(x64):
    rng = np.random.default_rng(0)
    for _ in range(20):
        # The stiff links cancel, and leave errors far above the rounding of the weak one.
        rows = LINKS * np.sqrt([3e7, 2e7, 1, 1])[:, None] * rng.uniform(0.5, 2, (4, 1))
        form = InformationGaussian(rows.T @ rows, rows.T @ rng.normal(size=4))
        null = form.marginalize([0, 1]).embed([2, 3, 4], N).null_space()
        assert null.dimension == 3
        total = form.marginalize([0, 1]).embed([2, 3, 4], N).to_moments(of=[0, 0, -1, 0, 1])
        assert_allclose(total.cov, (1 / rows[2:].max(1) ** 2).sum(), rtol=1e-6)
        nothing = form.marginalize([0, 1]).marginal(0)
        assert nothing.matrix == 0 and nothing.vector == 0

        strong = InformationGaussian(*(1e6 * part for part in vars(proper(0)[2]).values()))
        rows = LINKS * rng.uniform(0.5, 2, (4, 1))
        weak = InformationGaussian(rows.T @ rows, rows.T @ np.ones(4))
        back = weak * strong / strong
        assert back.null_space().dimension == 1 and back.status() == Status.SUCCESS
        assert_allclose(back.matrix, weak.matrix, atol=1e-9)


def test_a_difference_of_a_marginals_coordinates_stays_determined(x64):
    rng = np.random.default_rng(0)
    links = EYE[[0, 1, 0, 3]] - EYE[[2, 3, 1, 4]]
    for _ in range(10):
        rows = links * np.array([1e3, 1e3, 1, 1])[:, None] * rng.uniform(0.5, 2, (4, 1))
        marginal = InformationGaussian(rows.T @ rows, np.zeros(N)).marginalize([0, 1]).embed([2, 3, 4], N)
        # x₀ measures x₂ − x₃, and x₁ measures x₀.
        ties = np.array([[1.0, 0, -1, 1, 0], [1, -1, 0, 0, 0]])
        form = marginal * InformationGaussian(ties.T @ ties, np.zeros(N))
        variance = (1 / rows[:3].max(1) ** 2).sum()
        assert_array_equal(form.null_space().determined, [True, True, False, False, False])
        assert_allclose(np.diag(form.to_moments().cov), [variance + 1, variance + 2, *[np.inf] * 3])
    # A coordinate that hangs on by a thread has a small share in the null vector too.
    rows = LINKS * np.array([1, 1, 1, 1e-9])[:, None]
    assert not InformationGaussian(rows.T @ rows, np.zeros(N)).null_space().determined.any()


def test_faint_and_negative_information_survive(x64):
    anchored = InformationGaussian(CHAIN + np.diag([1e-11, 0, 0, 0, 0]), np.zeros(N))
    assert_allclose(anchored.marginal(4).matrix, 1e-11, rtol=1e-3)
    form, site = proper(0)[2], InformationGaussian(np.diag([-1e-8, 0, 0, 0, 0]), 1e-9 * EYE[1])
    assert_allclose((form * site / form).matrix, site.matrix, rtol=1e-6)
    slope = InformationGaussian(0 * EYE, site.vector)
    assert_allclose((form * slope / form).vector, slope.vector, rtol=1e-6)


def test_a_long_chain_takes_several_panels_and_halves(x64):
    rng, n = np.random.default_rng(0), 301
    variances, steps, links = rng.uniform(0.1, 10, n - 1), rng.normal(size=n - 1), np.diff(np.eye(n), axis=0)
    form = InformationGaussian(links.T @ (links / variances[:, None]), links.T @ (steps / variances))
    ends = form.marginal([0, -1])
    assert_allclose(ends.matrix, np.array([[1, -1], [-1, 1]]) / variances.sum())
    moments = ends.to_moments(of=[[-1, 1], [1, 1]])
    assert_allclose(moments.cov, np.diag([variances.sum(), np.inf]))
    assert_allclose(moments.mean[0], steps.sum())
    anchored = InformationGaussian(form.matrix + np.diag(np.arange(n) == 0), form.vector).marginal([0, -1])
    assert_allclose(np.linalg.inv(anchored.matrix), [[1, 1], [1, 1 + variances.sum()]])


def test_the_graph_agrees_with_conditional_covariances(x64):
    rng = np.random.default_rng(4)
    for _ in range(4):
        upper = np.triu(rng.uniform(0.3, 1, (N, N)) * (rng.random((N, N)) < 0.4), 1)
        units = 10 ** rng.uniform(-6, 6, N)
        matrix = 4 * EYE - upper - upper.T
        form = InformationGaussian(matrix * np.outer(units, units), np.zeros(N))
        assert_allclose(form.partial_correlations(), EYE + (upper + upper.T) / 4)
        assert_array_equal(form.adjacency(), upper + upper.T > 0)
        for a, b, *rest in itertools.permutations(range(N), 4):
            others = [k for k in range(N) if k not in rest]
            cov = np.linalg.inv(matrix[np.ix_(others, others)])
            assert form.independent(a, b, rest) == (abs(cov[others.index(a), others.index(b)]) < 1e-12)
    chain = InformationGaussian(CHAIN, np.zeros(N))
    assert_array_equal(chain.adjacency([2, 1, 2]), [[0, 1, 0], [1, 0, 1], [0, 1, 0]])
    assert chain.marginal([0, 2, 4]).matrix[0, 2] == 0


def singular(p):
    """Rank 3, with a null space that turns with p, a deficient block {0, 1}, and coordinate 4 determined."""
    rows = jnp.array([[p[0], p[0] * p[1], 1, 0, 0], [1, p[1], p[1], p[0], 1], [0, 0, 0, 0, p[0]]])
    zero = InformationGaussian.flat(N)
    return zero.update(ji.LinearGaussian(rows, p[1] * jnp.eye(3, dtype=p.dtype)), jnp.append(p, 1))


def of_singular(p):
    marginal = singular(p).marginalize([0, 1])
    moments = marginal.to_moments()
    parts = marginal.matrix[0], marginal.vector, marginal.null_space().basis[:, 0]
    return jnp.concatenate([*parts, moments.mean[2:], moments.cov[2, 2:]])


def of_proper(p):
    prior = InformationGaussian.from_moments(ji.Gaussian(p, jnp.diag(p) + p[0] / 2))
    form = prior * prior * prior / prior
    return jnp.stack([form.log_density(p**2), form.condition(0, p[1]).log_normalizer()])


@pytest.mark.parametrize("function", [of_singular, of_proper])
def test_two_derivatives_match_finite_differences(function, x64):
    def total(p):
        return jnp.sin(function(p)).sum()

    direction, point, h = np.array([0.6, -0.8]), np.array([0.7, 1.3]), 1e-6
    run = jax.jit(lambda p: jax.jvp(jax.value_and_grad(total), (p,), (direction,)))
    (_, gradient), (_, curvature) = run(point)
    (up, gradient_up), (down, gradient_down) = (run(point + s * h * direction)[0] for s in (1, -1))
    assert abs(up - down) > 1e-2 * h
    assert_allclose(gradient @ direction, (up - down) / (2 * h), rtol=1e-6)
    assert_allclose(curvature, (gradient_up - gradient_down) / (2 * h), rtol=1e-6)


def test_lowers_for_accelerators():
    def total(p):
        form = InformationGaussian(p[0] * np.eye(14, dtype=p.dtype), jnp.tile(p, 7))
        return form.marginal([0, 1]).log_normalizer()

    assert_lowers(lambda p: jax.vmap(jax.grad(total))(p[None]))


BAD = [
    (np.where(EYE, np.nan, 0), np.zeros(N), Status.INVALID_INFORMATION),
    (EYE, np.full(N, np.inf), Status.INVALID_INFORMATION),
    (np.triu(CHAIN), np.zeros(N), Status.INVALID_INFORMATION),
    (CHAIN - EYE / 100, np.zeros(N), Status.INDEFINITE_INFORMATION),
    (np.diag([1, 1, 1, 1, -1e-30]), np.zeros(N), Status.INDEFINITE_INFORMATION),
    (1 - EYE, np.zeros(N), Status.INDEFINITE_INFORMATION),
    (np.diag([0, 1, 1, 1, 1]), 1e-20 * EYE[0], Status.UNBOUNDED_DENSITY),
]


def test_a_bad_member_fails_alone(x64):
    for matrix, vector, status in BAD:
        form = InformationGaussian(matrix, vector)
        assert form.status() == status
        for call in (form.to_moments, lambda form=form: form.marginalize([0, 1])):
            with pytest.raises(ValueError, match=status.message):
                call()

    def entry(scale, matrix, vector):
        return InformationGaussian(matrix + scale * CHAIN, vector).marginalize([0, 1]).matrix[0, 0]

    matrices, vectors = (
        np.stack([CHAIN + EYE, *(b[0] for b in BAD)]),
        np.stack([EYE[0], *(b[1] for b in BAD)]),
    )
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(entry), (None, 0, 0)))(0.0, matrices, vectors)
    assert_allclose(values, [2.6] + [np.nan] * len(BAD))
    assert slopes[0] > 1 and not slopes[1:].any()


def test_what_does_not_exist_is_refused(x64):
    form, tilted = InformationGaussian(CHAIN, np.zeros(N)), InformationGaussian(CHAIN, EYE[0])
    assert tilted.status() == Status.UNBOUNDED_DENSITY
    assert_allclose(tilted.marginal(4).vector, 1)
    assert form.log_normalizer() == np.inf
    flat = InformationGaussian.from_moments(ji.Gaussian(np.ones(N), np.diag([np.inf, 1, 2, 4, np.inf])))
    assert_allclose(flat.matrix, np.diag([0, 1, 0.5, 0.25, 0]))
    faint = np.array([[1, 1, 0, 0, 0], [0, 1e-9, 1, 0, 0]])
    refusals = {
        "too faint": lambda: InformationGaussian(faint.T @ faint, np.zeros(N)).marginalize([0, 1]),
        "cannot be normalised": lambda: form.log_density(np.zeros((2, N))),
        "cov is singular": lambda: InformationGaussian.from_moments(ji.Gaussian(np.zeros(N), CHAIN)),
        "cov is not finite, symm": lambda: InformationGaussian.from_moments(ji.Gaussian(np.zeros(N), -EYE)),
        "values is not finite": lambda: form.condition([0, 1], [0, np.nan]),
        "distinct indices": lambda: form.marginal([4, -1]),
        "of 5 coordinates": lambda: form.marginalize(5),
        "named twice": lambda: form.independent(0, 1, [1, 2]),
        "at least one": lambda: form.marginalize(slice(None)),
        "add up": lambda: form.adjacency(2),
        "tolerance": lambda: form.adjacency(tolerance=-1),
        "embed": lambda: form * InformationGaussian(1, 0),
        r"expected \(4, 4\)": lambda: InformationGaussian(EYE, np.zeros(4)).rank(),
        "both or neither": lambda: form.update(ji.LinearGaussian(EYE, EYE), EYE[0], inputs=1),
    }
    for message, call in refusals.items():
        with pytest.raises(ValueError, match=message):
            call()
    traced = jax.jit(lambda indices: form.condition(indices, [1, 2]).vector)
    assert_allclose(traced(np.array([0, 1])), [2, 0, 0])
    assert np.isnan([traced(np.array([0, 0])), traced(np.array([0, N]))]).all()
