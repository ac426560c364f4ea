"""Factorisations of a graph's JᵀJ + diagonal, exact or in part.

Landmarks may be eliminated first. What remains is a matrix of equal blocks, to which smaller variables are
padded. It gets a sparse Cholesky factor, or only the factors of its diagonal blocks.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.devices import AnyMesh, everywhere, joined, replicated
from jaxinf._core.maths import divide_or_zero, einsum
from jaxinf._core.records import record, static
from jaxinf.graph import schur
from jaxinf.graph.dealing import deal_for
from jaxinf.graph.jacobian import Jacobian, by_kind
from jaxinf.graph.marginal_priors import columns_by_kind
from jaxinf.graph.stacks import take
from jaxinf.graph.topology import CACHED_STRUCTURES, Kind, Topology, to_device
from jaxinf.linalg import sparse
from jaxinf.linalg.blocks import contract, inverse_root, times
from jaxinf.nonlinear.arguments import ravel
from jaxinf.nonlinear.problem import Vector


class Factored(NamedTuple):
    """The numbers that a solve needs."""

    reduced: Array
    landmarks: schur.Eliminated | None


@record
class PriorBlocks:
    """Where the blocks of a stack of priors go."""

    indices: dict[str, Array]
    # The prior, and the two places among its kept variables, of each block off the diagonal.
    pairs: Array


@record
class Elimination:
    """The order of work for one structure."""

    plan: Any  # of the sparse factor, or None for diagonal blocks alone
    edges: (
        Array | None
    )  # which of the factors' off-diagonal blocks join two different variables, unless all do
    sightings: schur.Sightings | None
    landmarks: str | None = static()
    kinds: tuple[Kind, ...] = static()
    priors: tuple[PriorBlocks, ...] = ()
    splits_priors: bool = static(default=False)
    # On a mesh, links between the same variables are added up before they are sent: where each goes.
    merged: tuple[Array, ...] = ()
    link_count: int = static(default=0)

    @property
    def mesh(self) -> AnyMesh | None:
        """The mesh that the sightings are spread over, if any."""
        return None if self.sightings is None else self.sightings.mesh

    @property
    def is_exact(self) -> bool:
        """Whether `solve` inverts the whole matrix."""
        return self.plan is not None and not self.splits_priors

    def factorize_in(self, jacobian: Jacobian, units: Vector, extra: Vector) -> Factored:
        """`factorize` for J diag(units)."""
        return self.factorize(jacobian.scaled(units), extra)

    def factorize(self, jacobian: Jacobian, extra: Vector) -> Factored:
        """Factor JᵀJ + diag(extra)."""
        diagonals = self._diagonals(jacobian)
        for kind, addend in by_kind(extra, self.kinds).items():
            diagonals[kind] += addend[:, :, None] * jnp.eye(addend.shape[1], dtype=extra.dtype)[None]
        diagonal = jnp.concatenate([self._with_identity(diagonals[kind.name]) for kind in self._kept])
        links, couplings = [jnp.zeros((0, *diagonal.shape[1:]), extra.dtype)], []
        for kinds, blocks in zip(jacobian.slots, jacobian.blocks, strict=True):
            linked, seen = _pairs(kinds, self.landmarks)
            links += [contract(self._padded(blocks[a]), self._padded(blocks[b])) for a, b in linked]
            couplings += [contract(blocks[b], self._padded(blocks[a])) for a, b in seen]
        if self.merged:
            total = jnp.zeros((self.link_count, *diagonal.shape[1:]), extra.dtype)
            for places, part in zip(self.merged, links[1:], strict=True):
                total = total.at[places].add(part, mode="promise_in_bounds")
            links = [everywhere(total, self.mesh)]
        off_diagonal = jnp.concatenate(links)
        off_diagonal = off_diagonal if self.edges is None else take(off_diagonal, self.edges)
        for own, (_, matrix) in zip(self.priors, jacobian.priors, strict=True):
            if own.pairs.size:
                off_diagonal = jnp.concatenate([off_diagonal, self._links_of(own, matrix)])
        eliminated = None
        if self.sightings is not None and self.landmarks is not None:
            eliminated = self.sightings.eliminate(diagonals[self.landmarks], joined(couplings, self.mesh))
            diagonal, fill = self.sightings.complement(eliminated, diagonal)
            off_diagonal = jnp.concatenate([off_diagonal, fill])
        if self.plan is None:
            return Factored(replicated(inverse_root, self.mesh)(diagonal), eliminated)
        return Factored(
            replicated(sparse.factorize, self.mesh)(self.plan, diagonal, off_diagonal), eliminated
        )

    def solve(self, factored: Factored, b: Vector) -> Vector:
        """The factored matrix's inverse times b."""
        parts = by_kind(b, self.kinds)

        def solve_reduced(side: Array) -> Array:
            if self.plan is None:
                return times(factored.reduced.mT, times(factored.reduced, side))
            return sparse.solve(self.plan, factored.reduced, side)

        side = jnp.concatenate([self._padded(parts[kind.name]) for kind in self._kept])
        if self.sightings is None or self.landmarks is None or factored.landmarks is None:
            return ravel(self._unpadded(solve_reduced(side)))
        kept, landmarks = self.sightings.solve(factored.landmarks, side, parts[self.landmarks], solve_reduced)
        return ravel(self._unpadded(kept) | {self.landmarks: landmarks})

    def landmark_step(
        self, jacobian: Jacobian, residuals: list[Array], norms: Vector, damping: Array
    ) -> Vector:
        """Each landmark's damped Gauss-Newton step while all else stays. A norm of zero holds it still."""
        assert self.landmarks is not None
        scales = by_kind(norms, self.kinds)
        units = divide_or_zero(1, scales[self.landmarks])
        blocks = self._diagonals(jacobian)[self.landmarks]
        gradient = (
            by_kind(jacobian.pull(residuals), self.kinds)
            if self.priors
            else jacobian.totals(lambda stack, block: times(block.mT, residuals[stack]), 1)
        )[self.landmarks]
        identity = jnp.eye(units.shape[1], dtype=units.dtype)[None]
        inverse = replicated(inverse_root, self.mesh)(
            blocks * units[:, None] * units[:, :, None] + damping * identity
        )
        step = -times(inverse.mT, times(inverse, gradient * units)) * units
        return ravel(
            jax.tree.map(jnp.zeros_like, scales) | {self.landmarks: jnp.where(jnp.isfinite(step), step, 0)}
        )

    def inverse_diagonal(self, factored: Factored) -> dict[str, Array]:
        """The diagonal blocks of the inverse, for an exact factor without landmarks."""
        return self._unpadded(sparse.inverse_diagonal(self.plan, factored.reduced))

    def _diagonals(self, jacobian: Jacobian) -> dict[str, Array]:
        """The diagonal blocks of JᵀJ."""
        diagonals = jacobian.totals(lambda _, block: contract(block, block), 2)
        for own, (_, matrix) in zip(self.priors, jacobian.priors, strict=True):
            for kind, columns in columns_by_kind(matrix, own.indices, self.kinds).items():
                squares = einsum("nkci,nkcj->ncij", columns, columns)
                diagonals[kind] = diagonals[kind].at[own.indices[kind]].add(squares, mode="promise_in_bounds")
        return diagonals

    def _links_of(self, priors: PriorBlocks, matrix: Array) -> Array:
        parts = columns_by_kind(matrix, priors.indices, self.kinds)
        kept = jnp.concatenate(
            [self._padded(own) for kind, own in parts.items() if kind != self.landmarks], 2
        )
        prior, first, second = priors.pairs
        return (
            einsum("nkai,nkbj->naibj", kept, kept).at[prior, first, :, second].get(mode="promise_in_bounds")
        )

    @property
    def _kept(self) -> list[Kind]:
        return [kind for kind in self.kinds if kind.name != self.landmarks]

    @property
    def _size(self) -> int:
        return max(kind.tangent_size for kind in self._kept)

    def _padded(self, array: Array) -> Array:
        return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, self._size - array.shape[-1])])

    def _with_identity(self, blocks: Array) -> Array:
        filler = np.diag(np.arange(self._size) >= blocks.shape[-1]).astype(blocks.dtype)
        return self._padded(self._padded(blocks).mT) + filler[None]

    def _unpadded(self, array: Array) -> dict[str, Array]:
        pieces = jnp.split(array, np.cumsum([kind.length for kind in self._kept[:-1]], dtype=int))
        return {
            kind.name: piece[(slice(None),) + (slice(kind.tangent_size),) * (array.ndim - 1)]
            for kind, piece in zip(self._kept, pieces, strict=True)
        }


