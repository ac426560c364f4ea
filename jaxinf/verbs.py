"""The verbs that every sequence model shares. Each hands a model to the engine for its type.

All work under `jit`, `vmap` and differentiation. A wrong shape raises `ValueError`. So does an invalid value
in a plain call; under a transformation it gives a `status` and NaN instead.
"""

from types import ModuleType
from typing import Any, overload

from jax import Array

from jaxinf import families, hmm, kalman
from jaxinf._core.sample import Sample
from jaxinf.families import Expandable
from jaxinf.hmm import HMM, HMMFiltered, HMMPath, HMMSmoothed
from jaxinf.kalman import GaussianFiltered, GaussianSmoothed, LinearGaussianSSM
from jaxinf.learning import Sequences, front
from jaxinf.learning.sequences import as_sequences
from jaxinf.observed import VAR, MarkovChain, chain, var

Model = LinearGaussianSSM | HMM | Expandable | MarkovChain | VAR
ENGINES: dict[type, ModuleType] = {
    LinearGaussianSSM: kalman,
    HMM: hmm,
    Expandable: families,
    MarkovChain: chain,
    VAR: var,
}


@overload
def filter(
    model: LinearGaussianSSM, observations: Any, *, inputs: Any = ..., mask: Any = ..., method: Any = ...
) -> GaussianFiltered: ...
@overload
def filter(
    model: HMM | Expandable, observations: Any, *, inputs: Any = ..., mask: Any = ...
) -> HMMFiltered: ...
def filter(
    model: Model, observations: Any, *, inputs: Any = None, mask: Any = None, method: Any = None
) -> Any:
    """The distribution of each state given the observations up to its step, and the log-likelihood.

    Args:
        model: a `LinearGaussianSSM`, an `HMM` or one of its relatives.
        observations: shape (time,) or (time, coordinates). NaN marks a missing value.
        inputs: shape (time,) or (time, inputs), for a model that takes them. `inputs[t]` drives the
            move into step t, and emission t.
        mask: booleans of shape (time,) or of the observations' shape, false where a value is missing.
        method: for a `LinearGaussianSSM`, `InformationFilter()` in place of the Kalman filter.

    Returns:
        A record with `log_likelihood` and `status`, and `mean` and `cov` or, for discrete states, `probs`.

    >>> import jaxinf as ji
    >>> step = ji.LinearGaussian(1.0, 1.0)
    >>> walk = ji.LinearGaussianSSM(ji.Gaussian(0.0, 1.0), transition=step, emission=step)
    >>> [f"{mean:.2f}" for mean in ji.filter(walk, [1.0, float("nan"), 4.0]).mean[:, 0]]
    ['0.50', '0.50', '3.00']

    Reference: Bishop, Pattern Recognition and Machine Learning, sections 13.2.4 and 13.3.1.
    """
    if method is not None:
        return _by_method("filter", model, method)(
            model, observations, method, mask=mask, **_inputs(model, inputs)
        )
    return _verb("filter", model)(model, observations, mask=mask, **_inputs(model, inputs))


