"""Numbers that never underflow, and that autodiff gets right at zeros.

A likelihood is a polynomial in the probabilities, so a derivative at a zero is the mass of the paths through
that zero. Logarithms lose those paths, and plain floats underflow. Here each mass is `unit * size`: the size
is a constant that holds the magnitude, and the unit is linear in each probability and holds the derivatives.
Paths through no zero, one zero and two zeros are kept apart, each with its own size, so that paths which only
a derivative sees cannot swamp the real ones.
"""

from operator import methodcaller
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.maths import select
from jaxinf._core.records import record
from jaxinf.emissions import Evidence
from jaxinf.emissions.probabilities import is_zero
from jaxinf.hmm.numbers import Numbers, Scaled, Wide
from jaxinf.hmm.transitions import Transition

_ORDERS = 3  # enough for second derivatives at zeros


@record
class Weight(Numbers):
    """`unit * size`. A unit of zero marks a zero probability, whose size is as if it were one."""

    size: Wide
    unit: Array

    @classmethod
    def of(cls, probs: Array) -> "Weight":
        size = lax.stop_gradient(jnp.where(is_zero(probs), 1, probs))
        return cls(Wide.of(size), probs / size)

    @classmethod
    def of_evidence(cls, evidence: Evidence) -> tuple["Weight", Array]:
        """Each step's likelihoods over their largest, and its log, which is a constant."""
        log, factor = evidence
        constant = lax.stop_gradient(log)
        unit = jnp.exp(jnp.where(constant > -jnp.inf, log - constant, 0))
        shift = constant.max(-1, keepdims=True)
        shift = jnp.where(shift > -jnp.inf, shift, 0)
        return cls(Wide.exp(constant - shift), unit if factor is None else unit * factor), shift[..., 0]

    def __mul__(self, other: "Weight") -> "Weight":
        return Weight((self.size * other.size).tidied(), self.unit * other.unit)

    def real(self) -> Array:
        """As floats. The size of a zero is capped, so that even its square stays finite."""
        ceiling = int(0.4 * jnp.finfo(self.unit.dtype).maxexp)
        return self.unit * Wide(self.size.mantissa, jnp.minimum(self.size.exponent, ceiling)).real()


@record
class Graded(Numbers):
    """Masses by the number of zeros that their paths use. That is a first axis, which indexing skips."""

    size: Wide
    unit: Array

    @classmethod
    def of(cls, probs: Array) -> "Graded":
        ones = jnp.zeros((_ORDERS, *probs.shape), probs.dtype).at[0].set(1)
        return cls(Wide.of(ones), ones) * Weight.of(probs)

    @classmethod
    def zero(cls) -> Any:
        return cls(Wide.zero(), 0)  # type: ignore[arg-type]

    def __getitem__(self, index: Any) -> "Graded":
        return super().__getitem__((slice(None), *(index if isinstance(index, tuple) else (index,))))

    def __mul__(self, weight: Weight) -> "Graded":
        """Where the weight is zero, the paths move up by one order."""
        weight = weight[None]
        raised = self.rearranged(
            lambda part, zero: jnp.concatenate([jnp.full_like(part[:1], zero), part[:-1]])
        )
        moved = select(weight.unit < 0.5, raised, self)
        return Graded(moved.size * weight.size, moved.unit * weight.unit)

    def sum(self, axis: int) -> "Graded":
        """The sum along an axis, which is kept."""
        top = self.size.exponent.max(axis + 1, keepdims=True)
        shares = self.size.in_units_of(top)
        total, unit = (terms.sum(axis + 1, keepdims=True) for terms in (shares, self.unit * shares))
        return Graded(Wide(total, top), unit / jnp.where(total > 0, total, 1))

    def normalized(self) -> tuple["Graded", Array, Array]:
        """A vector over the mass of its real paths; that mass's unit, and the log of its size."""
        total = Graded(self.size[:1], self.unit[:1]).sum(0)
        return (
            Graded(self.size / total.size, self.unit / total.unit),
            total.unit[0, 0],
            total.size.log()[0, 0],
        )

    def real(self) -> Array:
        """As floats."""
        return Weight(self.size, self.unit).real().sum(0)

    def overlap(self, other: "Graded") -> Array:
        """The product of two vectors, as floats that sum to one."""
        size, unit = self.size[:, None] * other.size[None], self.unit[:, None] * other.unit[None]
        paths = jax.tree.map(lambda part: lax.collapse(part, 0, 2), Graded(size, unit))
        masses = paths.normalized()[0].real()
        return masses / masses.sum()


def moved_on(mass: Graded, transition: Transition) -> Graded:
    """The normalised mass times A."""
    return _pushed(mass, transition, methodcaller("forward"))


def moved_back(mass: Graded, transition: Transition) -> Graded:
    """The normalised mass times Aᵀ."""
    return _pushed(mass, transition, methodcaller("backward"))


def _pushed(mass: Graded, transition: Transition, product_of: methodcaller) -> Graded:
    # Without the checkpoints, reverse mode would keep a square table for each step.
    @jax.checkpoint
    def by_order(mass: Graded, transition: Transition) -> Graded:
        return product_of(transition).map(Weight.of).push(mass)

    @jax.checkpoint
    def as_floats(mass: Graded, transition: Transition) -> Graded:
        return Graded.of(product_of(transition).map(Scaled).push(Scaled(mass.real())).real())

    return transition.by_range(by_order, as_floats, mass, transition)
