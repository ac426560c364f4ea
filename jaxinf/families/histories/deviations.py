"""The autoregression of a series' deviations from the means of its regimes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxinf._core.loop import at, scan
from jaxinf._core.maths import divide_or_zero, einsum
from jaxinf.emissions import Normal
from jaxinf.emissions.normal import log_density
from jaxinf.emissions.rules import Rules, is_negligible
from jaxinf.families.histories.shift import digits
from jaxinf.learning.moments import Moments, moments_of
from jaxinf.learning.patterns import FIXED, Kind, Pattern, Patterns
from jaxinf.learning.regression import regression_step

# Twin regimes differ by less in their means (in noise deviations), coefficients and log-variances.
_TWIN_GAP = 0.1


class Windows(NamedTuple):
    """Each step's value and then its lags, nearest first. All are zero unless all are observed."""

    values: Float[Array, "time 1+lag"]
    is_whole: Bool[Array, " time"]


def windows_of(observations: Float[Array, "time 1"], order: int) -> Windows:
    """Those of one series."""
    padded, steps = jnp.pad(observations[:, 0], (order, 0), constant_values=jnp.nan), len(observations)
    values = jnp.stack([padded[order - lag : order - lag + steps] for lag in range(order + 1)], 1)
    is_whole = ~jnp.isnan(values).any(1)
    return Windows(jnp.where(is_whole[:, None], values, 0), is_whole)


