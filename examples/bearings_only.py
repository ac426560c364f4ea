"""Bearings-only tracking: a ship that zigzags hears the direction of a target, but not its range.

The target lies to the west, so its bearing crosses the cut at ±π. Lengths are in km, and times in minutes.

    python -m examples.bearings_only [--runs 100] [--float32]
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxinf as ji
from examples.scoring import Estimator, Scenario, report
from jaxinf.lie import SO2

STEPS = 40


def bearing(state: Array, ship: Array) -> SO2:
    east, north = state[:2] - ship
    return SO2.from_angle(jnp.arctan2(north, east))


def scenario() -> Scenario:
    """The state is (east, north) and their speeds. The ship's position is the input."""
    minutes = np.arange(STEPS)
    ship = np.stack([0.05 * minutes, 1.5 * np.sin(minutes / 5)], axis=1)
    model = ji.NonlinearSSM(
        initial=ji.Gaussian([-10.0, 0.0, 0.0, 0.0], np.diag([2.5, 2.5, 0.05, 0.05]) ** 2),
        transition=ji.LinearGaussian(
            np.kron([[1, 1], [0, 1]], np.eye(2)), 1e-4 * np.kron([[1 / 3, 1 / 2], [1 / 2, 1]], np.eye(2))
        ),
        emission=ji.NonlinearGaussian(bearing, np.radians(1.0) ** 2),
    )

    def by(verb: object, method: object) -> Estimator:
        return lambda bearings, key: verb(model, bearings, inputs=ship, method=method, key=key)

    estimators = {
        "extended filter": by(ji.filter, ji.Extended()),
        "iterated extended filter": by(ji.filter, ji.Extended(iterations=5)),
        "unscented filter": by(ji.filter, ji.Unscented()),
        "20,000 particles": by(ji.filter, ji.Particle(20_000)),
        "unscented smoother": by(ji.smooth, ji.Unscented()),
        "iterated smoother": by(ji.smooth, ji.IteratedSmoother()),
    }
    return Scenario(model, STEPS, [0, 1], estimators, ship)


if __name__ == "__main__":
    report(scenario, __doc__)
