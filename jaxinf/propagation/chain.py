"""The posterior of a linear-Gaussian chain times Gaussian sites whose precisions may be negative.

A filter can be improper part of the way although the whole is proper, as after an early outlier under a wide
prior. Messages that run backward cannot: each step is a pivot of the joint precision. The posterior is then a
Markov chain, whose covariances are sums of semidefinite terms.

States are deviations from a filter's means, in the coordinates of its factors, where a sharp direction lies
along an axis. So information matrices do not lose a wide direction beside it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.loop import at, put, scan
from jaxinf._core.members import rarely
from jaxinf.linalg.matrix import (
    SMALL,
    apply,
    diagonal,
    identity_like,
    invert_unit_lower,
    outer,
    product,
    symmetric_part,
)


class Link(NamedTuple):
    """x[t] = mean + matrix (x[t − 1] − its reference) + noise. The first step has a matrix of zeros."""

    mean: Float[Array, "*time state"]
    matrix: Float[Array, "*time state state"]
    cov: Float[Array, "*time state state"]


class Sites(NamedTuple):
    """The factors exp(slope (η − centre) − precision (η − centre)² / 2) on the offset η of each predictor."""

    precision: Float[Array, "*time observed"]
    slope: Float[Array, "*time observed"]
    centre: Float[Array, "*time observed"]

    def around(self, centre: Array) -> "Sites":
        """The same factors, up to a constant."""
        return Sites(self.precision, self.slope - self.precision * (centre - self.centre), centre)


class Chain(NamedTuple):
    """The model for u, where x = reference + basis u."""

    reference: Float[Array, "time state"]
    basis: Float[Array, "time state state"]
    links: Link
    rows: Float[Array, "time observed state"]
    offsets: Float[Array, "time observed"]  # at the reference


class Posterior(NamedTuple):
    """The moments of u and of the offsets."""

    mean: Float[Array, "time state"]
    cov: Float[Array, "time state state"]
    lag_one_cov: Float[Array, "time state state"]  # with the step before
    offsets: Float[Array, "time observed"]
    variances: Float[Array, "time observed"]
    log_mass: Array  # of the prior times the sites, each scaled to one at `offsets`
    is_proper: Array


def chain_of(reference: Array, basis: Array, links: Link, rows: Array, offsets: Array) -> Chain:
    """From links and rows that are in terms of x. The bases are unit lower triangular."""

    def converted(now: tuple[Array, Array, Array, Link, Array]) -> tuple[Link, Array]:
        reference, basis, earlier, link, rows = now
        inverse = invert_unit_lower(basis)
        matrix = product(inverse, product(link.matrix, earlier))
        return Link(apply(inverse, link.mean - reference), matrix, _mapped(inverse, link.cov)), product(
            rows, basis
        )

    steps = reference, basis, jnp.roll(basis, 1, 0), links, rows
    is_small = reference.shape[1] <= SMALL
    links, rows = jax.vmap(converted)(steps) if is_small else lax.map(converted, steps)
    return Chain(reference, basis, links, rows, offsets)


def moments(chain: Chain, posterior: Posterior) -> tuple[Array, Array, Array]:
    """The means, covariances and lag-one covariances of x."""
    basis, products = chain.basis, jax.vmap(product)
    lag_one = products(products(basis[1:], posterior.lag_one_cov[1:]), basis[:-1].swapaxes(1, 2))
    return (
        chain.reference + jax.vmap(apply)(basis, posterior.mean),
        jax.vmap(_mapped)(basis, posterior.cov),
        lag_one,
    )


@jax.jit
def conditioned(chain: Chain, sites: Sites) -> Posterior:
    """The chain times the sites."""
    (m, n), sites = chain.rows.shape[1:], sites.around(chain.offsets)
    nothing = jnp.zeros_like(chain.reference[0]), jnp.zeros_like(chain.basis[0])
    loop = scan if max(m, n) <= SMALL else plain_scan
    _, (given, pulls, log_determinants) = loop(
        _back, None, nothing, (chain.links, chain.rows, sites), reverse=True
    )
    _, (mean, cov, lag_one, costs) = loop(_forth, None, nothing, (given, pulls, chain.links.cov))
    offsets = chain.offsets + jax.vmap(apply)(chain.rows, mean)
    variances = (jax.vmap(product)(chain.rows, cov) * chain.rows).sum(2)
    log_mass = -(log_determinants + costs).sum() / 2

    # Two negative pivots leave the determinant positive. Rounding may take a zero variance below zero.
    spreads = jax.vmap(diagonal)(cov)
    level = float(jnp.finfo(cov.dtype).eps) ** 0.5
    scale = jax.vmap(diagonal)(jnp.abs(chain.links.cov)) + jnp.abs(spreads).max(0, keepdims=True)
    is_proper = jnp.isfinite(log_mass) & jnp.all(jax.vmap(diagonal)(given.cov) >= -level * scale)
    is_proper &= jnp.all(variances >= -level * jax.vmap(apply)(chain.rows**2, jnp.abs(spreads)))
    return Posterior(mean, cov, lag_one, offsets, jnp.where(variances < 0, 0, variances), log_mass, is_proper)


def cavities(chain: Chain, sites: Sites, wanted: Array) -> tuple[Array, Array]:
    """The mean and variance of each wanted offset, from all sites but its own. Ignore the rest."""

    def given(mean: Array, cov: Array, vector: Array, matrix: Array) -> tuple[Array, Array]:
        inverse = _inverted(cov, matrix)[0]
        cov = symmetric_part(product(inverse, cov))
        return apply(inverse, mean) + apply(cov, vector), cov

    def back(message: tuple[Array, Array], now: tuple[Link, Array, Sites]) -> tuple[tuple, tuple]:
        return _back(None, message, now)[0], message

    def forth(filtered: tuple[Array, Array], now: tuple[Link, Array, Sites, tuple, Array]) -> tuple:
        link, rows, sites, later, wanted = now
        predicted = link.mean + apply(link.matrix, filtered[0]), _mapped(link.matrix, filtered[1]) + link.cov
        none = jax.tree.map(jnp.zeros_like, at(sites, 0))

        def without(index: Array) -> tuple[Array, Array]:
            mean, cov = given(*predicted, *_with_sites(later, rows, put(sites, index, none)))
            row = at(rows, index)
            return (row * mean).sum(), (row * apply(cov, row)).sum()

        def if_wanted(index: Array) -> tuple[Array, Array]:
            return rarely(at(wanted, index), lambda: without(index), none[:2])

        found = lax.map(if_wanted, jnp.arange(len(rows), dtype=jnp.int32))
        return given(*predicted, *_with_sites(nothing, rows, sites)), found

    nothing = jnp.zeros_like(chain.reference[0]), jnp.zeros_like(chain.basis[0])
    steps = chain.links, chain.rows, sites.around(chain.offsets)
    _, later = lax.scan(back, nothing, steps, reverse=True)
    found: Any = lax.scan(forth, nothing, (*steps, later, wanted))[1]
    return chain.offsets + found[0], found[1]


def _with_sites(message: tuple[Array, Array], rows: Array, sites: Sites) -> tuple[Array, Array]:
    return message[0] + apply(rows.T, sites.slope), message[1] + product(rows.T * sites.precision[None], rows)


def plain_scan(step: Any, constants: Any, carry: Any, xs: Any, *, reverse: bool = False) -> tuple[Any, Any]:
    """`scan` as an ordinary loop."""
    return lax.scan(lambda carry, x: step(constants, carry, x), carry, xs, reverse=reverse)


def _mapped(matrix: Array, cov: Array) -> Array:
    return symmetric_part(product(product(matrix, cov), matrix.T))


def _back(_: None, message: tuple[Array, Array], now: tuple[Link, Array, Sites]) -> tuple[tuple, tuple]:
    """From the message exp(jᵀu − uᵀJu / 2) on a state: the message before, and its posterior link."""
    link, rows, sites = now
    vector, matrix = _with_sites(message, rows, sites)
    inverse, log_determinant = _inverted(link.cov, matrix)
    # The noise has the mean cov (pull − stiffness u), given the state u before.
    pull = apply(inverse.T, vector - apply(matrix, link.mean))
    stiffness = product(symmetric_part(product(matrix, inverse)), link.matrix)
    cov = symmetric_part(product(inverse, link.cov))
    given = Link(apply(inverse, link.mean) + apply(cov, vector), product(inverse, link.matrix), cov)
    earlier = apply(link.matrix.T, pull), symmetric_part(product(link.matrix.T, stiffness))
    return earlier, (given, (pull, stiffness), log_determinant)


def _forth(_: None, before: tuple[Array, Array], now: tuple[Link, tuple, Array]) -> tuple[tuple, tuple]:
    link, (pull, stiffness), noise = now
    pull -= apply(stiffness, before[0])
    mean, lag_one = link.mean + apply(link.matrix, before[0]), product(link.matrix, before[1])
    cov = symmetric_part(product(lag_one, link.matrix.T)) + link.cov
    return (mean, cov), (mean, cov, lag_one, (pull * apply(noise, pull)).sum())


def _inverted(cov: Array, information: Array) -> tuple[Array, Array]:
    """(I + cov information)⁻¹, and the logarithm of its determinant, which is NaN if that is negative.

    Gauss-Jordan elimination, with pivots compared in units of the deviations.
    """
    n, matrix = len(cov), identity_like(cov) + product(cov, information)
    if n == 1:
        return 1 / matrix, jnp.log(matrix[0, 0])
    places, variances = np.arange(n, dtype=np.int32), lax.stop_gradient(diagonal(cov))
    units = jnp.where(variances > 0, lax.rsqrt(variances), 0)

    def eliminate(j: Array, partial: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rows, sign, total = partial
        column, j = at(rows.T, j), jnp.int32(j)
        sizes = jnp.where(places >= j, jnp.abs(lax.stop_gradient(column)) * units, -1)
        # A coordinate without noise has a row of the identity, which is its own pivot.
        k = jnp.where(at(units, j) > 0, lax.argmax(sizes, 0, np.int32), j)
        pivot = at(column, k)
        row = at(rows, k) / pivot
        rows -= outer(column, row)
        rows = put(put(rows, k, at(rows, j)), j, row)
        return rows, jnp.where((pivot < 0) ^ (k != j), -sign, sign), total + jnp.log(jnp.abs(pivot))

    start = jnp.concatenate([matrix, identity_like(matrix)], axis=1), *np.array([1, 0], cov.dtype)
    rows, sign, total = lax.fori_loop(0, n, eliminate, start)
    return rows[:, n:], jnp.where(sign > 0, total, jnp.nan)
