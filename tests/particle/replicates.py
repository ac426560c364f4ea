"""Comparing random estimates with exact answers."""

import jax
import numpy as np


def over_keys(function, count=25):
    """The compiled `function(key, *arguments)`, with its results stacked over many keys."""
    compiled, keys = jax.jit(function), jax.random.split(jax.random.key(0), count)
    return lambda *arguments: jax.tree.map(
        lambda *x: np.stack(x), *(compiled(key, *arguments) for key in keys)
    )


def assert_scattered_around(estimates, exact, most_spread):
    """Their mean is within four standard errors, and they scatter little enough for that to mean much."""
    spread = estimates.std(0)
    np.testing.assert_array_less(spread, most_spread)
    np.testing.assert_array_less(
        np.abs(estimates.mean(0) - exact), 4 * spread / np.sqrt(len(estimates)) + 1e-5
    )


def slope_of(function, point, direction):
    return (function(point + 1e-5 * direction) - function(point - 1e-5 * direction)) / 2e-5
