"""The default settings on NIST's certified problems and on Moré, Garbow and Hillstrom's functions."""

import numpy as np
import pytest

from jaxinf.nonlinear import least_squares
from tests.nonlinear import mgh, nist


def fits_in_several_units(name, data, decades, errors=False):
    """From each start: the fit as published, and in random units of the parameters and of the residual."""

    def residual(b, units, residual_unit):
        return (nist.MODELS[name](b * units, data.x) - data.y) / residual_unit

    rng = np.random.default_rng(0)
    for start in data.starts:
        for spread in 0, decades, decades:
            *units, residual_unit = 10 ** rng.uniform(-spread, spread, len(start) + 1)
            units = np.array(units)
            sol = least_squares(residual, start / units, (units, residual_unit), uncertainty=errors)
            assert sol.success
            yield sol, units


@pytest.mark.parametrize("name", nist.MODELS)
def test_nist_certified_values_from_both_starts_in_any_units(name, shared_data, x64):
    data = nist.read(shared_data, name)
    for sol, units in fits_in_several_units(name, data, decades=30, errors=True):
        np.testing.assert_allclose(np.asarray(sol.x) * units, data.certified, rtol=1e-8)
        # Lanczos1's residuals are rounding errors of its data, so its noise level cannot be reproduced.
        if name != "Lanczos1":
            errors = np.asarray(sol.uncertainty.rescaled().standard_errors) * units
            np.testing.assert_allclose(errors, data.deviations, rtol=1e-6)


@pytest.mark.optimized
@pytest.mark.parametrize("name", ["Misra1a", "Lanczos3", "Gauss1", "Thurber"])
def test_nist_in_float32_is_right_to_a_hundredth_of_a_standard_deviation(name, shared_data):
    data = nist.read(shared_data, name)
    for sol, units in fits_in_several_units(name, data, decades=10):
        np.testing.assert_array_less(
            np.abs(np.asarray(sol.x) * units - data.certified), 0.01 * data.deviations
        )


@pytest.mark.optimized
def test_a_valley_too_narrow_for_float32_is_no_success(shared_data):
    data = nist.read(shared_data, "Bennett5")
    for start in data.starts:
        sol = least_squares(lambda b: nist.MODELS["Bennett5"](b, data.x) - data.y, start)
        assert not sol.success or np.allclose(sol.x, data.certified, rtol=0.05)


def assert_reaches_a_minimum(function, start, minima, zero):
    sol = least_squares(function, start)
    assert sol.success
    assert np.isclose(2 * sol.cost, minima, rtol=1e-5, atol=zero).any()


@pytest.mark.parametrize("problem", mgh.PROBLEMS, ids=lambda problem: problem[0].__name__)
def test_more_garbow_hillstrom(problem, x64):
    assert_reaches_a_minimum(*problem, zero=1e-22)


# Singular at a nonzero minimum, badly scaled, singular at zero, and slow beside a saddle.
HARD_IN_FLOAT32 = mgh.freudenstein_roth, mgh.brown_badly_scaled, mgh.powell_singular, mgh.wood


@pytest.mark.optimized
@pytest.mark.parametrize("function", HARD_IN_FLOAT32, ids=lambda function: function.__name__)
def test_more_garbow_hillstrom_in_float32(function):
    assert_reaches_a_minimum(*next(p for p in mgh.PROBLEMS if p[0] is function), zero=1e-10)
