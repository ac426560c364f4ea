"""Fitting models that hold functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxinf as ji
from jaxinf.lie import SO2

ANGLES = 3 + np.random.default_rng(0).normal(0.2, 0.3, 30)


def compass(function, variance, parameters=None):
    """Nothing is hidden, so the fit is the mean and the variance of the angles."""
    sensor = ji.NonlinearGaussian(function, variance, parameters)
    return ji.NonlinearSSM(ji.Gaussian(3.0, 0.0), ji.LinearGaussian(1.0, 0.0), sensor)


def test_parameters_and_noise_are_learnt_from_points_on_a_manifold(x64):
    start = compass(lambda p, x: p["wrap"](x[0] + p["values"]), 1.0, {"values": 0, "wrap": SO2.from_angle})
    fit = ji.fit(start, SO2.from_angle(ANGLES), fixed="transition", inference=ji.Extended())
    assert fit.success and fit.free_parameters == 2
    assert_allclose(
        [fit.model.emission.parameters["values"], fit.model.emission.cov],
        [ANGLES.mean() - 3, ANGLES.var()],
        rtol=1e-4,
    )
    halves = ji.Sequences([SO2.from_angle(ANGLES[:10]), SO2.from_angle(ANGLES[10:])])
    assert_allclose(ji.log_likelihood(fit.model, halves, method=ji.Extended()), fit.log_likelihood)


def test_a_parameterized_model_may_close_over_its_parameters(x64):
    built = ji.Parameterized(lambda p: compass(lambda x: jnp.exp(p) * x, 1.0), 1.0)
    fit = ji.fit(built, ANGLES, inference=ji.Extended())
    assert_allclose(fit.model.emission.function(3.0), ANGLES.mean(), rtol=1e-5)


def test_a_fit_sees_a_changed_attribute_and_has_derivatives_in_it(x64):
    class Sensor:
        def __call__(self, x):
            return self.gain * x, x

    def likelihood(gain):
        sensor.gain = gain
        fit = ji.fit(model, (ANGLES, ANGLES), fixed=["transition", "emission"], inference=ji.Extended())
        return fit.log_likelihood

    sensor = Sensor()
    model = compass(sensor, np.eye(2))
    before = likelihood(1.0)
    after, slope = jax.jvp(likelihood, (2.0,), (1.0,))
    assert_allclose(after - before, ((ANGLES - 3) ** 2 - (ANGLES - 6) ** 2).sum() / 2)
    assert_allclose(slope, 3 * (ANGLES - 6).sum())


def test_a_parameter_on_a_manifold_is_not_moved_off_it():
    with pytest.raises(ValueError, match="belongs to a point on a manifold"):
        ji.fit(compass(lambda p, x: p.angle + x, 1.0, SO2.from_angle(0.1)), ANGLES)


def test_a_method_that_cannot_be_fitted_is_refused():
    with pytest.raises(ValueError, match="inference is 'extended'"):
        ji.fit(compass(jnp.sin, 1.0), ANGLES, inference="extended")
    with pytest.raises(ValueError, match="fitted by its default method"):
        ji.fit(ji.structural.local_level(1.0, 1.0), ANGLES, inference=ji.Extended())
