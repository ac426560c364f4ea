"""Sliding windows, beside GTSAM's fixed-lag smoothers. A job is a whole run, from the same measurements."""

import functools

import numpy as np

from benchmarks.job import Job, jitted

MOVE_NOISE, SIGHTING_NOISE, START_NOISE = np.array([0.03, 0.03, 0.015]), np.array([0.02, 0.08]), 0.01


def planar_run(steps, seen, span):
    """A robot on a circle measures the bearing and range of `seen` landmarks, each for `span` steps."""
    rng, turn, fresh = np.random.default_rng(0), 0.02, seen // span
    angles = turn * np.arange(steps + span)
    path = 25 * np.stack([np.sin(angles), 1 - np.cos(angles)], axis=1)
    ids = fresh * np.arange(steps)[:, None] + np.arange(seen)
    anchors = np.arange(ids.max() + 1) // fresh
    side = rng.choice([-1, 1], len(anchors)) * rng.uniform(2, 6, len(anchors))
    points = path[anchors] + side[:, None] * np.stack([-np.sin(angles), np.cos(angles)], axis=1)[anchors]
    x, y = np.moveaxis(points[ids] - path[:steps, None], -1, 0)
    sightings = np.stack([np.arctan2(y, x) - angles[:steps, None], np.hypot(x, y)], axis=-1)
    moves = np.append(path[1], turn) + MOVE_NOISE * rng.normal(size=(steps, 3))
    return moves, ids, sightings + SIGHTING_NOISE * rng.normal(size=sightings.shape)


def ours(steps, frames, seen, span):
    import jax
    import jax.numpy as jnp

    import jaxinf as ji
    from jaxinf.lie import SE2

    def factors(t, move, ids, sightings):
        noises = map(ji.StandardDeviation, (START_NOISE, MOVE_NOISE, SIGHTING_NOISE))
        return {
            "start": ji.graph.prior("poses", t, SE2.identity(1), weights=next(noises), mask=t == 0),
            "moves": ji.graph.between("poses", t - 1, t, SE2(move[None]), weights=next(noises), mask=t > 0),
            "sightings": ji.graph.bearing_range(
                ("poses", t), ("points", ids), sightings, weights=next(noises)
            ),
        }

    def step(carry, given):
        (window, last), (t, move, ids, sightings) = carry, given
        guess, (bearing, distance) = last @ SE2(move * (t > 0)), sightings.T
        points = guess.apply(distance[:, None] * jnp.stack([jnp.cos(bearing), jnp.sin(bearing)], axis=1))
        new = {"poses": (t, guess), "points": (ids, points, ~window.has("points", ids))}
        window = window.add(new, factors(*given)).solve()
        pose = window.get("poses", t)
        return (window.slide("poses", landmarks="points"), pose), pose.translation

    def run(*data):
        sizes = {"start": 1, "moves": frames - 1, "sightings": frames * seen}
        window = ji.graph.Window.empty(
            {
                "poses": (SE2.identity(), frames),
                "points": (np.zeros(2), seen + (frames - 1) * (seen // span)),
            },
            {name: (own, sizes[name]) for name, own in factors(0, *(part[0] for part in data)).items()},
        )
        (window, _), path = jax.lax.scan(step, (window, SE2.identity()), (jnp.arange(steps), *data))
        return (jnp.where(window.success, path, jnp.nan),)

    return jitted(run, *planar_run(steps, seen, span))


def gtsam_smoother(is_incremental, steps, frames, seen, span):
    """The factors are built beforehand, so only the smoother and the starts are timed."""
    import gtsam
    from gtsam.symbol_shorthand import L, X

    moves, ids, sightings = planar_run(steps, seen, span)
    start, odometry, sensor = map(
        gtsam.noiseModel.Diagonal.Sigmas, (np.full(3, START_NOISE), MOVE_NOISE, SIGHTING_NOISE)
    )
    updates, known = [], -1
    for t in range(steps):
        graph, times, fresh = gtsam.NonlinearFactorGraph(), gtsam.FixedLagSmootherKeyTimestampMap(), []
        move = gtsam.Pose2(*moves[t] * (t > 0))
        graph.add(
            gtsam.BetweenFactorPose2(X(t - 1), X(t), move, odometry)
            if t
            else gtsam.PriorFactorPose2(X(0), move, start)
        )
        times.insert((X(t), t))
        for j, (bearing, distance) in zip(ids[t].tolist(), sightings[t], strict=True):
            graph.add(gtsam.BearingRangeFactor2D(X(t), L(j), gtsam.Rot2(bearing), distance, sensor))
            times.insert((L(j), t))
            if j > known:
                known = j
                fresh.append((L(j), distance * np.array([np.cos(bearing), np.sin(bearing)])))
        updates.append((move, graph, times, fresh))

    def run():
        lag = frames - 1.5  # it marginalises after it solves, as `slide` does
        smoother = (gtsam.IncrementalFixedLagSmoother if is_incremental else gtsam.BatchFixedLagSmoother)(lag)
        pose, path = gtsam.Pose2(), []
        for t, (move, graph, times, fresh) in enumerate(updates):
            values, guess = gtsam.Values(), pose.compose(move)
            values.insert(X(t), guess)
            for key, point in fresh:
                values.insert(key, guess.transformFrom(point))
            smoother.update(graph, values, times)
            pose = smoother.calculateEstimatePose2(X(t))
            path.append(pose.translation())
        return (np.array(path),)

    return run


def job(*size):
    _, frames, seen, _ = size
    peers = {
        "GTSAM": functools.partial(gtsam_smoother, False, *size),
        "GTSAM, incremental": functools.partial(gtsam_smoother, True, *size),
    }
    name = f"Windows, {size[0]} steps of planar SLAM, {frames} frames with {seen} sightings each"
    return Job(name, functools.partial(ours, *size), peers, target=2, tolerance=5e-3)


JOBS = [job(200, 5, 6, 3), job(200, 10, 20, 10), job(100, 20, 40, 10)]
