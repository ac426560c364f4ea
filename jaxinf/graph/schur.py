"""The Schur complement over landmarks: variables of which no factor joins two.

With H = [[U, Wᵀ], [W, V]] and V = L Lᵀ block diagonal, the rest is U − YᵀY for Y = L⁻¹W. A sighting is one
block of W: a landmark with one viewer, such as a camera.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.devices import AnyMesh, everywhere, in_rows, on_each_device, replicated, summed
from jaxinf._core.kernel import one_kernel, tuned
from jaxinf._core.maths import einsum
from jaxinf._core.records import record, static
from jaxinf.graph.stacks import take
from jaxinf.linalg.blocks import contract, inverse_root, times

PAIRS_AT_A_TIME = 4096  # their blocks stay in cache
LARGEST_GROUP = 4  # with more pairs in one expression, a CPU runs out of registers
MOST_PAIRS = 10**8


class Eliminated(NamedTuple):
    """L⁻¹ for each landmark, and Y for each sighting."""

    inverse: Array
    coupling: Array


@record
class Sightings:
    """Who sees which landmark, and the pairs of sightings of one landmark, grouped by their viewers."""

    viewers: Array
    landmarks: Array
    pairs: Array  # (rounds, groups, 2, pairs in a group), padded with the number of sightings
    targets: Array  # (rounds, groups): the block of the fill that each group adds to, or a spare one
    seers: Array  # the viewers that see anything; their diagonal blocks come last in the fill
    fill_count: int = static()
    mesh: AnyMesh | None = static(default=None)  # each device has a run of the sightings, and of the rounds

    def eliminate(self, diagonal: Array, coupling: Array) -> Eliminated:
        """Factor the landmarks' blocks V, given W."""
        inverse = replicated(inverse_root, self.mesh)(diagonal)
        return Eliminated(inverse, contract(take(inverse, self._ends[1]).mT, coupling))

    def complement(self, eliminated: Eliminated, diagonal: Array) -> tuple[Array, Array]:
        """The diagonal blocks of U − YᵀY, given those of U; and the off-diagonal blocks of −YᵀY."""
        size, given = diagonal.shape[-1], (eliminated.coupling, self.pairs, self.targets)

        def fill_of(y: Array, pairs: Array, targets: Array) -> Array:
            fill = jnp.zeros((self.fill_count + len(self.seers) + 1, size, size), y.dtype)
            rows = jnp.concatenate([y, jnp.zeros_like(y[:1])])
            return tuned(_subtract_by_round, one_kernel(_subtract_by_group))(fill, rows, pairs, targets)

        mesh = self.mesh
        fill = fill_of(*given) if mesh is None else summed(on_each_device(fill_of, mesh, *given), mesh)
        own = fill[self.fill_count : -1]
        return diagonal.at[self.seers].add(own), fill[: self.fill_count]

    def solve(
        self, eliminated: Eliminated, kept: Array, landmarks: Array, solve_reduced: Callable[[Array], Array]
    ) -> tuple[Array, Array]:
        """Both parts of H⁻¹b, given both parts of b."""
        (inverse, y), (viewers, seen) = eliminated, self._ends
        whitened = times(inverse, landmarks)
        reduced = kept.at[viewers].add(-times(y.mT, take(whitened, seen)), mode="promise_in_bounds")
        kept = replicated(solve_reduced, self.mesh)(reduced)
        rest = whitened.at[seen].add(-times(y, take(kept, viewers)), mode="promise_in_bounds")
        return kept, times(inverse.mT, everywhere(rest, self.mesh))

    @property
    def _ends(self) -> tuple[Array, Array]:
        return in_rows((self.viewers, self.landmarks), self.mesh)


