"""The information filter, in square-root form.

All sensors of a step add up to one information matrix and vector. QR gives their root, which reads as at most
n sensors with unit noise, so the recursion never meets the others (Jungbacker and Koopman, 2015, call this
collapsing). It predicts with factors of covariances, so F and Q may be singular.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core import lapack
from jaxinf._core.algorithm import Algorithm
from jaxinf._core.maths import einsum
from jaxinf._core.members import in_any_member, rarely
from jaxinf._core.records import record
from jaxinf._core.status import Check, Status, first_failure
from jaxinf.gaussian import LinearGaussian, TimeVarying
from jaxinf.kalman.calls import call, posed
from jaxinf.kalman.inference import GaussianFiltered
from jaxinf.kalman.model import (
    LinearGaussianSSM,
    Moment,
    Problem,
    data_checks,
    in_force,
    is_varying,
    mean_given,
    split_by_time,
)
from jaxinf.kalman.stepwise.joint import Look
from jaxinf.kalman.stepwise.means import answered
from jaxinf.kalman.stepwise.revision import revise
from jaxinf.kalman.stepwise.series import Reading, Series, View, follow, series_of
from jaxinf.kalman.stepwise.spread import Noise
from jaxinf.kalman.stepwise.twin import with_twin
from jaxinf.linalg.factor import Factor, factorize, is_symmetric
from jaxinf.linalg.matrix import diagonal, identity_like, symmetric_part


@record
class InformationFilter(Algorithm):
    """As the `method` of `filter`: add up the sensors' information first, which pays if there are many.

    It needs finite information, so an exact sensor or state gives the status `INFINITE_INFORMATION`.
    """

    def filter(
        self, model: Any, observations: Any, *, inputs: Any = None, mask: Any = None
    ) -> "InformationFiltered":
        """See `jaxinf.filter`."""
        if not isinstance(model, LinearGaussianSSM):
            raise ValueError(f"method is InformationFilter(), which is not for a {type(model).__name__}")
        return call(_filter, model, observations, inputs, mask)


@record
class InformationFiltered(GaussianFiltered):
    """The fields of `GaussianFiltered`, with cov⁻¹ and cov⁻¹ mean. Both are zero in diffuse directions."""

    information_matrix: Float[Array, "time state state"]
    information_vector: Float[Array, "time state"]


class _Collapsed(NamedTuple):
    """Sensors with unit noise that say the same of the state as the real ones."""

    matrix: Array
    observations: Array
    log_density: Array  # of what they leave out, which does not depend on the state
    noisy: Array  # whether the real ones' covariance was positive definite


def _both_forms(view: View) -> tuple[Array, Array, Array]:
    """The covariance, its inverse and whether there is one. The inverse is the precision of an exact look."""
    identity = identity_like(view.after.slack)
    look = Look(identity, Noise.none(len(identity), identity.dtype), jnp.ones(len(identity), bool))
    revision = revise(view.after, None, look, view.sharpness)[1]
    assert revision is not None
    information = Factor(revision.update.decorrelate.T, revision.update.precisions).cov()
    return view.after.cov(), information, ~revision.determined.any()


_BOTH_FORMS = Reading(_both_forms, lambda means, _: means.state)


@jax.jit
def _filter(*arguments: Any) -> InformationFiltered:
    def compute(differentiable: bool, problem: Problem) -> tuple[Any, Array]:
        # A root of singular information has no derivative, so derivatives take the sensors as they are.
        series, status, left_out = (*series_of(problem), 0) if differentiable else _collapsed_series(problem)
        end, status = follow(_BOTH_FORMS, differentiable, series, status)
        mean, (cov, matrix, invertible) = end.of_means, end.of_covariances
        exact = (status == Status.SUCCESS.value) & ~invertible.all()
        # Beside the wild variances of a faint start, ordinary ones are lost in rounding.
        cause = jnp.where(end.faint_until < 0, Status.INFINITE_INFORMATION.value, Status.FAINT_START.value)
        status = jnp.where(exact, cause, status)
        values = mean, cov, matrix, (matrix * mean[:, None]).sum(2)
        return answered(status, values, end.means.total + left_out), status

    ((mean, cov, matrix, vector), log_likelihood), status = with_twin(compute)(posed(*arguments))
    return InformationFiltered(mean, cov, log_likelihood, status, matrix, vector)


def _collapsed_series(problem: Problem) -> tuple[Series, Array, Array]:
    """The series with its sensors collapsed, its status, and the log-likelihood that it leaves out."""
    model, emission = problem.model, problem.model.emission
    covs = emission.cov.values if is_varying(emission.cov) else emission.cov[None]
    steps = _collapsed_steps(problem, jnp.any((covs != 0) & ~jnp.eye(covs.shape[1], dtype=bool)[None]))

    noisy = steps.noisy.all()
    valid = rarely(~noisy, lambda: lax.map(lambda cov: factorize(cov)[1], covs).all(), jnp.bool(True))
    checks = [Check(jnp.isfinite(leaf), Status.INVALID_EMISSION, "") for leaf in jax.tree.leaves(emission)]
    checks += [Check(valid & jax.vmap(is_symmetric)(covs), Status.INVALID_EMISSION, "")]
    checks += [
        *data_checks(problem.observations, problem.inputs),
        Check(noisy, Status.INFINITE_INFORMATION, ""),
    ]

    sensors = LinearGaussian(TimeVarying(steps.matrix), jnp.eye(steps.matrix.shape[1], dtype=covs.dtype))
    collapsed = LinearGaussianSSM(model.initial, model.transition, sensors)
    series, status = series_of(Problem(collapsed, steps.observations, problem.inputs))
    if not any(is_varying(p) for part in (model.transition, emission) for p in (part.matrix, part.cov)):
        series = series._replace(keys=jnp.isnan(problem.observations))
    own = first_failure(checks)
    return series, jnp.where(own == Status.SUCCESS.value, status, own), steps.log_density.sum()


def _collapsed_steps(problem: Problem, correlated: Array) -> _Collapsed:
    emission, observed = problem.model.emission, ~jnp.isnan(problem.observations)
    constant, moments = split_by_time(problem)
    collapse = functools.partial(_collapse, in_any_member(correlated))

    def centred(moment: Moment) -> Array:
        part = in_force(constant, moment)[1]
        return moment.observation - mean_given(part, jnp.zeros_like(part.matrix[0]), moment.inputs)

    def alone(moment: Moment) -> _Collapsed:
        part, observed = in_force(constant, moment)[1], ~jnp.isnan(moment.observation)
        return jax.tree.map(lambda leaf: leaf[0], collapse(part, observed, centred(moment)[None]))

    def apart() -> _Collapsed:
        return lax.map(alone, moments)

    def together() -> _Collapsed:
        return collapse(emission, observed.any(0), jax.vmap(centred)(moments))

    anything = observed.any(1)
    if is_varying(emission.matrix) or is_varying(emission.cov):
        steps = apart()
    else:
        differ = jnp.any(anything[:, None] & (observed != observed.any(0, keepdims=True)))
        steps = lax.cond(in_any_member(differ), apart, together)
    return steps._replace(
        observations=jnp.where(anything[:, None], steps.observations, jnp.nan),
        log_density=jnp.where(anything, steps.log_density, 0),
    )


def _collapse(
    correlated: Array, emission: LinearGaussian, observed: Array, observations: Array
) -> _Collapsed:
    """Collapse the steps that share a matrix, a covariance and a pattern of gaps."""
    (m, n), steps, eps = emission.matrix.shape, len(observations), jnp.finfo(observations.dtype).eps
    variances = jnp.where(observed, diagonal(emission.cov), 1)
    rows = [jnp.where(observed[None], block, 0) for block in (emission.matrix.T, observations)]

    def by_cholesky() -> tuple[list[Array], Array]:
        cov = jnp.where(observed[:, None] & observed[None], emission.cov, jnp.diag(variances))
        root = lapack.cholesky(symmetric_part(cov), symmetrize_input=False)
        return [lapack.solve_triangular(root, block.T, lower=True).T for block in rows], diagonal(root) ** 2

    def by_scaling() -> tuple[list[Array], Array]:
        return [block / jnp.sqrt(variances)[None] for block in rows], variances

    (sensors, values), pivots = lax.cond(correlated, by_cholesky, by_scaling)
    basis, root = lapack.qr(sensors.T)
    # A diffuse direction would be fixed by a sensor made of rounding errors.
    root = jnp.where(jnp.abs(root) <= 32 * eps * jnp.linalg.norm(sensors, axis=1)[None], 0, root)
    explained = einsum("tm,mk->tk", values, basis)
    squares = ((values - einsum("tk,mk->tm", explained, basis)) ** 2).sum(1)
    constant = jnp.log(pivots).sum() + (observed.sum().astype(pivots.dtype) - min(m, n)) * math.log(math.tau)
    noisy = jnp.all(pivots > 16 * math.sqrt(m) * eps * variances)
    each = jnp.broadcast_to(root, (steps, *root.shape))
    return _Collapsed(each, explained, -(squares + constant) / 2, jnp.broadcast_to(noisy, steps))
