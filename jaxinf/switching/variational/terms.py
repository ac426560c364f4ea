"""Each regime's log-densities at each step, as quadratics in the states.

Averaged log-densities need one support. So regimes may be singular, but only in the same directions, and
along those they must agree. Elimination in the order of the coordinates then finds the same pivots in all.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.loop import at, put
from jaxinf._core.maths import divide_or_zero, sqrt_or_zero
from jaxinf._core.status import Check, Status
from jaxinf.gaussian import LinearGaussian
from jaxinf.kalman import LinearGaussianSSM
from jaxinf.kalman.model import is_varying, up_to_last
from jaxinf.linalg.matrix import diagonal, outer, product, symmetric_part

# A variance that the earlier coordinates leave counts if it is this many times its own rounding error.
_ROUNDING_MARGIN = 16


class Pivots(NamedTuple):
    """A matrix as `lower` diag(`variances`) `lower`ᵀ, with zero columns where a variance is zero."""

    lower: Float[Array, "*batch size size"]
    decorrelate: Float[Array, "*batch size size"]  # unit lower triangular
    variances: Float[Array, "*batch size"]


class Term(NamedTuple):
    """Gaussians with the means `rows` @ [x, 1]. The first move is the start, and ignores x."""

    rows: Float[Array, "time regime size state+1"]
    noise: Pivots

    @property
    def whiten(self) -> Float[Array, "time regime size size"]:
        """It has rows of zeros for what has no noise."""
        return divide_or_zero(1, sqrt_or_zero(self.noise.variances))[..., None] * self.noise.decorrelate

    @property
    def peaks(self) -> Float[Array, "time regime"]:
        """The log-densities at the means."""
        variances = self.noise.variances
        return -jnp.log(jnp.where(variances > 0, 2 * np.pi * variances, 1)).sum(-1) / 2


class Terms(NamedTuple):
    """The moves into each step, and the emissions less the observations."""

    moves: Term
    emissions: Term
    observed: Array  # (time, observed)

    @property
    def within(self) -> Array:
        """For each step, whether it comes before the padding."""
        return up_to_last(self.observed)


def each(function: Any) -> Any:
    """The function for each step and regime."""
    return jax.vmap(jax.vmap(function))


def eliminated(matrix: Float[Array, "size size"], margin: int = _ROUNDING_MARGIN) -> Pivots:
    """The pivots of a positive semidefinite matrix, in the order of its coordinates."""
    size, deviations = len(matrix), sqrt_or_zero(diagonal(lax.stop_gradient(matrix)))
    level, places = margin * jnp.finfo(matrix.dtype).eps, np.arange(size, dtype=np.int32)

    def eliminate(j: Array, partial: tuple[Array, Pivots]) -> tuple[Array, Pivots]:
        rest, (columns, decorrelate, variances) = partial
        row, recipe = jnp.where(places >= j, at(rest, j), 0), at(decorrelate, j)
        row = jnp.where(at(row, j) > level * (abs(recipe) * deviations).sum() ** 2, row, 0)
        column = divide_or_zero(row, at(row, j))
        decorrelate -= outer(jnp.where(places > j, column, 0), recipe)
        found = Pivots(put(columns, j, column), decorrelate, put(variances, j, at(row, j)))
        return rest - outer(column, row), found

    empty = Pivots(jnp.zeros_like(matrix), jnp.eye(size, dtype=matrix.dtype), jnp.zeros_like(deviations))
    found = lax.fori_loop(0, size, eliminate, (symmetric_part(matrix), empty))[1]
    return found._replace(lower=found.lower.T)


def by_step(parameter: Any, steps: int) -> Array:
    """A parameter with an axis of time."""
    if is_varying(parameter):
        return parameter.values  # type: ignore[no-any-return]
    return jnp.broadcast_to(parameter, (steps, *parameter.shape))


def rows_of(part: LinearGaussian, inputs: Array | None, steps: int) -> Array:
    """The matrix of each step and regime, with the bias and the effect of the inputs as a last column."""
    matrix = by_step(part.matrix, steps)
    offset = jnp.zeros_like(matrix[..., 0]) if part.bias is None else by_step(part.bias, steps)
    if part.input_matrix is not None and inputs is not None:
        offset += (by_step(part.input_matrix, steps) * inputs[:, None, None]).sum(-1)
    return jnp.concatenate([matrix, offset[..., None]], -1)


@jax.jit
def terms_of(regimes: LinearGaussianSSM, observations: Array, inputs: Array | None) -> Terms:
    """The terms of regimes that each have every parameter, and a Gaussian start."""
    steps, observed, (start, move, sensor) = (
        len(observations),
        ~jnp.isnan(observations),
        vars(regimes).values(),
    )
    first = jnp.concatenate([jnp.zeros_like(start.cov), start.mean[..., None]], -1)
    rows = jnp.concatenate([first[None], rows_of(move, None if inputs is None else inputs[1:], steps - 1)])
    noise = each(eliminated)(jnp.concatenate([start.cov[None], by_step(move.cov, 1)]))
    if not is_varying(move.cov):
        noise = jax.tree.map(lambda leaf: jnp.concatenate([leaf[:1], by_step(leaf[1], steps - 1)]), noise)

    seen = observed[:, None, :, None]
    residuals = rows_of(sensor, inputs, steps).at[..., -1].add(-jnp.where(observed, observations, 0)[:, None])
    covs = jnp.where(seen & seen.mT, by_step(sensor.cov, steps), 0)
    return Terms(Term(rows, noise), Term(jnp.where(seen, residuals, 0), each(eliminated)(covs)), observed)


def support_checks(terms: Terms) -> list[Check]:
    """The conditions under which the regimes have one support."""
    moves, emissions = (_agree(term) | ~terms.within for term in terms[:2])
    return [
        Check(
            holds.all(),
            Status.DISJOINT_REGIMES,
            f"regimes.{name}.cov is singular, and the regimes differ in a direction without noise, so"
            " MeanField cannot weigh them against each other: use GPB2, or Gradient for a fit",
        )
        for name, holds in (("initial", moves[0]), ("transition", moves[1:]), ("emission", emissions))
    ]


def _agree(term: Term) -> Array:
    rows, (lower, decorrelate, variances) = term
    exact, level = variances == 0, float(jnp.finfo(rows.dtype).eps) ** (2 / 3)
    # The first regime's exact combinations must see neither noise nor another mean in any regime.
    combinations = jnp.broadcast_to(jnp.where(exact[:, :1, :, None], decorrelate[:, :1], 0), lower.shape)
    deviations = jnp.broadcast_to(
        sqrt_or_zero((lower**2 * variances[:, :, None]).sum(-1, keepdims=True)), lower.shape
    )
    changes = jnp.concatenate([rows - rows[:, :1], lower * sqrt_or_zero(variances)[:, :, None]], -1)
    sizes = jnp.concatenate([abs(rows) + abs(rows[:, :1]), deviations], -1)
    differs = abs(each(product)(combinations, changes)) > level * each(product)(abs(combinations), sizes)
    return ~(differs.any((1, 2, 3)) | (exact != exact[:, :1]).any((1, 2)))
