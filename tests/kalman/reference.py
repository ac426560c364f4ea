"""Independent answers: all states and observations as one dense Gaussian, conditioned in one solve."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np

import jaxinf as ji


def value_at(parameter, t):
    return parameter.values[t] if isinstance(parameter, ji.TimeVarying) else parameter


def offset(part, t, inputs):
    total = 0 if part.bias is None else value_at(part.bias, t)
    return total if part.input_matrix is None else total + value_at(part.input_matrix, t) @ inputs


def joint(model, steps, inputs, xp):
    """The means of the stacked x and y, and their covariances xx, yx and yy."""
    inputs = [None] * steps if inputs is None else inputs
    means, blocks = [model.initial.mean], {(0, 0): (model.initial.cov + model.initial.cov.T) / 2}
    for t in range(steps - 1):
        f, q = value_at(model.transition.matrix, t), value_at(model.transition.cov, t)
        means.append(f @ means[t] + offset(model.transition, t, inputs[t + 1]))
        for s in range(t + 1):
            blocks[t + 1, s] = f @ blocks[t, s]
            blocks[s, t + 1] = blocks[t + 1, s].T
        blocks[t + 1, t + 1] = f @ blocks[t, t] @ f.T + (q + q.T) / 2
    times = range(steps)

    def stacked(parameter):
        return xp.block([[value_at(parameter, t) * int(s == t) for s in times] for t in times])

    xx = xp.block([[blocks[t, s] for s in times] for t in times])
    h, r = stacked(model.emission.matrix), stacked(model.emission.cov)
    ys = [value_at(model.emission.matrix, t) @ means[t] + offset(model.emission, t, inputs[t]) for t in times]
    return xp.concatenate(means), xp.concatenate(ys), xx, h @ xx, h @ xx @ h.T + (r + r.T) / 2


def _posterior(model, ys, inputs, seen, xp, inverse, log_det):
    steps, n = len(ys), len(model.initial.mean)
    x_mean, y_mean, xx, yx, yy = joint(model, steps, inputs, xp)
    keep = np.flatnonzero(seen)
    yx, yy, residual = yx[keep], yy[np.ix_(keep, keep)], ys.ravel()[keep] - y_mean[keep]
    precision = inverse(yy)
    cov = (xx - yx.T @ precision @ yx).reshape(steps, n, steps, n)
    times = np.arange(steps)
    return {
        "mean": (x_mean + yx.T @ (precision @ residual)).reshape(steps, n),
        "cov": cov[times, :, times],
        "lag_one_cov": cov[times[1:], :, times[:-1]],
        "log_likelihood": -(residual @ precision @ residual + log_det(yy) + len(keep) * np.log(2 * np.pi))
        / 2,
    }


def dense(model, ys, inputs=None, seen=None, xp=np):
    """The smoothing posterior in float64; with `xp=jnp` it can be differentiated."""
    seen = ~np.isnan(ys) if seen is None else seen
    return _posterior(model, ys, inputs, seen, xp, xp.linalg.inv, lambda a: xp.linalg.slogdet(a)[1])


def dense_filtered(model, ys, inputs=None, seen=None, xp=np):
    seen = ~np.isnan(ys) if seen is None else seen
    times = np.arange(len(ys))
    each = [dense(model, ys, inputs, seen & (times <= t)[:, None], xp) for t in times]
    moments = {name: xp.stack([each[t][name][t] for t in times]) for name in ("mean", "cov")}
    return moments | {"log_likelihood": each[-1]["log_likelihood"]}


def exact(model, ys, direction=None):
    """The smoothing posterior in 80 digits, or its derivative along a model-shaped direction."""
    as_digits = np.vectorize(lambda x: mpmath.mpf(float(x)), otypes=[object])

    def solve(model):
        def inverse(a):
            return np.array((mpmath.matrix(a.tolist()) ** -1).tolist(), object)

        def log_det(a):
            return mpmath.log(mpmath.det(mpmath.matrix(a.tolist())))

        return _posterior(model, as_digits(ys), None, ~np.isnan(ys), np, inverse, log_det)

    with mpmath.workdps(80):
        model = jax.tree.map(as_digits, model)
        result = solve(model)
        if direction is not None:
            step = mpmath.mpf("1e-30")
            moved = solve(jax.tree.map(lambda p, d: p + as_digits(d) * step, model, direction))
            result = {name: (moved[name] - result[name]) / step for name in result}
        return {name: np.asarray(value, float) for name, value in result.items()}


def textbook(model, ys):
    """The covariance filter and RTS smoother in float64, for long series of a well-conditioned model."""
    (f, q), (h, r) = ((part.matrix, part.cov) for part in (model.transition, model.emission))
    mean, cov, total, filtered, predicted = model.initial.mean, model.initial.cov, 0.0, [], []
    for y in ys:
        seen = ~np.isnan(y)
        s, residual = h[seen] @ cov @ h[seen].T + r[np.ix_(seen, seen)], y[seen] - h[seen] @ mean
        gain = np.linalg.solve(s, h[seen] @ cov).T
        total -= (residual @ np.linalg.solve(s, residual) + np.linalg.slogdet(2 * np.pi * s)[1]) / 2
        mean, cov = mean + gain @ residual, cov - gain @ s @ gain.T
        filtered.append((mean, cov := (cov + cov.T) / 2))
        mean, cov = f @ mean, f @ cov @ f.T + q
        predicted.append((mean, cov))
    smoothed, lag_one = [filtered[-1]], []
    for (mean, cov), (ahead, spread) in zip(filtered[-2::-1], predicted[-2::-1], strict=True):
        gain, (later, later_cov) = np.linalg.solve(spread, f @ cov).T, smoothed[-1]
        smoothed.append((mean + gain @ (later - ahead), cov + gain @ (later_cov - spread) @ gain.T))
        lag_one.append(later_cov @ gain.T)

    def moments(pairs):
        means, covs = map(np.array, zip(*pairs, strict=True))
        return {"mean": means, "cov": covs, "log_likelihood": total}

    return moments(filtered), moments(smoothed[::-1]) | {"lag_one_cov": np.array(lag_one[::-1])}


def build(mean, p, f, q, h, r):
    mean, p, f, q, h, r = (np.asarray(x, float) for x in (mean, p, f, q, h, r))
    p, f, q, h, r = np.atleast_2d(p, f, q, h, r)
    return ji.LinearGaussianSSM(
        ji.Gaussian(np.atleast_1d(mean), p), ji.LinearGaussian(f, q), ji.LinearGaussian(h, r)
    )


def random_cov(rng, size, rank=None):
    root = rng.normal(size=(size, size + 1 if rank is None else rank))
    return root @ root.T / size


def random_model(rng, n, m, ranks=(None, None, None)):
    f = 0.9 * np.linalg.qr(rng.normal(size=(n, n)))[0]
    p, q, r = (random_cov(rng, size, rank) for size, rank in zip((n, n, m), ranks, strict=True))
    return build(rng.normal(size=n), p, f, q, rng.normal(size=(m, n)), r)


def driven_model(rng, n, m, k, steps, varying):
    """A model with biases and inputs, whose parameters named in `varying` change with time."""

    def conditional(name, rows, count):
        makers = {
            "matrix": lambda: 0.6 * rng.normal(size=(rows, n)),
            "cov": lambda: random_cov(rng, rows),
            "bias": lambda: rng.normal(size=rows),
            "input_matrix": lambda: rng.normal(size=(rows, k)),
        }
        return ji.LinearGaussian(
            *(
                ji.TimeVarying(np.array([make() for _ in range(steps)])[:count])
                if name in varying or field in varying
                else make()
                for field, make in makers.items()
            )
        )

    initial = ji.Gaussian(rng.normal(size=n), random_cov(rng, n))
    return ji.LinearGaussianSSM(
        initial, conditional("transition", n, steps - 1), conditional("emission", m, steps)
    )


def with_gaps(rng, ys, share=0.25):
    return np.where(rng.random(ys.shape) < share, np.nan, ys)


def assert_matches(result, expected, tolerance):
    """Each field to the tolerance, relative to its largest entry."""
    for name, value in expected.items():
        actual = result[name] if isinstance(result, dict) else getattr(result, name)
        scale = jnp.abs(value).max(initial=0)
        np.testing.assert_allclose(
            actual, value, rtol=0, atol=tolerance * float(scale), equal_nan=False, err_msg=name
        )
