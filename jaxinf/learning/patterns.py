"""Which entries of a parameter are learnt, and which of them share a value."""

import enum
from functools import cached_property, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.maths import divide_or_zero

FIXED = -1  # the label of an entry that keeps its value
ZERO = -2  # and of one that is set to zero


class Kind(enum.Enum):
    """The values that a parameter can take."""

    REAL = enum.auto()
    POSITIVE = enum.auto()  # a zero stays zero, here and below
    PROBABILITY = enum.auto()
    SIMPLEX = enum.auto()  # along the last axis
    COVARIANCE = enum.auto()  # in the last two axes


class Pattern:
    """Entry i of a parameter is `scales[i] * θ[labels[i]]`, unless its label is `FIXED` or `ZERO`.

    It is known on the host, so that each M-step compiles only the form that it needs. A covariance's labels
    are symmetric.
    """

    def __init__(self, kind: Kind, labels: Any, scales: Any = None) -> None:
        labels = np.array(labels, np.int32)
        learnt = labels >= 0
        distinct, labels[learnt] = np.unique(labels[learnt], return_inverse=True)
        self.kind, self.labels, self.learnt, self.count = kind, labels, learnt, len(distinct)
        self.scales = np.where(learnt, 1.0 if scales is None else scales, 0.0)
        self._key = kind, labels.shape, labels.tobytes(), self.scales.tobytes()
        self._hash = hash(self._key)

    @classmethod
    @lru_cache(maxsize=64)
    def free(cls, kind: Kind, shape: tuple[int, ...]) -> "Pattern":
        """Every entry is learnt on its own."""
        labels = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        return cls(kind, np.minimum(labels, labels.mT) if kind is Kind.COVARIANCE else labels)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self._key == other._key

    @property
    def is_fixed(self) -> bool:
        """Whether nothing is learnt."""
        return self.count == 0

    @cached_property
    def is_free(self) -> bool:
        """Whether nothing is constrained."""
        return self == Pattern.free(self.kind, self.labels.shape)

    @cached_property
    def alone(self) -> np.ndarray:
        """Where an entry is learnt and shares its value with no other."""
        sizes = np.append(np.bincount(self.labels[self.learnt], minlength=self.count), 0)
        return sizes[np.where(self.learnt, self.labels, -1)] == 1

    @property
    def is_untied(self) -> bool:
        """Whether no two entries share a value."""
        return bool((self.alone == self.learnt).all())

    def by_label(self, entries: Array) -> Array:
        """The sum of the entries with each label: a vector of `count`."""
        places = np.flatnonzero(self.learnt)
        return jax.ops.segment_sum(entries.ravel()[places], self.labels.ravel()[places], self.count)

    def by_entry(self, values: Array) -> Array:
        """The value of each entry's label, and zero where nothing is learnt."""
        return jnp.append(values, jnp.zeros(1, values.dtype))[np.where(self.learnt, self.labels, self.count)]

    def shared(self, entries: Array) -> Array:
        """For each learnt entry, the sum over those with its label. This pools the statistics of a tie."""
        entries = jnp.broadcast_to(entries, self.labels.shape)
        return entries if self.is_free else self.by_entry(self.by_label(entries))

    def ratio(self, numerators: Array, denominators: Array, current: Array) -> Array:
        """The M-step of a rate, mean or variance: pooled sums, divided. Without weight, `current` stays."""
        scales = self.scales.astype(current.dtype)
        numerators = self.shared(divide_or_zero(numerators, jnp.asarray(scales)))
        denominators = self.shared(denominators)
        informed = self.learnt & (denominators > jnp.finfo(current.dtype).tiny)
        return jnp.where(informed, scales * numerators / jnp.where(informed, denominators, 1), current)

    def imposed(self, value: Array) -> Array:
        """The nearest value that has this pattern. Tied entries start at their mean."""
        if self.is_free:
            return value
        scales = self.scales.astype(value.dtype)
        means = scales * divide_or_zero(self.shared(scales * value), self.shared(jnp.asarray(scales**2)))
        return jnp.where(self.learnt, means, jnp.where(self.labels == ZERO, 0, value))

    def movable(self, value: Array) -> Array:
        """Where an entry is learnt and is not a structural zero or, for a probability, one."""
        if self.kind is Kind.COVARIANCE:
            noisy = jnp.diagonal(value, axis1=-2, axis2=-1) > 0
            return self.learnt & noisy[..., None] & noisy[..., None, :]
        if self.kind is Kind.PROBABILITY:
            return self.learnt & (value > 0) & (value < 1)
        return self.learnt & (value > (-jnp.inf if self.kind is Kind.REAL else 0))

    def degrees_of_freedom(self, value: Array) -> Array:
        """The number of values that a fit from this start can choose."""
        movable = self.movable(value)
        count = (self.by_label(movable.astype(jnp.int32)) > 0).sum(dtype=jnp.int32)
        if self.kind is not Kind.SIMPLEX:
            return count
        # Each distribution must sum to one. Those that hold the same labels do so together.
        rows = np.sort(np.maximum(self.labels, FIXED).reshape(-1, self.labels.shape[-1]))
        distinct = np.unique(rows, axis=0, return_index=True)[1]
        return count - movable.reshape(rows.shape)[distinct].any(1).sum(dtype=jnp.int32)


class Patterns(dict[str, Pattern]):
    """The pattern of each parameter that can be learnt, by name. It is a static argument."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))

    def under(self, prefix: str) -> "Patterns":
        """Those of one part of the model, by their names within it."""
        start = f"{prefix}."
        return Patterns({name.removeprefix(start): p for name, p in self.items() if name.startswith(start)})
