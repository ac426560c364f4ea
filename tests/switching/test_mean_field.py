"""Mean field in switching models, against the same iteration by dense algebra on every path of regimes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinf as ji
from jaxinf.switching.variational.sweeps import like_the_bound, sweep
from jaxinf.switching.variational.terms import terms_of
from tests.switching import reference
from tests.switching.dense_mean_field import dense_sweep
from tests.switching.reference import random_parameters

pytestmark = pytest.mark.usefixtures("x64")
STEPS = 6
METHOD = ji.MeanField(tolerance=1e-26)


def series(seed):
    ys = np.random.default_rng(seed).normal(size=(STEPS, 2))
    ys[1, 0] = ys[3] = np.nan
    return ys


def smooth(p, ys):
    return ji.smooth(p.model(), ys, method=METHOD)


def singular(seed):
    """Noise of rank one along one oblique direction, by which alone the regimes' moves differ."""
    p, direction = random_parameters(seed), np.array([0.6, 1.3])
    q = np.array([0.2, 1.5])[:, None, None] * np.outer(direction, direction)
    return p._replace(
        q=q, f=p.f[0] + 0.3 * direction[:, None] * p.h[:, :1], b=p.b[0] + p.d[:, :1] * direction
    )


def exact_sensor(seed):
    p = random_parameters(seed)
    p.h[1, 0], p.d[1, 0], p.r[:, 0], p.r[:, :, 0] = p.h[0, 0], p.d[0, 0], 0, 0
    return p


@pytest.mark.parametrize("seed", range(4))
def test_the_posterior_is_a_fixed_point_of_dense_updates_and_its_bound_rises_to_below_the_likelihood(seed):
    p, ys = random_parameters(seed), series(seed)
    if seed == 3:
        p = p._replace(initial=np.array([1.0, 0]), transition=np.array([[0.7, 0.3], [0, 1]]))
    found = smooth(p, ys).raise_if_failed()
    for a, b in zip(
        (found.lower_bound, found.probs, found.mean, found.cov), dense_sweep(p, ys, found.probs), strict=True
    ):
        np.testing.assert_allclose(a, b, atol=1e-7)
    assert np.diff(found.history).min() > -1e-12
    assert found.lower_bound < reference.smoothed(p, ys).log_likelihood


@pytest.mark.parametrize("make", [random_parameters, singular, exact_sensor])
@pytest.mark.parametrize("case", ["alike", "known path"])
def test_the_bound_is_tight_if_regimes_and_states_are_independent(make, case):
    p, ys = make(5), series(5)
    ys[-1] = np.nan  # so the last state is a forecast
    if case == "alike":
        p = reference.Parameters(*p[:2], *(np.stack([a[0], a[0]]) for a in p[2:]))
    else:
        p = p._replace(initial=np.array([0.0, 1]), transition=np.array([[0.0, 1], [1, 0]]))
    found, exact = smooth(p, ys), reference.smoothed(p, ys)
    np.testing.assert_allclose(found.lower_bound, exact.log_likelihood, atol=1e-9)
    for name in "probs", "mean", "cov":
        np.testing.assert_allclose(getattr(found, name), getattr(exact, name), atol=1e-9)


@pytest.mark.parametrize("make", [singular, exact_sensor])
def test_singular_noise_is_the_limit_of_regular_noise(make):
    p, ys = make(6), series(6)
    found = smooth(p, ys).raise_if_failed()
    bound, probs, mean, _ = dense_sweep(
        p._replace(q=p.q + 1e-7 * np.eye(2), r=p.r + 1e-7 * np.eye(2)), ys, found.probs
    )
    for a, b in (found.lower_bound, bound), (found.probs, probs), (found.mean, mean):
        np.testing.assert_allclose(a, b, atol=1e-4)


def test_regimes_that_differ_where_there_is_no_noise_are_refused_by_name():
    p, ys = singular(0), series(0)
    for name, other in [
        ("transition", p._replace(f=random_parameters(0).f)),
        ("transition", p._replace(q=np.stack([p.q[0], np.diag([0.0, 1])]))),
        ("transition", p._replace(q=np.stack([p.q[0], np.eye(2)]))),
        ("initial", p._replace(cov=0 * p.cov)),
        ("emission", p._replace(r=0 * p.r)),
    ]:
        with pytest.raises(ValueError, match=f"regimes.{name}.cov is singular"):
            smooth(other, ys)


def test_units_and_padding_change_nothing():
    p, ys = random_parameters(7), series(7)
    ys[4:] = np.nan
    found = smooth(p, ys)
    np.testing.assert_allclose(found.lower_bound, dense_sweep(p, ys[:3], found.probs[:3])[0], atol=1e-9)
    s, u = np.array([1e-8, 1e5]), np.array([1e7, 1e-3])
    moves = p.f * np.outer(s, 1 / s), p.q * np.outer(s, s), p.b * s
    sensors = p.h * np.outer(u, 1 / s), p.r * np.outer(u, u), p.d * u
    scaled = smooth(
        reference.Parameters(*p[:2], p.mean * s, p.cov * np.outer(s, s), *moves, *sensors), ys * u
    )
    np.testing.assert_allclose(scaled.probs, found.probs, atol=1e-7)
    np.testing.assert_allclose(np.asarray(scaled.mean) / s, found.mean, atol=1e-7)


def test_the_gradient_of_the_bound_is_that_of_differences():
    p, ys = random_parameters(1), series(1)
    direction = reference.Parameters(*(a - b for a, b in zip(random_parameters(2), p, strict=True)))

    # This is what the bound's rule differentiates. The rule for the other fields takes long to trace.
    def of_parameters(p, probs):
        terms = terms_of(p.model().regimes, ys, None)
        chain = p.initial, p.transition
        return like_the_bound(*chain, terms, sweep(*jax.lax.stop_gradient((*chain, terms)), probs))

    gradient = jax.jit(jax.grad(of_parameters))(jax.tree.map(jnp.asarray, p), smooth(p, ys).probs)
    ends = [
        smooth(jax.tree.map(lambda a, d, h=h: a + h * d, p, direction), ys).lower_bound for h in (1e-5, -1e-5)
    ]
    slope = sum(np.vdot(g, d) for g, d in zip(gradient, direction, strict=True))
    np.testing.assert_allclose(slope, (ends[0] - ends[1]) / 2e-5, rtol=1e-6)
