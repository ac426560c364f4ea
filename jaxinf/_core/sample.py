"""What `sample` and `sample_posterior` return for every sequence model."""

from collections.abc import Iterator

from jax import Array

from jaxinf._core.records import record
from jaxinf._core.status import Result


@record
class Sample(Result):
    """A simulated series, time first. It unpacks as `states, observations`."""

    states: Array
    observations: Array
    status: Array

    def __iter__(self) -> Iterator[Array]:
        return iter((self.states, self.observations))


@record
class PosteriorSample(Result):
    """Paths of states drawn given a series, and the log-likelihood of that series.

    `states` has time first or, if a number of draws was asked for, the draws and then time.
    """

    states: Array
    log_likelihood: Array
    status: Array
