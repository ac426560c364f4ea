"""Banded and time-varying transitions, against sums over paths."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxinf as ji
from tests.hmm.reference import (
    BAND,
    dense_of,
    enumerated,
    from_table,
    in_logs,
    polynomial,
    random_band,
    random_distributions,
    unit_normal,
)

STEPS, STATES = 4, 3


def random_transition(form, rng, dtype, **rarity):
    """A transition, and its matrix for each move."""
    if form == "banded":
        probs = random_band(rng, STATES, 3, 1, **rarity).astype(dtype)
        return ji.Banded(probs, 1), dense_of(probs, 1)
    if form == "varying":
        matrices = random_distributions(rng, (STEPS - 1, STATES, STATES), **rarity).astype(dtype)
        return ji.TimeVarying(matrices), matrices
    probs = np.stack([random_band(rng, STATES, 2, 1, **rarity) for _ in range(STEPS - 1)]).astype(dtype)
    return ji.TimeVarying(ji.Banded(probs, 1)), dense_of(probs, 1)


@pytest.mark.parametrize(
    ("form", "dtype"),
    [("banded", "float32"), ("varying", "float32"), ("both", "float64")],
    indirect=["dtype"],
)
def test_every_verb_matches_enumeration(form, dtype, tolerance):
    rng = np.random.default_rng(0)
    as_dense = (lambda table: table) if form == "varying" else (lambda table: dense_of(table, 1))
    for zeros, smallest, spread in [(0, 1, 1), (0.3, 1, 1), (0, 1e-30, 50), (0.3, 1e-9, 200)] * 2:
        transition, matrices = random_transition(form, rng, dtype, zeros=zeros, smallest=smallest)
        initial = random_distributions(rng, (STATES,), zeros).astype(dtype)
        log = (spread * rng.normal(size=(STEPS, STATES))).astype(dtype)
        model, exact = from_table(initial, transition), enumerated(initial, matrices, log)
        posterior, best = ji.smooth(model, log, pairwise=True), ji.decode(model, log)
        assert_allclose(posterior.log_likelihood, exact.log_likelihood, rtol=tolerance)
        assert_allclose(ji.log_likelihood(model, log), exact.log_likelihood, rtol=tolerance)
        assert_allclose(posterior.probs, exact.probs, atol=tolerance)
        assert_allclose(as_dense(posterior.pairwise), exact.pairwise, atol=tolerance)
        assert_allclose(as_dense(posterior.transition_counts), exact.pairwise.sum(0), atol=tolerance)
        assert_allclose(best.log_probability, exact.best, rtol=tolerance)


@pytest.mark.optimized
def test_h2_and_h5_in_a_band():
    def model(means):
        dense = unit_normal([1, 0, 0], np.eye(3), means, np.float32)
        return ji.HMM(dense.initial, ji.Banded(np.float32(BAND)), dense.emission)

    posterior = ji.smooth(model([0, 20, 40]), [40, 0, 20, 40])
    assert_allclose(posterior.log_likelihood, -808.3862848345, rtol=1e-6)
    assert_allclose(posterior.transition_counts, [[1, 1, 0], [0, 1, 0], [0, 0, 0]], atol=1e-6)
    assert_array_equal(ji.decode(model([0, 20, 40]), [40, 0, 20, 40]).states, [0, 0, 1, 2])
    gradient = jax.grad(ji.log_likelihood)(model([0, 1, 2]), [0, 0.5, 1.5, 2]).transition.probs
    assert_allclose(gradient[0], [1.2497282288, 7.9906150810, 8.6690694468], rtol=1e-5)
    assert_array_equal([gradient[1, 2], gradient[2, 1], gradient[2, 2]], 0)


@pytest.mark.parametrize("form", ["banded", "varying"])
def test_derivatives_of_the_posterior_at_zeros(x64, form):
    rng = np.random.default_rng(1)
    initial, log = np.array([0.6, 0.4, 0]), rng.normal(size=(STEPS, STATES))
    as_dense = (lambda table: table) if form == "varying" else (lambda table: ji.Banded(table, 1).dense())
    wrapped = ji.TimeVarying if form == "varying" else lambda table: ji.Banded(table, 1)

    def ours(table):
        posterior = ji.smooth(from_table(initial, wrapped(table)), log)
        return posterior.log_likelihood, posterior.probs, as_dense(posterior.transition_counts)

    def reference(table):
        value, probs, pairwise = polynomial(jnp.asarray(initial), as_dense(table), jnp.exp(log))
        return value, probs, pairwise.sum(0)

    ours, reference = jax.jit(jax.jacrev(ours)), jax.jit(jax.jacrev(reference))
    for zeros in 0, 0.5:
        (table,) = jax.tree.leaves(random_transition(form, rng, np.float64, zeros=zeros)[0])
        for found, expected in zip(ours(table), reference(table), strict=True):
            assert_allclose(found, expected, rtol=1e-8, atol=1e-8)


def test_a_wide_band_on_a_long_series(x64):
    rng = np.random.default_rng(0)
    probs, log = random_band(rng, 40, 35, 7, zeros=0.2), 3 * rng.normal(size=(500, 40))
    model = from_table(np.eye(40)[0], ji.Banded(probs, 7))
    value, marginals, counts, _ = in_logs(model.initial, dense_of(probs, 7), log)
    posterior = ji.smooth(model, log)
    assert_allclose(posterior.log_likelihood, value, rtol=1e-10)
    assert_allclose(posterior.probs, marginals, atol=1e-9)
    assert_allclose(dense_of(posterior.transition_counts, 7), counts, atol=1e-8)
    assert_array_equal(model.transition.dense(), dense_of(probs, 7))


def test_a_streamed_likelihood_takes_each_move_from_its_own_block():
    # Each move is a permutation, and the evidence allows only the path that they make.
    shifts = np.random.default_rng(0).integers(STATES, size=12_000)
    path = np.append(0, shifts.cumsum() % STATES)
    matrices = np.stack([np.roll(np.eye(STATES), shift, 1) for shift in range(STATES)])[shifts]
    model = ji.HMM(np.eye(STATES)[0], ji.TimeVarying(matrices), ji.emissions.Categorical(np.eye(STATES)))
    assert ji.log_likelihood(model, path) == 0
    assert_array_equal(ji.sample(jax.random.key(0), model, len(path)).states, path)


def test_one_step_has_no_move():
    posterior = ji.smooth(from_table([0.25, 0.75], ji.TimeVarying(np.zeros((0, 2, 2)))), [[0.0, 0.0]])
    assert_allclose(posterior.probs, [[0.25, 0.75]], rtol=1e-6)
    assert_array_equal(posterior.transition_counts, np.zeros((2, 2)))


def test_samples_from_a_band_move_with_its_probabilities():
    probs = np.array([[0, 0.3, 0.7], [0.5, 0, 0.5], [0.2, 0.8, 0]])
    model = ji.HMM([0, 0, 1], ji.Banded(probs, 1), ji.emissions.Categorical(np.eye(3)))
    states = np.asarray(ji.sample(jax.random.key(0), model, 30_000).states)
    counts = np.histogram2d(states[:-1], states[1:], 3)[0]
    assert states[0] == 2 and not counts[dense_of(probs, 1) == 0].any()
    assert_allclose(counts / counts.sum(1, keepdims=True), dense_of(probs, 1), atol=0.025)


def test_a_band_makes_no_square_table():
    model = ji.HMM(
        np.eye(1, 1009)[0], ji.Banded.left_to_right(1009, [0.9, 0.1]), ji.emissions.LogLikelihoods()
    )

    def everything(model, log):
        return jax.grad(ji.log_likelihood)(model, log), ji.decode(model, log), ji.smooth(model, log)

    text = str(jax.make_jaxpr(everything)(model, np.zeros((5, 1009))))
    assert "1009,2" in text and "1009,1009" not in text


@pytest.mark.parametrize(
    ("transition", "message"),
    [
        (ji.Banded([[0.5, 0.5], [0.5, 0.5]]), r"past the last \(first at index \[1, 1\]\)"),
        (ji.Banded([[0.5, 0.4], [1.0, 0.0]]), "a row of transition.probs does not sum to one"),
        (ji.Banded([[1.0], [1.0]], lower=1), "transition.lower is 1"),
        (ji.Banded([[1.0]]), r"transition.probs has shape \(1, 1\).*expected \(2, 1\)"),
        (ji.TimeVarying(np.ones((2, 2, 2)) / 2), "2 values, but observations has 2 steps: expected 1"),
        (ji.TimeVarying(np.eye(2)), r"expected \(moves, states, states\)"),
        (np.ones((1, 2, 2)) / 2, "mark a transition that changes with time"),
    ],
)
def test_bad_transitions_are_named(transition, message):
    with pytest.raises(ValueError, match=message):
        ji.decode(from_table([0.5, 0.5], transition), np.zeros((2, 2)))
