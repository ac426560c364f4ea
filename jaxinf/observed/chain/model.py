"""The model and its checks. A context is the last `order` symbols, numbered as digits, oldest first."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxinf._core.arguments import as_float, expect_shape
from jaxinf._core.records import record
from jaxinf._core.starts import Stationary
from jaxinf._core.status import Check, Status
from jaxinf.emissions.probabilities import distribution_checks
from jaxinf.hmm.equilibrium import equilibrium, uniqueness_check
from jaxinf.hmm.transitions import as_operator
from jaxinf.observed.series import Lags


@record
class MarkovChain:
    """A sequence of the symbols 0, 1, ..., each of which depends on the last `order` before it.

    Args:
        transition: `order` + 1 axes, each as long as there are symbols. For order 2, `transition[i, j, k]` is
            the probability of k after i and then j.
        initial: the joint distribution of the first `order` symbols, with `order` axes or flattened; or
            `Stationary()`. By default they are conditioned on.

    >>> import jaxinf as ji
    >>> print(f"{ji.log_likelihood(ji.MarkovChain([[0.75, 0.25], [0.5, 0.5]]), [0, 1, 1]):.3f}")
    -2.079

    Reference: Bishop, Pattern Recognition and Machine Learning, section 13.1.
    """

    transition: Any
    initial: Any = None


def as_model(model: MarkovChain, dtype: np.dtype) -> MarkovChain:
    """The model as arrays, with a flat `initial`. Raises `ValueError` for a wrong shape."""
    transition, initial = as_float(model.transition, "transition", dtype), model.initial
    shape = transition.shape
    if len(shape) < 2 or len(set(shape)) > 1 or 0 in shape:
        raise ValueError(
            f"transition has shape {shape}: expected (symbols, symbols), with one more such axis for each"
            " further order"
        )
    if not (initial is None or isinstance(initial, Stationary)):
        initial = as_float(initial, "initial", dtype)
        if initial.shape != (transition.size // shape[0],):
            expect_shape(initial, "initial", shape[1:], f"transition has shape {shape}")
        initial = initial.reshape(-1)
    return MarkovChain(transition, initial)


def lags_of(model: MarkovChain) -> Lags:
    """Of a model from `as_model`."""
    return Lags(model.transition.ndim - 1, model.initial is None)


def checks(model: MarkovChain) -> list[Check]:
    """The conditions on the values in the model."""
    found = distribution_checks(model.transition, "transition", Status.INVALID_TRANSITION)
    if isinstance(model.initial, Stationary):
        return [*found, uniqueness_check(as_operator(between_contexts(model.transition)))]
    if model.initial is None:
        return found
    return found + distribution_checks(model.initial, "initial", Status.INVALID_INITIAL)


def between_contexts(transition: Array) -> Float[Array, "context context"]:
    """The same chain as one of first order."""
    symbols = len(transition)
    kept = np.eye(transition.size // symbols**2, dtype=transition.dtype)
    moves = transition.reshape(symbols, -1, 1, symbols) * kept[None, :, :, None]
    return moves.reshape(symbols * len(kept), -1)


def first_contexts(model: MarkovChain) -> Float[Array, " context"]:
    """The distribution of the first context, for a model that has one."""
    if isinstance(model.initial, Stationary):
        return equilibrium(between_contexts(model.transition))
    return jnp.asarray(model.initial)
