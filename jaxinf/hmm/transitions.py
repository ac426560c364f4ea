"""What the recursions ask of a transition, and the dense and time-varying answers.

A transition is a record whose leaves are probabilities. It states its products with the operations that all
kinds of number share, so filtering, the best path and the derivatives need nothing else from it.
"""

import abc
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.arguments import as_float, expect_shape
from jaxinf._core.loop import at
from jaxinf._core.members import in_any_member
from jaxinf._core.records import record
from jaxinf._core.status import Check, Status
from jaxinf.emissions.probabilities import distribution_checks, log_of
from jaxinf.gaussian import TimeVarying
from jaxinf.hmm.numbers import Scaled, Wide


class Operator:
    """A record of tables that governs each move of a chain. Move t leads from step t to step t + 1."""

    def map(self, function: Callable[..., Any], *others: Any) -> Self:
        """The same operator with `function` of each table, such as the table in some kind of number."""
        return jax.tree.map(function, self, *others)

    def at(self, move: Array) -> Any:
        """The operator of one move."""
        return self

    def scan(self, step: Callable[[Any, Any, Any], Any], carry: Any, rows: Any) -> Any:
        """`lax.scan` of `step(operator, carry, row)` over the steps, each with the move that leaves it."""
        return lax.scan(lambda carry, row: step(self, carry, row), carry, rows)


class Product(Operator, abc.ABC):
    """A square matrix, laid out for multiplying row vectors."""

    @abc.abstractmethod
    def push(self, vector: Any) -> Any:
        """The vector times the matrix, in the vector's kind of number."""

    def row(self, state: Array, like: Any) -> Any:
        """One row of the matrix. `like` is any vector of the same kind."""
        leaf = jax.tree.leaves(like)[0]
        chosen = jnp.arange(len(leaf), dtype=state.dtype) == state
        return self.push(type(like).of(chosen.astype(leaf.dtype)))


class Transition(Operator, abc.ABC):
    """The base of the transitions. Their weights need not sum to one, except to draw from them."""

    @property
    @abc.abstractmethod
    def states(self) -> int:
        """The number of states."""

    @abc.abstractmethod
    def as_arrays(self, dtype: np.dtype, states: int | None = None, stacked: bool = False) -> Self:
        """In one dtype. Raises unless the shapes suit `states`, with an axis of moves if `stacked`."""

    @abc.abstractmethod
    def checks(self) -> list[Check]:
        """The conditions on the values."""

    @abc.abstractmethod
    def dense(self) -> Array:
        """The whole matrix A."""

    @abc.abstractmethod
    def table(self) -> Any:
        """The leaves as users see them in a result."""

    @abc.abstractmethod
    def forward(self) -> Any:
        """A as a `Product`."""

    @abc.abstractmethod
    def backward(self) -> Any:
        """Aᵀ as a `Product`."""

    @abc.abstractmethod
    def pairs(self, leaving: Any, arriving: Any) -> Self:
        """For each t, the gradient of `leaving[t] A arriving[t]` in the leaves."""

    @abc.abstractmethod
    def flows(self, leaving: Any, arriving: Any) -> Self:
        """The gradient of the sum of those over t, without a table for each t."""

    @abc.abstractmethod
    def log_probability(self, before: Array, after: Array) -> Array:
        """log A[before, after]."""

    @abc.abstractmethod
    def draw(self, state: Array, uniform: Array) -> Array:
        """The next state, given that the leaves hold `thresholds`."""

    def total(self) -> Any:
        """`table`, summed over the moves if each has its own."""
        return self.table()

    def for_each(self, moves: int) -> "Varying":
        """The same transition, with leaves of its own for each move."""
        return Varying(self.map(lambda leaf: jnp.broadcast_to(leaf, (moves, *leaf.shape))))

    def by_range(self, wide: Callable[..., Any], scaled: Callable[..., Any], *args: Any) -> Any:
        """`wide(*args)` if a move, in any member of a batch, is too rare for scaled floats, else `scaled`.

        A transition that does not override this has zeros by its structure.
        """
        return wide(*args)

    def in_fitting_numbers(self, run: Callable[[Any], Any]) -> Any:
        """`run(kind)`, for the faster kind of number that is exact."""
        return self.by_range(lambda: run(Wide), lambda: run(Scaled))


