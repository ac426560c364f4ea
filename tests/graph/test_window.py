"""The window on linear problems, where it must be exact, and its refusals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinf as ji
from jaxinf.graph import Factor, Window

pytestmark = pytest.mark.usefixtures("x64")

F, H = np.array([[1.0, 0.5], [-0.2, 0.9]]), np.array([[1.0, 0.3]])
Q, P, MEAN = np.array([[0.3, 0.1], [0.1, 0.2]]), np.diag([4.0, 9.0]), np.array([1.0, -1.0])
READINGS = np.random.default_rng(0).normal(size=(25, 1)).cumsum(0)


def move(before, after, matrix):
    return after - matrix @ before


def sense(state, reading):
    return H @ state - reading


def factors(t, reading, deviation=0.5, matrix=F):
    return {
        "start": ji.graph.prior("x", t, MEAN[None], weights=ji.Covariance(P), mask=t == 0),
        "moves": Factor(move, [("x", t - 1), ("x", t)], args=(matrix,), weights=ji.Covariance(Q), mask=t > 0),
        "readings": Factor(sense, [("x", t)], reading[None], weights=ji.StandardDeviation(deviation)),
    }


def empty():
    capacities = {"start": 1, "moves": 3, "readings": 4}
    examples = {name: (factor, capacities[name]) for name, factor in factors(0, np.zeros(1)).items()}
    return Window.empty({"x": (np.zeros(2), 4)}, examples)


def filled(count):
    window = empty()
    for t in range(count):
        window = window.add({"x": (t, np.zeros(2))}, factors(t, READINGS[t]))
    return window


def model(deviation=0.5, matrix=F):
    sensor = ji.LinearGaussian(H, deviation**2 * jnp.eye(1))
    return ji.LinearGaussianSSM(ji.Gaussian(MEAN, P), ji.LinearGaussian(matrix, Q), sensor)


def run(readings, deviation=0.5, matrix=F):
    def step(window, given):
        t, reading = given
        window = window.add({"x": (t, np.zeros(2))}, factors(t, reading, deviation, matrix)).solve()
        return window.slide("x"), (window.get("x", t), window.covariance({"x": t}))

    return jax.lax.scan(step, empty(), (jnp.arange(len(readings)), readings))


def batch(count):
    """The mean, covariance and least cost of all the states, by dense algebra."""
    rows, sides, whiten = [], [], lambda cov: np.linalg.inv(np.linalg.cholesky(cov))
    state = np.eye(2 * count).reshape(count, 2, -1)
    rows, sides = [whiten(P) @ state[0]], [whiten(P) @ MEAN]
    for t in range(count):
        rows += [2 * H @ state[t]] + [whiten(Q) @ (state[t] - F @ state[t - 1])] * (t > 0)
        sides += [2 * READINGS[t]] + [np.zeros(2)] * (t > 0)
    a, b = np.concatenate(rows), np.concatenate(sides)
    mean = np.linalg.lstsq(a, b)[0]
    return mean.reshape(count, 2), np.linalg.inv(a.T @ a), np.sum((a @ mean - b) ** 2) / 2


def test_a_linear_window_is_the_kalman_filter_and_the_batch_solution():
    window, (means, covs) = run(READINGS)
    filtered, (mean, cov, cost) = ji.filter(model(), READINGS), batch(25)
    assert window.success
    np.testing.assert_allclose(means, filtered.mean, rtol=0, atol=1e-9)
    np.testing.assert_allclose(covs, filtered.cov, rtol=0, atol=1e-9)
    np.testing.assert_allclose(window.get("x", [22, 23, 24]), mean[22:], rtol=0, atol=1e-9)
    order = [48, 49, 44, 45, 48, 49]
    np.testing.assert_allclose(window.covariance({"x": [24, 22, 24]}), cov[np.ix_(order, order)], atol=1e-9)
    np.testing.assert_allclose(window.cost(), cost, rtol=1e-9)


def test_any_variables_may_leave_even_before_a_solve():
    window = filled(4).marginalize({"x": [2, 0]})
    assert window.has("x", [0, 1, 2, 3]).tolist() == [False, True, False, True]
    window = window.add({"x": (4, np.zeros(2))}, factors(4, READINGS[4])).solve()
    mean, _, cost = batch(5)
    np.testing.assert_allclose(window.get("x", [1, 3, 4]), mean[[1, 3, 4]], rtol=0, atol=1e-9)
    np.testing.assert_allclose(window.cost(), cost, rtol=1e-9)


def test_the_oldest_is_the_first_that_was_added_whatever_its_id():
    window = empty().add({"x": ([7, 3, 5], np.zeros((3, 2)))})
    assert window.slide("x").has("x", [7, 3, 5]).all()
    window = window.marginalize({"x": [7, 7]}).add({"x": ([1, 9, 0], np.ones((3, 2)), [True, False, True])})
    assert window.slide("x").has("x", [3, 5, 1, 0, 9]).tolist() == [False, True, True, True, False]


def test_a_discarded_factor_has_no_effect():
    window = filled(3).add(factors={"readings": factors(1, np.array([50.0]))["readings"]}).solve()
    errors = np.abs(window.errors()["readings"][:, 0])
    assert window.factor_ids("readings")[0][errors.argmax()] == 1
    window = window.discard({"readings": errors == errors.max()}).solve()
    np.testing.assert_allclose(window.get("x", [0, 1, 2]), batch(3)[0], rtol=0, atol=1e-9)


def test_first_and_second_derivatives_are_those_of_the_kalman_filter():
    def bent(function):
        def loss(p):
            means, covs = function(p[0], F + p[1] * np.eye(2))
            return jnp.sum(means**2) + jnp.sum(covs)

        return jax.jit(lambda p: jax.jvp(jax.grad(loss), (p,), (jnp.array([1.0, 0.3]),)))(
            jnp.array([0.5, 0.0])
        )

    def by_filter(*parameters):
        filtered = ji.filter(model(*parameters), READINGS[:8])
        return filtered.mean, filtered.cov

    ours = bent(lambda *parameters: run(READINGS[:8], *parameters)[1])
    np.testing.assert_allclose(ours, bent(by_filter), rtol=1e-8)


STATE, NOTHING = np.zeros(2), np.full(1, np.nan)
REFUSALS = {
    "variables": (4, 4, 3, READINGS[0], STATE, ji.Status.WINDOW_FULL, "window is full.*capacity of 4"),
    "gone": (3, 3, 9, READINGS[0], STATE, ji.Status.UNKNOWN_VARIABLE, "marginalised, or never added"),
    "negative": (3, -1, 2, READINGS[0], STATE, ji.Status.INVALID_ID, "out of range"),
    "negative factor": (3, 3, -1, READINGS[0], STATE, ji.Status.UNKNOWN_VARIABLE, "never added"),
    "twice": (3, 1, 2, READINGS[0], STATE, ji.Status.INVALID_ID, "id twice, or one that is in the window"),
    "data": (3, 3, 3, NOTHING, STATE, ji.Status.INVALID_VALUES, "data or args of factors..readings"),
    "start": (3, 3, 3, READINGS[0], STATE + NOTHING, ji.Status.INVALID_VALUES, "holds NaN"),
}


@jax.jit
def add(window, new, t, reading, state):
    return window.add({"x": (new, state)}, factors(t, reading))


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refused_addition_changes_nothing(case):
    count, new, t, reading, state, status, message = REFUSALS[case]
    window = filled(count)
    with pytest.raises(ValueError, match=message):
        window.add({"x": (new, state)}, factors(t, reading))
    after = add(window, new, t, reading, state)
    jax.tree.map(np.testing.assert_array_equal, after.contents, window.contents)
    assert after.status == after.solve().status == status and after.cleared().success


def test_other_refusals():
    window = filled(4).slide("x")
    reading = {"readings": factors(1, READINGS[0])["readings"]}
    for call, message in [
        (lambda: window.add(factors=reading).add(factors=reading), "window is full: factors"),
        (lambda: window.add(factors={"moves": factors(1, READINGS[0])["moves"]}), "marginalised"),
        (lambda: window.marginalize({"x": [0, 1]}), "marginalised"),
        (lambda: window.get("x", 0), "marginalised"),
        (lambda: window.add({"x": (2**31, STATE)}), "out of range"),
        (lambda: window.add({"y": (0, STATE)}), "made with only"),
        (lambda: window.add({"x": (5, np.zeros(3))}), r"expected \(1, 2\)"),
        (lambda: window.add(factors={"start": reading["readings"]}), "another residual"),
        (lambda: window.add(factors={"readings": factors(1, READINGS[0], -1.0)["readings"]}), "deviation"),
        (
            lambda: window.add(factors={"start": ji.graph.prior("x", 1, MEAN[None], loss=ji.Huber(1.0))}),
            "loss",
        ),
        (lambda: Window.empty({"x": (STATE, 3000)}, {"readings": (reading["readings"], 1)}), "limit of 5000"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    after, absent = jax.jit(lambda ids: (window.marginalize({"x": ids}), window.get("x", ids)))(np.arange(2))
    jax.tree.map(np.testing.assert_array_equal, after.contents, window.contents)
    assert after.status == ji.Status.UNKNOWN_VARIABLE and np.isnan(absent).tolist() == [[1, 1], [0, 0]]


@pytest.mark.parametrize("links", [[(0, 1)], [(0, j) for j in range(1, 12)], [(0, 1)] * 12])
def test_a_wide_window_is_exact_however_much_leaves(links):
    """Few factors on few coordinates are folded in narrower arrays."""
    rng = np.random.default_rng(0)
    ends = np.array([*links, *((j, j + 1) for j in range(1, 11)), *[(5, 9)] * (12 - len(links))])
    graph = {
        "links": ji.graph.between("x", *ends.T, rng.normal(size=(22, 3))),
        "anchors": ji.graph.prior("x", [0, 1, 7], rng.normal(size=(3, 3))),
    }
    window = Window.empty({"x": (np.zeros(3), 12)}, {name: (own, own.size) for name, own in graph.items()})
    window = window.add({"x": (np.arange(12), rng.normal(size=(12, 3)))}, graph)
    rows = np.concatenate([np.eye(12)[ends[:, 1]] - np.eye(12)[ends[:, 0]], np.eye(12)[[0, 1, 7]]])
    mean, squares, *_ = np.linalg.lstsq(rows, np.concatenate([own.data for own in graph.values()]))
    window = window.marginalize({"x": 0}).marginalize({"x": 3}).solve()
    np.testing.assert_allclose(window.get("x", [1, 2, 11]), mean[[1, 2, 11]], rtol=0, atol=1e-9)
    np.testing.assert_allclose(window.cost(), squares.sum() / 2, rtol=1e-9)
