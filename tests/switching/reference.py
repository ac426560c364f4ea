"""Exact inference in a switching model, by dense algebra on every path of regimes."""

import itertools
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

import jaxinf as ji


class Parameters(NamedTuple):
    """A model in NumPy. All but `transition` have a first axis of regimes."""

    initial: np.ndarray
    transition: np.ndarray
    mean: np.ndarray
    cov: np.ndarray
    f: np.ndarray
    q: np.ndarray
    b: np.ndarray
    h: np.ndarray
    r: np.ndarray
    d: np.ndarray

    def model(self):
        parts = ji.LinearGaussian(self.f, self.q, self.b), ji.LinearGaussian(self.h, self.r, self.d)
        regimes = ji.LinearGaussianSSM(ji.Gaussian(self.mean, self.cov), *parts)
        return ji.SwitchingSSM(self.initial, self.transition, regimes)


def random_parameters(seed, regimes=2, n=2, m=2):
    rng = np.random.default_rng(seed)

    def normal(*shape):
        return rng.normal(size=(regimes, *shape))

    def cov(size):
        root = normal(size, size)
        return root @ root.swapaxes(1, 2) / size + 0.1 * np.eye(size)

    chain = rng.dirichlet(np.full(regimes, 3.0), regimes + 1)
    moves = 0.9 * np.linalg.qr(normal(n, n))[0], 0.3 * cov(n), 0.5 * normal(n)
    sensors = normal(m, n), cov(m), 0.5 * normal(m)
    return Parameters(chain[0], (chain[1:] + np.eye(regimes)) / 2, normal(n), cov(n), *moves, *sensors)


def given_path(p, path, ys):
    """log p(ys | path), and the means (time, n) and joint covariance (time, n, time, n) of the states."""
    steps, n, m = len(path), p.mean.shape[1], p.d.shape[1]
    mean, lift, noise = np.zeros((steps, n)), np.zeros((steps, n, steps, n)), np.zeros((steps, n, steps, n))
    h, r = np.zeros((steps, m, steps, n)), np.zeros((steps, m, steps, m))
    for t, s in enumerate(path):
        mean[t] = p.f[s] @ mean[t - 1] + p.b[s] if t else p.mean[s]
        lift[t] = np.tensordot(p.f[s], lift[t - 1], 1) if t else 0
        lift[t, :, t], noise[t, :, t] = np.eye(n), p.q[s] if t else p.cov[s]
        h[t, :, t], r[t, :, t] = p.h[s], p.r[s]
    lift, seen = lift.reshape(steps * n, -1), ~np.isnan(ys).ravel()
    cov, h = lift @ noise.reshape(lift.shape) @ lift.T, h.reshape(steps * m, -1)[seen]
    error = (ys - p.d[list(path)]).ravel()[seen] - h @ mean.ravel()
    spread = h @ cov @ h.T + r.reshape(steps * m, -1)[np.ix_(seen, seen)]
    gain = np.linalg.solve(spread, h @ cov).T
    log_density = -(np.linalg.slogdet(2 * np.pi * spread)[1] + error @ np.linalg.solve(spread, error)) / 2
    return log_density, mean + (gain @ error).reshape(steps, n), (cov - gain @ h @ cov).reshape(noise.shape)


def mixed(weights, means, covs):
    """The moments of a mixture whose components lie along the first axis."""
    mean = np.tensordot(weights, means, 1)
    gaps = means - mean
    return mean, np.tensordot(weights, covs + gaps[..., :, None] * gaps[..., None, :], 1)


def smoothed(p, ys):
    """The posterior given all of `ys`, of shape (time, m) with NaN in the gaps."""
    paths = np.array(list(itertools.product(range(len(p.initial)), repeat=len(ys))))
    priors = p.initial[paths[:, 0]] * p.transition[paths[:, :-1], paths[:, 1:]].prod(1)
    paths, priors = paths[priors > 0], priors[priors > 0]
    logs, means, covs = map(np.array, zip(*(given_path(p, path, ys) for path in paths), strict=True))
    logs = logs + np.log(priors)
    weights, is_in = np.exp(logs - logsumexp(logs)), np.eye(len(p.initial))[paths]
    mean, cov = mixed(weights, means, np.einsum("ptitj->ptij", covs))
    return SimpleNamespace(
        log_likelihood=logsumexp(logs),
        probs=np.tensordot(weights, is_in, 1),
        transition_counts=np.einsum("p,pti,ptj->ij", weights, is_in[:, :-1], is_in[:, 1:]),
        mean=mean,
        cov=cov,
        paths=paths,
        log_joints=logs,
    )


def filtered(p, ys):
    """The posterior of each step given the steps up to it."""
    each = [smoothed(p, ys[: t + 1]) for t in range(len(ys))]
    last = {name: np.array([getattr(one, name)[-1] for one in each]) for name in ("probs", "mean", "cov")}
    return SimpleNamespace(log_likelihood=each[-1].log_likelihood, **last)
