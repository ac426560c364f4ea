"""Both schedules of the Schur complement, against dense algebra."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxinf.graph import schur


@pytest.mark.parametrize("schedule", ["cpu", "accelerator"])
def test_the_complement_is_the_dense_one(schedule, monkeypatch, x64):
    monkeypatch.setattr(schur, "tuned", lambda plain, cpu: cpu if schedule == "cpu" else plain)
    monkeypatch.setattr(schur, "PAIRS_AT_A_TIME", 64)
    rng = np.random.default_rng(0)
    viewers, landmarks, y = rng.integers(0, 4, 50), rng.integers(0, 9, 50), rng.normal(size=(50, 2, 3))
    sightings, (rows, columns) = schur.analyze(viewers, landmarks, with_fill=True)
    complement = jax.jit(lambda sightings, y, own: sightings.complement(schur.Eliminated(y, y), own))
    diagonal, fill = complement(sightings, y, np.ones((4, 3, 3)))

    dense = np.zeros((9, 4, 2, 3))
    np.add.at(dense, (landmarks, viewers), y)
    expected = -np.einsum("laki,lbkj->abij", dense, dense)
    assert len(rows) == 6
    assert_allclose(fill, expected[rows, columns], atol=1e-12)
    assert_allclose(diagonal, 1 + expected[range(4), range(4)], atol=1e-12)
