"""Independent answers under a diffuse start: dense algebra, and a vast prior in many digits."""

import dataclasses

import jax
import mpmath
import numpy as np

import jaxinf as ji
from tests.kalman.reference import _posterior, joint, value_at

VAST = 1e60


def with_start(model, initial):
    return dataclasses.replace(model, initial=initial)


def generalized_least_squares(model, flat, ys, inputs, seen, xp):
    """The smoothing posterior, differentiably, if the data determine the coordinates `flat` of x[0]."""
    steps, n = len(ys), len(flat)
    x_mean, y_mean, xx, yx, yy = joint(model, steps, inputs, xp)
    moved = [np.eye(n)[:, flat]]
    for t in range(steps - 1):
        moved.append(value_at(model.transition.matrix, t) @ moved[t])
    keep, times = np.flatnonzero(seen), np.arange(steps)
    design = xp.concatenate([value_at(model.emission.matrix, t) @ moved[t] for t in times])[keep]
    yx, yy, residual = yx[keep], yy[np.ix_(keep, keep)], ys.ravel()[keep] - y_mean[keep]

    precision = xp.linalg.inv(yy)
    information = design.T @ precision @ design
    spread = xp.linalg.inv(information)
    start = spread @ design.T @ precision @ residual
    residual, gain = residual - design @ start, yx.T @ precision
    response = xp.concatenate(moved) - gain @ design
    cov = (xx - gain @ yx + response @ spread @ response.T).reshape(steps, n, steps, n)
    volumes = xp.linalg.slogdet(yy)[1] + xp.linalg.slogdet(information)[1]
    volumes += (len(keep) - flat.sum()) * np.log(2 * np.pi)
    return {
        "mean": (x_mean + xp.concatenate(moved) @ start + gain @ residual).reshape(steps, n),
        "cov": cov[times, :, times],
        "lag_one_cov": cov[times[1:], :, times[:-1]],
        "log_likelihood": -(residual @ precision @ residual + volumes) / 2,
    }


def limit(model, flat, ys):
    """The smoothing posterior with a variance of `VAST` for the coordinates `flat`, in the library's form."""
    as_digits = np.vectorize(lambda x: mpmath.mpf(float(x)), otypes=[object])

    def inverse(a):
        return np.array((mpmath.matrix(a.tolist()) ** -1).tolist(), object)

    def log_det(a):
        return mpmath.log(mpmath.det(mpmath.matrix(a.tolist())))

    def solve(variance):
        kept = np.where(flat[:, None] | flat[None], 0, model.initial.cov)
        start = ji.Gaussian(np.where(flat, 0, model.initial.mean), kept + np.diag(variance * flat))
        wide = jax.tree.map(as_digits, with_start(model, start))
        result = _posterior(wide, as_digits(np.nan_to_num(ys)), None, ~np.isnan(ys), np, inverse, log_det)
        return {name: np.asarray(value, float) for name, value in result.items()}

    with mpmath.workdps(200):
        result, wider = solve(VAST), solve(4 * VAST)
    rank = round((result["log_likelihood"] - wider["log_likelihood"]) / np.log(2))
    result["log_likelihood"] += rank * np.log(2 * np.pi * VAST) / 2
    variances, grown = (np.diagonal(each["cov"], axis1=1, axis2=2) for each in (result, wider))
    undetermined = (grown > 2 * variances) & (variances > 1)
    rows, columns = undetermined[:, :, None], undetermined[:, None]
    result["cov"] = np.where(rows | columns, np.diag(np.full(len(flat), np.inf)), result["cov"])
    result["lag_one_cov"] = np.where(rows[1:] | columns[:-1], 0, result["lag_one_cov"])
    return result


def filtered_limit(model, flat, ys):
    """The same for the filter. The first step must have an observation."""
    times = np.arange(len(ys))
    each = [limit(model, flat, np.where(times[:, None] <= t, ys, np.nan)) for t in times]
    moments = {name: np.stack([each[t][name][t] for t in times]) for name in ("mean", "cov")}
    return moments | {"log_likelihood": each[-1]["log_likelihood"]}
