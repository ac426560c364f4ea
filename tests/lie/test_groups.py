"""The operations against matrices and SciPy, and how they take their arguments."""

import re

import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from jaxinf.lie import SE2, SE3, SO2, SO3
from tests.lie import reference
from tests.lie.reference import GROUPS, assert_close, matrices, random


def operations(a, b, v, points):
    return {
        "matrix": a.as_matrix(),
        "from_matrix": type(a).from_matrix(a.as_matrix()),
        "compose": a @ b,
        "between": a.between(b),
        "inverse": a.inverse(),
        "retract": a.retract(v),
        "log": a.log(),
        "apply": a.apply(points),
        "back": a.apply_inverse(a.apply(points)),
        "adjoint": a.adjoint(),
    }


def operands(group, rng, dtype, count=24):
    v, points = (rng.normal(size=(count, n)).astype(dtype) for n in (group.tangent_size, group.dimension))
    return random(group, rng, (count,), dtype), random(group, rng, (count,), dtype), v, points


@pytest.mark.optimized
@pytest.mark.parametrize("group", GROUPS)
def test_operations_match_matrices(group, dtype, tolerance, rng):
    a, b, v, points = operands(group, rng, dtype)
    found = jax.device_get(jax.jit(operations)(a, b, v, points))
    assert all(leaf.dtype == dtype for leaf in jax.tree.leaves(found))
    left, right, n = matrices(a), matrices(b), group.dimension
    inverse, steps = np.linalg.inv(left), np.array([reference.exp(group, x) for x in v])
    assert_close(found["matrix"], left, tolerance)
    assert_close(matrices(found["from_matrix"]), left, tolerance)
    assert_close(matrices(found["compose"]), left @ right, tolerance)
    assert_close(matrices(found["between"]), inverse @ right, tolerance)
    assert_close(matrices(found["inverse"]), inverse, tolerance)
    assert_close(matrices(found["retract"]), left @ steps, tolerance)
    assert_close(found["log"], [reference.log(group, m) for m in left], tolerance)
    homogeneous = np.column_stack([points, np.ones(len(points))])[:, : left.shape[1]]
    assert_close(found["apply"], np.einsum("nij,nj->ni", left, homogeneous)[:, :n], tolerance)
    assert_close(found["back"], points, tolerance)
    conjugated = [
        reference.vee(group, m @ reference.hat(group, x) @ i)
        for m, x, i in zip(left, v, inverse, strict=True)
    ]
    assert_close(np.einsum("nij,nj->ni", found["adjoint"], v), conjugated, tolerance)
    moved = found["retract"].parameters
    if n == 2:
        assert np.all(np.abs(moved[:, -1]) <= np.pi)
    else:
        assert_close(np.linalg.norm(moved[:, -4:], axis=1), 1, 4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("group", [SE2, SE3])
def test_accelerators_get_no_products_no_doubles_and_no_cpu_schedule(group, x64, rng):
    exported = jax.export.export(
        jax.jit(lambda *x: jax.tree.leaves(operations(*jax.tree.unflatten(tree, x)))), platforms=["tpu"]
    )
    leaves, tree = jax.tree.flatten(operands(group, rng, np.float32))
    text = exported(*leaves).mlir_module()
    assert not re.search(r"dot_general|xf64|inlineable", text)


def test_leading_axes_broadcast(x64, rng):
    a, b, points = random(SE2, rng, (3, 1)), random(SE2, rng, (4,)), rng.normal(size=(5, 2))
    assert (a @ b).shape == (3, 4)
    assert_close(reference.matrix((a @ b)[2, 1]), reference.matrix(a[2, 0]) @ reference.matrix(b[1]), 1e-12)
    assert_close(a.apply(points)[1], a[1, 0].apply(points), 1e-12)
    assert SE2.identity(0).apply([1, 2]).shape == (0, 2)


@pytest.mark.parametrize("group", GROUPS)
def test_identity(group):
    identity = group.identity((2, 3))
    assert identity.shape == (2, 3)
    assert len(jax.tree.leaves(identity)) == 1
    np.testing.assert_array_equal(
        reference.matrix(identity[1, 2]), reference.exp(group, np.zeros(6)[: group.tangent_size])
    )


def test_indexing(rng):
    poses = random(SE3, rng, (4, 2), np.float32)
    for index in [1, -1, slice(1, 3), (2, 1), [3, 0], [], None, np.array([True, False, True, False])]:
        np.testing.assert_array_equal(poses[index].parameters, poses.parameters[index])
    np.testing.assert_array_equal(poses[..., 0].parameters, poses.parameters[:, 0])
    np.testing.assert_array_equal(jax.jit(lambda i: poses[i])(2).parameters, poses.parameters[2])
    assert len(poses) == len(list(poses)) == 4
    for index in [4, [0, 7], (0, 0, 0)]:
        with pytest.raises(IndexError):
            poses[index]
    with pytest.raises(TypeError, match="single SE3"):
        len(poses[0, 0])


def test_conversions_match_scipy(dtype, tolerance, rng):
    half_turns = np.pi * np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [2 / 7, -3 / 7, 6 / 7]])
    expected = Rotation.from_rotvec(np.vstack([rng.normal(size=(20, 3)), half_turns]))
    for rotation in [
        SO3.from_quaternion(-3 * expected.as_quat()),
        SO3.from_matrix(expected.as_matrix()),
        SO3.from_rotation_vector(expected.as_rotvec()),
        SO3.from_roll_pitch_yaw(Rotation.as_euler(expected[:20], "xyz")[np.arange(24) % 20]),
    ]:
        assert_close(np.linalg.norm(rotation.parameters, axis=1), 1, tolerance)
        assert_close(matrices(rotation)[:20], expected[:20].as_matrix(), tolerance)
    rotation = SO3.from_matrix(expected.as_matrix())
    assert_close(matrices(rotation), expected.as_matrix(), tolerance)
    assert_close(rotation.as_roll_pitch_yaw()[:20], expected[:20].as_euler("xyz"), tolerance)
    assert_close(rotation.as_rotation_vector()[:20], expected[:20].as_rotvec(), tolerance)
    vectors = np.array(rotation.as_rotation_vector(), float)
    assert_close(Rotation.from_rotvec(vectors).as_matrix(), expected.as_matrix(), tolerance)


