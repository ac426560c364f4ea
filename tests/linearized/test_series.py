"""The verbs against the textbook's recursions, which for a linear model are Kalman's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxinf as ji
from tests.linearized import reference

pytestmark = pytest.mark.usefixtures("x64")

NAN = np.nan
YS = np.array([[1, 0.5], [NAN, 1], [NAN, NAN], [2, NAN], [1.5, 0.2], [NAN, NAN], [NAN, NAN]])
US = np.linspace(-0.3, 0.4, len(YS))
USUAL = {
    "mean": np.array([0.2, 1.0]),
    "p": np.array([[0.5, 0.1], [0.1, 0.3]]),
    "f": np.array([[0.9, 0.4], [-0.2, 0.8]]),
    "q": np.diag([0.0, 0.2]),
    "h": np.array([[1.0, 0.2], [0.3, 1.0]]),
    "r": np.array([[1.0, 0.6], [0.6, 2.0]]),
    "bend": np.array(0.3),
    "ys": YS,
    "us": US,
}


def parts(xp, mean, p, f, q, h, r, bend, **_):
    def move(x, u):
        return f @ x + bend * xp.sin(x[::-1]) + u**3 * x

    return mean, p, move, q, lambda x: h @ x + bend * x * x[0], r


def model_of(case):
    mean, p, move, q, look, r = parts(jnp, **case)
    return ji.NonlinearSSM(ji.Gaussian(mean, p), ji.NonlinearGaussian(move, q), ji.NonlinearGaussian(look, r))


def textbook(moments, case):
    return reference.filtered(moments, *parts(np, **case), case["ys"], case["us"])


def slope(function, case, direction, step=1e-6):
    ahead, behind = ({k: v + s * direction[k] for k, v in case.items()} for s in (step, -step))
    return (function(ahead) - function(behind)) / (2 * step)


def direction_for(case, seed):
    rng = np.random.default_rng(seed)
    drawn = {name: rng.normal(size=value.shape) for name, value in case.items()}
    return drawn | {name: drawn[name] + drawn[name].T for name in "pqr"}


@jax.jit
@jax.value_and_grad
def likelihood(case):
    return ji.log_likelihood(model_of(case), case["ys"], inputs=case["us"])


LINEAR = USUAL | {"bend": np.array(0.0)}
SPECIAL = {
    "usual": {},
    "known start": {"p": np.zeros((2, 2))},
    "start of rank one": {"p": np.outer([0.3, 0.7], [0.3, 0.7])},
    "no noise in the state": {"q": np.zeros((2, 2)), "p": np.zeros((2, 2))},
    "exact sensor": {"r": np.diag([0.0, 1.0])},
}


@pytest.mark.parametrize("name", SPECIAL)
def test_a_linear_model_has_kalmans_likelihood_and_gradient(name):
    def kalman(case):
        return textbook(reference.by_jacobian, case)["term"].sum()

    case = LINEAR | SPECIAL[name]
    direction = direction_for(case, 0) | {"bend": 0.0}
    value, gradient = likelihood(case)
    assert_allclose(value, kalman(case), rtol=1e-12)
    found = sum(np.sum(gradient[name] * direction[name]) for name in case)
    assert_allclose(found, slope(kalman, case, direction), rtol=1e-6)


@pytest.mark.parametrize("bend", [0.0, 0.3])
def test_the_default_has_the_unscented_likelihood_and_gradient(bend):
    def unscented(case):
        return textbook(reference.unscented(2), case)["term"].sum()

    case, direction = USUAL | {"bend": np.array(bend)}, direction_for(USUAL, 1)
    value, gradient = likelihood(case)
    assert_allclose(value, unscented(case), rtol=1e-12)
    found = sum(np.sum(gradient[name] * direction[name]) for name in case)
    assert_allclose(found, slope(unscented, case, direction), rtol=1e-6)


@pytest.mark.parametrize("unit", [1e-40, 1e40])
def test_units_change_nothing(unit):
    case = LINEAR | {name: LINEAR[name] * unit**2 for name in "pqr"}
    case |= {"mean": LINEAR["mean"] * unit, "ys": YS * unit}
    (value, gradient), (usual, of_usual) = likelihood(case), likelihood(LINEAR)
    assert_allclose(value + np.isfinite(YS).sum() * np.log(unit), usual, rtol=1e-12)
    assert_allclose(gradient["q"] * unit**2, of_usual["q"], rtol=1e-9)


@pytest.mark.parametrize(("width", "tolerance"), [(1e8, 1e-6), (1e18, 1e-5), (1e28, 1.0)])
def test_a_wide_prior_keeps_the_likelihood_and_the_slope_in_an_unseen_rate(width, tolerance):
    """The wider priors are to float64 what 1e8 is to float32."""
    case = LINEAR | {"mean": np.zeros(2), "p": width * np.eye(2), "r": 0.01 * np.eye(2), "us": 0 * US}
    case |= {"f": np.array([[1.0, 1], [0, 1]]), "q": np.array([[2, 3], [3, 6]]) / 600, "h": np.eye(2)}
    value, gradient = likelihood(case | {"ys": np.c_[[1, 3, 2, 5, 4, NAN, NAN], np.full(7, NAN)]})
    assert_allclose(value + np.log(width / 1e8), -187.1202246807, atol=1e-3 * tolerance + 1e-7)
    assert abs(gradient["h"][0, 1]) < tolerance


def test_padding_may_blow_up_and_a_failure_has_no_gradient():
    wild = likelihood(USUAL | {"us": np.r_[US[:5], 1e200, NAN]})
    jax.tree.map(assert_allclose, wild, likelihood(USUAL))
    for broken in ({"us": np.r_[US[:3], 1e200, US[4:]]}, {"q": -np.eye(2)}):
        value, gradient = likelihood(USUAL | broken)
        assert np.isnan(value)
        assert not any(leaf.any() for leaf in gradient.values())
    exact = LINEAR | {name: np.zeros((2, 2)) for name in "pqr"}
    assert likelihood(exact)[0] == -np.inf


def test_extended_smoothing_and_paths():
    @jax.jit
    def run(case):
        arguments, options = (model_of(case), case["ys"]), {"inputs": case["us"], "method": ji.Extended()}
        return ji.smooth(*arguments, **options), ji.sample_posterior(
            jax.random.key(0), *arguments, 4000, **options
        )

    post, paths = run(USUAL)
    found = textbook(reference.by_jacobian, USUAL)
    mean, cov, _ = expected = reference.smoothed(found)
    jax.tree.map(assert_allclose, (post.mean, post.cov, post.lag_one_cov), expected)
    assert_allclose(post.log_likelihood, found["term"].sum())
    scores = (paths.states - mean[None]) / np.sqrt(np.diagonal(cov, 0, 1, 2))[None]
    assert_allclose(scores.mean(0), 0, atol=0.06)
    assert_allclose(scores.std(0), 1, atol=0.05)

    wild = run(USUAL | {"us": np.r_[US[:5], 1e200, NAN]})[0]
    assert wild.success
    assert_allclose(wild.cov[:5], cov[:5])


def test_innovations_forecasts_and_beliefs():
    model, method = model_of(USUAL), ji.Cubature()
    found = textbook(reference.unscented(2, beta=0.0), USUAL)
    errors = ji.innovations(model, YS, inputs=US, method=method)
    assert_allclose(errors.residuals, YS - found["expected"])
    assert_allclose(errors.cov, found["s"])
    assert_allclose(errors.step_log_likelihoods, found["term"])

    ahead = ji.forecast(model, YS[:5], 2, inputs=US, method=method)
    for field, name in (
        ("mean", "mean"),
        ("cov", "cov"),
        ("observation_mean", "expected"),
        ("observation_cov", "s"),
    ):
        assert_allclose(getattr(ahead, field), found[name][5:])

    belief = ji.update(model, ji.begin(model, method=method), YS[0])
    for y, u in zip(YS[1:], US[1:], strict=True):
        belief = ji.update(model, ji.predict(model, belief, inputs=u), y)
    assert_allclose(belief.cov, found["cov"][-1])
    assert_allclose(belief.log_likelihood, found["term"].sum())


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (ji.Extended(iterations=0), "iterations is 0"),
        (ji.Unscented(alpha=0.0), "alpha is 0"),
        (ji.Unscented(kappa=-2.0), "kappa is -2"),
        (ji.GaussHermite(1), "order is 1"),
    ],
)
def test_bad_options_are_refused(method, message):
    with pytest.raises(ValueError, match=message):
        ji.filter(model_of(USUAL), YS, inputs=US, method=method)


def test_too_many_points_are_refused():
    with pytest.raises(ValueError, match="more than 20,000 points"):
        ji.GaussHermite(5).nodes(40)
