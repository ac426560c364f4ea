"""When to stop a graph's solve."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.maths import einsum
from jaxinf._core.records import record, static
from jaxinf.graph.formulation import Residuals
from jaxinf.graph.jacobian import by_kind
from jaxinf.graph.system import GraphSystem
from jaxinf.linalg.qr import safe_length
from jaxinf.nonlinear.chart import is_manifold
from jaxinf.nonlinear.problem import Problem, Vector
from jaxinf.nonlinear.stopping import LEAST_CREDIBLE_RATE, Progress, Stopping, rounding
from jaxinf.nonlinear.system import System

# Times the tolerance: the part of the residual that may be left once steps no longer shrink.
CREEP, CREEP_UNDER_A_LOSS, CREEP_TO_INFINITY = 10, 1e4, 1e5
LIGHT_DAMPING = 1e-5
DRIFT = 1e-2  # the relative growth in one step of a landmark that is on its way to infinity
STIFF = 30  # times the median effect of rounding one coordinate
SAMPLE_SIZE = 101
MOST_LOST = 0.03  # of the residual, or 0.1% of the cost, may be the rounding error of stiff links
# Spreads of the variables, over eps times their size: up to the first they are equal, and from the second
# their differences have four digits.
EQUAL, DISTINCT = 4, 1e4
TURN = 0.01


@record
class ByCost(Stopping):
    """Stop by what the model promises. Among many variables some always lie near zero, or are free.

    The arrays are those of `Topology.roles`.
    """

    has_prior: Array
    is_landmark: Array
    has_loss: bool = static()

    examines_endings: ClassVar[bool] = False

    @property
    def negligible_promise(self) -> Array:
        return self._loosened(CREEP_TO_INFINITY)

    def has_converged(
        self, x: Vector, system: System, gauss_newton: Vector, progress: Progress, promise: Array | float
    ) -> Array:
        is_accurate, damping, lost = (
            (system.is_accurate, system.damping, system.stiff.lost_in_links)
            if isinstance(system, GraphSystem)
            else (True, 0, jnp.zeros((), x.dtype))
        )
        excess = jnp.hypot(system.reducible, jnp.sqrt(2 * lost) / system.residual_norm)
        left, (noise, stiffness) = _attainable(x, system, gauss_newton), self._noise(x, system)
        # Heavy damping makes the promise small anywhere. Variables that a stiff link joins feel any damping
        # as heavy when they move together, and so they do the rounding of the factorisation.
        heaviness = damping * stiffness**2
        is_exact_fit = noise >= 1
        is_slight = is_exact_fit | (excess <= jnp.maximum(self.tolerance + MOST_LOST, 2 * noise))
        is_credible = (heaviness <= 1) & ((stiffness <= 2) | is_slight)
        # Where all links of a kind are stiff, as inertial ones are, the model keeps their rounding.
        has_links = system.stiff.has_links if isinstance(system, GraphSystem) else jnp.bool_(False)
        keeps_rounding = ~has_links & isinstance(system, GraphSystem)
        floor = jnp.where(keeps_rounding, jnp.minimum(noise * stiffness / 8, MOST_LOST / 2), 0)
        is_met = (left <= jnp.maximum(jnp.maximum(self.tolerance, floor), noise / 8)) & system.is_solved

        def shrinks_less_than(rate: float) -> Array:
            # Nothing was promised before the start.
            return (promise > 0) & (system.reducible * system.residual_norm >= rate * promise)

        # Landmarks that drift towards infinity lower the cost for ever, by less and less.
        recedes = (jnp.abs(x) >= progress.reach) & (gauss_newton * jnp.sign(x) > DRIFT * jnp.abs(x))
        # Where a loss is linear its valleys are almost flat, and reweighting crawls along them.
        usual = jnp.where(
            self.has_loss & (damping == 0), self._loosened(CREEP_UNDER_A_LOSS), self._loosened(CREEP)
        )
        limit = jnp.where(jnp.any(recedes & self.is_landmark), self.negligible_promise, usual)
        creeps = (left <= limit) & (heaviness <= LIGHT_DAMPING)
        # Undamped steps that shrink steadily, as under a robust loss, do reach the tolerance.
        creeps &= (damping > 0) | shrinks_less_than(0.97)
        is_spent = shrinks_less_than(0.5) & is_accurate & (creeps | (left <= 2 * noise))
        # Beside stiff links a solve may find only part of a soft direction, and the next one more of it.
        is_level = (shrinks_less_than(0.9) & ~shrinks_less_than(1.1)) | (progress.idle >= 2) | (damping > 0)
        is_spent &= is_level | ~has_links
        return (system.residual_norm == 0) | (is_credible & (is_met | is_spent))

    def is_too_coarse(self, problem: Problem, x: Vector, system: System) -> Array:
        """Whether the cost is limited by the rounding of variables that lie together, far from the origin.

        Rounding also limits the cost of an exact fit near the origin, which is as good as it can be.
        """
        function = problem.function
        assert isinstance(function, Residuals)
        norms, sizes, spreads, turns = by_kind(system.column_norms, function.kinds), [], [], jnp.bool_(False)
        for kind, stack in function.values(problem.point(x)).items():
            weight = jnp.max(norms[kind], initial=0)
            for leaf in (leaf for leaf in jax.tree.leaves(stack) if leaf.size):
                size, spread = jnp.max(jnp.abs(leaf), axis=0), jnp.ptp(leaf, axis=0)
                sizes.append(weight * size.max())
                spreads.append(weight * spread.max())
                # Angles still tell poses apart when their positions have merged.
                turns |= is_manifold(stack) & jnp.any((size < 4 * np.pi) & (spread > TURN))
        spread, last_digit = jnp.stack(spreads).max(), jnp.finfo(x.dtype).eps * jnp.stack(sizes).max()
        is_coarse = (turns | (spread > EQUAL * last_digit)) & (spread < DISTINCT * last_digit)
        return is_coarse & (system.reducible > self.tolerance + MOST_LOST)

    def needs_one_last_step(
        self, x: Vector, system: System, gauss_newton: Vector, progress: Progress, promise: Array
    ) -> Array:
        rate = jnp.maximum(system.reducible * system.residual_norm / promise, LEAST_CREDIBLE_RATE)
        # The cost is not evaluated again, and misses the square of this.
        unseen = jnp.maximum(10 * jnp.finfo(x.dtype).eps ** 0.5, jnp.minimum(10 * self.tolerance, 1e-5))
        limit = jnp.minimum(self.tolerance / rate, unseen)
        is_whole = system.stiff.lost_in_links == 0 if isinstance(system, GraphSystem) else True
        return (system.reducible <= limit) & (rate < 0.5) & system.is_solved & is_whole

    def _loosened(self, factor: float) -> Array:
        return jnp.maximum(self.tolerance, jnp.minimum(factor * self.tolerance, 1e-3))

    def _noise(self, x: Vector, system: System) -> tuple[Array, Array]:
        """`rounding` without the excess of stiff variables, and how many times stiff links would raise it.

        The rounding error of one tight prior would pass for the noise of the whole graph.
        """
        effects = jnp.abs(x) * system.sensitivity()
        chosen = self._sample(len(x))
        unheld = jnp.where(self.has_prior[chosen], 0, effects[chosen])
        sample = jnp.where(jnp.any(unheld > 0), unheld, effects[chosen])
        ordinary = jnp.minimum(effects, STIFF * _positive_median(sample))
        plain, linked = (
            1 + 3 * safe_length(own) for own in (ordinary, jnp.where(self.has_prior, ordinary, effects))
        )
        return jnp.minimum(jnp.finfo(x.dtype).eps * plain, rounding(x, system)), linked / plain

    def _sample(self, size: int) -> Any:
        # Sorting all the coordinates would take longer than a step.
        return slice(None) if size <= SAMPLE_SIZE else spread_over(size)


def spread_over(size: int) -> np.ndarray:
    """A sample of the numbers below `size`. The golden ratio falls in with no block size."""
    return (np.arange(SAMPLE_SIZE) * (5**0.5 - 1) / 2 % 1 * size).astype(np.int32)


def default_tolerance(dtype: jnp.dtype) -> float:
    """The part of the residual's norm that a further step may still remove."""
    return 1e-8 if jnp.finfo(dtype).bits > 32 else 1e-4


def _positive_median(sample: Array) -> Array:
    """By counting, which for so few numbers is quicker than sorting."""
    above = einsum("ij,j->i", (sample[None] > sample[:, None]).astype(sample.dtype), jnp.ones_like(sample))
    return jnp.min(jnp.where(2 * above <= jnp.sum(sample > 0, dtype=sample.dtype), sample, jnp.inf))


def _attainable(x: Vector, system: System, step: Vector) -> Array:
    """`system.reducible`, less what it owes to moves that are lost in the rounding of x."""
    shares = jnp.abs(system.gradient(system.column_norms) * step * system.sensitivity())
    is_lost = jnp.abs(step) <= 4 * jnp.finfo(x.dtype).eps * jnp.abs(x)
    return jnp.minimum(system.reducible, jnp.sqrt(jnp.sum(jnp.where(is_lost, 0, shares))))
