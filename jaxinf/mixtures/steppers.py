"""One step of a mixture of Kalman filters."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.loop import at
from jaxinf.linalg.matrix import padded
from jaxinf.mixtures.merging import reduced
from jaxinf.switching.hypotheses import Hypotheses, repeated, tiled
from jaxinf.switching.passes import Stepper, step_size
from jaxinf.switching.plan import Stage, staying
from jaxinf.switching.weights import Weights


class Apart(Stepper):
    """Under Gaussian noise the components never branch."""

    def advance(
        self, before: Hypotheses, stage: Stage, observation: Array, inputs: Array | None, sharpness: Any
    ) -> tuple[Hypotheses, Weights]:
        transition, emission = tiled(stage[1:], before.lanes)
        after = before.moved(transition, inputs).seen(emission, observation, inputs)
        return after.narrowed(sharpness), staying(before.weights.log)

    def largest_array(self, lanes: int, n: int, m: int) -> int:
        return step_size(n, m, n, lanes)


class Merging(Stepper):
    """Each component branches by the components of the noise, and the branches are merged to as many."""

    def __init__(self, noises: int) -> None:
        self.noises = noises

    def advance(
        self, before: Hypotheses, stage: Stage, observation: Array, inputs: Array | None, sharpness: Any
    ) -> tuple[Hypotheses, Weights]:
        count, lanes = before.lanes, before.lanes * self.noises
        # In a gap all branches are alike, and one stands for them.
        is_gap, is_first = jnp.isnan(observation).all(), jnp.arange(self.noises, dtype=jnp.int32) == 0
        single = Weights.of(jnp.ones_like(stage.chain.log[0])).only(is_first)
        noises = jax.tree.map(lambda one, each: jnp.where(is_gap, one, each), single, at(stage.chain, 0))

        branches = repeated(before.moved(tiled(stage.transition, count), inputs), lanes)
        branches = branches._replace(weights=branches.weights.times(tiled(noises, lanes)))
        after, shares = reduced(branches.seen(tiled(stage.emission, lanes), observation, inputs), count)
        return after.narrowed(sharpness), shares

    def largest_array(self, lanes: int, n: int, m: int) -> int:
        branches = lanes * self.noises
        return max(step_size(n, m, n, branches), (branches * n) ** 2, branches * n * (n + 1) * lanes)


def resized(start: Hypotheses, count: int, sharpness: Array | None) -> Hypotheses:
    """A mixture with that many components: merged, or with unused ones added."""
    if start.lanes > count:
        return reduced(start, count)[0].narrowed(sharpness)
    longer = jax.tree.map(
        lambda leaf: padded(leaf, *[(0, 0)] * (leaf.ndim - 1), (0, count - start.lanes)), start
    )
    return longer._replace(weights=longer.weights.only(jnp.arange(count, dtype=jnp.int32) < start.lanes))
