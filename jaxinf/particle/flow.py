"""How the particles of a general model are drawn and weighed, and where their derivatives go.

A move is differentiated in one of two ways. By its density: the new particle is held still, and its weight
gets the derivative of the transition's density. Pathwise: the noise is held still, and the particle moves.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.loop import at
from jaxinf._core.maths import constant_unless, select
from jaxinf._core.status import Status
from jaxinf.kalman.model import map_parameters
from jaxinf.kalman.stepwise.spread import change
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.matrix import symmetric_part
from jaxinf.particle import draws
from jaxinf.particle.batches import drawn, has_density, log_densities, log_likelihoods, means_of
from jaxinf.particle.cloud import Cloud, Moved, renormalized, where_each
from jaxinf.particle.jumps import edges_of, rounds_off, without_derivative
from jaxinf.particle.moments import is_curved, moments_of
from jaxinf.particle.series import MOVE, READ, RIVAL, Now, Series
from jaxinf.particle.widening import Probe, is_singular, noises_in, with_widening
from jaxinf.statespace.laws import DensityLaw, GaussianLaw, Law, Several
from jaxinf.statespace.posing import Dynamics

# Below this mean share of a rival ancestor, a Gaussian transition is too narrow for its density to serve.
_LEAST_MIXING = 0.1


class GeneralFlow(NamedTuple):
    """A `Flow` from the laws of a model, and the user's proposals if any."""

    initial: Law
    dynamics: Dynamics
    initial_proposal: Law | None
    proposal: Law | None
    probes: tuple[Probe | None, Probe | None] = None, None  # of the initial law and the transition

    @property
    def may_be_pathwise(self) -> bool:
        transition = self.dynamics.transition
        return self.proposal is None and (isinstance(transition, GaussianLaw) or not has_density(transition))

    def forgetting(self, cloud: Cloud) -> Cloud:
        return lax.stop_gradient(cloud)

    def shown(self, particles: Any) -> Any:
        return particles

    def completed(
        self, result: Any, run: Callable[[Series], Any], series: Series, is_moving: Series, end: Cloud
    ) -> Any:
        def noises_of(series: Series) -> list[list[Any]]:
            flow, varying = series.flow, series.nows.moment.varying
            return [noises_in(flow.initial), noises_in((flow.dynamics.transition, varying.transition))]

        # A law that a proposal replaces has a density.
        are_probed = [
            proposal is None and any(noise.matrix for noise in noises)
            for proposal, noises in zip(
                (self.initial_proposal, self.proposal), noises_of(is_moving), strict=True
            )
        ]

        def probed(series: Series, probe: Probe) -> Any:
            probes = tuple(probe if is_probed else None for is_probed in are_probed)
            return run(series._replace(flow=series.flow._replace(probes=probes)))

        noises = [own[0] for own in itertools.compress(noises_of(series), are_probed)]
        return with_widening(result, probed, series, noises, end.particles) if noises else result

    def first(self, log_weights: Array, now: Now, is_tracked: bool) -> Moved:
        return self.weighed(self.started(log_weights, now, is_tracked), now, is_tracked)

    def advanced(self, particles: Any, log_weights: Array, now: Now, is_tracked: bool) -> Moved:
        return self.weighed(self.predicted(particles, log_weights, now, is_tracked), now, is_tracked)

    def started(self, log_weights: Array, now: Now, is_tracked: bool) -> Moved:
        """The first particles, before the emission weighs them."""
        return self._moved(self.initial, self.initial_proposal, None, log_weights, None, now, is_tracked)

    def predicted(self, particles: Any, log_weights: Array, now: Now, is_tracked: bool) -> Moved:
        """Later particles, before the emission weighs them."""
        law = self.dynamics.at(now.moment).transition
        proposal = map_parameters(lambda value: value, lambda values: at(values, now.step - 1), self.proposal)
        return self._moved(law, proposal, particles, log_weights, now.moment.inputs, now, is_tracked)

    def weighed(self, prior: Moved, now: Now, is_tracked: bool) -> Moved:
        """The same particles, given the observation."""
        moment = now.moment

        def each(emission: Law, states: Any) -> Array:
            return log_likelihoods(emission, moment.observation, states, moment.inputs, moment.observed)

        emission = self.dynamics.at(moment).emission
        if is_tracked:
            emission = constant_unless(now.is_observed, emission)
            _refuse_moving_edges(emission, moment.observation, at(prior.particles, 0), moment.inputs)
            states = constant_unless(now.is_observed, prior.particles)
            terms = _where_finite(each, emission, states)
        else:
            terms = each(emission, prior.particles)
        counts = now.is_observed & (prior.log_weights > -jnp.inf)
        return prior._replace(log_weights=prior.log_weights + jnp.where(counts, terms, 0))

    def observation_moments(self, cloud: Cloud, now: Now) -> tuple[Any, Array]:
        """The mean and the covariance of the observation that the cloud predicts."""
        emission, inputs = self.dynamics.at(now.moment).emission, now.moment.inputs
        if isinstance(emission, GaussianLaw) and not is_curved(now.moment.observation):
            mean, cov = moments_of(
                means_of(emission, cloud.particles, inputs, len(cloud.weights)), cloud.weights
            )
            return mean, cov + symmetric_part(emission.noise.matrix)
        draw, given = (
            functools.partial(drawn, now.seeds[READ], len(cloud.weights)),
            (emission, cloud.particles, inputs),
        )
        values = draw(*lax.stop_gradient(given))
        values, log_weights, _ = _tracked(
            draw, *given, values, cloud.log_weights, ~now.seeds[RIVAL], False, False
        )
        return moments_of(values, jnp.exp(log_weights))

    def _moved(
        self,
        law: Law,
        proposal: Law | None,
        parents: Any,
        log_weights: Array,
        inputs: Array | None,
        now: Now,
        is_tracked: bool,
    ) -> Moved:
        draw = functools.partial(drawn, now.seeds[MOVE], len(log_weights))
        still = lax.stop_gradient((law, parents, inputs))
        particles, status, is_pathwise = draw(*still), jnp.int32(0), False
        if proposal is not None:
            proposed, ratios, status = _proposed(
                draw, len(log_weights), lax.stop_gradient((proposal, now.moment)), *still
            )
            # A proposal expects a whole observation. At any other step the model's own law draws.
            particles = select(now.moment.observed.all(), proposed, particles)
            ratios = jnp.where(now.moment.observed.all() & (log_weights > -jnp.inf), ratios, 0)
        if is_tracked:
            one = at(particles, 0)
            has_edges = self.has_edges(one, now) or (parents is None and self.moves_with_edges(one, now))
            draw = functools.partial(draw, probe=self.probes[parents is not None])
            arguments = law, parents, inputs, particles, log_weights, now.seeds[RIVAL]
            particles, log_weights, is_pathwise = _tracked(draw, *arguments, proposal is not None, has_edges)
        if proposal is not None:
            log_weights += ratios
        is_sound = (_is_finite(particles, len(log_weights)) | (log_weights == -jnp.inf)).all()
        status = jnp.where(is_sound | (status != 0), status, np.int32(Status.NONFINITE_MODEL))
        return Moved(particles, log_weights, status, is_pathwise)

    def has_edges(self, state: Any, now: Now) -> bool:
        """Whether the emission's support depends on the state, so that a moving particle may leave it."""
        emission, moment = self.dynamics.at(now.moment).emission, now.moment
        if not isinstance(emission, DensityLaw) or emission.terms is None or moment.observation is None:
            return False
        return edges_of(emission.terms, moment.observation, state, moment.inputs)[0]

    def moves_with_edges(self, state: Any, now: Now) -> bool:
        """Whether the transition's support depends on the previous state."""
        law = self.dynamics.at(now.moment).transition
        if not isinstance(law, DensityLaw) or law.terms is None:
            return False
        return edges_of(law.terms, state, state, now.moment.inputs)[0]


