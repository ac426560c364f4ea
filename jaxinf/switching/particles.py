"""The Rao-Blackwellised particle filter: particles over paths of regimes, each with a Kalman filter.

A particle holds its belief under each regime that the present step could have. It is weighed by their sum,
and draws one of them only after resampling, which is the optimal proposal (Chen and Liu, Mixture Kalman
filters, 2000).
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.algorithm import Algorithm
from jaxinf._core.records import record
from jaxinf._core.status import Status
from jaxinf.kalman.stepwise.spread import change
from jaxinf.particle import Particle
from jaxinf.particle.cloud import Cloud, Moved, empty_cloud, outcome, picked, renormalized
from jaxinf.particle.draws import seed_of, uniforms
from jaxinf.particle.resampling import taken
from jaxinf.particle.results import ParticlePaths
from jaxinf.particle.series import MOVE, Now, Series, follow, series_of
from jaxinf.switching.covariances import Cov
from jaxinf.switching.hypotheses import Hypotheses, Moments, repeated, tiled
from jaxinf.switching.model import SwitchingSSM
from jaxinf.switching.passes import LARGEST_ARRAY, step_size
from jaxinf.switching.plan import Setting, planned
from jaxinf.switching.posing import Problem, call
from jaxinf.switching.results import SwitchingFiltered
from jaxinf.switching.weights import Weights


@record
class SwitchingParticleFiltered(SwitchingFiltered):
    """With `effective_sample_size` and `failed_step`, as in `ParticleFiltered`."""

    effective_sample_size: Float[Array, " time"]
    failed_step: Array


class Branches(NamedTuple):
    """Each array has particles on its first axis, and the present regimes on its last."""

    log_probs: Array
    mean: Array
    cov: Cov


class RegimeFlow(NamedTuple):
    """A `Flow` of `Branches`."""

    setting: Setting
    start: Hypotheses

    @property
    def may_be_pathwise(self) -> bool:
        return True

    def forgetting(self, cloud: Cloud) -> Cloud:
        # A Kalman filter may remember for ever, and its derivatives add no variance.
        return lax.stop_gradient(cloud)._replace(particles=cloud.particles)

    def shown(self, particles: Branches) -> None:
        return None

    def first(self, log_weights: Array, now: Now, is_tracked: bool) -> Moved:
        setting, start = self if is_tracked else _without_twins(self)
        return _seen(tiled(start, len(log_weights) * start.lanes), log_weights, setting, now, is_tracked)

    def advanced(self, particles: Branches, log_weights: Array, now: Now, is_tracked: bool) -> Moved:
        (count, kinds), setting = particles.log_probs.shape, self.setting
        setting, now = (setting, now) if is_tracked else _without_twins((setting, now))
        ends = lax.cumsum(lax.stop_gradient(jnp.exp(particles.log_probs)), 1)
        points = uniforms(now.seeds[MOVE], (count, 1), ends.dtype) * ends[:, -1:]
        regimes = (ends[:, :-1] < points).sum(1, dtype=np.int32)
        lanes = lax.iota(np.int32, count) * kinds + regimes
        log_probs, mean, cov = jax.tree.map(lambda leaf: _chosen(leaf, lanes), particles)
        if is_tracked:
            log_weights = renormalized(log_weights + change(log_probs))
        stage = setting.at(now.moment)
        weights = jax.tree.map(jnp.ravel, picked(stage.chain, regimes))
        prior = Hypotheses(weights, *repeated((mean, cov), count * kinds))
        prior = prior.moved(tiled(stage.transition, count * kinds), now.moment.inputs)
        return _seen(prior, log_weights, setting, now, is_tracked)


def _without_twins(tree: Any) -> Any:
    return jax.tree.map(
        lambda node: node._replace(twin=None) if isinstance(node, Cov) else node,
        tree,
        is_leaf=lambda node: isinstance(node, Cov),
    )


def _chosen(leaf: Array, lanes: Array) -> Array:
    if leaf.size == 0:
        return jnp.zeros((*leaf.shape[1:-1], len(lanes)), leaf.dtype)
    rows = jnp.moveaxis(leaf, -1, 1).reshape(-1, *leaf.shape[1:-1])
    return jnp.moveaxis(taken(rows, lanes), 0, -1)


def _seen(prior: Hypotheses, log_weights: Array, setting: Setting, now: Now, is_tracked: bool) -> Moved:
    """The particles, given the observation, from their branches in lanes."""
    count, moment = len(log_weights), now.moment if is_tracked else _without_twins(now.moment)
    is_possible = (prior.weights.order == 0) & repeated(log_weights > -jnp.inf, prior.lanes)
    prior = prior._replace(weights=prior.weights.only(is_possible))
    after = prior.seen(tiled(setting.at(moment).emission, prior.lanes), moment.observation, moment.inputs)
    after = after.narrowed(setting.sharpness)
    total, shares = Weights(*(part.reshape(count, -1).T for part in after.weights)).shared()
    log_weights = jnp.where(total.order == 0, log_weights + total.log, -jnp.inf)
    log_probs = jnp.where(shares.order == 0, shares.log, -jnp.inf).T
    after, overflows = after._replace(
        weights=jax.tree.map(lambda part: part.T.ravel(), shares)
    ).within_range()
    overflows |= ~(jnp.abs(total.log) < jnp.finfo(total.log.dtype).max / 8).any()
    mean, cov = jax.tree.map(
        lambda leaf: jnp.moveaxis(leaf.reshape(*leaf.shape[:-1], *log_probs.shape), -2, 0),
        (after.mean, after.cov),
    )
    status = jnp.where(overflows, np.int32(Status.OVERFLOW), np.int32(0))
    return Moved(Branches(log_probs, mean, cov), log_weights, status, True)


def _read(flow: RegimeFlow, cloud: Cloud, ancestors: Array, now: Now) -> tuple[Moments, Array]:
    log_probs, mean, cov = cloud.particles
    logs = cloud.log_weights[:, None] + log_probs
    # A regime that no particle can reach has the moments that it would have if all could.
    shares = jax.nn.softmax(
        jnp.where((logs > -jnp.inf).any(0, keepdims=True), logs, cloud.log_weights[:, None]), 0
    )

    def of_regime(shares: Array, mean: Array, cov: Cov) -> tuple[Array, Array]:
        mean, cov = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), (mean, cov))
        return Moments.of(shares, mean, cov.matrix())[1:3]

    means, covs = jax.vmap(of_regime, -1, -1)(shares, mean, cov)
    return Moments.of(jnp.exp(logs).sum(0), means, covs), cloud.effective_size


def _series(problem: Problem, status: Array, method: Particle, key: Array) -> Series:
    setting, start, moments = planned(problem, True)
    (n, kinds), m = start.mean.shape, moments.observation.shape[1]
    if (size := step_size(n, m, n, method.n * kinds)) > LARGEST_ARRAY:
        raise ValueError(
            f"{method.n} particles with {kinds} regimes and a state of {n} dimensions need {size:.1e} numbers"
            f" in each step, and the limit is {LARGEST_ARRAY:.1e}: use fewer"
        )
    cloud, observed = empty_cloud(method.n, start.mean.dtype, status), ~jnp.isnan(moments.observation)
    return series_of(RegimeFlow(setting, start), moments, observed, moments.matters, seed_of(key), cloud)


def _likelihood(problem: Problem, status: Array, method: Particle, key: Array) -> ParticlePaths:
    return ParticlePaths(None, *outcome(follow(method, _series(problem, status, method, key))[0]))


def _filtered(problem: Problem, status: Array, method: Particle, key: Array) -> SwitchingParticleFiltered:
    end, (moments, sizes) = follow(method, _series(problem, status, method, key), _read)
    log_likelihood, status, failed_step = outcome(end)
    fields: Any = *moments, log_likelihood, status, sizes, failed_step
    return SwitchingParticleFiltered(*fields)


@record
class RaoBlackwellized(Algorithm):
    """What `Particle` stands for on a `SwitchingSSM`."""

    options: Particle

    is_random: ClassVar[bool] = True

    def filter(
        self, model: SwitchingSSM, observations: Any, *, key: Array, inputs: Any = None, mask: Any = None
    ) -> SwitchingParticleFiltered:
        """See `jaxinf.filter`."""
        return call(_filtered, model, observations, inputs, mask, self._checked(), key)

    def log_likelihood(
        self, model: SwitchingSSM, observations: Any, *, key: Array, inputs: Any = None, mask: Any = None
    ) -> Array:
        """See `jaxinf.log_likelihood`."""
        return call(_likelihood, model, observations, inputs, mask, self._checked(), key).log_likelihood

    def _checked(self) -> Particle:
        if self.options.has_proposal or self.options.history:
            raise ValueError("method has a proposal or a history, which Particle lacks on a SwitchingSSM")
        return self.options.checked()
