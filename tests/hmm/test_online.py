"""Online filtering and fixed lags, against sums over paths and the batch filter."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxinf as ji
from tests.hmm.reference import (
    BAND,
    LEFT_TO_RIGHT,
    enumerated,
    from_table,
    polynomial,
    random_distributions,
    unit_normal,
)

STEPS, LAG = 5, 2


@partial(jax.jit, static_argnames="lag")
def beliefs(model, ys, lag=0):
    """The belief after each update, stacked. A `TimeVarying` hands each move its own model."""
    is_varying = isinstance(model.transition, ji.TimeVarying)

    def model_at(t):
        return ji.HMM(model.initial, model.transition.values[t], model.emission) if is_varying else model

    def step(belief, row):
        belief = ji.update(model_at(row[0]), belief, row[1])
        return ji.predict(model_at(row[0]), belief), belief

    return jax.lax.scan(step, ji.begin(model_at(0), lag=lag), (jnp.arange(len(ys)), ys))[1]


def test_online_and_fixed_lag_match_enumeration_as_the_transition_changes():
    rng = np.random.default_rng(0)
    for zeros, smallest, spread in [(0, 1, 1), (0, 1, 100), (0.3, 1, 1), (0, 1e-30, 50), (0.3, 1e-9, 200)]:
        initial = np.float32(random_distributions(rng, (3,), zeros))
        matrices = np.float32(random_distributions(rng, (STEPS - 1, 3, 3), zeros, smallest))
        log = np.float32(spread * rng.normal(size=(STEPS, 3)))
        log[rng.integers(STEPS)] = np.nan
        model = from_table(initial, ji.TimeVarying(matrices))
        online, lagged = beliefs(model, log, LAG), ji.smooth(model, log, lag=LAG)
        prefixes = [enumerated(initial, matrices[:t], log[: t + 1]) for t in range(STEPS)]
        for t, exact in enumerate(prefixes):
            assert_allclose(online.log_likelihood[t], exact.log_likelihood, rtol=1e-5, atol=1e-5)
            assert_allclose(online.probs[t], exact.probs[t], atol=1e-4)
            assert_allclose(online.lagged_probs[t], exact.probs[np.arange(t - LAG, t).clip(0)], atol=1e-4)
            assert_allclose(lagged.probs[t], prefixes[min(t + LAG, STEPS - 1)].probs[t], atol=1e-4)
        assert_allclose(lagged.log_likelihood, prefixes[-1].log_likelihood, rtol=1e-5)


def test_the_shortest_and_longest_lags_are_the_filter_and_the_smoother():
    model, log = from_table([0.2, 0.8], [[0.9, 0.1], [0.3, 0.7]]), np.log([[1, 2], [3, 1], [1, 5]])
    for lag, steps in (0, 1), (10**9, 3):
        exact = enumerated(model.initial, model.transition, log[:steps])
        assert_allclose(ji.smooth(model, log, lag=lag).probs[0], exact.probs[0], rtol=1e-5)


@pytest.mark.parametrize(
    ("initial", "transition", "means", "ys", "expected", "last"),
    [
        ([1, 0, 0], ji.Banded(BAND), [0, 20, 40], [40, 0, 20, 40], -808.3862848345, 2),
        ([0.5, 0.5], np.eye(2), [0, 10], [0, 0, 0, 10, 10], -105.2878398466, 0),
        ([1, 0], [[0.99, 0.01], [0, 1]], [0, 10], [0, 10, 10, 0, 0, 0, 0], -106.4928717476, 0),
    ],
    ids=["h2", "h3", "h4"],
)
def test_plain_calls_lose_no_state_in_float32(initial, transition, means, ys, expected, last):
    model = ji.HMM(initial, transition, ji.emissions.Normal(means, np.ones(len(means))))
    belief = ji.update(model, ji.begin(model), ys[0])
    for y in ys[1:]:
        belief = ji.update(model, ji.predict(model, belief), y)
    assert_allclose(belief.log_likelihood, expected, rtol=1e-6)
    assert_allclose(belief.probs, np.eye(len(means))[last], atol=1e-6)


@pytest.mark.optimized
def test_a_long_float32_run_keeps_the_digits_of_the_sum_and_of_a_state_far_behind():
    log = np.repeat(np.float32([[0, -5.25], [-5.25, 0]]), 4000, axis=0) - np.float32(1.125)
    online = beliefs(from_table(np.float32([0.3, 0.7]), np.eye(2, dtype=np.float32)), log)
    assert_allclose(online.probs[-1], [0.3, 0.7], atol=1e-4)
    assert_allclose(online.log_likelihood[-1], -30_000, rtol=1e-6)


def test_derivatives_at_zeros_survive_underflow_in_float32():
    # In the second model state 0 falls 170 nats behind, yet the last step would fit it, by way of a zero.
    ys = np.float32([0, 7, 14, 14, 6])

    def ours(model):
        online = beliefs(model, ys, LAG)
        last = online.log_likelihood[-1], online.probs[-1], online.lagged_probs[-1]
        return *last, ji.smooth(model, ys, lag=LAG).probs[1]

    def reference(model):
        means, variances = model.emission.means[None], model.emission.variances[None]
        weights = jax.scipy.stats.norm.pdf(np.float64(ys)[:, None], means, jnp.sqrt(variances))
        value, probs, _ = polynomial(model.initial, model.transition, weights)
        return value, probs[-1], probs[-3:-1], polynomial(model.initial, model.transition, weights[:4])[1][1]

    ours, reference = jax.jit(jax.jacrev(ours)), jax.jit(jax.jacrev(reference))
    for transition, variances in (np.full((3, 3), 1 / 3), [30, 40, 50]), (LEFT_TO_RIGHT, [0.6, 1, 9]):
        fields = [np.float32(x) for x in ([1, 0, 0], transition, [0, 7, 14], variances)]
        model = ji.HMM(*fields[:2], ji.emissions.Normal(*fields[2:]))
        found = jax.tree.leaves(ours(model))
        with jax.enable_x64(True):
            expected = jax.tree.leaves(reference(jax.tree.map(np.float64, model)))
        for one, other in zip(found, expected, strict=True):
            assert_allclose(one, other, rtol=1e-4, atol=1e-4)


def test_gradients_equal_the_batch_through_gaps_and_vanish_after_a_failure(x64):
    emission = ji.emissions.Categorical(np.array([[0.7, 0.3, 0], [0.2, 0.4, 0.4], [0, 0.1, 0.9]]))
    model = ji.HMM(np.array([1.0, 0, 0]), np.array(LEFT_TO_RIGHT), emission)
    batch = np.array([[0, np.nan, 2, np.nan], [2, 0, 1, 1], [0, 7, 1, 1]])

    def last(model, ys):
        belief = jax.tree.map(lambda leaf: leaf[-1], beliefs(model, ys))
        return belief.log_likelihood, belief

    gradients, belief = jax.jit(jax.vmap(jax.grad(last, has_aux=True), (None, 0)))(model, batch)
    assert_array_equal(belief.status, [0, ji.Status.IMPOSSIBLE_OBSERVATIONS, ji.Status.INVALID_OBSERVATIONS])
    assert_array_equal(belief.log_likelihood[1:], [-np.inf, np.nan])
    assert np.isnan(belief.probs[1:]).all()
    expected = jax.grad(ji.log_likelihood)(model, batch[0])
    for found, exact in zip(jax.tree.leaves(gradients), jax.tree.leaves(expected), strict=True):
        assert_allclose(found[0], exact, atol=1e-10)
        assert_array_equal(found[1:], 0)


def test_masks_and_bad_arguments():
    model = unit_normal([0.5, 0.5], np.eye(2), [0, 10], np.float32)
    belief = ji.begin(model)
    assert_array_equal(ji.update(model, belief, np.inf, mask=False).probs, belief.probs)
    varying, banded = (
        from_table([1, 0], x) for x in (ji.TimeVarying(np.eye(2)[None]), ji.Banded([[1], [1]]))
    )
    for call, message in [
        (lambda: ji.update(model, belief, np.inf), "infinite value"),
        (lambda: ji.update(model, belief, [1.0, 2.0]), r"observation has shape \(2,\)"),
        (lambda: ji.update(model, belief, 1.0, mask=1), "mask has dtype"),
        (lambda: ji.update(model, [0.5, 0.5], 1.0), "belief is a list"),
        (lambda: ji.predict(from_table([1, 0], np.ones((2, 2))), belief), "does not sum to one"),
        (lambda: ji.predict(from_table([1], [[1]]), belief), "there are 2 states"),
        (lambda: ji.predict(banded, ji.begin(model, lag=1)), "differs in form"),
        (lambda: ji.begin(varying), "give each predict a model"),
        (lambda: ji.begin(model, lag=-1), "lag is -1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
