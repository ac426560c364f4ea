"""The stationary distribution, by the elimination of Grassmann, Taksar and Heyman.

It never subtracts, so each probability has all its digits however weakly the parts of the chain are joined.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxinf._core.arguments import float_dtype
from jaxinf._core.loop import at
from jaxinf._core.maths import einsum, select
from jaxinf._core.rules import with_its_rule
from jaxinf._core.status import Check, Status, first_failure, refuse_invalid
from jaxinf.emissions.probabilities import is_zero
from jaxinf.hmm.numbers import Scaled, Wide
from jaxinf.hmm.transitions import Transition, Varying, as_operator


def stationary(transition: Any) -> Float[Array, " state"]:
    """The distribution that a transition leaves unchanged. Periods and transient states are allowed.

    Args:
        transition: shape (states, states), or a `Banded`. Either takes time for states³.

    Returns:
        Shape (states,). If there is more than one such distribution, or the transition is invalid, a plain
        call raises `ValueError`, and under a transformation the result is NaN with zero derivatives. The
        diagonal is taken to be what the rest of its row leaves, so derivatives in it are zero.

    >>> from jaxinf import hmm
    >>> [f"{p:.2f}" for p in hmm.stationary([[1.0, 1e-20], [3e-20, 1.0]])]
    ['0.75', '0.25']

    Reference: W. Grassmann, M. Taksar and D. Heyman, Operations Research 33(5), 1985.
    """
    operator = as_operator(transition).as_arrays(float_dtype(transition))
    expect_constant(operator)
    probs, status = _stationary(operator)
    refuse_invalid(probs, status, lambda: [*operator.checks(), uniqueness_check(operator)])
    return probs


@jax.jit
def _stationary(transition: Transition) -> tuple[Array, Array]:
    status = first_failure([*transition.checks(), uniqueness_check(transition)])
    valid = status == int(Status.SUCCESS)
    return jnp.where(valid, equilibrium(jnp.where(valid, transition.dense(), 1)), jnp.nan), status


def expect_constant(transition: Transition) -> None:
    """Raise `ValueError` for a transition that changes with time."""
    if isinstance(transition, Varying):
        raise ValueError(
            "transition is a TimeVarying, which has no stationary distribution: "
            "take hmm.stationary of one of its values"
        )


def uniqueness_check(transition: Transition) -> Check:
    """The condition for there to be only one stationary distribution."""
    message = (
        "transition has more than one stationary distribution, because no state can be reached from all the "
        "others: give initial as probabilities"
    )
    return Check(_reached_from_all(transition.dense()).any(), Status.INVALID_INITIAL, message)


def _reached_from_all(matrix: Array) -> Bool[Array, " state"]:
    def doubled(_: Array, reaches: Array) -> Array:
        paths = reaches.astype(jnp.float32)
        return einsum("ij,jk->ik", paths, paths) > 0

    neighbours = ~is_zero(matrix) | jnp.eye(len(matrix), dtype=bool)
    return lax.fori_loop(0, (len(matrix) - 1).bit_length(), doubled, neighbours).all(0)


@jax.custom_jvp
def equilibrium(matrix: Float[Array, "state state"]) -> Float[Array, " state"]:
    """The stationary distribution of a matrix that has only one."""
    # Wide numbers keep a chain of rare moves, whose product underflows, from cutting the chain in two.
    return _eliminated(Wide, matrix, jnp.argsort(~_reached_from_all(matrix)))


@equilibrium.defjvp
def _equilibrium_rule(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # Solving for the derivative would subtract. Keeping likely states longest keeps floats in range.
    probs = with_its_rule(equilibrium, *primals)
    order = jnp.argsort(-lax.stop_gradient(probs))
    return probs, jax.jvp(lambda matrix: _eliminated(Scaled, matrix, order), primals, tangents)[1]


def _eliminated(kind: Any, matrix: Array, order: Array) -> Array:
    """Remove the states from the last in `order` to the second, then put them back. All reach the first."""
    states = jnp.arange(len(matrix), dtype=jnp.int32)

    def remove(moves: Any, state: Array) -> tuple[Any, tuple[Any, Any]]:
        remaining = kind.of((states < state).astype(matrix.dtype))
        out = at(moves, state) * remaining
        into = jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, state, 1, False), moves) * remaining
        leaving = out.sum(0)
        return moves + into[:, None] * _over(out, leaving)[None], (into, leaving)

    def restore(probs: Any, removed: tuple[Array, tuple[Any, Any]]) -> tuple[Any, None]:
        state, (into, leaving) = removed
        return select(states == state, _over((probs * into).sum(0), leaving), probs), None

    removed = lax.scan(remove, kind.of(matrix[order][:, order]), states[1:], reverse=True)[1]
    probs = lax.scan(restore, kind.of((states == 0).astype(matrix.dtype)), (states[1:], removed))[0]
    return (probs / probs.sum(0)).real()[jnp.argsort(order)]


def _over(numbers: Any, divisor: Any) -> Any:
    if isinstance(divisor, Wide):
        return numbers / divisor
    # The derivative of a quotient squares the divisor, which is first brought to one.
    lost = is_zero(divisor.value)
    size = lax.stop_gradient(jnp.where(lost, 1, divisor.value))
    return Scaled(numbers.value / size) / Scaled(jnp.where(lost, 1, divisor.value / size))
