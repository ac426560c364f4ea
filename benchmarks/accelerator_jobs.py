"""The jobs that have a target on a GPU, in float32 on synthetic data, and a copy that gauges memory."""

import dataclasses
from functools import partial

import jax
import numpy as np

from benchmarks import jobs_graphs, jobs_kalman, jobs_least_squares
from benchmarks.job import Job, jitted


def _copy(entries):
    return jitted(lambda x: x + 1, np.random.default_rng(0).random(entries, np.float32))


def copy(is_full_size):
    """It is far larger than any cache."""
    entries = 2**28 if is_full_size else 2**25
    return Job(f"Copy of {entries:,} numbers", partial(_copy, entries), x64=False)


def _bundle(observations):
    import jaxinf as ji

    problem = jax.device_put(jobs_graphs.street(observations))
    return partial(lambda graph, values: ji.solve(graph, values).raise_if_failed().cost, *problem)


def _kalman(problem, peers, target):
    job = jobs_kalman.job(problem, peers, target)
    # The peers sum a likelihood of up to a million terms in plain float32.
    return dataclasses.replace(job, name=f"{job.name}, float32", tolerance=1e-2, x64=False)


def targets(is_full_size):
    """At full size, or at a hundredth of it for a CPU, where the targets do not apply."""
    size = 10**6 if is_full_size else 10**4
    dynamax, cuthbert = jobs_kalman.dynamax, jobs_kalman.cuthbert
    fits = jobs_least_squares.Peak(64, size)
    jobs = [
        _kalman(jobs_kalman.Problem("filter", 4, 2, 200, series=size // 10), [dynamax], 5),
        _kalman(jobs_kalman.Problem("filter", 4, 2, size, parallel=True), [dynamax, cuthbert], 2),
        jobs_least_squares.beside_optimistix(f"{size:,} fits in float32", fits, 4, x64=False),
        Job(f"Bundle adjustment, {size:,} observations, float32", partial(_bundle, size), x64=False),
    ]
    return jobs if is_full_size else [dataclasses.replace(job, target=None) for job in jobs]


ALL = [job for is_full_size in (True, False) for job in (copy(is_full_size), *targets(is_full_size))]
