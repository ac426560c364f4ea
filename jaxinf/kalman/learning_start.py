"""Starts for a linear-Gaussian model, from the data."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core import lapack
from jaxinf._core.maths import divide_or_zero, einsum, matmul, select, sqrt_or_zero
from jaxinf.kalman.learning_regressions import (
    maximized,
    regression_of,
    regressions,
    regressors_of,
    steps_of,
)
from jaxinf.kalman.model import is_varying
from jaxinf.learning.family import Problem
from jaxinf.learning.moments import Moments, moments_of
from jaxinf.learning.names import named_leaves, part, with_leaves
from jaxinf.learning.posing import with_patterns
from jaxinf.learning.regression import inverse_root

# The spread of the logarithm of a variance, and of the entries of F, between starts.
VARIANCE_SPREAD = 1.0
MATRIX_SPREAD = 0.1
# The ratio of variances from which a start counts as being in other units, or at another origin.
FAR_VARIANCES = 1e3


def initialized(problem: Problem, key: Array) -> Any:
    """A subspace start if the basis of the state is free, and else the given matrices with noise to scale."""
    noise_key, matrix_key = jax.random.split(key)
    start = _with_scaled_noise(problem, noise_key)
    matrices = [problem.patterns.get(f"{name}.matrix") for name in ("transition", "emission")]
    is_constant = not any(map(is_varying, jax.tree.leaves(problem.model, is_leaf=is_varying)))
    if not is_constant or not all(pattern is not None and pattern.is_free for pattern in matrices):
        return start
    found = _from_subspace(problem, start, matrix_key)
    # A coordinate without noise is structure, and fixes the basis too.
    noisy = (jnp.diagonal(problem.model.transition.cov) > 0).all()
    finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(found)]).all()
    return select(noisy & finite, found, start)


def in_units_of_data(problem: Problem) -> tuple[Any, Array]:
    """See `Family.in_units_of_data`."""
    given, leaves = problem.model, named_leaves(problem.model)
    is_far, centred = jnp.bool(False), problem
    if "emission.bias" in leaves and "emission.matrix" in leaves:
        level = problem.data.total(lambda group: jax.vmap(_by_coordinate)(group.observations))
        weight, mean, scatter = level.weight, level.mean[:, 0], level.scatter[:, 0, 0]
        if "initial.mean" in leaves:
            mean -= matmul(given.emission.matrix, given.initial.mean)
        model = _where_learnt(problem, {"emission.bias": jnp.where(weight > 0, mean, given.emission.bias)})
        is_far = (weight * (model.emission.bias - given.emission.bias) ** 2 > FAR_VARIANCES * scatter).any()
        centred = dataclasses.replace(problem, model=model)
    model = _with_scaled_noise(centred, None)
    for name in sorted(regressions(given).keys() & {"transition", "emission"}):
        new, old = (jnp.diagonal(part(one, f"{name}.cov")) for one in (model, given))
        is_far |= (new > FAR_VARIANCES * old).any() | (old > FAR_VARIANCES**2 * new).any()
    return with_patterns(problem, model).model, is_far


def _by_coordinate(observations: Array) -> Moments:
    return jax.vmap(moments_of)(
        observations.T[..., None], (~jnp.isnan(observations.T)).astype(observations.dtype)
    )


def _filled(observations: Array) -> Array:
    """The series with straight lines across its gaps."""
    times, seen = jnp.arange(len(observations), dtype=jnp.int32)[:, None], ~jnp.isnan(observations)
    before = lax.cummax(jnp.where(seen, times, -1), 0)
    after = lax.cummin(jnp.where(seen, times, len(times)), 0, reverse=True)
    before, after = jnp.where(before < 0, after, before), jnp.where(after == len(times), before, after)
    first, last = (
        jnp.take_along_axis(jnp.where(seen, observations, 0), t, 0, mode="clip") for t in (before, after)
    )
    share = divide_or_zero((times - before).astype(first.dtype), (after - before).astype(first.dtype))
    return first + share * (last - first)


def _total(problem: Problem, of_sequence: Any) -> Any:
    return problem.data.total(lambda group: group.map(of_sequence))


def _with_scaled_noise(problem: Problem, key: Array | None) -> Any:
    """Each noise gets a share of the data's changes, in the units in which the sensors see it."""

    def of_sequence(observations: Array, _: Any) -> Any:
        filled, seen = _filled(observations), ~jnp.isnan(observations)
        changes, counts = jnp.where(seen[1:], jnp.diff(filled, axis=0), 0), seen.astype(filled.dtype)
        return (changes**2).sum(0), counts[1:].sum(0), filled[0], counts.max(0)

    squares, counts, firsts, sequences = _total(problem, of_sequence)
    model, noise = problem.model, divide_or_zero(squares, 3 * counts)
    transition, emission = (
        p.matrix.values[0] if is_varying(p.matrix) else p.matrix for p in (model.transition, model.emission)
    )

    def reach(_: Array, known: tuple[Array, Array]) -> tuple[Array, Array]:
        sensors, information = known
        own = (sensors**2 * divide_or_zero(1, noise)[:, None]).sum(0)
        return matmul(sensors, transition), jnp.where(information > 0, information, own)

    information = lax.fori_loop(0, len(transition), reach, (emission, jnp.zeros_like(transition[0])))[1]
    leaves, wanted = named_leaves(model), {}
    keys = [None] * 3 if key is None else jax.random.split(key, 3)
    for name, own_key in zip(regressions(model), keys, strict=False):
        variances, cov = (
            noise if name == "emission" else divide_or_zero(1, information),
            leaves[f"{name}.cov"],
        )
        if own_key is not None:
            variances *= jnp.exp(VARIANCE_SPREAD * jax.random.normal(own_key, variances.shape, cov.dtype))
        pattern = problem.patterns[f"{name}.cov"]
        # Scaling rows and columns keeps correlations and zeros. Beside a fixed entry it might not stay valid.
        scalable = (pattern.learnt | (cov == 0)).all(1) & (variances > 0)
        factors = jnp.where(scalable, sqrt_or_zero(divide_or_zero(variances, jnp.diagonal(cov))), 1)
        wanted[f"{name}.cov"] = factors[:, None] * cov * factors[None]
        if f"{name}.mean" in leaves:
            mean, weighted = leaves[f"{name}.mean"], emission * divide_or_zero(1, noise)[:, None]
            bias = leaves.get("emission.bias", 0)
            residual = jnp.where(
                sequences > 0, divide_or_zero(firsts, sequences) - bias - matmul(emission, mean), 0
            )
            scales = sqrt_or_zero(divide_or_zero(1, information))
            gram = scales[:, None] * matmul(weighted.T, emission) * scales[None]
            wanted[f"{name}.mean"] = mean + scales * matmul(
                lapack.pinv(gram), scales * matmul(residual, weighted)
            )
    return _where_learnt(problem, wanted)


