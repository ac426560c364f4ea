"""Normal observations whose mean is linear in the inputs."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.arguments import as_float, expect_shape, reshaped
from jaxinf._core.maths import divide_or_zero, einsum
from jaxinf._core.members import rarely
from jaxinf._core.records import record
from jaxinf._core.status import Check, Status
from jaxinf.emissions.base import Evidence
from jaxinf.emissions.gaussians import held_back
from jaxinf.emissions.multivariate_normal import MultivariateNormal, conditioned, is_partial, whitening
from jaxinf.emissions.regression import Regression
from jaxinf.emissions.rules import Fitted, Rules
from jaxinf.emissions.weighted_moments import quick_moments, some_rows
from jaxinf.learning.gaussian_step import fitted_gaussian
from jaxinf.learning.moments import Moments, moments_of
from jaxinf.learning.names import named_leaves
from jaxinf.learning.patterns import Kind, Pattern, Patterns
from jaxinf.learning.priors import InverseWishart, NormalInverseWishart, Prior
from jaxinf.learning.regression import side_by_side
from jaxinf.linear.compensated import excess

# Up to here a product of single columns is written out, so that it needs no table of them.
_MOST_FUSED_COLUMNS = 8


@record
class LinearRegression(Regression):
    """In state k the observation is `weights[k] @ u + biases[k] + N(0, covs[k])`, for the step's inputs u.

    Args:
        weights: shape (states, coordinates, inputs).
        biases: shape (states, coordinates). None leaves them out, also from a fit.
        covs: positive definite, of shape (states, coordinates, coordinates).

    Axes of length one may be left out. A step with gaps has the exact density of what it does hold.
    """

    weights: Any
    biases: Any
    covs: Any

    def as_arrays(self, dtype: np.dtype) -> "LinearRegression":
        covs = as_covs(self.covs, "emission.covs", dtype)
        shape, because = covs.shape[:2], f"emission.covs has shape {covs.shape}"
        weights, biases = as_matrices(self.weights, "emission.weights", covs, because), self.biases
        if biases is not None:
            biases = reshaped(as_float(biases, "emission.biases", dtype), "emission.biases", shape, because)
        return LinearRegression(weights, biases, covs)

    def coordinates(self, states: int) -> int:
        because = f"the model has {states} states"
        expect_shape(self.covs, "emission.covs", (states, *self.covs.shape[1:]), because)
        return self.covs.shape[1]

    def parameter_checks(self) -> list[Check]:
        return regression_checks({f"emission.{name}": leaf for name, leaf in named_leaves(self).items()})

    def observation_checks(self, observations: Array) -> list[Check]:
        return _noise(self.covs).observation_checks(self.parted(observations)[0])

    def matrix(self) -> Float[Array, "state size regressor"]:
        """What multiplies the inputs and then, if there are biases, a one."""
        if self.biases is None:
            return self.weights
        return jnp.concatenate([self.weights, self.biases[..., None]], 2)

    def offsets(self, origin: Float[Array, " column"]) -> Float[Array, "state size"]:
        """The biases of the same regressions for rows that are measured from this one."""
        level, inputs = jnp.split(origin, [self.covs.shape[1]])
        return jax.vmap(excess, (0, None, None))(self.matrix(), self._with_one(inputs, 1), level)

    def _with_one(self, inputs: Array, value: int) -> Array:
        """The regressors, with this value for the one that the biases multiply."""
        widths = [(0, 0)] * (inputs.ndim - 1) + [(0, int(self.biases is not None))]
        return jnp.pad(inputs, widths, constant_values=value)

    def _to_residuals(self) -> Float[Array, "state size column"]:
        identity = jnp.broadcast_to(jnp.eye(self.covs.shape[1], dtype=self.covs.dtype), self.covs.shape)
        return jnp.concatenate([identity, -self.weights], 2)

    def _residuals(self, rows: Array, origin: Array) -> Float[Array, "state time size"]:
        """They are NaN in the gaps."""
        missing = jnp.isnan(rows)
        residuals = einsum("tc,kdc->ktd", jnp.where(missing, 0, rows - origin[None]), self._to_residuals())
        return jnp.where(self.parted(missing)[0][None], jnp.nan, residuals - self.offsets(origin)[:, None])

    def _has_partial_gaps(self, rows: Array) -> Array:
        return is_partial(jnp.isnan(self.parted(rows)[0])).any()

    def evidence(self, observations: Array) -> Evidence:
        origin, missing = origin_of(observations), jnp.isnan(observations)
        log = self.log_densities([jnp.where(missing, 0, observations - origin[None]).T], origin)
        log = jnp.where(missing[:, :1], 0, log)
        return self.with_partial_steps(log, self.parted(missing)[0], lambda: observations)

    def log_densities(
        self, blocks: list[Float[Array, "_ time"]], origin: Float[Array, " column"]
    ) -> Float[Array, "time state"]:
        """Of rows without gaps, measured from `origin` and given as blocks of columns."""
        size, (whiten, peaks) = self.covs.shape[1], whitening(self.covs)
        matrix = lax.collapse(einsum("kij,kjc->ikc", whiten, self._to_residuals()), 0, 2)
        offsets = einsum("kij,kj->ik", whiten, self.offsets(origin))
        if len(blocks) == len(origin) <= _MOST_FUSED_COLUMNS:
            products = reduce(jnp.add, (matrix[:, i, None] * column for i, column in enumerate(blocks)))
        else:
            # One product serves all states and coordinates.
            products = einsum("nc,ct->nt", matrix, jnp.concatenate(blocks))
        distances = reduce(jnp.add, (z * z for z in jnp.split(products - offsets.reshape(-1, 1), size)))
        return (peaks[:, None] - distances / 2).T

    def with_partial_steps(self, log: Array, missing: Array, rows: Callable[[], Array]) -> Evidence:
        """The log-densities, mended where some coordinates are `missing`. Only then are the `rows` built."""
        if self.covs.shape[1] == 1:
            return Evidence(log)

        def of_state(cov: Array, residuals: Array) -> Array:
            return _noise(cov[None]).with_gaps(residuals, jnp.zeros_like(residuals[:, :1]))[:, 0]

        def with_gaps() -> Array:
            table = rows()
            own = jax.vmap(of_state, out_axes=1)(self.covs, self._residuals(table, origin_of(table)))
            return jnp.where(is_partial(missing)[:, None], own, log)

        return Evidence(rarely(is_partial(missing).any(), with_gaps, log))

    def moments_at(self, inputs: Array) -> tuple[Array, Array]:
        means = (self.weights * inputs[None, None]).sum(2)
        return means if self.biases is None else means + self.biases, self.covs

    def drawn(self, key: Array, states: Array, inputs: Array) -> Array:
        means = jax.vmap(lambda state, u: self.moments_at(u)[0][state])(states, inputs)
        return means + self.noise(key, states)

    def noise(self, key: Array, states: Array) -> Array:
        """One residual for each of `states`."""
        return _noise(self.covs).sample(key, states)

    def patterns(self) -> Patterns:
        return regression_patterns(named_leaves(self))

    def prior_kinds(self) -> Mapping[str, type[Prior]]:
        return {"": NormalInverseWishart, "covs": InverseWishart}

    def described(self, name: str) -> Any:
        return self.covs if name else (self.matrix(), self.covs)

    def shaped_prior(self, name: str, prior: Prior, label: str) -> Prior:
        return prior.shaped((self.covs if name else self.matrix()).shape, self.covs.dtype, label)

    def statistics(self, observations: Array, weights: Array, rules: Rules) -> Moments:
        """The moments of the regressors and the residuals."""
        size, count = self.matrix().shape[1:]
        weights = jnp.where(jnp.isnan(self.parted(observations)[0]).all(1, keepdims=True), 0, weights)
        centre, (weight, mean, scatter), is_precise = quick_moments(observations, weights)
        chosen = self._with_one(jnp.eye(len(centre), dtype=centre.dtype)[:, size:], 0).T
        maps = jnp.concatenate([jnp.tile(chosen[None], (len(weight), 1, 1)), self._to_residuals()], 1)
        shifts = jnp.tile(self._with_one(centre[None, size:], 1), (len(weight), 1))
        mean = einsum("kic,kc->ki", maps, mean) + jnp.concatenate([shifts, -self.offsets(centre)], 1)
        quick = Moments(weight, mean, einsum("kia,kab,kjb->kij", maps, scatter, maps))
        has_gaps = self._has_partial_gaps(observations)

        def of_state(own: tuple[Array, Array, Array]) -> Moments:
            residuals, shares, cov = own

            def completed() -> tuple[Array, Array]:
                given = conditioned(jnp.zeros_like(cov[:1]), cov[None], residuals.T)
                return given.values[0].T, einsum("ijt,t->ij", given.covs[0], shares)

            whole = residuals, jnp.zeros_like(cov)
            residuals, spread = rarely(has_gaps, completed, whole) if size > 1 else whole
            regressors = self._with_one(self.parted(observations)[1], 1)
            moments = moments_of(jnp.concatenate([regressors, residuals], 1), shares)
            return moments._replace(scatter=moments.scatter + jnp.pad(spread, (count, 0)))

        def state_by_state() -> Moments:
            residuals = self._residuals(observations, origin_of(observations))
            return lax.map(of_state, (residuals, weights.T, self.covs))

        return rarely(has_gaps | ~is_precise, state_by_state, quick)

    def fitted(self, statistics: Moments, rules: Rules) -> Fitted:
        (states, size, inputs), matrix, of_covs = self.weights.shape, self.matrix(), rules.patterns["covs"]
        blocks = [rules.patterns[name] for name in ("weights", "biases") if name in rules.patterns]
        limits, count = jnp.finfo(matrix.dtype), matrix.shape[2]
        # What a long step leaves of the residuals is known only to the rounding error of what they were.
        doubt = np.diag(np.repeat([0, 16 * limits.eps], [count, size])).astype(matrix.dtype)
        moments = statistics._replace(scatter=statistics.scatter * (1 + doubt[None]))
        patterns, prior = (
            (side_by_side(blocks, states, size), of_covs),
            next(iter(rules.priors.values()), None),
        )
        matrix, covs = fitted_gaussian(moments, (matrix, self.covs), patterns, prior)

        spread = divide_or_zero(jnp.diagonal(moments.scatter, axis1=1, axis2=2), moments.weight[:, None])
        sizes = (abs(matrix) * (abs(moments.mean) + jnp.sqrt(spread))[:, None, :count]).sum(2)
        least = jnp.maximum(limits.eps * sizes, 4 * np.sqrt(limits.tiny))
        covs, collapsed = held_back(covs, self.covs, least, of_covs)
        biases = None if self.biases is None else matrix[..., inputs]
        return Fitted(LinearRegression(matrix[..., :inputs], biases, covs), {}, collapsed)


def as_covs(value: Any, name: str, dtype: np.dtype) -> Float[Array, "state size size"]:
    """A covariance for each state, which for scalars may be a vector."""
    covs = as_float(value, name, dtype)
    if (covs.ndim == 2 and covs.shape[1] == 1) or covs.ndim == 1:
        covs = covs.reshape(-1, 1, 1)
    if covs.ndim != 3 or covs.shape[1] != covs.shape[2] or not covs.size:
        raise ValueError(
            f"{name} has shape {covs.shape}: expected (states, coordinates, coordinates), or (states,) for"
            f' scalars. A fit shares one among the states with tied={{"{name}": "states"}}'
        )
    return covs


def as_matrices(value: Any, name: str, covs: Array, because: str) -> Float[Array, "state size input"]:
    """For each state, a matrix that multiplies any number of inputs."""
    matrices = as_float(value, name, covs.dtype)
    return reshaped(matrices, name, (*covs.shape[:2], max(matrices.size // covs[..., 0].size, 1)), because)  # type: ignore[no-any-return]


def regression_checks(fields: Mapping[str, Array]) -> list[Check]:
    """The conditions on arrays by name: covariances if that ends in "covs", and otherwise real."""
    status, found = Status.INVALID_EMISSION, []
    for name, value in fields.items():
        if name.endswith("covs"):
            definite = _noise(value).parameter_checks()[1]
            found.append(definite._replace(message=definite.message.replace("emission.covs", name)))
        else:
            found.append(Check(jnp.isfinite(value), status, f"{name} holds a NaN or infinite value"))
    return found


def regression_patterns(fields: Mapping[str, Array]) -> Patterns:
    """Every entry of such arrays is learnt."""
    return Patterns(
        {n: Pattern.free(Kind.COVARIANCE if n == "covs" else Kind.REAL, x.shape) for n, x in fields.items()}
    )


def origin_of(rows: Array) -> Float[Array, " column"]:
    """The point of the rows' range that is nearest zero. From there, no value is larger than it was."""

    def nearest() -> Array:
        lowest, highest = jnp.nanmin(rows, 0), jnp.nanmax(rows, 0)
        return jnp.where(lowest <= highest, jnp.clip(0, lowest, highest), 0)

    rows = lax.stop_gradient(rows)
    has_both_signs = (some_rows(rows) <= 0).any(0) & (some_rows(rows) >= 0).any(0)
    return rarely(~has_both_signs.all(), nearest, jnp.zeros_like(rows[0]))


def _noise(covs: Array) -> MultivariateNormal:
    return MultivariateNormal(jnp.zeros(covs.shape[:2], covs.dtype), covs)