def _subtract_by_round(fill: Array, rows: Array, pairs: Array, targets: Array) -> Array:
    """Subtract each pair's product from its block of the fill, as stacks of matrix products."""

    def subtract(fill: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        pairs, targets = chunk
        first, second = (
            take(rows, pairs[:, side]).reshape(len(targets), -1, rows.shape[-1]) for side in (0, 1)
        )
        return fill.at[targets].add(-einsum("gki,gkj->gij", first, second), mode="promise_in_bounds"), None

    return lax.scan(subtract, fill, (pairs, targets))[0]


def _subtract_by_group(fill: Array, rows: Array, pairs: Array, targets: Array) -> Array:
    """The same for a CPU, which reads each block where it lies."""
    pairs, targets = pairs.reshape(-1, *pairs.shape[2:]), targets.reshape(-1)

    def subtract(fill: Array, group: tuple[Array, Array]) -> tuple[Array, None]:
        (firsts, seconds), target = group
        blocks = ([lax.dynamic_slice_in_dim(rows, i, 1) for i in side] for side in (firsts, seconds))
        change = functools.reduce(jnp.add, map(contract, *blocks))
        before = lax.dynamic_slice_in_dim(fill, target, 1)
        return lax.dynamic_update_slice_in_dim(fill, before - change, target, 0), None

    return lax.scan(subtract, fill, (pairs, targets))[0]


def pair_count(landmarks: np.ndarray) -> int:
    """The pairs of sightings that share a landmark."""
    counts = np.bincount(landmarks).astype(np.int64)
    return int(np.sum(counts * (counts - 1) // 2))


def analyze(
    viewers: np.ndarray,
    landmarks: np.ndarray,
    with_fill: bool,
    mesh: AnyMesh | None = None,
    is_real: Any = None,
) -> tuple[Sightings, np.ndarray]:
    """The sightings, and the (2, blocks) pairs of viewers that the elimination joins, if they are wanted.

    On a mesh, all the sightings of a landmark lie in one device's run, and those not `is_real` are padding.
    """
    span, devices = int(viewers.max()) + 1, 1 if mesh is None else mesh.size
    run, each = len(viewers) // devices, np.arange(len(viewers), dtype=np.int32)
    each = each if is_real is None else each[is_real]
    # Without fill only the sightings by one viewer meet, so each (landmark, viewer) is a landmark of its own.
    owners = (
        landmarks
        if with_fill
        else np.unique(landmarks.astype(np.int64) * span + viewers, return_inverse=True)[1]
    )
    if (count := pair_count(owners[each])) > MOST_PAIRS:
        raise ValueError(
            f"the Schur complement has {count:,} pairs of observations, over the limit of {MOST_PAIRS:,}: "
            "use linear_solver=Schur(reduced=ConjugateGradients())"
        )
    first, second = _meetings(viewers, owners, each)
    # A block on the diagonal needs both orders of a pair, and each sighting with itself.
    is_own = viewers[first] == viewers[second]
    first, second = (
        np.concatenate([first, second[is_own], each]),
        np.concatenate([second, first[is_own], each]),
    )
    keys = viewers[first].astype(np.int64) * span + viewers[second]
    keys[viewers[first] == viewers[second]] += span**2
    if devices > 1:
        keys += (first // run).astype(np.int64) * 2 * span**2
        first, second = first % run, second % run
    order = np.argsort(keys, kind="stable")
    # A share is one device's part of one block.
    shares, starts, sizes = np.unique(keys[order], return_index=True, return_counts=True)
    homes, shares = np.divmod(shares, 2 * span**2)
    blocks, block_of = np.unique(shares, return_inverse=True)

    # Padding to whole groups wastes half a group for each block, and a group costs about two pairs.
    width = int(np.clip(2 ** np.round(np.log2(4 * sizes.mean()) / 2), 1, LARGEST_GROUP))
    groups = -(-sizes // width)
    loads = np.bincount(homes, groups, devices).astype(np.int64)
    per_round = min(PAIRS_AT_A_TIME // width, int(loads.max()))
    spare = -(-int(loads.max()) // per_round) * per_round - loads
    rounds, skipped = int((loads + spare).sum()) // per_round, (np.cumsum(spare) - spare)[homes]
    places = np.arange(len(order)) + np.repeat((np.cumsum(groups) - groups + skipped) * width - starts, sizes)
    pairs = np.full((2, rounds * per_round * width), run, np.uint32)
    pairs[:, places] = first[order], second[order]
    targets = np.full(rounds * per_round, len(blocks), np.uint32)
    targets[np.arange(groups.sum()) + np.repeat(skipped, groups)] = np.repeat(block_of, groups)

    fill, seers = blocks[blocks < span**2], (blocks[blocks >= span**2] % span).astype(np.int32)
    tables = (
        pairs.reshape(2, rounds, per_round, width).transpose(1, 2, 0, 3),
        targets.reshape(rounds, per_round),
        seers,
    )
    sightings = Sightings(viewers, landmarks, *tables, len(fill), mesh)  # type: ignore[arg-type]
    return sightings, np.stack(np.divmod(fill, span)).astype(np.int32)


def _meetings(viewers: np.ndarray, owners: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair of these sightings with one owner, the one with the lesser viewer first."""
    order = among[np.lexsort((viewers[among], owners[among]))]
    ranks = np.arange(len(order))
    later = np.searchsorted(owners[order], owners[order], side="right") - ranks - 1
    first = np.repeat(ranks, later)
    second = np.arange(len(first)) - np.repeat(np.cumsum(later) - later - ranks - 1, later)
    return order[first], order[second]
