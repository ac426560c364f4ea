"""What can be read from a window."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core import lapack
from jaxinf._core.maths import divide_or_zero, einsum, nan_unless
from jaxinf._core.rules import with_its_rule
from jaxinf._core.status import Check
from jaxinf.graph.formulation import total_cost
from jaxinf.graph.observability import NullSpace, dense_null_space
from jaxinf.graph.priors import coordinates_of
from jaxinf.graph.stacks import take, where_rows
from jaxinf.graph.window.folding import Model
from jaxinf.graph.window.problem import posed
from jaxinf.graph.window.slots import Contents, Variables, known
from jaxinf.linalg.roots import column_lengths, compressed, marginalized, rank_tolerance
from jaxinf.nonlinear.arguments import ravel


def values_of(variables: Variables, ids: Array, kind: str) -> tuple[Any, list[Check]]:
    """A stack of variables, NaN for an id that is not there."""
    slots, is_found = variables.find(ids)
    return where_rows(is_found, take(variables.values, slots), jnp.nan), [known(is_found, "ids", kind)]


def cost_of(contents: Contents) -> Array:
    """The cost of the factors and the prior."""
    problem, values = posed(contents)
    return total_cost(problem.terms, problem.function(ravel(values)))


def errors_of(contents: Contents) -> dict[str, Array]:
    """The weighted residuals of each slot."""
    problem, values = posed(contents)
    pieces = zip(sorted(contents.factors), problem.terms, problem.function(ravel(values)), strict=False)
    return {name: term.whitened(raw) for name, term, raw in pieces}


def null_space_of(contents: Contents) -> NullSpace:
    """Of the information on the variables that are present."""
    is_present = contents.by_coordinate({kind: own.is_used for kind, own in contents.variables.items()})
    return dense_null_space(Model.of(lax.stop_gradient(contents)).root()[:, :-1], is_present, contents.kinds)


def covariance_of(
    contents: Contents, chosen: list[Array], kinds: tuple[str, ...]
) -> tuple[Array, list[Check]]:
    """The joint covariance of some variables, or NaN if one is not there."""
    found = [contents.variables[kind].find(ids) for kind, ids in zip(kinds, chosen, strict=True)]
    columns = ravel(
        [coordinates_of(contents.kinds, kind, slots) for kind, (slots, _) in zip(kinds, found, strict=True)]
    )
    rows = Model.of(contents).root()
    lengths = column_lengths(rows)[columns]
    units = 1 / jnp.where(lengths > 0, lengths, 1)
    is_removed = jnp.ones(rows.shape[1], bool).at[columns].set(False).at[-1].set(False)
    # A variable that is asked for twice is there once.
    firsts = jnp.argmax(columns[:, None] == columns[None], axis=1)
    is_first = firsts == jnp.arange(len(columns), dtype=firsts.dtype)
    root = marginalized(rows, is_removed)[:, columns] * jnp.where(is_first, units, 0)[None]
    cov = _inverse_square(root)[firsts[:, None], firsts[None]] * jnp.outer(units, units)
    checks = [
        known(is_found, f"variables[{kind!r}]", kind)
        for kind, (_, is_found) in zip(kinds, found, strict=True)
    ]
    return nan_unless(jnp.all(ravel([is_found for _, is_found in found])), cov), checks


def _inverse_square(root: Array) -> Array:
    """(RᵀR)⁻¹, which is infinite between coordinates that are free. The columns were of length one."""
    size, tolerance = root.shape[1], rank_tolerance(root.dtype)
    _, values, axes = lapack.svd(jnp.pad(lax.stop_gradient(root), ((0, size), (0, 0))))
    free = jnp.where((values <= tolerance)[:, None], axes, 0)
    projector = einsum("ki,kj->ij", free, free)
    inverse = _gram_inverse(jnp.concatenate([root, free]))
    # Rounding turns a free direction by about eps over the least singular value that is not zero.
    blur = divide_or_zero(tolerance, jnp.min(jnp.where(values > tolerance, values, 1)))
    shares = jnp.sqrt(jnp.diagonal(projector))
    is_free = shares > jnp.minimum(blur, 0.1 / size**0.5)
    is_infinite = jnp.outer(is_free, is_free) & (
        jnp.abs(projector) > tolerance**0.5 * jnp.outer(shares, shares)
    )
    return jnp.where(is_infinite, jnp.sign(projector) * jnp.inf, inverse - projector)


@jax.custom_jvp
def _gram_inverse(rows: Array) -> Array:
    """(AᵀA)⁻¹. JAX's own rules would multiply in low precision on accelerators."""
    inverse = lapack.solve_triangular(compressed(rows), jnp.eye(rows.shape[1], dtype=rows.dtype))
    return einsum("ik,jk->ij", inverse, inverse)


@_gram_inverse.defjvp
def _gram_inverse_rule(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = with_its_rule(_gram_inverse, *primals)
    half = einsum("ki,kj->ij", *(einsum("ki,ij->kj", rows, inverse) for rows in (*primals, *tangents)))
    return inverse, -half - half.T
