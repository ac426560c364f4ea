"""The arithmetic of preintegration, for one run of valid samples.

Forster's recursions multiply 9×9 matrices for every sample. Here each sample's effect on the end of the run
is written out instead, so all that is sequential is a product of quaternions and some running sums. The bias
Jacobian is the sum of the effects, and the covariance is their Gram matrix. The sequential parts are
compensated, so their rounding does not grow with the number of samples.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxinf._core.loop import scan
from jaxinf._core.maths import compensated_add, einsum
from jaxinf.imu.stacks import stage
from jaxinf.lie import SO3, quaternions
from jaxinf.lie.angles import stumpff
from jaxinf.lie.components import Vector, cross, dot, rodrigues, scaled, transposed
from jaxinf.lie.schedule import kept
from jaxinf.linalg.blocks import times

Sum = tuple[Array, Array]  # a total and its rounding error


def integrate(
    forces: Float[Array, "samples 3"],
    rates: Float[Array, "samples 3"],
    dt: Float[Array, " samples"],
    densities: Float[Array, " 12"],
) -> tuple[Float[Array, " 10"], Array, Float[Array, "9 6"], Float[Array, "15 15"]]:
    """(Δp, Δq, Δv), the duration, the bias Jacobian and the covariance, from readings less their bias."""
    turns = kept(rates * dt[:, None])
    attitudes, final = _attitudes(turns)
    axes = stage(_axes, attitudes)
    gains = times(axes.reshape(-1, 3, 3).mT, forces) * dt[:, None]
    duration, remaining = _later_sums(dt)
    levers = remaining + dt / 2
    moved, later = _later_sums(jnp.concatenate([gains * levers[:, None], gains], axis=1))

    effects = _effects(axes, turns, levers, later)
    total, later_effects = _later_sums(effects * dt[:, None, None])
    white, walk = jnp.split(densities[None] ** 2 * dt[:, None], 2, axis=1)
    motion = _gram(effects, white) + _gram(later_effects, walk)
    # A reading is the mean of white noise over its interval. Position also feels how the noise was spread
    # within it, which makes dt³/3 out of dt³/4, and keeps the covariance of a single sample definite.
    motion += jnp.pad(_gram(axes.reshape(-1, 3, 3), white[:, :3] * dt[:, None] ** 2 / 12), (0, 6))
    coupling = -jnp.sum(later_effects * walk[:, :, None], axis=0)
    cov = jnp.block([[motion, coupling.T], [coupling, jnp.diag(densities[6:] ** 2 * duration)]])

    # Errors of rotation were summed in the first frame, and are reported in the last.
    back = stage(_axes, final).reshape(3, 3)
    cov = _turned(back, _turned(back, cov).T)
    delta = jnp.concatenate([moved[:3], final, moved[3:]])
    return delta, duration, -_turned(back, total.T), (cov + cov.T) / 2


def _attitudes(turns: Array) -> tuple[Float[Array, "samples 4"], Float[Array, " 4"]]:
    """The rotation from the frame at the start of each sample to the first frame, and that from the last."""

    def exp_less_one(turn: Vector) -> Vector:
        half_squared = dot(turn, turn) / 4
        return *scaled(stumpff(1, half_squared) / 2, turn), -half_squared * stumpff(2, half_squared)

    identity = jnp.array(SO3._IDENTITY, turns.dtype)
    (final, _), attitudes = scan(_turn, (), (identity, jnp.zeros_like(identity)), stage(exp_less_one, turns))
    return attitudes, stage(quaternions.unit, final)


def _turn(_: tuple[()], attitude: Sum, change: Array) -> tuple[Sum, Array]:
    term = jnp.stack(quaternions.product(jnp.unstack(attitude[0]), jnp.unstack(change)))
    return compensated_add(*attitude, term), attitude[0]


def _later_sums(terms: Array) -> tuple[Array, Array]:
    """The sum of all terms, and for each the sum of those after it."""
    zero = jnp.zeros_like(terms[0])
    (total, _), later = scan(_add, (), (zero, zero), terms, reverse=True)
    return total, later


def _add(_: tuple[()], total: Sum, term: Array) -> tuple[Sum, Array]:
    return compensated_add(*total, term), total[0]


def _axes(attitude: Vector) -> Vector:
    """The sensor's three axes in the first frame, one after another."""
    return sum(transposed(quaternions.to_matrix(attitude)), ())


def _effects(axes: Array, turns: Array, levers: Array, later: Array) -> Float[Array, "samples 6 9"]:
    """How the final (position, rotation, velocity) move with each reading, for each unit of its time."""

    def tilts(axes: Vector, turn: Vector) -> Vector:
        # R Jₗ(turn), whose rows are those of R under Jₗ(−turn).
        square = dot(turn, turn)
        first, second = -stumpff(2, square), stumpff(3, square)
        return sum(transposed(tuple(rodrigues(turn, first, second, axes[i::3]) for i in range(3))), ())

    def entries(axes: Vector, tilts: Vector, later: Vector, lever: Vector) -> Vector:
        pushes, swings = ([own[i : i + 3] for i in (0, 3, 6)] for own in (axes, tilts))
        still = (jnp.zeros_like(lever[0]),) * 3
        rows = [(*scaled(lever[0], push), *still, *push) for push in pushes]
        # A tilt swings all that is gained afterwards.
        rows += [(*cross(swing, later[:3]), *swing, *cross(swing, later[3:])) for swing in swings]
        return sum(rows, ())

    return stage(entries, axes, stage(tilts, axes, turns), later, levers[:, None]).reshape(-1, 6, 9)


def _gram(vectors: Float[Array, "samples sources size"], variances: Array) -> Array:
    return einsum("nki,nkj->ij", vectors * variances[:, :, None], vectors)


def _turned(rotation: Array, rows: Array) -> Array:
    """The matrix with its three rows for rotation turned."""
    return jnp.concatenate([rows[:3], jnp.sum(rotation[:, :, None] * rows[None, 3:6], axis=1), rows[6:]])
