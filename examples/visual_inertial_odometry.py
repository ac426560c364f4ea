"""Monocular visual-inertial odometry on a simulated flight, in a sliding window, inside one `lax.scan`.

The estimator sees only `Readings`. It knows the calibration, the noise levels, and that the body starts at
rest. Each landmark is triangulated from its pixels and the estimated poses.

    python examples/visual_inertial_odometry.py [--float32] [--runs 50] [--no-first-estimates]
"""

import argparse
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.spatial.transform import Rotation
from scipy.stats import chi2

import jaxinf as ji
from jaxinf.graph import Factor, Window
from jaxinf.imu import State
from jaxinf.lie import SE3, SO3

GRAVITY = (0.0, 0.0, -9.81)
NOISE = ji.imu.Noise(accelerometer=2e-3, gyroscope=1.7e-4, accelerometer_walk=3e-3, gyroscope_walk=2e-5)
BIAS_DEVIATIONS = (0.05,) * 3 + (0.005,) * 3  # when the sensor is switched on
DT, SAMPLES = 0.005, 50  # the inertial interval, and the samples from one frame to the next
REST = 1.0  # the seconds for which the readings at rest are averaged
FOCAL, PIXEL_NOISE = 460.0, 1.0  # pixels are counted from the image's centre
CAMERA = (0.1, 0.0, 0.0, -0.5, 0.5, -0.5, 0.5)  # its pose on the body, whose x axis it looks along

FRAMES = 6  # in the window
TRACKS, TRACK_LENGTH = 18, 6  # the features in each image, and the frames for which each is followed
LANDMARKS = TRACKS * (FRAMES + TRACK_LENGTH) // TRACK_LENGTH
LEAST_PARALLAX = np.radians(1.0)  # the spread of a landmark's rays, as a root mean square


class Readings(NamedTuple):
    """All that the sensors report."""

    at_rest: Array  # (6,): the mean of the accelerometer and the gyroscope before the start
    inertial: Array  # (frames − 1, SAMPLES, 6)
    ids: Array  # (frames, TRACKS): the landmark that each track follows
    pixels: Array  # (frames, TRACKS, 2)


def flight(time: np.ndarray) -> tuple[np.ndarray, Rotation]:
    """Positions and attitudes on a wavy circle, facing outwards. It starts at rest, at the origin."""
    s = time**2 / (1 + time)
    angle, radius = 0.25 * s, 4 + 0.5 * np.sin(1.3 * s)
    position = np.stack([radius * np.cos(angle) - 4, radius * np.sin(angle), 0.5 * np.sin(1.7 * s)], axis=1)
    angles = np.stack([0.2 * np.sin(1.1 * s + 0.5), 0.15 * np.sin(0.9 * s - 0.4), angle], axis=1)
    return position, Rotation.from_euler("xyz", angles)


