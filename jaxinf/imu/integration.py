"""The arithmetic of preintegration, for one run of valid samples.

Forster's recursions multiply 9×9 matrices for every sample. Here each sample's effect on the end of the run
is written out instead, so all that is sequential is a product of quaternions and some running sums. The bias
Jacobian is the sum of the effects, and the covariance is their Gram matrix. The sequential parts are
compensated, so their rounding does not grow with the number of samples.

Samples lie along the last axis, which is the one that vectorises.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxinf._core.kernel import batch_axes, tuned
from jaxinf._core.loop import scan
from jaxinf._core.maths import compensated_add, einsum
from jaxinf.lie import SO3, quaternions
from jaxinf.lie.angles import stumpff
from jaxinf.lie.components import Vector, cross, dot, rodrigues, scaled
from jaxinf.lie.schedule import kept

Sum = tuple[Array, Array]  # a total and its rounding error

# Each sample has some 300 intermediate numbers, and a batch that spills them to memory waits for it.
SAMPLES_IN_CACHE = 500


@jax.jit
def _integrate(
    forces: Float[Array, "3 samples"],
    rates: Float[Array, "3 samples"],
    dt: Float[Array, " samples"],
    densities: Float[Array, " 12"],
) -> tuple[Float[Array, " 10"], Array, Float[Array, "9 6"], Float[Array, "15 15"]]:
    """(Δp, Δq, Δv), the duration, the bias Jacobian and the covariance, from readings less their bias."""
    turns = kept(rates * dt[None])
    attitudes = _attitudes(turns)
    frames = _rows(lambda q: sum(quaternions.to_matrix(q), ()), attitudes).reshape(3, 3, -1)
    axes, back = frames[..., :-1], frames[..., -1].T
    gains = kept(sum(axes[:, i] * (forces[i] * dt)[None] for i in range(3)))
    duration, remaining = _later_sums(dt)
    levers = remaining + dt / 2
    moved, later = _later_sums(jnp.concatenate([gains * levers[None], gains]))

    effects = _effects(axes, turns, levers, later)
    total, later_effects = _later_sums(effects * dt[None, None])
    white, walk = jnp.split(densities[:, None] ** 2 * dt[None], 2)
    motion = _gram(effects, white) + _gram(later_effects, walk)
    # A reading is the mean of white noise over its interval. Position also feels how the noise was spread
    # within it, which makes dt³/3 out of dt³/4, and keeps the covariance of a single sample definite.
    motion += jnp.pad(_gram(axes, white[:3] * dt[None] ** 2 / 12), (0, 6))
    coupling = -einsum("ikn,n->ik", later_effects, dt) * densities[None, 6:] ** 2
    cov = jnp.block([[motion, coupling], [coupling.T, jnp.diag(densities[6:] ** 2 * duration)]])

    # Errors of rotation were summed in the first frame, and are reported in the last.
    cov = _turned(back, _turned(back, cov).T)
    delta = jnp.concatenate([moved[:3], attitudes[:, -1], moved[3:]])
    return delta, duration, -_turned(back, total), (cov + cov.T) / 2


def _in_groups(batched: tuple[bool, ...]) -> Callable[..., Any]:
    """`vmap`, a few runs at a time."""

    def mapped(*arrays: Array) -> Any:
        count = next(len(array) for array, is_own in zip(arrays, batched, strict=True) if is_own)
        together = jax.vmap(_integrate, batch_axes(batched))
        groups = min(count, math.ceil(count * arrays[2].shape[-1] / SAMPLES_IN_CACHE))
        if groups <= 1:
            return together(*arrays)

        def group(members: Array) -> Any:
            return together(*(x[members] if is_own else x for x, is_own in zip(arrays, batched, strict=True)))

        members = np.minimum(np.arange(groups * math.ceil(count / groups)), count - 1)
        results = jax.lax.map(group, members.reshape(groups, -1))
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], results)

    return mapped


integrate = tuned(_integrate, _integrate, _in_groups)


def _rows(formula: Callable[..., Vector], *arrays: Array) -> Array:
    return kept(jnp.stack(formula(*map(jnp.unstack, arrays))))


def _attitudes(turns: Array) -> Float[Array, "4 samples+1"]:
    """The rotations to the first frame, from the frame at the start of each sample and from the last."""

    def exp_less_one(turn: Vector) -> Vector:
        half_squared = dot(turn, turn) / 4
        return *scaled(stumpff(1, half_squared) / 2, turn), -half_squared * stumpff(2, half_squared)

    identity = jnp.array(SO3._IDENTITY, turns.dtype)
    changes = jnp.pad(_rows(exp_less_one, turns), ((0, 0), (0, 1)))
    return scan(_turn, (), (identity, jnp.zeros_like(identity)), changes.T)[1].T


def _turn(_: tuple[()], attitude: Sum, change: Array) -> tuple[Sum, Array]:
    term = jnp.stack(quaternions.product(jnp.unstack(attitude[0]), jnp.unstack(change)))
    return compensated_add(*attitude, term), attitude[0]


def _later_sums(terms: Array) -> tuple[Array, Array]:
    """The sum of all terms, and for each the sum of those after it."""
    rows = terms.reshape(-1, terms.shape[-1]).T
    zero = jnp.zeros_like(rows[0])
    (total, _), later = scan(_add, (), (zero, zero), rows, reverse=True)
    return total.reshape(terms.shape[:-1]), later.T.reshape(terms.shape)


def _add(_: tuple[()], total: Sum, term: Array) -> tuple[Sum, Array]:
    return compensated_add(*total, term), total[0]


def _effects(axes: Array, turns: Array, levers: Array, later: Array) -> Float[Array, "9 6 samples"]:
    """How the final (position, rotation, velocity) move with each reading, for each unit of its time."""
    square = kept(dot(jnp.unstack(turns), jnp.unstack(turns)))
    first, second = -stumpff(2, square)[None], stumpff(3, square)[None]
    # R Jₗ(turn), whose rows are those of R under Jₗ(−turn).
    tilts = _rows(lambda turn, row: rodrigues(turn, first, second, row), turns[:, None], axes.swapaxes(0, 1))

    def swung(tilt: Vector, later: Vector) -> Vector:
        # A tilt swings all that is gained afterwards.
        return *cross(tilt, later[:3]), *tilt, *cross(tilt, later[3:])

    pushes = jnp.concatenate([axes * levers[None, None], jnp.zeros_like(axes), axes])
    return kept(jnp.concatenate([pushes, _rows(swung, tilts.swapaxes(0, 1), later[:, None])], axis=1))


def _gram(vectors: Float[Array, "size sources samples"], variances: Array) -> Array:
    flat = vectors.reshape(len(vectors), -1)
    return einsum("in,jn->ij", flat * variances.reshape(1, -1), flat)


def _turned(rotation: Array, rows: Array) -> Array:
    """The matrix with its three rows for rotation turned."""
    return jnp.concatenate([rows[:3], jnp.sum(rotation[:, :, None] * rows[None, 3:6], axis=1), rows[6:]])
