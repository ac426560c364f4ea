"""The fixed points of m = F m + b and P = F P Fᵀ + Q, by Smith's doubling and iterative refinement."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxinf._core.kernel import Function, one_kernel, tuned
from jaxinf.linalg.matrix import SMALL, apply, identity_like, product, symmetric_part

# Each pass multiplies the error by about eps / (1 − |root|).
PASSES = 3


def is_stable(matrix: Float[Array, "n n"]) -> Bool[Array, ""]:
    """Whether every eigenvalue is inside the unit circle by more than rounding."""
    return _scheduled(_powers_vanish, len(matrix))(lax.stop_gradient(matrix))


def fixed_point(
    matrix: Float[Array, "n n"], shift: Float[Array, " n"], cov: Float[Array, "n n"]
) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """m and P for a stable F, with derivatives of any order."""
    solve, constant = _scheduled(_refined, len(matrix)), lax.stop_gradient(matrix)
    both = lax.custom_linear_solve(
        functools.partial(_operator, matrix),
        jnp.concatenate([shift[None], cov]),
        lambda _, b: solve(constant, b),
        lambda _, b: solve(constant.T, b),
    )
    return both[0], symmetric_part(both[1:])


def _scheduled(function: Function, size: int) -> Function:
    return tuned(function, one_kernel(function)) if size <= SMALL else function


def _operator(matrix: Array, both: Array) -> Array:
    """m − F m above P − F P Fᵀ, in a form that does not cancel at a root near 1 or −1."""
    minus, plus = identity_like(matrix) - matrix, identity_like(matrix) + matrix
    halves = product(product(minus, both[1:]), plus.T), product(product(plus, both[1:]), minus.T)
    return jnp.concatenate([apply(minus, both[0])[None], halves[0] / 2 + halves[1] / 2])


def _doubled(matrix: Array, step: Function, start: Any) -> tuple[Array, Any]:
    """Take a step with each of F, F², F⁴, ... until one underflows. Returns whether one did."""
    limits = jnp.finfo(matrix.dtype)
    most = math.ceil(math.log2(-math.log(limits.tiny) / (8 * float(limits.eps))))

    def vanished(power: Array) -> Array:
        return jnp.all(jnp.abs(power) <= limits.tiny)

    _, power, result = lax.while_loop(
        lambda s: (s[0] < most) & ~vanished(s[1]),
        lambda s: (s[0] + 1, product(s[1], s[1]), step(s[1], s[2])),
        (jnp.int32(0), matrix, start),
    )
    return vanished(power), result


def _powers_vanish(matrix: Array) -> Array:
    return _doubled(matrix, lambda *_: None, None)[0]


def _refined(matrix: Array, b: Array) -> Array:
    def add_terms(power: Array, total: Array) -> Array:
        moved = apply(power, total[0])[None], product(product(power, total[1:]), power.T)
        return total + jnp.concatenate(moved)

    def correct(_: Array, both: Array) -> Array:
        return both + _doubled(matrix, add_terms, b - _operator(matrix, both))[1]

    return lax.fori_loop(0, PASSES, correct, jnp.zeros_like(b))