def _pairs(kinds: tuple[str, ...], landmarks: str | None) -> tuple[list[Any], list[Any]]:
    """The pairs of a factor's variables that are both kept, and the pairs (kept, landmark)."""
    kept = [slot for slot, kind in enumerate(kinds) if kind != landmarks]
    seen = [(slot, kinds.index(landmarks)) for slot in kept] if landmarks in kinds else []
    return list(itertools.combinations(kept, 2)), seen


def splits_priors(topology: Topology, landmarks: str | None) -> bool:
    """Whether a prior joins a landmark to another variable.

    The factor leaves out such links, and conjugate gradients make up for them.
    """
    return any(
        landmarks in prior.variables and sum(own.shape[1] for own in prior.variables.values()) > 1
        for prior in topology.priors
    )


def _prior_pairs(variables: dict[str, np.ndarray], offsets: dict[str, int]) -> tuple[np.ndarray, np.ndarray]:
    """`PriorBlocks.pairs` among the kinds that have offsets, and the two ends of each."""
    kept = [offsets[kind] + indices for kind, indices in variables.items() if kind in offsets]
    if not kept:
        return np.zeros((3, 0), np.int32), np.zeros((2, 0), np.int32)
    nodes = np.hstack(kept)
    # A variable that comes again is padding.
    is_own = ~np.tril(nodes[:, :, None] == nodes[:, None], -1).any(axis=2)
    prior, first, second = pairs = np.nonzero(np.triu(is_own[:, :, None] & is_own[:, None], 1))
    return np.array(pairs, np.int32), np.stack([nodes[prior, first], nodes[prior, second]])


