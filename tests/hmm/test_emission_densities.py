"""The multivariate, mixed, binary and user-written emissions, against SciPy and against their own draws."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxinf as ji
from jaxinf import emissions
from tests.hmm.densities import log_table

RNG = np.random.default_rng(0)
ROOTS = RNG.normal(size=(2, 2, 3, 3))
MEANS, COVS = RNG.normal(size=(2, 2, 3)), ROOTS @ ROOTS.mT + np.eye(3) / 2
WEIGHTS = np.array([[0.3, 0.7], [0.6, 0.4]])
GAPS = np.array([[i & 1, i & 2, i & 4] for i in range(8)]) > 0
REALS, BITS = (np.where(GAPS, np.nan, x) for x in (RNG.normal(size=(8, 3)), RNG.integers(2, size=(8, 3))))
MIXTURE = emissions.Mixture(WEIGHTS, emissions.MultivariateNormal(MEANS, COVS))
BERNOULLI = emissions.Bernoulli(RNG.uniform(0.1, 0.9, (2, 3)))


@jax.jit
def table(emission, ys):
    return emission.evidence(ys).merged()


@pytest.mark.parametrize(("emission", "ys"), [(MIXTURE, REALS), (BERNOULLI, BITS)], ids=["mixture", "bits"])
def test_values_and_gradients_with_every_pattern_of_gaps(x64, emission, ys):
    direction = jax.tree.map(lambda leaf: np.cos(100 * leaf), emission)
    ahead, behind = (jax.tree.map(lambda x, d, h=h: x + h * d, emission, direction) for h in (1e-6, -1e-6))
    (_, values), gradient = jax.jit(
        jax.value_and_grad(lambda e: (table(e, ys).sum(), table(e, ys)), has_aux=True)
    )(emission)
    assert_allclose(values, log_table(emission, ys), 1e-12, 1e-14)
    along = sum(map(np.vdot, jax.tree.leaves(gradient), jax.tree.leaves(direction)))
    assert_allclose(along, (log_table(ahead, ys) - log_table(behind, ys)).sum() / 2e-6, 1e-6)


@pytest.mark.parametrize("size", [3, 14])
def test_a_shared_covariance_far_from_the_origin_in_float32(size):
    rng = np.random.default_rng(1)
    means, ys = (np.float32(1e4 + rng.normal(size=(n, size))) for n in (2, 5))
    ys[0, 1], ys[1] = np.nan, np.nan
    emission = emissions.MultivariateNormal(means, np.float32(np.eye(size) + 0.5))
    assert_allclose(table(emission, ys), log_table(emission, ys), 1e-5)


def test_derivatives_at_probabilities_of_zero_and_one(x64):
    def likelihood(emission, y):
        log, factor = emission.evidence(jnp.array([y]))
        return (factor * jnp.exp(log))[0, 0]

    of_bits = jax.jit(jax.hessian(lambda p: likelihood(emissions.Bernoulli(p[None]), [1.0, 0.0, 1.0])))
    assert_allclose(of_bits(np.array([0, 1, 0.5])), [[0, -0.5, 0], [-0.5, 0, 0], [0, 0, 0]])
    rates = emissions.Poisson(np.array([[2.0, 1.0]]))
    of_weights = jax.jit(jax.grad(lambda w: likelihood(emissions.Mixture(w[None], rates), [1.0])))
    assert_allclose(of_weights(np.array([1.0, 0.0])), [2 * np.exp(-2), np.exp(-1)])


@pytest.mark.parametrize("emission", [MIXTURE, BERNOULLI], ids=["mixture", "bits"])
def test_draws_have_the_stated_moments(emission):
    emission = emission.as_arrays(np.dtype("float32"))
    draws, (means, covs) = jax.jit(
        lambda e: (e.sample(jax.random.key(0), np.arange(80_000) % 2), e.moments())
    )(emission)
    for k in range(2):
        own, deviations = np.asarray(draws)[k::2], np.sqrt(np.diagonal(covs[k]))
        assert (abs(own.mean(0) - means[k]) < 0.02 * deviations).all()
        assert (abs(np.cov(own.T) - covs[k]) < 0.04 * np.outer(deviations, deviations)).all()


def test_a_custom_density_never_sees_a_missing_step():
    def exponential(rates, y):
        return jnp.log(rates * y) - jnp.log(y) - rates * y

    emission = emissions.Custom(exponential, [1.0, 2.0], lambda rates, key, k: rates[k]).as_arrays(
        np.dtype("float32")
    )
    gradient = jax.jit(jax.grad(lambda e, ys: table(e, ys).sum()))
    assert_allclose(gradient(emission, np.float32([[np.nan], [3]])).parameters, [-2, -2.5], 1e-6)
    assert_allclose(gradient(emission, np.float32([[np.nan], [np.nan]])).parameters, 0)
    assert jax.jit(lambda e: e.sample(jax.random.key(0), np.array([1, 0])))(emission).tolist() == [2, 1]
    assert not emission.observation_checks(np.float32([[-1]]))[0].holds.any()


@pytest.mark.parametrize(
    ("emission", "message"),
    [
        (emissions.MultivariateNormal(MEANS[0], np.ones((2, 3))), "Normal takes variances alone"),
        (
            emissions.Mixture(WEIGHTS, emissions.Poisson(np.ones((2, 3)))),
            r"components.rates has shape \(2, 3\)",
        ),
        (emissions.Mixture(WEIGHTS, MIXTURE), "components is a Mixture"),
        (emissions.Custom(lambda _, y: y, []), r"gives shape \(3,\) for one observation"),
        (emissions.Custom([1.0], len), "not a function"),
    ],
)
def test_bad_emissions_are_refused(emission, message):
    with pytest.raises(ValueError, match=message):
        ji.log_likelihood(ji.HMM(WEIGHTS[0], WEIGHTS, emission), REALS)


def test_singular_and_lopsided_covariances_are_invalid():
    covs = np.float32([[[1, 0.5], [0.5, 1]], [[1, 1], [1, 1]], [[1, 0.5], [0, 1]]])
    holds = jax.jit(lambda e: e.parameter_checks()[1].holds)(emissions.MultivariateNormal(covs[:, 0], covs))
    assert holds.tolist() == [True, False, False]
