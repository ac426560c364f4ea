"""The curvature at a point, from differences of gradients. It gives steps their units, and judges the end.

Second derivatives would cost a second, far longer compilation. These probes reuse the gradient of the loop.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core import lapack
from jaxinf._core.maths import divide_or_zero, matmul

MOST_ATTEMPTS = 7
# With too many coordinates to probe each, this many random directions give their scales.
RANDOM_PROBES = 8


class Point(NamedTuple):
    """The objective and its gradient, one step from the centre."""

    step: Array
    value: Array
    gradient: Array

    @property
    def is_finite(self) -> Array:
        """Whether the objective is defined and has a slope here."""
        return jnp.isfinite(self.value) & jnp.isfinite(self.gradient).all()


class Survey(NamedTuple):
    """The probes so far."""

    direction: Array
    attempts: Array  # at finding the length of this probe
    lengths: Array
    overshot: Array  # whether this probe has been too long
    deaf: Array  # the coordinates on which the objective does not depend, though their gradient is not zero
    changes: Array  # of the gradient, in each probe
    noise: Array  # of the objective, as a share of its size


class Shape(NamedTuple):
    """What a survey found."""

    basis: Array  # columns along which the curvature is one, or the diagonal of such a matrix
    units: Array  # for each coordinate, the step that alone changes the objective by about one; or zero
    promise: Array  # the gain of a Newton step
    escape: Array  # a direction in which the objective rises although its slope hardly shows it; or zero


class Surveyor:
    """Probes one direction after another. `size` is the magnitude of the objective's terms, added up."""

    def __init__(self, is_root: np.ndarray, dtype: np.dtype, most_probes: int) -> None:
        self.is_root, self.dtype, self.eps = is_root, dtype, float(jnp.finfo(dtype).eps)
        self.is_full = len(is_root) <= most_probes
        self.count = len(is_root) if self.is_full else RANDOM_PROBES
        # A probe of this length, in units of one observation, balances rounding against the third derivative.
        self.length, self.latitude = self.eps ** (1 / 3) / 2, self.eps ** (-1 / 6)

    def _signs(self, survey: Survey) -> Array:
        key = jax.random.fold_in(jax.random.key(0), survey.direction + self.count * survey.attempts)
        return jax.random.rademacher(key, survey.lengths.shape, self.dtype)

    def _following(self, index: Array, free: Array) -> Array:
        indices = np.arange(self.count, dtype=np.int32)
        return jnp.where((indices > index) & (free if self.is_full else True), indices, self.count).min()

    def begin(self, centre: Array, free: Array, units: Array, size: Array) -> Survey:
        """A survey with no probe. `units` are those of the last, or zero."""
        # Without a unit the length is a guess, which the probe corrects.
        guess = jnp.where(units > 0, units * jnp.sqrt(size), jnp.where(centre == 0, 1, abs(centre)))
        lengths = self._exact(self.length * jnp.where(self.is_root, 1, guess), centre)
        zero, changes = jnp.int32(0), jnp.zeros((self.count, len(centre)), self.dtype)
        noise = jnp.full((), 2 * self.eps, self.dtype)
        first = self._following(zero - 1, free)
        return Survey(first, zero, lengths, jnp.bool(False), jnp.zeros_like(free), changes, noise)

    def _exact(self, lengths: Array, centre: Array) -> Array:
        """Lengths that adding to the centre does not round."""
        least = 4 * self.eps * abs(centre)
        return jnp.where(
            self.is_root, lengths, (centre + jnp.where(abs(lengths) < least, least, lengths)) - centre
        )

    def is_done(self, survey: Survey) -> Array:
        """Whether every direction has been probed."""
        return survey.direction >= self.count

    def probe(self, survey: Survey, free: Array) -> Array:
        """The step to try next."""
        if self.is_full:
            return jnp.where(np.arange(self.count, dtype=np.int32) == survey.direction, survey.lengths, 0)
        return jnp.where(free, self._signs(survey) * survey.lengths, 0)

    def record(
        self, survey: Survey, centre: Array, free: Array, here: Point, found: Point, size: Array
    ) -> Survey:
        """Take in a probe, and go on to the next unless this one was far too long or too short."""
        step, change, rise = found.step, found.gradient - here.gradient, found.value - here.value
        expected = (step * (here.gradient + found.gradient)).sum() / 2
        error, rounding = abs(rise - expected), 2 * self.eps * size
        vanished = ((step != 0) & (abs(found.gradient) < self.eps * abs(here.gradient))).any()
        is_silent = ((abs(expected) > 16 * rounding) | vanished) & (abs(rise) <= 2 * rounding)
        deaf = (step != 0) & ~self.is_root & is_silent & (survey.attempts > 0) & self.is_full

        response = jnp.maximum(abs(step * change), (step * here.gradient) ** 2 / size) / (
            size * self.length**2
        )
        adapts = (step != 0) & ~self.is_root & ~deaf & ((here.gradient != 0) | (found.gradient != 0))
        too_long = adapts & (response > self.latitude)
        too_short = adapts & (response < 1 / self.latitude) & ~survey.overshot
        factors = jnp.clip(response, self.eps, 1 / self.eps) ** -0.5
        # Coordinates that are probed together disturb one another's response, until all lengths are right.
        factors = jnp.where(
            too_long | too_short, factors, jnp.where(adapts & (not self.is_full), factors**0.5, 1)
        )
        # A probe that leaves the domain may stay within it on the other side.
        is_rough = ~found.is_finite | (
            (error > 32 * self.length * abs(step * change).sum() + 1e3 * rounding) & adapts.any()
        )
        shorter = jnp.where(self.is_root, -1 / 2, -1 / 64) if self.is_full else -1 / 16
        factors = jnp.where(is_rough & (step != 0) & ~too_long.any(), shorter, factors)
        may_retry = survey.attempts < (
            MOST_ATTEMPTS if self.is_full else jnp.where(survey.direction == 0, 2 * MOST_ATTEMPTS, 0)
        )
        again = (factors != 1).any() & may_retry

        row = (np.arange(self.count, dtype=np.int32) == survey.direction)[:, None]
        noise = jnp.where(again | is_rough | is_silent, 0, jnp.minimum(4 * error / size, self.eps**0.5))
        return Survey(
            jnp.where(again, survey.direction, self._following(survey.direction, free)),
            jnp.where(again, survey.attempts + 1, 0),
            jnp.where(again, self._exact(survey.lengths * factors, centre), survey.lengths),
            again & (survey.overshot | is_rough) & self.is_full,
            survey.deaf | deaf,
            jnp.where(row, jnp.where(found.is_finite, change, 0)[None], survey.changes),
            jnp.maximum(survey.noise, noise),
        )

    def blank(self) -> Shape:
        """A shape before any survey."""
        zeros = jnp.zeros(len(self.is_root), self.dtype)
        return Shape(jnp.diag(zeros) if self.is_full else zeros, zeros, zeros[0], zeros)

    def shape(self, survey: Survey, free: Array, gradient: Array, size: Array, tolerance: Array) -> Shape:
        """The result of a finished survey."""
        lengths, changes = survey.lengths, survey.changes
        own = -jnp.diagonal(changes) / lengths if self.is_full else abs(changes).mean(0) / abs(lengths)
        # Where the objective is straight, a step is bounded by its size, or by a root's growth.
        curvature = jnp.maximum(abs(own), jnp.where(self.is_root, abs(gradient), gradient**2 / size))
        resolved = size * (self.length / lengths) ** 2 / self.latitude
        is_measured = self.is_root | (curvature >= resolved)
        curvature = jnp.where(is_measured, curvature, resolved)
        # A root so small that it has nothing left to gain would magnify the rounding errors of the others.
        negligible = jnp.maximum(tolerance / (16 * len(free)), 1e4 * self.eps**2 * size)
        moves = free & ~survey.deaf & ~(self.is_root & (curvature < negligible))
        # Probes of a coordinate that hardly matters, such as an unvisited state's mean, can grow to infinity.
        moves &= curvature > 0
        units = jnp.where(moves, curvature**-0.5, 0)
        slopes = units * gradient

        # A small root has a small gradient wherever its maximum is. But the gradient's sign is reliable.
        is_small = free & self.is_root & (curvature < 1)
        rises = gradient > curvature / 16
        # The objective is odd in a pivot that has entries below it, and the rise may lie beyond zero.
        crosses = (gradient < 0) & (abs(own - abs(gradient)) < abs(gradient) / 4) & self.is_full
        escape = jnp.where(is_small & (rises | crosses), jnp.sign(gradient), 0)
        kept = jnp.where(is_measured, units, 0)
        if not self.is_full:
            return Shape(units, kept, (slopes**2).sum() / 2, escape)

        # Of the two measurements of an entry, that from the probe with the greater effect has less noise.
        weights = (lengths**2 * curvature)[:, None]
        hessian = -changes / lengths[:, None] * units[:, None] * units[None]
        hessian *= divide_or_zero(weights, weights + weights.T)
        hessian = jnp.where(
            moves[:, None] & moves[None], hessian + hessian.T, jnp.eye(len(free), dtype=self.dtype)
        )
        values, vectors = lapack.eigh(hessian)
        along = matmul(slopes, vectors)
        # Far from a maximum the damping keeps a step within the scale of one observation.
        damped = abs(values) + jnp.sqrt((slopes**2).sum() / size) + self.eps**0.5
        downhill = units * vectors[:, 0] * jnp.where(along[0] < 0, -1, 1).astype(self.dtype)
        is_saddle = values[0] < -16 * self.length
        escape = jnp.where(is_saddle & ~escape.any(), downhill, escape)
        return Shape(
            units[:, None] * vectors * damped[None] ** -0.5, kept, (along**2 / damped).sum() / 2, escape
        )
