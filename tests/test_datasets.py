import numpy as np
import pytest

import jaxinf as ji


@pytest.mark.parametrize("name", ["nile", "earthquakes"])
def test_series_equal_their_sources(name, shared_data):
    table = np.loadtxt(shared_data / "series" / f"{name}.csv", delimiter=",", skiprows=1)
    np.testing.assert_array_equal(np.stack(getattr(ji.datasets, name)(), axis=1), table)
