"""Counts the kernels in a step of each main loop, for jaxinf and for a peer.

An accelerator launches each kernel on its own, so the count sets the time of a small step. On a CPU this
compiles the accelerator's branches with the CPU's compiler, whose fusions are a guide to a GPU's and no more.
"""

import argparse
import re
from functools import cache, partial
from typing import NamedTuple

from benchmarks import jobs_hmm as hmm
from benchmarks import jobs_kalman as kalman
from benchmarks import jobs_least_squares as fits
from benchmarks import jobs_nonlinear_linearized as linearized
from benchmarks.branches import take_accelerator_branches
from benchmarks.table import print_header, print_row

STEPS, SERIES = 101, 64
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}


class Instruction(NamedTuple):
    operation: str
    called: list[str]  # the body of a loop, the branches of a conditional, or the function of a call
    trips: int | None


def computations(text):
    """The instructions of each computation in a compiled program. The entry point's name is ENTRY."""
    found = {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY|%\S+) .*\{$", line):
            instructions = found[header[1]] = []
        elif operation := re.match(r"\s+(?:ROOT )?%\S+ = .*? ([a-z][a-z-]*)\(", line):
            called = re.findall(r"(?:body|to_apply|_computations?)=(\{.*?\}|%[\w.-]+)", line)
            trips = re.search(r'known_trip_count":\{"n":"(\d+)"', line)
            names = re.findall(r"%[\w.-]+", " ".join(called))
            instructions.append(Instruction(operation[1], names, trips and int(trips[1])))
    return found


def kernels_per_step(text, steps=None):
    """The kernels in the bodies of the loops over `steps` steps, or else of the largest loop of open length.

    Within a body a loop of open length counts once, and a conditional as its lightest branch.
    """
    program = computations(text)

    def own(instruction):
        operation, called, trips = instruction
        if operation in ("while", "call", "conditional"):
            return (trips or 1) * min(map(kernels, called))
        return operation not in FREE

    @cache
    def kernels(name):
        return sum(map(own, program[name]))

    def in_main_loops(name):
        counts = [0]
        for operation, called, trips in program[name]:
            is_main = trips is None if steps is None else trips in (steps - 1, steps)
            if operation == "while" and is_main:
                counts.append(kernels(called[0]))
            elif operation in ("while", "call", "conditional"):
                inside = [count for count in map(in_main_loops, called) if count]
                counts.append(min(inside, default=0))
        return max(counts) if steps is None else sum(counts)

    return in_main_loops("ENTRY")


def loops():
    """The name, the module of contenders, the problem, the peer, and the number of steps if it is fixed."""
    for verb in "filter", "smooth", "gradient":
        yield f"Kalman {verb}, state 4", kalman, kalman.Problem(verb, 4, 2, STEPS, SERIES), "dynamax", STEPS
    for verb in "smooth", "Viterbi", "gradient":
        yield f"HMM {verb}, 4 states", hmm, hmm.Problem(verb, 4, STEPS), "dynamax", STEPS
    for method in "extended", "unscented":
        problem = linearized.Problem(method, "filter", 4, STEPS, SERIES)
        yield f"{method.capitalize()} filter, state 4", linearized, problem, "dynamax", STEPS
    yield "Least squares, 4 parameters", fits, fits.Peak(64, SERIES), "optimistix", None


def count(contender, steps):
    call = contender()
    text = call.func.lower(*call.args).compile().as_text()
    libraries = len(re.findall(r'custom_call_target="(?:lapack|cu|__cublas\$triangular)', text))
    return f"{kernels_per_step(text, steps)} ({libraries})"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="count the loops whose name contains TEXT")
    wanted = parser.parse_args().only.lower()
    chosen = [loop for loop in loops() if wanted in loop[0].lower()]
    if not chosen:
        parser.error(f"no loop's name contains {wanted!r}")
    take_accelerator_branches()
    # Ours go first, since dynamax changes JAX's settings on import.
    ours = [count(partial(module.ours, problem), steps) for _, module, problem, _, steps in chosen]
    print_header(["loop", "kernels in a step (library solvers in the program)", "the peer's"])
    for own, (name, module, problem, peer, steps) in zip(ours, chosen, strict=True):
        try:
            theirs = count(partial(getattr(module, peer), problem), steps)
        except ModuleNotFoundError:
            theirs = "is not installed"
        print_row([name, own, f"{peer} {theirs}"])


if __name__ == "__main__":
    main()
