"""Elimination of a semidefinite matrix that decides its rank, and the whitener that results.

Eliminating a coordinate gives a direction v and a pivot vᵀAv. Rounding the entries of A moves that pivot by
about eps |σv|², where σ² is the diagonal. So a pivot counts only if it is well above that, a test which has
no units and which allows for the rounding that a long chain of eliminations gathers.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxinf._core import lapack
from jaxinf._core.kernel import member_by_member, one_kernel, tuned
from jaxinf._core.loop import at, put
from jaxinf._core.maths import divide_or_zero
from jaxinf._core.members import rarely
from jaxinf.linalg.matrix import SMALL, apply, diagonal, outer, product

# Pivots whose updates are gathered into one matrix product.
PANEL = 48
LARGEST_INVERTED_WHOLE = 300
# The first pivot with this part of the best share is taken. Simple matrices would tie at a round number.
GOOD_ENOUGH = 0.37


class Elimination(NamedTuple):
    """What elimination finds out about a symmetric matrix A. None of it has a derivative."""

    whitener: Float[Array, "n n"]  # W, such that WᵀW inverts the pivots' block of A and is zero elsewhere
    pivots: Bool[Array, " n"]
    null: Float[Array, "n n"]  # zero for a pivot; any other row is the null vector that moves it by one
    log_determinant: Float[Array, ""]  # of the pivots' block
    leftover: Float[Array, ""]  # the largest |uᵀAv| / |σu||σv| among the null vectors
    sizes: Float[Array, " n"]  # σ

    @property
    def semidefinite(self) -> Bool[Array, ""]:
        """Whether A is, with the slack that `factorize` gives a covariance."""
        return self.leftover <= max(1e-5, 1e3 * float(jnp.finfo(self.sizes.dtype).eps))

    def lengths(self, directions: Float[Array, "count n"]) -> Float[Array, " count"]:
        """|σv| for each row v."""
        return _lengths(directions, self.sizes)


def resolution(dtype: Any) -> float:
    """The largest information, relative to the diagonal, that counts as rounding."""
    return max(8 * float(jnp.finfo(dtype).eps), 3e-14)


def eliminate(matrix: Float[Array, "n n"], first: int = 0, magnitudes: Array | None = None) -> Elimination:
    """Eliminate a symmetric matrix, starting with its `first` coordinates.

    The leading block of the whitener then belongs to the leading block of the matrix. If the matrix is a
    difference, `magnitudes` is the diagonal of what it was rounded at.
    """
    matrix, magnitudes = lax.stop_gradient((matrix, diagonal(matrix) if magnitudes is None else magnitudes))
    return _eliminate(matrix, jnp.sqrt(jnp.maximum(magnitudes, 0)), first)


@functools.partial(jax.jit, static_argnums=2)
def _eliminate(matrix: Array, sizes: Array, first: int) -> Elimination:
    pivoted = functools.partial(_with_pivoting, first)
    if len(matrix) <= SMALL:
        in_turn = tuned(pivoted, one_kernel(pivoted), lambda b: one_kernel(member_by_member(pivoted, b)))
        return in_turn(matrix, sizes)

    def large(matrix: Array, sizes: Array) -> Elimination:
        quick, is_clear = _by_cholesky(matrix, sizes)
        return rarely(~is_clear, lambda: pivoted(matrix, sizes), quick)

    # A CPU takes a batch in turn, so only singular members pivot. Batched LAPACK calls can also deadlock.
    return tuned(large, large)(matrix, sizes)


def _lengths(directions: Array, sizes: Array) -> Array:
    return jnp.sqrt(((directions * sizes[None]) ** 2).sum(1))


def _by_cholesky(matrix: Array, sizes: Array) -> tuple[Elimination, Array]:
    """The elimination, and whether it holds: only rows of zeros may make the matrix singular."""
    empty = jnp.all(matrix == 0, axis=1)
    null = jnp.diag(empty.astype(matrix.dtype))
    root = lapack.cholesky(matrix + null, symmetrize_input=False)
    whitener = jnp.where(empty[:, None], 0, _inverse_of_lower(root))
    # The trace of the scaled inverse bounds its largest eigenvalue, so pivoting would refuse no pivot.
    is_clear = (_lengths(whitener, sizes) ** 2).sum() * resolution(matrix.dtype) < 1
    log_determinant = 2 * jnp.log(diagonal(root)).sum()
    return Elimination(whitener, ~empty, null, log_determinant, jnp.zeros((), matrix.dtype), sizes), is_clear


def _inverse_of_lower(lower: Array) -> Array:
    """By halves, since a solve with the identity spends two thirds of its work on zeros."""
    n, half = len(lower), len(lower) // 2
    if n <= LARGEST_INVERTED_WHOLE:
        return lapack.solve_triangular(lower, jnp.eye(n, dtype=lower.dtype), lower=True)
    upper_left, lower_right = _inverse_of_lower(lower[:half, :half]), _inverse_of_lower(lower[half:, half:])
    corner = -product(lower_right, product(lower[half:, :half], upper_left))
    return jnp.block([[upper_left, jnp.zeros_like(corner.T)], [corner, lower_right]])


class _Progress(NamedTuple):
    unexplained: Array  # the diagonal of what is left
    waiting: Array
    pivots: Array
    log_determinant: Array


def _with_pivoting(first: int, matrix: Array, sizes: Array) -> Elimination:
    """Cholesky with diagonal pivoting, as row operations on [A I]. Each step settles one coordinate."""
    n, dtype = len(matrix), matrix.dtype
    index, panels = np.arange(n, dtype=np.int32), -(-n // PANEL)
    width, per_size = -(-n // panels), divide_or_zero(1, sizes)

    def panel(state: tuple[Array, _Progress], start: Array) -> tuple[tuple[Array, _Progress], Array]:
        rows, progress = state

        def step(j: Array, partial: tuple[Array, _Progress]) -> tuple[Array, _Progress]:
            done, (unexplained, waiting, pivots, log_determinant) = partial
            eligible = waiting & ((index < first) | (start + j >= first))
            share = jnp.where(eligible, jnp.maximum(unexplained * per_size * per_size, 0), -1)
            k = jnp.where(share >= GOOD_ENOUGH * share.max(), index, n - 1).min()
            weights = lax.dynamic_index_in_dim(done, k, 1, False, allow_negative_indices=False)
            row = at(rows, k) - (apply(done.T, weights) if n > SMALL else (weights[:, None] * done).sum(0))
            pivot = at(row, k)
            counts = at(eligible, k) & (pivot > resolution(dtype) * ((row[n:] * sizes) ** 2).sum())
            pivot = jnp.where(counts, pivot, 1)
            row = jnp.where(counts & ~jnp.pad(pivots, (0, n)), row / jnp.sqrt(pivot), 0)
            own = index == k
            return put(done, j, row), _Progress(
                unexplained - row[:n] ** 2,
                waiting & ~own,
                pivots | (own & counts),
                log_determinant + jnp.log(pivot),
            )

        empty = jnp.zeros((width, 2 * n), dtype)
        done, progress = lax.fori_loop(jnp.int32(0), jnp.int32(width), step, (empty, progress))
        return (rows - product(done[:, :n].T, done), progress), done[:, n:]

    rows = jnp.concatenate([matrix, jnp.eye(n, dtype=dtype)], axis=1)
    state = rows, _Progress(diagonal(matrix), jnp.ones(n, bool), jnp.zeros(n, bool), jnp.zeros((), dtype))
    if panels == 1:
        (rows, progress), whitener = panel(state, jnp.int32(0))
    else:
        (rows, progress), whitener = lax.scan(panel, state, width * jnp.arange(panels, dtype=np.int32))

    free = ~progress.pivots
    null = jnp.where(free[:, None], rows[:, n:], 0)
    rest, lengths = jnp.where(free[:, None] & free[None], rows[:, :n], 0), _lengths(null, sizes)
    leftover = jnp.where(rest == 0, 0, jnp.abs(rest) / outer(lengths, lengths)).max()
    return Elimination(
        whitener.reshape(-1, n)[:n], progress.pivots, null, progress.log_determinant, leftover, sizes
    )


@jax.custom_jvp
def whitener_of(matrix: Float[Array, "n n"], whitener: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """An elimination's whitener, as a function of the matrix. Only WᵀW has meaningful derivatives.

    The pivots stay the same, so WᵀW stays a generalised inverse along any path of constant rank.
    """
    return whitener


@whitener_of.defjvp
def _move_whitener(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    whitener = whitener_of(*primals)
    return whitener, product(product(whitener, tangents[0]), product(whitener.T, whitener)) / -2


@jax.custom_jvp
def log_determinant_of(matrix: Array, whitener: Array, log_determinant: Array) -> Array:
    """An elimination's log-determinant, as a function of the matrix."""
    return log_determinant


