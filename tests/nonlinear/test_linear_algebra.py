"""Linear problems of every shape, rank and conditioning, against NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxinf.linalg.qr import is_dependent, triangularize
from jaxinf.nonlinear import least_squares

# Unrolled, looped, long and wide: each is factored in its own way.
SHAPES = [(40, 4), (30, 12), (3000, 5), (90, 40)]


def with_singular_values(rng, rows, values):
    left, right = (np.linalg.qr(rng.normal(size=(size, len(values))))[0] for size in (rows, len(values)))
    return left * values @ right


def linear(x, matrix, target):
    return matrix @ x - target


@pytest.mark.optimized
@pytest.mark.parametrize("rows, unknowns", SHAPES)
def test_the_error_grows_with_the_condition_number_and_not_its_square(rows, unknowns, dtype):
    rng, eps = np.random.default_rng(0), np.finfo(dtype).eps
    for condition in np.geomspace(10, 1e-3 / eps, 6):
        matrix = with_singular_values(rng, rows, np.geomspace(1, 1 / condition, unknowns))
        x = rng.normal(size=unknowns)
        sol = least_squares(linear, np.zeros(unknowns), (matrix, matrix @ x))
        assert sol.success
        assert np.linalg.norm(sol.x - x) < 10 * eps * condition * np.linalg.norm(x)

    # The same compiled solver, without full rank: the shortest solution once the columns have one length.
    for rank in 1, unknowns // 2, unknowns - 1:
        matrix = rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, unknowns))
        matrix /= np.linalg.norm(matrix, axis=0)
        target = matrix @ rng.normal(size=unknowns) + 0.01 * rng.normal(size=rows)
        sol = least_squares(linear, np.zeros(unknowns), (matrix, target))
        assert sol.success
        assert_allclose(sol.x, np.linalg.lstsq(matrix, target, rcond=1e-10)[0], atol=10 * eps**0.5)


@pytest.mark.parametrize("rows, unknowns", [(3, 7), (20, 50)])
def test_fewer_residuals_than_parameters(rows, unknowns, tolerance):
    rng = np.random.default_rng(1)
    for _ in range(5):
        matrix, target = rng.normal(size=(rows, unknowns)), rng.normal(size=rows)
        matrix /= np.linalg.norm(matrix, axis=0)
        sol = least_squares(linear, np.zeros(unknowns), (matrix, target))
        assert sol.success
        assert_allclose(matrix @ np.asarray(sol.x), target, atol=tolerance)
        assert_allclose(
            np.linalg.norm(sol.x), np.linalg.norm(np.linalg.pinv(matrix) @ target), rtol=tolerance
        )


@pytest.mark.parametrize("rows, unknowns", SHAPES)
def test_the_factor_of_each_member_of_a_batch(rows, unknowns, dtype, tolerance):
    rng = np.random.default_rng(2)
    matrices, targets = rng.normal(size=(3, unknowns, rows)), rng.normal(size=(3, rows))
    matrices[1, 2] = 3 * matrices[1, 0] - matrices[1, 1]
    units = np.ones((3, unknowns))
    units[2, :2] = np.finfo(dtype).max ** 0.7, np.finfo(dtype).tiny ** 0.7
    found = jax.jit(jax.vmap(triangularize))(matrices * units[..., None], targets)

    norms, target_norms = np.linalg.norm(matrices, axis=2), np.linalg.norm(targets, axis=1)
    assert_allclose(found.column_norms, norms * units, rtol=tolerance)
    assert_allclose(found.target_norm, target_norms, rtol=tolerance)
    unit_columns, factor = matrices / norms[..., None], np.asarray(found.factor)
    assert_allclose(factor.mT @ factor, unit_columns @ unit_columns.mT, atol=tolerance)
    cosines = unit_columns @ (targets / target_norms[:, None])[..., None]
    assert_allclose(factor.mT @ np.asarray(found.projection)[..., None], cosines, atol=tolerance)
    assert np.argwhere(jax.vmap(is_dependent)(factor)).tolist() == [[1, 2]]
