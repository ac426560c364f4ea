"""Unconstrained coordinates for the parameters of a problem.

A point is one vector, from which every value is valid. It holds the roots of variances and of weights, and
the Cholesky factors of covariances, so that an estimate of zero is an ordinary maximum. A step from a point
multiplies its roots: like a logarithm at first, and then on through zero.
"""

import math
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.maths import divide_or_zero, sqrt_or_zero
from jaxinf.learning.names import named_leaves, with_leaves
from jaxinf.learning.patterns import Kind, Pattern, Patterns
from jaxinf.linalg.matrix import product

# A step of minus this takes a root to zero.
KNEE = 2.5


class _Real:
    """The coordinates of one parameter: here the value of each label."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern, labels = pattern, pattern.labels.ravel()
        order = np.argsort(-self._preference().ravel(), kind="stable")
        order = order[labels[order] >= 0]
        # One entry for each label. JAX remembers an array's dtype, so indices that last are 32-bit.
        self.places = order[np.unique(labels[order], return_index=True)[1]].astype(np.int32)
        self.is_root = np.full(pattern.count, pattern.kind is not Kind.REAL)
        self.shares = np.zeros((0, 1), int)  # each row lists coordinates of which only the ratios matter

    def _preference(self) -> np.ndarray:
        return abs(self.pattern.scales)

    def _by_label(self, value: Array) -> Array:
        scales = self.pattern.scales.ravel()[self.places].astype(value.dtype)
        return divide_or_zero(value.ravel()[self.places], jnp.asarray(scales))

    def _filled(self, by_label: Array, given: Array) -> Array:
        pattern = self.pattern
        if pattern.is_free and pattern.count == given.size:
            return by_label.reshape(given.shape)
        return jnp.where(
            pattern.learnt, pattern.scales.astype(given.dtype) * pattern.by_entry(by_label), given
        )

    def movable(self, value: Array) -> Array:
        return self.pattern.movable(value).ravel()[self.places]

    def point(self, value: Array) -> Array:
        return self._by_label(value)

    def value(self, point: Array, given: Array) -> Array:
        return self._filled(point, given)


class _Positive(_Real):
    def point(self, value: Array) -> Array:
        return jnp.sqrt(self._by_label(value))

    def value(self, point: Array, given: Array) -> Array:
        return self._filled(point**2, given)


class _Probability(_Real):
    """The roots of p and of 1 − p, so that both ends are alike."""

    def __init__(self, pattern: Pattern) -> None:
        super().__init__(pattern)
        self.is_root, self.shares = (
            np.tile(self.is_root, 2),
            np.arange(2 * pattern.count, dtype=np.int32).reshape(2, -1).T,
        )

    def movable(self, value: Array) -> Array:
        return jnp.tile(super().movable(value), 2)

    def point(self, value: Array) -> Array:
        return jnp.sqrt(jnp.concatenate([self._by_label(value), 1 - self._by_label(value)]))

    def value(self, point: Array, given: Array) -> Array:
        yes, no = (point**2).reshape(2, -1)
        return self._filled(yes / (yes + no), given)


class _Simplex(_Positive):
    def __init__(self, pattern: Pattern) -> None:
        super().__init__(pattern)
        rows = np.sort(pattern.labels.reshape(-1, pattern.labels.shape[-1]))
        rows = rows[rows[:, -1] >= 0]
        self.shares = np.unique(np.where(rows < 0, rows[:, -1:], rows), axis=0)

    def value(self, point: Array, given: Array) -> Array:
        weights, learnt = super().value(point, jnp.zeros_like(given)), self.pattern.learnt
        left = 1 - jnp.where(learnt, 0, given).sum(-1, keepdims=True)
        # A mass of zero has no direction to grow in, and must not be a rounding error below zero.
        share = divide_or_zero(jnp.where(left > 0, left, 0), weights.sum(-1, keepdims=True))
        return jnp.where(learnt, weights * share, given)


class _Covariance(_Real):
    """A Cholesky factor for each block that is wholly free, and elsewhere deviations and correlations."""

    def __init__(self, pattern: Pattern) -> None:
        super().__init__(pattern)
        *_, self.rows, self.columns = np.unravel_index(self.places, pattern.labels.shape)
        self.is_root, self.blocks = self.rows == self.columns, _free_blocks(pattern)
        self.is_correlation = ~self.is_root
        for labels in self.blocks:
            self.is_correlation[labels] = False

    def _preference(self) -> np.ndarray:
        return abs(self.pattern.scales) * (1 + 1e30 * np.eye(self.pattern.labels.shape[-1]))

    def _units(self, value: Array) -> Array:
        """For each label, the product of two deviations if it is a correlation, and else one."""
        size, gap = value.shape[-1], self.rows - self.columns
        deviations = (sqrt_or_zero(value.ravel()[i]) for i in (self.places + gap, self.places - gap * size))
        return jnp.where(self.is_correlation, math.prod(deviations), 1)

    def point(self, value: Array) -> Array:
        by_label = self._by_label(value)
        point = jnp.where(self.is_root, jnp.sqrt(abs(by_label)), by_label)
        if self.is_correlation.any():
            point = divide_or_zero(point, self._units(value))
        for labels in self.blocks:
            point = _with_lower(point, labels, jax.vmap(_cholesky)(by_label[labels]))
        return point

    def value(self, point: Array, given: Array) -> Array:
        by_label = jnp.where(self.is_root, point**2, point)
        for labels in self.blocks:
            covs = jax.vmap(lambda factor: product(factor, factor.T))(jnp.tril(point[labels]))
            by_label = _with_lower(by_label, labels, covs)
        value = self._filled(by_label, given)
        return self._filled(by_label * self._units(value), given) if self.is_correlation.any() else value


def _free_blocks(pattern: Pattern) -> list[np.ndarray]:
    """The labels of the blocks in which no entry is tied except to a copy of the block, stacked by size."""
    size = pattern.labels.shape[-1]
    copies: dict[tuple[int, ...], list[np.ndarray]] = {}
    for labels, scales in zip(
        *(a.reshape(-1, size, size) for a in (pattern.labels, pattern.scales)), strict=True
    ):
        for members in np.unique(labels >= 0, axis=0):
            block, n = labels[np.ix_(members, members)], members.sum()
            if (
                n > 1
                and (scales[np.ix_(members, members)] == 1).all()
                and len(np.unique(block)) == n * (n + 1) / 2
            ):
                copies.setdefault(tuple(block.ravel()), []).append(block)
    uses = np.bincount(pattern.labels[pattern.learnt])
    blocks = [
        same[0] for same in copies.values() if uses[np.unique(same[0])].sum() == len(same) * same[0].size
    ]
    return [np.stack([b for b in blocks if len(b) == n]) for n in sorted(set(map(len, blocks)))]


def _with_lower(by_label: Array, labels: np.ndarray, matrices: Array) -> Array:
    rows, columns = np.tril_indices(labels.shape[-1])
    return by_label.at[labels[:, rows, columns]].set(matrices[:, rows, columns], unique_indices=True)


def _cholesky(cov: Array) -> Array:
    """The factor, with a pivot of rounding size where it would be zero, so that the rank can grow."""
    least, indices = len(cov) * jnp.finfo(cov.dtype).eps * jnp.diagonal(cov), jnp.arange(len(cov))

    def eliminate(rest: Array, j: Array) -> tuple[Array, Array]:
        root = jnp.sqrt(jnp.maximum(rest[j, j], least[j]))
        below = jnp.where((indices > j) & (rest[j, j] > least[j]), divide_or_zero(rest[j], root), 0)
        column = jnp.where(indices == j, root, below)
        return rest - jnp.outer(column, column), column

    return lax.scan(eliminate, cov, indices)[1].T


_PARTS = {
    Kind.REAL: _Real,
    Kind.POSITIVE: _Positive,
    Kind.PROBABILITY: _Probability,
    Kind.SIMPLEX: _Simplex,
    Kind.COVARIANCE: _Covariance,
}


@lru_cache(256)
def _part(pattern: Pattern) -> _Real:
    return _PARTS[pattern.kind](pattern)


class Coordinates:
    """The points that stand for the models which a fit from `start` can reach."""

    def __init__(self, patterns: Patterns, start: Any) -> None:
        self.parts = {name: _part(pattern) for name, pattern in patterns.items() if not pattern.is_fixed}
        self.start, leaves = start, named_leaves(start)
        self.is_root = np.concatenate([part.is_root for part in self.parts.values()])
        self.is_in_covariance = np.concatenate(
            [np.full(len(part.is_root), isinstance(part, _Covariance)) for part in self.parts.values()]
        )
        self.movable = jnp.concatenate([part.movable(leaves[name]) for name, part in self.parts.items()])

    def by_name(self, vector: Array) -> dict[str, Array]:
        """The piece of a vector that belongs to each parameter."""
        sizes = [len(part.is_root) for part in self.parts.values()]
        return dict(zip(self.parts, lax.split(vector, sizes), strict=True))

    def point(self, model: Any) -> Array:
        """The point of a model. It is not differentiable."""
        leaves = named_leaves(lax.stop_gradient(model))
        return self._lifted(jnp.concatenate([part.point(leaves[name]) for name, part in self.parts.items()]))

    def model(self, point: Array) -> Any:
        """The model at a point. What is not learnt comes from the start."""
        leaves = named_leaves(self.start)
        pieces = self.by_name(point).items()
        return with_leaves(
            self.start, {name: self.parts[name].value(own, leaves[name]) for name, own in pieces}
        )

    def free(self, point: Array) -> Array:
        """What to vary near a point: neither structural zeros nor the largest weight of a distribution."""
        held = []
        for part, own in zip(self.parts.values(), self.by_name(point).values(), strict=True):
            held.append(jnp.zeros(own.shape, bool))
            if len(part.shares):
                largest = jnp.asarray(part.shares)[
                    np.arange(len(part.shares)), abs(own)[part.shares].argmax(1)
                ]
                held[-1] = held[-1].at[largest].set(True)
        return self.movable & ~jnp.concatenate(held)

    def moved(self, point: Array, step: Array) -> Array:
        """The point after a step, which for a root is about the change of its logarithm."""
        growth = jnp.where(self.is_root, step, 0)
        # The two forms are equal. One is exact for no step, and the other keeps its digits near zero.
        near = 1 + 2 * jnp.sinh(growth / 2) * jnp.cosh(KNEE + growth / 2) / math.sinh(KNEE)
        factor = jnp.where(growth > -1, near, jnp.sinh(KNEE + growth) / math.sinh(KNEE))
        return jnp.where(self.is_root, point * factor, point + step)

    def recentred(self, point: Array, step: Array) -> Array:
        """`moved`, as a point to take further steps from."""
        return self._lifted(self.moved(point, step))

    def _lifted(self, point: Array) -> Array:
        """No step could move a root that has underflowed."""
        limits = jnp.finfo(point.dtype)
        least = math.sqrt(float(limits.tiny) / float(limits.eps))
        return jnp.where(self.is_root & self.movable & (abs(point) < least), least, point)
