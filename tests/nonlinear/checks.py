"""Comparisons that several test modules make."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose


def assert_derivatives_match_differences(function, point, step=1e-5, tolerance=1e-5):
    """Reverse mode against differences of the function, and forward over reverse against those of that."""
    point = np.array(point, float)

    # One row and one column a call: a program for whole Jacobians takes much longer to trace and compile.
    @jax.jit
    def orders(p, direction):
        def mixed(p):
            values = function(p)
            return jnp.vdot(np.random.default_rng(0).normal(size=values.shape), values)

        return jax.jvp(jax.value_and_grad(mixed), (p,), (direction,))

    for direction in np.eye(len(point)):
        (_, gradient), (_, curvature) = orders(point, direction)
        ahead, behind = (orders(point + side * direction, direction)[0] for side in (step, -step))
        for order, derivative in enumerate([gradient @ direction, curvature]):
            differences = (ahead[order] - behind[order]) / (2 * step)
            assert np.isfinite(differences).all() and np.abs(differences).max() > 100 * tolerance
            assert_allclose(derivative, differences, rtol=tolerance, atol=tolerance)
