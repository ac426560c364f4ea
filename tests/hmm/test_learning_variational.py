"""The lower bound of variational Bayes, against the evidence in closed form, summed over all paths."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import betaln, gammaln, logsumexp, multigammaln

import jaxinf as ji
from jaxinf import emissions, priors
from jaxinf.emissions.rules import Rules
from jaxinf.learning.conjugate import divergence

REALS = np.array([[0.3, 1.0], [-0.5, 0.2], [0.1, 0.9], [9.0, 7.5], [8.2, 8.0], [0.4, -0.3]])
COUNTS = np.array([1.0, 0, 2, 9, 12, 1])
CENTRE, STRENGTH, DOF, SCALE = 2.0, 0.05, 4.0, 1.5
JOINT = priors.NormalInverseWishart(CENTRE, STRENGTH, DOF, SCALE)


def of_counts(counts, concentration):
    total = concentration * len(counts)
    return (
        (gammaln(counts + concentration) - gammaln(concentration)).sum()
        + gammaln(total)
        - gammaln(total + sum(counts))
    )


def of_gaussians(*groups):
    """The evidence of groups of rows that have their own means and one covariance."""
    size, count = groups[0].shape[1], sum(map(len, groups))
    scale, value = SCALE * np.eye(size), 0.0
    for offsets in (group - CENTRE for group in groups):
        total, strength = offsets.sum(0), STRENGTH + len(offsets)
        scale = scale + offsets.T @ offsets - np.outer(total, total) / strength
        value += size / 2 * np.log(STRENGTH / strength)
    value += (
        multigammaln((DOF + count) / 2, size) - multigammaln(DOF / 2, size) - count * size / 2 * np.log(np.pi)
    )
    return value + (DOF * size * np.log(SCALE) - (DOF + count) * np.linalg.slogdet(scale)[1]) / 2


def of_poisson(ys):
    return (
        gammaln(2 + ys.sum())
        - (2 + ys.sum()) * np.log(0.5 + len(ys))
        + 2 * np.log(0.5)
        - gammaln(ys + 1).sum()
    )


def each(evidence):
    return lambda *groups: sum(map(evidence, groups))


@jax.jit
def bound_given(emission, prior, ys, weights):
    """The emission's part of the bound after one M-step with known states, and its posteriors."""
    shaped = {name: emission.shaped_prior(name, one, "prior") for name, one in prior.items()}
    rules = Rules(emission.patterns(), shaped, {})
    emission, posteriors, _ = emission.fitted(emission.statistics(ys, weights, rules), rules)
    value = (weights * emission.expected(ys, rules._replace(posteriors=posteriors))).sum()
    value -= sum(divergence(posteriors[name], shaped[name]) for name in prior)
    return value, {name: emission.presented(name, one) for name, one in posteriors.items()}


CASES = {
    "diagonal": (
        emissions.Normal(np.array([[0.0, 0], [8, 8]]), np.ones((2, 2))),
        REALS,
        {"": JOINT},
        each(lambda ys: of_gaussians(ys[:, :1]) + of_gaussians(ys[:, 1:])),
    ),
    "shared": (
        emissions.MultivariateNormal([[0, 0], [8, 8]], np.eye(2)),
        REALS,
        {"": JOINT},
        of_gaussians,
    ),
    "counts": (
        emissions.Poisson([1.0, 9.0]),
        COUNTS,
        {"rates": priors.Gamma(2, 0.5)},
        each(of_poisson),
    ),
    "bits": (
        emissions.Bernoulli([0.2, 0.8]),
        1.0 * (COUNTS > 1),
        {"probs": priors.Beta(2, 0.5)},
        each(lambda ys: betaln(2 + ys.sum(), 0.5 + (1 - ys).sum()) - betaln(2, 0.5)),
    ),
    "symbols": (
        emissions.Categorical([[0.4, 0.4, 0.2], [0.1, 0.1, 0.8]]),
        np.minimum(COUNTS, 2),
        {"probs": priors.Dirichlet(0.7)},
        each(lambda ys: of_counts(np.bincount(ys.astype(int), minlength=3), 0.7)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_bound_is_the_evidence_when_the_states_are_known(x64, name):
    emission, ys, prior, evidence = CASES[name]
    weights = np.eye(2)[np.arange(6) % 2]
    value, posteriors = bound_given(emission.as_arrays(ys.dtype), prior, ys.reshape(6, -1), weights)
    assert_allclose(value, evidence(ys[::2], ys[1::2]), 1e-10)
    if name == "shared":
        assert_allclose(posteriors[""].mean, (weights.T @ ys + STRENGTH * CENTRE) / (3 + STRENGTH))
        assert posteriors[""].dof == DOF + 6


def test_the_bound_keeps_its_digits_in_float32():
    ys = np.float32(np.random.default_rng(0).normal(size=(50_000, 2)) @ [[1, 0.5], [0, 2]])
    emission = emissions.Mixture([[1.0]], emissions.MultivariateNormal([[[0, 0]]], [[np.eye(2)]]))
    prior = {"components": JOINT, "weights": priors.Dirichlet(1.0)}
    value, posteriors = bound_given(emission.as_arrays(ys.dtype), prior, ys, np.ones_like(ys[:, :1]))
    assert posteriors["components"].scale.shape == (1, 1, 2, 2)
    assert_allclose(value, of_gaussians(np.float64(ys)), 2e-6)


def fitted(initial, transition):
    start = ji.HMM(initial, transition, emissions.Normal(np.array([[0.0, 0], [8, 8]]), np.ones((2, 2))))
    prior = {"emission": JOINT, "transition": priors.Dirichlet(0.6)}
    fit = ji.fit(start, REALS, prior=prior, method=ji.VariationalBayes())
    assert fit.success and np.diff(fit.history).min() > -1e-10
    return fit


def test_the_bound_is_the_evidence_when_only_one_state_is_reached(x64):
    fit = fitted([1.0, 0.0], [[1.0, 0.0], [0.5, 0.5]])
    assert_allclose(fit.objective, CASES["diagonal"][3](REALS), 1e-10)
    assert_allclose(fit.posterior["transition"].concentration, [[5.6, 0], [0.6, 0.6]])
    assert_allclose(fit.posterior["emission"].dof, [[DOF + 6] * 2, [DOF] * 2])


def test_the_bound_lies_between_the_best_path_and_the_evidence(x64):
    fit, terms = fitted([0.5, 0.5], [[0.8, 0.2], [0.3, 0.7]]), []
    # The initial distribution has no prior, and so is the point that makes the bound highest.
    initial = np.maximum(fit.model.initial, 1e-300)
    for path in map(np.array, itertools.product(range(2), repeat=len(REALS))):
        moves = np.bincount(2 * path[:-1] + path[1:], minlength=4).reshape(2, 2)
        of_path = np.log(initial[path[0]]) + sum(of_counts(row, 0.6) for row in moves)
        terms.append(of_path + CASES["diagonal"][3](REALS[path == 0], REALS[path == 1]))
    assert max(terms) - 1e-6 <= fit.objective <= logsumexp(terms) and initial[0] > 0.99
