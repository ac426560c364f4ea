"""Pose graphs fed pose by pose, beside GTSAM's iSAM2. The answer compared is the final cost.

Each new pose starts from the last estimate and its odometry, so the estimate is read after every update.
`python -m benchmarks.jobs_incremental [TEXT]` prints the first run, a warm run and the final cost of each.
"""

import sys
import time
from functools import partial

import jax
import numpy as np

from benchmarks.job import Job
from benchmarks.jobs_graphs import DATA, read


def arrivals(first, second):
    """For each pose after the first: the edges that end there, and the one of them that is its odometry."""
    newest = np.maximum(first, second)
    order = np.argsort(newest, kind="stable")
    for pose, own in enumerate(np.split(order, np.flatnonzero(np.diff(newest[order])) + 1), 1):
        yield pose, own, int(own[(first[own] == pose - 1) & (second[own] == pose)][0])


def ours(path, knows_size):
    import jaxinf as ji

    graph, values = read(path)
    edges, group = graph.factors["edges"], type(values["poses"])
    (first, second), moves, information = edges.indices, edges.data.parameters, edges.weights.matrix
    steps = []
    for _, own, odometry in arrivals(first, second):
        weights = ji.Information(information[own])
        factor = ji.graph.between("poses", first[own], second[own], group(moves[own]), weights=weights)
        steps.append((group(moves[odometry]), {"edges": factor}))

    def run():
        solver = ji.graph.Incremental({"poses": len(steps) + 1, "edges": edges.size} if knows_size else None)
        solver.update({"poses": values["poses"][0]}, fixed={"poses": 0})
        for move, factors in steps:
            sol = solver.update({"poses": solver.get("poses", -1) @ move}, factors)
        return sol.raise_if_failed().cost

    return run


def isam2(path, is_careful):
    import gtsam

    graph, values = gtsam.readG2o(str(path), False)
    edges = [graph.at(i) for i in range(graph.size())]
    steps = []
    for pose, own, odometry in arrivals(*np.array([edge.keys() for edge in edges]).T):
        factors = gtsam.NonlinearFactorGraph()
        for edge in own:
            factors.add(edges[edge])
        steps.append((pose, edges[odometry].measured(), factors))

    def started(pose, value):
        start = gtsam.Values()
        start.insert(pose, value)
        return start

    def run():
        parameters, anchor = gtsam.ISAM2Params(), gtsam.NonlinearFactorGraph()
        if is_careful:
            parameters.relinearizeSkip = 1
            parameters.setRelinearizeThreshold(0.01)
        solver = gtsam.ISAM2(parameters)
        anchor.add(gtsam.PriorFactorPose2(0, values.atPose2(0), gtsam.noiseModel.Isotropic.Sigma(3, 1e-3)))
        solver.update(anchor, started(0, values.atPose2(0)))
        for pose, move, factors in steps:
            solver.update(factors, started(pose, solver.calculateEstimatePose2(pose - 1).compose(move)))
        return np.float64(graph.error(solver.calculateEstimate()))

    return run


def incremental(name, knows_size):
    path = DATA / "g2o" / f"{name}.g2o"
    title = f"Incremental, {name}, size {'stated' if knows_size else 'unknown'}"
    peers = {"iSAM2": partial(isam2, path, False), "careful iSAM2": partial(isam2, path, True)}
    return Job(title, partial(ours, path, knows_size), peers, tolerance=1e-3)


JOBS = []
if DATA.is_dir():
    JOBS += [incremental(name, knows) for name in ("intel", "input_M3500_g2o") for knows in (True, False)]


def main(only=""):
    jax.config.update("jax_enable_x64", True)
    for job in (job for job in JOBS if only in job.name):
        jax.clear_caches()
        for name, contender in ({"jaxinf": job.ours} | job.peers).items():
            run, times = contender(), [time.perf_counter()]
            for _ in range(2):
                cost = run()
                times.append(time.perf_counter())
            first, warm = np.diff(times)
            print(f"{job.name}, {name}: first {first:.1f} s, warm {warm:.1f} s, cost {cost:.5f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
