"""One primitive for every routine, which picks its schedule when it is lowered.

Only then are the platform and the whole stack known, with the axes that each `vmap` added to values and to
derivatives. An accelerator's library is slow on a stack of tiny matrices, so those are written out. On a CPU,
JAX 0.10 shares a large stack among its threads and waits for them, so that two such calls side by side can
deadlock. There a stack is cut into pieces that it does not share.
"""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

LARGEST_WRITTEN_OUT = 12
# In rows × columns × the shorter of the two.
MOST_WORK_IN_A_PIECE = 4096


class Routine(abc.ABC):
    """A function from stacks of matrices to a tuple of arrays. Subclasses are hashable."""

    @abc.abstractmethod
    def library(self, *matrices: Array) -> Sequence[Array]:
        """The results by the platform's library."""

    @abc.abstractmethod
    def written_out(self, *matrices: Array) -> Sequence[Array]:
        """The results for one member of the stack, by element-wise operations."""

    @abc.abstractmethod
    def tangents(self, matrices: Sequence[Array], results: Sequence[Array], *changes: Any) -> Sequence[Array]:
        """The changes of the results. That of a constant matrix is None."""

    def transposed(self) -> "Routine":
        """The transpose of a solve, as a linear function of its second matrix."""
        raise NotImplementedError

    def __call__(self, *matrices: Array) -> Sequence[Array]:
        return ROUTINE.bind(*matrices, routine=self)


@functools.partial(jax.jit, static_argnames="routine")
def on_accelerator(*matrices: Array, routine: Routine) -> Sequence[Array]:
    """The schedule of a GPU or TPU."""
    *stack, rows, columns = matrices[0].shape
    if math.prod(stack) <= 1 or not 0 < min(rows, columns) <= LARGEST_WRITTEN_OUT:
        return tuple(routine.library(*matrices))
    return _over_stack(lambda flat: jax.vmap(routine.written_out)(*flat), matrices)


def _on_cpu(*matrices: Array, routine: Routine) -> Sequence[Array]:
    *stack, rows, columns = matrices[0].shape
    work = rows * max(columns, matrices[-1].shape[-1]) * min(rows, columns)
    piece = MOST_WORK_IN_A_PIECE // max(work, 1)
    if math.prod(stack) <= max(piece, 1):
        return routine.library(*matrices)

    def in_pieces(flat: Sequence[Array]) -> Sequence[Array]:
        return lax.map(lambda one: routine.library(*one), flat, batch_size=piece if piece > 1 else None)

    return _over_stack(in_pieces, matrices)


def _over_stack(function: Callable[[Any], Sequence[Array]], matrices: Sequence[Array]) -> Sequence[Array]:
    stack = matrices[0].shape[:-2]
    results = function([matrix.reshape(math.prod(stack), *matrix.shape[-2:]) for matrix in matrices])
    return tuple(result.reshape(stack + result.shape[1:]) for result in results)


@functools.partial(jax.jit, static_argnames="routine")
def _compiled(*matrices: Array, routine: Routine) -> Sequence[Array]:
    return routine(*matrices)


def _evaluate(*matrices: Array, routine: Routine) -> Sequence[Array]:
    with jax.disable_jit(False):
        return _compiled(*matrices, routine=routine)


def _types(*matrices: Any, routine: Routine) -> Sequence[Any]:
    return jax.make_jaxpr(routine.library)(*matrices).out_avals


def _batched(matrices: Sequence[Any], axes: Sequence[Any], *, routine: Routine) -> tuple[Any, Any]:
    if axes[0] is None:  # a solve with one matrix for all members, whose sides become its columns
        sides = jnp.moveaxis(matrices[1], axes[1], -1)
        (solved,) = routine(matrices[0], lax.collapse(sides, sides.ndim - 2))
        return [solved.reshape(sides.shape)], [sides.ndim - 1]
    size = matrices[0].shape[axes[0]]
    fronts = (
        lax.broadcast(matrix, [size]) if axis is None else jnp.moveaxis(matrix, axis, 0)
        for matrix, axis in zip(matrices, axes, strict=True)
    )
    results = routine(*fronts)
    return results, [0] * len(results)


def _jvp(matrices: Sequence[Any], changes: Sequence[Any], *, routine: Routine) -> tuple[Any, Any]:
    results = routine(*matrices)
    given = (None if isinstance(change, ad.Zero) else change for change in changes)
    return results, list(routine.tangents(matrices, results, *given))


def _transpose(cotangents: Sequence[Any], matrix: Array, _: Any, *, routine: Routine) -> Sequence[Any]:
    (cotangent,) = cotangents
    return [None, None if isinstance(cotangent, ad.Zero) else routine.transposed()(matrix, cotangent)[0]]


ROUTINE = Primitive("lapack_routine")
ROUTINE.multiple_results = True
ROUTINE.def_impl(_evaluate)
ROUTINE.def_abstract_eval(_types)
batching.primitive_batchers[ROUTINE] = _batched
ad.primitive_jvps[ROUTINE] = _jvp
ad.primitive_transposes[ROUTINE] = _transpose
mlir.register_lowering(ROUTINE, mlir.lower_fun(on_accelerator))
mlir.register_lowering(ROUTINE, mlir.lower_fun(_on_cpu), platform="cpu")
