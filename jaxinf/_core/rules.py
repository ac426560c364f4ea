"""Derivative rules that call functions which have rules of their own."""

from collections.abc import Callable
from typing import Any

import jax


def with_its_rule(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a `custom_jvp` function from within a rule, so that second derivatives use its rule too.

    When JAX 0.10 takes a gradient through a scan, it drops the rules in the scan's body as it looks for
    constants to hoist, and a Hessian is then wrong in silence. It does not look inside a checkpoint. The
    gradient itself removes one, so there are two.
    """
    if jax.__version_info__ >= (0, 12):
        return function(*arguments)
    inner = jax.checkpoint(lambda *given: function(*given), prevent_cse=False)
    return jax.checkpoint(inner, prevent_cse=False)(*arguments)
