"""Learning the means and covariances of a stack of Gaussians, for the families that are made of them."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxinf._core.maths import divide_or_zero, einsum
from jaxinf._core.status import Check, Status
from jaxinf.emissions.base import Emission
from jaxinf.emissions.rules import Fitted, Rules, is_negligible
from jaxinf.learning.conjugate import log_determinant_gap, typical_covariance
from jaxinf.learning.moments import Moments, pooled
from jaxinf.learning.patterns import Kind, Pattern, Patterns
from jaxinf.learning.priors import InverseWishart, NormalInverseWishart, Prior
from jaxinf.learning.regression import fitted_covariance, inverse_root, regression_step

# A collapsing covariance moves towards its limit in steps that leave this share of the way.
_LEFT_SHARE = 1 / 16


class Gaussians(Emission):
    """A family that is a stack of Gaussians, each with its own covariance or all with the same.

    Its statistics are the `Moments` of each Gaussian. Priors are held in the form of a regression for each
    covariance, whose regressors say which of its Gaussians an observation comes from.
    """

    means: Any
    spread: ClassVar[str]  # the name of the field that holds the covariances

    @abc.abstractmethod
    def stacked(self) -> tuple[Float[Array, "gaussian size"], Float[Array, "covariance size size"]]:
        """The means and the covariances."""

    @abc.abstractmethod
    def prior_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes in which a user gives and gets the fields of a `NormalInverseWishart`."""

    def observation_checks(self, observations: Float[Array, "time coordinate"]) -> list[Check]:
        message = "observations holds an infinite value; NaN marks a missing one"
        return [Check(~jnp.isinf(observations), Status.INVALID_OBSERVATIONS, message)]

    def prior_kinds(self) -> Mapping[str, type[Prior]]:
        return {"": NormalInverseWishart, self.spread: InverseWishart}

    def described(self, name: str) -> Any:
        means, covs = self.stacked()
        return covs if name else (means.reshape(len(covs), -1, means.shape[1]).mT, covs)

    def shaped_prior(self, name: str, prior: Any, label: str) -> Prior:
        (means, covs), shapes = self.stacked(), self.prior_shapes()
        noise = InverseWishart(prior.dof, prior.scale)
        shaped = Prior.shaped if shapes["dof"] == shapes["scale"] else InverseWishart.shaped
        noise = shaped(noise, shapes["scale"], means.dtype, label)
        noise = InverseWishart(noise.dof.reshape(-1), noise.scale.reshape(covs.shape))
        if name:
            return noise
        mean, strength = (prior.field(f, shapes[f], means.dtype, label) for f in ("mean", "strength"))
        return _as_regression(mean.reshape(means.shape), strength.reshape(-1), noise)

    def presented(self, name: str, posterior: Any) -> Prior:
        if not name:
            mean, strength = _by_gaussian(posterior)
            posterior = dataclasses.replace(posterior, mean=mean, strength=strength)
        shapes = self.prior_shapes()
        return dataclasses.replace(posterior, **{f: v.reshape(shapes[f]) for f, v in vars(posterior).items()})

    def conjugate_under(self, name: str, patterns: Patterns) -> bool:
        return patterns[self.spread].is_free and (bool(name) or patterns["means"].is_free)

    def log_gaps(self, rules: Rules) -> Float[Array, " gaussian"]:
        """The expected log-density of each Gaussian under its posterior, minus the present one."""
        (means, covs), joint = self.stacked(), rules.posterior("")
        gaps = log_determinant_gap(joint or rules.posterior(self.spread))
        gaps = jnp.repeat(gaps, len(means) // len(covs))
        return -(gaps if joint is None else gaps + means.shape[1] / _by_gaussian(joint)[1]) / 2

    def fitted(self, statistics: Moments, rules: Rules) -> Fitted:
        (means, covs), joint = self.stacked(), rules.priors.get("")
        noise = rules.priors.get(self.spread) if joint is None else joint.noise
        of_means = _reshaped(rules.patterns["means"], Kind.REAL, (*means.shape, 1))
        of_covs = _reshaped(rules.patterns[self.spread], Kind.COVARIANCE, covs.shape)

        def total(each: Array) -> Array:
            return each.reshape(len(covs), -1, *each.shape[1:]).sum(1)

        used = ~is_negligible(statistics.weight)
        weight = jnp.where(used, statistics.weight, 0)
        data = moments = Moments(
            weight, statistics.mean, jnp.where(used[:, None, None], statistics.scatter, 0)
        )
        if joint is not None:
            centre, strength = _by_gaussian(joint)
            imagined = Moments(strength, centre, jnp.zeros_like(data.scatter))
            moments = pooled(jax.tree.map(lambda *both: jnp.stack(both), data, imagined))
        means = _best_means(moments, means, covs, of_means)
        squares = total(moments._replace(mean=moments.mean - means).squares())

        posteriors: dict[str, Prior] = {}
        if noise is not None and rules.posteriors is not None:
            noise = InverseWishart(noise.dof + total(weight), noise.scale + squares)
            posteriors = {"": _as_regression(means, moments.weight, noise)} if joint else {self.spread: noise}
            covs, collapsed = typical_covariance(noise), jnp.zeros(len(covs), bool)
        else:
            weight = total(weight if joint is None else weight + 1)
            if noise is not None:
                squares, weight = noise.added_to(squares, weight)
            least = _least_deviations(data, means, self.means.shape).reshape(len(covs), -1, means.shape[1])
            proposed = fitted_covariance(squares, weight, covs, of_covs)
            covs, collapsed = held_back(proposed, covs, least.max(1), of_covs)
        record: Any = self
        spread = {self.spread: covs.reshape(getattr(self, self.spread).shape)}
        fitted = dataclasses.replace(record, means=means.reshape(self.means.shape), **spread)
        return Fitted(fitted, posteriors, jnp.broadcast_to(collapsed, len(means)))


def _reshaped(pattern: Pattern, kind: Kind, shape: tuple[int, ...]) -> Pattern:
    return Pattern(kind, pattern.labels.reshape(shape), pattern.scales.reshape(shape))


def _as_regression(means: Array, strengths: Array, noise: InverseWishart) -> NormalInverseWishart:
    strengths = strengths.reshape(len(noise.dof), -1, 1)
    diagonal = jnp.where(np.eye(strengths.shape[1], dtype=bool)[None], strengths, 0)
    means = means.reshape(len(noise.dof), -1, means.shape[1]).mT
    return NormalInverseWishart(means, diagonal, noise.dof, noise.scale)


def _by_gaussian(prior: NormalInverseWishart) -> tuple[Float[Array, "gaussian size"], Array]:
    """The mean and the strength for each Gaussian."""
    return prior.mean.mT.reshape(-1, prior.mean.shape[1]), _diagonals(prior.strength).ravel()


def _diagonals(matrices: Array) -> Array:
    return jnp.diagonal(matrices, axis1=1, axis2=2)


def _best_means(moments: Moments, means: Array, covs: Array, pattern: Pattern) -> Array:
    learnt = pattern.learnt[..., 0]
    if pattern.is_untied and (learnt == learnt[:, :1]).all():
        return jnp.where(learnt & (moments.weight[:, None] > 0), moments.mean, means)
    # A tie, or a mean that is fixed in part, brings in the covariances: this is a regression on a constant.
    residuals = Moments(
        moments.weight,
        jnp.pad(moments.mean - means, ((0, 0), (1, 0)), constant_values=1),
        jnp.pad(moments.scatter, ((0, 0), (1, 0), (1, 0))),
    )
    return (
        means + regression_step(residuals, jnp.broadcast_to(covs, moments.scatter.shape), pattern)[0][..., 0]
    )


def _least_deviations(data: Moments, means: Array, shape: tuple[int, ...]) -> Float[Array, "gaussian size"]:
    """The spacing of floats at each mean. Near zero it is far below the range of the data in its place."""
    limits = jnp.finfo(means.dtype)
    sizes = abs(data.mean) + jnp.sqrt(abs(divide_or_zero(_diagonals(data.scatter), data.weight[:, None])))
    sizes = jnp.where(data.weight[:, None] > 0, sizes, 0).reshape(-1, shape[-1] if len(shape) > 1 else 1)
    largest = jnp.broadcast_to(sizes.max(0, keepdims=True), sizes.shape).reshape(means.shape)
    return jnp.maximum(limits.eps * jnp.maximum(abs(means), limits.eps * largest), 4 * np.sqrt(limits.tiny))


def held_back(proposed: Array, current: Array, least: Array, pattern: Pattern) -> tuple[Array, Array]:
    """The covariances after as much of the M-step as leaves them regular, and which were held back.

    Any part of the way gains, and keeps the pattern.
    """
    if pattern.is_fixed:
        return current, jnp.zeros(len(current), bool)
    nearer = proposed + _LEFT_SHARE * (current - proposed)
    learnt = np.diagonal(pattern.learnt, axis1=1, axis2=2)
    both = jax.vmap(_is_singular, (0, None))(jnp.stack([proposed, nearer]), jnp.where(learnt, least, 0))
    both &= (proposed != current).any((1, 2))[None]
    collapsed, stuck = (_with_tied(flags, pattern)[:, None, None] for flags in both)
    return jnp.where(collapsed, jnp.where(stuck, current, nearer), proposed), both[0]


def _is_singular(covs: Array, least: Array) -> Bool[Array, " covariance"]:
    """Whether what the other coordinates leave of some variance is lost to rounding."""
    size, variances = covs.shape[1], _diagonals(covs)
    if size == 1:
        return ~(variances >= least * least)[:, 0]
    # Twice what `inverse_root` adds to the diagonal, which is all that a singular matrix would show.
    least = jnp.maximum(least, jnp.sqrt(32 * size * jnp.finfo(covs.dtype).eps * variances))
    scaled = inverse_root(covs)[0] * least[:, None]
    return ~((einsum("kai,kai->ki", scaled, scaled) <= 1) & (variances > 0)).all(1)


def _with_tied(flags: Bool[Array, " covariance"], pattern: Pattern) -> Array:
    """Also true for the covariances that must move in step with a flagged one."""
    if pattern.labels.shape[1] == 1:
        return pattern.shared(flags[:, None, None].astype(jnp.int32))[:, 0, 0] > 0
    apart = sum(len(np.unique(labels[labels >= 0])) for labels in pattern.labels) == pattern.count
    return flags if apart else jnp.broadcast_to(flags.any(), flags.shape)
