"""Independent chains as one. Their transition is a Kronecker product, which is applied one axis at a time.

A joint state is a number with one digit for each chain. The first chain has the most significant digit, as in
`numpy.kron` and `numpy.unravel_index`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxinf._core.loop import at
from jaxinf._core.maths import einsum
from jaxinf._core.records import record
from jaxinf._core.status import Check
from jaxinf.emissions.probabilities import log_of
from jaxinf.hmm.numbers import Scaled, Wide, sum_over_time
from jaxinf.hmm.schedule import KERNEL_TERMS, SPARSE_KERNEL_STATES, in_blocks
from jaxinf.hmm.transitions import Matrix, Product, Transition

# In plain floats, neighbouring chains are merged up to this many states, which fills a CPU's vectors.
_MERGED_STATES = 16
# Within one kernel the products are sums, which are fastest in small factors.
_MERGED_IN_KERNEL = 4


def joint_initial(initials: Sequence[Array]) -> Float[Array, " joint"]:
    """The probability of each joint state, from each chain's own."""
    return functools.reduce(lambda left, right: (left[:, None] * right[None]).ravel(), initials)


def marginals(probs: Float[Array, "*time joint"], sizes: Sequence[int]) -> tuple[Array, ...]:
    """Each chain's probabilities, from those of the joint states."""
    if len(sizes) == 1:
        return (probs,)
    # Halving the chains reads the whole table twice, not once for each chain.
    first, second = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
    table = probs.reshape(*probs.shape[:-1], math.prod(first), math.prod(second))
    return (*marginals(table.sum(-1), first), *marginals(table.sum(-2), second))


