"""Times each job beside its peers, checks that the answers agree, and prints a Markdown table."""

import argparse
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.job import all_jobs

COLUMNS = [
    "job",
    "ms",
    "fastest peer, ms",
    "ratio",
    "target",
    "first call, s",
    "first-call ratio",
    "peak MB, ours / peer's",
]


class Measurement(NamedTuple):
    first: float
    warm: float
    megabytes: float
    answers: list


def measure(job, contender):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "measurement.npz"
        command = [sys.executable, "-m", "benchmarks.worker", job.name, contender, str(output)]
        run = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent.parent)
        if run.returncode:
            sys.exit(f"{contender} failed on {job.name!r}:\n{run.stderr}")
        with np.load(output) as saved:
            return Measurement(*saved["figures"], [saved[f"arr_{i}"] for i in range(len(saved) - 1)])


def difference(ours, theirs):
    """The largest difference between two lists of answers, each relative to its largest entry."""
    scaled = [
        np.abs(a.astype(float) - b).max() / max(np.abs(b).max(), np.finfo(float).tiny)
        for a, b in zip(ours, theirs, strict=True)
    ]
    return np.max(scaled)


def run(job):
    """The job's row of the table, and a line for each peer whose answer differs."""
    ours = measure(job, "jaxinf")
    peers = {name: measure(job, name) for name in job.peers}
    differences = {name: difference(ours.answers, peer.answers) for name, peer in peers.items()}
    complaints = [
        f"{job.name}: {name} differs by {d:.1e}" for name, d in differences.items() if not d <= job.tolerance
    ]
    row = [job.name, f"{ours.warm * 1e3:.4g}", "", "", "", f"{ours.first:.2f}", "", f"{ours.megabytes:.0f}"]
    if peers:
        name, fastest = min(peers.items(), key=lambda item: item[1].warm)
        ratio = fastest.warm / ours.warm
        row[2:4] = f"{name} {fastest.warm * 1e3:.4g}", f"{ratio:.1f}x"
        row[7] += f" / {fastest.megabytes:.0f}"
        if job.target:
            row[4] = f"{job.target:g}x" + ("" if ratio >= job.target else ", short")
    if job.first_call_peer:
        row[6] = f"{peers[job.first_call_peer].first / ours.first:.2f}x"
    return row, complaints


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="run the jobs whose name contains TEXT")
    wanted = parser.parse_args().only.lower()
    jobs = [job for job in all_jobs() if wanted in job.name.lower()]
    if not jobs:
        parser.error(f"no job's name contains {wanted!r}")
    print(f"JAX {version('jax')}\n\n| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}")
    disagreements = []
    for job in jobs:
        row, complaints = run(job)
        print(f"| {' | '.join(row)} |", flush=True)
        disagreements += complaints
    if disagreements:
        sys.exit("\n".join(["The answers do not agree:", *disagreements]))
    print("\nAll answers agree.")


if __name__ == "__main__":
    main()