def simulate(seed: int, frames: int) -> tuple[Readings, State]:
    """The readings of one flight, and the true state at each frame."""
    rng, time = np.random.default_rng(seed), DT * np.arange((frames - 1) * SAMPLES + 1)
    position, attitude = flight(time)
    velocity = (flight(time + 1e-5)[0] - flight(time - 1e-5)[0]) / 2e-5

    # Like most sensors, this one reports the changes of velocity and attitude over each interval.
    force = attitude[:-1].apply(np.diff(velocity, axis=0) / DT - GRAVITY, inverse=True)
    rate = (attitude[:-1].inv() * attitude[1:]).as_rotvec() / DT
    white = np.repeat([NOISE.accelerometer, NOISE.gyroscope], 3)
    walk = np.repeat([NOISE.accelerometer_walk, NOISE.gyroscope_walk], 3)
    bias = rng.normal(0, BIAS_DEVIATIONS) + np.cumsum(rng.normal(0, walk * DT**0.5, (len(time), 6)), axis=0)
    inertial = np.hstack([force, rate]) + rng.normal(bias[:-1], white / DT**0.5)
    still = np.append(-attitude[0].apply(GRAVITY, inverse=True), np.zeros(3))
    at_rest = rng.normal(still + bias[0], white / REST**0.5)
    truth = np.hstack([position, attitude.as_quat(), velocity, bias])[::SAMPLES]

    # The tracks end in turn. Each landmark lies 3 to 8 m ahead of the camera in the middle of its track.
    centres = truth[:, :3] + attitude[::SAMPLES].apply(CAMERA[:3])
    views = (attitude[::SAMPLES] * Rotation.from_quat(CAMERA[3:])).as_matrix()
    tracks = np.arange(TRACKS)
    turn, age = np.divmod(np.arange(frames)[:, None] + tracks[None], TRACK_LENGTH)
    ids = turn * TRACKS + tracks[None]
    middle = np.clip(np.arange(frames)[:, None] - age + TRACK_LENGTH // 2, 0, frames - 1)
    drawn = rng.uniform([-0.5, -0.4, 3], [0.5, 0.4, 8], (ids.max() + 1, 3))
    drawn[:, :2] *= drawn[:, 2:]
    points = centres[middle] + np.einsum("ftij,ftj->fti", views[middle], drawn[ids])
    local = np.einsum("fji,ftj->fti", views, points - centres[:, None])
    pixels = rng.normal(FOCAL * local[..., :2] / local[..., 2:], PIXEL_NOISE)
    return Readings(at_rest, inertial.reshape(-1, SAMPLES, 6), ids, pixels), State(truth)


def rest_error(state: State, at_rest: Array) -> Array:
    """What is known at the start. Only the last four entries depend on the position or the yaw."""
    down, heading = state.rotation.apply_inverse(GRAVITY), state.rotation.apply((1, 0, 0))
    readings = state.bias - jnp.pad(down, (0, 3))
    speeds = state.rotation.apply_inverse(state.velocity)
    return jnp.concatenate([readings - at_rest, state.bias, speeds, state.position, heading[1:2]])


def rest_factor(at_rest: Array, anchored: bool | Array) -> Factor:
    """The prior on the first state. If it is `anchored`, that state defines the origin and the x axis."""
    white = np.repeat([NOISE.accelerometer, NOISE.gyroscope], 3) / REST**0.5
    known = jnp.array([*white, *BIAS_DEVIATIONS, *[1e-3] * 3])
    deviations = jnp.concatenate([known, jnp.full(4, jnp.where(anchored, 1e-3, jnp.inf))])
    return Factor(rest_error, [("states", 0)], at_rest[None], weights=ji.StandardDeviation(deviations))


def sighting_error(state: State, point: Array, pixel: Array) -> Array:
    """The reprojection error, in pixels."""
    return ji.lie.errors.pinhole_error(SE3(CAMERA), state.apply_inverse(point), pixel, (FOCAL, FOCAL, 0, 0))


def sighting_factors(frames: Array, ids: Array, pixels: Array, mask: Array) -> Factor:
    """One factor for each entry of `ids`, which has a row for each of `frames`."""
    variables = [("states", jnp.repeat(frames, ids.shape[1])), ("points", ids.ravel())]
    weights = ji.StandardDeviation(PIXEL_NOISE)
    return Factor(sighting_error, variables, pixels.reshape(-1, 2), weights=weights, mask=mask.ravel())


def triangulate(cameras: SE3, pixels: Array, is_seen: Array) -> tuple[Array, Array]:
    """The point nearest to the rays of one track, and whether they determine it."""
    rays = cameras.rotation.apply(jnp.pad(pixels / FOCAL, ((0, 0), (0, 1)), constant_values=1))
    rays = jnp.where(is_seen[:, None], rays / jnp.linalg.norm(rays, axis=1, keepdims=True), 0)
    has_parallax = 1 - jnp.sum(jnp.mean(rays, axis=0, where=is_seen[:, None]) ** 2) > LEAST_PARALLAX**2
    across = jnp.where(is_seen[:, None, None], jnp.eye(3)[None] - rays[:, :, None] * rays[:, None], 0)
    matrix = jnp.where(has_parallax, across.sum(0), jnp.eye(3))
    origins = cameras.translation - cameras.translation[-1:]
    point = jnp.linalg.solve(matrix, jnp.sum(across * origins[:, None], axis=(0, 2)))
    is_ahead = jnp.all(jnp.sum(rays * (point[None] - origins), axis=1) > 0, where=is_seen)
    return cameras.translation[-1] + point, has_parallax & is_ahead


def start(readings: Readings, anchored: bool | Array, first_estimates: bool) -> Window:
    """A window that holds the first state, levelled by the accelerometer."""
    x, y, z = readings.at_rest[:3]
    level = SO3.from_roll_pitch_yaw([jnp.arctan2(y, z), jnp.arctan2(-x, jnp.hypot(y, z)), 0])
    pose = SE3.from_rotation_and_translation(level, (0, 0, 0))
    state = State.from_pose(pose, bias=readings.at_rest.at[:3].set(0))
    rest = rest_factor(readings.at_rest, anchored)
    measured = ji.imu.preintegrate(*jnp.split(readings.inertial[0], 2, axis=1), DT, NOISE)
    sightings = sighting_factors(jnp.arange(1), readings.ids[:1], readings.pixels[:1], jnp.ones(TRACKS, bool))
    window = Window.empty(
        variables={"states": (state, FRAMES), "points": (jnp.zeros(3), LANDMARKS)},
        factors={
            "rest": (rest, 1),
            "inertial": (ji.imu.factor("states", 0, 1, measured, GRAVITY), FRAMES - 1),
            "sightings": (sightings, FRAMES * TRACKS),
        },
        first_estimates=first_estimates,
    )
    return window.add({"states": (0, state)}, {"rest": rest})


def advance(window: Window, readings: Readings, t: Array) -> Window:
    """The window with frame t, solved."""
    frames = t + jnp.arange(1 - FRAMES, 1)
    earlier = window.get("states", jnp.maximum(frames[:-1], 0))
    inertial = jnp.split(readings.inertial[t - 1], 2, axis=1)
    measured = ji.imu.preintegrate(*inertial, DT, NOISE, bias=earlier[-1].bias)
    guess = ji.imu.predict(earlier[-1], measured, GRAVITY)

    # A landmark waits until its rays spread enough, and then enters with all its sightings so far.
    ids, pixels = readings.ids[jnp.maximum(frames, 0)], readings.pixels[jnp.maximum(frames, 0)]
    is_seen = (ids == ids[-1:]) & (frames >= 0)[:, None]
    cameras = SE3(jnp.vstack([earlier.pose.parameters, guess.pose.parameters])) @ SE3(CAMERA)
    points, is_determined = jax.vmap(triangulate, (None, 1, 1))(cameras, pixels, is_seen)
    is_known = window.has("points", ids[-1])
    is_new = is_determined & ~is_known
    is_added = (is_seen & is_new[None]) | ((frames == t)[:, None] & is_known[None])
    return window.add(
        {"states": (t, guess), "points": (ids[-1], points, is_new)},
        {
            "inertial": ji.imu.factor("states", t - 1, t, measured, GRAVITY),
            "sightings": sighting_factors(frames, ids, pixels, is_added),
        },
    ).solve()


@partial(jax.jit, static_argnames="first_estimates")
def estimate(
    readings: Readings, anchored: bool = True, *, first_estimates: bool = True
) -> tuple[Window, State]:
    """The last window, and each state after the first as it was estimated when it was the newest."""

    def step(window: Window, t: Array) -> tuple[Window, State]:
        window = advance(window, readings, t)
        return window.slide("states", landmarks="points"), window.get("states", t)

    return jax.lax.scan(step, start(readings, anchored, first_estimates), jnp.arange(1, len(readings.ids)))


def errors(states: State, truth: State) -> dict[str, float]:
    """Root mean square errors, with no alignment of the two paths."""
    ours, true = np.asarray(states.parameters, float), np.asarray(truth.parameters)[1:]
    turn = np.degrees((Rotation.from_quat(ours[:, 3:7]) * Rotation.from_quat(true[:, 3:7]).inv()).as_rotvec())
    gap = ours - true
    parts = {
        "position, m": gap[:, :3],
        "tilt, degrees": turn[:, :2],
        "yaw, degrees": turn[:, 2:],
        "velocity, m/s": gap[:, 7:10],
        "accelerometer bias, m/s²": gap[:, 10:13],
        "gyroscope bias, rad/s": gap[:, 13:],
    }
    return {name: float(np.sqrt(np.mean(np.sum(part**2, axis=1)))) for name, part in parts.items()}


def normalized_error(window: Window, truth: State) -> float:
    """eᵀC⁻¹e for the last state. Its mean is 15 if the covariance is honest."""
    last = len(truth) - 1
    gap = np.asarray(window.get("states", last).step_to(truth[last]), float)
    return float(gap @ np.linalg.solve(np.asarray(window.covariance({"states": last}), float), gap))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--frames", type=int, default=120, help="at four a second")
    parser.add_argument("--runs", type=int, default=1, help="flights with different noise and landmarks")
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--no-first-estimates", dest="first_estimates", action="store_false")
    options = parser.parse_args()
    if options.frames < 2 or options.runs < 1:
        parser.error("expected at least 2 frames and 1 run")
    jax.config.update("jax_enable_x64", not options.float32)

    found, normalized = [], []
    for seed in range(options.runs):
        readings, truth = simulate(seed, options.frames)
        window, states = estimate(readings, first_estimates=options.first_estimates)
        window.raise_if_failed()
        found.append(errors(states, truth))
        normalized.append(normalized_error(window, truth))
    length = np.linalg.norm(np.diff(truth.position, axis=0), axis=1).sum()
    print(f"{options.runs} × {options.frames} frames over {length:.0f} m. Root mean square errors:")
    for name in found[0]:
        print(f"  {name:26}{np.sqrt(np.mean([own[name] ** 2 for own in found])):.2g}")
    low, high = chi2.ppf([0.025, 0.975], 15 * options.runs) / options.runs
    print(f"Normalised error of the last state: {np.mean(normalized):.1f} (95% band {low:.1f} to {high:.1f})")


if __name__ == "__main__":
    main()
