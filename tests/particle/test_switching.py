import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

import jaxinf as ji
from tests.particle.replicates import assert_scattered_around, over_keys, slope_of

YS = np.array([0.3, -1.4, np.nan, 2.5, 2.2, 0.1])
POINT = np.array([0.8, 0.9, 1.5, 0.4])  # the chance of staying, a slope, a variance, and that of leaving


def parts(p, xp):
    chain = xp.array([[p[0], 1 - p[0]], [p[3], 1 - p[3]]])
    return chain, xp.array([p[1], -0.5]), xp.array([0.0, p[2]]), xp.array([0.2, 0.5])


def model_of(p):
    chain, slopes, moves, noises = parts(p, jnp)
    regimes = ji.LinearGaussianSSM(
        ji.Gaussian(0.0, 1.0), ji.LinearGaussian(slopes, moves), ji.LinearGaussian(1.0, noises)
    )
    return ji.SwitchingSSM([0.0, 1.0], chain, regimes)


def enumerated(p):
    """The log-likelihood, and the last step's chance of regime 1, mean and variance."""
    (chain, slopes, moves, noises), rows = parts(p, np), []
    for path in itertools.product([1], *[(0, 1)] * (len(YS) - 1)):
        weight, mean, variance = 1.0, 0.0, 1.0
        for t, (s, y) in enumerate(zip(path, YS, strict=True)):
            if t:
                weight *= chain[path[t - 1], s]
                mean, variance = slopes[s] * mean, slopes[s] ** 2 * variance + moves[s]
            if not np.isnan(y):
                weight *= norm.pdf(y, mean, np.sqrt(variance + noises[s]))
                gain = variance / (variance + noises[s])
                mean, variance = mean + gain * (y - mean), (1 - gain) * variance
        rows.append([weight, weight * s, weight * mean, weight * (variance + mean**2)])
    total, *sums = np.sum(rows, 0)
    chance, mean, square = np.array(sums) / total
    return np.array([np.log(total), chance, mean, square - mean**2])


def test_estimates_and_their_derivatives_agree_with_enumeration():
    def estimates(key, p):
        post = ji.filter(model_of(p), YS, method=ji.Particle(2000, threshold=1), key=key)
        return jnp.stack([post.log_likelihood, post.probs[-1, 1], post.mean[-1, 0], post.cov[-1, 0, 0]])

    run = over_keys(lambda key, p, direction: jax.jvp(lambda p: estimates(key, p), (p,), (direction,)))
    stuck = POINT * [1, 1, 1, 0]  # Its last derivative is in a probability of zero.
    for point, direction in (POINT, [1.0, 0, 0, 0]), (POINT, [0, 1.0, 1, 0]), (stuck, [0, 0, 1.0, 1]):
        values, slopes = run(point, direction := np.array(direction))
        assert_scattered_around(values, enumerated(point), 0.15)
        assert_scattered_around(slopes, slope_of(enumerated, point, direction), 0.6)
    values, slopes = run(POINT * [1, 1, -1, 1], direction)
    assert np.isnan(values).all()
    assert not np.any(slopes)


def test_what_the_filter_lacks_is_refused():
    key = jax.random.key(0)
    with pytest.raises(ValueError, match="no smooth for a SwitchingSSM"):
        ji.smooth(model_of(POINT), YS, method=ji.Particle(10), key=key)
    with pytest.raises(ValueError, match="proposal or a history"):
        ji.filter(model_of(POINT), YS, method=ji.Particle(10, history=True), key=key)
