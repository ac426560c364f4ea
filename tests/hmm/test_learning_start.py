"""Starts from the data."""

import jax
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import jaxinf as ji
from jaxinf import emissions

RNG = np.random.default_rng(0)
PATH = np.cumsum(RNG.random(600) < 0.05) % 3
UNIFORM = np.full(3, 1 / 3), np.full((3, 3), 1 / 3)
CENTRES = np.array([[0.0, 8], [6, 0], [12, 8]])


def with_gaps(values):
    return np.where(np.random.default_rng(1).random(values.shape) < 0.1, np.nan, values)


def test_gaussians_are_found_in_any_units_and_keep_what_is_fixed(x64):
    ys = with_gaps(CENTRES[PATH] + np.random.default_rng(2).normal(size=(600, 2)))
    held, transition = np.array([[True], [False], [False]]), [[0.5, 0.5, 0], *UNIFORM[1][1:]]
    starts = []
    for units in np.ones(2), np.array([1e-9, 1e9]):
        emission = emissions.MultivariateNormal(
            np.array([CENTRES[2] * units, [0, 0], [0, 0]]), np.tile(np.eye(2), (3, 1, 1))
        )
        start = ji.initialize(
            ji.HMM(UNIFORM[0], transition, emission), ys * units, fixed={"emission.means": held}
        )
        starts.append(
            (
                np.asarray(start.emission.means) / units,
                np.asarray(start.emission.covs) / np.outer(units, units),
            )
        )
        assert_array_equal(start.emission.means[0], emission.means[0])
        assert start.transition[0, 2] == 0 and (np.diagonal(start.transition) > 0.7).all()
    assert_allclose(sorted(starts[0][0].tolist()), CENTRES, atol=0.3)
    assert_allclose(starts[0][1], np.tile(np.eye(2), (3, 1, 1)), atol=0.4)
    for one, other in zip(*starts, strict=True):
        assert_allclose(one, other, 1e-8, 1e-8)


def test_a_left_to_right_chain_takes_its_states_in_the_order_of_time():
    rates, rng = np.array([20.0, 2, 60]), np.random.default_rng(2)
    sequences = [with_gaps(rng.poisson(np.repeat(rates, length))) for length in (30, 8, 15)]
    model = ji.HMM([1, 0, 0], ji.Banded.left_to_right(3, [0.5, 0.5]), emissions.Poisson(np.ones(3)))
    start = ji.initialize(model, ji.Sequences(sequences))
    assert_array_equal(np.argsort(start.emission.rates), np.argsort(rates))
    assert start.initial.tolist() == [1, 0, 0] and (start.transition.probs[:, 0] > 0.8).all()


def test_a_mixture_divides_each_state():
    rng = np.random.default_rng(2)
    ys = with_gaps(100 * PATH + 10 * rng.integers(2, size=600) + rng.normal(size=600))
    emission = emissions.Mixture(np.full((3, 2), 0.5), emissions.Normal(np.zeros((3, 2)), np.ones((3, 2))))
    start = ji.initialize(ji.HMM(*UNIFORM, emission), ys)
    assert_allclose(start.emission.components.means, [[0, 10], [100, 110], [200, 210]], atol=1)


def test_symbols_are_grouped_by_their_neighbours_and_none_is_ruled_out():
    probs = 0.02 + 0.44 * np.tile(np.eye(3), 2)
    ys = with_gaps((np.random.default_rng(2).random((600, 1)) > probs.cumsum(1)[PATH]).sum(1))
    model = ji.HMM(*UNIFORM, emissions.Categorical(np.full((3, 6), 1 / 6)))
    first, second = (
        np.asarray(ji.initialize(model, ys, key=jax.random.key(i)).emission.probs) for i in (0, 1)
    )
    favourites = np.sort(np.argsort(first)[:, -2:])
    assert sorted(favourites.tolist()) == [[0, 3], [1, 4], [2, 5]]
    assert first.min() > 0.01 and (first != second).any()


def test_a_stationary_chain_whose_states_start_alike_finds_both():
    series = 3.0 * (np.arange(120) // 6 % 2) + np.random.default_rng(0).normal(size=120)
    start = ji.HMM(ji.Stationary(), [[0.9, 0.1], [0.1, 0.9]], ji.emissions.Normal([1.0, 1.0], [1.0, 1.0]))
    fit = ji.fit(start, series)
    assert fit.success
    np.testing.assert_allclose(np.sort(fit.model.emission.means), [0, 3], atol=0.4)
