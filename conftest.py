"""Settings and fixtures for the tests and for the examples in docstrings and docs.

Compiling takes most of the time, so tests are compiled with little optimisation. The examples in the README
and the docs, and tests marked `optimized`, are compiled as a user's programs are. So is every test under
`pytest --optimized`.
"""

import gc
import os
from pathlib import Path

# Idle BLAS threads spin, on cores that other workers need. It is read when NumPy and SciPy are imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import numpy as np
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_traceback_in_locations_limit", 0)  # only profilers read them

USER_XLA_FLAGS = os.environ.get("XLA_FLAGS", "")


def set_optimization(is_on):
    jax.config.update("jax_disable_most_optimizations", not is_on)
    # JAX 0.10 still has its older, quicker code generator. The reset has XLA read the flags at each compile.
    if jax.__version_info__ < (0, 11):
        generator = f"--xla_flags_reset=true --xla_cpu_use_fusion_emitters={str(is_on).lower()}"
        os.environ["XLA_FLAGS"] = f"{generator} {USER_XLA_FLAGS}"


set_optimization(False)


def is_optimized(item):
    is_marked = item.get_closest_marker("optimized") is not None
    return is_marked or item.path.suffix == ".md" or item.config.getoption("optimized")


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="compile every test with XLA's defaults")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    # In each file the optimised tests go first, so that the others can use their programs.
    files = {path: place for place, path in enumerate(dict.fromkeys(item.path for item in items))}
    items.sort(key=lambda item: (files[item.path], not is_optimized(item)))


def pytest_collection_finish():
    # Tracing makes many objects that live long, and the collector would walk them again and again.
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    is_on = is_optimized(item)
    if is_on and jax.config.read("jax_disable_most_optimizations"):
        jax.clear_caches()  # which do not tell the two kinds of program apart
    set_optimization(is_on)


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
    gc.collect()
