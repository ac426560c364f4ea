"""Drawing a series from a model."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.arguments import as_count, float_dtype
from jaxinf._core.sample import Sample
from jaxinf._core.status import Check, Status, first_failure, refuse_invalid
from jaxinf.emissions.probabilities import thresholds
from jaxinf.hmm.model import HMM, as_model, checks, initial_of, vetted
from jaxinf.hmm.schedule import over_time
from jaxinf.hmm.transitions import Transition, as_operator, expect_moves


def sample(key: Array, model: HMM, steps: int) -> Sample:
    """Draw states and observations from a hidden Markov model.

    Args:
        key: a JAX random key.
        model: an `HMM` whose emission is not `LogLikelihoods`.
        steps: the length of the series; static under `jit`.

    Returns:
        A `Sample`. Nothing of probability zero is ever drawn. Counts and symbols are integers. For an invalid
        model under a transformation, integers are -1 and floats NaN.

    >>> import jax
    >>> from jaxinf import emissions, hmm
    >>> model = hmm.HMM([1, 0], [[0, 1], [1, 0]], emissions.Poisson([0.0, 50.0]))
    >>> states, counts = hmm.sample(jax.random.key(0), model, 4)
    >>> states.tolist(), (counts > 0).tolist()
    ([0, 1, 0, 1], [False, True, False, True])
    """
    model, steps = as_model(model, float_dtype(model)), as_count(steps, "steps")
    expect_moves(model.transition, steps, f"steps is {steps}")
    result = _sample(key, model, steps)
    refuse_invalid(result, result.status, lambda: [*checks(model), *range_checks(result.observations)])
    return result


@partial(jax.jit, static_argnames="steps")
def _sample(key: Array, model: HMM, steps: int) -> Sample:
    status, model, _ = vetted(model)
    chain_key, emission_key = jax.random.split(key)
    states = walk(chain_key, initial_of(model), as_operator(model.transition), steps)
    observations = model.emission.sample(emission_key, states)
    status = jnp.where(status == int(Status.SUCCESS), first_failure(range_checks(observations)), status)
    valid = status == int(Status.SUCCESS)
    blank = jnp.nan if jnp.issubdtype(observations.dtype, jnp.floating) else -1
    return Sample(jnp.where(valid, states, -1), jnp.where(valid, observations, blank), status)


def range_checks(observations: Array) -> list[Check]:
    """An emission marks a count that does not fit its dtype with -1."""
    if jnp.issubdtype(observations.dtype, jnp.floating):
        return []
    message = f"emission.rates holds a rate whose counts do not fit {observations.dtype}"
    return [Check(jnp.all(observations >= 0), Status.INVALID_EMISSION, message)]


def walk(key: Array, initial: Array, transition: Transition, steps: int) -> Array:
    """The states of a chain."""
    initial, moves = thresholds(initial), transition.map(thresholds)
    draws = jax.random.uniform(key, (steps,), initial.dtype)
    return over_time(_walk, len(initial))(moves, (initial <= draws[0]).sum(dtype=jnp.int32), draws)  # type: ignore[no-any-return]


def _walk(moves: Transition, first: Array, draws: Array) -> Array:
    def step(carry: tuple[Array, Array], draw: Array) -> tuple[tuple[Array, Array], Array]:
        t, state = carry
        state = jnp.where(t == 0, state, moves.at(t - 1).draw(state, draw))
        return (t + 1, state), state

    return lax.scan(step, (jnp.int32(0), first), draws)[1]
