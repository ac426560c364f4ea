"""The weighted regression behind every linear-Gaussian M-step.

It works on residuals: for y = W z + noise, the statistics are the moments of (z, y − W z) at the present W.
Small noise is then never the difference of large sums. An intercept is a regressor that is always one.
Every array has a first axis of regressions, such as an HMM's states, which ties may join.
"""

from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core import lapack
from jaxinf._core.maths import divide_or_zero, einsum, sqrt_or_zero
from jaxinf.learning.moments import Moments
from jaxinf.learning.patterns import FIXED, ZERO, Kind, Pattern
from jaxinf.linalg.semidefinite import solve_semidefinite

# The next M-step goes on from where these end.
SCORING_STEPS = 12


def side_by_side(patterns: list[Pattern], batch: int, rows: int) -> Pattern:
    """The pattern of the coefficients [A, b, ...], of shape (batch, rows, regressors), from its blocks'."""
    offsets = np.cumsum([0] + [pattern.count for pattern in patterns])
    labels = [
        np.where(p.learnt, p.labels + offset, FIXED) for p, offset in zip(patterns, offsets, strict=False)
    ]
    arrays = labels, [pattern.scales for pattern in patterns]
    return Pattern(
        Kind.REAL, *(np.concatenate([a.reshape(batch, rows, -1) for a in each], 2) for each in arrays)
    )


def regression_step(
    moments: Moments, cov: Float[Array, "batch rows rows"], pattern: Pattern
) -> tuple[Float[Array, "batch rows regressors"], Moments]:
    """The change of the coefficients that is best at this covariance, and the moments of what it leaves.

    A row without noise, and a coefficient that the data do not determine, stay as they are.
    """
    p = pattern.labels.shape[2]
    change = jnp.zeros(pattern.labels.shape, cov.dtype)
    if not pattern.is_fixed:
        change = jnp.where(_deviations(cov)[..., None] > 0, _change(moments, cov, pattern), 0)
    identity = jnp.broadcast_to(jnp.eye(cov.shape[-1], dtype=cov.dtype), cov.shape)
    rows = jnp.concatenate([-change, identity], 2)
    scatter = einsum("kia,kab,kjb->kij", rows, moments.scatter, rows)
    mean = moments.mean[:, p:] - einsum("kia,ka->ki", change, moments.mean[:, :p])
    return change, Moments(moments.weight, mean, (scatter + scatter.mT) / 2)


def _change(moments: Moments, cov: Array, pattern: Pattern) -> Array:
    (weight, mean, scatter), p = moments, pattern.labels.shape[2]
    # If all rows have the same regressors, the noise covariance drops out, and they share one matrix.
    apart = (pattern.alone == pattern.learnt).all() and (pattern.learnt == pattern.learnt[:, :1]).all()
    alone = pattern.alone[:, :1] if apart else pattern.alone
    basis, centre = jax.vmap(jax.vmap(_centring, (None, 0)))(
        Moments(weight, mean[:, :p], scatter[:, :p, :p]), jnp.asarray(alone)
    )
    weighted = weight[:, None, None] * centre
    gram = einsum("kiac,kcd,kjbd->kiajb", basis, scatter[:, :p, :p], basis)
    gram += weighted[..., None, None] * centre[:, None, None]
    cross = (
        einsum("kiac,kcj->kiaj", basis, scatter[:, :p, p:]) + weighted[..., None] * mean[:, None, None, p:]
    )
    if apart:
        used = alone[:, 0]
        gram = jnp.where(used[:, :, None] & used[:, None], gram[:, 0, :, 0], 0)
        found = jax.vmap(jax.vmap(_solve, (None, 1)))(gram, cross[:, 0])
        return einsum("kia,kac->kic", found, basis[:, 0])
    precision = _inverse(cov)[0]
    found = constrained_minimum(
        precision[:, :, None, :, None] * gram, einsum("kij,kiaj->kia", precision, cross), pattern
    )
    return einsum("kia,kiac->kic", found, basis)


def _centring(moments: Moments, alone: Array) -> tuple[Array, Array]:
    """A basis of the regressors in which only one has a mean, and the means in that basis.

    That one is the most nearly constant whose coefficient is free: the intercept, if there is one. Far from
    the origin, raw sums of squares would lose the scatter to rounding.
    """
    weight, mean, scatter = moments
    squares = weight * mean**2
    spread = divide_or_zero(jnp.diagonal(scatter), jnp.diagonal(scatter) + squares)
    usable = alone & (squares > 0)
    pivot = usable & (jnp.arange(len(mean)) == jnp.where(usable, spread, 2).argmin())
    multiples = jnp.where(pivot, 0, divide_or_zero(mean, jnp.where(pivot, mean, 0).sum()))
    basis = jnp.eye(len(mean), dtype=mean.dtype) - jnp.where(pivot[None], multiples[:, None], 0)
    return basis, jnp.where(pivot | ~pivot.any(), mean, 0)


def _solve(matrix: Array, b: Array) -> Array:
    scales = divide_or_zero(1, _deviations(matrix))
    floor = jnp.full_like(b, 8 * jnp.finfo(b.dtype).eps * np.sqrt(len(b)).item())
    return scales * solve_semidefinite(scales[:, None] * matrix * scales[None], scales * b, floor)


