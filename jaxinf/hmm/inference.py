"""The verbs that take a hidden Markov model and its observations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.arguments import as_count, as_lag
from jaxinf._core.maths import einsum, nan_unless
from jaxinf._core.parallel import Order, as_order
from jaxinf._core.sample import PosteriorSample
from jaxinf._core.status import Status, refuse_invalid
from jaxinf.hmm import derivatives
from jaxinf.hmm.chain import Chain, as_chain
from jaxinf.hmm.fixed_lag import lagged
from jaxinf.hmm.model import HMM, as_arguments, as_series, checks, stand_ins, vetted
from jaxinf.hmm.posterior_paths import drawn_paths
from jaxinf.hmm.results import HMMFiltered, HMMForecast, HMMPath, HMMSmoothed
from jaxinf.hmm.viterbi import best_path


def filter(model: HMM, observations: Any, *, mask: Any = None, method: Order = None) -> HMMFiltered:
    """The probability of each state at each step, given the observations up to that step.

    Args:
        model: an `HMM`.
        observations: shape (time,) or (time, coordinates). NaN marks a missing value.
        mask: booleans of shape (time,) or of the observations' shape, false where a value is missing. Steps
            after the last observed one are padding: they change no result on the steps before them.
        method: `Sequential()` or `Parallel()`. The default picks by platform and size.

    >>> from jaxinf import emissions, hmm
    >>> model = hmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], emissions.Poisson([1.0, 5.0]))
    >>> [f"{p:.3f}" for p in hmm.filter(model, [0, 3, 6]).probs[:, 1]]
    ['0.018', '0.228', '0.991']

    Reference: L. Rabiner, "A tutorial on hidden Markov models", 1989, sections III-A and V-A.
    """
    return _call(partial(_filter, order=as_order(method)), model, observations, mask)


def smooth(
    model: HMM, observations: Any, *, mask: Any = None, pairwise: bool = False, method: Order = None
) -> HMMSmoothed:
    """The probability of each state at each step given all the observations, and the expected transitions.

    Args:
        model: an `HMM`.
        observations: shape (time,) or (time, coordinates). NaN marks a missing value.
        mask, method: as for `filter`. Padding adds nothing to the counts, and its `probs` are forecasts.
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
    return _call(partial(_smooth, pairwise=bool(pairwise), order=as_order(method)), model, observations, mask)


