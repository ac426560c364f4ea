"""The covariances of many hypotheses, side by side on a last axis of lanes.

Values come from factors alone. A factor is not a differentiable function of a singular covariance, so
derivatives come from a twin that is factored only in wide directions, as in `jaxinf.kalman.tangent`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxinf._core.loop import at
from jaxinf._core.maths import divide_or_zero
from jaxinf._core.members import rarely
from jaxinf.gaussian.algebra import Update, condition
from jaxinf.kalman.stepwise.spread import change
from jaxinf.kalman.tangent import WIDE
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.gram_schmidt import triangularize
from jaxinf.linalg.matrix import (
    SMALL,
    identity_like,
    outer,
    padded,
    product,
    symmetric_part,
    transposed,
)


class Twin(NamedTuple):
    """A covariance as the sum of two parts, in a form to differentiate."""

    wide: Factor
    rest: Float[Array, "size size lanes"]


class Cov(NamedTuple):
    """A covariance in each lane. Without a twin it has no derivatives.

    `sharpness`, where it is asked for, is that of `kalman.stepwise.twin`, and None without a twin.
    """

    factor: Factor
    twin: Twin | None

    @classmethod
    def of(cls, factor: Factor, matrix: Array, sharpness: Array | None) -> "Cov":
        """From a matrix and a factor of it."""
        if sharpness is None:
            return cls(lax.stop_gradient(factor), None)
        matrix = symmetric_part(matrix)
        twin = _separated(identity_like(matrix), lambda rows: product(rows, matrix), sharpness)
        return cls(lax.stop_gradient(factor), twin)

    @classmethod
    def of_sensor(cls, factor: Factor, matrix: Array, sharpness: Array | None) -> "Cov":
        """`of` for the noise of an observation, of which nothing is wide."""
        twin = (
            None if sharpness is None else Twin(Factor(matrix[:, :0], matrix[0, :0]), symmetric_part(matrix))
        )
        return cls(lax.stop_gradient(factor), twin)

    def matrix(self) -> Float[Array, "size size lanes"]:
        """The covariances themselves."""
        if self.twin is None:
            return self.factor.cov()
        return self.factor.cov() + change(self.twin.wide.cov() + symmetric_part(self.twin.rest))

    def mapped(self, matrix: Float[Array, "rows size lanes"]) -> "Cov":
        """Of `matrix @ x`."""
        twin = self.twin
        if twin is not None:
            twin = Twin(twin.wide.mapped(matrix), product(product(matrix, twin.rest), transposed(matrix)))
        return Cov(self.factor.mapped(lax.stop_gradient(matrix)), twin)

    def plus(self, other: "Cov") -> "Cov":
        """Of a sum of independent variables."""
        twin = None
        if self.twin is not None and other.twin is not None:
            twin = Twin(self.twin.wide.plus(other.twin.wide), self.twin.rest + other.twin.rest)
        return Cov(self.factor.plus(other.factor), twin)

    def padded(self, before: int, after: int) -> "Cov":
        """With that many more coordinates, which are zero."""

        def longer(factor: Factor) -> Factor:
            return Factor(padded(factor.loadings, (before, after)), factor.variances)

        twin = self.twin
        if twin is not None:
            twin = Twin(longer(twin.wide), padded(twin.rest, (before, after), (before, after)))
        return Cov(longer(self.factor), twin)

    def pooled(
        self, shares: Float[Array, "members lanes"], gaps: Float[Array, "size members lanes"] | None = None
    ) -> "Cov":
        """Σ share (cov + gap gapᵀ), of covariances with an axis of members before that of lanes."""

        def joined(factor: Factor, shares: Array, gaps: Array | None) -> Factor:
            loadings = jnp.broadcast_to(factor.loadings, (*factor.loadings.shape[:2], *shares.shape))
            loadings = loadings.reshape(len(loadings), -1, shares.shape[1])
            variances = (factor.variances * shares[None]).reshape(-1, shares.shape[1])
            within = Factor(loadings, variances)
            return within if gaps is None else within.plus(Factor(gaps, shares))

        twin = self.twin
        if twin is not None:
            twin = Twin(joined(twin.wide, shares, gaps), (twin.rest * shares[None, None]).sum(2))
        return Cov(joined(self.factor, *lax.stop_gradient((shares, gaps))), twin)

    def narrowed(self, sharpness: Any) -> "Cov":
        """The same with square factors."""
        factor, twin, size = self.factor, self.twin, len(self.factor.loadings)
        if len(factor.variances) != size:
            factor = triangularize(factor, jnp.zeros_like(factor.loadings[:, 0]), size <= SMALL)[0]
        if twin is not None and len(twin.wide.variances) != size:
            loadings, variances = twin.wide
            wide, rest = _separated(loadings, lambda rows: rows * variances[None], sharpness)
            twin = Twin(wide, twin.rest + rest)
        return Cov(factor, twin)

    def conditioned(
        self, matrix: Array, noise: "Cov", observed: Bool[Array, "observed lanes"]
    ) -> tuple[Update, "Cov"]:
        """`gaussian.algebra.condition`, with derivatives."""
        update, factor, _ = condition(self.factor, lax.stop_gradient(matrix), noise.factor, observed, False)
        if self.twin is None or noise.twin is None:
            return update, Cov(factor, None)
        changed, twin = _conditioned(self.twin, matrix, noise.twin, update.precisions != 0)
        return Update(*(a + change(b) for a, b in zip(update, changed, strict=True))), Cov(factor, twin)


def _conditioned(prior: Twin, matrix: Array, noise: Twin, informative: Array) -> tuple[Update, Twin]:
    """Gram-Schmidt on the rows of (y, x), which for the part that is not wide is Joseph's form."""
    m, n = matrix.shape[:2]
    sensed = prior.wide.mapped(matrix).plus(noise.wide)
    wide = len(sensed.variances)
    own = padded(prior.wide.loadings, (0, 0), (0, len(noise.wide.variances)))
    rows = jnp.concatenate(
        [
            jnp.concatenate([sensed.loadings, matrix, identity_like(noise.rest)], 1),
            padded(jnp.concatenate([own, identity_like(prior.rest)], 1), (0, 0), (0, m)),
        ]
    )
    rest = padded(prior.rest, (0, m), (0, m)) + padded(noise.rest, (n, 0), (n, 0))
    places = np.arange(m + n, dtype=np.int32)[:, None]

    def project(rows: Array, now: Any) -> tuple[Array, Any]:
        j, counts = now
        row = at(rows, j)
        weighted = jnp.concatenate([sensed.variances * row[:wide], (rest * row[None, wide:]).sum(1)])
        covariances = (rows * weighted[None]).sum(1)
        precision = divide_or_zero(1, jnp.where(counts, at(covariances, j), 0))
        column = jnp.where(places > j, covariances * precision[None], 0)
        return rows - outer(column, row), (column, precision)

    rows, (columns, precisions) = lax.scan(project, rows, (places[:m, 0], informative))
    # What each innovation has of the noise is what it has of the observation.
    update, narrow = Update(rows[:m, wide + n :], transposed(columns)[m:], precisions), rows[m:, wide:]
    rest = product(product(narrow, rest), transposed(narrow))
    return update, Twin(Factor(rows[m:, :wide], sensed.variances), rest)


