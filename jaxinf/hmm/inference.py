"""The verbs that take a hidden Markov model and its observations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.status import Status, refuse_invalid
from jaxinf.hmm import derivatives
from jaxinf.hmm.chain import Chain, as_chain
from jaxinf.hmm.model import HMM, as_arguments, as_series, checks, vetted
from jaxinf.hmm.results import HMMFiltered, HMMPath, HMMSmoothed
from jaxinf.hmm.viterbi import best_path


def filter(model: HMM, observations: Any, *, mask: Any = None) -> HMMFiltered:
    """The probability of each state at each step, given the observations up to that step.

    Args:
        model: an `HMM`.
        observations: shape (time,) or (time, coordinates). NaN marks a missing value.
        mask: booleans of shape (time,) or of the observations' shape, false where a value is missing. Steps
            after the last observed one are padding: they change no result on the steps before them.

    >>> from jaxinf import emissions, hmm
    >>> model = hmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], emissions.Poisson([1.0, 5.0]))
    >>> [f"{p:.3f}" for p in hmm.filter(model, [0, 3, 6]).probs[:, 1]]
    ['0.018', '0.228', '0.991']

    Reference: L. Rabiner, "A tutorial on hidden Markov models", 1989, sections III-A and V-A.
    """
    return _call(_filter, model, observations, mask)


def smooth(model: HMM, observations: Any, *, mask: Any = None, pairwise: bool = False) -> HMMSmoothed:
    """The probability of each state at each step given all the observations, and the expected transitions.

    Args:
        model: an `HMM`.
        observations: shape (time,) or (time, coordinates). NaN marks a missing value.
        mask: as for `filter`. Padding adds nothing to the counts, and its `probs` are forecasts.
        pairwise: whether to return the joint probabilities of neighbouring states too, which take memory
            for time × states²; static under `jit`.

    >>> from jaxinf import emissions, hmm
    >>> model = hmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], emissions.Poisson([1.0, 5.0]))
    >>> posterior = hmm.smooth(model, [0, 3, 6])
    >>> [f"{p:.3f}" for p in posterior.probs[:, 1]]
    ['0.103', '0.721', '0.991']
    >>> print(f"{posterior.transition_counts.sum():.3f}")
    2.000

    Reference: L. Rabiner, "A tutorial on hidden Markov models", 1989, sections III-B and III-C.
    """
    return _call(partial(_smooth, pairwise=bool(pairwise)), model, observations, mask)


def log_likelihood(model: HMM, observations: Any, *, mask: Any = None) -> Array:
    """The log-probability of the observations, with no table of states by steps held in memory.

    Args:
        model: an `HMM`.
        observations: shape (time,) or (time, coordinates). NaN marks a missing value.
        mask: as for `filter`.

    Returns:
        A scalar: -inf for impossible data, and under a transformation NaN for an invalid argument. Either
        has a zero gradient. Derivatives treat each probability as a free parameter, zeros included.

    >>> import jax
    >>> from jaxinf import emissions, hmm
    >>> def of_rate(rate):
    ...     model = hmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], emissions.Poisson([1.0, rate]))
    ...     return hmm.log_likelihood(model, [0, 3, 6])
    >>> print(f"{of_rate(5.0):.3f} {jax.grad(of_rate)(5.0):.3f}")
    -7.507 -0.193

    Reference: O. Cappé, E. Moulines and T. Rydén, "Inference in Hidden Markov Models", 2005, chapter 10.
    """
    return _call(_log_likelihood, model, observations, mask, lambda outputs: outputs[1])[0]


def decode(model: HMM, observations: Any, *, mask: Any = None) -> HMMPath:
    """The most probable sequence of states, by the Viterbi algorithm.

    Args:
        model: an `HMM`.
        observations: shape (time,) or (time, coordinates). NaN marks a missing value.
        mask: as for `filter`. Over padding the path stays in its last state.

    >>> from jaxinf import emissions, hmm
    >>> model = hmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], emissions.Poisson([1.0, 5.0]))
    >>> hmm.decode(model, [0, 3, 6]).states.tolist()
    [0, 1, 1]

    Reference: L. Rabiner, "A tutorial on hidden Markov models", 1989, section III-B.
    """
    return _call(_decode, model, observations, mask)


def _call(
    compiled: Callable[..., Any],
    model: HMM,
    observations: Any,
    mask: Any,
    status_of: Callable[[Any], Array] = lambda result: result.status,
) -> Any:
    model, observations, mask = as_arguments(model, observations, mask)
    result = compiled(model, observations, mask)
    refuse_invalid(result, status_of(result), lambda: checks(model, as_series(observations, mask)))
    return result


def _on_chain(routine: Callable[[Chain], Any], model: HMM, observations: Array, mask: Any) -> tuple[Any, ...]:
    """What `routine` finds, its log-probability, and the status."""
    status, model, series = vetted(model, as_series(observations, mask))
    value, found = routine(as_chain(model, series, status == int(Status.SUCCESS)))
    return found, value, jnp.where(value == -jnp.inf, jnp.int32(Status.IMPOSSIBLE_OBSERVATIONS), status)


@jax.jit
def _filter(model: HMM, observations: Array, mask: Array | None) -> HMMFiltered:
    return HMMFiltered(*_on_chain(derivatives.filtered, model, observations, mask))


@partial(jax.jit, static_argnames="pairwise")
def _smooth(model: HMM, observations: Array, mask: Array | None, pairwise: bool) -> HMMSmoothed:
    routine = partial(derivatives.smoothed, pairwise=pairwise)
    marginals, value, status = _on_chain(routine, model, observations, mask)
    return HMMSmoothed(marginals.probs, marginals.transition_counts, marginals.pairwise, value, status)


@jax.jit
def _log_likelihood(model: HMM, observations: Array, mask: Array | None) -> tuple[Array, Array]:
    status, model, series = vetted(model, as_series(observations, mask))
    return derivatives.log_likelihood(model, series, status == int(Status.SUCCESS)), status


@jax.jit
def _decode(model: HMM, observations: Array, mask: Array | None) -> HMMPath:
    return HMMPath(*_on_chain(best_path, model, observations, mask))
