"""From the `fixed=`, `free=` and `tied=` of a fit to the pattern of each parameter."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from jaxinf.learning.names import within
from jaxinf.learning.patterns import FIXED, ZERO, Kind, Pattern, Patterns

TIES = "states", "diagonal", "isotropic"


def constrained(defaults: Patterns, fixed: Any, free: Any, tied: Any) -> Patterns:
    """The patterns that a model has by default, with what the user asked for."""
    # Working them out takes as long as a small fit, so that is done once for each request.
    try:
        request = _Request(defaults, fixed, free, tied)
    except TypeError:
        return _constrained(defaults, fixed, free, tied)
    return Patterns(_remembered(request))


class _Request:
    """The arguments of `constrained`, compared by value. Raises `TypeError` unless they are plain data."""

    def __init__(self, defaults: Patterns, *constraints: Any) -> None:
        self.arguments, self.key = (defaults, *constraints), (tuple(defaults.items()), _frozen(constraints))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Request) and self.key == other.key


def _frozen(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return type(value), value
    if type(value) is np.ndarray and value.dtype.kind in "biu":
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict | list | tuple):
        return type(value), tuple(map(_frozen, value.items() if isinstance(value, dict) else value))
    raise TypeError


@lru_cache(256)
def _remembered(request: _Request) -> Patterns:
    return _constrained(*request.arguments)


def _constrained(defaults: Patterns, fixed: Any, free: Any, tied: Any) -> Patterns:
    patterns = Patterns(defaults)
    if free is not None:
        learnt = {name: np.zeros(pattern.labels.shape, bool) for name, pattern in defaults.items()}
        for name, mask in _masks(free, defaults, "free"):
            learnt[name] |= mask
            # A model's own structure holds within the part that is named, unless it leaves nothing to learn.
            if (mask & ~defaults[name].learnt).any() and not (mask.all() and defaults[name].count):
                own, whole = defaults[name].labels, Pattern.free(defaults[name].kind, mask.shape)
                # The zeros beside entries that are only held stay.
                stays = (own == ZERO) & mask.all() & (own == FIXED).any()
                patterns[name] = Pattern(whole.kind, np.where(stays, ZERO, whole.labels))
        patterns = Patterns({name: _held(pattern, ~learnt[name]) for name, pattern in patterns.items()})
    for name, mask in _masks(fixed, defaults, "fixed"):
        patterns[name] = _held(patterns[name], mask)
    if tied is not None and not isinstance(tied, Mapping):
        raise ValueError(f'tied is {tied!r}: expected a dict, such as {{"emission.cov": "diagonal"}}')
    for prefix, ties in (tied or {}).items():
        several = isinstance(ties, list | tuple) and all(isinstance(tie, str) for tie in ties)
        for name in within(prefix, defaults, "tied"):
            for tie in ties if several else [ties]:
                patterns[name] = _tied(patterns[name], tie, name)
    for name, pattern in patterns.items():
        if pattern.kind is Kind.SIMPLEX:
            _expect_alike_distributions(pattern, name)
    return patterns


def _masks(names: Any, patterns: Patterns, argument: str) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(names, str):
        names = [names]
    if names is not None and not isinstance(names, Iterable):
        raise ValueError(f"{argument} is {names!r}: expected names of parameters, or a dict of masks")
    for prefix, given in (names if isinstance(names, Mapping) else dict.fromkeys(names or (), True)).items():
        for name in within(prefix, patterns, argument):
            yield name, _entries(given, patterns[name], f"{argument}[{prefix!r}]", np.bool_)


def _entries(given: Any, pattern: Pattern, label: str, dtype: Any) -> np.ndarray:
    try:
        entries = np.asarray(given)
    except (TypeError, ValueError):
        raise ValueError(f"{label} is not an array that is known before tracing") from None
    if not np.issubdtype(entries.dtype, dtype):
        raise ValueError(f"{label} has dtype {entries.dtype}: expected {dtype.__name__}")
    shape = pattern.labels.shape
    if entries.size > 1 and entries.squeeze().shape == pattern.labels.squeeze().shape:
        entries = entries.reshape(shape)
    # A shorter mask would be taken for columns by broadcasting, and for states by most users.
    elif entries.size > 1 and (
        entries.ndim != len(shape) or any(a not in (1, b) for a, b in zip(entries.shape, shape, strict=True))
    ):
        raise ValueError(f"{label} has shape {entries.shape}, but the parameter has shape {shape}")
    entries = np.broadcast_to(entries.reshape(()) if entries.size == 1 else entries, shape)
    if pattern.kind is Kind.COVARIANCE and (entries != entries.mT).any():
        raise ValueError(f"{label} is not symmetric, but the parameter is a covariance")
    return entries


def _held(pattern: Pattern, mask: np.ndarray) -> Pattern:
    if not mask.any():
        return pattern
    return Pattern(pattern.kind, np.where(mask, FIXED, pattern.labels), pattern.scales)


def _tied(pattern: Pattern, tie: Any, name: str) -> Pattern:
    shape, label = pattern.labels.shape, f"tied[{name!r}]"
    if not isinstance(tie, str):
        groups = _entries(tie, pattern, label, np.integer)
        if (groups < 0).any():
            raise ValueError(f"{label} holds a negative label: use fixed= for entries that are not learnt")
        return _merged(pattern, groups)
    if tie not in TIES:
        raise ValueError(f"{label} is {tie!r}: expected one of {TIES}, or an array of integer labels")

    places = np.arange(pattern.labels.size).reshape(shape)
    is_square = len(shape) >= 2 and shape[-1] == shape[-2] and pattern.kind in (Kind.REAL, Kind.COVARIANCE)
    if tie == "states" and len(shape) > 2 * (pattern.kind is Kind.COVARIANCE) + (
        pattern.kind is Kind.SIMPLEX
    ):
        return _merged(pattern, np.broadcast_to(places[:1], shape))
    if tie != "states" and is_square:
        off_diagonal = pattern.learnt & ~np.eye(shape[-1], dtype=bool)
        diagonal = Pattern(pattern.kind, np.where(off_diagonal, ZERO, pattern.labels), pattern.scales)
        return (
            diagonal if tie == "diagonal" else _merged(diagonal, np.broadcast_to(places[..., :1, :1], shape))
        )
    if tie != "states" and pattern.kind is Kind.POSITIVE:
        together = tie == "isotropic" and len(shape) > 1
        return _merged(pattern, np.broadcast_to(places[..., :1], shape)) if together else pattern
    raise ValueError(f"{label} is {tie!r}, which does not apply to this parameter, of shape {shape}")


def _merged(pattern: Pattern, groups: np.ndarray) -> Pattern:
    """The pattern in which learnt entries also share a value if they share a group."""
    # Importing SciPy's sparse package adds a filter of warnings, which importing jaxinf must not.
    from scipy.sparse import coo_array, csgraph

    if pattern.is_fixed:
        return pattern
    own, other = pattern.labels[pattern.learnt], np.unique(groups[pattern.learnt], return_inverse=True)[1]
    size = pattern.count + other.max() + 1
    links = coo_array((np.ones(len(own)), (own, pattern.count + other)), (size, size))
    labels = pattern.labels.copy()
    labels[pattern.learnt] = csgraph.connected_components(links, directed=False)[1][own]
    return Pattern(pattern.kind, labels, pattern.scales)


def _expect_alike_distributions(pattern: Pattern, name: str) -> None:
    rows = np.sort(np.maximum(pattern.labels, FIXED).reshape(-1, pattern.labels.shape[-1]))
    used = np.concatenate([np.unique(row[row >= 0]) for row in np.unique(rows, axis=0)])
    if len(used) > pattern.count:
        raise ValueError(
            f"tied[{name!r}] joins distributions in part: rows that share a label must hold the same labels"
        )
