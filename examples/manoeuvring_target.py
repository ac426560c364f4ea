"""A manoeuvring target: an aircraft flies straight, or turns either way, and a radar gives its position.

Lengths are in metres, and a step is one second.

    python -m examples.manoeuvring_target [--runs 100] [--float32]
"""

import numpy as np
from scipy.linalg import expm

import jaxinf as ji
from examples.scoring import Scenario, report

TURN_RATE = np.radians(6.0)


def turning(rate: float) -> np.ndarray:
    """One step of (east, north) and their speeds, at a constant rate of turn."""
    return expm(np.array([[0, 0, 1, 0], [0, 0, 0, 1], [0, 0, 0, -rate], [0, 0, rate, 0]]))


def flight(matrix: np.ndarray, acceleration: float) -> ji.LinearGaussianSSM:
    """The acceleration is constant within a step, so the noise has rank two."""
    noise = acceleration**2 * np.kron([[1 / 4, 1 / 2], [1 / 2, 1]], np.eye(2))
    return ji.LinearGaussianSSM(
        initial=ji.Gaussian([0.0, 0.0, 150.0, 0.0], np.diag([100.0, 100.0, 20.0, 20.0]) ** 2),
        transition=ji.LinearGaussian(matrix, noise),
        emission=ji.LinearGaussian(np.eye(2, 4), 50.0**2 * np.eye(2)),
    )


def scenario() -> Scenario:
    """The single Kalman filters show the choice that switching avoids: to lag in turns, or to jitter."""
    model = ji.SwitchingSSM(
        initial=[1.0, 0.0, 0.0],
        transition=[[0.96, 0.02, 0.02], [0.1, 0.9, 0.0], [0.1, 0.0, 0.9]],
        regimes=flight(np.stack([turning(rate) for rate in (0, TURN_RATE, -TURN_RATE)]), 0.5),
    )
    estimators = {
        "Kalman filter, calm": lambda ys, key: ji.filter(flight(turning(0), 0.5), ys),
        "Kalman filter, agile": lambda ys, key: ji.filter(flight(turning(0), 15.0), ys),
        "IMM": lambda ys, key: ji.filter(model, ys, method=ji.IMM()),
        "GPB2": lambda ys, key: ji.filter(model, ys, method=ji.GPB2()),
        "200 particles over regimes": lambda ys, key: ji.filter(model, ys, method=ji.Particle(200), key=key),
        "GPB2 smoother": lambda ys, key: ji.smooth(model, ys),
    }
    return Scenario(model, 100, [0, 1], estimators)


if __name__ == "__main__":
    report(scenario, __doc__)
