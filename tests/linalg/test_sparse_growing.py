"""Padded plans of a growing pattern, against dense algebra."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxinf.linalg import sparse
from jaxinf.linalg.sparse import by_level

COUNT, SIZE, EDGES = 60, 3, 130
ROOM = sparse.Room(COUNT, EDGES, 50, 900)


def by_panel(plan, diagonal, off_diagonal, b):
    return sparse.solve(plan, sparse.factorize(plan, diagonal, off_diagonal), b)


@jax.jit
def as_on_an_accelerator(plan, diagonal, off_diagonal, b):
    panels = plan.panels
    tiles = by_level.factorize(panels, diagonal, off_diagonal).reshape(-1, SIZE, panels.span * SIZE)
    return by_level.solve(panels, tiles, b.at[panels.blocks].get(mode="fill", fill_value=0))[panels.slots]


@pytest.mark.parametrize("solve", [by_panel, as_on_an_accelerator])
def test_every_stage_solves_like_the_dense_matrix(solve, x64, monkeypatch):
    if solve is as_on_an_accelerator:
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    rng = np.random.default_rng(0)
    blocks, places = rng.permutation(COUNT), rng.permutation(EDGES)
    off_diagonal, b = rng.normal(size=(EDGES, SIZE, SIZE)), rng.normal(size=(COUNT, SIZE))
    diagonal = np.tile(25 * np.eye(SIZE), (COUNT, 1, 1))
    matrix = 25 * np.eye(COUNT * SIZE).reshape(COUNT, SIZE, COUNT, SIZE)
    pattern, count, used = None, 0, 0
    # The edges join any two blocks, so old parts of the tree merge, and some blocks have none at first.
    for more_blocks, more_edges in [(25, 20)] + [(1, 3), (0, 2), (6, 1), (0, 0), (0, 14)] * 5:
        new, count = blocks[count : count + more_blocks], count + more_blocks
        ends = [rng.choice(blocks[:count], 2, replace=False) for _ in range(more_edges)]
        edges = np.column_stack([np.array(ends, int).reshape(-1, 2), places[used : used + more_edges]]).T
        used += more_edges
        for i, j, place in edges.T:
            matrix[i, :, j] += off_diagonal[place]
            matrix[j, :, i] += off_diagonal[place].T
        if pattern is None:
            pattern = sparse.GrowingPattern(COUNT, SIZE, new, edges)
        else:
            pattern.extend(new, edges)
        expected = np.linalg.solve(matrix.reshape(COUNT * SIZE, -1), b.ravel()).reshape(b.shape)
        expected[blocks[count:]] = 0
        assert_allclose(solve(pattern.plan(ROOM), diagonal, off_diagonal, b), expected, atol=1e-13)
    assert pattern.is_stale
