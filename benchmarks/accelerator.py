"""Runs the accuracy cases and the benchmarks on the device that JAX finds."""

import argparse
import os
import subprocess
import sys
from importlib.metadata import version

from benchmarks import accelerator_jobs
from benchmarks.job import all_jobs
from benchmarks.table import ROOT, measure, print_table

DESCRIBE = (
    "import jax; d = jax.devices(); print(d[0].platform, f'{d[0].device_kind} (1 of {len(d)})', sep='\\n')"
)


def python(*arguments, **options):
    """A process of its own, since one that has used an accelerator keeps its memory until it ends."""
    sys.stdout.flush()
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, text=True, **options)


def cases(platform):
    """The tests of inputs that established libraries get wrong, compiled as a user's programs are."""
    precisions = ["-k", "not float64"] if platform == "tpu" else []
    options = "-q", "--optimized", "-p", "benchmarks.branches", "-m", "hard_case", *precisions
    run = python("-m", "pytest", *options, "tests")
    return ["Some accuracy cases failed."] if run.returncode else []


def kernels(platform):
    return ["The kernels could not be counted."] if python("-m", "benchmarks.kernels").returncode else []


def targets(platform):
    is_full_size = platform != "cpu"
    copy = measure(accelerator_jobs.copy(is_full_size), "jaxinf")
    bandwidth = copy.bytes_moved / copy.warm
    print(f"A large copy reads and writes {bandwidth / 1e9:.3g} GB in a second.\n")
    return print_table(accelerator_jobs.targets(is_full_size), bandwidth)


def others(platform):
    """The jobs of `python -m benchmarks`. Their targets are those for a CPU."""
    return print_table([job for job in all_jobs() if not (job.x64 and platform == "tpu")])


PARTS = {part.__name__: part for part in (cases, kernels, targets, others)}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run")
    chosen = parser.parse_args().only
    # Otherwise the first JAX process takes most of a GPU, and leaves none for a test that starts another.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    platform, device = python("-c", DESCRIBE, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-2:]
    print(f"JAX {version('jax')} on {platform}: {device}")
    if platform == "cpu":
        print("With no accelerator, the cases take its branches on the CPU, and its jobs shrink 100-fold.")
    complaints = []
    for name in chosen:
        print(f"\n## {name}\n")
        complaints += PARTS[name](platform)
    if complaints:
        sys.exit("\n".join(complaints))


if __name__ == "__main__":
    main()
