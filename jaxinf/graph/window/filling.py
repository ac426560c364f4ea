"""An empty window, and new variables and factors in its slots."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.status import Check, Status
from jaxinf.gaussian.weights import Whitener
from jaxinf.graph.formulation import Description, stack_of, term_of
from jaxinf.graph.stacks import take, where_rows
from jaxinf.graph.topology import kind_of
from jaxinf.graph.window.arguments import LARGEST_ID, Chosen, NewFactors
from jaxinf.graph.window.problem import residual_of
from jaxinf.graph.window.slots import EMPTY, Contents, Factors, Prior, Variables, known
from jaxinf.nonlinear.terms import Term

# A factorisation is dense, and at this size takes seconds.
MOST_COORDINATES = 5000


def empty(
    examples: tuple[dict[str, Any], dict[str, NewFactors]],
    capacities: tuple[tuple[tuple[str, int], ...], tuple[tuple[str, int], ...]],
    first_estimates: bool,
) -> Contents:
    """Slots that are shaped like the examples."""
    variables, factors = {}, {}
    for kind, capacity in capacities[0]:
        values = _repeated(examples[0][kind], capacity)
        ids = jnp.full(capacity, EMPTY, jnp.int32)
        variables[kind] = Variables(values, values, jnp.zeros(capacity, bool), ids, jnp.zeros_like(ids))
    dtype = jax.tree.leaves(examples[0])[0].dtype
    for name, capacity in capacities[1]:
        example = examples[1][name]
        if unknown := set(example.form.kinds) - set(variables):
            raise ValueError(
                f"factors[{name!r}] is on the kind {min(unknown)!r}, but variables has {list(variables)}"
            )
        if not len(example.ids[0]):
            raise ValueError(
                f"factors[{name!r}] is an empty stack: expected at least one factor, as an example"
            )
        slots = [jnp.zeros(len(ids), jnp.int32) for ids in example.ids]
        rows, _ = _as_factors(example, name, slots, variables, dtype, None)
        # Nothing of the example is used, but a loss must be valid even where its weight is zero.
        blank = jax.tree.map(lambda leaf: jnp.zeros_like(leaf[0]), rows)
        term = dataclasses.replace(blank.term, loss=jax.tree.map(jnp.ones_like, blank.term.loss))
        factors[name] = _repeated(dataclasses.replace(blank, term=term), capacity)
    kinds = [kind_of(kind, own.values) for kind, own in variables.items()]
    size = sum(kind.length * kind.tangent_size for kind in kinds)
    if size > MOST_COORDINATES:
        raise ValueError(
            f"variables has room for {size} coordinates, over a window's limit of {MOST_COORDINATES}: use a "
            "Graph with marginalize, or Incremental"
        )
    prior = Prior(*(jnp.zeros(shape, dtype) for shape in ((size + 1, size), size + 1, (size, size))))
    return Contents(variables, factors, prior, first_estimates)


def added(
    contents: Contents, variables: dict[str, Chosen], factors: dict[str, NewFactors]
) -> tuple[Contents, list[Check]]:
    """The contents with new variables and then new factors, if the checks hold."""
    all_variables, all_factors, checks = dict(contents.variables), dict(contents.factors), []
    for kind, given in variables.items():
        if len(given.ids):
            all_variables[kind], conditions = _with_variables(all_variables[kind], given, kind)
            checks += conditions
    for name, new in factors.items():
        if len(new.ids[0]):
            all_factors[name], conditions = _with_factors(all_factors[name], new, name, all_variables)
            checks += conditions
    return dataclasses.replace(contents, variables=all_variables, factors=all_factors), checks


def _with_variables(old: Variables, given: Chosen, kind: str) -> tuple[Variables, list[Check]]:
    name, ids = f"variables[{kind!r}]", jnp.asarray(given.ids)
    counts = jnp.broadcast_to(given.mask, ids.shape)
    values = _stacked(given.values, old.values, len(ids), name)
    is_earlier = np.tri(len(ids), k=-1, dtype=bool) & counts[None]
    is_repeated = old.find(ids)[1] | jnp.any(is_earlier & (ids[:, None] == ids[None]), axis=1)
    sources, is_filled, has_room = _places(old.is_used, counts, name)
    checks = [
        Check(
            ~counts | ((ids >= 0) & (ids <= LARGEST_ID)),
            Status.INVALID_ID,
            f"{name} has an id out of range, 0 to {LARGEST_ID}",
        ),
        Check(
            ~counts | ~is_repeated, Status.INVALID_ID, f"{name} has an id twice, or one that is in the window"
        ),
        Check(
            ~counts | _each_row(jnp.isfinite, values, len(ids)),
            Status.INVALID_VALUES,
            f"{name} holds NaN or infinity",
        ),
        has_room,
    ]
    ranks = jnp.sum(old.is_used, dtype=jnp.int32) + jnp.cumsum(counts, dtype=jnp.int32) - 1
    new = Variables(values, values, jnp.zeros_like(counts), ids.astype(jnp.int32), ranks)
    return where_rows(is_filled, take(new, sources), old), checks


def _with_factors(
    old: Factors, given: NewFactors, name: str, variables: dict[str, Variables]
) -> tuple[Factors, list[Check]]:
    label, count = f"factors[{name!r}]", len(given.ids[0])
    for field, advice in (
        ("residual", "; define it once, and pass what changes in data or args"),
        ("kinds", ""),
        ("args", ""),
    ):
        if getattr(given.form, field) != getattr(old.form, field):
            what = {"residual": "another residual function", "kinds": "other kinds of variables"}.get(
                field, "another callable, or args of another structure or with other integers or strings,"
            )
            raise ValueError(f"{label} has {what} than the example that the window was made with{advice}")
    counts = jnp.ones(count, bool) if given.mask is None else given.mask
    found = [
        variables[kind].find(jnp.asarray(ids)) for kind, ids in zip(given.form.kinds, given.ids, strict=True)
    ]
    checks = [
        known(~counts | is_found, label, kind)
        for kind, (_, is_found) in zip(given.form.kinds, found, strict=True)
    ]
    assert old.term.whitener is not None
    new, conditions = _as_factors(
        given, name, [slots for slots, _ in found], variables, old.term.whitener.root.dtype, old
    )
    is_number = _each_row(jnp.isfinite, new.data, count) & _each_row(
        lambda leaf: ~jnp.isnan(leaf), new.args, count
    )
    message = f"the data or args of {label} hold NaN or infinity: switch such factors off with mask="
    sources, is_filled, has_room = _places(old.is_used, counts, label)
    checks += [*conditions, Check(~counts | is_number, Status.INVALID_VALUES, message), has_room]
    return where_rows(is_filled, take(new, sources), old), checks


def _as_factors(
    given: NewFactors,
    name: str,
    slots: list[Array],
    variables: dict[str, Variables],
    dtype: np.dtype,
    like: Factors | None,
) -> tuple[Factors, list[Check]]:
    """The new factors with one row for each in every array."""
    label, count = f"factors[{name!r}]", len(slots[0])

    def in_dtype(leaf: Any) -> Array:
        return jnp.asarray(leaf, dtype if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else None)

    data, args = jax.tree.map(in_dtype, (given.data, _repeated(given.args, count)))
    if like is not None:
        data = _stacked(data, like.data, count, f"the data of {label}")
        args = _stacked(args, like.args, count, f"the args of {label}")
    description = Description(name, given.form.kinds, slots, True, given.weights, given.loss, given.mask)
    values = {kind: own.values for kind, own in variables.items()}
    _, shape = stack_of(description, residual_of(given.form), (data, args), (), values, dtype)
    term, checks = term_of(description, shape, dtype)
    term = _for_each_factor(term, shape, dtype, None if like is None else like.term, label)
    return Factors(given.form, slots, data, args, term, jnp.ones(count, bool)), checks


def _for_each_factor(
    term: Term, shape: tuple[int, int], dtype: np.dtype, like: Term | None, label: str
) -> Term:
    whitener = term.whitener or Whitener(jnp.ones((1, 1), dtype), None, False)
    is_matrix, root = whitener.is_matrix, whitener.root
    root = jnp.broadcast_to(root, shape + shape[1:] * is_matrix)
    if like is not None and like.whitener is not None:
        if is_matrix and not like.whitener.is_matrix:
            raise ValueError(
                f"the weights of {label} are matrices, so those of the window's example must be too"
            )
        if like.whitener.is_matrix and not is_matrix:
            is_matrix, root = True, jax.vmap(jnp.diag)(root)
        if (jax.tree.structure(term.loss), term.is_graduated) != (
            jax.tree.structure(like.loss),
            like.is_graduated,
        ):
            raise ValueError(
                f"{label} has another kind of loss than the example that the window was made with"
            )
    loss = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (shape[0], 1)), term.loss)
    return dataclasses.replace(term, whitener=Whitener(root, None, is_matrix), loss=loss)


def _places(is_used: Array, counts: Array, name: str) -> tuple[Array, Array, Check]:
    """For each slot, which of the newcomers it takes and whether it takes one; and whether all find room."""
    free, wanted = jnp.cumsum(~is_used, dtype=jnp.int32), jnp.cumsum(counts, dtype=jnp.int32)
    sources = jnp.sum(wanted[None, :-1] < free[:, None], axis=1, dtype=jnp.int32)
    message = f"the window is full: {name} would exceed its capacity of {len(is_used)}. Marginalise first"
    return (
        sources,
        ~is_used & (free <= wanted[-1]),
        Check(wanted[-1] <= free[-1], Status.WINDOW_FULL, message),
    )


def _stacked(new: Any, old: Any, count: int, name: str) -> Any:
    """`count` rows for the slots `old`. One row may come without its first axis."""
    if len({jax.tree.structure(new), jax.tree.structure(old)}) > 1:
        raise ValueError(f"{name} is {_described(new)}, but the window was made for {_described(old)}")

    def fitted(leaf: Array, slots: Array) -> Array:
        shape = (count, *slots.shape[1:])
        if leaf.shape != shape and (count > 1 or leaf.shape != shape[1:]):
            raise ValueError(f"{name} has shape {leaf.shape}, but there are {count} ids: expected {shape}")
        if jnp.issubdtype(leaf.dtype, jnp.floating) and not jnp.issubdtype(slots.dtype, jnp.floating):
            raise ValueError(
                f"{name} holds floats, but the example that the window was made with has {slots.dtype}"
            )
        return jnp.reshape(leaf, shape).astype(slots.dtype)

    return jax.tree.map(fitted, new, old)


def _described(tree: Any) -> str:
    return "an array" if isinstance(tree, jax.Array) else str(jax.tree.structure(tree))


def _each_row(test: Any, tree: Any, count: int) -> Array:
    rows = [test(leaf).reshape(count, -1) for leaf in jax.tree.leaves(tree) if leaf.size]
    return jnp.all(jnp.concatenate([jnp.ones((count, 1), bool), *rows], axis=1), axis=1)


def _repeated(tree: Any, count: int) -> Any:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *jnp.shape(leaf))), tree)
