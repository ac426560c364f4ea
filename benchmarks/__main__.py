"""Times each job beside its peers, checks that the answers agree, and prints a Markdown table."""

import argparse
import sys
from importlib.metadata import version

from benchmarks.job import all_jobs
from benchmarks.table import print_table


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="run the jobs whose name contains TEXT")
    wanted = parser.parse_args().only.lower()
    jobs = [job for job in all_jobs() if wanted in job.name.lower()]
    if not jobs:
        parser.error(f"no job's name contains {wanted!r}")
    print(f"JAX {version('jax')}\n")
    if complaints := print_table(jobs):
        sys.exit("\n".join(["Some jobs failed, or their answers do not agree:", *complaints]))
    print("\nAll answers agree.")


if __name__ == "__main__":
    main()
