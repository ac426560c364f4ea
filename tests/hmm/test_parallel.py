"""Inference that is parallel in time, on the hard cases and against references in logarithms.

All short cases are padded to one shape, to share their programs. They span several blocks.
"""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxinf as ji
from tests.hmm.reference import (
    LEFT_TO_RIGHT,
    dense_of,
    from_table,
    in_logs,
    path_log_probability,
    random_band,
    random_distributions,
    unit_normal,
)

STEPS, STATES = 11, 3
PARALLEL = ji.Parallel(block=6)
RARE = [[1 - 1e-9, 1e-9], [1e-9, 1 - 1e-9]]


def normal_table(means, ys):
    return -0.5 * (np.subtract.outer(ys, means) ** 2 + np.log(2 * np.pi))


def padded(initial, transition, log):
    """The same chain with a state that nothing enters, if it has only two, and missing steps after it."""
    spare, matrix = STATES - len(initial), np.eye(STATES, dtype=np.float32)
    matrix[: len(initial), : len(initial)] = transition
    log = np.pad(np.float32(log), [(0, 0), (0, spare)])
    model = from_table(np.pad(np.float32(initial), (0, spare)), matrix)
    return model, np.pad(log, [(0, STEPS - len(log)), (0, 0)], constant_values=np.nan)


@pytest.mark.parametrize(
    ("initial", "transition", "means", "ys", "expected", "path"),
    [
        ([0.5, 0.5], RARE, [0, 10], [0, 0, 0, 10, 10], -26.0111056865, [0, 0, 0, 1, 1]),
        ([1, 0, 0], LEFT_TO_RIGHT, [0, 20, 40], [40, 0, 20, 40], -808.3862848345, [0, 0, 1, 2]),
        ([0.5, 0.5], np.eye(2), [0, 10], [0, 0, 0, 10, 10], -105.2878398466, [0] * 5),
        ([1, 0], [[0.99, 0.01], [0, 1]], [0, 10], [0, 10, 10, 0, 0, 0, 0], -106.4928717476, [0] * 7),
    ],
    ids=["h1", "h2", "h3", "h4"],
)
def test_the_cases_with_a_certain_path(initial, transition, means, ys, expected, path):
    model, log = padded(initial, transition, normal_table(means, ys))
    posterior, visits = ji.smooth(model, log, method=PARALLEL, pairwise=True), np.eye(STATES)[path]
    assert_allclose(
        [posterior.log_likelihood, ji.log_likelihood(model, log, method=PARALLEL)], expected, 1e-6
    )
    assert_allclose(posterior.probs[: len(ys)], visits, atol=1e-5)
    assert_allclose(posterior.transition_counts, visits[:-1].T @ visits[1:], atol=1e-5)
    assert_array_equal(ji.decode(model, log, method=PARALLEL).states[: len(ys)], path)


@pytest.mark.parametrize(("zeros", "smallest"), [(0, 1), (0, 1e-11), (0.5, 1e-30)])
def test_random_chains_with_gaps(zeros, smallest):
    rng = np.random.default_rng(0)
    for spread in np.geomspace(0.1, 100, 12):
        initial, matrix = (random_distributions(rng, (STATES,) * n, zeros, smallest) for n in (1, 2))
        model, log = padded(initial, matrix, spread * rng.normal(size=(STEPS, STATES)))
        log[rng.integers(STEPS - 1)] = np.nan
        value, probs, counts, best = in_logs(model.initial, model.transition, np.nan_to_num(log))
        posterior = ji.smooth(model, log, method=PARALLEL, pairwise=True)
        assert_allclose(
            [posterior.log_likelihood, ji.log_likelihood(model, log, method=PARALLEL)], value, 1e-5, 1e-5
        )
        assert_allclose(posterior.probs, probs, atol=1e-4)
        assert_allclose([posterior.transition_counts, posterior.pairwise.sum(0)], [counts] * 2, atol=1e-4)
        path = ji.decode(model, log, method=PARALLEL).states
        assert_allclose(path_log_probability(model.initial, model.transition, log, path), best, 1e-6, 1e-6)


def test_a_path_holds_together_where_all_are_equally_good():
    model, log = padded(np.full(3, 1 / 3), (1 - np.eye(3)) / 2, np.zeros((STEPS, 3)))
    assert_array_equal(ji.decode(model, log, method=PARALLEL).states, np.arange(STEPS) % 2)


def test_h5_the_score_at_structural_zeros():
    model, log = padded([1, 0, 0], LEFT_TO_RIGHT, normal_table([0, 1, 2], [0, 0.5, 1.5, 2]))
    gradient = jax.grad(ji.log_likelihood)(model, log, method=PARALLEL)
    assert_allclose(gradient.transition[0], [1.2497282288, 7.9906150810, 8.6690694468], 1e-5)


