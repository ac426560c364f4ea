"""What the verbs return for a hidden Markov model."""

from jax import Array
from jaxtyping import Float, Int

from jaxinf._core.records import record
from jaxinf._core.status import Result


@record
class HMMFiltered(Result):
    """The result of `filter`, or of `smooth` with a lag. After a failure `probs` is NaN.

    Attributes:
        probs: `probs[t, k]` is the probability of state k at step t, given the observations up to t + lag.
        log_likelihood: of the whole series; -inf if it is impossible, NaN if an argument is invalid.
        status: a code from `Status`.
    """

    probs: Float[Array, "time state"]
    log_likelihood: Float[Array, ""]
    status: Int[Array, ""]


@record
class HMMSmoothed(Result):
    """The result of `smooth`. After a failure the probabilities and counts are NaN.

    Attributes:
        probs: `probs[t, k]` is the probability of state k at step t, given all the observations.
        transition_counts: the expected number of moves from i to j, up to the last observed step. For
            a `Banded` transition it has the layout of `Banded.probs`, and so has each step of `pairwise`.
        pairwise: `pairwise[t, i, j]` is the probability of i at step t and j at step t + 1, and zero past
            the last observed step, so that it sums to `transition_counts`. None unless requested.
        log_likelihood: of the whole series; -inf if it is impossible, NaN if an argument is invalid.
        status: a code from `Status`.
    """

    probs: Float[Array, "time state"]
    transition_counts: Float[Array, "state target"]
    pairwise: Float[Array, "time-1 state target"] | None
    log_likelihood: Float[Array, ""]
    status: Int[Array, ""]


@record
class HMMPath(Result):
    """The result of `decode`. After a failure every state is -1.

    Attributes:
        states: the most probable sequence of states.
        log_probability: the log of the joint probability of that path and the observations, up to the last
            observed step; -inf if the series is impossible, NaN if an argument is invalid.
        status: a code from `Status`.
    """

    states: Int[Array, " time"]
    log_probability: Float[Array, ""]
    status: Int[Array, ""]


@record
class HMMForecast(Result):
    """The result of `forecast`, for each step after the series. After a failure the forecasts are NaN.

    Attributes:
        probs: of each state.
        observation_mean, observation_cov: the moments of the observation, which is a mixture over the states.
            None if the emission has no moments, as for symbols.
        log_likelihood: of the series; -inf if it is impossible, NaN if an argument is invalid.
        status: a code from `Status`.
    """

    probs: Float[Array, "steps state"]
    observation_mean: Float[Array, "steps coordinate"] | None
    observation_cov: Float[Array, "steps coordinate coordinate"] | None
    log_likelihood: Float[Array, ""]
    status: Int[Array, ""]
