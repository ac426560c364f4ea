"""The algebra of exp(−½ xᵀΩx + ξᵀx), on arrays of checked shapes.

Each operation returns its result and a status. It judges its arguments before anything is differentiated, so
that a failed member has NaN for its result and zero for its derivatives.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxinf._core.maths import constant_unless, nan_unless
from jaxinf._core.members import rarely
from jaxinf._core.status import Check, Status, first_failure
from jaxinf.gaussian.distributions import Gaussian, LinearGaussian
from jaxinf.gaussian.information_rank import (
    Elimination,
    eliminate,
    log_determinant_of,
    moved_by_null_vectors,
    resolution,
    whitener_of,
    without_traces,
)
from jaxinf.linalg.matrix import apply, diagonal, outer, product, symmetric_part

Condition = tuple[Array, Status]


class Form(NamedTuple):
    """Ω and ξ."""

    matrix: Float[Array, "n n"]
    vector: Float[Array, " n"]

    def symmetric(self) -> "Form":
        return Form(symmetric_part(self.matrix), self.vector)

    def reordered(self, order: Int[Array, " n"]) -> "Form":
        return Form(self.matrix[order][:, order], self.vector[order])


def judged(conditions: list[Condition], *arguments: Any) -> tuple[Any, ...]:
    """The status of the first condition that fails, then the arguments, without derivatives if one does."""
    status = first_failure(Check(holds, status, "") for holds, status in conditions)
    return status, *constant_unless(status == Status.SUCCESS.value, arguments)


def answer(status: Array, result: Any) -> tuple[Any, Array]:
    """The result, or NaN if the status is a failure, and the status."""
    return nan_unless(status == Status.SUCCESS.value, result), status


def _is_symmetric(matrix: Array) -> Array:
    """`linalg.factor.is_symmetric` for a matrix that may be indefinite."""
    sizes = jnp.sqrt(jnp.abs(diagonal(matrix)))
    scale = jnp.maximum(outer(sizes, sizes), jnp.abs(matrix))
    return jnp.all(jnp.isfinite(matrix) & (jnp.abs(matrix - matrix.T) <= 1e-2 * scale))


def _well_formed(form: Form) -> Condition:
    return _is_symmetric(form.matrix) & jnp.isfinite(form.vector).all(), Status.INVALID_INFORMATION


def examined(form: Form, first: int = 0) -> tuple[Elimination, list[Condition]]:
    """The elimination of Ω, and the conditions for it to be an information matrix."""
    found = eliminate(symmetric_part(form.matrix), first)
    return found, [_well_formed(form), (found.semidefinite, Status.INDEFINITE_INFORMATION)]


def _is_level(found: Elimination, vector: Array) -> Bool[Array, " n"]:
    """Whether the density is constant along each null vector.

    ξ may be a sum that cancelled, whose rounding cannot be told from its size. So a slope is allowed if
    information too faint to resolve explains it, with a mean about as far out as in the other directions.
    """
    distance = 1 + jnp.abs(apply(found.whitener, vector)).max() * math.sqrt(len(vector))
    allowed = math.sqrt(resolution(vector.dtype)) * distance * found.lengths(found.null)
    return jnp.abs(apply(found.null, vector)) <= allowed


def _examined_density(form: Form) -> tuple[Elimination, list[Condition]]:
    found, conditions = examined(form)
    return found, [*conditions, (_is_level(found, form.vector), Status.UNBOUNDED_DENSITY)]


def _gram(rows: Array) -> Array:
    return symmetric_part(product(rows.T, rows))


def _with_value(value: Any, differentiable: Any) -> Any:
    """The first pytree's values with the second's derivatives."""
    return jax.tree.map(lambda a, b: lax.stop_gradient(a) + (b - lax.stop_gradient(b)), value, differentiable)


def arranged(indices: Int[Array, " count"], n: int) -> tuple[Array, Array, Condition]:
    """The indices counted from the start, the other coordinates in order, and whether they were valid."""
    indices = jnp.where(indices < 0, indices + n, indices)
    chosen = jnp.any(indices[:, None] == jnp.arange(n, dtype=indices.dtype)[None], axis=0)
    others = jnp.argsort(chosen, stable=True)[: n - len(indices)].astype(indices.dtype)
    return indices, others, (chosen.sum() == len(indices), Status.INVALID_COORDINATES)


@jax.jit
def status_of(form: Form) -> Array:
    return judged(_examined_density(form)[1])[0]


@jax.jit
def rank(form: Form) -> tuple[Array, Array]:
    found, conditions = examined(form)
    (status,) = judged(conditions)
    return jnp.where(status == Status.SUCCESS.value, found.pivots.sum(dtype=jnp.int32), -1), status


@jax.jit
def null_space(form: Form) -> tuple[tuple[Array, Array, Array], Array]:
    found, conditions = examined(form)
    status, (matrix, _) = judged(conditions, form.symmetric())
    whitener = whitener_of(matrix, found.whitener)
    moved = moved_by_null_vectors(without_traces(found, matrix))
    # This correction is zero but for rounding. It is here for its derivatives.
    null = found.null - product(product(product(found.null, matrix), whitener.T), whitener)
    basis = _with_value(jnp.where(moved, found.null, 0), null)[jnp.argsort(found.pivots, stable=True)].T
    valid = status == Status.SUCCESS.value
    dimension = jnp.where(valid, (~found.pivots).sum(dtype=jnp.int32), -1)
    return (nan_unless(valid, basis), dimension, valid & ~moved.any(0)), status


@jax.jit
def to_moments(form: Form, functions: Array | None) -> tuple[Gaussian, Array]:
    found, conditions = _examined_density(form)
    if functions is not None:
        conditions.append((jnp.isfinite(functions), Status.INVALID_INPUTS))
    status, (matrix, vector), functions = judged(conditions, form.symmetric(), functions)
    whitener = whitener_of(matrix, found.whitener)
    loadings = whitener if functions is None else product(whitener, functions.T)
    mean, cov = apply(loadings.T, apply(whitener, vector)), _gram(loadings)

    def undetermined() -> Array:
        return moved_by_null_vectors(without_traces(found, matrix), lax.stop_gradient(functions)).any(0)

    free = rarely(~found.pivots.all(), undetermined, jnp.zeros(len(mean), bool))
    cov = jnp.where(free[:, None] | free[None], 0, cov)
    return answer(status, Gaussian(mean, jnp.where(jnp.diag(free), jnp.inf, cov)))


def _whitened(cov: Array, used: Array, *blocks: Array) -> tuple[list[Array], Array]:
    """The used rows of each block, whitened by their covariance, and a status."""
    cov = jnp.where(used[:, None] & used[None], cov, jnp.eye(len(cov), dtype=cov.dtype))
    blocks = tuple(jnp.where(used[:, None], block, 0) for block in blocks)
    found = eliminate(symmetric_part(cov))
    conditions = [
        (_is_symmetric(cov) & found.semidefinite, Status.INVALID_COVARIANCE),
        (found.pivots, Status.SINGULAR_COVARIANCE),
        *((jnp.isfinite(block), Status.INVALID_INPUTS) for block in blocks),
    ]
    status, cov, blocks = judged(conditions, symmetric_part(cov), blocks)
    whitener = whitener_of(cov, found.whitener)
    return [whitener, *(product(whitener, block) for block in blocks)], status


@jax.jit
def from_moments(mean: Array, cov: Array) -> tuple[Form, Array]:
    # An infinite variance with other than finite covariances is left in, and so refused.
    known = jnp.isfinite(cov) | jnp.eye(len(cov), dtype=bool)
    used = ~((diagonal(cov) == jnp.inf) & known.all(0) & known.all(1))
    (whitener, distances), status = _whitened(cov, used, mean[:, None])
    whitener = jnp.where(used[None], whitener, 0)
    return answer(status, Form(_gram(whitener), apply(whitener.T, distances[:, 0])))


@jax.jit
def update(
    form: Form, sensor: LinearGaussian, observation: Array, inputs: Array | None
) -> tuple[Form, Array]:
    observed = ~jnp.isnan(observation)
    values = observation if sensor.bias is None else observation - sensor.bias
    if inputs is not None:
        inputs, input_matrix = constant_unless(jnp.isfinite(inputs).all(), (inputs, sensor.input_matrix))
        values = values - apply(input_matrix, inputs)
    well_formed = _well_formed(form)
    (_, rows, values), status = _whitened(sensor.cov, observed, sensor.matrix, values[:, None])
    status = jnp.where(well_formed[0], status, well_formed[1].value)
    return answer(
        status, Form(symmetric_part(form.matrix) + _gram(rows), form.vector + apply(rows.T, values[:, 0]))
    )


@jax.jit
def multiply(a: Form, b: Form) -> tuple[Form, Array]:
    (status,) = judged([_well_formed(a), _well_formed(b)])
    return answer(status, Form(a.matrix + b.matrix, a.vector + b.vector).symmetric())


@jax.jit
def divide(a: Form, b: Form) -> tuple[Form, Array]:
    (status,) = judged([_well_formed(a), _well_formed(b)])
    quotient = Form(a.matrix - b.matrix, a.vector - b.vector).symmetric()
    a, b, (matrix, vector) = lax.stop_gradient((a, b, quotient))
    matrix, level = _zero_if_cancelled(matrix, a.matrix), resolution(matrix.dtype)
    found = eliminate(matrix, magnitudes=jnp.abs(diagonal(a.matrix)) + jnp.abs(diagonal(b.matrix)))

    def cleaned() -> Form:
        mean = apply(found.whitener.T, apply(found.whitener, vector))
        rounding = apply(jnp.abs(found.null), jnp.abs(a.vector) + jnp.abs(b.vector))
        rounding += found.lengths(found.null) * found.lengths(mean[None])
        is_level = jnp.abs(apply(found.null, vector)) <= level * rounding
        return _without_rounding(Form(matrix, vector), found, is_level, 0)

    # Negative information is real in a quotient, however little there is of it.
    singular = ~found.pivots.all() & (found.leftover <= 2 * level)
    return answer(status, _with_value(rarely(singular, cleaned, Form(matrix, vector)), quotient))


def _zero_if_cancelled(difference: Array, term: Array) -> Array:
    return jnp.where(jnp.abs(difference) <= resolution(term.dtype) / 4 * jnp.abs(term), 0, difference)


def _without_rounding(form: Form, found: Elimination, is_level: Array, first: int) -> Form:
    """A singular difference, rebuilt from its pivots. `found` covers `first` more coordinates before these.

    Its errors are as large as the terms that cancelled, and would pass for information once those are gone.
    """
    null, whitener = found.null[first:, first:], found.whitener[first:, first:]
    null = null - product(product(product(null, form.matrix), whitener.T), whitener)
    null = jnp.where(moved_by_null_vectors(found)[first:, first:], null, 0)
    pivots = found.pivots[first:]
    from_pivots = jnp.where(pivots[None], jnp.eye(len(null), dtype=null.dtype) - null, 0)
    matrix = symmetric_part(product(product(from_pivots, form.matrix), from_pivots.T))
    sizes = jnp.sqrt(diagonal(matrix))
    was_zero = (form.matrix == 0) & (jnp.abs(matrix) <= resolution(matrix.dtype) / 2 * outer(sizes, sizes))
    vector = jnp.where(is_level[first:], apply(from_pivots, form.vector), form.vector)
    return Form(jnp.where(was_zero, 0, matrix), vector)


@functools.partial(jax.jit, static_argnames="keep")
def marginal(form: Form, indices: Array, keep: bool) -> tuple[Form, Array]:
    chosen, others, valid = arranged(indices, len(form.vector))
    removed, kept = (others, chosen) if keep else (chosen, others)
    form, r = form.reordered(jnp.concatenate([removed, kept])), len(removed)
    found, conditions = examined(form, r)
    is_level = _is_level(found, form.vector)

    def is_unresolved() -> Array:
        # A removed direction lost in rounding, yet tied to what is kept, may explain any part of that.
        return moved_by_null_vectors(found)[:r, r:].any()

    resolved = ~rarely(~found.pivots[:r].all(), is_unresolved, jnp.bool(False))
    conditions = [
        valid,
        *conditions,
        (resolved, Status.FAINT_INFORMATION),
        (is_level[:r], Status.UNBOUNDED_DENSITY),
    ]
    status, (matrix, vector) = judged(conditions, form.symmetric())

    schur = own = Form(matrix[r:, r:], vector[r:])
    if r:
        whitener = whitener_of(matrix[:r, :r], found.whitener[:r, :r])
        coupling = product(whitener, matrix[:r, r:])
        schur = Form(
            own.matrix - _gram(coupling), own.vector - apply(coupling.T, apply(whitener, vector[:r]))
        )

    value, own = lax.stop_gradient((schur, own))
    value = Form(_zero_if_cancelled(value.matrix, own.matrix), value.vector)
    value = rarely(~found.pivots[r:].all(), lambda: _without_rounding(value, found, is_level, r), value)
    return answer(status, _with_value(value, schur))


@jax.jit
def condition(form: Form, indices: Array, values: Array) -> tuple[Form, Array]:
    given, rest, valid = arranged(indices, len(form.vector))
    conditions = [valid, _well_formed(form), (jnp.isfinite(values), Status.INVALID_INPUTS)]
    status, (matrix, vector), values = judged(conditions, form.symmetric(), values)
    rows = matrix[rest]
    return answer(status, Form(rows[:, rest], vector[rest] - apply(rows[:, given], values)))


@functools.partial(jax.jit, static_argnames="size")
def embed(form: Form, indices: Array, size: int) -> tuple[Form, Array]:
    places, others, valid = arranged(indices, size)
    (status,) = judged([valid, _well_formed(form)])
    padded = Form(*(jnp.pad(part, (0, len(others))) for part in form))
    return answer(status, padded.reordered(jnp.argsort(jnp.concatenate([places, others]))))


def _normalizing(form: Form, found: Elimination) -> tuple[Array, Array, Array]:
    """W, Wξ, and the logarithm of the density at its mode."""
    whitener = whitener_of(form.matrix, found.whitener)
    log_determinant = log_determinant_of(form.matrix, found.whitener, found.log_determinant)
    return whitener, apply(whitener, form.vector), (log_determinant - len(whitener) * math.log(math.tau)) / 2


@jax.jit
def log_normalizer(form: Form) -> tuple[Array, Array]:
    found, conditions = examined(form)
    status, form = judged(conditions, form.symmetric())
    _, distances, peak = _normalizing(form, found)
    return answer(status, jnp.where(found.pivots.all(), (distances**2).sum() / 2 - peak, jnp.inf))


@jax.jit
def log_density(form: Form, points: Float[Array, "*batch n"]) -> tuple[Array, Array]:
    found, conditions = examined(form)
    conditions += [(found.pivots, Status.IMPROPER_DENSITY), (jnp.isfinite(points), Status.INVALID_INPUTS)]
    status, form, points = judged(conditions, form.symmetric(), points)
    whitener, distances, peak = _normalizing(form, found)
    # Centred first, since xᵀΩx and ξᵀx cancel far from the origin.
    errors = points.reshape(-1, len(whitener)) - apply(whitener.T, distances)[None]
    squares = (product(errors, form.matrix) * errors).sum(1).reshape(points.shape[:-1])
    return answer(status, peak - squares / 2)
