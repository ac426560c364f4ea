"""The M-step of the regimes: three regressions for each, weighted by its probabilities."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.maths import divide_or_zero, einsum, sqrt_or_zero
from jaxinf.emissions.gaussians import held_back
from jaxinf.emissions.rules import Rules, is_negligible
from jaxinf.kalman import LinearGaussianSSM
from jaxinf.kalman.learning_regressions import regressions, regressors_of, steps_of
from jaxinf.learning.gaussian_step import fitted_gaussian
from jaxinf.learning.moments import Moments, moments_of, pooled
from jaxinf.learning.names import part, with_leaves
from jaxinf.learning.patterns import FIXED, Kind, Pattern
from jaxinf.learning.priors import InverseWishart
from jaxinf.learning.regression import side_by_side
from jaxinf.linalg.matrix import padded, product
from jaxinf.switching.variational.states import Residuals, States, residuals
from jaxinf.switching.variational.terms import Terms, each, eliminated

# A state counts as uncertain from a deviation of this many spacings of floats.
_UNCERTAIN = 16


class Statistics(NamedTuple):
    """Of one part. Each has a first axis of regimes."""

    moments: Moments  # of the regressors and the noise
    squares: Array  # the weighted sum of the squares of what is explained
    doubts: Array  # and of its variances under the posterior


def is_shared(name: str, value: Any) -> bool:
    """Whether a constant parameter in its full shape serves all regimes."""
    return bool(value.ndim == (1 if name.endswith(("mean", "bias")) else 2))


def learnt_parts(regimes: LinearGaussianSSM, rules: Rules) -> list[str]:
    """The parts in which something is learnt."""
    return [
        name
        for name in regressions(regimes)
        if not all(p.is_fixed for p in rules.patterns.under(name).values())
    ]


def statistics(
    regimes: LinearGaussianSSM, names: list[str], terms: Terms, states: States, probs: Array, data: Any
) -> dict[str, Statistics]:
    """Those of the named parts, for one sequence with the `data` (observations, inputs)."""
    (moves, emissions), (observations, inputs), found = residuals(terms, states), data, {}
    for name in names:
        weights, regressors = probs, regressors_of(regimes, name, states.mean, inputs)
        used, unseen = steps_of(name, observations), None
        targets = states.mean, jnp.diagonal(states.cov, axis1=1, axis2=2)
        if name == "emission":
            own, unseen = _with_gaps_filled(regimes.emission.cov, terms, emissions)
            targets = jnp.nan_to_num(observations), jnp.zeros_like(observations)
        elif name == "transition":
            own, weights, targets = jax.tree.map(lambda leaf: jnp.roll(leaf, -1, 0), (moves, probs, targets))
        else:
            own, weights, targets, regressors, used = jax.tree.map(
                lambda leaf: leaf[:1], (moves, probs, targets, regressors, used)
            )
        weights = jnp.where(used[:, None], weights, 0)
        has_matrix = f"{name}.matrix" in regressions(regimes)[name]
        reads = np.zeros((regressors.shape[1], own.mean.shape[1]), probs.dtype)
        reads[np.diag_indices(states.mean.shape[1] * has_matrix)] = 1
        moments = jax.vmap(partial(_moments, own, regressors, reads), 1)(own.rows, weights)
        if unseen is not None:
            size, more = regressors.shape[1], (weights[..., None, None] * unseen).sum(0)
            moments = moments._replace(scatter=moments.scatter + padded(more, (0, 0), (size, 0), (size, 0)))
        found[name] = Statistics(
            moments, *einsum("tk,ati->aki", weights, jnp.stack([targets[0] ** 2, targets[1]]))
        )
    return found


def _moments(own: Residuals, regressors: Array, reads: np.ndarray, rows: Array, weights: Array) -> Moments:
    found = moments_of(jnp.concatenate([regressors, (rows * own.mean[:, None]).sum(2)], 1), weights)
    rows = jnp.concatenate([jnp.broadcast_to(reads, (len(rows), *reads.shape)), rows], 1)
    spread = einsum("tia,tja->ij", weights[:, None, None] * jax.vmap(product)(rows, own.cov), rows)
    return found._replace(scatter=found.scatter + (spread + spread.T) / 2)


def _with_gaps_filled(cov: Array, terms: Terms, seen: Residuals) -> tuple[Residuals, Array | None]:
    """The noise with its missing coordinates regressed on the others, and the covariance that this leaves."""
    if cov.shape[-1] == 1:
        return seen, None
    whiten, missing = terms.emissions.whiten, ~terms.observed[:, None, :, None]
    cov = jnp.broadcast_to(cov, whiten.shape)
    loadings = each(product)(cov, whiten.mT)
    rows = jnp.where(missing, each(product)(each(product)(loadings, whiten), seen.rows), seen.rows)
    return seen._replace(rows=rows), jnp.where(
        missing & missing.mT, cov - each(product)(loadings, loadings.mT), 0
    )


def regression_of(regimes: LinearGaussianSSM, name: str) -> tuple[Array, Array]:
    """A part's coefficients side by side, and its covariance: for each regime, or once if all is shared."""
    names = [*regressions(regimes)[name], f"{name}.cov"]
    leaves = [part(regimes, field) for field in names]
    leaves = [
        leaf[None] if is_shared(field, leaf) else leaf for field, leaf in zip(names, leaves, strict=True)
    ]
    count = max(map(len, leaves))
    *blocks, cov = (
        jnp.broadcast_to(leaf.reshape(*leaf.shape[:2], -1), (count, leaf.shape[1], leaf[0, 0].size))
        for leaf in leaves
    )
    return jnp.concatenate([cov[..., :0], *blocks], 2), cov


