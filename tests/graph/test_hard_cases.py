"""Graphs that rounding or slow steps make hard. All the rings share one compiled program."""

import jax
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxinf as ji
from jaxinf.lie import SE2, SE3

POSES = 40
FIRST, SECOND = np.r_[0:POSES, 0:POSES:4], np.r_[1:POSES, 0, (np.arange(0, POSES, 4) + 7) % POSES]


def relative(a, b):
    offset = (b[:, :2] - a[:, :2]) @ [1, 1j] * np.exp(-1j * a[:, 2])
    return np.column_stack([offset.real, offset.imag, np.angle(np.exp(1j * (b[:, 2] - a[:, 2])))])


class Ring:
    """A loop of poses with a prior on the first."""

    def __init__(self, noise=0.05, anchor=10.0, link=20.0, seed=0, offset=0.0):
        rng, angles = np.random.default_rng(seed), np.linspace(0, 2 * np.pi, POSES, endpoint=False)
        truth = np.column_stack([6 * np.cos(angles), 6 * np.sin(angles), angles + 1.5])
        self.moves = relative(truth[FIRST], truth[SECOND]) + noise * rng.normal(size=(len(FIRST), 3))
        self.start = np.vstack([truth[:1], truth[1:] + 0.3 * rng.normal(size=(POSES - 1, 3))])
        self.start[:, :2] += offset
        self.roots, self.anchor = np.where(np.arange(len(FIRST)) == 10, link, 20.0)[:, None], anchor

    def graph(self):
        edges = ji.graph.between("x", FIRST, SECOND, SE2(self.moves), error="g2o", weights=self.roots**2)
        prior = ji.graph.prior("x", 0, SE2(self.start[:1]), weights=self.anchor**2)
        return ji.graph.Graph([edges, prior])

    def solve(self, start=None):
        return ji.solve(self.graph(), {"x": SE2(self.start) if start is None else start})

    def variances(self):
        """Of the headings at the start, from a QR factorisation of central differences."""

        def residual(poses):
            links = relative(self.moves, relative(poses[FIRST], poses[SECOND])) * self.roots
            return np.append(links, relative(self.start[:1], poses[:1]) * self.anchor)

        steps = 1e-5 * np.eye(3 * POSES).reshape(-1, POSES, 3)
        jacobian = np.array([residual(self.start + h) - residual(self.start - h) for h in steps]).T / 2e-5
        return np.sum(np.linalg.inv(np.linalg.qr(jacobian, mode="r")) ** 2, axis=1)[2::3]

    def distance_to_the_minimum(self, sol):
        """To where MINPACK goes on to. The prior only picks the gauge."""

        def residual(rest):
            poses = np.vstack([self.start[:1], rest.reshape(-1, 3)])
            return (relative(self.moves, relative(poses[FIRST], poses[SECOND])) * self.roots).ravel()

        found = np.asarray(sol.x["x"].parameters, np.float64)[1:].ravel()
        best = scipy.optimize.least_squares(residual, found, method="lm", xtol=1e-15, ftol=1e-15, gtol=1e-15)
        return np.abs(best.x - found).max()


def test_a_warm_start_follows_a_small_change_of_the_data(x64):
    ring = Ring()
    before = ring.solve().x["x"]
    ring.moves[5, 0] += 1e-4
    warm, cold = ring.solve(before), ring.solve()
    assert np.abs(cold.x["x"].parameters - before.parameters).max() > 1e-5
    assert_allclose(warm.x["x"].parameters, cold.x["x"].parameters, atol=1e-7, rtol=0)


@pytest.mark.parametrize("seed", range(4))
def test_slow_steps_under_large_residuals_go_on_to_the_minimum(x64, seed):
    ring = Ring(noise=1.0, seed=seed)
    sol = ring.solve()
    assert sol.success and ring.distance_to_the_minimum(sol) < 1e-4


def test_the_rounding_of_a_tight_prior_does_not_hide_the_other_errors(dtype):
    ring = Ring(anchor=10 / float(np.finfo(dtype).eps))
    sol = ring.solve()
    assert sol.success and ring.distance_to_the_minimum(sol) < (1e-6 if dtype == np.float64 else 1e-3)


def test_tight_priors_on_most_variables_do_not_hide_the_rest():
    links = ji.graph.between("x", [0, 1, 2, 3], [1, 2, 3, 4], np.ones(4))
    priors = ji.graph.prior("x", [0, 1, 2], [1.0, 2, 3], weights=ji.StandardDeviation(1e-9))
    sol = ji.solve(ji.graph.Graph([links, priors]), {"x": [1.0, 2, 3, 7, 9]})
    assert sol.success
    assert_allclose(sol.x["x"], [1, 2, 3, 4, 5], rtol=1e-5)


def test_a_link_too_stiff_for_float32_is_no_success():
    assert Ring(link=2e8).solve().status == ji.Status.STALLED


def test_a_stiff_link_does_not_slow_the_solve(dtype):
    sol = Ring(link=2e8 if dtype == np.float64 else 2e4).solve()
    # To the accuracy asked, a link that is 300 times stiffer than the rest is as good as rigid.
    assert sol.success and sol.iterations < 20
    assert Ring(link=6e3).distance_to_the_minimum(sol) < 2e-3


