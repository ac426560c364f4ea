"""Real series, against published results."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import jaxinf as ji
from tests.kalman.reference import assert_matches


def test_nile_with_a_wide_prior(dtype):
    model = ji.LinearGaussianSSM(
        ji.Gaussian(0, 1e7), ji.LinearGaussian(1, 1469.2), ji.LinearGaussian(1, 15098.5)
    )
    assert_allclose(ji.log_likelihood(model, ji.datasets.nile().values), -641.5856, rtol=0, atol=1e-4)


def test_macroeconomic_series_with_gaps_against_kfas(shared_data, tolerance):
    table = pd.read_csv(shared_data / "series" / "macro_missing_kfas.csv")
    walk = ji.LinearGaussian(np.eye(3), np.eye(3))
    post = ji.smooth(
        ji.LinearGaussianSSM(ji.Gaussian(np.zeros(3), 1e6 * np.eye(3)), walk, walk), table.iloc[:, :3]
    )
    assert_matches(post, {"log_likelihood": -205310.9767, "mean": table.iloc[:, 3:6].to_numpy()}, tolerance)
    assert_allclose(np.linalg.det(post.cov), table["detV"], rtol=tolerance)