def _is_finite(particles: Any, count: int) -> Array:
    leaves = [jnp.isfinite(leaf).reshape(count, -1).all(1) for leaf in jax.tree.leaves(particles)]
    return functools.reduce(jnp.logical_and, leaves)


def _is_singular(law: Law) -> Array:
    return is_singular(law.noise) if isinstance(law, GaussianLaw) else jnp.asarray(False)


def _proposed(
    draw: Callable[..., Any], count: int, guide: tuple[Law, Any], law: Law, parents: Any, inputs: Array | None
) -> tuple[Any, Array, Array]:
    """Draws from a proposal, the log of the model's density over its own, and a status."""
    proposal, moment = guide
    observations = jax.tree.map(lambda leaf: lax.broadcast(leaf, (count,)), moment.observation)
    given = Several((observations,) if parents is None else (parents, observations))
    particles = draw(proposal, given, moment.inputs)
    ratios = log_densities(law, particles, parents, inputs)
    ratios -= log_densities(proposal, particles, given, moment.inputs)
    lacks_density = moment.observed.all() & (_is_singular(law) | _is_singular(proposal))
    return particles, ratios, jnp.where(lacks_density, np.int32(Status.NO_DENSITY), np.int32(0))


def _where_finite(each: Callable[..., Array], law: Any, *stacks: Any) -> Array:
    """The log-densities `each(law, *stacks)`. One that is not finite has no derivative."""
    values = each(*lax.stop_gradient((law, *stacks)))
    is_finite = jnp.isfinite(values)
    stand_in = lax.stop_gradient(at(stacks, lax.argmax(is_finite, 0, np.int32)))
    safe = jax.vmap(select, (0, 0, None))(is_finite, stacks, stand_in)
    return values + jnp.where(is_finite, change(each(constant_unless(is_finite.any(), law), *safe)), 0)


