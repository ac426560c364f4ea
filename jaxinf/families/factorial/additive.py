"""A normal observation whose mean is a sum over the chains. Its M-step is a regression on their states."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxinf._core.arguments import expect_shape
from jaxinf._core.maths import einsum
from jaxinf._core.members import in_any_member
from jaxinf._core.records import record
from jaxinf._core.status import Check
from jaxinf.emissions import Emission, Evidence, MultivariateNormal
from jaxinf.emissions.multivariate_normal import is_partial, whitening
from jaxinf.emissions.rules import Fitted, Rules, is_negligible
from jaxinf.families.parallel import digits
from jaxinf.learning.moments import Moments, moments_of, pooled
from jaxinf.learning.patterns import FIXED, Kind, Pattern, Patterns
from jaxinf.learning.priors import InverseWishart, Prior
from jaxinf.learning.regression import regression_step
from jaxinf.linalg.matrix import SMALL


@record
class AdditiveNormal(Emission):
    """The emission of a `FactorialHMM` in which each chain adds a vector to a normal observation.

    Args:
        means: shape (chains, states, coordinates). Chain m in state k adds `means[m, k]`.
        cov: shape (coordinates, coordinates), positive definite.

    Adding a vector to all the means of one chain and taking it from those of another changes nothing. So EM
    leaves `means[1:, 0]` as they are, unless constraints settle the matter.

    >>> import jaxinf as ji
    >>> ji.AdditiveNormal([[[0.0], [10.0]], [[0.0], [1.0]]], [[0.25]]).joint().means.tolist()
    [[0.0], [1.0], [10.0], [11.0]]
    """

    means: Any
    cov: Any
    kinds: ClassVar = {"means": Kind.REAL, "cov": Kind.COVARIANCE}

    def joint(self) -> MultivariateNormal:
        """The same emission, with a mean for each joint state."""
        means = jnp.asarray(self.means)
        total = means[0]
        for own in means[1:]:
            total = lax.collapse(total[:, None] + own[None], 0, 2)
        return MultivariateNormal(total, self.cov)

    def noise(self) -> MultivariateNormal:
        """The distribution of what the means leave, as an emission with one state."""
        return MultivariateNormal(jnp.zeros_like(self.cov[:1]), self.cov)

    def centred(self, observations: Array) -> tuple["AdditiveNormal", Array]:
        """The emission and the observations without the chains' levels, which would round their sums.

        A level is the point nearest zero in the range of a chain's means, so a remote state costs no digits.
        """
        levels = lax.stop_gradient(jnp.clip(0, self.means.min(1), self.means.max(1)))
        # As multiples of one power of two, the levels have an exact sum.
        unit = jnp.frexp(abs(levels).sum(0, keepdims=True))[1] - jnp.finfo(levels.dtype).nmant
        levels = jnp.ldexp(jnp.trunc(jnp.ldexp(levels, -unit)), unit)
        return AdditiveNormal(self.means - levels[:, None], self.cov), observations - levels.sum(0)[None]

    def coordinates(self, states: int) -> int:
        shape = self.means.shape
        if len(shape) != 3 or 0 in shape or shape[1] ** shape[0] != states:
            raise ValueError(
                f"emission.means has shape {shape}: expected (chains, states, coordinates), for {states}"
                " joint states"
            )
        expect_shape(self.cov, "emission.cov", shape[2:] * 2, f"emission.means has shape {shape}")
        return int(shape[2])

    def parameter_checks(self) -> list[Check]:
        means, cov = MultivariateNormal(self.means, self.cov).parameter_checks()
        return [means, cov._replace(message="emission.cov is not symmetric and positive definite")]

    def observation_checks(self, observations: Array) -> list[Check]:
        return self.noise().observation_checks(observations)

    def evidence(self, observations: Array) -> Evidence:
        emission, values = self.centred(observations)
        joint = emission.joint()

        def with_gaps() -> Array:
            return joint.with_gaps(values, _whole_steps(joint, values))

        has_gaps = in_any_member(is_partial(jnp.isnan(values)).any())
        return Evidence(lax.cond(has_gaps, jax.checkpoint(with_gaps), lambda: _whole_steps(joint, values)))

    def sample(self, key: Array, states: Array) -> Array:
        return self.sample_by_chain(key, digits(states, self.means.shape[1:2] * len(self.means)))

    def sample_by_chain(self, key: Array, states: Int[Array, "time chain"]) -> Array:
        """`sample`, given the state of each chain."""
        total = jax.vmap(lambda means, own: means[own], (0, 1))(self.means, states).sum(0)
        return total + self.noise().sample(key, jnp.zeros_like(states[:, 0]))  # type: ignore[no-any-return]

    def moments(self) -> tuple[Array, Array]:
        return self.joint().moments()

    def statistics(self, observations: Array, weights: Array, rules: Rules) -> Moments:
        """The moments of (z, y − W z), where z holds an indicator for each state of each chain."""
        (chains, states, _), (emission, values) = self.means.shape, self.centred(observations)
        joint = emission.joint()
        weight, mean, scatter = joint.statistics(values, weights, rules)
        own = digits(jnp.arange(len(weight), dtype=jnp.int32), (states,) * chains)
        indicators = lax.collapse(jax.nn.one_hot(own, states, dtype=mean.dtype), 1)
        between = moments_of(jnp.concatenate([indicators, mean - joint.means], 1), weight)
        within = jnp.pad(scatter.sum(0), (chains * states, 0))
        return between._replace(scatter=between.scatter + within)

    def independent_statistics(
        self, observations: Array, probs: Float[Array, "chain time state"], rules: Rules
    ) -> Moments:
        """`statistics` under a posterior in which the chains are independent."""
        emission, values = self.centred(observations)
        means, seen = emission.means, ~jnp.isnan(observations).all(1, keepdims=True)
        residuals, counted = values - einsum("mtk,mkd->td", probs, means), seen.astype(means.dtype)
        overall = pooled(self.noise().statistics(residuals, counted, rules))

        def of_chain(chain: tuple[Array, Array]) -> tuple[Array, Array, Array]:
            """The scatter that the doubt about one chain adds, and that of its states with the residuals."""
            means, probs = chain
            alone = residuals + einsum("tk,kd->td", probs, means)
            own = MultivariateNormal(means, self.cov).statistics(alone, probs * counted, rules)
            own = own._replace(mean=own.mean - means)
            cross = own.weight[:, None] * (own.mean - overall.mean[None])
            pairs = einsum("tk,tl->kl", probs * counted, probs) * (1 - np.eye(len(means), dtype=means.dtype))
            return jnp.diag(pairs.sum(1)) - pairs, cross, pooled(own).scatter - overall.scatter

        doubts, cross, added = lax.map(of_chain, (means, probs))
        states, cross = (
            moments_of(lax.collapse(probs.swapaxes(0, 1), 1), counted[:, 0]),
            lax.collapse(cross, 0, 2),
        )
        doubts = einsum("mn,mkl->mknl", jnp.eye(len(means), dtype=means.dtype), doubts)
        blocks = [
            [states.scatter + doubts.reshape(states.scatter.shape), cross],
            [cross.T, overall.scatter + added.sum(0)],
        ]
        return Moments(states.weight, jnp.concatenate([states.mean, overall.mean]), jnp.block(blocks))

    def fitted(self, statistics: Moments, rules: Rules) -> Fitted:
        emission, collapsed = self.regressed(statistics, rules)
        return Fitted(emission, {}, jnp.broadcast_to(collapsed, self.means.shape[1] ** len(self.means)))

    def regressed(self, statistics: Moments, rules: Rules) -> tuple["AdditiveNormal", Array]:
        """The M-step, and whether the covariance has collapsed."""
        (weight, mean, scatter), size, pattern = statistics, len(self.cov), rules.patterns["means"]
        used = ~is_negligible(weight * mean) | (np.arange(len(mean)) >= len(mean) - size)
        statistics = Moments(
            weight, jnp.where(used, mean, 0), jnp.where(used[:, None] & used[None], scatter, 0)
        )
        arrays = np.where(anchors(pattern), FIXED, pattern.labels), pattern.scales
        pattern = Pattern(Kind.REAL, *(array.reshape(-1, size).T[None] for array in arrays))
        change, left = regression_step(
            jax.tree.map(lambda leaf: leaf[None], statistics), self.cov[None], pattern
        )
        means = self.means + change[0].T.reshape(self.means.shape)

        # The size of the means tells the covariance's step what variance would be lost to rounding.
        visited = used[:-size].reshape(*means.shape[:2], 1)
        level = jnp.where(visited, abs(means), 0).max(1).sum(0, keepdims=True)
        patterns = Patterns(means=Pattern(Kind.REAL, np.full((1, size), FIXED)), covs=rules.patterns["cov"])
        priors = {"covs": rules.priors["cov"]} if rules.priors else {}
        noise, _, collapsed = MultivariateNormal(level, self.cov).fitted(
            Moments(left.weight, level, left.squares()), Rules(patterns, priors)
        )
        return AdditiveNormal(means, noise.covs), jnp.any(jnp.asarray(collapsed))

    def spread(self) -> Float[Array, "size size"]:
        """The covariance of the sum of the means, if all states were equally likely."""
        offsets = self.means - self.means.mean(1, keepdims=True)
        return einsum("mkd,mke->de", offsets, offsets) / offsets.shape[1]

    def prior_kinds(self) -> Mapping[str, type[Prior]]:
        return {"cov": InverseWishart}

    def described(self, name: str) -> Any:
        return self.cov[None]

    def shaped_prior(self, name: str, prior: Prior, label: str) -> Prior:
        return self.noise().shaped_prior("covs", prior, label)

    def conjugate_under(self, name: str, patterns: Patterns) -> bool:
        return False


@jax.checkpoint
def _whole_steps(joint: MultivariateNormal, values: Array) -> Float[Array, "time joint"]:
    """The log-densities of the steps without gaps. With one covariance, each is whitened once."""
    (whiten,), peak = whitening(joint.covs[None])
    missing = jnp.isnan(values)
    means, values = (einsum("ij,nj->in", whiten, own) for own in (joint.means, jnp.where(missing, 0, values)))

    # A matrix product would be faster, but its terms cancel when the means lie far apart.
    @jax.checkpoint
    def add(total: Array, own: tuple[Array, Array]) -> tuple[Array, None]:
        return total + (own[0][:, None] - own[1][None]) ** 2, None

    nothing = jnp.zeros((len(missing), len(joint.means)), means.dtype)
    distances = lax.scan(add, nothing, (values, means), unroll=min(len(means), SMALL))[0]
    return jnp.where(missing[:, :1], 0, peak[None] - distances / 2)


def anchors(pattern: Pattern) -> np.ndarray:
    """The means that can be held at no loss: in each coordinate, one of every free chain after the first."""
    is_free, held = pattern.alone.all(1), np.zeros(pattern.labels.shape, bool)
    held[:, 0] = is_free & (is_free.cumsum(0) > 1)
    return held
