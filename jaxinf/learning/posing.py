"""From the arguments of `fit` to a `Problem`, and the checks on it."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from jaxinf._core.devices import on_each_device
from jaxinf._core.status import Check
from jaxinf.learning.constraints import constrained
from jaxinf.learning.family import Family, Problem
from jaxinf.learning.names import named_leaves, part, with_leaves
from jaxinf.learning.priors import Prior
from jaxinf.learning.sequences import Sequences


def posed(
    family: Family, model: Any, data: Sequences, constraints: tuple[Any, Any, Any], prior: Any
) -> Problem:
    """The problem, given (fixed, free, tied). This runs outside jit, and refuses a wrong shape."""
    family.expect_usable(data)
    dtype = data.dtype_with(model)
    model = family.prepared(model, data, dtype)
    patterns = constrained(family.patterns(model), *constraints)
    problem = Problem(
        family, model, data.by_coordinate(dtype), patterns, _priors(family, model, prior, dtype)
    )
    family.expect_fittable(problem)
    return problem


def _priors(family: Family, model: Any, priors: Any, dtype: np.dtype) -> dict[str, Prior]:
    if priors is None:
        return {}
    if not isinstance(priors, Mapping):
        raise ValueError('prior is not a dict from names to priors, such as {"transition": ...}')
    kinds, shaped = family.prior_kinds(model), {}
    for name, prior in priors.items():
        if name not in kinds or not isinstance(prior, kinds[name]):
            choices = ", ".join(f"{other!r}: {kind.__name__}" for other, kind in kinds.items())
            raise ValueError(
                f"prior[{name!r}] is a {type(prior).__name__}, but this model takes {{{choices}}}"
            )
        if name.rpartition(".")[0] in priors:
            raise ValueError(f"prior names both {name!r} and {name.rpartition('.')[0]!r}, which covers it")
        shaped[name] = family.shaped_prior(model, name, prior, dtype)
    return shaped


def with_patterns(problem: Problem, model: Any) -> Problem:
    """The problem from this start, with its ties imposed."""
    leaves = named_leaves(model)
    imposed = {name: pattern.imposed(leaves[name]) for name, pattern in problem.patterns.items()}
    return dataclasses.replace(problem, model=with_leaves(model, imposed))


def checks(problem: Problem) -> list[Check]:
    """The conditions on all the values in a problem."""
    priors = [c for name, prior in problem.priors.items() for c in prior.checks(f"prior[{name!r}]")]
    return by_sequence(problem, problem.family.checks) + priors


def by_sequence(problem: Problem, checks_of: Callable[..., list[Check]]) -> list[Check]:
    """`checks_of(model, observations, inputs)` for all the sequences."""
    found = []
    for group in problem.data.groups:
        own: list[Check] = []

        def holds(model: Any, *sequence: Any, own: list[Check] = own) -> list[Any]:
            own[:] = checks_of(model, *sequence)
            return [check.holds for check in own]

        mesh = problem.data.mesh
        if mesh is None:
            values = group.map(partial(holds, problem.model))
        else:
            values = on_each_device(
                lambda part, model: _in_all(part.map(partial(holds, model))),
                mesh,
                group,
                shared=(problem.model,),
            )
        for value, check in zip(values, own, strict=True):
            found.append(check._replace(holds=value.all(0)))
    return found


def _in_all(values: list[Any]) -> list[Any]:
    return [value.all(0) for value in values]


def given_shapes(given: Any, problem: Problem) -> tuple[tuple[str, tuple[int, ...]], ...]:
    """The shapes in which the user wrote the model, which may leave out axes of length one."""
    shapes = {name: _shape(part(given, name)) for name in named_leaves(problem.model)}
    return tuple(shapes.items())


def _shape(value: Any) -> tuple[int, ...]:
    return (len(value), *_shape(value[0])) if isinstance(value, list | tuple) else np.shape(value)


def in_shapes(model: Any, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> Any:
    """The model in the `given_shapes`."""
    leaves = named_leaves(model)
    return with_leaves(model, {name: leaves[name].reshape(shape) for name, shape in shapes})