def test_derivatives_of_probabilities_with_a_state_that_cannot_emit():
    rng = np.random.default_rng(0)
    model, log = padded([0.4, 0.6, 0], random_distributions(rng, (3, 3)), rng.normal(size=(STEPS, 3)))
    log[4, 1] = -np.inf

    def last_probability(matrix, log):
        return ji.filter(from_table(model.initial, matrix), log, method=PARALLEL).probs[-1, 0]

    def by_products(matrix, log):
        joint = model.initial * jax.numpy.exp(log[0])
        for row in log[1:]:
            joint = joint @ matrix * jax.numpy.exp(row)
        return joint[0] / joint.sum()

    found, expected = (
        jax.jit(jax.grad(f, (0, 1)))(model.transition, log) for f in (last_probability, by_products)
    )
    for own, right in zip(found, expected, strict=True):
        assert_allclose(own, right, atol=1e-6)


def test_h6_a_step_of_em():
    start = unit_normal([1, 0, 0], LEFT_TO_RIGHT, [0, 1, 2], np.float32)
    start = ji.HMM(
        start.initial,
        ji.Banded.left_to_right(3, np.diag(LEFT_TO_RIGHT)[:, None] * [1, -1] + [0, 1]),
        start.emission,
    )
    method = ji.EM(1, accelerate=False)
    fit = ji.fit(start, [0, 0.5, 1.5, 2], free="transition", method=method, inference=PARALLEL)
    assert_allclose(
        fit.model.transition.probs, [[0.5846478413, 0.4153521587], [0.8481454357, 0.1518545643], [1, 0]], 1e-5
    )


@pytest.mark.parametrize("transition", [np.eye(3), np.full((3, 3), 1 / 3)])
def test_h7_impossible_data_at_any_step(transition):
    for t in range(STEPS):
        model, log = padded([1, 0, 0], transition, np.zeros((STEPS, 3)))
        log[t, : 3 if transition.all() else 1] = -np.inf
        posterior, best = (
            ji.smooth(model, log, method=PARALLEL, pairwise=True),
            ji.decode(model, log, method=PARALLEL),
        )
        values = (
            ji.log_likelihood(model, log, method=PARALLEL),
            posterior.log_likelihood,
            best.log_probability,
        )
        assert_array_equal(values, -np.inf)
        assert_array_equal([posterior.status, best.status], ji.Status.IMPOSSIBLE_OBSERVATIONS)
        assert np.isnan(posterior.probs).all() and (best.states == -1).all()


def test_h8_a_long_float32_sum():
    log = np.full((10**6, 2), -1.1, np.float32)
    model = from_table([0.5, 0.5], [[0.75, 0.25], [0.25, 0.75]])
    assert_allclose(ji.log_likelihood(model, log, method=ji.Parallel()), -1_100_000, 1e-6)


def test_h9_long_float32_viterbi_behind_a_state_that_cannot_be_reached():
    path = np.arange(10**5) % 2
    log = np.where(path[:, None] == np.arange(3), -99.75, [-100, -100, 1000.3]).astype(np.float32)
    model = from_table([0.5, 0.5, 0], [[0.5, 0.5, 0], [0.5, 0.5, 0], [0, 0, 1]])
    assert_array_equal(ji.decode(model, log, method=ji.Parallel()).states, path)


def test_states_keep_their_digits_behind_one_that_cannot_be_reached():
    # Within a block, they fall further behind it than a float32 counts whole numbers.
    log = np.tile(np.float32([[0, -1, 1e5], [-1, 0, 1e5]]), (2000, 1))
    model = from_table([0.3, 0.7, 0], ji.Banded(np.ones((3, 1), np.float32)))
    assert_allclose(ji.filter(model, log, method=ji.Parallel()).probs[1::2, 0], 0.3, atol=5e-3)


def test_a_batch_of_bands_that_vary():
    rng = np.random.default_rng(0)
    bands = np.float32([random_band(rng, 4, 3, 1, zeros=0.2) for _ in range(STEPS - 1)])
    model = from_table(np.full(4, 0.25), ji.TimeVarying(ji.Banded(bands, 1)))
    logs = np.float32(rng.normal(size=(2, STEPS, 4)))
    found = jax.vmap(lambda log: ji.filter(model, log, method=PARALLEL))(logs)
    for log, probs in zip(logs, found.probs, strict=True):
        joint = model.initial * np.exp(log[0])
        for matrix, row in zip(dense_of(bands, 1), log[1:], strict=True):
            joint = joint @ matrix * np.exp(row)
        assert_allclose(probs[-1], joint / joint.sum(), atol=1e-6)


def test_other_models_and_verbs_refuse_the_methods():
    model, log = padded([0.5, 0.5], RARE, np.zeros((3, 2)))
    with pytest.raises(ValueError, match="block is 0"):
        ji.filter(model, log, method=ji.Parallel(0))
    with pytest.raises(ValueError, match="method is 'parallel'"):
        ji.hmm.filter(model, log, method="parallel")
    with pytest.raises(ValueError, match="lag"):
        ji.smooth(model, log, lag=1, method=PARALLEL)
    with pytest.raises(ValueError, match="takes an HMM or a LinearGaussianSSM, not a MarkovChain"):
        ji.log_likelihood(ji.MarkovChain([0.5, 0.5], RARE), [0, 1], method=ji.Sequential())
