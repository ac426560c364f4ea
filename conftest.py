"""Settings and fixtures for the tests and for the examples in docstrings and docs."""

import os
from pathlib import Path

import jax
import numpy as np
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["float64", "float32"])
def dtype(request):
    """Run a test in each precision, with JAX set up as a user of that precision has it."""
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture
def tolerance(dtype):
    return 1e-8 if dtype == np.float64 else 1e-4


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public reference data, which is not part of the project."""
    folder = Path(__file__).resolve().parent.parent / "shared" / "data"
    if not folder.is_dir():
        reason = "the reference data in ../shared/data is absent"
        if os.environ.get("JAXINF_REQUIRE_DATA"):
            pytest.fail(reason)
        pytest.skip(reason)
    return folder


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    # Each compiled program holds memory maps, and a process may have only so many.
    yield
    jax.clear_caches()
