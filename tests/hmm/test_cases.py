"""Small inputs with known answers, each of which stands for a kind of fault."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxinf import emissions, hmm
from jaxinf._core.status import InferenceError, Status
from tests.hmm.reference import LEFT_TO_RIGHT, from_table, unit_normal


def assert_certain(model, ys, log_likelihood, path, tolerance):
    posterior, best = hmm.smooth(model, ys), hmm.decode(model, ys)
    values = hmm.log_likelihood(model, ys), hmm.filter(model, ys).log_likelihood, posterior.log_likelihood
    assert_allclose(values, log_likelihood, rtol=tolerance)
    assert_allclose(posterior.probs, np.eye(len(model.initial))[path], atol=tolerance)
    assert_array_equal(best.states, path)
    assert posterior.success and best.success
    return posterior


@pytest.mark.optimized
@pytest.mark.hard_case
def test_h1_a_rare_transition_is_kept(dtype, tolerance):
    model = unit_normal([0.5, 0.5], [[1 - 1e-9, 1e-9], [1e-9, 1 - 1e-9]], [0, 10], dtype)
    posterior = assert_certain(model, [0, 0, 0, 10, 10], -26.0111056865, [0, 0, 0, 1, 1], tolerance)
    assert_allclose(posterior.transition_counts, [[2, 1], [0, 1]], atol=tolerance)


def test_h1_at_every_rarity_the_counts_and_the_gradient_are_right(dtype, tolerance):
    for rare in np.geomspace(1e-3, 30 * float(np.finfo(dtype).tiny), 40):
        model = unit_normal([0.5, 0.5], [[1 - rare, rare], [rare, 1 - rare]], [0, 60], dtype)
        ys = [0, 0, 0, 60, 60]
        expected = np.log(0.5 * rare) + 3 * np.log1p(-rare) - 2.5 * np.log(2 * np.pi)
        posterior = assert_certain(model, ys, expected, [0, 0, 0, 1, 1], tolerance)
        assert_allclose(posterior.transition_counts, [[2, 1], [0, 1]], atol=tolerance)
        assert_allclose(jax.grad(hmm.log_likelihood)(model, ys).transition[0, 1], 1 / rare, rtol=tolerance)


@pytest.mark.hard_case
def test_h2_the_best_fitting_state_is_unreachable(dtype, tolerance):
    model = unit_normal([1, 0, 0], LEFT_TO_RIGHT, [0, 20, 40], dtype)
    assert_certain(model, [40, 0, 20, 40], -808.3862848345, [0, 0, 1, 2], tolerance)


def test_h2_at_the_start_of_a_chain_without_zero_transitions(dtype, tolerance):
    model = unit_normal([1, 0], np.full((2, 2), 0.5), [0, 60], dtype)
    expected = -1800 + 4 * np.log(0.5) - 2.5 * np.log(2 * np.pi)
    assert_certain(model, [60, 0, 60, 60, 0], expected, [0, 0, 1, 1, 0], tolerance)


@pytest.mark.hard_case
def test_h3_there_is_no_probability_floor(dtype, tolerance):
    model = unit_normal([0.5, 0.5], np.eye(2), [0, 10], dtype)
    posterior = assert_certain(model, [0, 0, 0, 10, 10], -105.2878398466, [0] * 5, tolerance)
    assert posterior.transition_counts[0, 1] == posterior.transition_counts[1, 0] == 0


@pytest.mark.optimized
@pytest.mark.hard_case
def test_h4_a_state_underflows_and_turns_out_right(dtype, tolerance):
    model = unit_normal([1, 0], [[0.99, 0.01], [0, 1]], [0, 10], dtype)
    assert_certain(model, [0, 10, 10, 0, 0, 0, 0], -106.4928717476, [0] * 7, tolerance)


@pytest.mark.optimized
def test_h4_a_state_returns_from_far_behind_with_all_its_digits(dtype, tolerance):
    log = np.repeat([[0, -5.25], [-5.25, 0]], 4000, axis=0).astype(dtype)
    posterior = hmm.smooth(from_table([0.3, 0.7], np.eye(2, dtype=dtype)), log)
    assert_allclose(posterior.probs, np.tile([0.3, 0.7], (8000, 1)), atol=tolerance)
    assert_allclose(posterior.log_likelihood, -21000, rtol=tolerance)


@pytest.mark.hard_case
def test_h5_derivatives_at_structural_zeros(dtype, tolerance):
    model, ys = unit_normal([1, 0, 0], LEFT_TO_RIGHT, [0, 1, 2], dtype), np.array([0, 0.5, 1.5, 2], dtype)
    for derivative in jax.grad, jax.jacfwd:
        gradient = derivative(hmm.log_likelihood)(model, ys)
        assert_allclose(gradient.transition[0], [1.2497282288, 7.9906150810, 8.6690694468], rtol=tolerance)
    assert_allclose(hmm.log_likelihood(model, ys), -5.6370792516, rtol=tolerance)

    def probability(log):
        return hmm.smooth(from_table(model.initial, model.transition), log).probs[2, 1]

    value, gradient = jax.value_and_grad(probability)(-0.5 * (ys[:, None] - model.emission.means) ** 2)
    assert_allclose(value, 0.6436381525, atol=tolerance)
    assert_allclose(gradient[1], [-0.0790503, 0.0790503, 0], atol=max(tolerance, 5e-8))  # seven digits given


@pytest.mark.parametrize(
    ("initial", "transition", "ys"),
    [
        ([1, 0], [[1, 0], [0, 1]], [0, 2, 1]),
        ([1, 0], [[1, 0], [0, 1]], [0, 1, 2]),
        ([1, 0], [[0.5, 0.5], [0.5, 0.5]], [2, 1, 1]),
        ([0.5, 0.5], [[0.5, 0.5], [0.5, 0.5]], [1, 3, 1]),
    ],
)
@pytest.mark.hard_case
def test_h7_impossible_data(dtype, initial, transition, ys):
    emission = emissions.Categorical(np.array([[0.5, 0.5, 0, 0], [0, 0.5, 0.5, 0]], dtype))
    model = hmm.HMM(initial, transition, emission)
    filtered, posterior, best = hmm.filter(model, ys), hmm.smooth(model, ys), hmm.decode(model, ys)
    values = hmm.log_likelihood(model, ys), filtered.log_likelihood, posterior.log_likelihood
    assert_array_equal([*values, best.log_probability], -np.inf)
    assert_array_equal([filtered.status, posterior.status, best.status], Status.IMPOSSIBLE_OBSERVATIONS)
    assert np.isnan(filtered.probs).all() and np.isnan(posterior.probs).all()
    assert np.isnan(posterior.transition_counts).all()
    assert_array_equal(best.states, -1)
    with pytest.raises(InferenceError, match="probability zero"):
        posterior.raise_if_failed()


@pytest.mark.optimized
@pytest.mark.parametrize("transition", [[[0.75, 0.25], [0.25, 0.75]], [[0.0, 1.0], [1.0, 0.0]]])
@pytest.mark.hard_case
def test_h8_long_float32_sums(transition):
    model, log = from_table([0.5, 0.5], transition), np.full((10**6, 2), -1.1, np.float32)
    posterior = hmm.smooth(model, log)
    values = hmm.log_likelihood(model, log), hmm.filter(model, log).log_likelihood, posterior.log_likelihood
    assert_allclose(values, -1_100_000, rtol=1e-6)
    assert_allclose(posterior.transition_counts, 0.5 * (10**6 - 1) * np.array(transition), rtol=1e-4)
    best = -1_100_000 + np.log(0.5) + (10**6 - 1) * np.log(np.max(transition))
    assert_allclose(hmm.decode(model, log).log_probability, best, rtol=1e-6)


@pytest.mark.optimized
def test_h8_long_float32_counts_of_uneven_terms():
    transition = np.array([[0.9, 0.1], [0.3, 0.7]])
    posterior = hmm.smooth(from_table([0.75, 0.25], transition), np.zeros((10**6, 2), np.float32))
    assert_allclose(posterior.transition_counts, (10**6 - 1) * transition * [[0.75], [0.25]], rtol=1e-4)


@pytest.mark.optimized
@pytest.mark.parametrize("states", [2, 12])
@pytest.mark.hard_case
def test_h9_long_float32_viterbi(states):
    path = np.arange(10**5) % states
    log = np.where(path[:, None] == np.arange(states), -99.75, -100).astype(np.float32)
    model = from_table(np.full(states, 1 / states), np.full((states, states), 1 / states))
    assert_array_equal(hmm.decode(model, log).states, path)


@pytest.mark.parametrize(("rates", "expected"), [([10, 30], -413.27542), ([10, 20, 30], -342.90781)])
def test_earthquake_likelihoods_at_the_start_values(dtype, shared_data, rates, expected):
    counts = np.loadtxt(shared_data / "series" / "earthquakes.csv", int, delimiter=",", skiprows=1)[:, 1]
    states = len(rates)
    transition = 0.1 + (1 - 0.1 * states) * np.eye(states)
    model = hmm.HMM(np.full(states, 1 / states), transition, emissions.Poisson(rates))
    assert_allclose(hmm.log_likelihood(model, counts), expected, atol=5e-6 if dtype == np.float64 else 5e-4)
