"""The lower bound of variational Bayes, against the evidence in closed form, summed over all paths."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import betaln, gammaln, logsumexp, multigammaln

import jaxinf as ji
from jaxinf import emissions, priors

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


def bound(initial, transition, emission, ys, prior):
    fit = ji.fit(ji.HMM(initial, transition, emission), ys, prior=prior, method=ji.VariationalBayes(200))
    assert fit.success and np.diff(fit.history).min() > -1e-10
    return fit


CASES = {
    "diagonal": (
        emissions.Normal(np.array([[0.0, 0], [8, 8]]), np.ones((2, 2))),
        REALS,
        {"emission": JOINT},
        each(lambda ys: of_gaussians(ys[:, :1]) + of_gaussians(ys[:, 1:])),
    ),
    "shared": (
        emissions.MultivariateNormal([[0, 0], [8, 8]], np.eye(2)),
        REALS,
        {"emission": JOINT},
        of_gaussians,
    ),
    "counts": (
        emissions.Poisson([1.0, 9.0]),
        COUNTS,
        {"emission.rates": priors.Gamma(2, 0.5)},
        each(of_poisson),
    ),
    "bits": (
        emissions.Bernoulli([0.2, 0.8]),
        1.0 * (COUNTS > 1),
        {"emission.probs": priors.Beta(2, 0.5)},
        each(lambda ys: betaln(2 + ys.sum(), 0.5 + (1 - ys).sum()) - betaln(2, 0.5)),
    ),
    "symbols": (
        emissions.Categorical([[0.4, 0.4, 0.2], [0.1, 0.1, 0.8]]),
        np.minimum(COUNTS, 2),
        {"emission.probs": priors.Dirichlet(0.7)},
        each(lambda ys: of_counts(np.bincount(ys.astype(int), minlength=3), 0.7)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_bound_is_the_evidence_when_the_path_is_certain(x64, name):
    emission, ys, prior, evidence = CASES[name]
    fit = bound(
        [1.0, 0.0], [[0.0, 1.0], [1.0, 0.0]], emission, ys, prior | {"transition": priors.Dirichlet(0.6)}
    )
    assert_allclose(fit.objective, evidence(ys[::2], ys[1::2]), 1e-10)
    assert_allclose(fit.posterior["transition"].concentration, [[0, 3.6], [2.6, 0]])
    if name == "shared":
        sums = np.array([ys[::2].sum(0), ys[1::2].sum(0)])
        assert_allclose(fit.posterior["emission"].mean, (sums + STRENGTH * CENTRE) / (3 + STRENGTH))
        assert fit.posterior["emission"].dof == DOF + 6


@pytest.mark.parametrize("name", ["diagonal", "counts"])
def test_the_bound_stays_below_the_evidence(x64, name):
    emission, ys, prior, evidence = CASES[name]
    fit = bound(
        [0.5, 0.5], [[0.8, 0.2], [0.3, 0.7]], emission, ys, prior | {"transition": priors.Dirichlet(0.6)}
    )
    # The initial distribution has no prior, and so is the point that makes the bound highest.
    terms = []
    for path in map(np.array, itertools.product(range(2), repeat=len(ys))):
        moves = np.bincount(2 * path[:-1] + path[1:], minlength=4).reshape(2, 2)
        of_path = np.log(max(fit.model.initial[path[0]], 1e-300)) + sum(of_counts(row, 0.6) for row in moves)
        terms.append(of_path + evidence(ys[path == 0], ys[path == 1]))
    assert max(terms) - 1e-6 <= fit.objective <= logsumexp(terms) and fit.model.initial[0] > 0.99


def test_the_bound_is_the_evidence_for_one_state_in_float32():
    ys = np.random.default_rng(0).normal(size=(5000, 2)).astype(np.float32) @ np.float32([[1, 0.5], [0, 2]])
    emission = emissions.Mixture([[1.0]], emissions.MultivariateNormal([[[0, 0]]], [[np.eye(2)]]))
    prior = {"emission.components": JOINT, "emission.weights": priors.Dirichlet(1)}
    fit = ji.fit(ji.HMM([1.0], [[1.0]], emission), ys, prior=prior, method=ji.VariationalBayes(200))
    assert fit.success and fit.posterior["emission.components"].scale.shape == (1, 1, 2, 2)
    assert_allclose(fit.objective, of_gaussians(np.float64(ys)), 2e-6)
