"""How well the data determine a fit: the inverse of the observed information."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.maths import constant_unless, matmul, nan_unless, sqrt_or_zero
from jaxinf._core.members import rarely
from jaxinf._core.records import record, static
from jaxinf.learning.curvature import Curvature, curvature_at
from jaxinf.learning.descent import Objective
from jaxinf.learning.family import Problem
from jaxinf.learning.implicit import step_to_maximum
from jaxinf.learning.names import named_leaves, with_leaves
from jaxinf.nonlinear.arguments import ravel, unravel

MOST_HESSIANS = 3


@record
class FitUncertainty:
    """Standard errors from the exact Hessian of the objective, in natural units.

    They are zero for what is fixed, and infinite for what the data do not determine. They are NaN for an
    estimate on the boundary of its range, such as a variance of zero, which no Gaussian describes; the others
    then take it as known. Away from a maximum all are NaN.

    Attributes:
        standard_errors: shaped like the model, or like the parameters of a `Parameterized`.
        cov: the covariance of all entries of the parameters that could be learnt.
        names: of the rows of `cov`, such as "transition.cov[0, 1]".
        rank: the number of directions that the data determine.
        is_maximum: whether the fit succeeded, and no direction curves upwards.
    """

    standard_errors: Any
    cov: Array
    names: tuple[str, ...] = static()
    rank: Array
    is_maximum: Array


def uncertainty_of(
    problem: Problem, model: Any, success: Array, reported: Callable[[Any], Any]
) -> FitUncertainty:
    """The uncertainty of `reported(model)`, for a problem whose model has its patterns."""
    like = reported(model)
    covered = {name: leaf for name, leaf in named_leaves(like).items() if name in problem.patterns}

    def entries(model: Any) -> Array:
        leaves = named_leaves(reported(model))
        return ravel([leaves[name] for name in covered])

    if all(pattern.is_fixed for pattern in problem.patterns.values()):
        cov, rank, is_maximum = jnp.diag(jnp.zeros_like(entries(model))), jnp.int32(0), success
    else:
        cov, rank, is_maximum = _covariance(problem, model, entries)
        is_maximum &= success
    variances = jnp.diagonal(cov)
    errors = jnp.where(
        jnp.isfinite(variances), sqrt_or_zero(jnp.where(jnp.isfinite(variances), variances, 0)), variances
    )
    by_name = dict(zip(covered, unravel(errors, list(covered.values())), strict=True))
    errors = with_leaves(jax.tree.map(jnp.zeros_like, like), by_name)
    errors, cov = constant_unless(is_maximum, nan_unless(is_maximum, (errors, cov)))
    names = tuple(f"{name}{list(i) or ''}" for name, leaf in covered.items() for i in np.ndindex(leaf.shape))
    return FitUncertainty(errors, cov, names, jnp.where(is_maximum, rank, 0), is_maximum)


def _covariance(problem: Problem, model: Any, entries: Callable[[Any], Array]) -> tuple[Array, Array, Array]:
    objective = Objective(problem)
    centre = objective.coordinates.point(model)
    step, curvature = _sharpened(objective, centre, step_to_maximum(problem, centre))
    jacobian = jax.jacfwd(lambda step: entries(objective.model(centre, step)))(step)
    cov = matmul(jacobian, matmul(curvature.inverse(), jacobian.T))
    cov = (cov + cov.T) / 2

    jacobian, errors = lax.stop_gradient((jacobian, sqrt_or_zero(jnp.diagonal(cov))))
    # Rounding leaks the null space into each entry, in proportion to how that depends on the coordinates.
    null = matmul(jacobian, jnp.where(curvature.is_null[None], curvature.basis, 0))
    leak = jnp.minimum(jnp.sqrt(curvature.doubt), 0.03) * matmul(abs(jacobian), curvature.units)
    null = jnp.where(
        abs(null).max(1, keepdims=True) > leak[:, None], null / abs(null).max(1, keepdims=True), 0
    )
    trade_offs = matmul(null, null.T)
    cov = jnp.where(abs(trade_offs) > 0.01, jnp.sign(trade_offs) * jnp.inf, cov)

    # A probability of zero hardly touches the rest of its distribution. A zero pivot pins its variance.
    held = abs(jnp.where(curvature.at_boundary[None], jacobian, 0))
    is_pinned = (held.sum(1) > errors) | ((held > 0) & objective.coordinates.is_in_covariance[None]).any(1)
    varies = jacobian.any(1)
    cov = jnp.where((is_pinned[:, None] & varies[None]) | (varies[:, None] & is_pinned[None]), jnp.nan, cov)
    is_determined = ~curvature.is_null & (curvature.values < jnp.inf)
    return cov, is_determined.sum(dtype=jnp.int32), (curvature.values >= -curvature.doubt).all()


def _sharpened(objective: Objective, centre: Array, step: Array) -> tuple[Array, Curvature]:
    """The curvature, after Newton steps if the gradient is too large to tell a small eigenvalue from zero."""
    measure = jax.jit(lambda step: curvature_at(objective, centre, step))
    eps = float(jnp.finfo(centre.dtype).eps)

    def again(last: tuple[Array, Curvature], is_first: Array) -> tuple[tuple[Array, Curvature], None]:
        step, curvature = last

        def measured() -> tuple[Array, Curvature]:
            newton = lax.stop_gradient(matmul(curvature.inverse(), curvature.gradient))
            return step + newton, measure(step + newton)

        is_unclear = (abs(curvature.values) < 16 * curvature.doubt).any() & (
            curvature.doubt > 2 * eps ** (2 / 3)
        )
        return rarely(is_first | is_unclear, measured, last), None

    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(measure, step))
    return lax.scan(again, (step, blank), np.arange(MOST_HESSIANS) == 0)[0]