class Autoregression(NamedTuple):
    """The parameters, with a first axis of regimes that has length one where they are shared."""

    means: Float[Array, " regime"]
    coefficients: Float[Array, "#regime lag"]
    variances: Float[Array, " #regime"]

    @property
    def order(self) -> int:
        return self.coefficients.shape[1]

    @property
    def _regimes(self) -> Int[np.ndarray, "history 1+lag"]:
        """The regimes of each history, in the order of a window."""
        return digits(len(self.means), self.order + 1)[:, ::-1]

    def _by_regime(self) -> tuple[Float[Array, "regime lag"], Float[Array, " regime"]]:
        coefficients = jnp.broadcast_to(self.coefficients, (len(self.means), self.order))
        return coefficients, jnp.broadcast_to(self.variances, self.means.shape)

    def has_twins(self) -> Array:
        """Whether two regimes are nearly the same."""
        coefficients, variances = self._by_regime()
        levels = (self.means - self.means[0]) / jnp.sqrt(variances.max())
        traits = jnp.column_stack([levels, coefficients, jnp.log(variances)])
        return (abs(traits[:, None] - traits[None]) < _TWIN_GAP).all(2).sum() > len(traits)

    def _by_history(self) -> tuple[Float[Array, "history lag"], Float[Array, " history"]]:
        coefficients, variances = self._by_regime()
        repeats = len(self.means) ** self.order
        return jnp.tile(coefficients, (repeats, 1)), jnp.tile(variances, repeats)

    def _deviations(self, windows: Windows) -> list[Float[Array, "time history"]]:
        # Each mean comes off its own value first, so that a series far from the origin keeps its digits.
        levels = self.means[self._regimes.T]
        return [windows.values[:, lag, None] - levels[lag][None] for lag in range(self.order + 1)]

    def _residuals(self, windows: Windows) -> Float[Array, "time history"]:
        (now, *earlier), coefficients = self._deviations(windows), self._by_history()[0]
        return now - sum(coefficients[None, :, lag] * one for lag, one in enumerate(earlier))

    def log_likelihoods(self, windows: Windows) -> Float[Array, "time history"]:
        """Zero at a step that is conditioned on."""
        variances = self._by_history()[1][None]
        skipped = ~windows.is_whole[:, None]
        return log_density(self._residuals(windows), skipped, jnp.zeros_like(variances), variances)

    def sample(self, key: Array, regimes: Array) -> Array:
        """A series whose deviations before the first step are zero."""

        def step(coefficients: Array, lags: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            deviation = (at(coefficients, row[0]) * lags).sum() + row[1]
            return jnp.concatenate([deviation[None], lags[:-1]]), deviation

        coefficients, variances = self._by_regime()
        noise = jnp.sqrt(variances)[regimes] * jax.random.normal(key, regimes.shape, variances.dtype)
        deviations = scan(step, coefficients, jnp.zeros_like(coefficients[0]), (regimes, noise))[1]
        return self.means[regimes] + deviations  # type: ignore[no-any-return]

    def forecast(
        self, observations: Array, origin: Array, probs: Float[Array, " history"], matrices: Array
    ) -> tuple[Float[Array, " time"], Float[Array, " time"]]:
        """The mean and variance of each step after `origin`, whose history has these probabilities.

        `matrices[t]` leads into step t. Each regime carries the second moments of (1, deviations − centre),
        and the centre follows the mean so that nothing cancels.
        """
        (coefficients, variances), order, count = self._by_regime(), self.order, len(self.means)
        padded = jnp.pad(observations[:, 0], (order, 0), constant_values=jnp.nan)
        latest = lax.dynamic_slice_in_dim(padded, origin + 1, order)[::-1]
        lags = jnp.where(jnp.isnan(latest), 0, latest)[None] - self.means[self._regimes[:, :-1]]
        centre = einsum("h,hi->i", probs, lags)
        rows = jnp.pad(lags - centre[None], [(0, 0), (1, 0)], constant_values=1).reshape(-1, count, order + 1)
        squares = einsum("hk,hki,hkj->kij", probs.reshape(-1, count), rows, rows)
        shift = np.eye(order + 1, k=-1, dtype=probs.dtype)
        shift[0, 0] = 1

        def advance(state: tuple[Array, Array], matrix: Array) -> tuple[tuple[Array, Array], Array]:
            centre, squares = state[0], einsum("jk,jab->kab", matrix, state[1])
            shares, drifts = squares[:, 0, 0], einsum("ki,i->k", coefficients, centre)
            drift = (shares * drifts).sum()
            maps = (
                jnp.tile(shift, (count, 1, 1)).at[:, 1, 0].set(drifts - drift).at[:, 1, 1:].set(coefficients)
            )
            squares = einsum("kia,kab,kjb->kij", maps, squares, maps).at[:, 1, 1].add(shares * variances)
            levels = self.means - self.means[0]
            mean = (shares * levels + squares[:, 0, 1]).sum()
            gaps = levels - mean
            variance = (squares[:, 1, 1] + gaps * (2 * squares[:, 0, 1] + shares * gaps)).sum()
            moments = jnp.stack([self.means[0] + (drift + mean), variance])
            return (jnp.concatenate([drift[None], centre[:-1]]), squares), moments

        def step(state: tuple[Array, Array], row: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
            return lax.cond(
                row[0] > origin, advance, lambda same, _: (same, jnp.zeros(2, probs.dtype)), state, row[1]
            )  # type: ignore[no-any-return]

        moments = lax.scan(step, (centre, squares), (jnp.arange(len(matrices), dtype=jnp.int32), matrices))[1]
        return moments[:, 0], moments[:, 1]

    def fitted(
        self, windows: Windows, weights: Float[Array, "row history"], rules: Rules
    ) -> tuple["Autoregression", Array, Array]:
        """The best means, then coefficients, then variances; and the unvisited and collapsed regimes."""
        count = len(self.means)
        weights = jnp.where(windows.is_whole[:, None], weights, 0)
        members = self._regimes[:, :, None] == np.arange(count)
        totals = einsum("t,th->h", jnp.ones_like(weights[:, 0]), weights)
        unvisited = is_negligible(einsum("h,hk->k", totals, members.any(1).astype(totals.dtype)))
        is_used = ~(members.any(1) & unvisited[None]).any(1)
        is_used &= jnp.tile(~is_negligible(totals.reshape(-1, count).sum(0)), count**self.order)
        weights, totals = jnp.where(is_used[None], weights, 0), jnp.where(is_used, totals, 0)

        fitted = self._with_best_means(windows, weights, totals, rules.patterns["means"])
        fitted, residuals = fitted._with_best_coefficients(windows, weights, rules.patterns["coefficients"])
        variances, collapsed = fitted._best_variances(residuals, rules)
        return fitted._replace(variances=variances), unvisited, jnp.broadcast_to(collapsed, count)

    def _with_best_means(
        self, windows: Windows, weights: Array, totals: Array, pattern: Pattern
    ) -> "Autoregression":
        """A residual is linear in the means, with slopes that depend on the history alone."""
        coefficients, variances = self._by_history()
        members = (self._regimes[:, :, None] == np.arange(len(self.means))).astype(totals.dtype)
        slopes = members[:, 0] - einsum("hi,hik->hk", coefficients, members[:, 1:])
        sums = einsum("t,th->h", jnp.ones_like(weights[:, 0]), weights * self._residuals(windows))
        rows = jnp.concatenate([slopes, divide_or_zero(sums, totals)[:, None]], 1)
        moments = jax.vmap(moments_of)(rows[None], (totals * (variances.min() / variances))[None])
        change = regression_step(moments, jnp.ones((1, 1, 1), totals.dtype), _as_rows(pattern, 1))[0]
        return self._replace(means=self.means + change[0, 0])

    def _with_best_coefficients(
        self, windows: Windows, weights: Array, pattern: Pattern
    ) -> tuple["Autoregression", Moments]:
        """Also the moments of each regime's residuals."""
        count = len(self.means)
        rows = jnp.stack([*self._deviations(windows)[1:], self._residuals(windows)], 2)
        moments = jax.vmap(moments_of, 1)(rows.reshape(-1, count, self.order + 1), weights.reshape(-1, count))
        variances = self._by_regime()[1][:, None, None]
        change, left = regression_step(moments, variances, _as_rows(pattern, count))
        return self._replace(coefficients=self.coefficients + change[: len(self.coefficients), 0]), left

    def _best_variances(self, residuals: Moments, rules: Rules) -> tuple[Array, Array]:
        """Those of a `Normal` whose means are known, since it takes priors and notices a collapse."""
        count = len(self.variances)
        weight, squares = (each.reshape(count, -1).sum(1) for each in (residuals.weight, residuals.squares()))
        levels = abs(self.means).reshape(count, -1).max(1)
        patterns = Patterns(
            means=Pattern(Kind.REAL, np.full(count, FIXED)), variances=rules.patterns["variances"]
        )
        normal, _, collapsed = Normal(levels, self.variances).fitted(
            Moments(weight, levels[:, None], squares[:, None, None]), rules._replace(patterns=patterns)
        )
        return normal.variances, jnp.asarray(collapsed)


def _as_rows(pattern: Pattern, count: int) -> Pattern:
    """The pattern of so many regressions with one output. If it has one row, they share that row."""
    size = pattern.labels.shape[-1]
    parts = (
        np.broadcast_to(part.reshape(-1, 1, size), (count, 1, size))
        for part in (pattern.labels, pattern.scales)
    )
    return Pattern(Kind.REAL, *parts)