def _refuse_moving_edges(law: Law, value: Any, given: Any, inputs: Array | None) -> None:
    if isinstance(law, DensityLaw) and law.terms is not None:
        parameters = edges_of(law.terms, value, *(() if given is None else (given,)), inputs)[1]
        without_derivative(
            parameters,
            f"the support of {law.name}.log_density depends on what is differentiated, and particles cannot"
            " estimate the derivative of its edge: give the density smooth tails",
        )


def _tracked(
    draw: Callable[..., Any],
    law: Law,
    parents: Any,
    inputs: Array | None,
    particles: Any,
    log_weights: Array,
    seed: Array,
    is_proposed: bool,
    has_edges: bool,
) -> tuple[Any, Array, Any]:
    """The particles and log-weights with derivatives, and whether those are pathwise."""
    one, parent = at((particles, parents), 0)
    by_density = functools.partial(_by_density, particles, log_weights, seed)
    is_gaussian = isinstance(law, GaussianLaw)
    if is_proposed or (has_density(law) and not is_gaussian):
        _refuse_moving_edges(law, one, parent, inputs)
        held = by_density(law, parents, inputs)[0]
        # A density's derivative has mean zero over its own draws, but not over a proposal's.
        return particles, held if is_proposed else renormalized(held), False
    if isinstance(law, DensityLaw):
        assert law.draw is not None
        given = () if parent is None else (parent,)
        if has_edges or rounds_off(law.draw, draws.keys(seed, 1)[0], *given, inputs):
            law, parents, inputs = without_derivative(
                (law, parents, inputs),
                f"{law.name}.log_density is missing, and is needed for a derivative, because"
                + (" a later density's support has edges" if has_edges else f" {law.name}.sample may jump"),
            )
        return draw(law, parents, inputs), log_weights, True

    is_pathwise = _is_singular(law)
    if not has_edges and (parents is None or is_curved(one)):
        return draw(law, parents, inputs), log_weights, True
    if not has_edges:
        is_pathwise |= ~(by_density(*lax.stop_gradient((law, parents, inputs)))[1] >= _LEAST_MIXING)
    # A singular law is given a density that nothing reads, since NaN would reach the other derivatives.
    regular = _regular(constant_unless(~is_pathwise, law), is_pathwise)
    held = by_density(regular, *constant_unless(~is_pathwise, (parents, inputs)))[0]
    following = draw(*constant_unless(is_pathwise, (law, parents, inputs)))
    if has_edges:  # neither way is consistent
        poison = jnp.where(is_pathwise, jnp.nan, 0).astype(log_weights.dtype)
        following = jax.tree.map(lambda leaf: _with_slope(leaf, poison), following)
    log_weights = jnp.where(is_pathwise, log_weights, renormalized(held))
    return select(is_pathwise, following, particles), log_weights, is_pathwise


@jax.custom_jvp
def _with_slope(value: Array, slope: Array) -> Array:
    return value


_with_slope.defjvps(lambda change, _, value, slope: change * slope, None)


def _regular(law: Any, is_replaced: Array) -> Law:
    loadings, variances = factor = law.noise.factor
    unit = Factor(jnp.eye(len(variances), dtype=loadings.dtype), jnp.ones_like(variances))
    return dataclasses.replace(law, noise=law.noise._replace(factor=select(is_replaced, unit, factor)))


def _by_density(
    particles: Any, log_weights: Array, seed: Array, law: Law, parents: Any, inputs: Array | None
) -> tuple[Array, Array]:
    """Log-weights with the derivative of each particle's density, and the mean share of its rival parent.

    A particle takes its derivative from its parent and from one other, by the odds that each is its parent.
    So ancestries do not merge, and the variance grows only linearly with time (Dau and Chopin, On backward
    smoothing algorithms, 2023).
    """

    def joint(parents: Any, log_weights: Array) -> Array:
        def each(shared: tuple[Law, Any], values: Any, parents: Any) -> Array:
            return log_densities(shared[0], values, parents, shared[1])

        return log_weights + _where_finite(each, (law, inputs), particles, parents)

    own = joint(parents, log_weights)
    rival = jnp.full_like(own, -jnp.inf)
    if parents is not None:
        shift = (seed[0] % np.uint32(len(own))).astype(np.int32)
        rival = joint(*jax.tree.map(lambda leaf: jnp.roll(leaf, shift, 0), (parents, log_weights)))
    is_alive = jnp.isfinite(own)
    own, rival = where_each(is_alive, (own, rival), (jnp.zeros_like(own),) * 2)
    is_rival = jnp.isfinite(rival)
    rival = jnp.where(is_rival, rival, 0)
    share = jnp.where(is_rival, jax.nn.sigmoid(lax.stop_gradient(rival - own)), 0)
    ratio = (1 - share) * jnp.exp(change(own)) + share * jnp.exp(change(rival))
    still = lax.stop_gradient(log_weights)
    return still + change(jnp.log(ratio)), (jnp.exp(still) * share).sum()
