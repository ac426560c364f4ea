"""What is known of each block of a structural model's state before any value is: its static structure."""

import abc
import dataclasses
from typing import Any, ClassVar

import numpy as np

from jaxinf.learning.patterns import FIXED, ZERO, Kind, Pattern


@dataclasses.dataclass(frozen=True)
class Block(abc.ABC):
    """Consecutive coordinates of the state, which no other block moves."""

    size: int
    is_diffuse: ClassVar[bool] = True

    @abc.abstractmethod
    def readouts(self) -> dict[str, np.ndarray]:
        """For each component, the vector or the matrix that takes it from the block."""

    @abc.abstractmethod
    def parameters(self, matrix: Any, cov: Any) -> dict[str, Any]:
        """The builder's arguments, from the block's transition stacked over time."""

    @abc.abstractmethod
    def noise(self) -> Pattern:
        """What is learnt of the block's covariance."""

    def coefficients(self) -> Pattern:
        """What is learnt of the block's matrix."""
        return Pattern(Kind.REAL, np.full((self.size, self.size), FIXED))


def diagonal_pattern(labels: Any) -> Pattern:
    """The pattern of a diagonal covariance."""
    return Pattern(Kind.COVARIANCE, np.where(np.eye(len(labels), dtype=bool), labels, ZERO))


def _first_alone(size: int) -> Pattern:
    return diagonal_pattern([0] + [FIXED] * (size - 1))


class Trend(Block):
    """A level and, if there are two coordinates, its slope."""

    def readouts(self) -> dict[str, np.ndarray]:
        return dict(zip(("level", "slope"), np.eye(self.size), strict=False))

    def parameters(self, matrix: Any, cov: Any) -> dict[str, Any]:
        return {f"{name}_variance": cov[0, i, i] for i, name in enumerate(self.readouts())}

    def noise(self) -> Pattern:
        return diagonal_pattern(range(self.size))


class DummySeasonal(Block):
    """The last period − 1 effects, newest first."""

    def readouts(self) -> dict[str, np.ndarray]:
        return {"seasonal": np.eye(self.size)[0]}

    def parameters(self, matrix: Any, cov: Any) -> dict[str, Any]:
        return {"seasonal_variance": cov[0, 0, 0]}

    def noise(self) -> Pattern:
        return _first_alone(self.size)


class TrigonometricSeasonal(DummySeasonal):
    """A pair for each harmonic, whose first member is seen. A harmonic of two steps has only that one."""

    def readouts(self) -> dict[str, np.ndarray]:
        return {"seasonal": 1.0 - np.arange(self.size) % 2}

    def noise(self) -> Pattern:
        return diagonal_pattern([0] * self.size)


class Autoregression(Block):
    """The last values, newest first."""

    is_diffuse = False

    def readouts(self) -> dict[str, np.ndarray]:
        return {"autoregression": np.eye(self.size)[0]}

    def parameters(self, matrix: Any, cov: Any) -> dict[str, Any]:
        return {"autoregression_coefficients": matrix[0, 0], "autoregression_variance": cov[0, 0, 0]}

    def noise(self) -> Pattern:
        return _first_alone(self.size)

    def coefficients(self) -> Pattern:
        places = np.arange(self.size)
        return Pattern(Kind.REAL, np.where(places[:, None] == 0, places[None], FIXED))


@dataclasses.dataclass(frozen=True)
class Motion(Block):
    """The position on each axis, and then the velocity on each."""

    is_isotropic: bool
    # In float64: a number, or bytes for irregular times, since a static field is hashed. None if traced.
    intervals: float | bytes | None = dataclasses.field(repr=False)

    def readouts(self) -> dict[str, np.ndarray]:
        return dict(zip(("position", "velocity"), np.split(np.eye(self.size), 2), strict=True))

    def parameters(self, matrix: Any, cov: Any) -> dict[str, Any]:
        axes = self.size // 2
        variances = cov.sum(0).diagonal()[axes:] / matrix[:, 0, axes].sum()
        return {"velocity_variance": variances[0] if self.is_isotropic else variances}

    def noise(self) -> Pattern:
        if self.intervals is None:
            raise ValueError(
                "constant_velocity was built from a traced dt or times, so a plain fit does not know the"
                " form of its noise: fit jaxinf.Parameterized with a function that builds it"
            )
        h = np.frombuffer(self.intervals) if isinstance(self.intervals, bytes) else np.array(self.intervals)
        if not h.any():
            return diagonal_pattern([FIXED] * self.size)
        axes = self.size // 2
        one_axis = diagonal_pattern(np.zeros(axes) if self.is_isotropic else np.arange(axes)).labels
        # Over the square of an interval, the scales stay in float32's range in any unit of time.
        scales = integrated_noise(h[..., None, None], axes) / h.max() ** 2
        return Pattern(Kind.COVARIANCE, np.broadcast_to(np.tile(one_axis, (2, 2)), scales.shape), scales)


def integrated_noise(interval: Any, axes: int) -> Any:
    """The covariance of (positions, velocities) that white acceleration adds over an interval.

    `interval` ends in two axes of length one.
    """
    of_position, between, of_velocity = (
        np.kron(np.array(entries, float), np.eye(axes)).astype(interval.dtype)[(None,) * (interval.ndim - 2)]
        for entries in ([[1 / 3, 0], [0, 0]], [[0, 1 / 2], [1 / 2, 0]], [[0, 0], [0, 1]])
    )
    return interval * (of_velocity + interval * (between + interval * of_position))
