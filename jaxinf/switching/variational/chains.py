"""Independent continuous chains, of which a switch picks the one that is observed."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxinf._core.arguments import float_dtype
from jaxinf._core.records import record, static
from jaxinf.gaussian import Gaussian, LinearGaussian
from jaxinf.kalman import LinearGaussianSSM, shapes
from jaxinf.kalman.model import is_varying
from jaxinf.learning.names import named_leaves, with_leaves
from jaxinf.learning.patterns import ZERO, Kind, Pattern, Patterns
from jaxinf.structural.model import library
from jaxinf.switching.model import SwitchingSSM


@record
class SwitchedChains(SwitchingSSM):
    """What `switched_chains` returns. Its state is the chains' states in a row. A fit keeps them apart."""

    sizes: tuple[int, ...] = static()

    def chains(self) -> list[LinearGaussianSSM]:
        """Each chain as a model of its own."""
        leaves = named_leaves(self.regimes)
        return [
            with_leaves(self.regimes, {name: leaf[_place(name, k, own)] for name, leaf in leaves.items()})
            for k, own in enumerate(_slices(self.sizes))
        ]

    def own_patterns(self) -> Patterns:
        """The blocks that belong to a chain are learnt, and all else stays zero."""
        patterns = Patterns()
        for name, leaf in named_leaves(self.regimes).items():
            used = np.zeros(leaf.shape, bool)
            for k, own in enumerate(_slices(self.sizes)):
                used[_place(name, k, own)] = True
            free = Pattern.free(Kind.COVARIANCE if name.endswith(".cov") else Kind.REAL, leaf.shape)
            patterns[f"regimes.{name}"] = Pattern(free.kind, np.where(used, free.labels, ZERO))
        return patterns


def switched_chains(initial: Any, transition: Any, chains: Sequence[LinearGaussianSSM]) -> SwitchedChains:
    """The model in which every chain moves at every step, and regime k observes chain k.

    Args:
        initial, transition: of the switch, as for a `SwitchingSSM`.
        chains: a `LinearGaussianSSM` for each regime, with constant parameters and a `Gaussian` start. Their
            states may differ in size. A bias or an input matrix that only some have is zero in the others.

    >>> import jaxinf as ji
    >>> sensor = ji.LinearGaussian(1.0, 0.1)
    >>> slow = ji.LinearGaussianSSM(ji.Gaussian(0.0, 1.0), ji.LinearGaussian(0.99, 1.0), sensor)
    >>> fast = ji.LinearGaussianSSM(ji.Gaussian(0.0, 1.0), ji.LinearGaussian(0.9, 10.0), sensor)
    >>> model = ji.switched_chains([0.5, 0.5], [[0.95, 0.05], [0.05, 0.95]], [slow, fast])
    >>> model.regimes.emission.matrix.tolist()
    [[[1.0, 0.0]], [[0.0, 1.0]]]

    Reference: Z. Ghahramani and G. Hinton, "Variational learning for switching state-space models", Neural
    Computation 12, 2000. Bishop, Pattern Recognition and Machine Learning, section 13.3.3.
    """
    if not (
        isinstance(chains, Sequence) and chains and all(isinstance(c, LinearGaussianSSM) for c in chains)
    ):
        raise ValueError("chains is not a list with a LinearGaussianSSM for each regime")
    dtype = float_dtype(list(chains))
    each = [named_leaves(_in_full(chain, k, dtype)) for k, chain in enumerate(chains)]
    observed = sorted({len(leaves["emission.cov"]) for leaves in each})
    inputs = sorted({leaf.shape[1] for leaves in each for n, leaf in leaves.items() if "input" in n})
    for counts, what in (observed, "observed coordinates"), (inputs, "inputs"):
        if len(counts) > 1:
            raise ValueError(f"chains have {counts[0]} and {counts[1]} {what}: expected the same number")
    sizes, xp = tuple(len(leaves["initial.mean"]) for leaves in each), library(each)

    def joined(name: str) -> Any:
        blocks = []
        for k, (leaves, own) in enumerate(zip(each, _slices(sizes), strict=True)):
            if name in leaves:
                block, place = leaves[name][(None,) * name.startswith("emission")], _place(name, k, own)
                around = [
                    (k, len(sizes) - 1 - k)
                    if isinstance(axis, int)
                    else (own.start, sum(sizes) - own.stop)
                    if axis is own
                    else (0, 0)
                    for axis in place
                ]
                blocks.append(xp.pad(block, around + [(0, 0)] * (block.ndim - len(around))))
        return sum(blocks[1:], blocks[0]) if blocks else None

    fields = [field.name for field in dataclasses.fields(LinearGaussian)]
    parts = (LinearGaussian(*(joined(f"{name}.{f}") for f in fields)) for name in ("transition", "emission"))
    start = Gaussian(joined("initial.mean"), joined("initial.cov"))
    return SwitchedChains(initial, transition, LinearGaussianSSM(start, *parts), sizes)


def _in_full(chain: LinearGaussianSSM, k: int, dtype: np.dtype) -> LinearGaussianSSM:
    if not isinstance(chain.initial, Gaussian) or any(
        map(is_varying, jax.tree.leaves(chain, is_leaf=is_varying))
    ):
        raise ValueError(f"chains[{k}] needs constant parameters and a Gaussian as its initial")
    try:
        chain = shapes.as_arrays(chain, like=np.zeros((), dtype))[0]
        n, inputs = chain.initial.mean.size, None
        for part, rows in (chain.transition, n), (chain.emission, shapes.emission_size(chain.emission, n)):
            if part.input_matrix is not None:
                inputs = np.zeros((1, max(part.input_matrix.size // rows, 1)))
        return shapes.with_all_axes(chain, 1, inputs)[0]
    except ValueError as error:
        raise ValueError(f"chains[{k}]: {error}") from None


def _slices(sizes: tuple[int, ...]) -> list[slice]:
    return [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes).tolist(), strict=True)]


def _place(name: str, k: int, own: slice) -> tuple[Any, ...]:
    """Where chain k, with these coordinates of the state, lies in a parameter of the regimes."""
    if name.startswith("emission"):
        return (k, slice(None), own) if name == "emission.matrix" else (k,)
    return (own, own) if name.endswith((".matrix", ".cov")) else (own,)
