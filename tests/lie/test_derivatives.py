"""exp and log through second derivatives, at the angles where formulas cancel or change."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

from jaxinf.lie import SE2, SE3, angles
from tests.lie import reference
from tests.lie.reference import assert_close

BELOW_PI = [0, 1e-20, 1e-6, 2e-5, 1e-3, 1e-2, 0.3, 1.999, 2, 2.001, np.pi - 1e-3, np.pi - 1e-5]
BEYOND_PI = [np.pi, 3.999, 4.001, 2 * np.pi, 9]


def tangents(group, thetas, dtype):
    if group is SE2:
        return np.array([[1, -2, sign * theta] for theta in thetas for sign in (1, -1)], dtype)
    return np.array([[1, -2, 0.5, *(theta * np.array([2, 3, 6]) / 7)] for theta in thetas], dtype)


def along(function, direction):
    return lambda x: jax.jvp(function, (x,), (direction,))[1]


@pytest.mark.parametrize("group", [SE2, SE3])
@pytest.mark.hard_case
def test_exp_matches_the_matrix_exponential_through_second_derivatives(group, dtype, tolerance, rng):
    n = group.tangent_size
    v = np.repeat(tangents(group, BELOW_PI + BEYOND_PI, dtype), n, axis=0)
    first = np.tile(np.eye(n, dtype=dtype), (len(v) // n, 1))
    second = rng.normal(size=v.shape).astype(dtype)

    def exp(v):
        return group.exp(v).as_matrix()

    found = jax.jit(lambda v: (exp(v), along(exp, first)(v), along(along(exp, first), second)(v)))(v)
    expected = [reference.exp_derivatives(group, *case) for case in zip(v, first, second, strict=True)]
    assert_close(np.stack(found, axis=1), expected, tolerance)


@pytest.mark.parametrize("group", [SE2, SE3])
def test_log_undoes_exp_through_second_derivatives(group, dtype, tolerance):
    def round_trip(v):
        value, pull = jax.vjp(lambda v: group.exp(v).log(), v)
        (jacobian,) = jax.vmap(pull)(jnp.eye(len(v), dtype=dtype))
        return jacobian, (value, jacobian)

    v = tangents(group, BELOW_PI, dtype)
    hessian, (value, jacobian) = jax.jit(jax.vmap(jax.jacfwd(round_trip, has_aux=True)))(v)
    assert_close(value, v, tolerance)
    assert_close(jacobian, np.broadcast_to(np.eye(v.shape[1]), jacobian.shape), tolerance)
    assert_close(hessian, 0, tolerance)


@pytest.mark.hard_case
def test_translation_turns_by_half_at_zero_rotation(dtype):
    v = tangents(SE3, [0], dtype)[0]
    jacobian = jax.jit(jax.jacfwd(lambda v: SE3.exp(v).translation))(v)
    np.testing.assert_array_equal(jacobian[:, 3:], -reference.hat(reference.SO3, v[:3]) / 2)


def stumpff(order):
    return lambda z: mpmath.hyper([1], [(order + 1) / 2, (order + 2) / 2], -z / 4) / mpmath.factorial(order)


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("function", "exact", "largest"),
    [
        (lambda z: angles.stumpff(0, z), stumpff(0), 40),
        (lambda z: angles.stumpff(3, z), stumpff(3), 40),
        (angles.arctan_ratio, lambda z: mpmath.atan(mpmath.sqrt(z)) / mpmath.sqrt(z), 1),
        (
            angles.cotangent_remainder,
            lambda z: (stumpff(3)(z) - 2 * stumpff(4)(z)) / (2 * stumpff(2)(z)),
            9.87,
        ),
        (lambda z: angles.cos_sin(z)[1], mpmath.sin, 7),
    ],
)
def test_functions_of_the_angle_are_right_to_rounding_through_third_derivatives(
    function, exact, largest, dtype
):
    z = (largest * np.array([0, 1e-9, 1e-3, 0.0999, 0.1, 0.5, 1])).astype(dtype)
    functions = [function]
    for _ in range(3):
        functions.append(along(functions[-1], np.ones_like(z)))
    found = jax.jit(lambda z: jnp.stack([f(z) for f in functions], axis=1))(z)
    assert_close(found, [reference.taylor_derivatives(exact, x, 4) for x in z], 16 * np.finfo(dtype).eps)


def test_derivatives_pass_through_a_loop(x64):
    def travel(v):
        return jax.lax.scan(lambda x, _: (x.retract(v / 4), None), SE2.identity(), length=4)[0].parameters

    v = np.array([1.0, -2.0, 0.0])
    assert_close(
        jax.jit(jax.hessian(travel))(v), jax.jit(jax.hessian(lambda v: SE2.exp(v).parameters))(v), 1e-12
    )


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_a_forward_derivative_can_be_transposed_and_differentiated(outer, x64):
    def bend(v):
        return SE2.exp(v).translation[1]

    def slope(v):
        return jax.grad(lambda direction: along(bend, direction)(v))(v)

    # Near zero, y = v₁ (1 − θ²/6) + v₀ θ/2.
    expected = [[0, 0, 0.5], [0, 0, 0], [0.5, 0, 2 / 3]]
    assert_close(jax.jit(outer(slope))(np.array([1.0, -2.0, 0.0])), expected, 1e-12)
