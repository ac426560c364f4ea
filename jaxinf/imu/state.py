"""The state of a body that carries an inertial sensor."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxinf._core.maths import einsum
from jaxinf._core.records import record
from jaxinf.imu.stacks import over_stacks, stage
from jaxinf.lie import SE3, SO3
from jaxinf.lie.components import Matrix, Operand, Vector, checked, minus, negated, plus
from jaxinf.lie.group import LieGroup

POSITION, ROTATION, VELOCITY, BIAS = slice(0, 3), slice(3, 7), slice(7, 10), slice(10, 16)


@record
class State(LieGroup):
    """A pose, a velocity in the world's frame and the sensor's biases, as the group SE(3) × R⁹.

    `parameters` has shape (..., 16): position, quaternion, velocity, and the biases of the accelerometer and
    the gyroscope. A step has 15 entries in that order. A state moves points as its pose does.

    Example:
        >>> import jaxinf as ji
        >>> state = ji.imu.State.from_pose(ji.lie.SE3.identity(), velocity=[1, 0, 0])
        >>> print(state.velocity, state.bias.shape)
        [1. 0. 0.] (6,)
    """

    parameters: Float[Array, "*stack 16"]

    tangent_size = 15
    dimension = 3
    _IDENTITY = SE3._IDENTITY + (0.0,) * 9
    _MATRIX_SIZE = 4

    @classmethod
    def from_pose(cls, pose: SE3, velocity: Any = (0, 0, 0), bias: Any = (0,) * 6) -> Self:
        """From poses that map the sensor's frame to the world's, velocities (..., 3) and biases (..., 6)."""
        if not isinstance(pose, SE3):
            raise TypeError(f"pose is a {type(pose).__name__}: expected SE3")
        rest = Operand(velocity, "velocity", (3,)), Operand(bias, "bias", (6,))
        return cls(over_stacks(_joined, pose._operand(), *rest))

    @property
    def pose(self) -> SE3:
        """The motions from the sensor's frame to the world's."""
        return SE3(self._part(slice(ROTATION.stop)))

    @property
    def position(self) -> Float[Array, "*stack 3"]:
        """The translations of the poses."""
        return self._part(POSITION)

    @property
    def rotation(self) -> SO3:
        """The rotations of the poses."""
        return SO3(self._part(ROTATION))

    @property
    def velocity(self) -> Float[Array, "*stack 3"]:
        """The velocities, in the world's frame."""
        return self._part(VELOCITY)

    @property
    def bias(self) -> Float[Array, "*stack 6"]:
        """What the accelerometer and the gyroscope add to their readings."""
        return self._part(BIAS)

    def _part(self, entries: slice) -> Array:
        return jnp.asarray(checked(self._operand())[0][..., entries])

    def _retract_to_first_order(self, step: Array) -> Self:
        # As one product, this adds two kernels to a Jacobian, and not two for each entry.
        return self._of(over_stacks(_nudged, self._operand(), Operand(step, "step", (15,))))

    @classmethod
    def _exp(cls, tangent: Vector) -> Vector:
        return *SE3._exp(tangent[:6]), *tangent[6:]

    @classmethod
    def _log(cls, x: Vector) -> Vector:
        return *SE3._log(x[:7]), *x[7:]

    @classmethod
    def _compose(cls, a: Vector, b: Vector) -> Vector:
        return *SE3._compose(a[:7], b[:7]), *plus(a[7:], b[7:])

    @classmethod
    def _between(cls, a: Vector, b: Vector) -> Vector:
        return *SE3._between(a[:7], b[:7]), *minus(b[7:], a[7:])

    @classmethod
    def _inverse(cls, x: Vector) -> Vector:
        return *SE3._inverse(x[:7]), *negated(x[7:])

    @classmethod
    def _nudge(cls, x: Vector, step: Vector) -> Vector:
        return *SE3._nudge(x[:7], step[:6]), *plus(x[7:], step[6:])

    @classmethod
    def _apply(cls, x: Vector, point: Vector) -> Vector:
        return SE3._apply(x[:7], point)

    @classmethod
    def _apply_inverse(cls, x: Vector, point: Vector) -> Vector:
        return SE3._apply_inverse(x[:7], point)

    @classmethod
    def _magnitude(cls, x: Vector) -> Vector:
        return *SE3._magnitude(x[:7]), *map(jnp.abs, x[7:])

    @classmethod
    def _adjoint(cls, x: Vector) -> Matrix:
        unchanged = (tuple(int(i == j) for j in range(15)) for i in range(6, 15))
        return *(row + (0,) * 9 for row in SE3._adjoint(x[:7])), *unchanged

    @classmethod
    def _to_matrix(cls, x: Vector) -> Matrix:
        return SE3._to_matrix(x[:7])

    @classmethod
    def _from_matrix(cls, matrix: Matrix) -> Vector:
        return SE3._from_matrix(matrix) + (0,) * 9


def _joined(*parts: Array) -> Array:
    return jnp.concatenate(parts)


def _nudged(x: Array, step: Array) -> Array:
    of_pose, rest = jnp.split(step, [6])
    slopes = jax.jacfwd(stage, 2)(SE3._nudge, x[: ROTATION.stop], jnp.zeros(6, x.dtype))
    return x + jnp.concatenate([einsum("ij,j->i", slopes, of_pose), rest])
