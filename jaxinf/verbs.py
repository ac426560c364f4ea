"""The verbs that every sequence model shares. Each hands a model to the engine for its type.

All work under `jit`, `vmap` and differentiation. A wrong shape raises `ValueError`. So does an invalid value
in a plain call; under a transformation it gives a `status` and NaN instead.
"""

from types import ModuleType
from typing import Any, overload

from jax import Array

from jaxinf import hmm, kalman
from jaxinf._core.sample import Sample
from jaxinf.hmm import HMM, HMMFiltered, HMMPath, HMMSmoothed
from jaxinf.kalman import GaussianFiltered, GaussianSmoothed, LinearGaussianSSM

Model = LinearGaussianSSM | HMM


@overload
def filter(
    model: LinearGaussianSSM, observations: Any, *, inputs: Any = ..., mask: Any = ...
) -> GaussianFiltered: ...
@overload
def filter(model: HMM, observations: Any, *, mask: Any = ...) -> HMMFiltered: ...
def filter(model: Model, observations: Any, *, inputs: Any = None, mask: Any = None) -> Any:
    """The distribution of each state given the observations up to its step, and the log-likelihood.

    Args:
        model: a `LinearGaussianSSM` or an `HMM`.
        observations: shape (time,) or (time, coordinates). NaN marks a missing value.
        inputs: shape (time,) or (time, inputs), for a model with an input matrix. `inputs[t]` drives the
            move into step t, and emission t.
        mask: booleans of shape (time,) or of the observations' shape, false where a value is missing.

    Returns:
        A record with `log_likelihood` and `status`, and `mean` and `cov` or, for discrete states, `probs`.

    >>> import jaxinf as ji
    >>> step = ji.LinearGaussian(1.0, 1.0)
    >>> walk = ji.LinearGaussianSSM(ji.Gaussian(0.0, 1.0), transition=step, emission=step)
    >>> [f"{mean:.2f}" for mean in ji.filter(walk, [1.0, float("nan"), 4.0]).mean[:, 0]]
    ['0.50', '0.50', '3.00']

    Reference: Bishop, Pattern Recognition and Machine Learning, sections 13.2.4 and 13.3.1.
    """
    return _engine(model).filter(model, observations, mask=mask, **_inputs(model, inputs))


@overload
def smooth(
    model: LinearGaussianSSM, observations: Any, *, inputs: Any = ..., mask: Any = ...
) -> GaussianSmoothed: ...
@overload
def smooth(model: HMM, observations: Any, *, mask: Any = ..., pairwise: bool = ...) -> HMMSmoothed: ...
def smooth(
    model: Model, observations: Any, *, inputs: Any = None, mask: Any = None, pairwise: bool = False
) -> Any:
    """The distribution of each state given all the observations, and the log-likelihood.

    Args:
        model, observations, inputs, mask: as for `filter`.
        pairwise: for an `HMM`, whether to return the joint probabilities of neighbouring states, which take
            memory for time × states². A Gaussian model always returns its `lag_one_cov`.

    Returns:
        The fields that `filter` returns, with `lag_one_cov` or, for discrete states, `transition_counts`.

    >>> import jaxinf as ji
    >>> step = ji.LinearGaussian(1.0, 1.0)
    >>> walk = ji.LinearGaussianSSM(ji.Gaussian(0.0, 1.0), transition=step, emission=step)
    >>> [f"{mean:.2f}" for mean in ji.smooth(walk, [1.0, float("nan"), 4.0]).mean[:, 0]]
    ['1.00', '2.00', '3.00']

    Reference: Bishop, Pattern Recognition and Machine Learning, sections 13.2.2 and 13.3.1.
    """
    options = _inputs(model, inputs) | ({"pairwise": pairwise} if isinstance(model, HMM) else {})
    return _engine(model).smooth(model, observations, mask=mask, **options)


def log_likelihood(model: Model, observations: Any, *, inputs: Any = None, mask: Any = None) -> Array:
    """log p(observations), a scalar, without storing any state along the way.

    Args:
        model, observations, inputs, mask: as for `filter`.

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
    return _engine(model).log_likelihood(model, observations, mask=mask, **_inputs(model, inputs))


def decode(model: HMM, observations: Any, *, mask: Any = None) -> HMMPath:
    """The most probable sequence of discrete states, by the Viterbi algorithm.

    Args:
        model: an `HMM`.
        observations, mask: as for `filter`.

    >>> import jaxinf as ji
    >>> model = ji.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], ji.emissions.Poisson([1.0, 5.0]))
    >>> print(ji.decode(model, [0, 1, 6, 4]).states)
    [0 0 1 1]

    Reference: Bishop, Pattern Recognition and Machine Learning, section 13.2.5.
    """
    if _engine(model) is not hmm:
        raise ValueError("model has no discrete states to decode: its most probable path is smooth(...).mean")
    return hmm.decode(model, observations, mask=mask)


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
    return _engine(model).sample(key, model, steps, **_inputs(model, inputs))


def _engine(model: Any) -> ModuleType:
    if isinstance(model, LinearGaussianSSM):
        return kalman
    if isinstance(model, HMM):
        return hmm
    raise ValueError(f"model is of type {type(model).__name__}: expected a LinearGaussianSSM or an HMM")


def _inputs(model: Model, inputs: Any) -> dict[str, Any]:
    if inputs is not None and isinstance(model, HMM):
        raise ValueError("inputs is given, but an HMM takes none")
    return {} if inputs is None else {"inputs": inputs}