@record
class Matrix(Transition, Product):
    """A transition that is given in full."""

    matrix: Any

    @property
    def states(self) -> int:
        return self.matrix.shape[-1]

    def as_arrays(self, dtype: np.dtype, states: int | None = None, stacked: bool = False) -> "Matrix":
        matrix = as_float(self.matrix, "transition", dtype)
        if matrix.ndim != 2 + stacked or 0 in matrix.shape[-2:]:
            expected = "(moves, states, states)" if stacked else "(states, states)"
            if matrix.ndim == 3 and not stacked:
                expected += " (mark a transition that changes with time as jaxinf.TimeVarying)"
            raise ValueError(f"transition has shape {matrix.shape}: expected {expected}")
        states = states or matrix.shape[-1]
        expect_shape(matrix, "transition", (*matrix.shape[:-2], states, states), f"there are {states} states")
        return Matrix(matrix)

    def checks(self) -> list[Check]:
        return distribution_checks(self.matrix, "transition", Status.INVALID_TRANSITION)

    def dense(self) -> Array:
        return self.matrix

    def table(self) -> Array:
        return self.matrix

    def forward(self) -> "Matrix":
        return self

    def backward(self) -> "Matrix":
        return Matrix(self.matrix.T)

    def push(self, vector: Any) -> Any:
        return vector.push(self.matrix)

    def row(self, state: Array, like: Any) -> Any:
        return at(self.matrix, state)

    def pairs(self, leaving: Any, arriving: Any) -> "Matrix":
        return Matrix(leaving[:, :, None] * arriving[:, None])

    def flows(self, leaving: Any, arriving: Any) -> "Matrix":
        return Matrix(leaving.outer_sum(arriving))

    def log_probability(self, before: Array, after: Array) -> Array:
        return log_of(self.matrix)[before, after]

    def draw(self, state: Array, uniform: Array) -> Array:
        return (at(self.matrix, state) <= uniform).sum(dtype=jnp.int32)

    def by_range(self, wide: Callable[..., Any], scaled: Callable[..., Any], *args: Any) -> Any:
        # If every transition has probability at least p, then so has every predicted state. What underflows
        # in a step is then at most `tiny / p²` of what is kept, and the next step forgets it.
        is_rare = self.matrix < least_common(self.matrix.dtype)
        return lax.cond(in_any_member(is_rare.any()), wide, scaled, *args)


def least_common(dtype: np.dtype) -> float:
    """The least probability of a move for which scaled floats are exact."""
    limits = jnp.finfo(dtype)
    return math.sqrt(limits.tiny) / float(limits.eps)


@record
class Varying(Transition):
    """A transition or a product whose leaves have a first axis of moves."""

    stack: Any

    @property
    def states(self) -> int:
        return self.stack.states

    @property
    def moves(self) -> int:
        return len(jax.tree.leaves(self.stack)[0])

    def map(self, function: Callable[..., Any], *others: Any) -> Self:
        return type(self)(self.stack.map(function, *(other.stack for other in others)))

    def at(self, move: Array) -> Any:
        # The first and last steps of a loop ask for a move that does not exist, and ignore the answer.
        return at(self.stack if self.moves else self._with_spare(), move)

    def scan(self, step: Callable[[Any, Any, Any], Any], carry: Any, rows: Any) -> Any:
        # With `at`, reverse mode would add a whole stack of zeros at each step.
        return lax.scan(lambda carry, row: step(row[0], carry, row[1]), carry, (self._with_spare(), rows))

    def _with_spare(self) -> Any:
        def extended(leaf: Array) -> Array:
            return jnp.concatenate([leaf, jnp.ones((1, *leaf.shape[1:]), leaf.dtype)])

        return jax.tree.map(extended, self.stack)

    def as_arrays(self, dtype: np.dtype, states: int | None = None, stacked: bool = False) -> "Varying":
        if stacked:
            raise ValueError("transition is a TimeVarying within a TimeVarying")
        return Varying(self.stack.as_arrays(dtype, states, stacked=True))

    def checks(self) -> list[Check]:
        return self.stack.checks()

    def dense(self) -> Array:
        return self.stack.dense()

    def table(self) -> Any:
        return self.stack.table()

    def total(self) -> Any:
        return self.stack.map(lambda leaf: leaf.sum(0)).table()

    def for_each(self, moves: int) -> "Varying":
        return self

    def forward(self) -> "Varying":
        return Varying(jax.vmap(lambda one: one.forward())(self.stack))

    def backward(self) -> "Varying":
        return Varying(jax.vmap(lambda one: one.backward())(self.stack))

    def pairs(self, leaving: Any, arriving: Any) -> "Varying":
        return Varying(self.stack.pairs(leaving, arriving))

    def flows(self, leaving: Any, arriving: Any) -> "Varying":
        return self.pairs(leaving, arriving)

    def log_probability(self, before: Array, after: Array) -> Array:
        return jax.vmap(lambda one, *states: one.log_probability(*states))(self.stack, before, after)

    def draw(self, state: Array, uniform: Array) -> Array:
        raise TypeError("only the transition of one move can draw")

    def by_range(self, wide: Callable[..., Any], scaled: Callable[..., Any], *args: Any) -> Any:
        return self.stack.by_range(wide, scaled, *args)


def as_operator(transition: Any) -> Transition:
    """The operator for a transition in any form that a model takes."""
    if isinstance(transition, TimeVarying):
        return Varying(as_operator(transition.values))
    return transition if isinstance(transition, Transition) else Matrix(transition)


def as_transition(transition: Any, dtype: np.dtype, states: int | None) -> Any:
    """A model's transition in the form that it came in, with arrays of one dtype and checked shapes."""

    def as_given(operator: Transition) -> Any:
        if isinstance(operator, Varying):
            return TimeVarying(as_given(operator.stack))
        return operator.matrix if isinstance(operator, Matrix) else operator

    return as_given(as_operator(transition).as_arrays(dtype, states))


def expect_moves(transition: Any, steps: int, because: str) -> None:
    """Raise `ValueError` if the transition varies, and has not one value between each two steps."""
    operator = as_operator(transition)
    if isinstance(operator, Varying) and operator.moves != steps - 1:
        raise ValueError(
            f"transition is a TimeVarying of {operator.moves} values, but {because}: expected {steps - 1}"
        )
