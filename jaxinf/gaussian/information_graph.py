"""The conditional independences that the zeros of an information matrix encode."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool

from jaxinf._core.maths import divide_or_zero, sqrt_or_zero
from jaxinf._core.status import Status
from jaxinf.gaussian.information_algebra import Form, answer, arranged, examined, judged
from jaxinf.linalg.matrix import diagonal, outer


@jax.jit
def partial_correlations(form: Form) -> tuple[Array, Array]:
    status, (matrix, _) = judged(examined(form)[1], form.symmetric())
    per_size = divide_or_zero(1, sqrt_or_zero(diagonal(matrix)))
    correlations = 0 - matrix * outer(per_size, per_size)
    return answer(status, jnp.where(jnp.eye(len(matrix), dtype=bool), 1, correlations))


def _links(form: Form, tolerance: Array) -> tuple[Bool[Array, "n n"], Array]:
    """Which coordinates are linked. After a failure all are, which claims no independence."""
    correlations, status = partial_correlations(lax.stop_gradient(form))
    status = jnp.where((tolerance >= 0) & (tolerance < 1), status, Status.INVALID_OPTION.value)
    return (status != Status.SUCCESS.value) | (jnp.abs(correlations) > tolerance), status


@functools.partial(jax.jit, static_argnames="blocks")
def adjacency(form: Form, tolerance: Array, blocks: tuple[int, ...] | None) -> tuple[Array, Array]:
    links, status = _links(form, tolerance)
    if blocks is not None:
        owners = np.repeat(np.arange(len(blocks)), blocks)
        for _ in range(2):
            links = jnp.zeros((len(blocks), links.shape[1]), bool).at[owners].max(links).T
    return links & ~jnp.eye(len(links), dtype=bool), status


@jax.jit
def separated(form: Form, tolerance: Array, a: Array, b: Array, given: Array) -> tuple[Array, Array]:
    links, status = _links(form, tolerance)
    indices, _, (valid, fault) = arranged(jnp.concatenate([a, b, given]), len(links))
    status = jnp.where(valid, status, fault.value)
    a, b, given = jnp.split(indices, [len(a), len(a) + len(b)])
    nowhere = jnp.zeros(len(links), bool)

    # Each coordinate is visited once, so a long chain costs no more than a dense graph.
    def visit(search: tuple[Array, Array]) -> tuple[Array, Array]:
        reached, closed = search
        k = jnp.argmax(reached & ~closed)
        return reached | links[k], closed.at[k].set(True)

    start = nowhere.at[a].set(True), nowhere.at[given].set(True)
    reached, _ = lax.while_loop(lambda search: jnp.any(search[0] & ~search[1]), visit, start)
    return (status == Status.SUCCESS.value) & ~reached[b].any(), status
