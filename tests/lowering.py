"""What the lowered text of a float32 program must show, if it is to suit a GPU or a TPU."""

import math
import re

import jax
import numpy as np

from jaxinf.linalg.matrix import SMALL

POINT = np.array([0.7, 1.3], np.float32)
LIBRARY = re.compile(
    r"stablehlo\.(?:cholesky|triangular_solve)|custom_call @(?:cu|hip|Qr|Eigh|Lu|ProductOfElementary)"
)


def assert_lowers(function):
    """`function` takes two parameters."""
    assert faults(lowered(function, POINT)) == []


def lowered(function, *arguments):
    def arrays(*arguments):
        return jax.tree.leaves(function(*arguments))

    return jax.export.export(jax.jit(arrays), platforms=["cuda", "tpu"])(*arguments).mlir_module()


def faults(text):
    return sorted(
        {f"{fault}: {line.strip()[-150:]}" for line in text.splitlines() if (fault := _fault(line))}
    )


def _fault(line):
    if re.search(r"[<x]f64>", line):
        return "float64"
    if re.search(r"_callback|xla_cpu_small_call", line):
        return "for the host"
    if re.search(r"stablehlo\.(dot|convolution)", line) and "precision = [HIGHEST, HIGHEST]" not in line:
        return "low precision"
    if LIBRARY.search(line):
        first = re.search(r" : \(?tensor<((?:\d+x)*)", line[line.rindex(" : ") :])[1]
        shape = [int(size) for size in first.split("x")[:-1]]
        if math.prod(shape[:-2]) > 1 and min(shape[-2:]) <= SMALL:
            return "a library call on a stack of tiny matrices"
    return None
