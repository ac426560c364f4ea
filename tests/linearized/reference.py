"""The textbook's Gaussian filter and smoother, on dense covariances."""

import itertools

import numpy as np


def by_jacobian(function, mean, cov):
    """The mean and covariance of function(x), and its covariance with x."""
    jacobian = np.array([function(mean + 1e-30j * axis).imag / 1e-30 for axis in np.eye(len(mean))]).T
    return function(mean), jacobian @ cov @ jacobian.T, cov @ jacobian.T


def by_points(nodes, of_mean, of_cov):
    def moments(function, mean, cov):
        steps = nodes @ np.linalg.cholesky(cov).T
        values = np.array([function(mean + step) for step in steps])
        errors = values - of_mean @ values
        return of_mean @ values, errors.T * of_cov @ errors, steps.T * of_cov @ errors

    return moments


def unscented(n, alpha=1.0, beta=2.0, kappa=0.0):
    spread = alpha**2 * (n + kappa)
    weights = np.r_[1 - n / spread, np.full(2 * n, 1 / (2 * spread))]
    nodes = np.sqrt(spread) * np.r_[np.zeros((1, n)), np.eye(n), -np.eye(n)]
    return by_points(nodes, weights, weights + np.eye(2 * n + 1)[0] * (1 - alpha**2 + beta))


def hermite(n, order):
    points, weights = np.polynomial.hermite.hermgauss(order)
    weights = np.prod(list(itertools.product(weights / np.sqrt(np.pi), repeat=n)), axis=1)
    return by_points(np.sqrt(2) * np.array(list(itertools.product(points, repeat=n))), weights, weights)


def filtered(moments, mean, cov, move, q, look, r, ys, us):
    """A dict of what each step finds."""
    steps, cross = [], cov
    for t, (y, u) in enumerate(zip(ys, us, strict=True)):
        if t:
            mean, cov, cross = moments(lambda x, u=u: move(x, u), mean, cov)
            cov = cov + q
        expected, s, c = moments(look, mean, cov)
        step = {"prior": mean, "prior_cov": cov, "cross": cross, "expected": expected, "s": s + r}
        seen = ~np.isnan(y)
        s, c, error = (s + r)[np.ix_(seen, seen)], c[:, seen], (y - expected)[seen]
        gain = c @ np.linalg.inv(s)
        mean, cov = mean + gain @ error, cov - gain @ c.T
        term = -(np.linalg.slogdet(2 * np.pi * s)[1] + error @ np.linalg.solve(s, error)) / 2
        steps.append(step | {"mean": mean, "cov": cov, "term": term})
    return {name: np.array([step[name] for step in steps]) for name in steps[0]}


def smoothed(found):
    means, covs, lag_one = found["mean"].copy(), found["cov"].copy(), found["cov"][1:].copy()
    for t in reversed(range(len(means) - 1)):
        gain = found["cross"][t + 1] @ np.linalg.inv(found["prior_cov"][t + 1])
        means[t] += gain @ (means[t + 1] - found["prior"][t + 1])
        covs[t] += gain @ (covs[t + 1] - found["prior_cov"][t + 1]) @ gain.T
        lag_one[t] = covs[t + 1] @ gain.T
    return means, covs, lag_one