def _separated(rows: Array, weighted: Callable[[Array], Array], sharpness: Array) -> Twin:
    """The covariance `weighted(rows) @ rows.T`, with its wide directions factored, the widest first."""
    size = len(rows)

    def variances(rows: Array) -> Array:
        return lax.stop_gradient((weighted(rows) * rows).sum(1))

    floors = WIDE * jnp.finfo(rows.dtype).eps * variances(rows)

    def widths(rows: Array) -> Array:
        left = variances(rows)
        return jnp.where((left > floors) & (left * sharpness[:, None] >= WIDE), left * sharpness[:, None], 0)

    def separate(rows: Array, _: None) -> tuple[Array, Any]:
        width = widths(rows)
        is_widest = np.arange(size, dtype=np.int32)[:, None] == lax.argmax(width, 0, np.int32)[None]
        chosen = is_widest & (width > 0)
        row = jnp.where(chosen[:, None], rows, 0).sum(0)
        covariances = (rows * weighted(row[None])).sum(1)
        variance = jnp.where(chosen, covariances, 0).sum(0)
        column = jnp.where(chosen, 1, covariances * divide_or_zero(1, variance)[None])
        return rows - outer(column, row), (column, variance)

    lanes = rows.shape[2]
    nothing = jnp.zeros((size, size, lanes), rows.dtype), jnp.zeros((size, lanes), rows.dtype)
    search = jax.checkpoint(lambda: lax.scan(separate, rows, length=size))
    rest, (columns, pivots) = rarely(jnp.any(widths(rows) > 0), search, (rows, nothing))
    return Twin(Factor(transposed(columns), pivots), product(weighted(rest), transposed(rest)))
