"""The example of visual-inertial odometry, and what first-estimate Jacobians do for it."""

import numpy as np
import pytest

from examples import visual_inertial_odometry as odometry

pytestmark = pytest.mark.usefixtures("x64")

# The window is full at frame FRAMES − 1, and marginalises once for each frame from there on.
LENGTH = odometry.FRAMES - 1 + 100


def test_follows_the_flight():
    readings, truth = odometry.simulate(0, LENGTH)
    window, states = odometry.estimate(readings, True)
    window.raise_if_failed()
    errors = odometry.errors(states, truth)
    # The flight is 35 m long, and the accelerometer's bias alone would lead tens of metres astray.
    assert errors["position, m"] < 0.1
    assert errors["tilt, degrees"] < 0.3
    assert errors["velocity, m/s"] < 0.05
    # Twice the cost is χ², with two degrees for each sighting, less three for each landmark.
    freedom = LENGTH * odometry.TRACKS * (2 - 3 / odometry.TRACK_LENGTH)
    assert abs(2 * window.cost() / freedom - 1) < 0.1
    assert window.null_space().dimension == 0


def test_position_and_yaw_stay_unobservable_with_first_estimates():
    window, _ = odometry.estimate(odometry.simulate(0, LENGTH)[0], False)
    window.raise_if_failed()
    assert np.asarray(window.ids("states")).max() == LENGTH - 1
    assert window.null_space().dimension == 4


@pytest.mark.exhaustive
def test_yaw_seems_observable_without_them():
    window, _ = odometry.estimate(odometry.simulate(0, LENGTH)[0], False, first_estimates=False)
    window.raise_if_failed()
    assert window.null_space().dimension <= 3
