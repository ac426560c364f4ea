"""The loop over time."""

from collections.abc import Callable
from typing import Any

from jax import lax

from jaxinf._core.kernel import one_kernel, tuned


def scan(
    step: Callable[[Any, Any, Any], tuple[Any, Any]],
    constants: Any,
    carry: Any,
    xs: Any,
    *,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """`lax.scan` of `step(constants, carry, x)`, compiled as one kernel on a CPU.

    `step` closes over no array, and keeps to the operations that `jaxinf._core.kernel` lists as safe.
    """

    def plain(constants: Any, carry: Any, xs: Any) -> tuple[Any, Any]:
        return lax.scan(lambda carry, x: step(constants, carry, x), carry, xs, reverse=reverse)

    return tuned(plain, one_kernel(plain))(constants, carry, xs)
