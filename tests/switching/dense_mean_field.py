"""A sweep of mean field, by dense algebra on all states and a sum over every path of regimes."""

import itertools

import numpy as np
from scipy.special import logsumexp


def quadratics(p, ys):
    """Each regime's log p(x[t], y[t] | x[t − 1]) as −½ vᵀ M v, where v holds all states and a one."""
    (steps, _), (count, n) = ys.shape, p.mean.shape
    x, one = np.eye(steps * n + 1)[:-1].reshape(steps, n, -1), np.eye(steps * n + 1)[-1]
    b = np.broadcast_to(p.b, (steps, count, n))
    found = np.zeros((steps, count, len(one), len(one)))
    for t, k in np.ndindex(steps, count):
        seen = ~np.isnan(ys[t])
        move = x[t] - (p.f[k] @ x[t - 1] + np.outer(b[t, k], one) if t else np.outer(p.mean[k], one))
        sensor = (p.h[k] @ x[t] + np.outer(p.d[k] - np.nan_to_num(ys[t]), one))[seen]
        for rows, cov in (move, p.q[k] if t else p.cov[k]), (sensor, p.r[k][np.ix_(seen, seen)]):
            found[t, k] += rows.T @ np.linalg.solve(cov, rows)
            found[t, k, -1, -1] += np.linalg.slogdet(2 * np.pi * cov)[1]
    return found


def dense_sweep(p, ys, probs):
    """The bound, the next probabilities, and the states' means and covariances."""
    each, (count, n) = quadratics(p, ys), p.mean.shape
    total = np.einsum("tk,tkij->ij", probs, each)
    cov = np.linalg.inv(total[:-1, :-1])
    mean = np.append(-np.linalg.solve(total[:-1, :-1], total[:-1, -1]), 1)
    log = -np.einsum("tkij,ij->tk", each, np.pad(cov, (0, 1)) + np.outer(mean, mean)) / 2
    paths = np.array(list(itertools.product(range(count), repeat=len(ys))))
    with np.errstate(divide="ignore"):
        logs = np.log(p.initial[paths[:, 0]] * p.transition[paths[:, :-1], paths[:, 1:]].prod(1))
    logs += log[np.arange(len(ys)), paths].sum(1)
    bound = logsumexp(logs) + np.linalg.slogdet(2 * np.pi * np.e * cov)[1] / 2
    probs = np.tensordot(np.exp(logs - logsumexp(logs)), np.eye(count)[paths], 1)
    return bound, probs, mean[:-1].reshape(-1, n), np.einsum("titj->tij", cov.reshape(len(ys), n, len(ys), n))