@log_determinant_of.defjvp
def _move_log_determinant(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    whitener = whitener_of(*primals[:2])
    return log_determinant_of(*primals), (product(whitener.T, whitener) * tangents[0]).sum()


def moved_by_null_vectors(found: Elimination, functions: Array | None = None) -> Bool[Array, "n count"]:
    """Whether each null vector changes each linear function, by default each coordinate, beyond rounding."""
    level, inverse = resolution(found.sizes.dtype), product(found.whitener.T, found.whitener)
    per_size = divide_or_zero(1, found.sizes)
    if functions is None:
        changes, terms, responses, norms = found.null, jnp.abs(found.null), inverse, per_size
    else:
        changes, terms = product(found.null, functions.T), product(jnp.abs(found.null), jnp.abs(functions.T))
        responses, norms = product(functions, inverse), _lengths(functions, per_size)
    # An error E in the matrix moves a null vector v by A⁻Ev. For a barely resolved A that says little.
    doubt = jnp.minimum(level * found.lengths(responses), level**0.5 * norms)
    # A marginal's null vectors carry the errors of what cancelled. Turning one by √level changes no rank.
    return jnp.abs(changes) > outer(found.lengths(found.null), doubt) + level**0.5 * terms


def without_traces(found: Elimination, matrix: Float[Array, "n n"]) -> Elimination:
    """With zeros for the small entries of a null vector, if the pulls of its other entries on them cancel.

    A factor that is a marginal has null vectors that are slightly off, and they leak into what is tied to
    their differences. A weakly tied coordinate has a small entry too, but the pull on it does not cancel.
    """
    matrix, turn = lax.stop_gradient(matrix), resolution(matrix.dtype) ** 0.5
    limits = turn * found.lengths(found.null)[:, None]
    is_small = found.pivots[None] & (jnp.abs(found.null) * found.sizes[None] <= limits)
    rest = jnp.where(is_small, 0, found.null)
    cancels = jnp.abs(product(rest, matrix)) <= turn * product(jnp.abs(rest), jnp.abs(matrix))
    return found._replace(null=jnp.where(jnp.all(cancels | ~is_small, 1, keepdims=True), rest, found.null))
