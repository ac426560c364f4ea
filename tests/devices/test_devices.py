"""Four virtual devices, and two processes on loopback, against one device.

Each is one test, so that no two workers of a parallel run start the same processes.
"""

import functools
import os
import pickle
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
from numpy.testing import assert_allclose

from tests.devices import jobs

SECONDS = 400


def results_of(folder, *launches):
    """What a worker for each list of arguments found."""
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
    paths, workers = [folder / str(index) for index in range(len(launches))], []
    try:
        for path, launch in zip(paths, launches, strict=True):
            command = [sys.executable, "-m", "tests.devices.worker", path, *launch]
            with path.with_suffix(".log").open("w") as log:
                workers.append(
                    subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, stderr=log)
                )
        # If one fails, the other would wait for it.
        deadline = time.monotonic() + SECONDS
        while None in (codes := [worker.poll() for worker in workers]):
            if any(codes) or time.monotonic() > deadline:
                break
            time.sleep(0.1)
        assert set(codes) == {0}, "\n".join(path.with_suffix(".log").read_text()[-4000:] for path in paths)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    return [pickle.loads(path.read_bytes()) for path in paths]


def assert_same(found, expected, tolerance=1e-4):
    for own, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(own, other, rtol=0, atol=tolerance * np.abs(other).max())


@functools.cache
def hmm_fit():
    return jobs.hmm_fit(jobs.ragged(None))


@functools.cache
def bundle_and_slope():
    """By dense Gauss-Newton steps in float64, with the first two cameras fixed."""
    cameras, points = (jobs.START[name].astype(float) for name in ("cameras", "points"))
    x, split = np.append(cameras[2:], points), cameras[2:].size

    def linearized(x):
        moved = x[:, None] + 1e-30j * np.eye(len(x))  # the complex step, along a last axis
        fixed = np.broadcast_to(cameras[:2, :, None], (2, 3, len(x)))
        seers = np.concatenate([fixed, moved[:split].reshape(-1, 3, len(x))])[jobs.SEERS]
        seen = moved[split:].reshape(-1, 3, len(x))[jobs.SEEN]
        found = jobs.project(seers.swapaxes(0, 1), seen.swapaxes(0, 1), jobs.PIXELS.T[..., None])
        found = found.swapaxes(0, 1).reshape(-1, len(x))
        return 1e30 * found.imag, found.real[:, 0]

    for _ in range(30):
        jacobian, residual = linearized(x)
        x -= np.linalg.lstsq(jacobian, residual)[0]
    gradients = [np.matmul(own.T, value) for own, value in map(linearized, x + 1e-7 * np.eye(len(x)))]
    hessian = (gradients - jacobian.T @ residual) / 1e-7
    slope = jacobian @ np.linalg.solve(hessian, 1.0 * (np.arange(len(x)) >= split))
    return (x[split:].reshape(-1, 3), residual @ residual / 2), slope.reshape(-1, 2)


def in_loops(collectives):
    return sorted((kind, size) for kind, size, is_in_a_loop in collectives if is_in_a_loop)


def test_four_devices(tmp_path):
    [found] = results_of(tmp_path, [])
    refusals = found.pop("refusals")
    values, sent = ({name: pair[i] for name, pair in found.items()} for i in (0, 1))
    causes = "split among devices", "gathered", "batch_size", "Schur", "expected a mesh"
    assert [cause for cause, message in zip(causes, refusals, strict=True) if cause not in message] == []

    for name in "explicit", "automatic":
        assert_same(values[name], jobs.smoothed(jobs.BATCH))
        assert sent[name] == []
    assert_same(values["shard_map"], jax.jit(jobs.score(jobs.likelihoods))(0.5, jobs.BATCH))
    assert sum(size for _, size, _ in sent["shard_map"]) == 2  # the sum, and its slope

    # The counts below are those of docs/many-devices.md.
    assert_same(values["EM"], hmm_fit(), 1e-3)
    states = 2
    assert ("all-gather", 4 * (1 + states**2 + 2 * states + 3 * states)) in in_loops(sent["EM"])
    assert_same(values["Gradient"], hmm_fit(), 3e-3)
    assert in_loops(sent["Gradient"]) == [("all-reduce", 1 + 10)]
    assert_same(values["start"], np.array([[5, 2, 1, 1, 1]]) / 10, 0.05)
    assert_same(values["walk"], jobs.walk_fit(jobs.ragged(None, jobs.LEVEL)))
    assert [kind for kind, _ in in_loops(sent["walk"])] == ["all-gather"]
    assert max(size for name in ("EM", "Gradient", "walk") for _, size, _ in sent[name]) < 8 * 30

    assert_same(values["decay"], jax.jit(jobs.decay)(jobs.TIMES[1:], jobs.HEIGHTS[1:]))
    n = 2
    assert sorted(set(in_loops(sent["decay"]))) == [
        ("all-gather", 4 * (n + 1) ** 2),
        ("all-reduce", n + 1),
        ("all-reduce", n * n + n + 1),
    ]
    assert max(size for _, size, _ in sent["decay"]) == 4 * (n + 1) ** 2

    assert_same(values["bundle"], bundle_and_slope(), 1e-3)
    cameras, points, pairs = jobs.CAMERAS, jobs.POINTS, jobs.CAMERAS * (jobs.CAMERAS + 1) // 2
    variables = 3 * cameras + 3 * points
    sizes = {
        9 * (cameras + points),
        9 * (pairs + 1),
        12 * points,
        3 * cameras,
        3 * points,
        variables,
        variables + 1,
        1,
    }
    assert set(in_loops(sent["bundle"])) == {("all-reduce", size) for size in sizes}


def test_two_processes(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    first, second = results_of(tmp_path, [address, "0"], [address, "1"])
    assert_same(first, second, 0)
    assert_same(first["EM"], hmm_fit(), 1e-3)
    assert_same(first["bundle"][:2], bundle_and_slope()[0], 1e-3)

    rows = np.vstack([np.vander(jobs.TIMES.astype(float), 5), 1e-3 * np.eye(1, 5)])
    exact = np.linalg.lstsq(rows, np.append(jobs.HEIGHTS.astype(float), 0))[0]
    assert_same(first["quartic"][0], exact, 1e-3)
    assert first["quartic"][2] == first["bundle"][2] == 0
