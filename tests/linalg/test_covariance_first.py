"""The update of middle size is exact whether Cholesky's method or its fallback finds it."""

from fractions import Fraction

import jax
import numpy as np
import pytest

from jaxinf.gaussian.algebra import condition
from jaxinf.linalg.factor import Factor

STATES, SENSORS = 9, 3
posterior = jax.jit(lambda *given: condition(*given, False)[1])


def exact_pivots(prior, matrix, noise, observed):
    """The variance of each state given the sensors and the states before it, in rational numbers."""
    loadings, variances, matrix = (np.vectorize(Fraction, otypes="O")(x) for x in (*prior, matrix[observed]))
    rows = np.concatenate([matrix @ loadings, loadings])
    cov, pivots = rows * variances @ rows.T, []
    for j in range(len(cov)):
        pivots.append(cov[j, j] + (Fraction(noise.variances[observed][j]) if j < len(matrix) else 0))
        cov = cov - np.outer(cov[j], cov[j]) / pivots[-1] if pivots[-1] else cov
    return np.array(pivots[len(matrix) :], float)


@pytest.mark.parametrize(
    ("width", "noise", "chain"), [(1, 1, 0), (1e12, 1, 0), (1, 1e-12, 0), (1, 0, 0), (1, 1e12, 3)]
)
def test_every_pivot_keeps_its_digits(width, noise, chain, x64):
    rng = np.random.default_rng(0)
    loadings = np.eye(STATES, STATES + 1) - chain * np.tri(STATES, STATES + 1, -1)
    loadings[:, -1] = 0 if chain else rng.normal(size=STATES)
    given = (
        Factor(loadings, width * rng.uniform(1, 2, STATES + 1)),
        rng.normal(size=(SENSORS, STATES)),
        Factor(np.eye(SENSORS), np.full(SENSORS, float(noise))),
        np.array([True, False, True]),
    )
    np.testing.assert_allclose(posterior(*given).variances, exact_pivots(*given), rtol=1e-10)
