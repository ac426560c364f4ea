"""The one loop: evaluate, advance, and examine a doubtful ending."""

from functools import partial
from typing import NamedTuple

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
    state = tuned(partial(_iterate, on_cpu=False), partial(_iterate, on_cpu=True))(problem, x0, rule, stopping)
    cost = state.system.residual_norm**2 / 2
    return Minimum(state.x, cost, state.system, final_status(problem, state), state.iterations)

_adv = jax.jit(advance)
_of = jax.jit(DenseSystem.of)

def _iterate(problem: Problem, x0: Vector, rule: StepRule, stopping: Stopping, *, on_cpu: bool) -> State:
    columns, residual = jax.eval_shape(problem.linearize, x0)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(_of, columns, residual))

    def body(state):
        f = lambda state, c, r, rule, stopping: _adv(state, _of(c, r), rule, stopping)
        if on_cpu and is_small(*columns.shape):
            f = one_kernel(f)
        return f(state, *problem.linearize(state.trial), rule, stopping)

    return lax.while_loop(lambda state: state.status == RUNNING, body, initial_state(x0, blank))
