"""Each example's model, with one estimator that theory says is nearly calibrated on it."""

import importlib

import pytest

from examples.scoring import score


@pytest.mark.parametrize(
    ("example", "estimator", "naive_error"),
    [
        ("bearings_only", "iterated smoother", 2.5 * 2**0.5),  # the prior's
        ("manoeuvring_target", "IMM", 50 * 2**0.5),  # the radar's
        ("stochastic_volatility", "assumed-density filter", 1.0),  # the stationary distribution's
    ],
)
def test_an_example_is_accurate_and_calibrated(example, estimator, naive_error):
    found = score(importlib.import_module(f"examples.{example}").scenario(), estimator, runs=20)
    assert found.failures == 0
    assert found.error < 0.7 * naive_error
    assert 0.7 < found.normalized < 1.4
    assert 0.9 < found.coverage < 0.99
