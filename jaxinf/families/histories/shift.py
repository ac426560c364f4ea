"""The chain of the last few states. A history is numbered by its states as digits, oldest first."""

import enum
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxinf._core.loop import at
from jaxinf._core.maths import einsum
from jaxinf._core.members import in_any_member
from jaxinf._core.records import record, static
from jaxinf._core.status import Check, Status
from jaxinf.emissions.probabilities import distribution_checks, log_of
from jaxinf.hmm.chain import Chain
from jaxinf.hmm.numbers import Scaled, Wide, sum_over_time
from jaxinf.hmm.schedule import largest
from jaxinf.hmm.transitions import Product, Transition, Varying

MOST_HISTORIES = 2**16
# Up to here, adding the terms of a product one by one is faster than a reduction, unless they are wide.
_MOST_TERMS = 16


class Range(enum.Enum):
    """What is known of a chain's evidence, which decides whether scaled floats are exact."""

    ANY = enum.auto()
    NEWEST = enum.auto()  # after the first step, it depends on the newest state alone
    NARROW = enum.auto()  # see `by_evidence`


@record
class Shift(Transition):
    """A move drops the oldest of `span` states and appends a new one, in time for states ** (span + 1).

    `probs` has shape (context, state), where a context is the whole history or only its newest states.
    """

    probs: Any
    span: int = static()
    evidence: Range = static(default=Range.ANY)

    @property
    def _base(self) -> int:
        return jax.tree.leaves(self.probs)[0].shape[-1]  # type: ignore[no-any-return]

    @property
    def _contexts(self) -> int:
        return jax.tree.leaves(self.probs)[0].shape[-2]  # type: ignore[no-any-return]

    @property
    def states(self) -> int:
        return self._base**self.span  # type: ignore[no-any-return]

    def _with(self, probs: Any) -> Self:
        return type(self)(probs, self.span, self.evidence)

    def as_arrays(self, dtype: np.dtype, states: int | None = None, stacked: bool = False) -> Self:
        return self._with(jnp.asarray(self.probs, dtype))

    def checks(self) -> list[Check]:
        return distribution_checks(self.probs, "transition", Status.INVALID_TRANSITION)

    def dense(self) -> Array:
        histories = jnp.arange(self.states, dtype=jnp.int32)
        return self._entries(histories[:, None], histories[None])

    def _entries(self, before: Array, after: Array) -> Array:
        follows = before % (self.states // self._base) == after // self._base
        entries = self.probs[..., before % self._contexts, after % self._base]
        return jnp.where(jnp.broadcast_to(follows, entries.shape), entries, 0)

    def table(self) -> Any:
        return self.probs

    def forward(self) -> "_Onward":
        return _Onward(self.probs, self._base, self._contexts, self.states)

    def backward(self) -> "_Back":
        return _Back(self.probs.T, self._base, self._contexts, self.states)

    def pairs(self, leaving: Any, arriving: Any) -> Self:
        base, kept = self._base, self.states // self._base
        leaving = _shaped(leaving, 1, base, kept)
        if self._contexts == self.states:
            products = leaving[:, :, :, None] * _shaped(arriving, 1, 1, kept, base)
            return self._with(_shaped(products, 3, self.states, base))
        older = kept // self._contexts
        left = _shaped(_added(leaving, 1, base), 1, older, self._contexts, 1)
        return self._with((left * _shaped(arriving, 1, older, self._contexts, base)).sum(1)[:, 0])

    def flows(self, leaving: Any, arriving: Any) -> Self:
        base, shape = self._base, (self._contexts, self._base)
        if not isinstance(leaving, Scaled):
            return self._with(sum_over_time(lambda *rows: self.pairs(*rows).probs, leaving, arriving, shape))
        kept = self.states // base
        left, right = _shaped(leaving, 1, base, kept).value, _shaped(arriving, 1, kept, base).value
        return self._with(Scaled(einsum("tam,tmk->amk", left, right).reshape(-1, *shape).sum(0)))

    def log_probability(self, before: Array, after: Array) -> Array:
        return log_of(self._entries(before, after))

    def draw(self, state: Array, uniform: Array) -> Array:
        newest = (at(self.probs, state % self._contexts) <= uniform).sum(dtype=jnp.int32)
        return state * self._base % self.states + newest

    def by_range(self, wide: Callable[..., Any], scaled: Callable[..., Any], *args: Any) -> Any:
        if self.evidence is not Range.NEWEST:
            return wide(*args) if self.evidence is Range.ANY else scaled(*args)
        # As for a matrix, except that what underflows in a step takes `span` further moves to be forgotten.
        limits = jnp.finfo(self.probs.dtype)
        is_rare = self.probs < (float(limits.tiny) / float(limits.eps) ** 2) ** (1 / (self.span + 1))
        return lax.cond(in_any_member(is_rare.any()), wide, scaled, *args)


def by_evidence(routine: Callable[[Chain], Any]) -> Callable[[Chain], Any]:
    """A routine for a chain of histories with any evidence, which uses scaled floats when they are exact.

    Each history can be reached from any other in `span` moves. So it lies behind the best by no more than
    those moves cost, and the spread of the evidence on the way.
    """

    def run(chain: Chain) -> Any:
        varies, log = isinstance(chain.transition, Varying), chain.evidence.merged()
        shift, limits = chain.transition.stack if varies else chain.transition, jnp.finfo(log.dtype)
        costs = (largest(log, 1) + largest(-log, 1))[:, 0] - jnp.log(shift.probs.min(initial=1))
        padded = jnp.pad(costs, (0, shift.span))
        behind = sum(padded[later : later + len(costs)] for later in range(shift.span + 1))
        is_narrow = jnp.all(behind < math.log(float(limits.eps) ** 2 / float(limits.tiny) / shift.states))
        narrow = Shift(shift.probs, shift.span, Range.NARROW)
        scaled = chain._replace(transition=Varying(narrow) if varies else narrow)
        return lax.cond(in_any_member(~is_narrow), lambda: routine(chain), lambda: routine(scaled))

    return run


@record
class _Onward(Product):
    probs: Any  # (context, state)
    base: int = static()
    contexts: int = static()
    histories: int = static()

    def push(self, vector: Any) -> Any:
        base, kept = self.base, self.histories // self.base
        if self.contexts < self.histories:
            rest = _added(_shaped(vector, 1, base, kept), 0, base)
            return _shaped(_shaped(rest, 1, -1, self.contexts, 1) * self.probs[None], 3, -1)
        products = _shaped(vector, 1, self.histories, 1) * self.probs
        return _added(_shaped(products, 2, base, self.histories), 0, base)


@record
class _Back(Product):
    probs: Any  # (state, context)
    base: int = static()
    contexts: int = static()
    histories: int = static()

    def push(self, vector: Any) -> Any:
        base, kept = self.base, self.histories // self.base
        by_newest = _shaped(vector, 1, kept, base).rearranged(lambda part, _: jnp.swapaxes(part, -1, -2))
        if self.contexts < self.histories:
            products = _shaped(by_newest, 1, -1, self.contexts) * self.probs[:, None]
            rest = _added(_shaped(products, 2, kept), 0, base)
            return rest.rearranged(lambda part, _: jnp.tile(part, base))
        products = by_newest[:, None] * _shaped(self.probs, 1, base, kept)
        return _added(_shaped(products, 2, self.histories), 0, base)


def _shaped(numbers: Any, axes: int, *shape: int) -> Any:
    """The numbers with so many of their last axes in another shape."""
    return jax.tree.map(lambda part: part.reshape(*part.shape[: part.ndim - axes], *shape), numbers)


def _added(numbers: Any, axis: int, count: int) -> Any:
    """The sum along the axis before the last, whose place and length are given."""
    before = (slice(None),) * axis
    if count > _MOST_TERMS or (isinstance(numbers, Wide) and not axis):
        return numbers.sum(axis)[*before, 0]
    terms = [numbers[*before, term] for term in range(count)]
    return sum(terms[1:], terms[0]) if isinstance(numbers, Scaled) else numbers.total(terms)


def digits(states: int, span: int) -> Int[np.ndarray, "history span"]:
    """The states of each history, oldest first."""
    return np.arange(states**span)[:, None] // states ** np.arange(span - 1, -1, -1) % states


def newest_probs(probs: Float[Array, "time history"], states: int) -> Float[Array, "time state"]:
    """The distribution of the newest state."""
    members = np.tile(np.eye(states, dtype=probs.dtype), (probs.shape[1] // states, 1))
    return einsum("th,hk->tk", probs, jnp.asarray(members))


def expect_few(states: int, span: int, most: int, what: str) -> None:
    """Raise `ValueError` if there are too many histories."""
    if states**span > most:
        raise ValueError(
            f"{states} states over {span} steps make {states**span} histories, but {what} takes at most"
            f" {most}: use fewer states or a lower order"
        )
