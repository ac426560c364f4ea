"""A residual as a function of flat vectors, with everything that it depends on made an explicit argument."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxinf._core.maths import matmul
from jaxinf._core.records import record, static
from jaxinf.nonlinear.system import Vector


@record
class Problem:
    """min ½|r(x)|², where r(x) is `function(x, data)`."""

    function: Callable[[Vector, list[Any]], Array] = static()
    data: list[Any]

    @classmethod
    def traced(cls, residual: Callable[[Vector], Array], x: Vector) -> "Problem":
        """Trace `residual` once, and make data of all that it closes over.

        `jax.closure_convert` would leave traced integers behind, such as indices under `vmap`.
        """
        closed = jax.make_jaxpr(residual)(x)
        data = list(closed.consts)
        # From JAX 0.12 a jaxpr keeps its constants, and caches would keep them alive. This one has none.
        jaxpr = jax.make_jaxpr(lambda x, data: jax.core.eval_jaxpr(closed.jaxpr, data, x))(x, data).jaxpr
        return cls(lambda x, data: jax.core.eval_jaxpr(jaxpr, [], x, *data)[0], data)

    def residual(self, x: Vector) -> Float[Array, " m"]:
        """r(x)."""
        return self.function(x, self.data)

    def linearize(self, x: Vector, directions: Array | None = None) -> tuple[Float[Array, "n m"], Array]:
        """The change of the residual along each row of `directions` (by default, Jᵀ), and the residual."""
        if directions is None:
            directions = jnp.eye(len(x), dtype=x.dtype)
        along = jax.vmap(lambda direction: jax.jvp(self.residual, (x,), (direction,)), out_axes=(None, 0))
        residual, columns = along(directions)
        return columns, residual

    def pull_back(self, x: Vector, weights: Float[Array, " m"]) -> Vector:
        """J(x)ᵀ weights."""
        try:
            return jax.vjp(self.residual, x)[1](weights)[0]
        except (ValueError, NotImplementedError):
            # The residual has no reverse mode, as with a `while_loop`. Forward mode takes n times as long.
            return matmul(self.linearize(x)[0], weights)

    def with_data(self, changed: dict[int, Any]) -> "Problem":
        """The problem with some of its data replaced, by position."""
        return Problem(self.function, [changed.get(i, leaf) for i, leaf in enumerate(self.data)])