def for_each_regime(name: str, pattern: Pattern, count: int) -> Pattern:
    """The pattern with an axis of regimes, along which a shared parameter is tied."""
    shape = (count, *pattern.labels.shape) if is_shared(name, pattern.labels) else pattern.labels.shape
    return Pattern(pattern.kind, *(np.broadcast_to(a, shape) for a in (pattern.labels, pattern.scales)))


def maximized(regimes: LinearGaussianSSM, name: str, found: Statistics, rules: Rules) -> tuple[Any, Array]:
    """The regimes after the M-step of one part, and which of them have collapsed in it."""
    (coefficients, cov), fields = regression_of(regimes, name), regressions(regimes)[name]
    count, rows, _ = cov.shape
    idle = is_negligible(found.moments.weight)
    moments = jax.vmap(lambda is_idle, own: jax.tree.map(lambda leaf: jnp.where(is_idle, 0, leaf), own))(
        idle, found.moments
    )
    if count < len(idle):
        moments = jax.tree.map(lambda leaf: leaf[None], pooled(moments))
    *blocks, of_cov = (for_each_regime(f, rules.patterns[f], count) for f in (*fields, f"{name}.cov"))
    of_coefficients = side_by_side(
        [Pattern(Kind.REAL, np.full((count, rows, 0), FIXED)), *blocks], count, rows
    )

    prior = rules.priors.get(name, rules.priors.get(f"{name}.cov"))
    if isinstance(prior, InverseWishart) and prior.scale.ndim == 2:
        # Each regime brings its share of the prior on the covariance that they have in common.
        shares = (prior.dof + rows + 1) / count - rows - 1, prior.scale / count
        prior = InverseWishart(*(jnp.broadcast_to(share, (count, *share.shape)) for share in shares))
    coefficients, proposed = fitted_gaussian(moments, (coefficients, cov), (of_coefficients, of_cov), prior)
    cov, collapsed = _unless_collapsed(proposed, cov, _least_deviations(found)[:count], of_cov)

    leaves = {f"{name}.cov": cov}
    for field, block in zip(fields, blocks, strict=True):
        width = block.labels[0, 0].size
        leaves[field], coefficients = coefficients[..., :width], coefficients[..., width:]
    for field, new in leaves.items():
        old = part(regimes, field)
        leaves[field] = (new[0] if is_shared(field, old) else new).reshape(old.shape)
    return with_leaves(regimes, leaves), jnp.broadcast_to(collapsed, idle.shape)


def _least_deviations(found: Statistics) -> Array:
    """For each regime, the noise that is lost beside what it is added to.

    Noise in an uncertain state counts down to the rounding of that uncertainty, whatever the state's level.
    """
    limits, weight = jnp.finfo(found.squares.dtype), found.moments.weight
    spacing = limits.eps * sqrt_or_zero(divide_or_zero(found.squares.sum(0), weight.sum()))[None]
    doubt = sqrt_or_zero(divide_or_zero(found.doubts, weight[:, None]))
    least = jnp.where(doubt > _UNCERTAIN * spacing, limits.eps * doubt, spacing)
    return jnp.maximum(least, 4 * np.sqrt(limits.tiny))


def _unless_collapsed(proposed: Array, current: Array, least: Array, pattern: Pattern) -> tuple[Array, Array]:
    """The covariances, of which one stays as it is once it would lose a direction, and which those are."""
    noisy = jax.vmap(eliminated)(current).variances > 0
    identity = jnp.broadcast_to(jnp.eye(noisy.shape[1], dtype=current.dtype), current.shape)
    new, old = (jnp.where(noisy[:, None] & noisy[..., None], cov, identity) for cov in (proposed, current))
    allowed, collapsed = held_back(new, old, jnp.where(noisy, least, 0), pattern)
    return jnp.where((allowed == new).all((1, 2), keepdims=True), proposed, current), collapsed
