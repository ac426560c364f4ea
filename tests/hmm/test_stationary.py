"""The stationary start, against closed forms, linear algebra and a published example."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxinf as ji
from tests.hmm.reference import from_table

TRANSIENT = [[0.5, 0.5, 0, 0], [0, 0.2, 0, 0.8], [0.1, 0, 0.9, 0], [0, 0.4, 0, 0.6]]
TWO_CLASSES = [[1, 0, 0, 0], [0.5, 0, 0.5, 0], [0, 0, 0, 1], [0, 0, 1, 0]]


def birth_and_death(up, down):
    """The matrix, and its stationary distribution by detailed balance."""
    matrix = jnp.diag(jnp.asarray(up), 1) + jnp.diag(jnp.asarray(down), -1)
    probs = np.append(1, np.cumprod(np.divide(up, down)))
    return matrix + jnp.diag(1 - matrix.sum(1)), probs / probs.sum()


def test_periodic_transient_and_nearly_decoupled_chains(dtype):
    for matrix, expected in [
        (np.roll(np.eye(4), 1, 1), np.full(4, 0.25)),
        (TRANSIENT, [0, 1 / 3, 0, 2 / 3]),
        birth_and_death([0.3, 1e-20, 0.1], [0.2, 3e-20, 0.4]),
        birth_and_death([1e-30, 0.5, 0.5], [0.5, 0.5, 3e-30]),
    ]:
        assert_allclose(ji.hmm.stationary(np.array(matrix, dtype)), expected, rtol=20 * np.finfo(dtype).eps)


def test_a_barrier_below_the_range_of_float32_does_not_cut_the_chain():
    up, down = [1e-3] * 60 + [0.5] * 60, [0.5] * 60 + [1e-3] * 59 + [3e-3]
    matrix, expected = birth_and_death(up, down)
    band = np.stack([[0, *down], np.diag(matrix), [*up, 0]], 1).astype(np.float32)
    assert_allclose(ji.hmm.stationary(ji.Banded(band, 1)), expected, rtol=1e-4, atol=1e-36)


def test_first_and_second_derivatives_at_zeros(x64):
    def solved(matrix):
        generator = matrix - jnp.diag(matrix.sum(1))
        return jnp.linalg.solve(generator.T + 1, jnp.ones(4))

    def derivatives(function):
        return jax.jit(lambda matrix: (jax.jacrev(function)(matrix), jax.hessian(function)(matrix)))

    ours, reference = derivatives(ji.hmm.stationary), derivatives(solved)
    for matrix in np.array(TRANSIENT), np.roll(np.eye(4), 1, 1):
        for found, expected in zip(ours(matrix), reference(matrix), strict=True):
            assert_allclose(found, expected, atol=1e-9)


def test_derivatives_of_a_nearly_decoupled_chain_in_float32():
    def of_logs(logs):
        up, down = jnp.exp(logs[:3]), jnp.exp(logs[3:])
        matrix = jnp.diag(up, 1) + jnp.diag(down, -1)
        return ji.hmm.stationary(matrix + jnp.diag(1 - matrix.sum(1)))

    rates = np.array([0.3, 1e-25, 0.1, 0.2, 3e-25, 0.4])
    probs = birth_and_death(rates[:3], rates[3:])[1]
    by_up = (np.diag(probs) - np.outer(probs, probs)) @ np.tri(4, 3, -1)
    found = jax.jit(jax.jacrev(of_logs))(np.log(rates).astype(np.float32))
    assert_allclose(found, np.hstack([by_up, -by_up]), atol=1e-5)


def test_a_start_that_is_not_unique_is_refused():
    log = np.zeros((2, 4), np.float32)
    with pytest.raises(ValueError, match="more than one stationary distribution"):
        ji.hmm.stationary(TWO_CLASSES)
    with pytest.raises(ValueError, match="TimeVarying, which has no stationary"):
        ji.filter(from_table(ji.Stationary(), ji.TimeVarying(np.eye(4)[None])), log)

    def run(matrix):
        best = ji.decode(from_table(ji.Stationary(), matrix), log)
        return best.log_probability, best.status

    gradients, status = jax.jit(jax.vmap(jax.grad(run, has_aux=True)))(np.float32([TWO_CLASSES, TRANSIENT]))
    assert_array_equal(status, [ji.Status.INVALID_INITIAL, ji.Status.SUCCESS])
    assert not gradients[0].any() and np.isfinite(gradients[1]).all() and gradients[1].any()


def test_fedfunds_at_the_published_estimates(shared_data):
    table = pd.read_csv(shared_data / "series" / "fedfunds.csv")
    transition = [[0.9820939, 1 - 0.9820939], [0.0503587, 1 - 0.0503587]]
    model = ji.HMM(ji.Stationary(), transition, ji.emissions.Normal([3.70877, 9.556793], [2.107562**2] * 2))
    assert_allclose(ji.log_likelihood(model, table["rate"]), -508.63592, rtol=3e-7)
    assert_allclose(ji.filter(model, table["rate"]).probs[:, 0], table["stata_filtered_low"], atol=1e-5)
    assert_allclose(ji.smooth(model, table["rate"]).probs[:, 0], table["stata_smoothed_low"], atol=1e-5)
