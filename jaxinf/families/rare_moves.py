"""A transition from log-probabilities, which keeps the moves that are too rare for a float.

Each probability is a float that holds its derivatives, times a constant factor that is kept as a logarithm.
Where the factor is not one, the float is small enough that the recursions choose numbers of a wide range.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.records import record
from jaxinf.hmm.graded import Weight
from jaxinf.hmm.numbers import Best, Scaled, Wide
from jaxinf.hmm.transitions import Matrix, Operator, least_common


@record
class RareMoves(Matrix):
    """`matrix * exp(log_factor)`. The tables that `map` sees leave out the factor."""

    matrix: Any
    log_factor: Any

    @classmethod
    def of_logs(cls, log: Array) -> "RareMoves":
        floor, constant = math.log(least_common(log.dtype) / 2), lax.stop_gradient(log)
        is_rare = (constant < floor) & (constant > -jnp.inf)
        matrix = jnp.exp(jnp.where(is_rare, floor + (log - constant), log))
        return cls(matrix, jnp.where(is_rare, constant - floor, 0))

    def map(self, function: Callable[..., Any], *others: Any) -> "RareMoves":
        return RareMoves(function(self.matrix, *(other.matrix for other in others)), self.log_factor)

    def dense(self) -> Array:
        return self.matrix * jnp.exp(self.log_factor)

    def forward(self) -> Any:
        return _Unconverted(self.matrix, self.log_factor)

    def backward(self) -> Any:
        return _Unconverted(self.matrix.T, self.log_factor.T)

    def pairs(self, leaving: Any, arriving: Any) -> "RareMoves":
        return RareMoves(_times(super().pairs(leaving, arriving).matrix, self.log_factor), self.log_factor)

    def flows(self, leaving: Any, arriving: Any) -> "RareMoves":
        raise TypeError("rare moves are given for each step, within a Varying")

    def log_probability(self, before: Array, after: Array) -> Array:
        return super().log_probability(before, after) + self.log_factor[before, after]


@record
class _Unconverted(Operator):
    """It becomes a `Matrix` once it is in a kind of number that can hold the factor."""

    matrix: Array
    log_factor: Array

    def map(self, function: Callable[..., Any], *others: Any) -> Any:
        return Matrix(_times(function(self.matrix), self.log_factor))


def _times(numbers: Any, log_factor: Array) -> Any:
    if isinstance(numbers, Scaled):
        return numbers  # they serve only if every factor is one
    if isinstance(numbers, Best):
        return numbers * Best(log_factor)
    factor = Wide.exp(log_factor)
    return numbers * (Weight(factor, jnp.ones_like(log_factor)) if isinstance(numbers, Weight) else factor)
