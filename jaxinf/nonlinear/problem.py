"""A least-squares problem as a function of one flat vector, with everything that it depends on as data."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.devices import AnyMesh, entries, everywhere, row_at
from jaxinf._core.maths import divide_or_zero, matmul
from jaxinf._core.members import rarely
from jaxinf._core.records import record, static
from jaxinf._core.traced import Traced
from jaxinf.linalg.qr import safe_length
from jaxinf.nonlinear.box import Box
from jaxinf.nonlinear.chart import Chart
from jaxinf.nonlinear.terms import Term

Vector = Float[Array, " n"]
Function = Callable[[Vector], Array]


@record
class Problem:
    """min ½|r(x)|² within `box`, where r joins the arrays of `function(x)`, each changed by its term."""

    function: Callable[[Array], list[Array]]  # a pytree, such as a `Traced`
    terms: list[Term]
    box: Box | None
    rows: int = static()
    columns: int = static()
    chart: Chart | None = None  # without one, a point is its own coordinates
    widening: Array | None = None  # of the scales of graduated losses
    mesh: AnyMesh | None = static(default=None)  # over which the residuals are spread

    def point(self, x: Vector) -> Array:
        """The point with coordinates x, as `function` takes it."""
        return x if self.chart is None else self.chart.point(x)

    def centered(self, point: Array) -> tuple["Problem", Vector]:
        """The problem in coordinates around a point, and the coordinates of that point."""
        if self.chart is None:
            return self, point
        chart = self.chart.moved_to(point)
        return dataclasses.replace(self, chart=chart), chart.center

    def present_terms(self) -> list[Term]:
        """The terms at this stage of graduated non-convexity."""
        return self.terms if self.widening is None else [term.widened(self.widening) for term in self.terms]

    def pieces(self, x: Vector) -> list[tuple[Term, Array]]:
        """Each term, with its raw residuals."""
        # XLA would split the parameters to suit a regulariser's residuals.
        residuals = self.function(everywhere(self.point(x), self.mesh))
        return list(zip(self.present_terms(), residuals, strict=True))

    def joined(self, arrays: list[Array]) -> Float[Array, " m"]:
        """Arrays like the residuals, as one vector."""
        return entries(arrays, self.mesh)

    def residual(self, x: Vector) -> Float[Array, " m"]:
        """r(x)."""
        return self.joined([term.rooted(raw) for term, raw in self.pieces(x)])

    def model(self, x: Vector) -> Float[Array, " m"]:
        """r(x), with the Jacobian to take steps by. The gradient of the cost is the same."""
        return self.joined([term.model(raw) for term, raw in self.pieces(x)])

    def complete_residual(self, x: Vector) -> Array:
        """r(x), and a constant entry that carries the cost's derivatives in the weights that are zero."""
        pieces = self.pieces(x)
        slacks = [term.slack(raw) for term, raw in pieces if term.has_slack]
        extra = [jnp.sqrt(1 + jnp.stack(slacks).sum())] if slacks else []
        return self.joined([term.rooted(raw) for term, raw in pieces] + extra)

    def rejects_everything(self, x: Vector) -> Array | bool:
        """Whether the losses leave no weight on any of the data."""
        if any(term.is_data and term.loss is None for term in self.terms):
            return False
        kept = [
            term.counts(raw) & (term.robust_weight(raw) > 0) for term, raw in self.pieces(x) if term.is_data
        ]
        return ~jnp.any(self.joined(kept))

    def without_dropped_nans(self, x: Vector) -> "Problem":
        """The problem with a number in place of each NaN in its data, if the residual at x stays the same.

        A weight of zero drops a NaN from the residual, but in reverse mode zero times NaN is NaN.
        """
        function = self.function
        if not isinstance(function, Traced) or all(term.whitener is None for term in self.terms):
            return self

        def is_float(leaf: Any) -> bool:
            return jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.size > 0

        def filled(is_wanted: Array | bool) -> "Problem":
            def fill(leaf: Array) -> Array:
                stand_in = lax.stop_gradient(row_at(jnp.ravel(leaf), jnp.argmax(jnp.isfinite(leaf))))
                return jnp.where(jnp.isnan(leaf) & is_wanted, stand_in, leaf)

            data = [fill(leaf) if is_float(leaf) else leaf for leaf in function.data]
            return dataclasses.replace(self, function=dataclasses.replace(function, data=data))

        def is_same() -> Array:
            before, after, point = lax.stop_gradient((self, filled(True), x))
            residual = before.residual(point)
            # Two compilations of one sum may round differently.
            return safe_length(after.residual(point) - residual) <= jnp.finfo(
                x.dtype
            ).eps ** 0.5 * safe_length(residual)

        has_nans = jnp.array([jnp.isnan(leaf).any() for leaf in function.data if is_float(leaf)], bool).any()
        return filled(rarely(has_nans, is_same, jnp.bool_(False)))

    def with_leaves(self, changed: dict[int, Any]) -> "Problem":
        """The problem with some of its arrays replaced, by their position in `jax.tree.leaves`."""
        leaves, structure = jax.tree.flatten(self)
        return jax.tree.unflatten(structure, [changed.get(i, leaf) for i, leaf in enumerate(leaves)])


def linearize(function: Function, x: Vector, directions: Array | None = None) -> tuple[Array, Array]:
    """The change of `function` along each row of `directions` (by default, Jᵀ), and its value."""
    if directions is None:
        directions = jnp.eye(len(x), dtype=x.dtype)
    along = jax.vmap(lambda direction: jax.jvp(function, (x,), (direction,)), out_axes=(None, 0))
    value, columns = along(directions)
    return columns, value


def pull_back(function: Function, x: Vector, weights: Float[Array, " m"]) -> Vector:
    """J(x)ᵀ weights."""
    try:
        return jax.vjp(function, x)[1](weights)[0]
    except (ValueError, NotImplementedError):
        # The residual has no reverse mode, as with a `while_loop`. Forward mode takes n times as long.
        return matmul(linearize(function, x)[0], weights)


def unit_gradient(function: Function, x: Vector, residual: Float[Array, " m"]) -> tuple[Vector, Array]:
    """J(x)ᵀr / |r|, and |r|."""
    norm = safe_length(residual)
    return pull_back(function, x, divide_or_zero(residual, norm)), norm


def bend(function: Function, x: Vector, weights: Float[Array, " m"], directions: Array) -> Array:
    """Σ weightsᵢ ∇²rᵢ times each row of `directions`: the part of the Hessian that JᵀJ leaves out."""
    return linearize(lambda x: pull_back(function, x, weights), x, directions)[0]
