import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxinf._core.status import Status
from jaxinf.linear import kaczmarz
from tests.linear.derivatives import ORIGIN, assert_derivatives, derivatives, exact_pinv

M1 = [[1, -1], [0, 1]], [2, 3]


@pytest.mark.hard_case
def test_m1(dtype, tolerance):
    found = kaczmarz(*M1, iterates=4)
    assert_allclose(found.iterates, [[1, -1], [1, 3], [3, 1], [3, 3]], rtol=tolerance)
    assert_allclose(found.x, [5, 3], rtol=tolerance)
    assert found.success
    assert_allclose(kaczmarz(*M1, relaxation=0.5, iterates=4).iterates[0], [0.5, -0.5], rtol=tolerance)


@pytest.mark.parametrize("options", [{}, {"key": jax.random.key(0)}, {"block_size": 3}], ids=str)
def test_reaches_the_nearest_solution_in_any_units(options, x64):
    rng = np.random.default_rng(0)
    for rank, relaxation, unit in [(5, 1.0, 1.0), (2, 0.6, 1e-150), (4, 1.5, 1e150)]:
        a = np.linalg.qr(rng.normal(size=(7, rank)))[0] @ rng.normal(size=(rank, 9))
        a[3] = 0
        b, units = a @ rng.normal(size=9), 10 ** rng.uniform(-100, 100, 7)
        for x0 in np.zeros(9), rng.normal(size=9):
            found = kaczmarz(
                a * units[:, None], b * units * unit, x0 * unit, relaxation=relaxation, **options
            )
            assert found.success
            assert_allclose(found.x / unit, x0 + np.linalg.pinv(a) @ (b - a @ x0), atol=1e-8)


def test_only_a_solution_is_a_success(x64):
    for a, b in [
        ([[1, 1], [1, 1]], [1, 1.001]),
        ([[1, 1], [0, 0]], [1, 1e-30]),
        ([[1, 0], [1, 1e-4]], [1, 2]),
    ]:
        found = kaczmarz(a, b, iterates=4)
        assert found.status == Status.MAX_ITERATIONS
        assert np.isfinite(found.x).all()
    assert kaczmarz(*M1, max_sweeps=3, iterates=4).sweeps == 3
    assert_array_equal(kaczmarz(M1[0], [0, 0], iterates=4).x, 0)


def test_derivatives_of_the_limit_and_of_the_iterates(x64):
    def problem(t):
        return (
            np.array([[1.0, 2, 0], [0, 1, -1]]) + t[0],
            np.array([1.0, 2]) - t[1],
            np.arange(3.0) * (1 + t[1]),
        )

    def ours(t):
        found = kaczmarz(*problem(t), relaxation=0.9 + t[0], iterates=1, tolerance=0.0)
        return jnp.concatenate([found.x, found.iterates[0]])

    def exact(t):
        a, b, x0 = problem(t)
        first = x0 + (0.9 + t[0]) * (b[0] - a[0] @ x0) / (a[0] @ a[0]) * a[0]
        return np.concatenate([x0 + exact_pinv(np.eye(2), a) @ (b - a @ x0), first])

    assert_derivatives(derivatives(ours)(ORIGIN), exact)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({"relaxation": value}, r"relaxation.*\(0, 2\)") for value in (0, 2, -1, np.nan)),
        ({"relaxation": [1, 1]}, "relaxation has shape"),
        ({"block_size": 0}, "block_size"),
        ({"iterates": True}, "number of iterates"),
        ({"key": 0}, "random key"),
        ({"x0": [1, 2, 3]}, "x0 has shape"),
    ],
)
def test_bad_arguments(changes, message, x64):
    with pytest.raises(ValueError, match=message):
        kaczmarz(*M1, **{"iterates": 4} | changes)
