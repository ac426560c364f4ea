"""A linear-Gaussian model that knows its components."""

import collections
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinf._core.arguments import as_float, expect_shape, float_dtype
from jaxinf._core.records import record, static
from jaxinf._core.starts import Stationary
from jaxinf.gaussian import Gaussian, LinearGaussian, TimeVarying
from jaxinf.kalman import Diffuse, LinearGaussianSSM
from jaxinf.kalman.model import is_varying
from jaxinf.learning.names import named_leaves
from jaxinf.learning.patterns import FIXED, ZERO, Kind, Pattern, Patterns
from jaxinf.structural.blocks import Block, diagonal_pattern


@record
class StructuralSSM(LinearGaussianSSM):
    """What the builders return. `a + b` is the model of the sum of two independent series.

    A plain `fit` learns the builders' variances and coefficients. A variance of zero stays zero.
    """

    blocks: tuple[Block, ...] = static()
    is_isotropic: bool = static()  # whether the sensors share one variance

    def __add__(self, other: "StructuralSSM") -> "StructuralSSM":
        if not isinstance(other, StructuralSSM):
            return NotImplemented
        _expect_summable(self, other)
        dtype = float_dtype(self, other)
        a, b = (jax.tree.map(lambda leaf: as_float(leaf, "a term", dtype), term) for term in (self, other))
        return assembled(
            a.blocks + b.blocks,
            LinearGaussian(
                _block_diagonal(a.transition.matrix, b.transition.matrix),
                _block_diagonal(a.transition.cov, b.transition.cov),
            ),
            LinearGaussian(
                library(a, b).concatenate([a.emission.matrix, b.emission.matrix], 1),
                a.emission.cov + b.emission.cov,
            ),
            a.is_isotropic and b.is_isotropic,
        )

    def components(self, posterior: Any) -> dict[str, Gaussian]:
        """Each component's `mean` and `cov` at each step, from those of a filter, smoother or forecast.

        They are numbers, except for "position" and "velocity". A name that repeats gets "_2", "_3" and so on.
        """
        size = sum(block.size for block in self.blocks)
        shape = (*posterior.mean.shape[:-1], size)
        expect_shape(posterior.mean, "posterior.mean", shape, f"the state has {size} dimensions")
        return _numbered(
            (name, _read(readout, posterior.mean[..., own], posterior.cov[..., own, own]))
            for block, own in self._places()
            for name, readout in block.readouts().items()
        )

    def parameters(self) -> dict[str, Any]:
        """The variances and coefficients by name, as the builders take them."""
        matrix, cov = (_stacked(part) for part in (self.transition.matrix, self.transition.cov))
        sensors = self.emission.cov.diagonal()
        return _numbered(
            item
            for block, own in self._places()
            for item in block.parameters(matrix[:, own, own], cov[:, own, own]).items()
        ) | {"observation_variance": sensors[0] if self.is_isotropic else sensors}

    def own_patterns(self) -> Patterns:
        """What a fit learns by default, of the arrays that the builders made or that describe the start."""
        sensors = np.arange(len(self.emission.cov)) * (not self.is_isotropic)
        built = {
            "transition.matrix": _joined([block.coefficients() for block in self.blocks], FIXED),
            "transition.cov": _joined([block.noise() for block in self.blocks], ZERO),
            "emission.cov": diagonal_pattern(sensors),
        }
        patterns = Patterns()
        for name, leaf in named_leaves(self).items():
            if name.removesuffix(".values") in built:
                patterns[name] = _spread(built[name.removesuffix(".values")], leaf.shape, name)
            elif name.startswith(("initial.", "emission.matrix")):
                kind = Kind.COVARIANCE if name.endswith(".cov") else Kind.REAL
                patterns[name] = Pattern(kind, np.full(leaf.shape, FIXED))
        return patterns

    def _places(self) -> Iterator[tuple[Block, slice]]:
        ends = np.cumsum([block.size for block in self.blocks]).tolist()
        return ((block, slice(end - block.size, end)) for block, end in zip(self.blocks, ends, strict=True))


