"""The directions in which a graph is so soft that rounding JᵀJ loses them, measured by J itself.

J has the root of that condition number. For any directions V, the covariance is the covariance given Vᵀx,
plus that of the modes U which move Vᵀx at the least cost. With the softest directions as V, a factor of JᵀJ
is good enough for the first part, and J U gives the second. Everything is in units of the column norms.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core import lapack
from jaxinf._core.maths import divide_or_zero, einsum, matmul, sqrt_or_zero
from jaxinf._core.members import rarely
from jaxinf.graph.elimination import Elimination, Factored
from jaxinf.graph.jacobian import Jacobian
from jaxinf.linalg.conjugate_gradients import Operator
from jaxinf.linalg.qr import length
from jaxinf.nonlinear.arguments import ravel
from jaxinf.nonlinear.problem import Vector

MOST_MODES = 32
SOFT, TOO_SOFT = 1e-3, 0.25  # the jitter's share of a curvature: worth repairing, and beyond extrapolation
FEW_REFINEMENTS, MOST_REFINEMENTS = 3, 20
# Powers of eps. |J u| for a unit u is rounding error up to the first, and has two digits from the second.
FREE, RESOLVED = 0.9, 0.8
DROWNED = 3000  # times the least resolved |J u|: a factor this weak may be all that holds a mode


class SoftModes(NamedTuple):
    """Each array of vectors has `MOST_MODES` rows, and the unused ones are zero."""

    directions: Array  # V
    used: Array  # how many rows
    held: Array  # a root of the covariance of the modes that the factors determine
    free: Array  # the others, as long as a held mode can be
    is_reliable: Array


def least_jitter(
    elimination: Elimination, factorize: Callable[[Array], Factored], norms: Vector
) -> tuple[Array, Factored]:
    """A multiple of the identity, a quarter of which outweighs rounding; and the factor with that quarter."""

    def retry(carry: tuple[Array, Factored, Array]) -> tuple[Array, Factored, Array]:
        factored = factorize(carry[0])
        fails = ~jnp.all(jnp.isfinite(elimination.solve(factored, jnp.ones_like(norms))))
        return 4 * carry[0], factored, fails & (4 * carry[0] < 1e-3)

    least = jnp.full((), 2 * jnp.finfo(norms.dtype).eps, norms.dtype)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(factorize, least))
    return lax.while_loop(lambda carry: carry[2], retry, (least, blank, jnp.bool_(True)))[:2]


def find(jacobian: Jacobian, solve: Operator, jitter: Array, norms: Vector) -> SoftModes:
    """`solve` applies a factor of JᵀJ plus at most `jitter`."""
    rows, places = jnp.zeros((MOST_MODES, len(norms)), norms.dtype), jnp.arange(len(norms), dtype=jnp.uint32)

    def add(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        directions, root, count, _ = carry

        def sharpen(_: Array, pair: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
            direction = divide_or_zero(pair[1], length(pair[1]))
            return direction, given(solve, root)(direction)

        probe = scrambled(places * MOST_MODES + count.astype(jnp.uint32)).astype(norms.dtype)
        direction, image = lax.fori_loop(0, 3, sharpen, (probe, probe))
        softness = jitter * jnp.sum(direction * image)
        is_soft = softness > SOFT
        directions = directions.at[count].set(jnp.where(is_soft, direction, 0))
        root = root.at[count].set(jnp.where(is_soft, _explained(direction, image), 0))
        return directions, root, count + is_soft.astype(jnp.int32), softness

    start = rows, rows, jnp.int32(0), jnp.ones_like(jitter)
    directions, root, count, softness = lax.while_loop(
        lambda carry: (carry[3] > SOFT) & (carry[2] < MOST_MODES), add, start
    )
    measured = rarely(
        count > 0, lambda: _measured(jacobian, solve, root, count, softness), (rows, rows, jnp.bool_(True))
    )
    return SoftModes(directions, count, *measured)


def explained(modes: SoftModes, solve: Operator) -> Array:
    """A root of what knowing Vᵀx takes from the covariance that `solve` applies."""

    def add(index: Array, root: Array) -> Array:
        direction = modes.directions[index]
        return root.at[index].set(_explained(direction, given(solve, root)(direction)))

    return lax.fori_loop(jnp.int32(0), modes.used, add, jnp.zeros_like(modes.directions))


def given(solve: Operator, root: Array) -> Operator:
    """`solve`, less the covariance with this root."""
    return lambda b: solve(b) - times_square(root, b)


def times_square(root: Array, b: Vector) -> Vector:
    """rootᵀ root b."""
    return einsum("ki,k->i", root, einsum("ki,i->k", root, b))


def _explained(direction: Vector, image: Vector) -> Vector:
    return divide_or_zero(image, sqrt_or_zero(jnp.sum(direction * image)))


def scrambled(integers: Array) -> Array:
    """Numbers around zero that follow no pattern of a graph. `jax.random` takes longer to compile."""
    for _ in range(3):
        integers = (integers ^ (integers >> 15)) * jnp.uint32(2654435769) + 1
    return (integers >> 8).astype(jnp.int32) - 2**23


def _measured(
    jacobian: Jacobian, solve: Operator, root: Array, count: Array, softness: Array
) -> tuple[Array, Array, Array]:
    eps = float(jnp.finfo(root.dtype).eps)
    noise, resolution = eps**FREE, eps**RESOLVED

    def relax(carry: tuple[Vector, Array, Array]) -> tuple[Vector, Array, Array]:
        mode, _, passes = carry
        force = jacobian.pull(jacobian.push(mode))
        step = given(solve, root)(force)
        return mode - step, jnp.sum(step * force), passes + 1

    def goes_on(carry: tuple[Vector, Array, Array]) -> Array:
        return (carry[1] > noise**2) & (carry[2] < MOST_REFINEMENTS)

    def refined(row: Vector) -> tuple[Vector, Array, Array]:
        start = divide_or_zero(row, length(row)), jnp.any(row != 0).astype(row.dtype), jnp.int32(0)
        mode, _, passes = lax.while_loop(goes_on, relax, start)
        return mode, ravel(jacobian.push(mode)), passes

    modes, images, passes = lax.map(refined, root)
    unused = jnp.diag(jnp.arange(MOST_MODES, dtype=count.dtype) >= count).astype(root.dtype)
    triangle = lapack.qr_triangle(jnp.concatenate([unused, images.T]))
    _, strains, mixtures = lapack.svd(triangle)
    modes = matmul(mixtures, modes)
    sizes = jnp.sqrt(jnp.sum(modes**2, axis=1))
    is_free, is_held = strains < noise * sizes, strains >= resolution * sizes
    held = jnp.where(is_held[:, None], divide_or_zero(modes, strains[:, None]), 0)
    free = jnp.where(is_free[:, None], divide_or_zero(modes, resolution * sizes[:, None]), 0)

    motion = jnp.sum((free * resolution) ** 2, axis=0)
    may_be_held = jnp.any((motion > 0.01 * motion.max()) & (_weakest(jacobian) < DROWNED * resolution))
    # If a random sample of the soft directions is free without refinement, so are those that found no room.
    is_rest_known = (softness <= TOO_SOFT) | (jnp.all(is_free) & (passes.max() <= FEW_REFINEMENTS))
    is_settled = jnp.all(is_free | is_held) & (passes.max() < MOST_REFINEMENTS)
    return held, free, is_settled & is_rest_known & ~may_be_held


def _weakest(jacobian: Jacobian) -> Vector:
    """For each coordinate, the least effect that it has on a factor which it affects at all."""
    dtype = jacobian.dtype
    least = {kind.name: jnp.ones((kind.length, kind.tangent_size), dtype) for kind in jacobian.kinds}
    for stack in jacobian.by_stack():
        for kind, indices, block in stack:
            effects = jnp.max(jnp.abs(block), axis=1)
            least[kind] = least[kind].at[indices].min(jnp.where(effects > 0, effects, 1))
    weakest = ravel(least)
    for columns, matrix in jacobian.priors:
        effects = jnp.max(jnp.abs(matrix), axis=1)
        effects = jnp.where(effects > 0, effects, 1)
        weakest = jnp.minimum(weakest, effects[0]) if columns is None else weakest.at[columns].min(effects)
    return weakest
