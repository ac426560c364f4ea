"""A Hessian through a user's scan needs the rules that are called from within other rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinf as ji


def solution(t):
    return ji.least_squares(lambda x, t: (x - 5 * t, x**2 + 1), 1.0, (t,)).x


def singular_likelihood(t):
    moves = ji.LinearGaussian([[1.0, 1.0], [0.0, 1.0]], jnp.diag(jnp.array([0, t**2 / 4])))
    model = ji.LinearGaussianSSM(
        ji.Gaussian([0.0, 0.0], np.eye(2)), moves, ji.LinearGaussian([[1.0, 0.0]], 1.0)
    )
    return ji.log_likelihood(model, [1.0, 3.0, 2.0, 5.0, 4.0])


def chain_likelihood(t):
    """Of the path 0, 0 and, with weight t − 1, the path 0, 1, on which the evidence is twice as likely."""
    model = ji.HMM([1.0, 0.0], [[2 - t, t - 1], [0.0, 1.0]], ji.emissions.LogLikelihoods())
    return ji.log_likelihood(model, np.log([[1.0, 1.0], [1.0, 2.0]]))


@pytest.mark.parametrize(
    ("function", "expected"),
    [(solution, -25 * 12 / 729), (singular_likelihood, -0.512081572 / 4), (chain_likelihood, -1)],
)
def test_a_hessian_through_a_scan(x64, function, expected):
    def scanned(t):
        return jax.lax.scan(lambda carry, _: (function(carry), None), t, length=1)[0]

    np.testing.assert_allclose(jax.jit(jax.hessian(scanned))(np.float64(1)), expected, rtol=1e-8)
