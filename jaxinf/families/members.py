"""Models that are parts of a larger one, in its field `models`."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from jaxinf._core.status import Check


def as_members(models: Any, kinds: tuple[type, ...], expected: str) -> list[Any]:
    """The models as a list, or a `ValueError` unless there are some and each is of one of these kinds."""
    if not isinstance(models, list | tuple) or not models:
        raise ValueError(f"models is not a list of at least one model: expected {expected} in each place")
    for index, model in enumerate(models):
        if not isinstance(model, kinds):
            raise ValueError(f"models[{index}] is of type {type(model).__name__}: expected {expected}")
    return list(models)


@contextlib.contextmanager
def naming(index: int) -> Iterator[None]:
    """Says which model a `ValueError` is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"in models[{index}], {error}") from None


def named(index: int, checks: Iterable[Check]) -> list[Check]:
    """The checks of one model, with messages that say which."""
    return [check._replace(message=f"in models[{index}], {check.message}") for check in checks]
