"""Seeded random chains, against path enumeration and against a recursion in logarithms."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxinf import hmm
from jaxinf._core.status import Status
from tests.hmm.reference import enumerated, from_table, in_logs, path_log_probability, random_distributions


def extreme_chain(seed, states, steps, dtype):
    rng, tiny = np.random.default_rng(seed), float(np.finfo(dtype).tiny)
    smallest = rng.choice([1, tiny**0.3, tiny**0.9])
    initial = random_distributions(rng, (states,), 0.3, tiny**0.9)
    transition = random_distributions(rng, (states, states), rng.choice([0, 0, 0.5]), smallest)
    log = rng.normal(size=(steps, states)) * rng.choice([1, -0.3 * np.log(tiny), -2 * np.log(tiny)])
    log[rng.random(log.shape) < 0.1] = -np.inf
    log[:-1][rng.random(steps - 1) < 0.15] = np.nan
    return initial.astype(dtype), transition.astype(dtype), log.astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "states", "steps", "seeds"),
    [("float64", 3, 4, 120), ("float32", 3, 4, 120), ("float64", 1, 3, 10), ("float32", 3, 1, 10)],
    indirect=["dtype"],
)
def test_extreme_chains_match_enumeration(dtype, tolerance, states, steps, seeds):
    gradient_of = jax.jit(jax.grad(hmm.log_likelihood))
    for seed in range(seeds):
        initial, transition, log = extreme_chain(seed, states, steps, dtype)
        model, exact = from_table(initial, transition), enumerated(initial, transition, log)
        posterior, filtered = hmm.smooth(model, log, pairwise=True), hmm.filter(model, log)
        best, gradient = hmm.decode(model, log), gradient_of(model, log)
        values = hmm.log_likelihood(model, log), filtered.log_likelihood, posterior.log_likelihood
        if exact is None:
            assert_array_equal([*values, best.log_probability], -np.inf)
            assert posterior.status == Status.IMPOSSIBLE_OBSERVATIONS
            continue
        close = {"rtol": tolerance, "atol": tolerance, "err_msg": f"seed {seed}"}
        assert_allclose(values, exact.log_likelihood, **close)
        assert_allclose(posterior.probs, exact.probs, **close)
        assert_allclose(posterior.pairwise, exact.pairwise, **close)
        assert_allclose(posterior.transition_counts, exact.pairwise.sum(0), **close)
        assert_array_equal(np.asarray(posterior.transition_counts)[transition == 0], 0)
        assert_allclose(best.log_probability, exact.best, **close)
        assert_allclose(path_log_probability(initial, transition, log, best.states), exact.best, **close)
        for t in range(steps):
            assert_allclose(
                filtered.probs[t], enumerated(initial, transition, log[: t + 1]).probs[t], **close
            )

        # The gradient at a zero saturates just short of the dtype's range.
        ceiling = float(np.finfo(dtype).max) / 2**32
        for ours, expected in (
            (gradient.initial, exact.by_initial),
            (gradient.transition, exact.by_transition),
        ):
            assert np.isfinite(ours).all()
            assert_allclose(np.minimum(ours, ceiling), np.minimum(expected, ceiling), **close)


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("dtype", "states", "steps"),
    [("float32", 5, 4001), ("float64", 37, 600), ("float32", 130, 150)],
    indirect=["dtype"],
)
def test_long_chains_match_a_recursion_in_logarithms(dtype, tolerance, states, steps):
    rng = np.random.default_rng(states)
    initial = random_distributions(rng, (states,), 0.5).astype(dtype)
    dense, log = (
        random_distributions(rng, (states, states)),
        (4 * rng.normal(size=(steps, states))).astype(dtype),
    )
    for allowed in dense, np.triu(np.tril(dense, 2)):
        transition = (allowed / allowed.sum(1, keepdims=True)).astype(dtype)
        model = from_table(initial, transition)
        total, probs, counts, best = in_logs(initial, transition, log)
        posterior, path = hmm.smooth(model, log), hmm.decode(model, log).states
        assert_allclose([hmm.log_likelihood(model, log), posterior.log_likelihood], total, rtol=tolerance)
        assert_allclose(posterior.probs, probs, atol=tolerance)
        assert_allclose(posterior.transition_counts, counts, rtol=tolerance, atol=tolerance)
        assert_allclose(path_log_probability(initial, transition, log, path), best, rtol=tolerance / 100)


@pytest.mark.parametrize("zeros", [0.0, 0.4])
def test_a_large_common_log_likelihood_does_not_change_the_posterior(zeros):
    rng = np.random.default_rng(1)
    model = from_table(random_distributions(rng, (3,)), random_distributions(rng, (3, 3), zeros))
    log = (rng.integers(-8, 8, (4, 3)) / 4).astype(np.float32)
    assert_allclose(hmm.smooth(model, log - 2**20).probs, hmm.smooth(model, log).probs, atol=1e-6)
    assert_array_equal(hmm.decode(model, log - 2**20).states, hmm.decode(model, log).states)
