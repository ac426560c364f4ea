"""Factorise, solve and invert with a plan, by the schedule that suits the platform."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxinf._core.kernel import Function, one_kernel, tuned
from jaxinf._core.maths import nan_unless
from jaxinf.linalg.sparse import by_level, by_panel, dense
from jaxinf.linalg.sparse.plan import Plan


@jax.jit
def factorize(
    plan: Plan, diagonal: Float[Array, "count size size"], off_diagonal: Float[Array, "edges size size"]
) -> Float[Array, " entries"]:
    """The Cholesky factor of the matrix with these blocks, as a buffer for `solve` and `inverse_diagonal`."""
    _check_shape("diagonal", diagonal, (plan.count, plan.size, plan.size))
    _check_shape("off_diagonal", off_diagonal, (len(plan.rows), plan.size, plan.size))
    if plan.panels is None:
        return dense.factorize(plan, diagonal, off_diagonal).reshape(-1)
    return _scheduled(plan, by_level.factorize, by_panel.factorize)(plan.panels, diagonal, off_diagonal)


@jax.jit
def solve(
    plan: Plan, factor: Float[Array, " entries"], b: Float[Array, "count size"]
) -> Float[Array, "count size"]:
    """A⁻¹ b. It is all NaN if the factorisation met a pivot that was not positive."""
    _check_shape("b", b, (plan.count, plan.size))
    if (panels := plan.panels) is None:
        return _finite_or_nan(dense.solve(_shaped(plan, factor), b))
    padded = b.at[panels.blocks].get(mode="fill", fill_value=0)
    x = _scheduled(plan, by_level.solve, by_panel.solve)(panels, _shaped(plan, factor), padded)
    return _finite_or_nan(x[panels.slots])


@jax.jit
def inverse_diagonal(plan: Plan, factor: Float[Array, " entries"]) -> Float[Array, "count size size"]:
    """The diagonal blocks of A⁻¹. They are all NaN if the factorisation met a pivot that was not positive."""
    if (panels := plan.panels) is None:
        return _finite_or_nan(dense.inverse_diagonal(_shaped(plan, factor), plan.size))
    tiles = _scheduled(plan, by_level.invert, by_panel.invert)(panels, _shaped(plan, factor))
    tile, column = panels.diagonal_places(panels.slots)
    blocks = tiles.reshape(-1, plan.size, panels.span, plan.size)[tile, :, column]
    return _finite_or_nan((blocks + blocks.mT) / 2)


def _scheduled(plan: Plan, plain: Function, cpu: Function) -> Function:
    return tuned(plain, one_kernel(cpu)) if plan.size <= by_panel.LARGEST_BLOCK else plain


def _shaped(plan: Plan, factor: Array) -> Array:
    if plan.panels is None:
        return factor.reshape(plan.count * plan.size, plan.count * plan.size)
    return factor.reshape(len(plan.panels.rows) + 1, plan.size, plan.panels.span * plan.size)


def _finite_or_nan(x: Array) -> Array:
    # A bad pivot spoils only its own component of the graph, and the rest would look like an answer.
    return nan_unless(jnp.isfinite(x).all(), x)


def _check_shape(name: str, array: Array, expected: tuple[int, ...]) -> None:
    if array.shape != expected:
        raise ValueError(f"{name} has shape {array.shape}, but the plan is for {expected}")
