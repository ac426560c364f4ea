"""Implicit derivatives, against closed forms and against differences of SciPy's solutions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

from jaxinf.nonlinear import least_squares


def curved(x, t):
    return x - t, x**2 + 1


@pytest.mark.hard_case
def test_l1_derivatives_use_the_exact_hessian(tolerance):
    @jax.jit
    def derivatives(start):
        def solve(t):
            sol = least_squares(curved, start, (t,))
            return jnp.stack([sol.x, sol.cost])

        return solve(5.0), jax.jacrev(solve)(5.0), jax.hessian(solve)(5.0)

    # x solves 2x³ + 3x = t, and the cost has slope t − x.
    for start in 0.0, 3.0, 1.0:
        assert_allclose(derivatives(start), [[1, 10], [1 / 9, 4], [-12 / 729, 8 / 9]], rtol=tolerance)


@pytest.mark.parametrize("outer, inner", [(jax.jacfwd, jax.jacfwd), (jax.grad, jax.grad)])
def test_l1_closed_over_values_in_either_mode(outer, inner, x64):
    def solve(t):
        return least_squares(lambda x: curved(x, t), 0).x

    assert_allclose(jax.jit(outer(inner(solve)))(5.0), -12 / 729, rtol=1e-8)


def test_powers_and_roots_of_data_that_are_zero(x64):
    t = np.linspace(0, 3, 12)

    def model(xp, p):
        return p[0] / (1 + (t / p[1]) ** p[2]) + xp.sqrt(p[3] * t)

    def reference(y):
        options = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}
        return scipy.optimize.least_squares(lambda p: model(np, p) - y, [2, 1.3, 0.8, 1], "cs", **options).x

    y, change = model(np, [2, 1.3, 0.8, 1]) + np.cos(9 * t) / 1000, np.sin(5 * t)
    solve = lambda size: least_squares(lambda p: model(jnp, p) - y - size * change, [1, 1, 0.9, 2]).x  # noqa: E731
    x, slope = jax.jit(lambda size: (solve(size), jax.jacrev(solve)(size)))(0.0)
    assert_allclose(x, reference(y), rtol=1e-6)
    assert_allclose(slope, (reference(y + 1e-4 * change) - reference(y - 1e-4 * change)) / 2e-4, rtol=1e-3)


def test_the_start_has_no_influence():
    assert jax.grad(lambda start: least_squares(curved, start, (5.0,)).x)(2.0) == 0


def test_a_residual_without_reverse_mode():
    def residual(x, t):
        _, square = jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] * x), (0, x**0))
        return x - t, square + 1

    assert_allclose(jax.jvp(lambda t: least_squares(residual, 0, (t,)).x, (5.0,), (1.0,)), [1, 1 / 9], 1e-4)


def test_integer_tracers_in_a_closure():
    def picked(table, index):
        return least_squares(lambda x: curved(x, table[index]), 0).x

    table = jnp.array([0.0, 5.0])
    gradients = jax.jit(jax.vmap(jax.grad(picked), (None, 0)))(table, jnp.array([1, 0]))
    assert_allclose(gradients, [[0, 1 / 9], [1 / 3, 0]], rtol=1e-4)


@pytest.mark.hard_case
def test_l3_rank_deficiency_moves_x_by_the_least(tolerance):
    def solve(t):
        def residual(x):
            return x[0] * x[1] - t, 2 * x[0] * x[1] - 1, x[2] + x[3] - t, 2 * (x[2] + x[3]) - 1

        x = least_squares(residual, [1, 2, 0, 0, 7]).x
        return jnp.stack([x[0] * x[1], x[2], x[3], x[4]])

    assert_allclose(jax.jit(jax.jacrev(solve))(3.0), [0.2, 0.1, 0.1, 0], atol=tolerance)


def test_a_minimum_where_the_jacobian_is_singular(tolerance):
    def solve(t, start):
        return least_squares(lambda x: ((x[0] - t) ** 2 + 1, x[1] - x[0]), start).x

    slopes = jax.jit(jax.jacfwd(solve))
    for start in [2.0, 2.0], [3.0, 0.0]:
        assert_allclose(slopes(2.0, start), [1, 1], rtol=tolerance)


@pytest.mark.hard_case
def test_l10_the_condition_number_is_not_squared(dtype):
    @jax.jit
    @jax.grad
    def slope(t, e):
        return least_squares(lambda x: (x[0] + x[1] - 3, e * (x[0] - t), e * (x[1] - 2)), [0, 0]).x[0]

    for e in [1e-4, 1e-6, 1e-8] if dtype == np.float64 else [1e-4, 1e-6]:
        assert_allclose(slope(1.0, e), (1 + e**2) / (2 + e**2), rtol=1e-6)


@pytest.mark.parametrize(
    "residual, ys",
    [
        (lambda x, w, y: (x[0] - w * y, x[1] - 1, x[0] ** 2 + 1), [1, np.nan, np.inf]),
        (lambda x, w, y: (x[0] - w, y * (x[1] - 1), x[0] ** 2 + 1), [1, 0, np.nan]),
    ],
    ids=["not finite", "singular"],
)
@pytest.mark.hard_case
def test_l8_a_masked_member_adds_nothing(residual, ys, tolerance):
    def loss(w):
        sol = jax.vmap(lambda y: least_squares(residual, [0, 0], (w, y)))(jnp.array(ys))
        return jnp.sum(jnp.where(jnp.arange(3) == 0, sol.x[:, 0] + sol.cost, 0))

    def orders(w):
        (value, slope), pull_back = jax.vjp(jax.value_and_grad(loss), w)
        return value, slope, pull_back((0.0, 1.0))[0]

    assert_allclose(jax.jit(orders)(5.0), [11, 4 + 1 / 9, 8 / 9 - 12 / 729], rtol=tolerance)


def test_a_solve_that_was_cut_short_has_derivative_zero():
    def solve(t):
        sol = least_squares(curved, 30.0, (t,), max_iterations=1)
        return sol.x + sol.cost

    assert jax.jvp(solve, (5.0,), (1.0,))[1] == 0


# One size for each way of factoring the Jacobian.
@pytest.mark.parametrize("parameters, points", [(3, 20), (9, 40), (30, 200)])
def test_random_fits_agree_with_scipy_and_its_differences(parameters, points, x64):
    def residual(x, inputs, y, xp=jnp):
        return xp.tanh(inputs @ x) - y

    def reference(*args):
        x = scipy.optimize.least_squares(residual, start, args=(*args, np)).x
        inputs = args[0]
        # A root of the gradient is accurate to rounding, as a minimum of the cost is not.
        gradient = lambda x: inputs.T @ (residual(x, *args, np) / np.cosh(inputs @ x) ** 2)  # noqa: E731
        x = scipy.optimize.root(gradient, x, tol=1e-14).x
        return np.append(x, np.sum(residual(x, *args, np) ** 2) / 2)

    @jax.jit
    def ours(args, changes):
        def solve(*args):
            sol = least_squares(residual, start, args)
            return jnp.append(sol.x, sol.cost)

        return jax.jvp(solve, args, changes)

    start, h = np.zeros(parameters), 1e-5
    for rng in map(np.random.default_rng, range(4)):
        inputs = rng.normal(size=(points, parameters)) / parameters**0.5
        args = inputs, np.tanh(inputs @ rng.normal(size=parameters)) + 0.2 * rng.normal(size=points)
        changes = tuple(0.1 * rng.normal(size=arg.shape) for arg in args)
        above, below = (reference(*(a + s * c for a, c in zip(args, changes, strict=True))) for s in (h, -h))
        value, slope = ours(args, changes)
        assert_allclose(value, reference(*args), atol=1e-8)
        assert_allclose(slope, (above - below) / (2 * h), atol=1e-6)
