"""The smoother and the score in lanes.

Both recursions are affine. A run from zero gives each lane's offsets, a scan gives the starts, and a second
run the results.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinf._core.loop import put
from jaxinf._core.maths import select, sqrt_or_zero
from jaxinf._core.sweep import Schedule, Swept, sweep
from jaxinf.kalman.backward import SMOOTHING, Smoothed, at_the_end
from jaxinf.kalman.forward import Kept
from jaxinf.kalman.model import Problem
from jaxinf.kalman.parallel.blocks import Backward, Filtered, Found, Layout
from jaxinf.kalman.parallel.lanes import (
    Affine,
    accumulated,
    is_finite,
    lane,
    meets,
    passed_on,
    repeated,
)
from jaxinf.kalman.parallel.summaries import triangular
from jaxinf.kalman.score import SCORING, Curvature, posed_for_score
from jaxinf.linalg.factor import Factor
from jaxinf.linalg.matrix import apply, diagonal, identity_like, outer, product, transposed


class Recollection(NamedTuple):
    """The sources before a stretch, given those at its end and all observations."""

    mean: Affine
    noise: Factor

    def then(self, earlier: "Recollection") -> "Recollection":
        """This stretch, and then the one before it."""
        noise = triangular(self.noise.mapped(earlier.mean.matrix).plus(earlier.noise))
        return Recollection(self.mean.then(earlier.mean), noise)


class Adjoints(NamedTuple):
    """What a stretch does to the score's recursions. The matrices are offsets under the vectors' maps."""

    adjoint: Affine
    sources: Affine
    information: Array
    leverage: Array

    def then(self, earlier: "Adjoints") -> "Adjoints":
        """This stretch, and then the one before it."""
        back, recall = earlier.adjoint.matrix, earlier.sources.matrix
        return Adjoints(
            self.adjoint.then(earlier.adjoint),
            self.sources.then(earlier.sources),
            earlier.information + product(back, product(self.information, transposed(back))),
            earlier.leverage + product(back, product(self.leverage, transposed(recall))),
        )


def smoothing(layout: Layout, start: Swept) -> Backward:
    """The means, the covariances and those with the next step. `start` has the filter's shapes.

    The recursion is a contraction, which amplifies no error of a start, so its seams need no test.
    """

    def block(later: tuple[Smoothed, Array], filtered: Filtered, index: Array) -> tuple[Any, Found]:
        forward, kept = filtered.swept, filtered.swept.kept.values
        later = select(index == layout.blocks - 1, at_the_end(forward), later)

        def run(start: Any) -> Swept:
            return sweep(SMOOTHING, Schedule(), None, start, forward.outputs, None, forward.kept)

        nothing = jax.tree.map(jnp.zeros_like, repeated(later, layout.lanes))
        alone = run(nothing)
        own = Recollection(Affine(_recalled(kept), alone.carry), alone.state.sources)
        starts = _entering(Recollection(Affine.constant(later[1]), later[0].sources), own)
        swept = run((nothing[0]._replace(sources=starts.noise), starts.mean.offset))

        (covs, lag_one), ends = swept.kept.values, (swept.state, swept.carry)
        links = passed_on(later[0].link, swept.state.link, reverse=True)
        lag_one = put(lag_one, layout.stretch - 1, product(links, transposed(kept.filtered.loadings[-1])))
        return lane(ends, 0), Found((swept.outputs, covs, lag_one), None, is_finite(ends).all())

    return Backward(at_the_end(start), block)


def scoring(layout: Layout, start: Swept, problem: Problem) -> Backward:
    """The score's terms for each step, and its totals."""
    constant, moments, last = posed_for_score(problem, start)
    constant, nothing = repeated((constant, last), layout.lanes)

    def block(later: Adjoints, filtered: Filtered, index: Array) -> tuple[Adjoints, Found]:
        xs, kept = (layout.read(moments, index), filtered.swept.outputs), filtered.swept.kept
        back, recall = transposed(filtered.transfers), _recalled(kept.values)

        def run(start: Any) -> tuple[Swept, Adjoints]:
            ends = sweep(SCORING, Schedule(), constant, start, xs, None, kept)
            vectors = Affine(back, ends.carry.adjoint), Affine(recall, ends.carry.sources)
            return ends, Adjoints(*vectors, ends.state.information, ends.state.leverage)

        starts = _entering(later, run(nothing)[1])
        running = nothing[1]._replace(adjoint=starts.adjoint.offset, sources=starts.sources.offset)
        swept, ends = run((Curvature(starts.information, starts.leverage, nothing[0].variances), running))
        totals = jax.tree.map(lambda a, b: (a - b).sum(-1), swept.carry.totals, swept.carry.errors)
        closed = _seams_close(starts, ends) & is_finite((ends, swept.carry.totals)).all()
        return _settled(lane(ends, 0)), Found(swept.outputs, totals, closed)

    zero = Affine.constant(last[1].adjoint)
    return Backward(Adjoints(zero, zero, zero.matrix, zero.matrix), block)


def _entering(first: Any, summaries: Any) -> Any:
    """What each lane is entered with, given that of the last lane as a summary that forgets."""
    return accumulated(type(first).then, passed_on(first, summaries, reverse=True), reverse=True)


def _recalled(kept: Kept) -> Array:
    """For each lane, how the sources before it depend on those at its end."""
    steps = kept.recall.from_posterior
    return lax.scan(lambda total, own: (product(total, own), None), identity_like(steps[0]), steps)[0]


def _settled(ends: Adjoints) -> Adjoints:
    return ends._replace(
        adjoint=Affine.constant(ends.adjoint.offset), sources=Affine.constant(ends.sources.offset)
    )


def _seams_close(starts: Adjoints, ends: Adjoints) -> Array:
    """Whether r and N meet, relative to their terms. N is the variance of r."""
    back, adjoint = jnp.abs(ends.adjoint.matrix), jnp.abs(starts.adjoint.offset)
    roots = sqrt_or_zero(diagonal(ends.information)) + apply(back, sqrt_or_zero(diagonal(starts.information)))
    terms = roots + jnp.abs(ends.adjoint.offset) + apply(back, adjoint)
    return meets(starts.adjoint.offset[..., :-1], ends.adjoint.offset[..., 1:], terms[..., 1:]) & meets(
        starts.information[..., :-1], ends.information[..., 1:], outer(roots, roots)[..., 1:]
    )