def test_float32_far_from_the_origin_is_no_success_but_an_exact_fit_is():
    assert Ring(offset=5e6).solve().status == ji.Status.TOO_COARSE
    assert Ring(offset=1e9).solve().status == ji.Status.TOO_COARSE
    assert Ring(offset=5e6, noise=0).solve().status == ji.Status.TOO_COARSE
    assert Ring(offset=1e3).solve().success and Ring(noise=0).solve().success
    assert Ring(noise=0, link=2e4).solve().success


def test_a_prior_tighter_than_the_rounding_of_a_spatial_pose():
    rng = np.random.default_rng(0)
    # The poses of a chain meet all their measurements, wherever the first is.
    turns = rng.normal(size=(5, 4))
    poses = np.column_stack([5 * rng.normal(size=(5, 3)), turns / np.linalg.norm(turns, axis=1)[:, None]])
    moves = jax.jit(lambda poses: poses[:-1].between(poses[1:]))(SE3(poses))
    links = ji.graph.between("x", np.r_[0:4], np.r_[1:5], moves, weights=ji.StandardDeviation(0.03))
    for deviation in 1e-8, 1e-12:
        prior = ji.graph.prior("x", 0, SE3(poses[:1]), weights=ji.StandardDeviation(deviation))
        sol = ji.solve(ji.graph.Graph([links, prior]), {"x": SE3(poses + 0.1 * rng.normal(size=(5, 7)))})
        assert sol.success
        assert_allclose(sol.x["x"].parameters[:, :3], poses[:, :3], atol=1e-4, rtol=0)


def test_float32_keeps_the_weak_direction_of_ill_conditioned_information():
    information = ji.Information(np.float32([[[2**19, 2**19], [2**19, 2**19 + 1]]]))
    graph = ji.graph.Graph([ji.graph.prior("x", 0, np.zeros((1, 2)), weights=information)])
    assert_allclose(graph.cost({"x": np.float32([[1, -1]])}), 0.5, rtol=0.15)


def test_a_traced_covariance_in_float32_is_right_or_nan():
    compiled = jax.jit(lambda graph, values: ji.graph.covariance(graph, values)["x"][:, 2, 2])

    def variances(ring):
        return compiled(ring.graph(), {"x": SE2(ring.start)})

    for ring in Ring(), Ring(link=2e4), Ring(anchor=0.1):
        assert_allclose(variances(ring), ring.variances(), rtol=1e-3)
    assert np.isnan(variances(Ring(link=2e8))).all() and np.isnan(variances(Ring(anchor=1e-5))).all()
    assert np.isposinf(variances(Ring(anchor=0.0))).all()


def test_the_variances_of_a_long_walk_in_float32():
    links = ji.graph.between("x", np.r_[0:2999], np.r_[1:3000], np.ones(2999, np.float32))
    graph = ji.graph.Graph([links], fixed={"x": [0]})
    variances = ji.graph.covariance(graph, {"x": np.zeros(3000, np.float32)})["x"]
    assert variances.dtype == np.float32
    assert_allclose(variances.ravel(), np.arange(3000), rtol=1e-6)


def test_an_almost_flat_valley_of_a_loss_does_not_use_up_the_iterations(x64):
    # Between the two marks the pulls of Huber's loss cancel, and only the weak prior has a say.
    marks = ji.graph.prior("x", [0, 0], [0.0, 1.0], loss=ji.Huber(1e-3))
    graph = ji.graph.Graph([marks, ji.graph.prior("x", 0, [0.5], weights=2e-7)])
    sol = ji.solve(graph, {"x": [0.3]})
    assert sol.success and sol.iterations < 100
    assert_allclose(sol.cost, 1e-3 - 1e-6, rtol=1e-5)


def walk(steps, anchor, start):
    links = ji.graph.between("x", np.r_[0:2999, 0:2999], np.r_[1:3000, 1:3000], steps.ravel())
    graph = ji.graph.Graph([links, ji.graph.prior("x", 0, np.zeros(1), weights=anchor)])
    return ji.solve(graph, {"x": start})


def test_a_weak_prior_is_followed_and_a_solution_at_zero_is_a_success(x64):
    steps = np.random.default_rng(0).normal(size=(2, 2999))
    sol = walk(steps, 1e-6, np.ones(3000))
    assert sol.success and sol.iterations <= 2
    assert_allclose(sol.x["x"], np.r_[0, steps.mean(axis=0).cumsum()], atol=1e-3)
    sol = walk(0 * steps, 1.0, np.r_[0, steps[0]])
    assert sol.success and np.abs(sol.x["x"]).max() < 1e-30


@pytest.mark.parametrize("deviation", [1e-4, 3e-5])
def test_a_soft_direction_is_not_taken_for_a_gauge_in_float32(deviation):
    links = ji.graph.between("x", [0, 1, 2], [1, 2, 3], np.zeros(3), weights=ji.StandardDeviation(deviation))
    readings = ji.graph.prior("x", [0, 1, 2, 3], [3.0, 5.0, 4.0, 8.0])
    solution = ji.solve(ji.graph.Graph([links, readings]), {"x": np.full(4, 4, np.float32)})
    assert solution.success
    assert_allclose(solution.x["x"], 5, rtol=1e-3)
