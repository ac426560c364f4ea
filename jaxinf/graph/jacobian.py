"""The Jacobian of a graph, as one small block for each variable of each factor."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.devices import AnyMesh, everywhere
from jaxinf._core.maths import einsum, sqrt_or_zero
from jaxinf._core.records import record, static
from jaxinf.graph.formulation import Residuals
from jaxinf.graph.stacks import Stack, take
from jaxinf.graph.topology import Kind
from jaxinf.lie.jacobians import tangent_jacobians
from jaxinf.linalg.blocks import contract, times
from jaxinf.nonlinear.arguments import ravel
from jaxinf.nonlinear.problem import Problem, Vector
from jaxinf.nonlinear.terms import Term

# For each stack and each of its variables, shape (N, k, tangent size). Priors have one, or none
# if it is their root.
Blocks = list[list[Array]]
Change = Callable[[Term, Array], Array]


def linearize(problem: Problem, point: Array, change: Change) -> tuple[list[Array], Blocks]:
    """`change(term, raw residuals)` for each stack, and its Jacobian, at first estimates if there are any."""
    function = problem.function
    assert isinstance(function, Residuals)
    values, pairs = function.values(point), []
    first = function.at_first_estimates(values)
    for stack, term in zip(function.stacks, problem.present_terms(), strict=False):
        if set(stack.kinds).isdisjoint(function.first or ()):
            pairs.append(_linearize_stack(stack, term, values, change))
        else:
            pairs.append(_linearize_elsewhere(stack, term, values, first, change))
    for priors, matrix in zip(function.priors, function.prior_jacobians(values), strict=True):
        pairs.append((priors(values), [matrix]))
    return [residuals for residuals, _ in pairs], [blocks for _, blocks in pairs]


def weighted_rows(problem: Problem, point: Array) -> tuple[list[Array], Blocks]:
    """The residuals and the Jacobian, each times the root of the weight that its loss gives it."""
    residuals, blocks = linearize(problem, point, Term.whitened)
    for stack, term in enumerate(problem.terms):
        if term.loss is not None:
            root = sqrt_or_zero(dataclasses.replace(term, whitener=None).robust_weight(residuals[stack]))
            residuals[stack], blocks[stack] = (
                root * residuals[stack],
                [root[..., None] * b for b in blocks[stack]],
            )
    return residuals, blocks


def _linearize_elsewhere(
    stack: Stack, term: Term, values: dict[str, Any], first: dict[str, Any], change: Change
) -> tuple[Array, list[Array]]:
    """The residuals and the loss at `values`, with the Jacobian of the factors at `first`."""
    _, blocks = _linearize_stack(stack, dataclasses.replace(term, loss=None), first, Term.whitened)
    residuals = term.whitened(stack(values))
    if term.loss is None:
        return residuals, blocks
    residuals, through_loss = jax.linearize(
        functools.partial(change, dataclasses.replace(term, whitener=None)), residuals
    )
    return residuals, [jax.vmap(through_loss, 2, 2)(block) for block in blocks]


def _linearize_stack(
    stack: Stack, term: Term, values: dict[str, Any], change: Change
) -> tuple[Array, list[Array]]:
    stack, variables = stack.arguments(values)
    leaves, structure = jax.tree.flatten(term)

    def one(*arguments: Any) -> Array:
        *variables, (datum, own) = arguments
        pairs = zip(own, leaves, strict=True)
        single = jax.tree.unflatten(
            structure, [shared if leaf is None else leaf[None] for leaf, shared in pairs]
        )
        return change(single, stack.function(*variables, datum)[None])[0]

    own = [leaf if len(leaf) > 1 else None for leaf in leaves]
    residuals, blocks = stack.if_live(tangent_jacobians(one, variables, (stack.data, own)))
    blocks = list(blocks)
    if stack.has_repeats:
        for a, b in itertools.combinations(range(len(blocks)), 2):
            if stack.kinds[a] == stack.kinds[b]:
                is_same = (stack.indices[a] == stack.indices[b])[:, None, None]
                blocks[a], blocks[b] = (
                    blocks[a] + jnp.where(is_same, blocks[b], 0),
                    jnp.where(is_same, 0, blocks[b]),
                )
    return residuals, blocks


@record
class Jacobian:
    """The blocks, with the variables that they belong to."""

    blocks: Blocks
    indices: list[list[Array]]
    priors: list[tuple[Array | None, Array]]  # `Priors.columns`, and matrices of shape (N, k, columns)
    slots: tuple[tuple[str, ...], ...] = static()  # the kind of each block
    kinds: tuple[Kind, ...] = static()
    mesh: AnyMesh | None = static(default=None)

    @classmethod
    def of(cls, problem: Problem, blocks: Blocks) -> "Jacobian":
        """The Jacobian of a graph's problem."""
        function = problem.function
        assert isinstance(function, Residuals)
        stacks = function.stacks
        pairs = zip(function.priors, blocks[len(stacks) :], strict=True)
        return cls(
            blocks[: len(stacks)],
            [stack.indices for stack in stacks],
            [(priors.columns(function.kinds), own[0] if own else priors.root) for priors, own in pairs],
            tuple(stack.kinds for stack in stacks),
            function.kinds,
            problem.mesh,
        )

    @property
    def dtype(self) -> jnp.dtype:
        """That of the blocks."""
        return (self.blocks[0][0] if self.blocks else self.priors[0][1]).dtype

    def push(self, vector: Vector) -> list[Array]:
        """J v, for each stack."""
        steps = by_kind(vector, self.kinds)
        parts = [[times(block, take(steps[kind], i)) for kind, i, block in own] for own in self.by_stack()]
        wide = [einsum("nkc,nc->nk", matrix, _at(vector, columns)) for columns, matrix in self.priors]
        return [functools.reduce(jnp.add, own) for own in parts] + wide

    def pull(self, residuals: list[Array]) -> Vector:
        """Jᵀr."""
        total = ravel(self.totals(lambda stack, block: times(block.mT, residuals[stack]), 1))
        for (columns, matrix), own in zip(self.priors, residuals[len(self.blocks) :], strict=True):
            total = _added(total, columns, einsum("nk,nkc->nc", own, matrix))
        return total

    def column_squares(self) -> Vector:
        """The diagonal of JᵀJ."""
        total = ravel(
            self.totals(lambda _, block: contract(block.mT[..., None], block.mT[..., None])[..., 0, 0], 1)
        )
        for columns, matrix in self.priors:
            total = _added(total, columns, einsum("nk,nkc->nc", jnp.ones_like(matrix[:, :, 0]), matrix**2))
        return total

    def totals(self, part: Callable[[int, Array], Array], rank: int) -> dict[str, Array]:
        """For each variable, the sum over its factors of `part(stack, block)`, which has `rank` axes.

        The priors are left out.
        """
        dtype = self.dtype
        sums = {
            kind.name: jnp.zeros((kind.length,) + (kind.tangent_size,) * rank, dtype) for kind in self.kinds
        }
        for stack, own in enumerate(self.by_stack()):
            for kind, indices, block in own:
                sums[kind] = sums[kind].at[indices].add(part(stack, block), mode="promise_in_bounds")
        return everywhere(sums, self.mesh)

    def scaled(self, units: Vector) -> "Jacobian":
        """J diag(units)."""
        factors = by_kind(units, self.kinds)
        blocks = [
            [block * take(factors[kind], i)[:, None] for kind, i, block in own] for own in self.by_stack()
        ]
        priors = [(columns, matrix * _at(units, columns)[:, None]) for columns, matrix in self.priors]
        return Jacobian(blocks, self.indices, priors, self.slots, self.kinds, self.mesh)

    def by_stack(self) -> list[list[tuple[str, Array, Array]]]:
        """The kind, indices and block of each variable of each stack."""
        return [
            list(zip(*parts, strict=True))
            for parts in zip(self.slots, self.indices, self.blocks, strict=True)
        ]


def _at(vector: Vector, columns: Array | None) -> Array:
    return vector[None] if columns is None else take(vector, columns)


def _added(vector: Vector, columns: Array | None, parts: Array) -> Vector:
    return vector + parts[0] if columns is None else vector.at[columns].add(parts, mode="promise_in_bounds")


def by_kind(vector: Vector, kinds: tuple[Kind, ...]) -> dict[str, Array]:
    """A vector over the tangent space, as an array of shape (n, tangent size) for each kind."""
    pieces = lax.split(vector, [kind.length * kind.tangent_size for kind in kinds])
    return {
        kind.name: piece.reshape(kind.length, kind.tangent_size)
        for kind, piece in zip(kinds, pieces, strict=True)
    }


def column_norms(problem: Problem, jacobian: Jacobian) -> Vector:
    """The length of each column of J, which is zero for a fixed variable."""
    function = problem.function
    assert isinstance(function, Residuals)
    norms = by_kind(jnp.sqrt(jacobian.column_squares()), jacobian.kinds)
    return ravel(
        norms | {kind: jnp.where(held[:, None], 0, norms[kind]) for kind, held in function.is_fixed.items()}
    )
