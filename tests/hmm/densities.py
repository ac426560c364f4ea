"""The emissions' log-likelihoods from SciPy, and a forward pass in NumPy."""

import numpy as np
from scipy import stats
from scipy.special import logsumexp, xlog1py, xlogy

import jaxinf as ji
from jaxinf import emissions


def log_table(emission, ys):
    """The log-likelihood of each state, or each component, at each step."""
    ys = np.reshape(ys, (len(ys), -1)).astype(float)
    match emission:
        case emissions.Mixture(weights, components):
            with np.errstate(divide="ignore"):
                logs = logsumexp(log_table(components, ys) + np.log(weights), -1)
            return np.where(np.isnan(ys).all(1, keepdims=True), 0, logs)
        case emissions.MultivariateNormal(means, covs):
            return _marginal_densities(np.float64(means), np.float64(covs), ys)
        case emissions.Categorical(probs):
            logs = np.moveaxis(np.log(probs), -1, 0)
            return np.array([0 * logs[0] if np.isnan(y) else logs[int(y)] for y in ys[:, 0]])
        case emissions.Normal(means, variances):
            return _independent(stats.norm.logpdf, ys, means, np.sqrt(variances))
        case emissions.Poisson(rates):
            return _independent(stats.poisson.logpmf, ys, rates)
        case emissions.Bernoulli(probs):
            return _independent(lambda y, p: xlogy(y, p) + xlog1py(1 - y, -p), ys, probs)


def _independent(log_density, ys, *parameters):
    parameters = [np.float64(p)[..., None] if ys.shape[1] == 1 else np.float64(p) for p in parameters]
    ys = np.expand_dims(ys, tuple(range(1, parameters[0].ndim)))
    return np.where(np.isnan(ys), 0, log_density(ys, *parameters)).sum(-1)


def _marginal_densities(means, covs, ys):
    covs, logs = (
        np.broadcast_to(covs, (*means.shape, means.shape[-1])),
        np.zeros((len(ys), *means.shape[:-1])),
    )
    for seen in np.unique(~np.isnan(ys), axis=0):
        steps = np.flatnonzero((~np.isnan(ys) == seen).all(1))
        for k in np.ndindex(means.shape[:-1]) if seen.any() else ():
            marginal = stats.multivariate_normal(means[k][seen], covs[k][np.ix_(seen, seen)])
            logs[(steps, *k)] = marginal.logpdf(ys[steps][:, seen])
    return logs


def dense(transition):
    if not isinstance(transition, ji.Banded):
        return np.float64(transition)
    probs, matrix = np.float64(transition.probs), np.zeros((len(transition.probs),) * 2)
    for i, j in zip(*np.nonzero(probs), strict=True):
        matrix[i, i + j - transition.lower] = probs[i, j]
    return matrix


def log_likelihood(model, sequences):
    """The sum over sequences, each on its own."""
    matrix, total = dense(model.transition), 0.0
    initial = (
        np.linalg.matrix_power(matrix, 4096)[0] if isinstance(model.initial, ji.Stationary) else model.initial
    )
    tables = np.split(
        log_table(model.emission, np.concatenate(sequences)), np.cumsum([len(s) for s in sequences])
    )
    for table in tables:
        probs = np.float64(initial)
        for weights in np.exp(table):
            scale = probs @ weights
            total, probs = total + np.log(scale), probs * weights / scale @ matrix
    return total
