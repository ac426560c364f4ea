"""Preintegration, prediction and the factor. Most runs have 12 samples, so that they share programs."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp
from scipy.spatial.transform import Rotation

import jaxinf as ji
from jaxinf.imu import Noise, State, error, factor, predict, preintegrate
from jaxinf.lie.jacobians import tangent_jacobians
from tests.lowering import assert_lowers

pytestmark = pytest.mark.usefixtures("x64")

# GTSAM 4.3.0's results, from `record` in benchmarks/jobs_imu.py.
GTSAM = {k: np.array(v) for k, v in json.loads(Path(__file__).with_name("gtsam.json").read_text()).items()}
GRAVITY = np.array([0, 0, -9.81])
NOISE = Noise(*GTSAM["densities"])
GIVEN = {name: GTSAM[name] for name in ("accelerometer", "gyroscope", "dt")} | {
    "noise": NOISE,
    "bias": GTSAM["delta"][10:],
    "mask": np.ones(12, bool),
}
FIRST, SECOND = State(GTSAM["first"]), State(GTSAM["second"])


def measure(**changes):
    return preintegrate(**GIVEN | changes)


def with_entry(name, index, value):
    array = GIVEN[name].copy()
    array[index] = value
    return array


def correlations(cov, reference):
    deviations = np.sqrt(np.diag(reference))
    return np.asarray(cov, float) / np.outer(deviations, deviations)


def assert_same_covariance(cov, reference, atol):
    assert_allclose(correlations(cov, reference), correlations(reference, reference), atol=atol, rtol=0)


def test_preintegration_agrees_with_gtsam():
    measured = measure()
    assert_allclose(measured.delta.parameters, GTSAM["delta"], atol=1e-13)
    assert_allclose(measured.duration, GTSAM["dt"].sum())
    assert_allclose(measured.bias_jacobian, GTSAM["bias_jacobian"], atol=1e-13)
    assert_same_covariance(measured.cov, GTSAM["cov"], 1e-12)


def test_prediction_and_error_agree_with_gtsam():
    measured = measure()
    predicted = predict(FIRST, measured, GRAVITY)
    assert_allclose(predicted.parameters, GTSAM["predicted"], atol=1e-13)
    assert_allclose(error(FIRST, predicted, measured, GRAVITY), 0, atol=1e-13)
    # GTSAM's error has the other sign, starts with rotation, and is in the second state's frame.
    turn, *shifts = -GTSAM["error"].reshape(3, 3)
    frames = Rotation.from_quat(GTSAM["first"][3:7]).inv() * Rotation.from_quat(GTSAM["second"][3:7])
    position, velocity = frames.apply(shifts)
    expected = np.concatenate([position, turn, velocity, (GTSAM["second"] - GTSAM["first"])[10:]])
    assert_allclose(error(FIRST, SECOND, measured, GRAVITY), expected, atol=1e-13)
    # Its factor has a covariance from the tangent space, so the costs agree only to first order.
    graph = ji.graph.Graph([factor("x", 0, 1, measured, GRAVITY)])
    cost = graph.cost({"x": State(np.stack([GTSAM["first"], GTSAM["second"]]))})
    assert_allclose(cost, GTSAM["cost"], rtol=2e-3)


def smooth_readings(time):
    force = np.stack([np.sin(3 * time), np.cos(2 * time), 9.8 + np.sin(time)], axis=-1)
    return force, np.stack([0.5 * np.cos(time), 0.3 + np.sin(2 * time), 1 + 0 * time], axis=-1)


def test_converges_to_the_differential_equation():
    def slope(time, y):
        (force, rate), turn = smooth_readings(np.array(time)), y[6:].reshape(3, 3)
        return np.concatenate([y[3:6], turn @ force, np.cross(turn, rate).ravel()])

    end = solve_ivp(slope, (0, 2), np.append(np.zeros(6), np.eye(3)), rtol=1e-12, atol=1e-12).y[:, -1]
    exact = np.concatenate([end[:3], Rotation.from_matrix(end[6:].reshape(3, 3)).as_quat(True), end[3:6]])
    fine, coarse = (
        preintegrate(*smooth_readings(dt * np.arange(8000)), dt, NOISE, mask=np.arange(8000) < round(2 / dt))
        for dt in (2.5e-4, 5e-4)
    )
    fine, coarse = (np.asarray(own.delta.parameters)[:10] - exact for own in (fine, coarse))
    # The scheme is of first order, so extrapolation leaves the second.
    assert 1e-4 < np.abs(fine).max() < 5e-3
    assert np.abs(2 * fine - coarse).max() < 2e-6


@pytest.mark.optimized
def test_float32_keeps_its_digits_over_thousands_of_samples():
    # Steady readings are the worst case, since their rounding errors all have one sign.
    readings = [np.tile(np.float32(own), (8000, 1)) for own in ([0.3, -0.2, 9.8], [0.02, -0.01, 0.1])]
    noise, dt = jax.tree.map(np.float32, (NOISE, 0.005))
    single = preintegrate(*readings, dt, noise)
    double = preintegrate(
        *(own.astype(float) for own in readings), float(dt), NOISE, mask=np.ones(8000, bool)
    )
    assert single.cov.dtype == np.float32
    for part in (
        lambda m: m.delta.position,
        lambda m: m.delta.rotation.parameters,
        lambda m: m.bias_jacobian,
    ):
        assert_allclose(part(single), part(double), atol=5e-7 * np.abs(part(double)).max(), rtol=0)
    assert_same_covariance(single.cov, np.asarray(double.cov), 2e-5)


def test_covariance_agrees_with_monte_carlo():
    """The noise is white within each interval too, and the paths are integrated in finer steps."""
    rng, runs, parts, count = np.random.default_rng(0), 20_000, 10, 2
    noise = Noise(np.array([0.01, 0.02, 0.04]), *GTSAM["densities"][1:] * [[1], [10], [10]])
    white, walk = np.reshape(jax.tree.leaves(noise), (2, 6))
    position, velocity, drift = np.zeros((runs, 3)), np.zeros((runs, 3)), np.zeros((runs, 6))
    attitude = Rotation.identity(runs)
    for force, rate, dt in zip(GIVEN["accelerometer"], GIVEN["gyroscope"], GIVEN["dt"][:count], strict=False):
        step, frame = dt / parts, attitude.as_matrix()
        for _ in range(parts):
            true = rng.normal(force - drift[:, :3], white[:3] / step**0.5)
            gain = np.einsum("nij,nj->ni", frame, true) * step
            position, velocity = position + (velocity + gain / 2) * step, velocity + gain
        attitude *= Rotation.from_rotvec(rng.normal(rate - drift[:, 3:], white[3:] / dt**0.5) * dt)
        drift += rng.normal(0, walk * dt**0.5, (runs, 6))
    measured = measure(noise=noise, bias=np.zeros(6), mask=np.arange(12) < count)
    delta = np.asarray(measured.delta.parameters)
    turn = (Rotation.from_quat(delta[3:7]).inv() * attitude).as_rotvec()
    gaps = np.hstack([position - delta[:3], turn, velocity - delta[7:10], drift])
    whitened = np.linalg.solve(np.linalg.cholesky(measured.cov), gaps.T)
    assert_allclose(whitened @ whitened.T / runs, np.eye(15), atol=4 * (2 / runs) ** 0.5)


def test_one_sample_has_the_covariance_of_white_noise_and_solves(dtype):
    dt = 0.005
    given = jax.tree.map(dtype.type, (GIVEN["accelerometer"], GIVEN["gyroscope"], np.full(12, dt), NOISE))
    measured = preintegrate(*given, bias=np.zeros(6, dtype), mask=np.arange(12) == 0)
    expected = 0.02**2 * np.array([[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]])
    assert_allclose(np.asarray(measured.cov)[np.ix_([0, 6], [0, 6])], expected, rtol=1e-5)
    graph = ji.graph.Graph([factor("x", 0, 1, measured, (0, 0, -9.81))])
    assert np.isfinite(graph.cost({"x": State.identity(2, dtype)}))


def test_padding_and_empty_intervals_have_no_effect():
    mask = np.arange(12) % 3 != 1
    order = np.argsort(~mask, kind="stable")
    packed = {name: GIVEN[name][order] for name in ("accelerometer", "gyroscope", "dt")}
    junk = {name: with_entry(name, ~mask, np.nan) for name in packed}
    expected = measure(**packed, mask=mask[order])
    assert_allclose(expected.duration, GIVEN["dt"][mask].sum())
    for found in measure(**junk, mask=mask), measure(dt=with_entry("dt", ~mask, 0)):
        jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-9, atol=1e-20), found, expected)
    nothing = measure(mask=np.zeros(12, bool), bias=np.zeros(6))
    assert_array_equal(nothing.delta.parameters, State.identity().parameters)
    with pytest.raises(ValueError, match="positive duration"):
        factor("x", 0, 1, nothing, GRAVITY)
    factor("x", 0, 1, nothing, GRAVITY, mask=[False])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"accelerometer": with_entry("accelerometer", (3, 1), np.nan)}, r"accelerometer holds.*\[3, 1\]"),
        ({"gyroscope": with_entry("gyroscope", 0, np.inf)}, "gyroscope holds"),
        ({"accelerometer": with_entry("accelerometer", 2, np.finfo(float).max)}, "the motion overflows"),
        ({"dt": with_entry("dt", 5, -0.01)}, r"dt is negative.*\[5\]"),
        ({"dt": with_entry("dt", 5, np.nan)}, "dt is negative"),
        ({"bias": with_entry("bias", 0, np.nan)}, "bias is NaN"),
        ({"noise": dataclasses.replace(NOISE, gyroscope=-np.ones(3))}, "noise has a density"),
        ({"noise": 0.1}, "expected an imu.Noise"),
        ({"noise": Noise(1, [1, 1], 1, 1)}, "noise.gyroscope has shape"),
        ({"accelerometer": np.zeros(3)}, "accelerometer has shape"),
        ({"gyroscope": np.zeros((11, 3))}, "gyroscope has shape"),
        ({"dt": np.ones(11)}, "dt has shape"),
        ({"bias": np.zeros(3)}, "bias has shape"),
        ({"mask": np.ones(12)}, "mask has dtype"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        measure(**changes)


def test_a_stack_equals_its_members_and_each_has_a_status():
    # 43 runs make two unequal groups on a CPU.
    rng = np.random.default_rng(0)
    forces, rates = rng.normal(size=(2, 43, 12, 3))
    dt = rng.uniform(0, 0.1, (43, 12))
    forces[1, 4, 0], dt[2, 0] = np.nan, -1
    stack = jax.jit(lambda a, w, dt: measure(accelerometer=a, gyroscope=w, dt=dt))(forces, rates, dt)
    assert stack.status.tolist() == [0, ji.Status.INVALID_READINGS, ji.Status.INVALID_INTERVALS] + [0] * 40
    assert np.isnan(stack[1:3].cov).all()
    assert np.isnan(stack[[1, 2]].delta.parameters).all()
    for i in 0, 21, 22, 42:
        alone = measure(accelerometer=forces[i], gyroscope=rates[i], dt=dt[i])
        jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-9, atol=1e-18), stack[i], alone)


def summary(p):
    """It depends on readings, intervals, a density and the bias. At (1, 0), nothing rotates."""
    noise = dataclasses.replace(NOISE, gyroscope=p[0] * jnp.ones(3, p.dtype))
    given = jax.tree.map(
        lambda x: x.astype(p.dtype), (GIVEN["accelerometer"], GIVEN["gyroscope"], GIVEN["dt"])
    )
    forces = jnp.asarray(given[0]).at[0].set(jnp.nan)
    noise, mask = jax.tree.map(lambda x: x.astype(p.dtype), noise), np.arange(12) > 0
    measured = preintegrate(
        forces, p[1] * given[1], p[0] * given[2], noise, bias=jnp.full(6, p[1]), mask=mask
    )
    return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(measured)[:4])


def test_derivatives_at_zero_rotation_and_through_padding():
    point, step, direction = np.array([1.0, 0.0]), 1e-4, np.array([0.6, 0.8])
    both = jax.jit(lambda p: jax.jvp(jax.value_and_grad(summary), (p,), (direction,)))
    (_, gradient), (_, curvature) = both(point)
    (above, slope_above), (below, slope_below) = (both(point + s * direction)[0] for s in (step, -step))
    assert_allclose(gradient @ direction, (above - below) / (2 * step), rtol=1e-6)
    assert_allclose(curvature, (slope_above - slope_below) / (2 * step), rtol=1e-5)


def test_lowers_for_accelerators():
    def total(p):
        state = State(jnp.full(16, p[0]))
        measured = preintegrate(jnp.full((2, 3, 3), p[0]), jnp.full((2, 3, 3), p[1]), 0.1, Noise(1, 1, 1, 1))
        return (
            error(state, predict(state, measured, (0, 0, 1)), measured, (0, 0, 2)).sum() + measured.cov.sum()
        )

    with jax.enable_x64(False):
        assert_lowers(total)


def test_the_jacobians_of_the_error_match_differences():
    measured = measure()
    # In the second pair the error and the bias's correction are both zero.
    start = State(np.append(GTSAM["first"][:10], GIVEN["bias"]))
    ends = SECOND, predict(start, measured, GRAVITY)
    stacks = [State(np.stack([own.parameters for own in pair])) for pair in ((FIRST, start), ends)]

    def residual(first, second, _=None):
        return error(first, second, measured, GRAVITY)

    found = np.concatenate(jax.jit(lambda x: tangent_jacobians(residual, x, None)[1])(stacks), axis=2)
    steps = 1e-6 * np.concatenate([np.eye(30), -np.eye(30)])[:, None]
    moved = np.asarray(residual(stacks[0].retract(steps[..., :15]), stacks[1].retract(steps[..., 15:])))
    assert_allclose(found, (moved[:30] - moved[30:]).transpose(1, 2, 0) / 2e-6, atol=1e-8)


def test_a_state_is_a_pose_beside_vectors():
    step = np.linspace(-1, 1, 15)
    moved = FIRST.retract(step)
    parts = FIRST.pose.retract(step[:6]), FIRST.velocity + step[6:9], FIRST.bias + step[9:]
    assert_allclose(moved.parameters, State.from_pose(*parts).parameters, atol=1e-14)
    assert_allclose(FIRST.step_to(moved), step, atol=1e-14)
    conjugated = FIRST @ State.exp(step) @ FIRST.inverse()
    assert_allclose(conjugated.log(), np.asarray(FIRST.adjoint()) @ step, atol=1e-13)
    with pytest.raises(TypeError, match=r"expected an imu\.State"):
        predict(FIRST.pose, measure(), GRAVITY)
    with pytest.raises(ValueError, match="gravity has shape"):
        predict(FIRST, measure(), 9.81)


def test_the_second_derivative_of_the_error_where_it_is_zero():
    measured = measure()
    start = np.append(GTSAM["first"][:10], GIVEN["bias"])
    point = np.append(start, predict(State(start), measured, GRAVITY).parameters)
    direction = np.cos(np.arange(32))

    def total(x):
        return error(State(x[:16]), State(x[16:]), measured, GRAVITY).sum()

    both = jax.jit(lambda x: jax.jvp(jax.grad(total), (x,), (direction,)))
    above, below = (both(point + step * direction)[0] for step in (1e-5, -1e-5))
    assert_allclose(both(point)[1], (above - below) / 2e-5, atol=1e-7)
