"""What marginalisation leaves behind, in the form that the solver evaluates."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.manifold import Manifold
from jaxinf._core.maths import einsum
from jaxinf._core.records import record
from jaxinf.graph.stacks import take
from jaxinf.graph.topology import Kind
from jaxinf.lie.jacobians import tangent_jacobians


@record
class Priors:
    """N priors of one shape, each with the residual `root @ steps + offset`.

    The steps lead from the prior's points to its variables, in the order of the kinds, then of the variables.
    The last row of each root is zero, and only its derivative is not. So the last offset is a constant of the
    cost, which grows without limit in a long run, and the solver's model leaves it out.
    """

    indices: dict[str, Array] | None  # (N, count) for some kinds; None for one prior on every variable
    points: dict[str, Any]  # stacks of shape (N, count)
    root: Array  # (N, rows, coordinates)
    offset: Array  # (N, rows)

    @property
    def constant(self) -> Array:
        """The part of the cost that no variable affects."""
        return jnp.sum(self.offset[:, -1] ** 2) / 2

    def __call__(self, values: dict[str, Any]) -> Array:
        steps = [
            jax.vmap(step_between)(points, variables).reshape(len(self.root), -1)
            for points, variables in self._pairs(values)
        ]
        return einsum("nkc,nc->nk", self.root, jnp.concatenate(steps, axis=1)) + self.offset

    def jacobian(self, values: dict[str, Any]) -> Array:
        """The Jacobian in the tangent spaces at `values`. At the prior's own points it is the root."""
        parts, start = [], 0
        for points, variables in self._pairs(values):
            _, [turns] = tangent_jacobians(lambda x, point: step_between(point, x), [variables], points)
            turns = turns.reshape(len(self.root), -1, *turns.shape[1:])
            width = turns.shape[1] * turns.shape[2]
            own = self.root[:, :, start : start + width].reshape(*self.root.shape[:2], *turns.shape[1:3])
            parts.append(einsum("nkci,ncij->nkcj", own, turns).reshape(*self.root.shape[:2], width))
            start += width
        return jnp.concatenate(parts, axis=2)

    def columns(self, kinds: tuple[Kind, ...]) -> Array | None:
        """Where each coordinate lies in a vector over the graph's tangent space, unless that is all of it."""
        if self.indices is None:
            return None
        parts = [
            coordinates_of(kinds, name, indices).reshape(len(self.root), -1)
            for name, indices in sorted(self.indices.items())
        ]
        return jnp.concatenate(parts, axis=1)

    def _pairs(self, values: dict[str, Any]) -> list[tuple[Any, Any]]:
        """For each kind, the points and the variables of all the priors, as two flat stacks."""
        return [
            (
                jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), points),
                values[kind] if self.indices is None else take(values[kind], self.indices[kind].ravel()),
            )
            for kind, points in sorted(self.points.items())
        ]


def coordinates_of(kinds: tuple[Kind, ...], name: str, indices: Array) -> Array:
    """The places of some variables in a vector over the tangent space, along a new last axis."""
    place = [kind.name for kind in kinds].index(name)
    start, size = sum(kind.length * kind.tangent_size for kind in kinds[:place]), kinds[place].tangent_size
    within = jnp.arange(size, dtype=indices.dtype).reshape((1,) * indices.ndim + (size,))
    return start + size * indices[..., None] + within


def step_between(start: Any, end: Any) -> Array:
    """The step that takes one variable to another, as a vector."""
    return start.step_to(end) if isinstance(start, Manifold) else jnp.ravel(end - start)


def moved(stack: Any, steps: Array) -> Any:
    """A stack of variables after steps of shape (n, tangent size)."""
    return stack.retract(steps) if isinstance(stack, Manifold) else stack + steps.reshape(stack.shape)