@functools.lru_cache(CACHED_STRUCTURES)
def elimination_for(
    topology: Topology, landmarks: str | None, is_exact: bool, mesh: AnyMesh | None = None
) -> Elimination:
    """Analyse a structure. On a mesh its factors are in the order of `deal_for`."""
    offsets, count = topology.offsets(without=landmarks)
    links, seen = [np.zeros((2, 0), np.int32)], []
    devices = 1 if mesh is None else mesh.size
    deals = [None] * len(topology.slots) if mesh is None else deal_for(topology, landmarks, devices)
    for slots, deal in zip(topology.slots, deals, strict=True):
        nodes = [offsets.get(kind, 0) + indices for kind, indices in slots]
        nodes = nodes if deal is None else [own[deal.order] for own in nodes]
        linked, sighted = _pairs(tuple(kind for kind, _ in slots), landmarks)
        links += [np.stack([nodes[a], nodes[b]]) for a, b in linked]
        real = [] if deal is None else [deal.is_real]
        seen += [
            np.stack([nodes[a], nodes[b], *real]).reshape(2 + len(real), devices, -1) for a, b in sighted
        ]
    ends, merged = np.concatenate(links, axis=1), []
    if mesh is not None and ends.size:
        ends, places = np.unique(ends, axis=1, return_inverse=True)
        merged = np.split(
            places.ravel().astype(np.int32), np.cumsum([own.shape[1] for own in links[1:-1]], dtype=int)
        )
    is_edge = ends[0] != ends[1]
    ends, sightings, plan = ends[:, is_edge], None, None
    priors = []
    for prior in topology.priors:
        pairs, joined_ends = _prior_pairs(prior.variables, offsets if is_exact else {})
        priors.append(PriorBlocks(prior.variables, pairs))  # type: ignore[arg-type]
        ends = np.concatenate([ends, joined_ends], axis=1)
    if landmarks is not None:
        viewers, targets, *real = np.concatenate(seen, axis=2).reshape(len(seen[0]), -1)
        sightings, fill = schur.analyze(viewers, targets, is_exact, mesh, real[0] > 0 if real else None)
        ends = np.concatenate([ends, fill], axis=1)
    kinds = tuple(topology.kinds.values())
    if is_exact:
        with jax.ensure_compile_time_eval():
            plan = sparse.analyze(
                count, ends[0], ends[1], max(kind.tangent_size for kind in kinds if kind.name != landmarks)
            )
    edges = None if is_edge.all() else np.flatnonzero(is_edge).astype(np.int32)
    return Elimination(
        plan,
        to_device(edges),
        to_device(sightings),
        landmarks,
        kinds,
        to_device(tuple(priors)),
        splits_priors(topology, landmarks),
        to_device(tuple(merged)),
        len(is_edge) if merged else 0,
    )
