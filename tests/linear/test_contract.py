"""What each solver promises under transformations, in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxinf import linear
from jaxinf.gaussian import Gaussian
from tests.lowering import faults, lowered

A = np.array([[1, 0.5], [-0.25, 1], [0.75, 1.5]], np.float32)


def fitted(solution):
    return solution.x, solution.success


def without_status(array):
    return array, jnp.isfinite(array).all()


# Each maps a matrix to an answer and whether it succeeded.
CALLS = {
    "lstsq": lambda a: fitted(linear.lstsq(a, a[::-1, 0], weights=a[:, 1], ridge=a[0, 1])),
    "pinv": lambda a: without_status(linear.pinv(a)),
    "full_rank_factorization": lambda a: without_status(linear.full_rank_factorization(a.T).right),
    "recursive_lstsq": lambda a: fitted(linear.recursive_lstsq(a, [1, 2, 3], Gaussian(0, a[0, 1]))),
    "kaczmarz": lambda a: fitted(linear.kaczmarz(a.T, [1, 2], key=jax.random.key(0))),
    "lms": lambda a: fitted(linear.lms(a, [1, 2, 3], step_size=0.25)),
    "normalized_lms": lambda a: fitted(linear.normalized_lms(a, [1, 2, 3])),
    "delta_rule": lambda a: fitted(linear.delta_rule(a, [1, 2, 3], step_size=0.25, activation=jnp.tanh)),
}


def masked_total(call):
    def total(scale, matrices):
        # Adding keeps a NaN of the data out of the derivative of the argument itself.
        answers, success = jax.vmap(call)(matrices + scale * A[None])
        return jnp.where(success, jnp.sin(jnp.nan_to_num(answers)).reshape(len(success), -1).sum(1), 0).sum()

    return total


def test_every_public_function_is_listed():
    assert set(CALLS) == {name for name in linear.__all__ if name.islower()}


@pytest.mark.parametrize("name", CALLS)
def test_a_failed_member_adds_no_gradient(name):
    run, zero = jax.jit(jax.value_and_grad(masked_total(CALLS[name]))), np.float32(0)
    value, gradient = run(zero, np.stack([A, A]))
    assert np.isfinite(gradient)
    bad = [np.where(A == 1, np.nan, A), np.where(A == 1, np.inf, A)] + [A * 1e20] * (name == "lms")
    for member in bad:
        assert_allclose(run(zero, np.stack([A, member])), [value / 2, gradient / 2], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", CALLS)
def test_lowers_for_accelerators_at_full_precision(name):
    total = masked_total(CALLS[name])
    both = lowered(
        lambda *given: (total(*given), jax.hessian(total)(*given)), np.float32(0), np.stack([A, A])
    )
    assert faults(both) == []