@overload
def smooth(
    model: LinearGaussianSSM, observations: Any, *, inputs: Any = ..., mask: Any = ..., lag: int | None = ...
) -> GaussianSmoothed: ...
@overload
def smooth(
    model: HMM, observations: Any, *, mask: Any = ..., pairwise: bool = ..., lag: int | None = ...
) -> HMMSmoothed: ...
@overload
def smooth(
    model: Expandable,
    observations: Any,
    *,
    inputs: Any = ...,
    mask: Any = ...,
    pairwise: bool = ...,
    lag: int | None = ...,
    method: Any = ...,
) -> Any: ...
def smooth(
    model: Model,
    observations: Any,
    *,
    inputs: Any = None,
    mask: Any = None,
    pairwise: bool = False,
    lag: int | None = None,
    method: Any = None,
) -> Any:
    """The distribution of each state given all the observations, and the log-likelihood.

    Args:
        model, observations, inputs, mask: as for `filter`.
        pairwise: for an `HMM`, whether to return the joint probabilities of neighbouring states, which take
            memory for time × states². A Gaussian model always returns its `lag_one_cov`.
        lag: if given, each state is conditioned on only this many later steps, and the result has the fields
            of `filter`; static under `jit`.
        method: an approximation, for a model that has one.

    Returns:
        The fields that `filter` returns, with `lag_one_cov` or, for discrete states, `transition_counts`.

    >>> import jaxinf as ji
    >>> step = ji.LinearGaussian(1.0, 1.0)
    >>> walk = ji.LinearGaussianSSM(ji.Gaussian(0.0, 1.0), transition=step, emission=step)
    >>> [f"{mean:.2f}" for mean in ji.smooth(walk, [1.0, float("nan"), 4.0]).mean[:, 0]]
    ['1.00', '2.00', '3.00']

    Reference: Bishop, Pattern Recognition and Machine Learning, sections 13.2.2 and 13.3.1.
    """
    if method is not None:
        if pairwise or lag is not None:
            raise ValueError("method is given with pairwise or lag, which only exact smoothing has")
        return _by_method("smooth", model, method)(
            model, observations, method, mask=mask, **_inputs(model, inputs)
        )
    if lag is not None:
        if pairwise:
            raise ValueError("pairwise and lag are both given, but a fixed lag has no joint posterior")
        return _verb("fixed_lag_smoother", model)(
            model, observations, lag, mask=mask, **_inputs(model, inputs)
        )
    options = _inputs(model, inputs) | ({"pairwise": pairwise} if isinstance(model, HMM | Expandable) else {})
    return _verb("smooth", model)(model, observations, mask=mask, **options)


def log_likelihood(model: Model, observations: Any, *, inputs: Any = None, mask: Any = None) -> Array:
    """log p(observations), a scalar, without storing any state along the way.

    Args:
        model, inputs, mask: as for `filter`.
        observations: as for `filter`, or `Sequences`, whose log-likelihoods are added.

    Returns:
        The log-likelihood: -inf for impossible data, and NaN after any other failure, whose status `filter`
        gives. A failure has zero gradient.

    >>> import jax, jaxinf as ji
    >>> def of_noise(variance):
    ...     step, sensor = ji.LinearGaussian(1.0, 1.0), ji.LinearGaussian(1.0, variance)
    ...     return ji.log_likelihood(ji.LinearGaussianSSM(ji.Gaussian(0.0, 1.0), step, sensor), [2.0])
    >>> print(f"{of_noise(1.0):.3f} {jax.grad(of_noise)(1.0):.3f}")
    -2.266 0.250
    """
    if isinstance(observations, Sequences):
        data = as_sequences(observations, inputs, mask)
        return front.log_likelihood(engine_of(model).FAMILY.for_data(model, data), model, data)
    return _verb("log_likelihood", model)(model, observations, mask=mask, **_inputs(model, inputs))


def decode(model: HMM | Expandable, observations: Any, *, inputs: Any = None, mask: Any = None) -> HMMPath:
    """The most probable sequence of discrete states, by the Viterbi algorithm.

    Args:
        model: an `HMM`, or one of its relatives.
        observations, inputs, mask: as for `filter`.

    >>> import jaxinf as ji
    >>> model = ji.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], ji.emissions.Poisson([1.0, 5.0]))
    >>> print(ji.decode(model, [0, 1, 6, 4]).states)
    [0 0 1 1]

    Reference: Bishop, Pattern Recognition and Machine Learning, section 13.2.5.
    """
    if isinstance(model, LinearGaussianSSM):
        raise ValueError("model has no discrete states to decode: its most probable path is smooth(...).mean")
    return _verb("decode", model)(model, observations, mask=mask, **_inputs(model, inputs))


def sample(key: Array, model: Model, steps: int, *, inputs: Any = None) -> Sample:
    """Simulate states and observations.

    Args:
        key: a JAX random key.
        model, inputs: as for `filter`.
        steps: the length of the series; static under `jit`.

    >>> import jax, jaxinf as ji
    >>> step = ji.LinearGaussian(1.0, 1.0)
    >>> walk = ji.LinearGaussianSSM(ji.Gaussian(0.0, 1.0), transition=step, emission=step)
    >>> states, observations = ji.sample(jax.random.key(0), walk, 50)
    >>> states.shape, observations.shape
    ((50, 1), (50, 1))
    """
    return _verb("sample", model)(key, model, steps, **_inputs(model, inputs))


