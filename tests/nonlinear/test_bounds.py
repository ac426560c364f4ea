"""Box bounds, against closed forms, SciPy's bounded solvers and finite differences."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxinf as ji


def coupled(x, t):
    return x[0] + x[1] - t, x[1] - 1, x[0] + 2


@pytest.mark.hard_case
def test_l2_an_active_bound_and_its_derivatives(tolerance):
    @jax.jit
    def derivatives(t, lower, upper):
        def solve(t, lower, upper):
            sol = ji.least_squares(coupled, [3, 3], (t,), bounds=([lower, None], [upper, None]))
            return jnp.append(sol.x, sol.cost)

        return solve(t, lower, upper), *jax.jacrev(solve, (0, 1, 2))(t, lower, upper)

    # Each row is (x₀, x₁, cost).
    held_below = [[0, 1.5, 2.25], [0, 0.5, 0.5], [1, -0.5, 1.5], [0, 0, 0]]
    assert_allclose(derivatives(2.0, 0.0, np.inf), held_below, atol=tolerance)
    assert_allclose(derivatives(2.0, 0.0, 0.0), held_below, atol=tolerance)
    held_above = [[-3, 3, 4.5], [0, 0.5, 2], [0, 0, 0], [1, -0.5, -3]]
    assert_allclose(derivatives(2.0, -9.0, -3.0), held_above, atol=tolerance)
    assert_allclose(derivatives(2.0, -3.0, -3.0), held_above, atol=tolerance)
    free = [[-1, 2, 1.5], [1 / 3, 1 / 3, 1], [0, 0, 0], [0, 0, 0]]
    assert_allclose(derivatives(2.0, -9.0, 9.0), free, atol=tolerance)


def linear(x, matrix, target):
    return matrix @ x - target


SOLVERS = {
    "LM": (6, {}),
    "LM large": (40, {}),
    "dogleg": (6, {"method": ji.Dogleg()}),
    "Gauss-Newton": (6, {"method": ji.GaussNewton()}),
    "CG": (40, {"linear_solver": ji.ConjugateGradients()}),
}


@pytest.mark.parametrize("solver", SOLVERS)
def test_bounded_linear_problems_agree_with_an_exact_active_set_method(solver, x64):
    rng, (size, options) = np.random.default_rng(0), SOLVERS[solver]
    for trial in range(30):
        mixing = np.eye(size) + 3 * (trial % 3) * rng.uniform(size=(size, size))
        units = 10 ** rng.uniform(-8, 8, size)
        matrix, target = rng.normal(size=(size + 3, size)) @ mixing, 3 * rng.normal(size=size + 3)
        lower = np.where(rng.uniform(size=size) < 0.8, rng.choice([0, -0.3], size), -np.inf)
        upper = np.where(rng.uniform(size=size) < 0.5, 0.4, np.inf)
        expected = scipy.optimize.lsq_linear(matrix, target, (lower, upper), "bvls", 1e-14, max_iter=999)
        start, bounds = rng.normal(size=size) * units, (lower * units, upper * units)
        sol = ji.least_squares(linear, start, (matrix / units, target), bounds=bounds, **options)
        assert sol.success and sol.iterations < 40
        assert_allclose(np.asarray(sol.x) / units, expected.x, atol=1e-8)
        at_a_bound = (sol.x == bounds[0]) | (sol.x == bounds[1])
        assert at_a_bound.tolist() == (expected.active_mask != 0).tolist()


TIMES = np.linspace(0, 3, 12)


def decay(x, y):
    times = TIMES.astype(x.dtype)
    return x[0] * jnp.exp(-x[1] * times) + x[2] - y


@pytest.mark.parametrize("method", [ji.LevenbergMarquardt(), ji.Newton()], ids=["LM", "Newton"])
def test_nonlinear_solutions_meet_the_kkt_conditions(method, dtype, tolerance):
    rng = np.random.default_rng(1)
    ys = (2 * np.exp(-TIMES) + 0.3 + 0.1 * rng.normal(size=(200, 12))).astype(dtype)
    lower = (rng.uniform(0, 1.3, (200, 3)) * [2, 1, 0.3]).astype(dtype)
    upper = (lower + rng.choice([0, 0.2, 1, np.inf], (200, 3))).astype(dtype)
    sol = jax.vmap(lambda y, *bounds: ji.least_squares(decay, [1, 1, 1], (y,), bounds=bounds, method=method))(
        ys, lower, upper
    )
    x = np.asarray(sol.x)
    assert sol.success.all() and (lower <= x).all() and (x <= upper).all()
    gradient = np.asarray(jax.vmap(jax.grad(lambda x, y: jnp.sum(decay(x, y) ** 2) / 2))(x, ys))
    assert_allclose(np.clip(x - gradient, lower, upper), x, atol=tolerance)
    assert 0.2 < np.mean((x == lower) | (x == upper)) < 0.9


def test_second_derivatives_at_an_active_bound(x64):
    y = 2 * np.exp(-TIMES) + 0.3 + 0.1 * np.cos(7 * TIMES)

    def solve(p):
        return ji.least_squares(decay, [1, 1, 1], (y * p[0],), bounds=(0, [None, p[1], None])).x

    point, first = np.array([1.1, 0.7]), jax.jit(jax.jacfwd(solve))
    assert solve(point)[1] == 0.7
    for function, derivative in (solve, first), (first, jax.jit(jax.hessian(solve))):
        differences = [(function(point + step) - function(point - step)) / 2e-5 for step in 1e-5 * np.eye(2)]
        assert_allclose(derivative(point), np.stack(differences, -1), rtol=1e-5, atol=1e-5)


class Pair(NamedTuple):
    near: float
    far: float


def test_bounds_on_some_leaves_and_a_start_outside_them():
    def residual(x):
        return jax.tree.map(lambda leaf: jnp.log(leaf / 5), x)

    start = {"a": -1, "b": np.ones((2, 2)), "c": Pair(1, 1), "d": (1, 1)}
    bounds = {"a": 0.5, "c": {"far": 7}, "d": [6, None]}, {"b": [2, None], "c": Pair(3, 8)}
    sol = ji.least_squares(residual, start, bounds=bounds)
    assert sol.success
    assert_allclose(
        np.hstack([np.ravel(x) for x in jax.tree.leaves(sol.x)]), [5, 2, 5, 2, 5, 3, 7, 6, 5], 1e-5
    )


def root(x, y):
    return jnp.sqrt(x) - y


def test_a_bound_at_the_edge_of_the_domain(tolerance):
    for y in 1e-3, 2.0:
        sol = ji.least_squares(root, 100, (y,), bounds=(0, None))
        assert sol.success
        assert_allclose(sol.x, y**2, rtol=tolerance)
    # The minimum is on the bound, where the slope is infinite.
    for y, most in (-1.0, 30), (0.0, 200):
        sol = ji.least_squares(root, 100, (y,), bounds=(0, None))
        assert sol.success and sol.x < tolerance**2 and sol.iterations < most


def test_crossed_bounds_raise_in_a_plain_call_and_fail_one_member_of_a_batch():
    def solve(t, upper):
        return ji.least_squares(coupled, [1, 1], (t,), bounds=(0, upper))

    for upper in [1.0, -1.0], [1.0, np.nan]:
        with pytest.raises(ValueError, match=r"between bounds\[0\] and bounds\[1\].*index \[1\]"):
            solve(2.0, upper)

    def loss(t):
        sol = jax.vmap(solve, (None, 0))(t, jnp.array([9.0, -1.0]))
        return jnp.where(sol.success, sol.x[:, 1], 0).sum(), sol

    gradient, sol = jax.grad(loss, has_aux=True)(2.0)
    assert sol.status.tolist() == [0, ji.Status.INVALID_BOUNDS] and np.isnan(sol.x[1]).all()
    assert_allclose(gradient, 0.5, rtol=1e-5)


@pytest.mark.parametrize(
    "bounds, message",
    [
        (0.0, "bounds is not a pair"),
        ([(0, 1), (0, 1), (0, 1)], "bounds is not a pair"),
        (({"c": 0}, None), r"bounds\[0\] has the key 'c'"),
        ((None, {"b": [1, 2]}), r"bounds\[1\]\['b'\] has shape \(2,\), but its parameters have shape \(3,\)"),
        (([0, 1], None), r"bounds\[0\] does not match"),
        (("low", None), r"bounds\[0\]"),
    ],
)
def test_bounds_of_the_wrong_form_are_refused_by_name(bounds, message):
    with pytest.raises(ValueError, match=message):
        ji.least_squares(lambda x: x, {"b": np.ones(3), "a": 1}, bounds=bounds)