def assembled(
    blocks: tuple[Block, ...], transition: LinearGaussian, emission: LinearGaussian, is_isotropic: bool
) -> StructuralSSM:
    """The model in which autoregressions start stationary, and all else diffuse."""
    return StructuralSSM(_start(blocks), transition, emission, blocks, is_isotropic)


def library(*trees: Any) -> Any:
    """NumPy for host arrays, so that building a model dispatches and compiles nothing."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def _start(blocks: tuple[Block, ...]) -> Diffuse | Stationary:
    flat = np.repeat([block.is_diffuse for block in blocks], [block.size for block in blocks])
    return Diffuse() if flat.all() else Diffuse(flat, Stationary()) if flat.any() else Stationary()


def _expect_summable(*terms: StructuralSSM) -> None:
    for term in terms:
        extras = [(part.bias, part.input_matrix) for part in (term.transition, term.emission)]
        same_start = len({jax.tree.structure(start) for start in (term.initial, _start(term.blocks))}) == 1
        if jax.tree.leaves(extras) or not same_start or any(map(is_varying, vars(term.emission).values())):
            raise ValueError(
                "a term has a start, a bias or sensors of its own: add first, then replace those"
            )
    first, second = (len(term.emission.cov) for term in terms)
    if first != second:
        raise ValueError(
            f"the terms have {first} and {second} observed coordinates: expected the same number"
        )
    lengths = [len(term.transition.cov.values) + 1 for term in terms if is_varying(term.transition.cov)]
    if len(set(lengths)) > 1:
        raise ValueError(f"the terms have {lengths[0]} and {lengths[1]} times: expected the same number")


def _stacked(parameter: Any) -> Any:
    return parameter.values if is_varying(parameter) else parameter[None]


def _block_diagonal(a: Any, b: Any) -> Any:
    upper, lower, pad = _stacked(a), _stacked(b), library(a, b).pad
    after, before = (0, lower.shape[-1]), (upper.shape[-1], 0)
    joined = pad(upper, ((0, 0), after, after)) + pad(lower, ((0, 0), before, before))
    return TimeVarying(joined) if is_varying(a) or is_varying(b) else joined[0]


def _joined(patterns: list[Pattern], between: int) -> Pattern:
    """The pattern of a block-diagonal matrix."""
    size = sum(pattern.labels.shape[-1] for pattern in patterns)
    shape = (*np.broadcast_shapes(*(pattern.labels.shape[:-2] for pattern in patterns)), size, size)
    labels, scales, start, count = np.full(shape, between), np.ones(shape), 0, 0
    for pattern in patterns:
        own = slice(start, start + pattern.labels.shape[-1])
        labels[..., own, own] = np.where(pattern.learnt, pattern.labels + count, pattern.labels)
        scales[..., own, own] = pattern.scales
        start, count = own.stop, count + pattern.count
    return Pattern(patterns[0].kind, labels, scales)


def _spread(pattern: Pattern, shape: tuple[int, ...], name: str) -> Pattern:
    """The pattern, tied over time if the array has an axis for it."""
    if pattern.labels.shape not in (shape, shape[1:]):
        raise ValueError(f"{name} has shape {shape}, but the components need {pattern.labels.shape}")
    return Pattern(
        pattern.kind, np.broadcast_to(pattern.labels, shape), np.broadcast_to(pattern.scales, shape)
    )


def _read(readout: np.ndarray, mean: Any, cov: Any) -> Gaussian:
    # Only the coordinates that count are touched, since others may still have an infinite variance.
    used = np.flatnonzero(np.atleast_2d(readout).any(0))
    mean, cov = mean[..., used], cov[..., used[:, None], used]
    return Gaussian(mean, cov) if readout.ndim == 2 else Gaussian(mean.sum(-1), cov.sum((-2, -1)))


def _numbered(items: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    counts: collections.Counter[str] = collections.Counter()
    named = {}
    for name, value in items:
        counts[name] += 1
        named[name if counts[name] == 1 else f"{name}_{counts[name]}"] = value
    return named