def log_likelihood(model: HMM, observations: Any, *, mask: Any = None, method: Order = None) -> Array:
    """The log-probability of the observations, with no table of states by steps held in memory.

    Args:
        model: an `HMM`.
        observations: shape (time,) or (time, coordinates). NaN marks a missing value.
        mask, method: as for `filter`.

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
    return _call(
        partial(_log_likelihood, order=as_order(method)),
        model,
        observations,
        mask,
        lambda outputs: outputs[1],
    )[0]


def decode(model: HMM, observations: Any, *, mask: Any = None, method: Order = None) -> HMMPath:
    """The most probable sequence of states, by the Viterbi algorithm.

    Args:
        model: an `HMM`.
        observations: shape (time,) or (time, coordinates). NaN marks a missing value.
        mask, method: as for `filter`. Over padding the path stays in its last state.

    >>> from jaxinf import emissions, hmm
    >>> model = hmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], emissions.Poisson([1.0, 5.0]))
    >>> hmm.decode(model, [0, 3, 6]).states.tolist()
    [0, 1, 1]

    Reference: L. Rabiner, "A tutorial on hidden Markov models", 1989, section III-B.
    """
    return _call(partial(_decode, order=as_order(method)), model, observations, mask)


def fixed_lag_smoother(model: HMM, observations: Any, lag: int, *, mask: Any = None) -> HMMFiltered:
    """The probability of each state at each step, given the observations up to `lag` steps later.

    Args:
        model, observations, mask: as for `filter`.
        lag: a number of steps, each of which costs one more pass over the series; static under `jit`.

    >>> from jaxinf import emissions, hmm
    >>> model = hmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], emissions.Poisson([1.0, 5.0]))
    >>> [f"{p:.3f}" for p in hmm.fixed_lag_smoother(model, [0, 3, 6], lag=1).probs[:, 1]]
    ['0.034', '0.721', '0.991']
    """
    return _call(partial(_fixed_lag_smoother, lag=as_lag(lag)), model, observations, mask)


def forecast(model: HMM, observations: Any, steps: int, *, mask: Any = None) -> HMMForecast:
    """The probabilities of the states, and the moments of the observations, at the steps after a series.

    Args:
        model: an `HMM`. A `TimeVarying` transition covers the series and the steps after it.
        observations, mask: as for `filter`. Missing steps at the end count as part of the series.
        steps: how far to look ahead; static under `jit`.

    >>> from jaxinf import emissions, hmm
    >>> model = hmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], emissions.Poisson([1.0, 5.0]))
    >>> [f"{mean:.2f}" for mean in hmm.forecast(model, [0, 3, 6], 2).observation_mean[:, 0]]
    ['4.57', '4.26']

    Reference: W. Zucchini, I. MacDonald and R. Langrock, "Hidden Markov Models for Time Series", chapter 5.
    """
    steps = as_count(steps, "steps")
    return _call(partial(_forecast, steps=steps), model, observations, mask, ahead=steps)


def sample_posterior(
    key: Array, model: HMM, observations: Any, draws: int | None = None, *, mask: Any = None
) -> PosteriorSample:
    """Draw whole paths of states given the observations. After a failure every state is -1.

    Args:
        key: a JAX random key.
        model, observations, mask: as for `filter`. Over padding the paths go on as the chain would.
        draws: the number of paths, which become a first axis; static under `jit`. By default there is one.

    >>> import jax
    >>> from jaxinf import emissions, hmm
    >>> model = hmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], emissions.Poisson([1.0, 5.0]))
    >>> hmm.sample_posterior(jax.random.key(0), model, [0, 3, 6], draws=100).states.shape
    (100, 3)

    Reference: S. Chib, Journal of Econometrics 75(1), 1996.
    """
    draws = None if draws is None else as_count(draws, "draws")
    return _call(partial(_sample_posterior, key, draws=draws), model, observations, mask)


def _call(
    compiled: Callable[..., Any],
    model: HMM,
    observations: Any,
    mask: Any,
    status_of: Callable[[Any], Array] = lambda result: result.status,
    ahead: int = 0,
) -> Any:
    model, observations, mask = as_arguments(model, observations, mask, ahead)
    result = compiled(model, observations, mask)
    refuse_invalid(result, status_of(result), lambda: checks(model, as_series(observations, mask)))
    return result


def _on_chain(
    routine: Callable[[Chain], Any], model: HMM, observations: Array, mask: Any, order: Order = None
) -> tuple[Any, ...]:
    """What `routine` finds, its log-probability, and the status."""
    status, model, series = vetted(model, as_series(observations, mask))
    value, found = routine(as_chain(model, series, status == int(Status.SUCCESS), order))
    return found, value, jnp.where(value == -jnp.inf, jnp.int32(Status.IMPOSSIBLE_OBSERVATIONS), status)


@jax.jit
def _filter(model: HMM, observations: Array, mask: Array | None, order: Order = None) -> HMMFiltered:
    return HMMFiltered(*_on_chain(derivatives.filtered, model, observations, mask, order))


@partial(jax.jit, static_argnames="pairwise")
def _smooth(
    model: HMM, observations: Array, mask: Array | None, pairwise: bool, order: Order = None
) -> HMMSmoothed:
    routine = partial(derivatives.smoothed, pairwise=pairwise)
    marginals, value, status = _on_chain(routine, model, observations, mask, order)
    return HMMSmoothed(marginals.probs, marginals.transition_counts, marginals.pairwise, value, status)


@jax.jit
def _log_likelihood(
    model: HMM, observations: Array, mask: Array | None, order: Order = None
) -> tuple[Array, Array]:
    status, model, series = vetted(model, as_series(observations, mask))
    return derivatives.log_likelihood(model, series, status == int(Status.SUCCESS), order), status


@jax.jit
def _decode(model: HMM, observations: Array, mask: Array | None, order: Order = None) -> HMMPath:
    return HMMPath(*_on_chain(best_path, model, observations, mask, order))


@partial(jax.jit, static_argnames="lag")
def _fixed_lag_smoother(model: HMM, observations: Array, mask: Array | None, lag: int) -> HMMFiltered:
    if lag == 0:
        return _filter(model, observations, mask)
    if lag < len(observations) - 1:
        return HMMFiltered(*_on_chain(partial(lagged, lag=lag), model, observations, mask))
    posterior = _smooth(model, observations, mask, pairwise=False)
    return HMMFiltered(posterior.probs, posterior.log_likelihood, posterior.status)


@partial(jax.jit, static_argnames="steps")
def _forecast(model: HMM, observations: Array, mask: Array | None, steps: int) -> HMMForecast:
    series = jnp.pad(as_series(observations, mask), [(0, steps), (0, 0)], constant_values=jnp.nan)
    filtered = _filter(model, series, None)
    probs, mixed = filtered.probs[-steps:], (None, None)
    emission, safe_probs = stand_ins(filtered.status, (model.emission, probs))[0]
    if (moments := emission.moments()) is not None:
        mixed = nan_unless(filtered.success, mixed_moments(safe_probs, *moments))
    return HMMForecast(probs, *mixed, filtered.log_likelihood, filtered.status)


def mixed_moments(probs: Array, means: Array, covs: Array) -> tuple[Array, Array]:
    """The mean and covariance of each step's mixture. The spread is centred, so that nothing cancels."""
    mean = einsum("tk,kd->td", probs, means)
    offsets = means[None] - mean[:, None]
    between = einsum("tkd,tke->tde", probs[:, :, None] * offsets, offsets)
    return mean, einsum("tk,kde->tde", probs, covs) + 0.5 * (between + between.mT)


@partial(jax.jit, static_argnames="draws")
def _sample_posterior(
    key: Array, model: HMM, observations: Array, mask: Array | None, draws: int | None
) -> PosteriorSample:
    routine = partial(drawn_paths, key=key, draws=draws or 1)
    states, value, status = _on_chain(routine, model, observations, mask)
    return PosteriorSample(states if draws else states[0], value, status)
