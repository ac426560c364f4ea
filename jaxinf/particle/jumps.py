"""Where a user's function jumps. A derivative taken at the particles cannot see a jump move."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from jaxinf.statespace.functions import Bound

# What a value depends on. Other marks are the numbers of the function's parameters.
_POINT, _STATE, _MINUS_INFINITY = "point", "state", "minus infinity"
Marks = frozenset[Any]
_STEPS = {"lt", "le", "gt", "ge", "argmax", "argmin", "floor", "ceil", "round", "sign"}


def rounds_off(sampler: Bound, *example: Any) -> bool:
    """Whether a sampler compares or rounds anything that depends on its parameters or on the state."""

    def is_step(equation: Any, marks: list[Marks]) -> bool:
        to_integer = equation.primitive.name == "convert_element_type" and (
            _is_float(equation.invars[0].aval) and not _is_float(equation.outvars[0].aval)
        )
        return equation.primitive.name in _STEPS or to_integer

    return any(
        marks - {_POINT} and marks & {_POINT, _STATE} for marks in _found(sampler, example, is_step, None)
    )


def edges_of(log_density: Bound, *example: Any) -> tuple[bool, list[Any]]:
    """Whether the edge of the support depends on the state, and the parameters that it depends on."""

    def is_edge(equation: Any, marks: list[Marks]) -> bool:
        return equation.primitive.name == "select_n" and any(_MINUS_INFINITY in own for own in marks[1:])

    edges = [marks for marks in _found(log_density, example, is_edge, 1) if marks & {_POINT, _STATE}]
    marks, parameters = frozenset().union(*edges), jax.tree.leaves(log_density)
    return _STATE in marks, [leaf for i, leaf in enumerate(parameters) if i in marks]


def without_derivative(tree: Any, message: str) -> Any:
    """The pytree. Differentiating it raises `ValueError`."""

    def refuse(primals: Any, tangents: Any) -> Any:
        raise ValueError(message)

    identity = jax.custom_jvp(lambda tree: tree)
    identity.defjvp(refuse)
    return identity(tree)


def _is_float(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)


def _found(
    function: Bound, example: tuple[Any, ...], matches: Callable[..., bool], operands: int | None
) -> list[Marks]:
    """The marks on the first operands of each match. `example` is (point, [state,] inputs)."""
    point, *state, _ = example
    closed = jax.make_jaxpr(lambda function, *arguments: function(*arguments))(function, *example)
    leaves = jax.tree.leaves(function)
    marks: list[Marks] = [frozenset({i} if _is_float(leaf) else ()) for i, leaf in enumerate(leaves)]
    marks += [frozenset({_POINT})] * len(jax.tree.leaves(point))
    marks += [frozenset({_STATE} if _is_float(leaf) else ()) for leaf in jax.tree.leaves(state)]
    found: list[Marks] = []

    def walk(jaxpr: Any, given: list[Marks]) -> list[Marks]:
        known = dict(zip(jaxpr.invars, given, strict=False))

        def read(atom: Any) -> Marks:
            if not isinstance(atom, Literal):
                return known.get(atom, frozenset())
            return frozenset({_MINUS_INFINITY} if np.any(np.asarray(atom.val) == -np.inf) else ())

        for equation in jaxpr.eqns:
            name, own = equation.primitive.name, [read(atom) for atom in equation.invars]
            every = frozenset().union(*own)
            if matches(equation, own):
                found.append(frozenset().union(*own[:operands]) - {_MINUS_INFINITY})
            is_copy = name in ("broadcast_in_dim", "convert_element_type", "reshape")
            results = [every if is_copy else every - {_MINUS_INFINITY}] * len(equation.outvars)
            # A function with a rule of its own answers for its smoothness.
            for inner in () if name.startswith("custom_") else jaxprs_in_params(equation.params):
                if name in ("jit", "pjit", "closed_call", "checkpoint", "remat2"):
                    results = walk(inner, own)
                else:
                    walk(inner, results[:1] * len(inner.invars))
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    walk(closed.jaxpr, marks)
    return found