def test_roll_pitch_yaw_keep_the_rotation_at_gimbal_lock(dtype, tolerance):
    angles = [[0.3, sign * (np.pi / 2 - gap), -1.1] for sign in (1, -1) for gap in (0, 1e-9, 1e-4)]
    expected = Rotation.from_euler("xyz", angles)
    found = np.array(SO3(expected.as_quat()).as_roll_pitch_yaw(), float)
    assert_close(Rotation.from_euler("xyz", found).as_matrix(), expected.as_matrix(), tolerance)


def test_parts_and_magnitude():
    pose = SE2.from_rotation_and_translation(SO2.from_angle([0.5, 7]), [3, -4])
    assert_close(pose.rotation.angle, [0.5, 7 - 2 * np.pi], 1e-6)
    np.testing.assert_array_equal(pose.translation, [[3, -4], [3, -4]])
    np.testing.assert_array_equal(pose.magnitude(), [[4, 4, 1], [4, 4, 1]])
    spatial = SE3([1, -5, 2, 0, 0, 0, 2])
    np.testing.assert_array_equal(spatial.magnitude(), [5, 5, 5, 1, 1, 1])
    np.testing.assert_array_equal(spatial.rotation.as_quaternion(), [0, 0, 0, 1])


def test_lists_follow_the_precision_of_arrays(x64):
    pose = SE2.identity(dtype=np.float32)
    assert pose.apply([1, 2.0]).dtype == np.float32
    assert pose.apply(np.ones(2)).dtype == np.float64
    assert SE2(np.array([1, 2, 0])).inverse().parameters.dtype == np.float64


@pytest.mark.optimized
def test_distant_poses_keep_their_digits():
    a, b = SE2([4e6, 5e6, 0.7]), SE2([4e6 + 1, 5e6, 0.7])
    assert_close(a.between(b).parameters, [np.cos(0.7), -np.sin(0.7), 0], 1e-6)


def test_quaternions_of_any_length_are_normalised():
    found = SO3.from_quaternion([[0, 3e-30, 0, 4e-30], [0, 3e30, 0, 4e30]])
    assert_close(found.parameters, [[0, 0.6, 0, 0.8]] * 2, 1e-6)


def test_invalid_values_are_nan_in_compiled_code():
    found = jax.jit(SO3.from_quaternion)(np.array([[0, 0, 0, 0], [0, 0, 0, 2.0]])).parameters
    np.testing.assert_array_equal(found, [[np.nan] * 4, [0, 0, 0, 1]])
    assert np.isnan(SO3(np.zeros(4)).apply([1, 2, 3])).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: SO3.from_quaternion([[0, 0, 0, 1], [0, 0, 0, 0]]), ValueError, r"zero.*index \[1\]"),
        (lambda: SO3.from_matrix(np.diag([1, 1, -1])), ValueError, "not in SO3"),
        (lambda: SO2.from_matrix(2 * np.eye(2)), ValueError, "not in SO2"),
        (lambda: SE2.from_matrix([[1, 0, 0], [0, 1, 0], [5, 0, 1]]), ValueError, "not in SE2"),
        (
            lambda: SE3.from_matrix(np.eye(3)),
            ValueError,
            r"matrix has shape \(3, 3\): expected \(..., 4, 4\)",
        ),
        (lambda: SE3(np.zeros(6)).log(), ValueError, r"SE3.parameters has shape \(6,\): expected \(..., 7\)"),
        (lambda: SO2.exp(0.5), ValueError, r"tangent has shape \(\)"),
        (lambda: SE3.identity().apply([1, 2]), ValueError, "points has shape"),
        (lambda: SE2.identity(2) @ SE2.identity(3), ValueError, "do not broadcast"),
        (lambda: SE3.identity() @ SO3.identity(), TypeError, "SE3 with SO3"),
        (lambda: SE2.identity() @ np.ones(2), TypeError, "use apply"),
        (lambda: SE3.from_rotation_and_translation(np.eye(3), [0, 0, 0]), TypeError, "expected SO3"),
    ],
)
def test_bad_arguments_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_repeated_plain_call_does_not_compile(caplog):
    SE2.exp([1, 2, 3]).inverse().apply([1, 2])
    with jax.log_compiles():
        SE2.exp([3, 2, 1]).inverse().apply([0, 1])
    assert not caplog.records
