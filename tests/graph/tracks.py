"""Simulated runs for the sliding window."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxinf as ji
from jaxinf.lie import SE2

ODOMETRY_NOISE, SIGHTING_NOISE = np.array([0.03, 0.03, 0.015]), 0.08


def planar_run(rng, steps, seen=3, span=3):
    """A robot on a circle. It sees `seen` new landmarks in every `span` steps, and each for 2 · `span` steps.

    Returns the true poses, and for each step the odometry, the ids of the landmarks and where they appear.
    """
    angles = 0.05 * np.arange(steps)
    poses = np.stack([10 * np.sin(angles), 10 * (1 - np.cos(angles)), angles], axis=1)
    ids = (np.arange(steps) // span * seen)[:, None] + np.arange(2 * seen)[None]
    near = poses[np.minimum(np.arange(ids.max() + 1) // seen * span, steps - 1), :2]
    landmarks = near + np.random.default_rng(0).uniform(-3, 3, near.shape)

    def local(pose, points):
        cosine, sine = np.cos(pose[..., 2]), np.sin(pose[..., 2])
        x, y = np.moveaxis(points - pose[..., :2], -1, 0)
        return np.stack([cosine * x + sine * y, cosine * y - sine * x], axis=-1)

    move = np.append(local(poses[0], poses[1, :2]), 0.05)
    odometry = SE2(move).retract(ODOMETRY_NOISE * rng.normal(size=(steps, 3))).parameters
    sightings = local(poses[:, None], landmarks[ids]) + SIGHTING_NOISE * rng.normal(size=(*ids.shape, 2))
    return poses, (np.asarray(odometry), ids, sightings)


def planar_slam(data, read, frames=4, noise=SIGHTING_NOISE, start=np.inf, loss=None, span=3, **options):
    """The last window, and `read(window, t)` after each solve. `start` is the deviation of pose 0."""
    odometry, ids, _ = data
    count, dtype = ids.shape[1], odometry.dtype

    def factors(t, move, ids, points):
        moves = ji.StandardDeviation(ODOMETRY_NOISE)
        first = ji.StandardDeviation(start)
        return {
            "start": ji.graph.prior("poses", t, SE2.identity(1, dtype), weights=first, mask=t == 0),
            "odometry": ji.graph.between("poses", t - 1, t, SE2(move[None]), weights=moves, mask=t > 0),
            "sightings": ji.graph.point(
                ("poses", t), ("landmarks", ids), points, weights=ji.StandardDeviation(noise), loss=loss
            ),
        }

    def step(carry, given):
        (window, last), (t, move, ids, points) = carry, given
        guess = SE2(jnp.where(t > 0, (last @ SE2(move)).parameters, last.parameters))
        new = {"poses": (t, guess), "landmarks": (ids, guess.apply(points), ~window.has("landmarks", ids))}
        window = window.add(new, factors(t, move, ids, points)).solve()
        return (window.slide("poses", landmarks="landmarks"), window.get("poses", t)), read(window, t)

    examples = factors(0, *(part[0] for part in data))
    origin = SE2.identity(dtype=dtype)
    empty = ji.graph.Window.empty(
        {
            "poses": (origin, frames),
            "landmarks": (np.zeros(2, dtype), count // 2 * (2 + -(-(frames - 1) // span))),
        },
        {
            "start": (examples["start"], 1),
            "odometry": (examples["odometry"], frames - 1),
            "sightings": (examples["sightings"], frames * count),
        },
        **options,
    )
    (window, _), readings = jax.lax.scan(step, (empty, origin), (jnp.arange(len(ids)), *data))
    return window, readings
