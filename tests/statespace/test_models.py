"""General models before any inference: their functions, shapes, gaps and densities."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal

import jaxinf as ji
from jaxinf._core.loop import at
from jaxinf.lie import SO2
from jaxinf.statespace.calls import converted
from jaxinf.statespace.posing import posed

KEY = jax.random.key(0)
START, STILL = ji.Gaussian([1.0, 2.0], np.zeros((2, 2))), np.zeros((2, 2))
SENSOR = ji.NonlinearGaussian(lambda x: x[0] * x[1], 0.0)


def driven(function, **options):
    return ji.NonlinearSSM(START, ji.NonlinearGaussian(function, STILL, **options), SENSOR)


def test_inputs_drive_the_move_into_their_step_and_varying_parameters_the_move_out():
    model = driven(
        lambda p, x, u: p["gain"] * x + p["shift"] * u,
        parameters={"gain": ji.TimeVarying([2, 3]), "shift": 0.5},
    )
    states, observations = ji.sample(KEY, model, 3, inputs=[100, 2, 4])
    assert_allclose(states, [[1, 2], [3, 5], [11, 17]])
    assert_allclose(observations, [[2], [15], [187]])


def test_a_draw_is_differentiable_in_what_a_function_closes_over_and_a_failure_adds_nothing():
    def last(rate, offset):
        drawn = ji.sample(KEY, driven(lambda x: jnp.sqrt(rate * x + offset)), 2)
        return jnp.where(drawn.success, drawn.states[-1, 0], 0), drawn.status

    slopes, status = jax.vmap(jax.grad(last, has_aux=True), (None, 0))(4.0, jnp.array([0.0, -9.0]))
    assert_allclose(slopes, [0.25, 0])
    assert_array_equal(status, [0, ji.Status.NONFINITE_MODEL])


def test_a_general_model_keeps_integers_and_pytrees():
    model = ji.GeneralSSM(
        ji.Density(lambda key: {"count": jnp.int32(3), "angle": SO2.from_angle(3.0)}),
        ji.Density(lambda key, x: {"count": x["count"] + 1, "angle": x["angle"] @ SO2.from_angle(1.0)}),
        ji.Density(lambda key, x: 2 * x["count"]),
    )
    states, observations = ji.sample(KEY, model, 2)
    assert_array_equal(observations, [6, 8])
    assert_allclose(states["angle"].angle, [3, 4 - 2 * np.pi], rtol=1e-6)


def test_a_gaussian_density_is_that_of_the_observed_coordinates(x64):
    cov, x = np.array([[2.0, 0.5, 0.3], [0.5, 1.0, 0.2], [0.3, 0.2, 3.0]]), np.array([3.1, 0.4])
    sensor = ji.NonlinearGaussian(lambda x: (SO2.from_angle(x[0]), x), cov)
    ys = SO2.from_angle(np.array([-3.1, np.nan])), np.array([[np.nan, 1.0], [2.0, 0.0]])
    model = ji.NonlinearSSM(START, ji.LinearGaussian(STILL, STILL), sensor)

    @jax.jit
    def densities():
        problem = posed(*converted(model, ys, None, None))[0]
        moments = [at(problem.moments, t) for t in range(2)]
        return [
            problem.dynamics.at(m).emission.log_density(m.observation, x, None, m.observed) for m in moments
        ]

    cases = ([2 * np.pi - 6.2, 0.6], [0, 2]), ([-1.1, -0.4], [1, 2])
    assert_allclose(densities(), [multivariate_normal.logpdf(e, cov=cov[np.ix_(k, k)]) for e, k in cases])


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (
            driven(lambda x: x[0]),
            None,
            r"transition.function gives shape \(\), but the state has shape \(2,\)",
        ),
        (driven(lambda x, u: x + u), None, "inputs is missing"),
        (driven(jnp.sin), [1, 2], "neither transition nor emission takes them"),
        (driven(lambda x, dt=0.1: x * dt), [1, 2], "has a default for 'dt'"),
        (driven(lambda p, x: x, parameters=ji.TimeVarying([1.0, 2.0])), None, "2 steps have 1 transitions"),
        (driven(lambda p, x: x, parameters=np.nan), None, "transition.parameters has a NaN"),
        (
            ji.NonlinearSSM(START, ji.NonlinearGaussian(jnp.sin, -np.eye(2)), SENSOR),
            None,
            "transition.cov is not",
        ),
        (ji.NonlinearSSM(START, jnp.sin, SENSOR), None, "expected a NonlinearGaussian"),
    ],
)
def test_a_bad_model_is_refused_by_name(model, inputs, message):
    with pytest.raises(ValueError, match=message):
        ji.sample(KEY, model, 2, inputs=inputs)