def digits(states: Int[Array, "*shape"], sizes: Sequence[int]) -> Int[Array, "*shape chain"]:
    """Each chain's state within some joint states."""
    return jnp.stack([states // math.prod(sizes[m + 1 :]) % size for m, size in enumerate(sizes)], -1)


def joint_states(own: Int[Array, "*shape chain"], sizes: Sequence[int]) -> Int[Array, "*shape"]:
    """The inverse of `digits`."""
    return functools.reduce(jnp.add, [own[..., m] * math.prod(sizes[m + 1 :]) for m in range(len(sizes))])


@record
class Parallel(Transition):
    """Chains that move independently. `matrices` is a tuple with the transition of each, of any sizes.

    Its `table` is a tuple too, so the expected moves are those of each chain.
    """

    matrices: tuple[Any, ...]

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of states of each chain."""
        return tuple(np.shape(matrix)[-1] for matrix in self.matrices)

    @property
    def states(self) -> int:
        return math.prod(self.sizes)

    def as_arrays(self, dtype: np.dtype, states: int | None = None, stacked: bool = False) -> "Parallel":
        own = Parallel(tuple(Matrix(m).as_arrays(dtype, None, stacked).matrix for m in self.matrices))
        if states not in (None, own.states):
            raise ValueError(f"transition has chains of {own.sizes} states: expected {states} joint states")
        return own

    def checks(self) -> list[Check]:
        return [check for matrix in self.matrices for check in Matrix(matrix).checks()]

    def dense(self) -> Array:
        return functools.reduce(_kronecker, self.matrices)

    def table(self) -> tuple[Any, ...]:
        return self.matrices

    def forward(self) -> "_Factors":
        return _Factors(self.matrices)

    def backward(self) -> "_Factors":
        return _Factors(tuple(matrix.T for matrix in self.matrices))

    def pairs(self, leaving: Any, arriving: Any) -> "Parallel":
        leaf = jax.tree.leaves(leaving)[0]
        stacks = self.map(lambda matrix: jnp.broadcast_to(matrix, (len(leaf), *matrix.shape[-2:])))
        # In blocks, because each chain makes a table of joint states.
        blocks = in_blocks((stacks.matrices, leaving, arriving), entries_per_step=self.states, fill=1)
        found = lax.map(lambda block: jax.vmap(_pairs)(*block), blocks)
        return Parallel(jax.tree.map(lambda part: lax.collapse(part, 0, 2)[: len(leaf)], found))

    def flows(self, leaving: Any, arriving: Any) -> "Parallel":
        if isinstance(leaving, Scaled):
            blocks = in_blocks((leaving, arriving), entries_per_step=self.states, fill=0)
            parts = lax.map(lambda block: jax.grad(_overlap)(self.matrices, *block), blocks)
            return Parallel(tuple(Scaled(part.sum(0)) for part in parts))

        def total(pairs: Wide) -> Wide:
            return sum_over_time(lambda own, _: own.tidied(), pairs, pairs, pairs.mantissa.shape[1:])

        return Parallel(tuple(map(total, self.pairs(leaving, arriving).matrices)))

    def log_probability(self, before: Array, after: Array) -> Array:
        before, after = digits(before, self.sizes), digits(after, self.sizes)
        terms = [log_of(matrix)[before[..., m], after[..., m]] for m, matrix in enumerate(self.matrices)]
        return functools.reduce(jnp.add, terms)

    def draw(self, state: Array, uniform: Array) -> Array:
        # Where the draw lies within one chain's interval is a new uniform draw for the next chain.
        own, drawn, limit = digits(state, self.sizes), [], 1 - jnp.finfo(uniform.dtype).epsneg
        for m, matrix in enumerate(self.matrices):
            row = at(matrix, own[m])
            passed = row <= uniform
            low, high = jnp.where(passed, row, 0).max(), jnp.where(passed, 1, row).min()
            uniform = jnp.minimum((uniform - low) / (high - low), limit)
            drawn.append(passed.sum(dtype=jnp.int32))
        return joint_states(jnp.stack(drawn), self.sizes)

    def by_range(self, wide: Callable[..., Any], scaled: Callable[..., Any], *args: Any) -> Any:
        rarest = functools.reduce(jnp.multiply, [matrix.min((-2, -1)) for matrix in self.matrices])
        return Matrix(rarest).by_range(wide, scaled, *args)


@record
class _Factors(Product):
    """A Kronecker product of square matrices."""

    factors: tuple[Any, ...]

    def map(self, function: Callable[..., Any], *others: Any) -> "_Factors":
        factors = jax.tree.map(function, self, *others).factors
        if isinstance(factors[0], Scaled):
            most = (
                _MERGED_STATES if math.prod(map(_size, factors)) > SPARSE_KERNEL_STATES else _MERGED_IN_KERNEL
            )
            factors = tuple(map(Scaled, _merged([factor.value for factor in factors], most)))
        return _Factors(factors)

    def push(self, vector: Any) -> Any:
        return functools.reduce(_turned, self.factors, vector)

    def row(self, state: Array, like: Any) -> Any:
        own = digits(state, [_size(factor) for factor in self.factors])
        rows = [at(factor, own[m]) for m, factor in enumerate(self.factors)]
        return functools.reduce(lambda left, right: _flat(left[:, None] * right[None]), rows)


def _size(factor: Any) -> int:
    return int(jax.tree.leaves(factor)[0].shape[-1])


def _split(vector: Any, rows: int, columns: int) -> Any:
    return jax.tree.map(lambda part: part.reshape(*part.shape[:-1], rows, columns), vector)


def _flat(table: Any) -> Any:
    return jax.tree.map(lambda part: lax.collapse(part, part.ndim - 2), table)


def _turned(vector: Any, factor: Any) -> Any:
    """The vector after a move of its first digit, which becomes its last."""
    size, states = _size(factor), _size(vector)
    table = _split(vector, size, -1)
    if states > SPARSE_KERNEL_STATES and isinstance(vector, Scaled):
        return _flat(Scaled(einsum("ir,ij->rj", table.value, factor.value)))
    # JAX 0.10 fails to compile a longer sum within a kernel.
    width = size if states > SPARSE_KERNEL_STATES else (KERNEL_TERMS - 1) // states
    pieces = [slice(start, start + width) for start in range(0, size, width)]
    sums = [_flat((table[piece, :, None] * factor[piece, None]).sum(0)[0]) for piece in pieces]
    return sums[0] if len(sums) == 1 else vector.total(sums)


def _pairs(matrices: tuple[Array, ...], leaving: Any, arriving: Any) -> tuple[Any, ...]:
    """The gradient of `leaving A arriving` in each matrix: reverse mode through `push`, in any numbers."""
    factors, fronts, pairs = [type(leaving).of(matrix) for matrix in matrices], [leaving], []
    for factor in factors[:-1]:
        fronts.append(_turned(fronts[-1], factor))
    for factor, front in zip(factors[::-1], fronts[::-1], strict=True):
        back = _split(arriving, -1, _size(factor)).rearranged(lambda part, _: part.T)
        pairs.append((_split(front, _size(factor), -1)[:, None] * back[None]).sum(2)[:, :, 0])
        arriving = _flat((factor.rearranged(lambda part, _: part.T)[:, :, None] * back[:, None]).sum(0)[0])
    return tuple(pairs[::-1])


def _overlap(matrices: tuple[Array, ...], leaving: Scaled, arriving: Scaled) -> Array:
    """The sum over t of `leaving[t] A arriving[t]`. Time starts as the last digit and ends as the first."""
    table = leaving.value.T
    for matrix in _merged(matrices, _MERGED_STATES):
        table = einsum("ir,ij->rj", table.reshape(len(matrix), table.size // len(matrix)), matrix)
    return (table.reshape(arriving.value.shape) * arriving.value).sum()


def _kronecker(left: Array, right: Array) -> Array:
    size = left.shape[-1] * right.shape[-1]
    return (left[..., :, None, :, None] * right[..., None, :, None, :]).reshape(*left.shape[:-2], size, size)


def _merged(matrices: Sequence[Array], most: int) -> list[Array]:
    """Fewer and larger factors of the same product."""
    merged = [matrices[0]]
    for matrix in matrices[1:]:
        if merged[-1].shape[-1] * matrix.shape[-1] <= most:
            matrix = _kronecker(merged.pop(), matrix)
        merged.append(matrix)
    return merged
