"""Every schedule compiles and gives the answer of the plain scan, which is what accelerators run."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxinf as ji
from jaxinf._core.sweep import Schedule
from jaxinf.kalman import schedule
from jaxinf.kalman.model import Problem
from tests.kalman.reference import assert_matches, build, driven_model, random_model, textbook, with_gaps


def plain(task, problem):
    return schedule._finished(task, schedule._alone(task, Schedule(), problem))


def assert_same_as_plain(function, *arguments):
    """`function` builds a program from a way to run a task. The reference needs no optimising."""
    actual = jax.jit(function(schedule.run))(*arguments)
    expected = jax.jit(function(plain), compiler_options={"xla_backend_optimization_level": 0})(*arguments)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, e, rtol=0, atol=1e-9 * max(1, np.abs(e).max(initial=0)), equal_nan=False)


@pytest.mark.parametrize("task", ["smooth", "score"])
@pytest.mark.parametrize(
    ("n", "m", "k", "steps"),
    [
        pytest.param(12, 12, 30, 5000, marks=pytest.mark.optimized),
        (1, 12, 1, 1),
        (2, 70, 70, 90),
        (70, 1, 2, 33),
    ],
)
def test_one_series_at_the_edges_of_the_sizes(task, n, m, k, steps, x64):
    rng = np.random.default_rng(0)
    model, stable = driven_model(rng, n, m, k, steps, ("bias",)), random_model(rng, n, m).transition.matrix
    transition = ji.LinearGaussian(stable, *list(vars(model.transition).values())[1:])
    model = ji.LinearGaussianSSM(model.initial, transition, model.emission)
    problem = Problem(model, rng.normal(size=(steps, m)), rng.normal(size=(steps, k)))
    assert_same_as_plain(lambda run: functools.partial(run, task), problem)


@pytest.mark.parametrize("task", ["filter", "score"])
@pytest.mark.parametrize(
    ("n", "m", "series"), [pytest.param(12, 12, 40, marks=pytest.mark.optimized), (2, 1, 5000), (20, 14, 3)]
)
def test_a_batch_that_shares_its_covariances(task, n, m, series, x64):
    rng = np.random.default_rng(0)
    model, ys = random_model(rng, n, m), with_gaps(rng, rng.normal(size=(40, m)), 0.02)

    def member(function, mean, gain, inputs):
        sensors = ji.LinearGaussian(model.emission.matrix, model.emission.cov, None, gain)
        own = ji.LinearGaussianSSM(ji.Gaussian(mean, model.initial.cov), model.transition, sensors)
        return function(task, Problem(own, ys, inputs))

    batch = [rng.normal(size=(series, *shape)) for shape in ((n,), (m, 2), (40, 2))]
    assert_same_as_plain(lambda run: jax.vmap(functools.partial(member, run)), *batch)


def test_nested_batches(x64):
    rng = np.random.default_rng(0)
    base, ys = random_model(rng, 2, 1), rng.normal(size=(3, 30, 1))

    def with_noise(variance):
        return ji.LinearGaussianSSM(
            base.initial, base.transition, ji.LinearGaussian(base.emission.matrix, variance)
        )

    def value(variance, ys):
        return ji.log_likelihood(with_noise(variance), ys)

    variances = np.array([0.5, 2]).reshape(2, 1, 1)
    expected = np.array([[textbook(with_noise(v), y)[0]["log_likelihood"] for y in ys] for v in variances])
    assert_allclose(jax.vmap(jax.vmap(value, (None, 0)), (0, None))(variances, ys), expected, rtol=1e-10)
    assert_allclose(jax.vmap(jax.vmap(value, (0, None)), (None, 0))(variances, ys), expected.T, rtol=1e-10)


def test_a_cycle_is_not_taken_for_a_fixed_point(x64):
    # Two unseen coordinates swap at every step, so the covariance returns at the end of every block.
    model = build(
        np.zeros(3), np.diag([1, 2, 3]), [[0.5, 0, 0], [0, 0, 1], [0, 1, 0]], np.diag([1, 0, 0]), [1, 0, 0], 1
    )
    ys = np.random.default_rng(0).normal(size=(400, 1))
    assert_matches(ji.filter(model, ys), textbook(model, ys)[0], 1e-10)


@pytest.mark.parametrize("n", [4, 30])
def test_the_likelihood_stores_nothing_for_the_state(n):
    model = random_model(np.random.default_rng(0), n, 1)

    def scratch_bytes(steps):
        compiled = jax.jit(ji.log_likelihood).lower(model, np.zeros(steps, np.float32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch_bytes(200_000) - scratch_bytes(100_000) <= 100_000 * 4


@pytest.mark.optimized
def test_a_batch_so_large_that_xla_would_share_its_steps_among_threads():
    step = ji.LinearGaussian(np.eye(2), np.eye(2))
    model = ji.LinearGaussianSSM(ji.Gaussian(np.zeros(2), np.eye(2)), step, step)
    ys = np.random.default_rng(0).normal(size=(100_000, 2, 2))
    means = jax.vmap(lambda y: ji.filter(model, y).mean[-1])(ys)
    np.testing.assert_allclose(means, 0.2 * ys[:, 0] + 0.6 * ys[:, 1], atol=1e-5)
