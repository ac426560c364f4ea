"""The Rauch-Tung-Striebel smoother, in the filter's own coordinates.

The filter writes x[t] = mean[t] + L[t] u[t] with independent sources u[t], and has regressed u[t − 1] on
u[t]. Smoothing u is then a contraction with nothing to invert, even where the usual gain P Fᵀ P⁻¹ is
undefined (singular predictions) or amplifies rounding errors (no process noise).
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.loop import at
from jaxinf._core.maths import matmul
from jaxinf._core.sweep import Recursion, Swept, sweep
from jaxinf.gaussian.algebra import Recall
from jaxinf.linalg.factor import Factor, same_to_rounding, triangularize
from jaxinf.linalg.matrix import product


def run_backward(forward: Swept) -> Swept:
    """Smooth. The outputs are the means; the table holds Cov x[t] and Cov(x[t], x[t − 1])."""
    means = forward.outputs[0]
    last = forward.state.filtered.variances
    sources = Factor(jnp.eye(len(last), dtype=last.dtype), last)
    recursion = Recursion(_prepare, _advance, _unchanged, reverse=True)
    return sweep(recursion, forward, sources, jnp.zeros_like(last), len(means), backward_keys(forward))


def backward_keys(forward: Swept) -> Array | None:
    """Keys for a backward step, which reads what the filter kept at its own step and the one before."""
    if forward.rows is None:
        return None
    return forward.rows + jnp.pad(forward.rows[:-1], (1, 0), constant_values=-1)


def recalled(recall: Recall, innovation: Array, sources: Array) -> Array:
    """The smoothed mean of u[t − 1], from that of u[t]."""
    return matmul(recall.from_innovation, innovation) + matmul(recall.from_posterior, sources)


@jax.jit
def _prepare(forward: Swept, sources: Factor, t: Array) -> tuple[Factor, Any, Any]:
    _, filtered, recall = forward.kept(t)
    state, explained = sources.mapped(filtered.loadings), sources.mapped(recall.from_posterior)
    previous = explained.mapped(forward.kept(t - 1).filtered.loadings)
    lag_one = product(state.loadings * sources.variances[None], previous.loadings.T)
    return triangularize(explained.plus(recall.noise)), (filtered.loadings, recall), (state.cov(), lag_one)


@jax.jit
def _advance(forward: Swept, plan: tuple[Array, Recall], sources: Array, t: Array) -> tuple[Array, Array]:
    (loadings, recall), (mean, innovation) = plan, at(forward.outputs, t)
    return recalled(recall, innovation, sources), mean + matmul(loadings, sources)


def _unchanged(forward: Swept, earlier: Factor, sources: Factor, t: Array) -> Array:
    return same_to_rounding(earlier, sources)
