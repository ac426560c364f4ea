"""`begin`, `update` and `predict`, against the batch passes and against many-digit arithmetic."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxinf as ji
from tests.kalman.reference import (
    assert_matches,
    build,
    dense,
    dense_filtered,
    driven_model,
    exact,
    random_model,
    value_at,
    with_gaps,
)
from tests.kalman.test_hard_cases import EYE, QC, YS, tracker

LAG = 2
WIDE = tracker(p=1e8 * EYE, q=0.01 * QC, r=0.01)
SINGULAR = {
    "no process noise": tracker(q=0 * QC),
    "an exact sensor": tracker(f=[[0.5, 0.3], [1, 0]], q=np.diag([1, 0]), r=0),
    "a known start": tracker(mean=(0, 1), p=0 * EYE, q=np.diag([0, 1])),
    "a state that fades": tracker(p=[[1, 0.5], [0.5, 1]], f=np.diag([1e-3, 1]), q=0 * QC, h=(1, 1)),
}


def beliefs(model, ys, lag=LAG):
    belief, each = ji.begin(model, lag=lag), []
    for y in ys:
        each.append(ji.update(model, belief, y))
        belief = ji.predict(model, each[-1])
    return each


def window(belief):
    return {
        "mean": jnp.concatenate([belief.lagged_mean, belief.mean[None]]),
        "cov": jnp.concatenate([belief.lagged_cov, belief.cov[None]]),
        "log_likelihood": belief.log_likelihood,
    }


def last_steps(posterior):
    return {name: posterior[name][-LAG - 1 :] for name in ("mean", "cov")} | {
        "log_likelihood": posterior["log_likelihood"]
    }


def scanned(model, ys):
    def step(belief, y):
        belief = ji.update(model, belief, y)
        return ji.predict(model, belief), window(belief)

    return jax.lax.scan(step, ji.begin(model, lag=LAG), ys)[1]


@jax.jit
def tangents(model, direction, ys):
    return jax.jvp(lambda model: scanned(model, ys), (model,), (direction,))[1]


def random_direction(rng, model):
    """Relative in the wide prior, whose own derivative is accurate only in absolute terms."""
    direction = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), model)
    return dataclasses.replace(direction, initial=ji.Gaussian(rng.normal(size=2), EYE + model.initial.cov))


@pytest.mark.parametrize("ranks", [(None, None, None), (1, 1, None), (0, 2, 1), (None, None, 0)])
@pytest.mark.parametrize("seed", range(5))
def test_online_equals_batch(seed, ranks, x64):
    rng = np.random.default_rng(seed)
    model = random_model(rng, 3, 2, ranks)
    ys = with_gaps(rng, np.asarray(ji.sample(jax.random.key(seed), model, 6).observations))
    each, post = beliefs(model, ys), ji.filter(model, ys)
    assert_allclose([belief.mean for belief in each], post.mean, atol=1e-9)
    assert_allclose([belief.cov for belief in each], post.cov, atol=1e-9)
    smoothed = last_steps(vars(ji.smooth(model, ys)))
    chex.assert_trees_all_close(window(each[-1]), smoothed, atol=1e-9)


def test_each_step_may_have_its_own_model_and_inputs(x64):
    rng = np.random.default_rng(0)
    model = driven_model(rng, 3, 2, 1, 6, ("transition", "emission"))
    ys, inputs, mask = rng.normal(size=(6, 2)), rng.normal(size=(6, 1)), rng.random((6, 2)) < 0.7

    def at(t):
        parts = (
            ji.LinearGaussian(*(value_at(p, s) for p in vars(part).values()))
            for part, s in ((model.transition, t - 1), (model.emission, t))
        )
        return ji.LinearGaussianSSM(model.initial, *parts)

    belief = ji.begin(at(0))
    for t in range(6):
        belief = ji.predict(at(t), belief, inputs=inputs[t]) if t else belief
        belief = ji.update(at(t), belief, ys[t], inputs=inputs[t], mask=mask[t])
    expected = dense_filtered(model, ys, inputs, mask)
    assert_matches(belief, expected | {name: expected[name][-1] for name in ("mean", "cov")}, 1e-10)
    assert belief.lagged_mean is None


@pytest.mark.optimized
def test_k2_wide_prior(tolerance):
    for t, belief in enumerate(beliefs(WIDE, YS)):
        if t >= LAG:
            assert_matches(window(belief), last_steps(exact(WIDE, YS[: t + 1, None])), tolerance)
    assert_allclose(belief.log_likelihood, -187.1202246807, rtol=tolerance)


@pytest.mark.parametrize("name", ["a wide prior", *SINGULAR])
def test_derivatives_in_a_scan(name, dtype):
    model = SINGULAR.get(name, WIDE)
    direction = random_direction(np.random.default_rng(0), model)
    found = tangents(model, direction, YS)
    for t in 2, 4:
        expected = last_steps(exact(model, YS[: t + 1, None], direction))
        assert_matches(
            jax.tree.map(lambda x, t=t: x[t], found), expected, 1e-8 if dtype == np.float64 else 1e-3
        )


def test_k9_second_derivative_with_singular_noise():
    def log_likelihood(q):
        move = ji.LinearGaussian([[1, 1], [0, 1]], jnp.diag(jnp.stack([0 * q, q**2])))
        model = dataclasses.replace(tracker(), transition=move)

        def step(belief, y):
            return ji.predict(model, ji.update(model, belief, y)), None

        return jax.lax.scan(step, ji.begin(model), YS)[0].log_likelihood

    both = jax.jit(lambda q: jax.jvp(jax.grad(log_likelihood), (q,), (1.0,)))(0.5)
    assert_allclose(both, [-0.702613755, -0.512081572], rtol=1e-4)


@pytest.mark.filterwarnings("ignore:invalid value")  # the reference converts the gaps too
def test_diffuse_start(x64):
    model = dataclasses.replace(tracker(), initial=ji.Diffuse())
    ys = np.array([np.nan, 1, np.nan, 5, 4])
    each, post = beliefs(model, ys), ji.filter(model, ys)
    assert np.isinf(each[1].cov).tolist() == [[False, False], [False, True]]
    assert_allclose([belief.mean for belief in each], post.mean, atol=1e-10)
    assert_allclose([belief.cov for belief in each], post.cov, atol=1e-10)
    expected = last_steps(exact(tracker(p=1e30 * EYE), ys[:, None]))
    expected["log_likelihood"] += np.log(2 * np.pi * 1e30)
    assert_matches(window(each[-1]), expected, 1e-10)


def test_two_looks_at_one_state_and_two_moves_in_a_row(x64):
    model = tracker()
    belief = ji.update(model, ji.update(model, ji.begin(model, lag=LAG), 1), 2)
    belief = ji.update(model, ji.predict(model, ji.predict(model, belief)), 4)
    twice = tracker(h=[[1, 0], [1, 0]], r=EYE)
    assert_matches(
        window(belief), last_steps(dense(twice, np.array([[1, 2], [np.nan] * 2, [4, np.nan]]))), 1e-10
    )


def test_a_long_sum_keeps_its_digits_in_float32():
    model = build(0, 0, 0, 0, 1, 1)
    last = jax.lax.fori_loop(0, 100_000, lambda _, belief: ji.update(model, belief, 0.6), ji.begin(model))
    assert_allclose(last.log_likelihood, -5e4 * (0.36 + np.log(2 * np.pi)), rtol=1e-6)


def test_a_contradiction_is_reported_and_stays():
    model = tracker(q=0 * QC, r=0)
    assert beliefs(model, [1, 2, 3, 4])[-1].success
    last = beliefs(model, [1, 2, 4, 4])[-1]
    assert last.status == ji.Status.IMPOSSIBLE_OBSERVATIONS.value
    assert last.log_likelihood == -np.inf
    assert np.isnan(last.mean).all()
    assert np.isnan(last.lagged_cov).all()


def test_a_failed_member_adds_no_gradient():
    def total(variance, ys):
        model = ji.LinearGaussianSSM(
            ji.Gaussian(0, 1), ji.LinearGaussian(1, 1), ji.LinearGaussian(1, variance)
        )
        belief = jax.vmap(lambda y: ji.update(model, ji.begin(model), y))(ys)
        return jnp.where(belief.success, belief.log_likelihood, 0).sum(), belief.status

    gradient, status = jax.jit(jax.grad(total, has_aux=True))(1.0, jnp.array([2, jnp.inf]))
    assert status.tolist() == [0, ji.Status.INVALID_OBSERVATIONS.value]
    assert_allclose(gradient, 0.25, rtol=1e-6)


def test_bad_arguments():
    model = tracker()
    belief = ji.begin(model, lag=LAG)
    varying = dataclasses.replace(model, emission=ji.LinearGaussian([1, 0], ji.TimeVarying([1, 2])))
    driven = dataclasses.replace(model, transition=ji.LinearGaussian(EYE, QC, input_matrix=[1, 0]))
    for call, message in [
        (lambda: ji.begin(model, lag=-1), "lag is -1"),
        (lambda: ji.begin(varying), "TimeVarying"),
        (lambda: ji.begin(tracker(p=-EYE), lag=LAG), "initial.cov is not a covariance"),
        (lambda: ji.update(varying, belief, 1), "TimeVarying"),
        (lambda: ji.update(model, model.initial, 1), "belief is a Gaussian"),
        (lambda: ji.update(model, belief, [1, 2]), r"observation has shape \(2,\)"),
        (lambda: ji.update(model, belief, np.inf), "infinite value"),
        (lambda: ji.update(model, belief, 1, mask=1), "mask has dtype"),
        (lambda: ji.update(model, belief, 1, inputs=1), "inputs is given"),
        (lambda: ji.update(tracker(r=-1), belief, 1), "emission.cov is not a covariance"),
        (lambda: ji.predict(driven, belief), "inputs is missing"),
        (lambda: ji.predict(build(0, 1, 1, 1, 1, 1), belief), "the state has 2 dimensions"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
