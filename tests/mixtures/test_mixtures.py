"""Mixtures against enumeration. A mixed start is a chain that stays, and mixed noise one that forgets."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxinf as ji
from tests.switching import reference
from tests.switching.test_filters import BASE, STATE, YS, assert_same

SHARED = BASE._replace(**{name: getattr(BASE, name)[[0, 0]] for name in ("f", "q", "b", "h")})
START = SHARED._replace(transition=np.eye(2), r=BASE.r[[0, 0]], d=BASE.d[[0, 0]])
NOISE = SHARED._replace(
    transition=np.array([BASE.initial] * 2), **{name: getattr(BASE, name)[[0, 0]] for name in STATE}
)
MOMENTS = "log_likelihood", "mean", "cov"
MOVE = ji.LinearGaussian(BASE.f[0], BASE.q[0], BASE.b[0])


def with_start(p):
    start = ji.GaussianMixture(p.initial, p.mean, p.cov)
    return ji.LinearGaussianSSM(start, MOVE, ji.LinearGaussian(p.h[0], p.r[0], p.d[0]))


def with_noise(p):
    noise = ji.GaussianMixture(p.initial, p.d - 1, p.r)
    return ji.LinearGaussianSSM(
        ji.Gaussian(p.mean[0], p.cov[0]), MOVE, ji.LinearGaussian(p.h[0], noise, [1, 1])
    )


@pytest.mark.parametrize("weights", [[0.3, 0.7], [0.0, 1.0]])
def test_a_mixed_start_is_exact(weights, x64):
    p = START._replace(initial=np.array(weights))
    assert_same(ji.smooth(with_start(p), YS), reference.smoothed(p, YS))
    result = ji.forecast(with_start(p), YS[:3], 1)
    expected = reference.smoothed(p, YS[:4])
    assert_allclose(result.mean, expected.mean[3:], rtol=1e-9)
    assert_allclose(result.observation_cov[0], p.h[0] @ expected.cov[3] @ p.h[0].T + p.r[0], rtol=1e-9)


def test_mixed_noise_is_exact_while_the_components_suffice(x64):
    ys = YS.copy()
    ys[4:] = np.nan
    assert_same(ji.smooth(with_noise(NOISE), ys), reference.smoothed(NOISE, ys), 1e-9, MOMENTS)
    result, expected = ji.smooth(with_noise(NOISE), YS), reference.smoothed(NOISE, YS)
    assert abs(result.log_likelihood - expected.log_likelihood) > 1e-9
    assert_same(result, expected, 0.02, MOMENTS)


def test_the_likelihoods_of_sequences_add(x64):
    exact = sum(reference.smoothed(START, ys).log_likelihood for ys in (YS, YS[:5]))
    assert_allclose(ji.log_likelihood(with_start(START), ji.Sequences([YS, YS[:5]])), exact, rtol=1e-9)


def test_merging_follows_runnalls(x64):
    rng = np.random.default_rng(3)
    weights, means, roots = rng.dirichlet(np.ones(7)), rng.normal(size=(7, 2)), rng.normal(size=(7, 2, 2))
    start = ji.GaussianMixture(weights, means, roots @ roots.mT)
    result = ji.filter(
        dataclasses.replace(with_start(START), initial=start), YS[3:4], method=ji.GaussianSum(3)
    )

    def merged(group):
        total = weights[group].sum()
        return total, *reference.mixed(weights[group] / total, means[group], start.covs[group])

    def size(group):
        return merged(group)[0] * np.linalg.slogdet(merged(group)[2])[1]

    groups = [[k] for k in range(7)]
    while len(groups) > 3:
        a, b = min(
            itertools.combinations(groups, 2), key=lambda p: size(p[0] + p[1]) - size(p[0]) - size(p[1])
        )
        groups = sorted([group for group in groups if group not in (a, b)] + [a + b])
    found = result.probs, result.component_means, result.component_covs
    for ours, theirs in zip(found, zip(*map(merged, groups), strict=True), strict=True):
        assert_allclose(ours[0], np.array(theirs), rtol=1e-9)


def test_samples_have_both_mixtures():
    start, noise = ji.GaussianMixture([0.2, 0.8], [0, 10], 0), ji.GaussianMixture([0.7, 0.3], [0, 1], 0)
    model = ji.LinearGaussianSSM(start, ji.LinearGaussian(1, 0), ji.LinearGaussian(1, noise))
    drawn = jax.vmap(lambda key: ji.sample(key, model, 2))(jax.random.split(jax.random.key(0), 4000))
    states, errors = np.array(drawn.states), np.array(drawn.observations - drawn.states)
    assert_allclose(
        [(states == 10).mean(), errors.mean(), errors.prod(1).mean()], [0.8, 0.3, 0.09], atol=0.025
    )


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (ji.GaussianMixture([0.5, 0.5], np.ones((3, 2)), np.eye(2)), r"initial.means has shape \(3, 2\)"),
        (ji.GaussianMixture([0.5, 0.6], START.mean, START.cov), "initial.weights does not sum to one"),
    ],
)
def test_bad_mixtures_are_named(start, message, x64):
    start = dataclasses.replace(start, weights=np.array(start.weights))
    with pytest.raises(ValueError, match=message):
        ji.smooth(dataclasses.replace(with_start(START), initial=start), YS)
