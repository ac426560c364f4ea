"""Dense NumPy references, which share nothing with the package."""

import numpy as np
from scipy import special, stats

_PLACES, _WEIGHTS = np.polynomial.legendre.leggauss(12)


def poisson(y, eta):
    return y * eta - np.exp(np.minimum(eta, 600)) - special.gammaln(y + 1)


def bernoulli(y, eta):
    return special.log_expit((2 * y - 1) * eta)


def student(scale, dof):
    return lambda y, eta: stats.t.logpdf(y, dof, eta, scale)


def tilted(log_likelihood, mean, variance, landmarks=()):
    """The log-mass, mean and variance of a Gaussian times a likelihood, on a very fine graded grid."""
    deviation = np.sqrt(variance)
    ladder = np.concatenate([[0], np.geomspace(1e-7, 1e7, 500), -np.geomspace(1e-7, 1e7, 500)])
    edges = np.concatenate([mean + deviation * np.linspace(-40, 40, 161), *(x + ladder for x in landmarks)])
    for _ in range(2):
        best = edges[np.argmax(log_likelihood(edges) - (edges - mean) ** 2 / (2 * variance))]
        edges = np.unique(np.concatenate([edges, best + deviation * ladder]))
    halves = np.diff(edges)[:, None] / 2
    x = edges[:-1, None] + halves * (1 + _PLACES)
    logs = log_likelihood(x) - (x - mean) ** 2 / (2 * variance) - np.log(2 * np.pi * variance) / 2
    weights = halves * _WEIGHTS * np.exp(logs - logs.max())
    centre = np.average(x, weights=weights)
    return logs.max() + np.log(weights.sum()), centre, np.average((x - centre) ** 2, weights=weights)


def joint_prior(mean, cov, matrix, noise, drifts):
    """The mean and covariance of all states, stacked. There is one drift for each transition."""
    steps, n = len(drifts) + 1, len(mean)
    spread = np.linalg.inv(np.eye(steps * n) - np.kron(np.eye(steps, k=-1), matrix))
    sources = np.kron(np.eye(steps), noise)
    sources[:n, :n] = cov
    return spread @ np.concatenate([mean, *drifts]), spread @ sources @ spread.T


def propagate(prior, rows, biases, ys, log_likelihood, sweeps, power=None):
    """Sequential EP on a dense Gaussian: mean, covariance, log-likelihood. One sweep is the filter."""
    (mean, cov), total = prior, 0.0
    seen, power = np.flatnonzero(~np.isnan(ys)), np.ones(len(ys)) if power is None else power
    precisions, shifts, constants = np.zeros((3, len(ys)))
    for _ in range(sweeps):
        for i in seen:
            row, share = rows[i], power[i]
            centre, variance = row @ mean, row @ cov @ row
            wide = 1 / (1 / variance - share * precisions[i])
            middle = wide * (centre / variance - share * shifts[i])
            mass, first, second = _on_grid(
                lambda x, i=i, share=share: share * log_likelihood(ys[i], x + biases[i]), middle, wide
            )
            precision, shift = (1 / second - 1 / wide) / share, (first / second - middle / wide) / share
            constants[i] = (mass + (np.log(wide / second) + middle**2 / wide - first**2 / second) / 2) / share
            more, further, gain = precision - precisions[i], shift - shifts[i], cov @ row
            growth = 1 + more * variance
            total += (
                (2 * centre * further + further**2 * variance - more * centre**2) / growth - np.log(growth)
            ) / 2
            mean, cov = (
                mean + gain * (further - more * centre) / growth,
                cov - np.outer(gain, gain) * more / growth,
            )
            precisions[i], shifts[i] = precision, shift
    return mean, cov, total + constants.sum()


def _on_grid(log_likelihood, mean, variance):
    z = np.linspace(-12, 12, 1501)
    weights = np.exp(log_likelihood(mean + np.sqrt(variance) * z) - z**2 / 2)
    centre = np.average(z, weights=weights)
    mass = np.log(weights.sum() * (z[1] - z[0]) / np.sqrt(2 * np.pi))
    return mass, mean + np.sqrt(variance) * centre, variance * np.average((z - centre) ** 2, weights=weights)
