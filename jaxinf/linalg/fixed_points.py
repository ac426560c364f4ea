"""The derivative of the point at which an iteration rests."""

from collections.abc import Callable

from jax import Array, lax

from jaxinf.linalg.minimal_residual import minimal_residual


def zero_of(step: Callable[[Array], Array], point: Array) -> Array:
    """`point`, where an iteration's `step` is zero, with derivatives in all that `step` closes over.

    The entries should be in like units, and `x + step(x)` near a contraction. A derivative that cannot be
    found is NaN. `step` runs only when something is differentiated.
    """

    def iterated(product: Callable[[Array], Array], b: Array) -> Array:
        x = minimal_residual(lambda x: product(x.reshape(b.shape)).ravel(), b.ravel(), lambda same: same)
        return x.reshape(b.shape)

    def solved(linear: Callable[[Array], Array], b: Array) -> Array:
        return lax.custom_linear_solve(linear, b, iterated, iterated)

    return lax.custom_root(step, lax.stop_gradient(point), lambda _, point: point, solved)
