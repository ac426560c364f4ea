"""Success at every minimum, and nowhere else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

from jaxinf._core.status import InferenceError, Status
from jaxinf.nonlinear import GaussNewton, LevenbergMarquardt, least_squares

pytestmark = pytest.mark.optimized
both_methods = pytest.mark.parametrize("method", [LevenbergMarquardt(), GaussNewton()], ids=["LM", "GN"])


class Family:
    """Residuals of two parameters, padded to one shape so that they share one compiled solver."""

    def __init__(self, **functions):
        self.functions = functions

    def __call__(self, x, which, a):
        def padded(function):
            def branch():
                residual = jnp.hstack(function(*x, a)).astype(x.dtype)
                return jnp.pad(residual, (0, 8 - len(residual)))

            return branch

        return lax.switch(which, [padded(function) for function in self.functions.values()])

    def solve(self, name, start, a=0.0, **options):
        return least_squares(self, start, (np.int32(list(self.functions).index(name)), float(a)), **options)


TIMES = np.arange(8) / 2
DECAY = np.array([3.1, 2, 1.55, 1, 0.78, 0.5, 0.39, 0.24])


def decay(x, y):
    return x * jnp.exp(-y * jnp.array(TIMES, x.dtype))


family = Family(
    log=lambda x, y, a: [jnp.log(x) - jnp.log(a), y],
    root=lambda x, y, a: [jnp.sqrt(x) - a, y],
    weak=lambda x, y, a: [a * (x - 3), a * y],
    steep=lambda x, y, a: [jnp.exp(a * x) - np.e**2, y],
    shallow=lambda x, y, a: [x / a - 3, y],
    shifted=lambda x, y, a: [x - 1, x - a, y],
    decay=lambda x, y, a: [decay(x, y) - jnp.array(DECAY, x.dtype)],
    offset_decay=lambda x, y, a: [(decay(x, y) + a) - (jnp.array(DECAY, x.dtype) + a)],
    power=lambda x, y, a: [x**2, y**3],
    square=lambda x, y, a: [x**2 - a**2, y],
    homogeneous=lambda x, y, a: [jnp.exp(x) - 1 + y, jnp.sin(y) - x / 3],
    rounded=lambda x, y, a: [(a + x) * 3 - 0.3 + 1e-17, (0.7 + y) + a - 0.8],
    no_root=lambda x, y, a: [x**2 + 1, y],
    large_residual=lambda x, y, a: [x + 1, a * x**2 + x - 1, y - 1],
    constant=lambda x, y, a: [a, jnp.exp(x) - 2, y],
    separate=lambda x, y, a: [a * (x - 3), (jnp.exp(y) - 2) / a],
    weights=lambda x, y, a: [a**0.5 * (x - 3), (x - 1) / a**0.5, y],
    stiff=lambda x, y, a: [x + y - 3, a * (x - 1), a * (y - 2)],
    distant=lambda x, y, a: [jnp.exp(x - a) - jnp.exp(1.0), y],
    sum=lambda x, y, a: [x + y - 3, 2 * (x + y) - 1],
    product=lambda x, y, a: [x * y * jnp.array(TIMES, x.dtype) - jnp.array(DECAY, x.dtype)],
    circle=lambda x, y, a: [x**2 + y**2 - 2],
    ignored=lambda x, y, a: [x**2 - 2, x - 1],
    hill=lambda x, y, a: [x, x**2 - 2, y],
    wall=lambda x, y, a: [jnp.where(x > 0, x + 1, jnp.nan), y],
    jump=lambda x, y, a: [jnp.where(x > 1, x, x + 5), y],
    wrong_slope=lambda x, y, a: [2 * lax.stop_gradient(x) - x - 3, y],
    plateau=lambda x, y, a: [1e4 * x * y - 1, jnp.exp(-x) + jnp.exp(-y) - 1.0001],
)


def assert_solves(name, start, a, expected, rtol, atol=0, **options):
    sol = family.solve(name, start, a, **options)
    assert sol.success, Status(int(sol.status))
    assert_allclose(sol.x[: len(expected)], expected, rtol=rtol, atol=atol)
    return sol


@both_methods
@pytest.mark.hard_case
def test_l4_a_trial_outside_the_domain_is_only_a_bad_step(method, tolerance):
    for target in 1e-2, 1e-9:
        assert_solves("log", [1, 0], target, [target], tolerance, method=method)
    assert_solves("root", [100, 0], 0.1, [0.01], tolerance, method=method)


@both_methods
@pytest.mark.hard_case
def test_l5_units_change_nothing(method, tolerance):
    for unit in 1e-25, 1e-9, 1e12, 1e25:
        assert_solves("weak", [1, 0], unit, [3], tolerance, method=method)
        assert_solves("steep", [1 / unit, 0], unit, [2 / unit], tolerance, method=method)
        assert_solves("shallow", [unit, 0], unit, [3 * unit], tolerance, method=method)


@both_methods
@pytest.mark.hard_case
def test_l6_a_start_where_nothing_can_be_computed_fails(method, dtype):
    for name, a, status in [
        ("shifted", np.nan, Status.NONFINITE_RESIDUAL),
        ("shifted", np.inf, Status.NONFINITE_RESIDUAL),
        ("root", 2, Status.NONFINITE_JACOBIAN),
    ]:
        sol = family.solve(name, [0, 0], a, method=method)
        assert (sol.status, sol.iterations) == (status, 0)
        assert np.isnan(sol.x).all() and np.isnan(sol.cost)
        with pytest.raises(InferenceError, match=status.name):
            sol.raise_if_failed()
    assert family.solve("ignored", [2, np.nan], method=method).status == Status.NONFINITE_RESIDUAL


@both_methods
@pytest.mark.hard_case
def test_l7_a_fit_stops_at_the_accuracy_of_the_dtype(method, dtype):
    rtol = 1e-9 if dtype == np.float64 else 1e-5
    for start in [1, 1], [0, 0], [10, 0.1], [3.044253565, 0.716894925]:
        sol = assert_solves("decay", start, 0, [3.044253565, 0.716894925], rtol, method=method)
        assert sol.x.dtype == sol.cost.dtype == dtype and sol.iterations < 25


def test_rounding_hidden_inside_the_residual_is_no_failure(dtype):
    eps = np.finfo(dtype).eps
    for offset in np.geomspace(10, 1e-3 / eps, 12):
        assert_solves(
            "offset_decay", [1, 1], offset, [3.044253565, 0.716894925], 1e-9 + (eps * offset) ** 0.5
        )
    assert_solves("rounded", [0, 0], 0.1, [0, 0], 0, 10 * eps)


@pytest.mark.parametrize("name", ["power", "homogeneous", "no_root"])
def test_a_solution_at_zero(name, tolerance):
    for start in [0.5, 0.3], [1e-9, 1e-9], [0, 0]:
        assert_solves(name, start, 0, [0, 0], 0, tolerance)


def test_a_start_of_any_size(tolerance):
    for size in 1e-30, 1e-8, 1e8, 1e15:
        assert_solves("weak", [size, size], 1, [3, 0], tolerance, tolerance)


def growth(p, t, y):
    return p[0] * jnp.exp(p[1] * t) - y


def fit_growth(span, **options):
    t = np.linspace(0, span, 50)
    return least_squares(growth, [1.0, 1.0], (t, 2 * np.exp(5 * t / span)), **options)


@pytest.mark.parametrize("span", [45, 55, 70, 80])
def test_a_start_whose_residual_is_huge_is_left_behind(span):
    sol = fit_growth(span, max_iterations=10_000)
    assert sol.success
    assert_allclose(sol.x, [2, 5 / span], rtol=1e-4)


def test_a_long_way_down_in_float64_is_not_cut_short(x64):
    assert fit_growth(300, max_iterations=100).status == Status.MAX_ITERATIONS
    sol = fit_growth(300, max_iterations=50_000)
    assert sol.success
    assert_allclose(sol.x, [2, 5 / 300], rtol=1e-8)


@both_methods
def test_a_solution_far_smaller_than_the_start_is_not_taken_for_zero(method, dtype, tolerance):
    root = 1e-12 if dtype == np.float32 else 1e-60
    assert_solves("square", [1e12, 0], root, [root], tolerance, method=method)


@pytest.mark.parametrize("unknowns", [3, 4], ids=["full rank", "one ignored"])
def test_damping_does_not_hold_back_an_ill_conditioned_linear_fit(unknowns):
    def quadratic(p, t, y):
        return p[0] + p[1] * t + p[2] * t * t - y

    t = np.arange(1990, 2021.0)
    for seed in range(4):
        y = 0.02 * (t - 2005) ** 2 + 0.5 * (t - 2005) + 0.1 * np.random.default_rng(seed).normal(size=31)
        sol = least_squares(quadratic, [0.0] * unknowns, (t, y))
        assert sol.success and sol.iterations < 50
        # Rounding the terms to float32 moves the sum of squares by about a hundredth.
        least = np.polyfit(t, y, 2, full=True)[1]
        assert np.sum(quadratic(np.float64(sol.x), t, y) ** 2) < 1.03 * least


def test_large_residuals_where_gauss_newton_is_slow_or_diverges(tolerance):
    # Near the minimum at zero, a full Gauss-Newton step multiplies the error by a.
    for a in -100, -2, -0.9, 0.2:
        assert_solves("large_residual", [0.1, 0], a, [0, 1], tolerance, tolerance)


def test_l12_large_terms_do_not_hide_small_ones(dtype, tolerance):
    assert_solves("weights", [0, 0], 1e9, [3], tolerance)
    assert_solves("constant", [-2, 1], 1e9, [np.log(2)], tolerance)
    assert_solves("separate", [0, -1], 1e9, [3, np.log(2)], tolerance)
    origin = 1e-3 / np.finfo(dtype).eps
    assert_solves("distant", [origin, 0], origin, [origin + 1], 0, 4e-3)


def test_l10_the_condition_number_is_not_squared(dtype):
    for weight in [1e-4, 1e-6, 1e-8] if dtype == np.float64 else [1e-4, 1e-6]:
        for start in [0, 0], [5, -7]:
            assert_solves("stiff", start, weight, [1, 2], 1e-6)


@both_methods
def test_l3_rank_deficiency_ends_at_the_nearest_minimum(method, tolerance):
    assert_solves("sum", [0, 0], 0, [0.5, 0.5], tolerance, method=method)
    assert_solves("circle", [3, 3], 0, [1, 1], tolerance, method=method)
    root = max(np.roots([2, 0, -3, -1]))
    assert_solves("ignored", [2, 7], 0, [root, 7], tolerance, method=method)
    for start in np.random.default_rng(0).uniform(0.1, 5, (10, 2)):
        sol = family.solve("product", start.tolist(), method=method)
        assert sol.success
        assert_allclose(np.prod(sol.x), TIMES @ DECAY / (TIMES @ TIMES), rtol=tolerance)


@pytest.mark.parametrize("name", ["product", "circle", "hill"])
def test_a_start_on_a_saddle_or_a_maximum_is_reported(name, dtype):
    assert family.solve(name, [0, 0]).status == Status.SADDLE_POINT


@pytest.mark.parametrize("name", ["wall", "jump", "wrong_slope"])
def test_being_stuck_away_from_a_minimum_is_reported(name, dtype):
    assert family.solve(name, [2, 1]).status == Status.STALLED


def test_a_plateau_is_not_a_minimum(dtype):
    for height in 30, 60, 100:
        sol = family.solve("plateau", [0, height])
        assert not sol.success or sol.cost < 1e-8


def test_the_limits_are_respected(dtype):
    full = family.solve("decay", [1, 1])
    cut = family.solve("decay", [1, 1], max_iterations=2, tolerance=1e-6)
    assert (cut.status, cut.iterations) == (Status.MAX_ITERATIONS, 2)
    assert full.cost < cut.cost < np.sum((np.exp(-TIMES) - DECAY) ** 2) / 2
    loose = family.solve("decay", [1, 1], max_iterations=100, tolerance=1e-2)
    assert loose.success and loose.iterations < full.iterations
    assert_allclose(loose.x, full.x, rtol=1e-2)


def test_each_member_of_a_batch_ends_as_it_would_alone(dtype):
    names = ["decay", "root", "hill", "wall", "no_root"]
    starts = np.array([[1, 1], [0, 0], [0, 0], [2, 1], [0.5, 0.3]])
    which = np.int32([list(family.functions).index(name) for name in names])
    batch = jax.vmap(lambda start, i: least_squares(family, start, (i, 2.0)))(starts, which)
    assert batch.status.tolist() == [0, Status.NONFINITE_JACOBIAN, Status.SADDLE_POINT, Status.STALLED, 0]
    for i, name in enumerate(names):
        assert_allclose(batch.x[i], family.solve(name, starts[i].tolist(), 2).x, atol=1e-5)
