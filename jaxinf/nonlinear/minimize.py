"""The one loop, and its schedule on a CPU.

There a batch runs member by member, which keeps each in cache and lets it stop when it is done. For a small
problem, all that follows the user's function in an iteration is compiled as one kernel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.kernel import one_kernel, tuned
from jaxinf.linalg.qr import is_small
from jaxinf.nonlinear.problem import Problem
from jaxinf.nonlinear.steps import StepRule
from jaxinf.nonlinear.stopping import Stopping
from jaxinf.nonlinear.system import DenseSystem, Vector
from jaxinf.nonlinear.trust_region import RUNNING, State, advance, initial_state
from jaxinf.nonlinear.verdict import final_status


class Minimum(NamedTuple):
    """Where a solve ended."""

    x: Vector
    cost: Array
    system: DenseSystem
    status: Array
    iterations: Array


def minimize(problem: Problem, x0: Vector, rule: StepRule, stopping: Stopping) -> Minimum:
    """Run the solver. The result has no derivative; `jaxinf.nonlinear.implicit` gives it one."""
    columns, _ = jax.eval_shape(_linearize, problem, x0)
    start = initial_state(x0, DenseSystem.blank(x0))
    pack, unpack = _packing(start)

    # Jitted so that it is traced once for both schedules.
    @jax.jit
    def update(packed: Array, columns: Array, residual: Array, rule: StepRule, stopping: Stopping) -> Array:
        return pack(advance(unpack(packed), DenseSystem.of(columns, residual), rule, stopping))

    def iterate(update: Callable[..., Array], packed: Array, problem: Problem, *options: Any) -> Array:
        return lax.while_loop(
            lambda packed: unpack(packed).status == RUNNING,
            lambda packed: update(packed, *_linearize(problem, unpack(packed).trial), *options),
            packed,
        )

    cpu_update = one_kernel(update) if is_small(*columns.shape) else update
    run = tuned(partial(iterate, update), partial(iterate, cpu_update))
    end = unpack(run(pack(start), problem, rule, stopping))
    return Minimum(
        end.x, end.system.residual_norm**2 / 2, end.system, final_status(problem, end), end.iterations
    )


_linearize = jax.jit(Problem.linearize)


def _packing(example: State) -> tuple[Callable[[State], Array], Callable[[Array], State]]:
    """To and from one vector. Copying the arrays of the state one by one made small fits 60% slower."""
    leaves, structure = jax.tree.flatten(example)
    layout = [(leaf.shape, leaf.dtype) for leaf in leaves]
    sizes, dtype = [leaf.size for leaf in leaves], example.x.dtype

    @jax.jit
    def pack(state: State) -> Array:
        return jnp.concatenate([leaf.astype(dtype).ravel() for leaf in jax.tree.leaves(state)])

    @jax.jit
    def unpack(packed: Array) -> State:
        pieces = zip(lax.split(packed, sizes), layout, strict=True)
        return jax.tree.unflatten(structure, [x.reshape(shape).astype(kind) for x, (shape, kind) in pieces])

    return pack, unpack