def constrained_minimum(hessian: Array, slope: Array, pattern: Pattern) -> Array:
    """The change with this pattern that minimises ½ xᵀ hessian x − slopeᵀ x, summed over the first axis."""
    batch, size = len(slope), slope[0].size
    labels = np.where(pattern.learnt, pattern.labels, pattern.count).reshape(batch, size)
    scales = pattern.scales.astype(slope.dtype).reshape(batch, size)
    hessian = scales[:, :, None] * hessian.reshape(batch, size, size) * scales[:, None]
    own = [np.unique(row[row < pattern.count]) for row in labels]
    if sum(map(len, own)) == pattern.count:  # no tie joins two regressions, so each is solved by itself
        count, systems = max(map(len, own)), np.arange(batch)[:, None]
        local = np.array([np.searchsorted(distinct, row) for distinct, row in zip(own, labels, strict=True)])
        labels = np.where(labels < pattern.count, local, count)
    else:
        count, systems = pattern.count, np.zeros((batch, 1), int)
    zeros = jnp.zeros((systems.max() + 1, count + 1, count + 1), slope.dtype)
    matrix = zeros.at[systems[..., None], labels[:, :, None], labels[:, None]].add(hessian)
    b = zeros[:, 0].at[systems, labels].add(scales * slope.reshape(batch, size))
    found = jnp.pad(jax.vmap(_solve)(matrix[:, :-1, :-1], b[:, :-1]), ((0, 0), (0, 1)))
    return (scales * found[systems, labels]).reshape(slope.shape)


def _deviations(cov: Array) -> Array:
    return sqrt_or_zero(jnp.diagonal(cov, axis1=-2, axis2=-1))


def inverse_root(cov: Array) -> tuple[Array, Array]:
    """For each covariance, a whitening matrix and the log-determinant. They are NaN if it is indefinite.

    Coordinates without noise are left out, and other singular directions get a large weight.
    """
    deviations, identity = (
        _deviations(cov),
        jnp.broadcast_to(jnp.eye(cov.shape[-1], dtype=cov.dtype), cov.shape),
    )
    scales = divide_or_zero(1, deviations)
    diagonal = 1 + 8 * cov.shape[-1] * float(jnp.finfo(cov.dtype).eps)
    root = lapack.cholesky(jnp.where(identity > 0, diagonal, scales[..., None] * cov * scales[..., None, :]))
    pivots = jnp.diagonal(root, axis1=-2, axis2=-1) * jnp.where(deviations > 0, deviations, 1)
    whiten = lapack.solve_triangular(root, identity, lower=True) * scales[..., None, :]
    return whiten, 2 * jnp.log(pivots).sum(-1)


def _inverse(cov: Array) -> tuple[Array, Array]:
    whiten, log_determinant = inverse_root(cov)
    return einsum("kai,kaj->kij", whiten, whiten), log_determinant


def fitted_covariance(
    squares: Float[Array, "batch rows rows"], weight: Float[Array, " batch"], current: Array, pattern: Pattern
) -> Array:
    """The covariances of this pattern that make residuals with these sums of squares most likely.

    Where that has no closed form, the result is only better than `current`.
    """
    if pattern.is_fixed:
        return current
    weight = weight[:, None, None]
    if _averages(pattern):
        return jnp.where(pattern.movable(current), pattern.ratio(squares, weight, current), current)

    # Fisher scoring (T. W. Anderson, 1973), with the step shortened until it gains.
    def cost(cov: Array) -> Array:
        precision, log_determinant = _inverse(cov)
        value = (weight[:, 0, 0] * log_determinant).sum() + (precision * squares).sum()
        return jnp.where(((_deviations(cov) > 0) == (_deviations(current) > 0)).all(), value, jnp.inf)

    def improve(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        cov, lowest, length = state
        precision = _inverse(cov)[0]
        slope = einsum("kia,kab,kbj->kij", precision, squares - weight * cov, precision)
        hessian = (weight * precision)[:, :, None, :, None] * precision[:, None, :, None, :]
        trial = cov + length * constrained_minimum(hessian, slope, pattern)
        value = cost(trial)
        gains = value <= lowest + 8 * jnp.finfo(cov.dtype).eps * (abs(lowest) + weight.sum())
        return (
            jnp.where(gains, trial, cov),
            jnp.where(gains, value, lowest),
            jnp.where(gains, jnp.minimum(2 * length, 1), length / 4),
        )

    start = current, cost(current), jnp.ones((), current.dtype)
    return lax.fori_loop(0, SCORING_STEPS, improve, start)[0]


@lru_cache(maxsize=256)
def _averages(pattern: Pattern) -> bool:
    """Whether pooled averages are the maximum. They are if inverses have the pattern too."""
    if pattern.is_free:
        return True
    labels, learnt, rng = pattern.labels, pattern.learnt, np.random.default_rng(0)
    diagonal = np.broadcast_to(np.eye(labels.shape[-1], dtype=bool), labels.shape)
    if (pattern.scales[learnt] != 1).any() or set(labels[diagonal & learnt]) & set(labels[~diagonal]):
        return False
    values = rng.uniform(1, 2, pattern.count)[np.maximum(labels, 0)]
    fixed = rng.uniform(1, 2, (2, *labels.shape))
    matrices = np.where(learnt, values, np.where(labels == ZERO, 0, fixed + fixed.mT))
    first, second = np.linalg.inv(matrices * np.where(diagonal, 4 * labels.shape[-1], 1))
    some = np.zeros(pattern.count)
    some[labels[learnt]] = first[learnt]
    expected = np.where(learnt, some[np.maximum(labels, 0)], 0)
    return all(
        np.allclose(m[labels != FIXED], expected[labels != FIXED], 1e-9, 1e-15) for m in (first, second)
    )