def _where_learnt(problem: Problem, wanted: dict[str, Array]) -> Any:
    given = named_leaves(problem.model)
    kept = {name: jnp.where(problem.patterns[name].learnt, new, given[name]) for name, new in wanted.items()}
    return with_leaves(problem.model, kept)


def _from_subspace(problem: Problem, start: Any, key: Array) -> Any:
    """Canonical variate analysis (Larimore, 1990): the state is what of the past best predicts the future."""
    m, n = start.emission.matrix.shape
    lags, dtype = -(-2 * n // m) + 1, start.emission.matrix.dtype

    def windows(observations: Array) -> Array:
        """The last `lags` observations up to each step, and the next `lags`."""
        padded = jnp.pad(_filled(observations), ((lags - 1, lags), (0, 0)), mode="edge")
        return jnp.concatenate([padded[i : i + len(observations)] for i in range(2 * lags)], 1)

    def of_windows(observations: Array, _: Any) -> Moments:
        return moments_of(windows(observations), steps_of("transition", observations).astype(dtype))

    moments, past, future = _total(problem, of_windows), slice(lags * m), slice(lags * m, None)
    # Without a bias, the state has to carry the data's mean.
    centred = start.emission.bias is not None
    cov = (moments.scatter if centred else moments.squares()) / moments.weight
    ridge = jnp.diagonal(moments.scatter) / moments.weight**2 + 64 * jnp.finfo(dtype).eps * jnp.diagonal(cov)
    whiten = [inverse_root((cov + jnp.diag(ridge))[side, side])[0] for side in (past, future)]
    directions = lapack.svd(einsum("ia,ab,jb->ij", whiten[0], cov[past, future], whiten[1]))[0][:, :n]
    readout, origin = matmul(directions.T, whiten[0]), moments.mean[past] * float(centred)

    def regress(model: Any, readout: Array) -> Any:
        def of_sequence(observations: Array, inputs: Array | None) -> dict[str, Moments]:
            states, found = matmul(windows(observations)[:, past] - origin[None], readout.T), {}
            targets = {"transition": jnp.roll(states, -1, 0), "emission": _filled(observations)}
            for name in regressions(model):
                regressors = regressors_of(model, name, states, inputs)
                residuals = targets.get(name, states) - matmul(regressors, regression_of(model, name)[0].T)
                weights = steps_of(name, observations).astype(dtype)
                found[name] = moments_of(jnp.concatenate([regressors, residuals], 1), weights)
            return found

        for name, found in _total(problem, of_sequence).items():
            # These states are functions of the data, so some residuals vanish. EM would keep them at zero.
            cov = regression_of(model, name)[1]
            more = jnp.pad(jnp.diagonal(cov) * found.weight / 4, (len(found.mean) - len(cov), 0))
            model = maximized(problem, model, name, found._replace(scatter=found.scatter + jnp.diag(more)))
        return model

    # The state is scaled so that its changes suit the given process noise, which may be fixed.
    changes = jnp.pad(readout, ((0, 0), (m, (lags - 1) * m))) - jnp.pad(readout, ((0, 0), (0, lags * m)))
    spread = einsum("ia,ab,ib->i", changes, moments.squares() / moments.weight, changes)
    readout *= sqrt_or_zero(divide_or_zero(jnp.diagonal(problem.model.transition.cov), spread))[:, None]
    # The regression works on residuals, in which the data would be lost beside sensors of other units.
    noisy = jnp.diagonal(start.emission.cov)[:, None] > 0
    blank = {"emission.cov": start.emission.cov}
    for name in regressions(start)["emission"]:
        given = part(problem.model, name)
        blank[name] = jnp.where(problem.patterns[name].learnt & noisy.reshape((m, 1)[: given.ndim]), 0, given)
    model = regress(with_leaves(problem.model, blank), readout)

    deviations = jnp.sqrt(jnp.diagonal(model.transition.cov))
    shift = (
        jax.random.normal(key, (n, n), dtype)
        * (MATRIX_SPREAD / np.sqrt(n).item())
        * (1 - np.eye(n, dtype=dtype))
    )
    shift *= deviations[:, None] / deviations[None]
    return with_leaves(model, {"transition.matrix": model.transition.matrix + shift})
