"""The way into every verb that takes a series: conversion, shapes, and the refusal of invalid values."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxinf._core.arguments import as_mask, blank_masked, expect_series
from jaxinf._core.status import Check, refuse_invalid
from jaxinf.kalman.model import LinearGaussianSSM, Problem, data_checks, factorized, up_to_last
from jaxinf.kalman.shapes import as_arrays, observations_by_coordinate, with_all_axes


def posed(model: LinearGaussianSSM, observations: Array, inputs: Any, mask: Any) -> Problem:
    """The problem of the arguments that `call` passes on, with its start as it was given."""
    model, inputs = with_all_axes(model, len(observations), inputs)
    observations = observations_by_coordinate(blank_masked(observations, mask), model)
    if inputs is not None:
        # A ragged batch may pad its inputs with NaN as well.
        inputs = jnp.where(up_to_last(~jnp.isnan(observations))[:, None] | ~jnp.isnan(inputs), inputs, 0)
    return Problem(model, observations, inputs)


def checks_of(problem: Problem) -> list[Check]:
    """The checks on all values of a posed problem."""
    return factorized(problem.model, problem.inputs)[1] + data_checks(problem.observations, problem.inputs)


def call(
    function: Callable[..., Any],
    model: LinearGaussianSSM,
    observations: Any,
    inputs: Any,
    mask: Any,
    pose: Callable[..., Problem] = posed,
) -> Any:
    """Call a jitted function on these four as arrays, and refuse invalid values."""
    model, data = as_arrays(model, observations=observations, inputs=inputs)
    expect_series(data["observations"])
    arguments = model, data["observations"], data["inputs"], as_mask(mask, data["observations"])
    result = function(*arguments)
    refuse_invalid(result, result.status, lambda: checks_of(pose(*arguments)))
    return result
