"""A model's parameters by their dotted names, such as "transition.cov"."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import jax


@lru_cache(64)
def _names(structure: Any) -> list[str]:
    paths = jax.tree.leaves_with_path(structure.unflatten(range(structure.num_leaves)))
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]


def named_leaves(model: Any) -> dict[str, Any]:
    """Every array of a model."""
    leaves, structure = jax.tree.flatten(model)
    return dict(zip(_names(structure), leaves, strict=True))


def with_leaves(model: Any, leaves: Mapping[str, Any]) -> Any:
    """The model with some of its arrays replaced."""
    return jax.tree.unflatten(
        jax.tree.structure(model), (leaves.get(*pair) for pair in named_leaves(model).items())
    )


def part(model: Any, name: str) -> Any:
    """The array, or the record of arrays, that a name stands for."""
    for field in name.split(".") if name else ():
        if isinstance(model, Mapping):
            model = {str(key): value for key, value in model.items()}[field]
        else:
            model = model[int(field)] if field.isdigit() else getattr(model, field)
    return model


def within(name: str, names: Iterable[str], argument: str) -> list[str]:
    """Those of `names` that are `name` or lie under it. Raises `ValueError` if there are none."""
    names = list(names)
    found = [other for other in names if other == name or other.startswith(f"{name}.")]
    if not found:
        raise ValueError(f"{argument} names {name!r}, but the parameters to learn are {', '.join(names)}")
    return found
