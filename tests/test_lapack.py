"""The dense routines: their written-out forms against NumPy, their derivatives against JAX's, their calls."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxinf._core import lapack
from jaxinf._core.lapack import primitive
from tests.lowering import assert_lowers

SHIFT = 9 * np.eye(3)
# Ours and JAX's, as functions of one matrix. The signs of vectors are arbitrary, so their products are taken.
PAIRS = {
    "cholesky": (lambda module, a: module.cholesky(a[:3] + SHIFT), jnp.linalg),
    "solve": (lambda module, a: module.solve(a[:3], a[1:, :2]), jnp.linalg),
    "triangle": (lambda module, a: module.solve_triangular(a[:3], a[3]), jax.scipy.linalg),
    "unit triangle": (
        lambda module, a: module.solve_triangular(a[:3], a[1:], lower=True, unit_diagonal=True),
        jax.scipy.linalg,
    ),
    "qr": (lambda module, a: jnp.vstack(module.qr(a)), jnp.linalg),
    "eigh": (lambda module, a: jnp.vstack(module.eigh(a[:3])) ** 2, jnp.linalg),
    "svd": (
        lambda module, a: (
            jnp.vstack([part[:3, :3] if part.ndim > 1 else part for part in module.svd(a)]) ** 2
        ),
        jnp.linalg,
    ),
    "pinv": (lambda module, a: module.pinv(a[:, :2] @ a[:2]), jnp.linalg),
}


@pytest.mark.parametrize("name", PAIRS)
def test_values_and_derivatives_are_those_of_jax(name, x64):
    function, theirs = PAIRS[name]
    if name == "svd":
        theirs = type("Thin", (), {"svd": partial(jnp.linalg.svd, full_matrices=False)})
    matrices = np.random.default_rng(0).normal(size=(2, 4, 3))

    def both(module):
        return jax.jit(jax.vmap(lambda a: (function(module, a), jax.jacrev(partial(function, module))(a))))

    for found, right in zip(both(lapack)(matrices), both(theirs)(matrices), strict=True):
        assert_allclose(found, right, rtol=1e-9, atol=1e-10)


def as_on_an_accelerator(monkeypatch, function, *stacks):
    def call(routine, *matrices):
        return primitive.on_accelerator(*matrices, routine=routine)

    monkeypatch.setattr(primitive.Routine, "__call__", call)
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), jax.jit(lambda: function(*stacks))())


def hard_matrices(rows, columns, dtype):
    """A random one, a graded one, two near the ends of the range, one of rank one, the identity, and zero."""
    a = np.random.default_rng(0).normal(size=(rows, columns))
    graded, huge = a * 0.1 ** np.arange(columns), np.finfo(dtype).max ** 0.7
    return np.stack([a, graded, a * huge, a / huge, np.ones_like(a), np.eye(rows, columns), 0 * a]).astype(
        dtype
    )


def assert_rebuilds(found, matrices):
    sizes = np.abs(matrices).max((-2, -1), keepdims=True).astype(float)
    assert np.all(np.abs(found - matrices) <= 60 * np.finfo(matrices.dtype).eps * sizes)


def assert_orthonormal(columns, dtype):
    assert_rebuilds(columns.mT @ columns, np.eye(columns.shape[-1], dtype=dtype))


def test_written_out_decompositions(dtype, monkeypatch):
    a, square = hard_matrices(4, 6, dtype), hard_matrices(7, 7, dtype)
    square = square + square.mT
    (basis, triangle), (left, values, right), (levels, axes) = as_on_an_accelerator(
        monkeypatch, lambda a, square: (lapack.qr(a), lapack.svd(a), lapack.eigh(square)), a, square
    )
    assert_rebuilds(basis @ triangle, a)
    assert_rebuilds(triangle[:4], np.linalg.qr(a[:4], mode="r"))
    assert_rebuilds(left * values[:, None] @ right, a)
    assert_rebuilds(axes * levels[:, None] @ axes.mT, square)
    assert np.all(np.diff(values) <= 0) and np.all(values >= 0) and np.all(np.diff(levels) >= 0)
    for columns in basis, left, right.mT, axes:
        assert_orthonormal(columns, dtype)


def test_written_out_solves(dtype, tolerance, monkeypatch):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 3, 3)).astype(dtype), rng.normal(size=(2, 3, 2)).astype(dtype)
    units = np.array([[1e-9], [1], [1e9]], dtype)
    covs = np.stack([a[0] @ a[0].T, np.diag(np.array([1, 1, 0], dtype))])

    def everything():
        triangles = [
            lapack.solve_triangular(a, b, lower=True),
            lapack.solve_triangular(a, b, lower=True, transposed=True, unit_diagonal=True),
        ]
        return lapack.cholesky(covs), lapack.solve(units * a, units * b), lapack.pinv(b @ b.mT), triangles

    roots, solved, inverse, (lower, upper) = as_on_an_accelerator(monkeypatch, everything)
    assert_allclose(roots[0], np.linalg.cholesky(covs[0]), rtol=tolerance)
    assert np.isnan(np.diagonal(roots[1])).all()
    assert_allclose(solved, np.linalg.solve(a, b), rtol=tolerance)
    assert_allclose(inverse, np.linalg.pinv(b).mT @ np.linalg.pinv(b), rtol=tolerance)
    assert_allclose(lower, np.linalg.solve(np.tril(a), b), rtol=tolerance)
    assert_allclose(upper, np.linalg.solve(np.tril(a, -1).mT + np.eye(3), b), rtol=tolerance)


def gradient_of_all(matrix):
    def total(a):
        results = lapack.cholesky(a), lapack.solve(a, a), lapack.qr(a), lapack.eigh(a), lapack.svd(a)
        return sum(leaf.sum() for leaf in jax.tree.leaves((results, lapack.pinv(a))))

    return jax.value_and_grad(total)(matrix)


def test_an_accelerator_gets_no_call_for_a_stack_of_tiny_matrices():
    assert_lowers(lambda p: jax.vmap(gradient_of_all)(p[0] * jnp.ones((5, 3, 3), p.dtype)))


def test_a_cpu_gets_no_call_that_its_threads_would_share():
    matrices = jax.ShapeDtypeStruct((5, 40, 40), np.float32)
    text = jax.jit(jax.vmap(gradient_of_all)).trace(matrices).lower(lowering_platforms=("cpu",)).as_text()
    calls = re.findall(r"custom_call @lapack.*", text)
    assert calls and not [call for call in calls if "<5x" in call]


@pytest.mark.parametrize("shape", [(2, 150, 3, 3), (3, 20, 20)], ids=["in pieces", "one by one"])
def test_a_large_stack_on_a_cpu(shape, x64):
    a = np.random.default_rng(0).normal(size=shape)
    assert_allclose(a @ lapack.solve(a, a.mT), a.mT, atol=1e-9)
