"""The methods that say whether an exact recursion runs step by step or parallel in time, and the default."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from jaxinf._core.algorithm import Algorithm
from jaxinf._core.arguments import as_count
from jaxinf._core.kernel import Function, batch_axes
from jaxinf._core.members import in_any_member
from jaxinf._core.records import record, static

# These come from counts of work and depth. None was measured on an accelerator.
# A block of 256 steps takes 20 rounds, each a few times as dear as a step. Less would not repay compiling.
_FEWEST_STEPS = 256
# A step waits some microseconds for its kernels, in which a device does about 10⁶ operations. In parallel it
# costs some 30 × states³ of them for each member of a batch.
_MOST_WORK = 2**15
# The default block has at most this many steps, and this many members × steps × states³.
_LONGEST_BLOCK, _BLOCK_WORK = 2**16, 2**26
# Below this many states, the tables of a step shrink far more slowly than states³.
_FEWEST_STATES = 4


class _Order(Algorithm):
    """Equal ones compare equal, so that as static arguments they share their programs."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))


@record
class Sequential(_Order):
    """Exact inference one step after another, which does the least work. It is the default on a CPU.

    It serves `filter`, `smooth`, `log_likelihood` and `decode`, for an `HMM` or a `LinearGaussianSSM`.

    >>> import jaxinf as ji
    >>> model = ji.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], ji.emissions.Poisson([1.0, 5.0]))
    >>> print(ji.decode(model, [0, 1, 6, 4], method=ji.Sequential()).states)
    [0 0 1 1]
    """


@record
class Parallel(_Order):
    """Exact inference by an associative scan, which does more work in far fewer rounds.

    It serves the same verbs and models as `Sequential`, with the same results up to rounding. It is the
    default on an accelerator for a long series with few states, unless `vmap` makes a large batch of them.

    Args:
        block: the most steps to work on at once, which bounds the working memory. The default is 65,536, and
            fewer above 10 states.

    >>> import jaxinf as ji
    >>> model = ji.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], ji.emissions.Poisson([1.0, 5.0]))
    >>> print(ji.decode(model, [0, 1, 6, 4], method=ji.Parallel()).states)
    [0 0 1 1]

    Reference: S. Särkkä and Á. García-Fernández, IEEE Transactions on Automatic Control 66(1), 2021.
    """

    block: int | None = static(default=None)


# Neither has a leaf, so they pass through `jit` and derivative rules as ordinary arguments.
Order = Sequential | Parallel | None
SEQUENTIAL = Sequential()


def as_order(method: Any) -> Order:
    """The method, if an exact engine takes it."""
    if not isinstance(method, Order):
        raise ValueError(f"method is {method!r}: expected None, jaxinf.Sequential() or jaxinf.Parallel()")
    return method


def block_of(method: Order, states: int, members: int = 1) -> int:
    """The number of steps in a block, for each member of a batch."""
    if isinstance(method, Parallel) and method.block is not None:
        return as_count(method.block, "block")
    work = max(members, 1) * max(states, _FEWEST_STATES) ** 3
    return min(_LONGEST_BLOCK, max(_FEWEST_STEPS, _BLOCK_WORK // work))


def suits_parallel(steps: int, states: int, members: int = 1) -> bool:
    """Whether an accelerator is expected to gain from a parallel scan of this many series at once."""
    return steps >= _FEWEST_STEPS and members * states**3 <= _MOST_WORK


def may_be_parallel(method: Order, steps: int, states: int, members: int = 1) -> bool:
    """Whether `in_order` can take its parallel branch. With no accelerator the default does not trace it."""
    if method is None:
        return suits_parallel(steps, states, members) and jax.default_backend() != "cpu"
    return isinstance(method, Parallel)


def in_order(
    method: Order, sequential: Function, parallel: Function, steps: int, states: int, members: int = 1
) -> Function:
    """The one of two like functions that `method` names, or for None the one that suits platform and size.

    They take every array as an argument, and `parallel` first takes the steps in a block. The default counts
    the members of each `vmap` around it, and then has no reverse derivative, so call it for values, beneath a
    derivative rule.
    """
    if not may_be_parallel(method, steps, states, members):
        return sequential
    in_blocks = partial(parallel, block_of(method, states, members))
    if method is not None:
        return in_blocks

    @custom_vmap
    def by_platform(*args: Any) -> Any:
        return lax.platform_dependent(*args, cpu=sequential, default=in_blocks)

    @by_platform.def_vmap
    def batch(size: int, flags: list[Any], *args: Any) -> tuple[Any, Any]:
        axes = batch_axes(tuple(flags))

        def together(block: int, *args: Any) -> Any:
            return jax.vmap(partial(parallel, block), axes)(*args)

        outputs = in_order(None, jax.vmap(sequential, axes), together, steps, states, members * size)(*args)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return by_platform


def in_order_with_derivatives(
    method: Order, sequential: Function, parallel: Function, steps: int, states: int
) -> Function:
    """`in_order` for functions that autodiff goes through. The default is a `cond` on a constant."""
    if method is not None or not may_be_parallel(method, steps, states):
        return in_order(method, sequential, parallel, steps, states)

    def chosen(*args: Any) -> Any:
        ask = in_order(None, lambda _: jnp.bool(False), lambda *_: jnp.bool(True), steps, states)
        in_blocks = partial(parallel, block_of(method, states))
        return lax.cond(in_any_member(ask(lax.stop_gradient(args))), in_blocks, sequential, *args)

    return chosen
