"""`call` for the verbs that take one step. Each poses only the part of the model that it uses.

The others may need inputs that it lacks. `state` is any point with the shapes and dtypes of the state.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxinf._core.arguments import as_array, float_dtype
from jaxinf.gaussian import Gaussian
from jaxinf.kalman import LinearGaussianSSM
from jaxinf.kalman.model import is_varying
from jaxinf.statespace.calls import call
from jaxinf.statespace.conditionals import Density
from jaxinf.statespace.model import GeneralSSM, NonlinearSSM
from jaxinf.statespace.points import as_point

_UNUSED = Density(lambda key, state, *inputs: state)


def call_to_begin(task: Callable[..., Any], model: Any, *options: Any) -> Any:
    """The task, for a problem of one step with the model's initial law."""
    _expect_constant(model)
    # A stationary start is derived from the transition.
    if not isinstance(model, LinearGaussianSSM) or isinstance(model.initial, Gaussian):
        model = GeneralSSM(model.initial, _UNUSED, _always(np.zeros((), float_dtype(model))))
    return call(task, model, None, None, None, *options, ahead=1)


def call_to_predict(task: Callable[..., Any], model: Any, state: Any, inputs: Any, *options: Any) -> Any:
    """The task, for a problem of one step with the model's transition."""
    _expect_constant(model)
    model = GeneralSSM(_always(state), model.transition, _UNUSED)
    return call(task, model, None, _as_series(inputs, "inputs"), None, *options, ahead=1)


def call_to_update(
    task: Callable[..., Any], model: Any, state: Any, observation: Any, inputs: Any, mask: Any, *options: Any
) -> Any:
    """The task, for a problem of one step with the model's emission."""
    _expect_constant(model)
    if observation is None:
        raise ValueError("observation is None: mark a missing value with NaN")
    model = GeneralSSM(_always(state), _UNUSED, model.emission)
    observation = as_point(observation, "observation", float_dtype(model, observation, inputs))
    series = jax.tree.map(lambda leaf: leaf[None], observation)
    return call(task, model, series, _as_series(inputs, "inputs"), _as_series(mask, "mask"), *options)


def _expect_constant(model: Any) -> None:
    if not isinstance(model, GeneralSSM | NonlinearSSM | LinearGaussianSSM):
        raise ValueError(
            f"model is of type {type(model).__name__}, but this method is for a NonlinearSSM, a GeneralSSM or"
            " a LinearGaussianSSM"
        )
    if any(map(is_varying, jax.tree.leaves(model, is_leaf=is_varying))):
        raise ValueError("model holds a TimeVarying, but a belief has no clock: pass each step's own model")


def _always(value: Any) -> Density:
    return Density(_given, parameters=value)


def _given(value: Any, *unused: Any) -> Any:
    return value


def _as_series(value: Any, name: str) -> Any:
    return None if value is None else as_array(value, name)[None]
