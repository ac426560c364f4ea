"""Forecasts and posterior paths, against sums over paths."""

import itertools
import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxinf as ji
from tests.hmm.reference import BAND, LEFT_TO_RIGHT, dense_of, enumerated, from_table, random_distributions


def test_forecasts_far_from_the_origin_with_a_changing_transition():
    rng = np.random.default_rng(0)
    initial, matrices = random_distributions(rng, (3,)), random_distributions(rng, (4, 3, 3), zeros=0.2)
    means, variances = 1e3 + rng.integers(-3, 3, (3, 2)), rng.uniform(1, 2, (3, 2))
    model = ji.HMM(initial, ji.TimeVarying(matrices), ji.emissions.Normal(means, variances))
    ys = means[[0, 2, 1]] + 0.5
    found = ji.forecast(model, ys, 2, mask=np.array([True, True, False]))

    log = stats.norm.logpdf(ys[:2, None], means, np.sqrt(variances)).sum(2)
    exact = enumerated(initial, matrices, np.vstack([log, np.zeros((3, 3))]))
    assert_allclose(found.log_likelihood, exact.log_likelihood, rtol=1e-5)
    assert_allclose(found.probs, exact.probs[3:], atol=1e-6)
    assert_allclose(found.observation_mean, exact.probs[3:] @ means, rtol=1e-6)
    for cov, probs in zip(found.observation_cov, exact.probs[3:], strict=True):
        assert_allclose(cov, np.cov(means.T, aweights=probs, ddof=0) + np.diag(probs @ variances), atol=1e-5)
    with pytest.raises(ValueError, match="3 steps and the forecast 1: expected 3"):
        ji.forecast(model, ys, 1)


def test_symbols_have_no_moments_and_impossible_ones_no_forecast():
    found = ji.forecast(ji.HMM([1, 0], ji.Banded([[1], [1]]), ji.emissions.Categorical(np.eye(2))), [0, 1], 2)
    assert found.observation_mean is None and found.observation_cov is None
    assert found.status == ji.Status.IMPOSSIBLE_OBSERVATIONS and np.isnan(found.probs).all()


@pytest.mark.parametrize("form", ["varying", "banded"])
def test_paths_are_drawn_as_often_as_their_posterior_says(form):
    rng, draws = np.random.default_rng(0), 20_000
    for zeros in 0, 0.3:
        initial, matrices = random_distributions(rng, (3,)), random_distributions(rng, (3, 3, 3), zeros)
        transition = ji.TimeVarying(matrices)
        if form == "banded":
            band = np.array([[0, 0.6, 0.4], [0.3, zeros, 0.7 - zeros], [0.5, 0.5, 0]])
            transition, matrices = ji.Banded(band, 1), [dense_of(band, 1)] * 3
        log = np.vstack([rng.normal(size=(3, 3)), np.full(3, np.nan)])
        found = ji.sample_posterior(jax.random.key(0), from_table(initial, transition), log, draws)

        paths = np.array(list(itertools.product(range(3), repeat=4)))
        masses = initial[paths[:, 0]]
        for t in range(3):
            masses = masses * np.exp(log[t, paths[:, t]]) * matrices[t][paths[:, t], paths[:, t + 1]]
        counts = np.bincount(np.asarray(found.states) @ [27, 9, 3, 1], minlength=81)
        assert_allclose(found.log_likelihood, np.log(masses.sum()), rtol=1e-5)
        assert not counts[masses == 0].any()
        assert stats.chisquare(counts[masses > 0], draws * masses[masses > 0] / masses.sum()).pvalue > 1e-3


@pytest.mark.optimized
def test_a_path_goes_through_states_that_were_far_behind():
    def draw(log):
        found = ji.sample_posterior(jax.random.key(0), from_table([1, 0, 0], LEFT_TO_RIGHT), log)
        return found.log_likelihood, found.states

    draw = jax.jit(jax.grad(draw, has_aux=True))
    log = -0.5 * (np.float32([0, 40, 40, 0, 0, 0, 0, 0, 0, 20, 40])[:, None] - np.float32([0, 20, 40])) ** 2
    log[3] *= 10
    gradient, states = draw(log)
    assert_array_equal(states, [0] * 9 + [1, 2])
    assert_allclose(gradient, np.eye(3)[np.asarray(states)], atol=1e-6)
    log[0, 0] = -np.inf
    assert_array_equal(draw(log)[1], -1)


def test_everything_lowers_for_accelerators_at_full_precision():
    def everything(matrix, ys):
        emission = ji.emissions.Normal(ys[:3], ys[:3])
        model = ji.HMM(ji.Stationary(), matrix, emission)
        belief = ji.predict(model, ji.update(model, ji.begin(model, lag=1), ys[0]))
        paths = ji.sample_posterior(jax.random.key(0), ji.HMM(belief.probs, ji.Banded(BAND), emission), ys)
        return jax.tree.leaves((belief, paths, ji.forecast(model, ys, 2), ji.smooth(model, ys, lag=1)))

    arguments = np.eye(3, dtype=np.float32), np.ones(4, np.float32)
    text = jax.export.export(jax.jit(everything), platforms=["cuda", "tpu"])(*arguments).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products and all("[HIGHEST, HIGHEST]" in product for product in products)
    assert "f64" not in text and "callback" not in text
