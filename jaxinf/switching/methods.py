"""The filters that keep one Gaussian for each regime."""

import abc
import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.algorithm import Algorithm
from jaxinf._core.arguments import as_count
from jaxinf._core.records import record, static
from jaxinf.switching import online
from jaxinf.switching.hypotheses import Hypotheses, Moments, repeated, tiled
from jaxinf.switching.model import SwitchingSSM
from jaxinf.switching.passes import Stepper, step_size
from jaxinf.switching.plan import Stage, planned
from jaxinf.switching.posing import Problem, call
from jaxinf.switching.results import SwitchingFiltered, SwitchingForecast, SwitchingSmoothed
from jaxinf.switching.tasks import Answer, Task, look_ahead, perform
from jaxinf.switching.weights import Weights

_SMOOTHERS = "two-filter", "ec", "kim"


@record
class Collapsing(Algorithm, Stepper):
    """The verbs of `IMM` and `GPB2`, which differ in when they collapse."""

    smoother: str = static(default="two-filter")

    @abc.abstractmethod
    def branched(self, before: Hypotheses, moves: Weights) -> tuple[Hypotheses, Weights]:
        """What enters a step, tiled by its regime there, given the joint weights of the two regimes."""

    @abc.abstractmethod
    def gathered(self, branches: Hypotheses, regimes: int) -> tuple[Hypotheses, Any]:
        """One hypothesis for each regime, and the share of each branch in it if there are several."""

    def entering(self, before: Hypotheses, chain: Weights) -> tuple[Hypotheses, Weights]:
        """`branched`, and the probability of each regime given the next."""
        return self.branched(before, before.weights.in_rows(before.lanes).times(chain))

    def advance(
        self, before: Hypotheses, stage: Stage, observation: Array, inputs: Array | None, sharpness: Any
    ) -> tuple[Hypotheses, Weights]:
        branches, links = self.entering(before, stage.chain)
        transition, emission = tiled(stage[1:], branches.lanes)
        branches = branches.moved(transition, inputs).seen(emission, observation, inputs)
        after, shares = self.gathered(branches, before.lanes)
        return after.narrowed(sharpness), shares if self.links_have_seen else links

    def filter(self, model: SwitchingSSM, observations: Any, *, inputs: Any = None, mask: Any = None) -> Any:
        """See `jaxinf.filter`."""
        return call(_filter, model, observations, inputs, mask, self)

    def smooth(self, model: SwitchingSSM, observations: Any, *, inputs: Any = None, mask: Any = None) -> Any:
        """See `jaxinf.smooth`."""
        if self.smoother not in _SMOOTHERS:
            raise ValueError(f"smoother is {self.smoother!r}: expected one of {_SMOOTHERS}")
        return call(_smooth, model, observations, inputs, mask, self)

    def log_likelihood(
        self, model: SwitchingSSM, observations: Any, *, inputs: Any = None, mask: Any = None
    ) -> Array:
        """See `jaxinf.log_likelihood`."""
        return call(_likelihood, model, observations, inputs, mask, self).log_likelihood

    def forecast(
        self, model: SwitchingSSM, observations: Any, steps: int, *, inputs: Any = None, mask: Any = None
    ) -> Any:
        """See `jaxinf.forecast`."""
        steps = as_count(steps, "steps")
        return call(_forecast, model, observations, inputs, mask, self, steps, ahead=steps)

    def decode(self, model: SwitchingSSM, observations: Any, **options: Any) -> Any:
        """Refuse, since paths that meet in a regime still differ in their states."""
        raise ValueError(
            "model is a SwitchingSSM, whose most probable path of regimes no recursion can find:"
            " smooth(...).probs.argmax(-1) gives the most probable regime of each step"
        )

    def begin(self, model: SwitchingSSM, *, lag: int = 0) -> online.SwitchingBelief:
        """See `jaxinf.begin`."""
        if lag != 0:
            raise ValueError(f"lag is {lag!r}, but a SwitchingSSM has no fixed-lag smoother")
        return online.begin(self, model)

    def update(self, model: SwitchingSSM, belief: Any, observation: Any, **options: Any) -> Any:
        """See `jaxinf.update`."""
        return online.update(model, belief, observation, **options)

    def predict(self, model: SwitchingSSM, belief: Any, **options: Any) -> Any:
        """See `jaxinf.predict`."""
        return online.predict(model, belief, **options)


@record
class IMM(Collapsing):
    """The interacting multiple model filter: it collapses before each step, and runs one for each regime.

    Attributes:
        smoother: as for `GPB2`.

    Reference: H. Blom and Y. Bar-Shalom, IEEE Transactions on Automatic Control 33(8), 1988.
    """

    links_have_seen = False

    def branched(self, before: Hypotheses, moves: Weights) -> tuple[Hypotheses, Weights]:
        return before.collapsed(moves)

    def gathered(self, branches: Hypotheses, regimes: int) -> tuple[Hypotheses, Any]:
        return branches, None

    def largest_array(self, lanes: int, n: int, m: int) -> int:
        return step_size(n, m, lanes * (n + 1) + n, lanes)


@record
class GPB2(Collapsing):
    """Kim's filter: it runs a step for each pair of regimes, and collapses after the observation.

    Attributes:
        smoother: the backward pass. "two-filter" sums up the later observations for each regime. "kim" and
            "ec", Barber's expectation correction, regress each state on the next, and may diverge where
            the moves have little noise.

    Reference: C.-J. Kim, "Dynamic linear models with Markov-switching", Journal of Econometrics 60, 1994.
    """

    def branched(self, before: Hypotheses, moves: Weights) -> tuple[Hypotheses, Weights]:
        branches = repeated(before, before.lanes**2)._replace(weights=jax.tree.map(jnp.ravel, moves))
        return branches, moves.shared()[1]

    def gathered(self, branches: Hypotheses, regimes: int) -> tuple[Hypotheses, Any]:
        return branches.collapsed(branches.weights.in_rows(regimes))

    def largest_array(self, lanes: int, n: int, m: int) -> int:
        return step_size(n, m, n, lanes**2)


def _filter(problem: Problem, status: Array, method: Collapsing) -> SwitchingFiltered:
    moments, log_likelihood, status = perform("filter", method, planned, problem, status)
    return SwitchingFiltered(*(*moments, log_likelihood, status))


def _likelihood(problem: Problem, status: Array, method: Collapsing) -> Answer:
    return perform("likelihood", method, planned, problem, status)


def _smooth(problem: Problem, status: Array, method: Collapsing) -> SwitchingSmoothed:
    task = cast(Task, method.smoother)
    (moments, counts), log_likelihood, status = perform(task, method, planned, problem, status)
    return SwitchingSmoothed(*(*moments, log_likelihood, status, counts))


def _forecast(problem: Problem, status: Array, method: Collapsing, steps: int) -> SwitchingForecast:
    plan_of = functools.partial(planned, ahead=steps)
    (moments, observed), *verdict = look_ahead(method, plan_of, problem, status, steps, _by_regime)
    return SwitchingForecast(*(*moments, *verdict, *observed))


def _by_regime(stage: Stage, now: Moments) -> tuple[Array, Array, Array]:
    return now.probs, now.means.T, jnp.moveaxis(now.covs, 0, -1)
