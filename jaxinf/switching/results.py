"""What the verbs return for a switching model."""

from jax import Array
from jaxtyping import Float

from jaxinf._core.records import record
from jaxinf._core.status import Result


@record
class SwitchingFiltered(Result):
    """Each regime's probability, the moments of the state, and those given each regime."""

    probs: Float[Array, "time regime"]
    mean: Float[Array, "time state"]
    cov: Float[Array, "time state state"]
    regime_means: Float[Array, "time regime state"]
    regime_covs: Float[Array, "time regime state state"]
    log_likelihood: Float[Array, ""]
    status: Array


@record
class SwitchingSmoothed(SwitchingFiltered):
    """The same given all observations, with the expected numbers of moves up to the last observed step."""

    transition_counts: Float[Array, "regime target"]


@record
class SwitchingForecast(SwitchingFiltered):
    """The same for the steps after a series, with the moments of their observations."""

    observation_mean: Float[Array, "time observed"]
    observation_cov: Float[Array, "time observed observed"]