def forecast(model: Model, observations: Any, steps: int, *, inputs: Any = None, mask: Any = None) -> Any:
    """The distribution of the states and observations at the `steps` steps after a series.

    Args:
        model, observations, mask: as for `filter`.
        steps: how far to look ahead; static under `jit`.
        inputs: for the series and the steps after it. So must a `TimeVarying` parameter be.

    Returns:
        A record with `observation_mean` and `observation_cov`, and `mean` and `cov` or, for discrete states,
        `probs`. Its `log_likelihood` is that of the series.
    """
    return _verb("forecast", model)(model, observations, steps, mask=mask, **_inputs(model, inputs))


def sample_posterior(
    key: Array,
    model: Model,
    observations: Any,
    draws: int | None = None,
    *,
    inputs: Any = None,
    mask: Any = None,
) -> Any:
    """Draw whole paths of states given the observations.

    Args:
        key: a JAX random key.
        model, observations, inputs, mask: as for `filter`.
        draws: the number of paths, which become a first axis; static under `jit`. By default there is one.

    Returns:
        A record with `states`, `log_likelihood` and `status`.
    """
    return _verb("sample_posterior", model)(
        key, model, observations, draws, mask=mask, **_inputs(model, inputs)
    )


def innovations(model: Model, observations: Any, *, inputs: Any = None, mask: Any = None) -> Any:
    """How each observation differs from its prediction, and each step's share of the log-likelihood.

    Args:
        model: a `LinearGaussianSSM`.
        observations, inputs, mask: as for `filter`.
    """
    return _verb("innovations", model)(model, observations, mask=mask, **_inputs(model, inputs))


def begin(model: Model, *, lag: int = 0) -> Any:
    """The belief about the first state, before anything is observed. `update` and `predict` carry it on.

    Args:
        model: as for `filter`, with constant parameters. Each later call may pass other values.
        lag: for fixed-lag smoothing, how many earlier states the belief covers too; static under `jit`.
    """
    return _verb("begin", model)(model, lag=lag)


def update(model: Model, belief: Any, observation: Any, *, inputs: Any = None, mask: Any = None) -> Any:
    """The belief after one observation of the present state. Its `log_likelihood` is a running total.

    Args:
        model: as for `begin`.
        belief: from `begin`, `predict` or `update`.
        observation, inputs, mask: as for `filter`, without the axis of time.
    """
    return _verb("update", model)(model, belief, observation, mask=mask, **_inputs(model, inputs))


def predict(model: Model, belief: Any, *, inputs: Any = None) -> Any:
    """The belief one step later, before that step is observed.

    Args:
        model, belief: as for `update`.
        inputs: those of the step that is entered.
    """
    return _verb("predict", model)(model, belief, **_inputs(model, inputs))


def engine_of(model: Any) -> ModuleType:
    """The package that holds the verbs for a model's type."""
    for kind, engine in ENGINES.items():
        if isinstance(model, kind):
            return engine
    names = ", ".join(kind.__name__ for kind in ENGINES).replace(Expandable.__name__, "a relative of HMM")
    raise ValueError(f"model is of type {type(model).__name__}: expected one of {names}")


def _verb(name: str, model: Any) -> Any:
    verb = getattr(engine_of(model), name, None)
    if verb is None:
        raise ValueError(f"model is of type {type(model).__name__}, which has no {name.replace('_', ' ')}")
    return verb


def _by_method(name: str, model: Any, method: Any) -> Any:
    verb = getattr(engine_of(model), f"{name}_by_method", None)
    if verb is None:
        raise ValueError(
            f"method is {method!r}, but there is only one way to {name} a {type(model).__name__}"
        )
    return verb


def _inputs(model: Model, inputs: Any) -> dict[str, Any]:
    if inputs is not None and isinstance(model, HMM):
        raise ValueError("inputs is given, but an HMM takes none: see InputOutputHMM")
    return {} if inputs is None else {"inputs": inputs}
