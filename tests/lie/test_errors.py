"""The residuals of the ready-made factors against their definitions."""

import jax
import numpy as np
import pytest
from numpy.linalg import inv
from scipy.spatial.transform import Rotation

from jaxinf.lie import SE2, SE3, SO3, errors
from tests.lie import reference
from tests.lie.reference import assert_close, matrix, random


@pytest.mark.parametrize("group", [SE2, SE3])
def test_relative_errors(group, x64, rng):
    for _ in range(8):
        a, b, measured = (random(group, rng, ()) for _ in range(3))
        d = inv(matrix(measured)) @ inv(matrix(a)) @ matrix(b)
        assert_close(errors.between_error(a, b, measured), reference.log(group, d), 1e-12)
        prior = reference.log(group, inv(matrix(measured)) @ matrix(a))
        assert_close(errors.prior_error(a, measured.parameters), prior, 1e-12)
        if group is SE2:
            expected = [*d[:2, 2], np.arctan2(d[1, 0], d[0, 0])]
        else:
            expected = [*d[:3, 3], *Rotation.from_matrix(d[:3, :3]).as_quat(canonical=True)[:3]]
        assert_close(errors.g2o_between_error(a, b, measured), expected, 1e-12)


@pytest.mark.parametrize("scale", [1, -1, 2])
@pytest.mark.hard_case
def test_the_two_conventions_give_their_own_costs(scale, x64):
    origin, pose = SE3.identity(), SE3([1, 0, 0, 0, 0, scale * np.sin(0.25), scale * np.cos(0.25)])
    assert_close(np.sum(errors.g2o_between_error(origin, pose, origin) ** 2) / 2, 0.53060436, 1e-9)
    assert_close(np.sum(errors.between_error(origin, pose, origin) ** 2) / 2, 0.6355481781, 1e-10)


def test_plain_arrays_subtract():
    np.testing.assert_array_equal(errors.prior_error(np.eye(2), [[1, 1], [1, 1]]), [0, -1, -1, 0])
    np.testing.assert_array_equal(errors.between_error(1, 5, 3), [1])


def test_landmark_errors(dtype, tolerance):
    pose = SE2([1, 1, np.pi / 2])
    assert_close(errors.point_error(pose, [1, 3], [0.5, 0]), [1.5, 0], tolerance)
    assert_close(errors.bearing_range_error(pose, [0, 1], [1, 3]), [np.pi / 2 - 1, -2], tolerance)
    behind = errors.bearing_range_error(pose, [1 - np.sin(3.1), 1 + np.cos(3.1)], [-3.1, 1])
    assert_close(behind, [6.2 - 2 * np.pi, 0], tolerance)
    assert np.isfinite(jax.jit(jax.jacrev(errors.bearing_range_error, 1))(pose, np.ones(2), np.ones(2))).all()


def test_camera_errors(x64, rng):
    pose, point, pixel = random(SE3, rng, ()), rng.normal(size=3), rng.normal(size=2)
    local = (inv(matrix(pose)) @ [*point, 1])[:3]
    assert_close(errors.point_error(pose, point, [1, 2, 3]), local - [1, 2, 3], 1e-12)
    image = np.array([[500, 0, 320], [0, 400, 240], [0, 0, 1]]) @ local
    assert_close(
        errors.pinhole_error(pose, point, pixel, [500, 400, 320, 240]), image[:2] / image[2] - pixel, 1e-12
    )


def test_bal_error_and_its_jacobian(x64):
    def expected(camera):
        moved = Rotation.from_rotvec(camera[:3]).apply(point) + camera[3:6]
        p = -moved[:2] / moved[2]
        return camera[6] * (1 + camera[7] * (p @ p) + camera[8] * (p @ p) ** 2) * p - pixel

    point, pixel = np.array([0.3, -0.5, 1.0]), np.array([0.1, 0.2])
    jacobian = jax.jit(jax.jacrev(errors.bal_error))
    for angle in [0, 1e-8, 0.5, 4]:
        camera = np.array([*(angle * np.array([2, 3, 6]) / 7), 0.1, 0.2, -4, 2, 0.1, 0.01])
        assert_close(errors.bal_error(camera, point, pixel), expected(camera), 1e-12)
        slopes = reference.differences(lambda step, camera=camera: expected(camera + step), 9)
        assert_close(jacobian(camera, point, pixel), slopes, 1e-8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: errors.prior_error(np.ones(3), np.ones(2)), ValueError, r"measured has shape \(2,\)"),
        (lambda: errors.prior_error(np.ones(3), SE2.identity()), TypeError, "measured is a SE2"),
        (lambda: errors.g2o_between_error(*[SO3.identity()] * 3), TypeError, "expected SE2 or SE3"),
        (lambda: errors.bearing_range_error(SE3.identity(), [1, 2], [1, 2]), TypeError, "expected SE2"),
        (lambda: errors.bal_error(np.ones(8), np.ones(3), np.ones(2)), ValueError, "camera has shape"),
    ],
)
def test_bad_arguments_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
