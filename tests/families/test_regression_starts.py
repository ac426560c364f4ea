"""Starts from the data for regressions."""

import numpy as np

import jaxinf as ji


def test_lags_do_not_hide_regimes_that_differ_in_level():
    regimes, noise = np.arange(240) // 20 % 2, np.random.default_rng(0).normal(size=240)
    series = np.zeros(240)
    for t in range(1, 240):
        series[t] = 0.5 * series[t - 1] + 2.5 * regimes[t] + noise[t]
    slopes, biases, covs = np.zeros((2, 1, 1, 1)), np.zeros((2, 1)), np.ones((2, 1, 1))
    blank = ji.AutoregressiveHMM(
        [0.5, 0.5], np.full((2, 2), 0.5), coefficients=slopes, biases=biases, covs=covs
    )
    start = ji.initialize(blank, series)
    levels = start.biases[:, 0] / (1 - start.coefficients.ravel())
    np.testing.assert_allclose(np.sort(levels), [0, 5], atol=1.2)
