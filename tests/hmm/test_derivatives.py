"""Derivatives against autodiff of the sum over paths, which is a polynomial and so is right at zeros."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal

from jaxinf import emissions, hmm
from tests.hmm.reference import LEFT_TO_RIGHT, polynomial, unit_normal

DENSE = [[0.5, 0.3, 0.2], [0.1, 0.6, 0.3], [0.25, 0.25, 0.5]]
SYMBOLS = [[0.7, 0.3, 0.0], [0.2, 0.4, 0.4], [0.0, 0.1, 0.9]]


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def categorical(transition, dtype):
    arrays = [np.array(field, dtype) for field in ([0.6, 0.4, 0.0], transition, SYMBOLS)]
    return hmm.HMM(*arrays[:2], emissions.Categorical(arrays[2]))


def weights_of(emission, ys):
    """The likelihoods of the observed prefix of `ys`."""
    rows = []
    for y in ys[: np.flatnonzero(~np.isnan(ys))[-1] + 1]:
        if np.isnan(y):
            rows.append(jnp.ones(3))
        elif isinstance(emission, emissions.Categorical):
            rows.append(emission.probs[:, int(y)])
        elif isinstance(emission, emissions.Poisson):
            rows.append(emission.rates ** int(y) * jnp.exp(-emission.rates) / [1, 1, 2, 6][int(y)])
        else:
            density = jnp.exp(-0.5 * (y - emission.means) ** 2 / emission.variances)
            rows.append(density / jnp.sqrt(2 * np.pi * emission.variances))
    return jnp.stack(rows)


def by_paths(model, ys):
    return polynomial(model.initial, model.transition, weights_of(model.emission, ys))


def assert_same_derivative(ours, reference, model, tolerance):
    """Both take the model. The reference runs in float64, where the cases here do not underflow."""
    found = flat(ours(model))
    with jax.enable_x64(True):
        expected = flat(reference(jax.tree.map(np.float64, model)))
    assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def hessian(function):
    def of_model(model):
        vector, unravel = ravel_pytree(model)
        return jax.hessian(lambda vector: function(unravel(vector)))(vector)

    return jax.jit(of_model)


def test_hessian_of_the_likelihood_at_zeros_of_every_kind(dtype, tolerance):
    ys = np.array([0, np.nan, 2, 1, np.nan], dtype)
    ours, reference = hessian(lambda m: hmm.log_likelihood(m, ys)), hessian(lambda m: by_paths(m, ys)[0])
    for transition in DENSE, LEFT_TO_RIGHT:
        assert_same_derivative(ours, reference, categorical(transition, dtype), tolerance)


def test_gradient_at_zero_symbol_probabilities(dtype, tolerance):
    ys = np.array([2, 0, np.nan, 2, np.nan], dtype)
    ours = jax.jit(jax.grad(lambda m: hmm.log_likelihood(m, ys)))
    reference = jax.jit(jax.grad(lambda m: by_paths(m, ys)[0]))
    for transition in DENSE, [[0.9, 0.1, 0.0], [0.1, 0.8, 0.1], [0.0, 0.0, 1.0]]:
        assert_same_derivative(ours, reference, categorical(transition, dtype), tolerance)


def test_derivatives_at_a_zero_rate(x64):
    ys = np.array([0.0, 1, 2, 3])
    model = hmm.HMM(np.array([0.6, 0.4, 0]), np.array(DENSE), emissions.Poisson(np.array([0.0, 1.0, 2.9])))
    for derivative in lambda f: jax.jit(jax.grad(f)), hessian:
        ours, reference = (
            derivative(lambda m: hmm.log_likelihood(m, ys)),
            derivative(lambda m: by_paths(m, ys)[0]),
        )
        assert_same_derivative(ours, reference, model, 1e-8)


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_jacobians_of_filter_and_smoother_at_zeros(x64, jacobian):
    ys = np.array([0, np.nan, 2, 1, np.nan])

    def ours(model):
        posterior, filtered = hmm.smooth(model, ys, pairwise=True), hmm.filter(model, ys)
        smoothed = posterior.log_likelihood, posterior.probs[:4], posterior.pairwise[:3]
        return (
            *smoothed,
            posterior.transition_counts,
            filtered.probs[2],
            posterior.probs[4],
            filtered.log_likelihood,
        )

    def reference(model):
        value, probs, pairwise = by_paths(model, ys)
        forecast = probs[-1] @ model.transition
        return (
            value,
            probs,
            pairwise,
            pairwise.sum(0),
            by_paths(model, ys[:3])[1][2],
            forecast / forecast.sum(),
            value,
        )

    ours, reference = jax.jit(jacobian(ours)), jax.jit(jacobian(reference))
    for transition in DENSE, LEFT_TO_RIGHT:
        assert_same_derivative(ours, reference, categorical(transition, np.float64), 1e-8)


def test_hessian_of_a_posterior_at_zeros(x64):
    ys = np.array([0.0, 2, 1])

    def ours(model):
        posterior = hmm.smooth(model, ys)
        return posterior.probs[1, 1] + posterior.transition_counts[0, 2]

    def reference(model):
        _, probs, pairwise = by_paths(model, ys)
        return probs[1, 1] + pairwise[:, 0, 2].sum()

    assert_same_derivative(hessian(ours), hessian(reference), categorical(LEFT_TO_RIGHT, np.float64), 1e-8)


def test_derivatives_at_zeros_survive_underflow_in_float32():
    # State 0 falls 170 nats behind, yet the last observation would fit it, by way of a zero.
    ys = [0.0, 7.0, 14.0, 14.0, 6.0]
    model = unit_normal([1, 0, 0], LEFT_TO_RIGHT, [0, 7, 14], np.float32)
    model = hmm.HMM(
        model.initial, model.transition, emissions.Normal(model.emission.means, np.float32([0.6, 1, 9]))
    )

    def ours(model):
        posterior = hmm.smooth(model, ys)
        return posterior.probs, posterior.transition_counts

    def reference(model):
        _, probs, pairwise = by_paths(model, ys)
        return probs, pairwise.sum(0)

    assert_same_derivative(jax.jacrev(ours), jax.jit(jax.jacrev(reference)), model, 1e-4)


def test_a_gradient_past_the_range_at_a_zero_does_not_spoil_the_others(dtype, tolerance):
    ys = np.array([0, 0, 0, 60, 60], dtype)

    def loss(logits, means):
        emission = emissions.Normal(means, jnp.ones_like(means))
        posterior = hmm.smooth(hmm.HMM([0.5, 0.5], jax.nn.softmax(logits), emission), ys)
        return posterior.log_likelihood + posterior.probs[0, 0]

    logits = np.where(np.eye(2), 0, -np.inf).astype(dtype)
    by_logits, by_means = jax.grad(loss, (0, 1))(logits, np.array([0, 60], dtype))
    assert_allclose(by_logits, 0, atol=tolerance)
    assert_allclose(by_means, [120, 0], rtol=tolerance, atol=tolerance)


def test_gradient_matches_finite_differences_of_the_value(x64):
    rng = np.random.default_rng(0)
    emission = emissions.Normal(rng.normal(size=(3, 2)), rng.uniform(0.5, 2, (3, 2)))
    ys = np.where(rng.random((30, 2)) < 0.2, np.nan, rng.normal(size=(30, 2)))
    arguments = hmm.HMM(np.array([0.2, 0.3, 0.5]), np.array(DENSE), emission), ys
    direction = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), arguments)

    def moved(step):
        return hmm.log_likelihood(*jax.tree.map(lambda x, d: x + step * d, arguments, direction))

    gradient = jax.grad(hmm.log_likelihood, (0, 1))(*arguments)
    assert_allclose(flat(gradient) @ flat(direction), (moved(1e-6) - moved(-1e-6)) / 2e-6, rtol=1e-7)


def test_the_best_path_has_the_gradient_of_its_own_probability(x64):
    model = unit_normal([1, 0, 0], LEFT_TO_RIGHT, [0, 5, 10], np.float64)
    gradient = jax.grad(lambda m: hmm.decode(m, [0, 1, 5, 8]).log_probability)(model)
    assert_allclose(gradient.transition, [[1 / 0.9, 10, 0], [0, 0, 10], [0, 0, 0]])
    assert_allclose(gradient.emission.means, [1, 0, -2])
    assert_array_equal(gradient.initial, [1, 0, 0])
