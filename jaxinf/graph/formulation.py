"""A graph as a least-squares `Problem`, which keeps its factors apart so that a solver can see them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.arguments import as_array, expect_shape
from jaxinf._core.records import record, static
from jaxinf._core.status import Check
from jaxinf._core.traced import Traced
from jaxinf.gaussian.weights import Covariance, Information, Whitener
from jaxinf.graph.marginal_priors import PriorDescription, first_estimates_of, priors_of
from jaxinf.graph.model import Graph
from jaxinf.graph.priors import Priors
from jaxinf.graph.stacks import Stack, stood_in, take, where_rows
from jaxinf.graph.topology import Kind, Topology
from jaxinf.losses import Graduated, Loss
from jaxinf.nonlinear import front
from jaxinf.nonlinear.arguments import ravel, unravel
from jaxinf.nonlinear.formulation import as_real, assemble, evaluate
from jaxinf.nonlinear.problem import Problem
from jaxinf.nonlinear.terms import Term, term


@record
class Residuals:
    """The raw residuals of every stack of factors and then of priors, as a function of the point."""

    stacks: list[Stack]
    given: dict[str, Any]  # the values of the kinds that have fixed variables
    is_fixed: dict[str, Array]
    kinds: tuple[Kind, ...] = static()
    layout: tuple[Any, tuple[jax.ShapeDtypeStruct, ...]] = static()
    priors: tuple[Priors, ...] = ()
    # With first-estimate Jacobians, for some kinds: which variables have one, and a stack of them.
    first: dict[str, tuple[Array, Any]] | None = None
    plain_priors: tuple[int, ...] = static(default=())  # the places of those without first estimates

    def values(self, point: Array) -> dict[str, Any]:
        """The variables at a point."""
        return self.with_fixed(unravel(point, jax.tree.unflatten(*self.layout)))

    def with_fixed(self, values: dict[str, Any]) -> dict[str, Any]:
        """The values, with the fixed variables as they were given."""
        return values | {
            kind: where_rows(self.is_fixed[kind], own, values[kind]) for kind, own in self.given.items()
        }

    def at_first_estimates(self, values: dict[str, Any]) -> dict[str, Any]:
        """Where the Jacobians are taken."""
        return values | {kind: where_rows(*own, values[kind]) for kind, own in (self.first or {}).items()}

    def prior_jacobians(self, values: dict[str, Any]) -> list[Array]:
        """That of each stack of priors, at the first estimates if there are any."""
        first = self.at_first_estimates(values)
        return [
            priors.jacobian(first) if self.first is None or place in self.plain_priors else priors.root
            for place, priors in enumerate(self.priors)
        ]

    def __call__(self, point: Array) -> list[Array]:
        values = self.values(point)
        return [stack(values) for stack in self.stacks] + [priors(values) for priors in self.priors]


def total_cost(terms: list[Term], residuals: list[Array]) -> Array:
    """The cost of raw residuals."""
    parts = [
        jnp.sum(term.rooted(raw) ** 2) + (term.slack(raw) if term.has_slack else 0)
        for term, raw in zip(terms, residuals, strict=True)
    ]
    return jnp.stack(parts).sum() / 2


class Description(NamedTuple):
    """A `Factor` with its indices as arrays, so that graphs of one size share a compiled program."""

    name: Any
    kinds: tuple[str, ...]
    indices: list[Array]
    has_repeats: bool
    weights: Any
    loss: Any
    mask: Any


class Given(NamedTuple):
    """All of a graph but what decides the dtype."""

    factors: list[Description]
    is_fixed: dict[str, Array]
    kinds: tuple[tuple[str, int, int], ...]
    priors: tuple[PriorDescription, ...] = ()


def run(
    task: Callable[..., Any], graph: Graph, topology: Topology, values: dict[str, Any], options: Any
) -> Any:
    """`task(problem, start, checks, values, options)` under `jit`. It returns a result and its status.

    In a plain call, invalid weights or losses raise `ValueError`.
    """
    indices, is_fixed = topology.on_device
    factors = [graph.factors[name] for name in topology.names]
    descriptions = [
        Description(
            name,
            factor.kinds,
            own,
            repeats,
            factor.weights,
            factor.loss,
            as_factor_mask(factor.mask, name, factor.size),
        )
        for name, factor, own, repeats in zip(topology.names, factors, indices, topology.repeats, strict=True)
    ]
    priors = tuple(
        PriorDescription(prior.name, own, graph.factors[prior.name].first_estimates)
        for prior, own in zip(topology.priors, topology.priors_on_device, strict=True)
    )
    given = Given(descriptions, is_fixed, tuple(topology.kinds.values()), priors)
    args = arguments_of(graph, topology)
    result, status = front.run(_formulate_and, task, values, args, (given, options))
    front.refuse(result, status, _checks, task, values, args, given)
    return result


def arguments_of(graph: Graph, topology: Topology) -> tuple[Any, ...]:
    """What decides the dtype along with the values: a tuple for each stack of factors, and then of priors."""
    factors = [graph.factors[name] for name in topology.names]
    priors = [graph.factors[prior.name] for prior in topology.priors]
    return (
        *((factor.residual, factor.data, factor.args) for factor in factors),
        *((prior.points, prior.root, prior.offset) for prior in priors),
    )


def _formulate_and(task: Callable[..., Any], values: Any, args: tuple[Any, ...], options: Any) -> Any:
    problem, checks = formulate(values, args, options[0])
    return task(problem, ravel(values), checks, values, options[1])


def _checks(task: Callable[..., Any], values: Any, args: tuple[Any, ...], given: Given) -> list[Check]:
    return formulate(values, args, given)[1]


def as_factor_mask(mask: Any, name: Any, size: int) -> Any:
    """The mask of a stack of factors as an array, or None."""
    if mask is None:
        return None
    label = f"the mask of factors[{name!r}]"
    mask = as_array(mask, label)
    if mask.dtype != bool:
        raise ValueError(f"{label} has dtype {mask.dtype}: expected booleans, true where a factor counts")
    expect_shape(mask, label, (size,), f"there are {size} factors")
    return mask


def formulate(values: dict[str, Any], args: tuple[Any, ...], given: Given) -> tuple[Problem, list[Check]]:
    """The problem, and the conditions on the weights and losses."""
    values, stacks, terms, rows = jax.tree.map(jnp.asarray, values), [], [], 0
    checks: list[Check] = []
    dtype = jax.tree.leaves(values)[0].dtype
    for factor, (residual, data, shared) in zip(given.factors, args, strict=False):
        stack, shape = stack_of(factor, residual, data, shared, values, dtype)
        own, conditions = term_of(factor, shape, dtype)
        stacks.append(stack)
        terms.append(own)
        checks, rows = checks + conditions, rows + shape[0] * shape[1]
    kinds = tuple(Kind(*kind) for kind in given.kinds)
    priors, conditions = priors_of(given.priors, args[len(stacks) :], values, kinds)
    plain = tuple(place for place, own in enumerate(given.priors) if not own.first_estimates)
    first = first_estimates_of([own for place, own in enumerate(priors) if place not in plain], kinds)
    return problem_of(
        values, kinds, stacks, terms, rows, given.is_fixed, priors, first, plain
    ), checks + conditions


def problem_of(
    values: dict[str, Any],
    kinds: tuple[Kind, ...],
    stacks: list[Stack],
    terms: list[Term],
    rows: int,
    is_fixed: dict[str, Array],
    priors: tuple[Priors, ...] = (),
    first: dict[str, tuple[Array, Any]] | None = None,
    plain_priors: tuple[int, ...] = (),
) -> Problem:
    """The problem of these factors, which have `rows` residuals, and priors."""
    leaves, structure = jax.tree.flatten(values)
    layout = structure, tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    function = Residuals(
        stacks,
        {kind: values[kind] for kind in is_fixed},
        is_fixed,
        kinds,
        layout,
        priors,
        first,
        plain_priors,
    )
    plain = [Term(None, None, (), False, True)] * len(priors)
    return assemble(function, terms + plain, rows + sum(own.offset.size for own in priors), values)


def stack_of(
    factor: Description,
    residual: Callable[..., Any],
    data: Any,
    args: Any,
    values: dict[str, Any],
    dtype: np.dtype,
) -> tuple[Stack, tuple[int, int]]:
    """The factors, ready to be evaluated, and the shape of their residuals."""
    label, size = f"factors[{factor.name!r}]", len(factor.indices[0])
    if not callable(residual) or not isinstance(args, tuple):
        raise ValueError(f"{label} needs a function as its residual and a tuple as its args")

    def stacked(leaf: Any) -> Array:
        leaf = jnp.asarray(as_array(leaf, f"the data of {label}"))
        if leaf.shape[:1] != (size,):
            raise ValueError(
                f"the data of {label} has shape {leaf.shape}, but there are {size} factors: expected that "
                "many along the first axis, and whatever they share in args"
            )
        return stood_in(leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf, factor.mask)

    def flat(*arguments: Any) -> Array:
        *variables, datum = arguments
        output = evaluate(lambda _: residual(*variables, *(() if data is None else (datum,)), *args), None)
        return ravel([as_real(leaf, dtype) for leaf in jax.tree.leaves(output)])

    data = jax.tree.map(stacked, data)
    function, shape = Traced.of(flat, *(take(values[kind], 0) for kind in factor.kinds), take(data, 0))
    sources = [stood_in(indices, factor.mask) for indices in factor.indices]
    is_live = None if factor.mask is None else jnp.any(factor.mask)
    stack = Stack(function, factor.indices, sources, data, is_live, factor.kinds, factor.has_repeats)
    return stack, (size, shape.size)


def term_of(factor: Description, shape: tuple[int, int], dtype: np.dtype) -> tuple[Term, list[Check]]:
    """The weights, loss and mask of the factors, and the conditions on them."""
    label, rank = (
        f"factors[{factor.name!r}]",
        3 if isinstance(factor.weights, Covariance | Information) else 2,
    )

    def with_stand_ins(leaf: Any) -> Any:
        return stood_in(leaf, factor.mask) if np.ndim(leaf) == rank and len(leaf) == shape[0] else leaf

    weights = f"the weights of {label}", jax.tree.map(with_stand_ins, factor.weights)
    own, checks = term(
        jax.ShapeDtypeStruct(shape, dtype),
        weights,
        (f"the loss of {label}", _by_block(factor.loss)),
        dtype,
        True,
    )
    if factor.mask is None:
        return own, checks
    # If every factor is off, the one that stands in for the others may hold anything too.
    checks = [check._replace(holds=check.holds | ~jnp.any(factor.mask)) for check in checks]
    return masked(own, factor.mask, dtype), checks


def masked(term: Term, mask: Array, dtype: np.dtype) -> Term:
    """The term, with no weight on the factors at which the mask is false."""
    whitener = term.whitener or Whitener(jnp.ones((1, 1), dtype), None, False)
    return dataclasses.replace(term, whitener=where_rows(mask, whitener, 0))


def _by_block(loss: Any) -> Any:
    if isinstance(loss, Graduated):
        return Graduated(_by_block(loss.loss))
    return dataclasses.replace(loss, block=True) if isinstance(loss, Loss) else loss
