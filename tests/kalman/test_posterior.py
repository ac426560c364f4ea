"""Posterior paths. Their means and covariances are compared with dense algebra, in standard errors."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxinf as ji
from tests.kalman.reference import build, dense, driven_model, exact, with_gaps
from tests.kalman.test_hard_cases import EYE, QC, YS, tracker

KEY, DRAWS = jax.random.key(0), 20_000


def assert_drawn_from(drawn, expected):
    errors = np.asarray(drawn.states, float) - expected["mean"][None]
    deviations = np.sqrt(np.abs(np.einsum("tii->ti", expected["cov"])))
    allowed = 4.5 / np.sqrt(len(errors)) * (deviations + 1e-3 * deviations.max())
    assert (np.abs(errors.mean(0)) <= allowed).all()
    for name, late, early in ("cov", slice(None), slice(None)), ("lag_one_cov", slice(1, None), slice(-1)):
        found = np.einsum("dti,dtj->tij", errors[:, late], errors[:, early]) / len(errors)
        scale = np.sqrt(2 * len(errors)) / 4.5 * allowed[late, :, None] * allowed[early, None]
        assert (np.abs(found - expected[name]) <= scale).all()
    assert_allclose(drawn.log_likelihood, expected["log_likelihood"], rtol=1e-4)


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(tracker(p=1e8 * EYE, q=0.01 * QC, r=0.01), id="K2"),
        pytest.param(tracker(q=0 * QC), id="K3"),
        pytest.param(tracker(f=[[0.5, 0.3], [1, 0]], q=np.diag([1, 0]), r=0), id="K4"),
        pytest.param(tracker(mean=(0, 1), p=0 * EYE, q=np.diag([0, 1])), id="K5"),
        pytest.param(tracker(f=100 * EYE, p=np.diag([1, 0]), q=np.diag([1e4, 0])), id="unstable"),
    ],
)
def test_hard_cases_in_float32(model):
    assert_drawn_from(ji.sample_posterior(KEY, model, YS, DRAWS), exact(model, YS[:, None]))


@pytest.mark.hard_case
def test_k3_paths_obey_a_transition_without_noise():
    states = ji.sample_posterior(KEY, tracker(q=0 * QC), YS, DRAWS).states
    assert_allclose(states[:, 1:], states[:, :-1] @ np.float32([[1, 0], [1, 1]]), atol=1e-5)


def test_inputs_gaps_changing_parameters_and_a_diffuse_coordinate():
    rng = np.random.default_rng(0)
    model = driven_model(rng, 2, 2, 1, 5, ("cov",))
    ys, inputs = with_gaps(rng, rng.normal(size=(5, 2))), rng.normal(size=(5, 1))
    wide = dataclasses.replace(model, initial=ji.Gaussian(np.array([0, 1.0]), np.diag([1e6, 2])))
    expected = dense(wide, ys, inputs)
    expected["log_likelihood"] += np.log(2 * np.pi * 1e6) / 2
    model = dataclasses.replace(model, initial=ji.Diffuse([0], wide.initial))
    assert_drawn_from(ji.sample_posterior(KEY, model, ys, DRAWS, inputs=inputs), expected)

    lost = ji.sample_posterior(KEY, model, ys * np.nan, DRAWS, inputs=inputs)
    assert lost.status == ji.Status.UNDETERMINED_START.value
    assert np.isnan(lost.states).all()


def test_a_path_is_differentiable(x64):
    def path(p):
        model = ji.LinearGaussianSSM(ji.Stationary(), ji.LinearGaussian(p / 2, p), ji.LinearGaussian(1, p**2))
        return ji.sample_posterior(KEY, model, YS).states.sum()

    both = jax.jit(jax.value_and_grad(path))
    assert_allclose(both(0.8)[1], (both(0.8 + 1e-6)[0] - both(0.8 - 1e-6)[0]) / 2e-6, rtol=1e-6)


def test_bad_arguments():
    with pytest.raises(ValueError, match="draws is 0"):
        ji.sample_posterior(KEY, build(0, 1, 1, 1, 1, 1), YS, 0)
    with pytest.raises(ValueError, match=r"transition\.cov is not a covariance"):
        ji.sample_posterior(KEY, tracker(q=-QC), YS, DRAWS)
