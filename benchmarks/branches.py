"""Has a CPU take an accelerator's branches. As `pytest -p benchmarks.branches` it does so for the tests."""

import jax
from jax.interpreters import mlir


def take_accelerator_branches():
    """For the rest of this process. It does nothing where there is an accelerator."""
    from jaxinf._core.lapack.primitive import ROUTINE, on_accelerator

    if jax.default_backend() == "cpu":
        jax.default_backend = lambda: "gpu"
        jax.lax.platform_dependent = lambda *args, default, **others: default(*args)
        mlir.register_lowering(ROUTINE, mlir.lower_fun(on_accelerator), platform="cpu")


def pytest_collection_finish():
    take_accelerator_branches()
