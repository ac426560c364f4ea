"""Fits to so few sequences that the likelihood grows as the initial covariance shrinks.

If there are no more sequences than sensors, or all begin alike, the initial mean can match every first
observation in some direction, and a variance of zero there has infinite likelihood. Holding `initial.cov` is
not enough, since a change of the state's basis shrinks it as well. So a learnt one gets a floor that is a
share of the state's own noise, and beside a fixed one `transition.cov` is held, which fixes the basis.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.devices import everywhere
from jaxinf._core.maths import einsum
from jaxinf._core.records import record
from jaxinf.kalman.model import LinearGaussianSSM, is_varying
from jaxinf.learning.family import Problem
from jaxinf.learning.names import named_leaves, part, with_leaves
from jaxinf.learning.patterns import FIXED, Pattern, Patterns
from jaxinf.learning.regression import inverse_root
from jaxinf.learning.results import Fit
from jaxinf.learning.sequences import Sequences

# The first attempt has a floor so low that only a fit on its way to the pole rests on it.
FIRST_ATTEMPT = 1e-5
# The share of the first observation's variance that the floor then provides.
RESTING = 0.05
DRIVING = "transition.bias", "transition.input_matrix"


@record
class Floored(LinearGaussianSSM):
    """A model whose initial covariance is only the part above the floor."""

    shares: Array  # one number, but zero for a coordinate that is known at first


def _name(model: Any) -> str:
    names = (name for name in named_leaves(model) if name.startswith("initial") and name.endswith(".cov"))
    return next(names, "")


def _first(parameter: Any) -> Array:
    return parameter.values[0] if is_varying(parameter) else parameter


def _mapped(matrix: Array, cov: Array) -> Array:
    return einsum("ia,ab,jb->ij", matrix, cov, matrix)


def _gathered(model: Any) -> Array:
    """The noise that builds up in as many steps as the state has coordinates."""
    matrix, noise = _first(model.transition.matrix), _first(model.transition.cov)
    total = lax.fori_loop(1, len(noise), lambda _, total: _mapped(matrix, total) + noise, noise)
    return (total + total.T) / 2


def _multiple(cov: Array, of: Array) -> Array:
    """At least the largest ratio of two covariances in any direction."""
    return jnp.trace(_mapped(inverse_root(of)[0], cov))


def whole(model: Any) -> Any:
    """The model that a `Floored` one stands for."""
    if not isinstance(model, Floored):
        return model
    plain, name = LinearGaussianSSM(model.initial, model.transition, model.emission), _name(model)
    return with_leaves(plain, {name: part(model, name) + model.shares * _gathered(model)})


def _starts_differ(data: Sequences, xp: Any) -> Any:
    """Whether the first observations vary in every direction, so that no mean can match them all in one."""
    if data.mesh is None:
        firsts = xp.concatenate([xp.asarray(group.observations)[:, 0] for group in data.groups])
    else:
        firsts = xp.asarray(_firsts(data))
    firsts = firsts.reshape(len(firsts), -1)
    if len(firsts) <= firsts.shape[1]:
        return False
    complete = xp.isfinite(firsts).all(1, keepdims=True)
    firsts = xp.where(complete, firsts, 0)
    offsets = xp.where(complete, firsts - firsts[complete.argmax()][None], 0)
    sizes = abs(offsets).max(0, keepdims=True)
    values = xp.linalg.svd(offsets / xp.where(sizes > 0, sizes, 1), compute_uv=False)
    return values[-1] > np.finfo(firsts.dtype).eps ** 0.75 * values[0]


@jax.jit
def _firsts(data: Sequences) -> Array:
    """The first observation of each sequence, on every device of their mesh."""
    assert data.mesh is not None
    return jnp.concatenate(everywhere([group.observations[:, 0] for group in data.groups], data.mesh))


def starts_are_known_to_differ(data: Sequences) -> bool:
    """Whether that shows outside jit. The fit is then compiled without a floor."""
    is_traced = any(isinstance(group.observations, jax.core.Tracer) for group in data.groups)
    with jax.ensure_compile_time_eval():
        return len(data) > 1 and not is_traced and bool(_starts_differ(data, np))


def _may_have_pole(problem: Problem) -> bool:
    name, noise = _name(problem.model), problem.patterns.get("emission.cov")
    return (
        bool(name)
        and problem.patterns[name].is_free
        and not (noise is None or noise.is_fixed)
        and not any(prior.startswith(("initial", "emission")) for prior in problem.priors)
    )


def _in_one_basis(problem: Problem) -> Problem:
    """The problem with `transition.cov` held, if all that it could add is a change of basis."""
    patterns, name = problem.patterns, _name(problem.model)
    noise, others = patterns.get("transition.cov"), ["emission.matrix", "transition.matrix"]
    if noise is None or not name or not patterns[name].is_fixed or len(problem.data) > len(noise.labels):
        return problem
    others = others[: 1 + (len(noise.labels) > 1)] + [n for n in patterns if n in DRIVING]
    is_redundant = (
        all(n in patterns and patterns[n].is_free for n in others) and (noise.labels != FIXED).all()
    )
    if not is_redundant or any(prior != "emission.cov" for prior in problem.priors):
        return problem
    held = Pattern(noise.kind, np.full_like(noise.labels, FIXED))
    return dataclasses.replace(problem, patterns=Patterns(patterns | {"transition.cov": held}))


def away_from_poles(problem: Problem, run: Callable[[Problem], Fit], starts_differ: bool) -> Fit:
    """The maximum of the likelihood if there is one, and else the maximum above a floor."""
    if starts_differ or not _may_have_pole(problem):
        return run(_in_one_basis(problem))
    model, name = problem.model, _name(problem.model)
    cov, gathered = part(model, name), _gathered(model)
    uncertain = (jnp.diagonal(cov) > 0) & jnp.logical_not(_starts_differ(problem.data, jnp))
    highest = jnp.where(
        uncertain[:, None] & uncertain[None], jnp.minimum(1, 0.5 / _multiple(gathered, cov)), 0
    )

    @jax.jit
    def attempt(height: Array) -> tuple[Fit, Array]:
        above = with_leaves(model, {name: cov - height * highest * gathered})
        fit = run(
            dataclasses.replace(
                problem, model=Floored(above.initial, above.transition, above.emission, height * highest)
            )
        )
        found, sensors = whole(fit.model), _first(fit.model.emission.matrix)
        floor = _mapped(sensors, fit.model.shares * _gathered(found))
        rests = _multiple(floor, _mapped(sensors, part(found, name)) + found.emission.cov) > RESTING
        return fit, rests

    def again(state: tuple[Array, Fit, Array]) -> tuple[Array, Fit, Array]:
        height = jnp.where(state[0] == 0, FIRST_ATTEMPT, 1).astype(cov.dtype)
        fit, rests = attempt(height)
        return height, fit, rests & (height < 1)

    zero = jnp.zeros((), cov.dtype)
    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(attempt, zero)[0])
    return lax.while_loop(lambda state: state[2], again, (zero, blank, jnp.bool(True)))[1]


def as_fitted(problem: Problem, fitted: Any) -> tuple[Problem, Callable[[Any], Any]]:
    """See `Family.as_fitted`."""
    if not isinstance(fitted, Floored):
        return _in_one_basis(problem), lambda same: same
    given = problem.model
    floored = Floored(given.initial, given.transition, given.emission, fitted.shares)
    return dataclasses.replace(problem, model=floored), lambda model: dataclasses.replace(
        given, **vars(whole(model))
    )
