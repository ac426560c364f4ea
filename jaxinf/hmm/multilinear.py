"""The forward pass in a form that autodiff gets right at zeros. It is used only for its derivatives.

Smoothing is the gradient of this pass, so no backward recursion is written here.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxinf._core.associative import blocked_scan
from jaxinf._core.loop import put
from jaxinf._core.parallel import in_order_with_derivatives
from jaxinf.emissions import Evidence
from jaxinf.hmm.chain import Chain
from jaxinf.hmm.forward_backward import Marginals, Score
from jaxinf.hmm.graded import Graded, Weight
from jaxinf.hmm.numbers import Scaled, Wide
from jaxinf.hmm.summaries import for_lanes, summaries
from jaxinf.hmm.transitions import Transition, Varying


def filtered(chain: Chain) -> Float[Array, "time state"]:
    """The distribution of each state given the evidence so far."""
    return _forward(chain)[1]


def smoothed(chain: Chain, pairwise: bool) -> Marginals:
    """The posterior, as the gradient of the log-likelihood in the logs of the weights."""
    log, factor = chain.evidence
    transition = chain.operator.for_each(len(log) - 1) if pairwise else chain.operator

    def tilted(log: Array, tilt: Transition) -> tuple[Array, Array]:
        moves = transition.map(lambda leaf, tilt: leaf * jnp.exp(tilt), tilt)
        return _forward(chain._replace(transition=moves, evidence=Evidence(log, factor)))

    (probs, moves), forecasts = jax.grad(tilted, (0, 1), has_aux=True)(log, transition.map(jnp.zeros_like))
    probs = jnp.where((chain.times < chain.length)[:, None], probs, forecasts)
    return Marginals(probs, moves.total(), moves.table() if pairwise else None)


def scored(chain: Chain) -> Score:
    """The gradient of the log-likelihood."""

    def log_likelihood(fields: Score) -> Array:
        return _forward(Chain(*fields, chain.length, chain.valid, chain.order))[0]

    return jax.grad(log_likelihood)(Score(chain.initial, chain.operator, chain.evidence))


def _forward(chain: Chain) -> tuple[Array, Float[Array, "time state"]]:
    """The log-likelihood up to a constant, and the filtered probabilities."""
    weights, transition = Weight.of_evidence(chain.evidence)[0], chain.operator
    steps, states = chain.evidence.log.shape
    scaled = (
        in_order_with_derivatives(chain.order, _scaled, _scaled_parallel, steps, states)
        if steps > 1
        else _scaled
    )
    masses, scales = transition.by_range(
        jax.checkpoint(_by_order), jax.checkpoint(scaled), chain.initial, transition.forward(), weights
    )
    totals = masses.sum(1)
    terms = jnp.log(scales) + jnp.where(chain.times == chain.length - 1, jnp.log(totals), 0)
    return jnp.where(chain.times < chain.length, terms, 0).sum(), masses / totals[:, None]


def _scaled(initial: Array, moves: Any, weights: Weight) -> tuple[Array, Array]:
    """Each step's masses, and what they were divided by, for a chain that needs no range."""

    def step(move: Any, message: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
        joint = message * weight
        scale = joint.sum()
        masses = joint / scale
        return move.push(Scaled(masses)).real(), (masses, scale)

    return moves.map(Scaled).scan(step, jnp.ones_like(initial), _as_floats(initial, weights))[1]


def _scaled_parallel(block: int, initial: Array, moves: Any, weights: Weight) -> tuple[Array, Array]:
    """The same, parallel in time. The carry is the masses, since a summary fixes no more than a direction."""
    floats, moves = Scaled(_as_floats(initial, weights)), moves.map(Scaled)

    def advance(masses: Scaled, x: tuple[Any, Scaled]) -> Scaled:
        return (moves if x[0] is None else x[0]).push(masses) * x[1]

    def normalized(joint: Scaled) -> tuple[Scaled, tuple[Array, Array]]:
        scale = joint.value.sum()
        return type(joint)(joint.value / scale), (joint.value / scale, scale)

    start, first = normalized(for_lanes(floats[0]))
    xs = moves.stack if isinstance(moves, Varying) else None, floats[1:]
    rest = blocked_scan(
        lambda *pair: normalized(advance(*pair)), summaries(advance, start), start, xs, block=block
    )[1]
    return jax.tree.map(lambda own, others: jnp.concatenate([own[None], others]), first, rest)


def _as_floats(initial: Array, weights: Weight) -> Array:
    """Each step's weights over the largest that is not zero, with the initial distribution in the first."""
    weights = put(weights, 0, weights[0] * Weight.of(initial))
    mantissa, exponent = weights.size.mantissa, weights.size.exponent
    top = jnp.where(weights.unit < 0.5, -jnp.inf, exponent).max(1, keepdims=True)
    return Weight(Wide(mantissa, exponent - top), weights.unit).real()


def _by_order(initial: Array, moves: Any, weights: Weight) -> tuple[Array, Array]:
    """The same for any chain."""

    # Without the checkpoint, reverse mode would keep a square table for each step.
    @jax.checkpoint
    def step(move: Any, message: Graded, weight: Weight) -> tuple[Graded, tuple[Graded, Array]]:
        joint, scale, _ = (message * weight).normalized()
        return move.push(joint), (joint, scale)

    joints, scales = moves.map(Weight.of).scan(step, Graded.of(initial), weights)[1]
    # Converting within the loop would add a fifth to its time.
    return jax.vmap(Graded.real)(joints), scales
