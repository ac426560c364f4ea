"""The sparse block Cholesky against dense algebra."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxinf.linalg.sparse import analysis, analyze, by_level, cholesky, factorize, inverse_diagonal, solve


def loops(count, seed=0):
    """A path with random chords, some of them repeated or reversed, under a random numbering."""
    rng = np.random.default_rng(seed)
    a = rng.integers(count, size=count // 3)
    b = (a + rng.integers(1, count, size=len(a))) % count
    names = rng.permutation(count)
    return count, names[np.r_[: count - 1, a, a[:3], b[:4]]], names[np.r_[1:count, b, b[:3], a[:4]]]


def islands():
    """Two components and five lone blocks."""
    (_, a, b), (_, c, d) = loops(30, 1), loops(25, 2)
    return 60, np.r_[a, c + 30], np.r_[b, d + 30]


def star(count):
    return count, np.zeros(count - 1, int), np.arange(1, count)


def complete(count):
    return count, *np.triu_indices(count, 1)


def edgeless(count):
    return count, np.zeros(0, int), np.zeros(0, int)


def system(pattern, size, dtype, seed=0):
    """A plan, the blocks of JᵀJ + I scaled to a unit diagonal, a right-hand side, and the dense matrix."""
    count, rows, columns = pattern
    rng = np.random.default_rng(seed)
    left, right = rng.normal(size=(2, len(rows), size, size))
    diagonal = np.tile(np.eye(size), (count, 1, 1))
    np.add.at(diagonal, rows, left.mT @ left)
    np.add.at(diagonal, columns, right.mT @ right)
    scale = np.einsum("nii->ni", diagonal) ** -0.5
    diagonal *= scale[:, :, None] * scale[:, None]
    off_diagonal = left.mT @ right * scale[rows, :, None] * scale[columns, None]

    blocks = np.zeros((count, count, size, size))
    blocks[np.arange(count), np.arange(count)] = diagonal
    np.add.at(blocks, (rows, columns), off_diagonal)
    np.add.at(blocks, (columns, rows), off_diagonal.mT)
    arrays = (array.astype(dtype) for array in (diagonal, off_diagonal, rng.normal(size=(count, size))))
    return analyze(count, rows, columns, size), *arrays, blocks.swapaxes(1, 2).reshape(count * size, -1)


def check(plan, diagonal, off_diagonal, b, matrix, tolerance, invert=True):
    factor = factorize(plan, diagonal, off_diagonal)
    x = solve(plan, factor, b)
    assert factor.ndim == 1 and x.dtype == b.dtype
    inverse = np.linalg.inv(matrix)
    np.testing.assert_allclose(x.ravel(), inverse @ b.ravel(), atol=tolerance * np.abs(x).max(), rtol=0)
    if invert:
        expected = np.einsum("ninj->nij", inverse.reshape(b.shape * 2))
        np.testing.assert_allclose(inverse_diagonal(plan, factor), expected, atol=tolerance * expected.max())


@pytest.mark.optimized
@pytest.mark.parametrize(("pattern", "size"), [(islands(), 3), (complete(7), 9)], ids=["sparse", "dense"])
def test_each_precision(pattern, size, dtype, tolerance):
    check(*system(pattern, size, dtype), tolerance)


@pytest.mark.optimized
@pytest.mark.parametrize("size", [1, 6, 9, 15, 16])
def test_block_sizes(size, x64):
    plan, *rest = system(loops(max(40, 200 // size), size), size, float)
    assert plan.panels is not None
    check(plan, *rest, 1e-10, invert=size in (1, 15))


@pytest.mark.parametrize("pattern", [edgeless(1), edgeless(20), star(120)], ids=["one", "edgeless", "star"])
def test_extreme_patterns(pattern, x64):
    check(*system(pattern, 2, float), 1e-10, invert=pattern[0] <= 20)


def test_schedule_for_accelerators(x64, monkeypatch):
    monkeypatch.setattr(cholesky, "tuned", lambda plain, cpu: plain)
    monkeypatch.setattr(by_level, "BATCH", 64)
    # No other test has these shapes, so no compiled program is shared.
    check(*system(loops(301), 3, float), 1e-10)


@pytest.mark.parametrize(("pattern", "size"), [(islands(), 3), (complete(7), 9)], ids=["sparse", "dense"])
@pytest.mark.parametrize("entry", [-1.0, 0.0, np.nan])
def test_no_answer_unless_positive_definite(pattern, size, entry, x64):
    plan, diagonal, off_diagonal, b, _ = system(pattern, size, float)
    for block in 0, 3, plan.count - 1:
        spoilt = diagonal.copy()
        spoilt[block, -1, -1] = entry
        factor = factorize(plan, spoilt, off_diagonal)
        assert np.isnan(solve(plan, factor, b)).all()
        assert np.isnan(solve(plan, factor, 0 * b)).all()
        assert np.isnan(inverse_diagonal(plan, factor)).all()


def test_batches_inside_a_loop(x64):
    plan, diagonal, off_diagonal, b, matrix = system(islands(), 3, float)
    shifts = np.array([0.0, -5.0, 2.0])

    def twice(plan, shift):
        def step(carry):
            factor = factorize(plan, diagonal + shift * np.eye(3)[None], off_diagonal)
            return carry[0] + 1, solve(plan, factor, carry[1])

        return lax.while_loop(lambda carry: carry[0] < 2, step, (0, b))[1]

    x = np.asarray(jax.jit(jax.vmap(twice, (None, 0)))(plan, shifts))
    assert np.isnan(x[1]).all()
    for member in 0, 2:
        shifted = matrix + shifts[member] * np.eye(len(matrix))
        np.testing.assert_allclose(shifted @ shifted @ x[member].ravel(), b.ravel(), atol=1e-10)


def test_as_the_solver_of_an_implicit_derivative(x64):
    plan, diagonal, off_diagonal, b, matrix = system(islands(), 3, float)
    factor = factorize(plan, diagonal, off_diagonal)

    def total(b):
        def multiply(x):
            return jnp.dot(matrix, x.ravel()).reshape(x.shape)

        return lax.custom_linear_solve(multiply, b, lambda _, r: solve(plan, factor, r), symmetric=True).sum()

    np.testing.assert_allclose(matrix @ jax.jit(jax.grad(total))(b).ravel(), 1, atol=1e-10)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("pattern", [islands(), complete(7)], ids=["sparse", "dense"])
def test_lowers_for_accelerators(pattern, platform):
    def everything(plan, diagonal, off_diagonal, b):
        factor = factorize(plan, diagonal, off_diagonal)
        return solve(plan, factor, b), inverse_diagonal(plan, factor)

    traced = jax.jit(everything).trace(*system(pattern, 3, np.float32)[:4])
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "callback" not in text and "xla_cpu_small_call" not in text
    products = re.findall(r"dot_general.*", text)
    assert products and all("HIGHEST" in product for product in products)


def test_fill_stays_in_proportion():
    for pattern in star(5000), (5000, np.arange(4999), np.arange(1, 5000)):
        assert len(analyze(*pattern, 3).panels.rows) <= 5 * 5000


def test_too_much_fill_is_refused(monkeypatch):
    monkeypatch.setattr(analysis, "MAX_ENTRIES", 10_000)
    with pytest.raises(ValueError, match="ConjugateGradients"):
        analyze(*loops(300), 3)


@pytest.mark.parametrize(
    ("rows", "columns", "message"),
    [([0], [3], "from 0 to 2"), ([-1], [0], "from 0 to 2"), ([1], [1], "itself"), ([0, 1], [2], "shape")],
)
def test_bad_patterns(rows, columns, message):
    with pytest.raises(ValueError, match=message):
        analyze(3, np.array(rows), np.array(columns), 2)


def test_bad_shapes():
    plan, diagonal, off_diagonal, _, _ = system(complete(3), 2, np.float32)
    with pytest.raises(ValueError, match=r"off_diagonal has shape \(2, 2, 2\)"):
        factorize(plan, diagonal, off_diagonal[1:])
