"""The forward pass in a form that autodiff gets right at zeros. It is used only for its derivatives.

The likelihood is a polynomial in the probabilities, so a derivative at a zero is the mass of the paths
through that zero. Logarithms lose those paths, and plain floats underflow. Here each mass is
`unit * exp(gauge)`: the gauge is a constant that holds the magnitude, and the unit is linear in each
probability and holds the derivatives. Paths through no zero, one zero and two zeros are kept apart, each
with its own gauge, so that paths which only a derivative sees cannot swamp the real ones.

Smoothing is the gradient of this pass, so no backward recursion is written here.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.maths import matmul
from jaxinf.emissions import Evidence
from jaxinf.emissions.probabilities import as_evidence
from jaxinf.hmm.chain import Chain, needs_range
from jaxinf.hmm.forward_backward import Marginals, Score

_ORDERS = 3  # enough for second derivatives at zeros


def filtered(chain: Chain) -> Float[Array, "time state"]:
    """The distribution of each state given the evidence so far."""
    return _forward(chain, jnp.zeros_like(chain.transition))[1]


def smoothed(chain: Chain, pairwise: bool) -> Marginals:
    """The posterior, as the gradient of the log-likelihood in the logs of the weights."""
    log, factor = chain.evidence
    tilt = jnp.zeros(((len(log),) if pairwise else ()) + chain.transition.shape, log.dtype)

    def tilted(log: Array, tilt: Array) -> tuple[Array, Array]:
        return _forward(chain._replace(evidence=Evidence(log, factor)), tilt)

    (probs, moves), forecasts = jax.grad(tilted, (0, 1), has_aux=True)(log, tilt)
    probs = jnp.where((chain.times < chain.length)[:, None], probs, forecasts)
    return Marginals(probs, moves.sum(0), moves[:-1]) if pairwise else Marginals(probs, moves, None)


def scored(chain: Chain) -> Score:
    """The gradient of the log-likelihood."""

    def log_likelihood(fields: Score) -> Array:
        return _forward(Chain(*fields, chain.length, chain.valid), jnp.zeros_like(chain.transition))[0]

    return jax.grad(log_likelihood)(Score(chain.initial, chain.transition, chain.evidence))


class _Mass(NamedTuple):
    """`unit * exp(gauge)`. A unit of zero marks a zero probability, whose gauge is as if it were one."""

    gauge: Array
    unit: Array


def _forward(chain: Chain, tilt: Array) -> tuple[Array, Float[Array, "time state"]]:
    """The log-likelihood up to a constant, and the filtered probabilities.

    `tilt` is zero. It is added to the log of the transition matrix, at every step or at each one.
    """
    log, factor = chain.evidence
    gauge = lax.stop_gradient(log)
    unit = jnp.exp(jnp.where(gauge > -jnp.inf, log - gauge, 0))
    weights = _Mass(gauge - gauge.max(1, keepdims=True), unit if factor is None else unit * factor)
    transition, tilts = (
        (chain.transition, tilt) if tilt.ndim == 3 else (chain.transition * jnp.exp(tilt), None)
    )
    masses, scales = lax.cond(
        needs_range(chain.transition),
        jax.checkpoint(_by_order),
        jax.checkpoint(_scaled),
        _Mass(*as_evidence(chain.initial)),
        transition,
        weights,
        tilts,
    )
    totals = masses.sum(1)
    terms = jnp.log(scales) + jnp.where(chain.times == chain.length - 1, jnp.log(totals), 0)
    return jnp.where(chain.times < chain.length, terms, 0).sum(), masses / totals[:, None]


def _scaled(initial: _Mass, transition: Array, weights: _Mass, tilts: Array | None) -> tuple[Array, Array]:
    """Each step's masses, and what they were divided by, for a chain that needs no range."""
    gauge, unit = (
        weights.gauge.at[0].add(initial.gauge),
        weights.unit.at[0].set(weights.unit[0] * initial.unit),
    )
    top = jnp.where(unit < 0.5, -jnp.inf, gauge).max(1, keepdims=True)

    def step(message: Array, row: tuple[Array, Any]) -> tuple[Array, tuple[Array, Array]]:
        joint = message * row[0]
        scale = joint.sum()
        masses = joint / scale
        return matmul(masses, transition if row[1] is None else transition * jnp.exp(row[1])), (masses, scale)

    return lax.scan(step, jnp.ones_like(initial.unit), (_value(_Mass(gauge - top, unit)), tilts))[1]


def _by_order(initial: _Mass, transition: Array, weights: _Mass, tilts: Array | None) -> tuple[Array, Array]:
    """The same for any chain. The leading axis of a message is the number of zeros that its paths use."""
    moves = _Mass(*as_evidence(transition))

    # Without the checkpoint, reverse mode would keep a square table for each step.
    @jax.checkpoint
    def step(message: _Mass, row: tuple[_Mass, Any]) -> tuple[_Mass, tuple[Array, Array]]:
        joint = _times(message, row[0])
        total = _total(_Mass(joint.gauge[:1], joint.unit[:1]))
        joint = _Mass(joint.gauge - total.gauge[0], joint.unit / total.unit[0])
        tilted = moves if row[1] is None else _Mass(moves.gauge, moves.unit * jnp.exp(row[1]))
        paths = _times(_Mass(joint.gauge[:, :, None], joint.unit[:, :, None]), tilted)
        return _total(paths), (_value(joint).sum(0), total.unit[0])

    gauge = jnp.full((_ORDERS, len(transition)), -jnp.inf, transition.dtype).at[0].set(0)
    return lax.scan(step, _times(_Mass(gauge, jnp.exp(gauge)), initial), (weights, tilts))[1]


def _times(message: _Mass, weight: _Mass) -> _Mass:
    """The product. Where the weight is zero, the paths move up by one order."""
    zero = weight.unit[None] < 0.5

    def moved(part: Array, empty: float) -> Array:
        return jnp.where(zero, jnp.concatenate([jnp.full_like(part[:1], empty), part[:-1]]), part)

    return _Mass(
        moved(message.gauge, -jnp.inf) + weight.gauge[None], moved(message.unit, 0) * weight.unit[None]
    )


def _total(terms: _Mass) -> _Mass:
    """The sum over the axis after the orders."""
    top = terms.gauge.max(1, keepdims=True)
    shares = jnp.exp(terms.gauge - jnp.where(top > -jnp.inf, top, 0))
    size = jnp.maximum(shares.sum(1), 1)
    return _Mass(top[:, 0] + jnp.log(size), (terms.unit * shares).sum(1) / size)


def _value(mass: _Mass) -> Array:
    """The mass as a float. The gauge of a zero is capped, so that even its square stays finite."""
    return mass.unit * jnp.exp(jnp.minimum(mass.gauge, 0.4 * jnp.log(jnp.finfo(mass.gauge.dtype).max)))
