import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import stats

from jaxinf.particle import draws, resampling

SEEDS = np.random.default_rng(0).integers(0, 2**32, (4000, 2), np.uint32)


def test_the_generator_is_threefry_and_its_normals_are_normal():
    counters = np.arange(6, dtype=np.uint32)
    ours = draws.words(SEEDS[0], counters[:3], counters[3:])
    np.testing.assert_array_equal(np.concatenate(ours), threefry_2x32(jnp.asarray(SEEDS[0]), counters))
    normals = jax.jit(lambda seed: draws.normals(seed, (200_000,), np.dtype("float32")))(SEEDS[1])
    assert stats.kstest(normals, "norm").pvalue > 0.01
    assert abs((np.abs(normals) > 3).sum() - 540) < 100


@pytest.mark.parametrize("scheme", resampling.SCHEMES)
def test_each_particle_is_expected_in_proportion_to_its_weight(scheme):
    weights = np.array([0, 0.31, 0.02, 0, 0.4, 0.27, 0], np.float32)
    ancestors = jax.jit(jax.vmap(lambda seed: resampling.ancestors_of(seed, weights, scheme)))(SEEDS)
    counts = (np.asarray(ancestors)[..., None] == np.arange(7)).sum(1)
    assert np.all(np.abs(counts.mean(0) - 7 * weights) <= 4 * counts.std(0) / np.sqrt(len(SEEDS)))
    spread = np.abs(counts - 7 * weights).max()
    assert {"systematic": spread < 1, "stratified": 1 < spread < 2, "multinomial": spread > 2}[scheme]


def test_a_million_weights_in_float32_keep_their_shares():
    count = 10**6
    weights = np.random.default_rng(0).exponential(size=count).astype(np.float32)
    weights[0] = count  # Beside it, a running sum in float32 would round the others to sixteenths.
    expected = weights / weights.sum(dtype=float) * count

    @jax.jit
    def both(weights):
        on_accelerators = resampling._all_at_once(*resampling._shares(weights), jnp.asarray(SEEDS[0, :1]))
        return resampling.ancestors_of(SEEDS[0], weights, "systematic"), on_accelerators

    ancestors, on_accelerators = map(np.asarray, both(weights))
    np.testing.assert_array_equal(ancestors[:-1], on_accelerators[:-1])
    assert np.abs(np.bincount(ancestors, minlength=count) - expected)[1:-1].max() < 1
