"""The start that every kind of sequence model can take from its own transition."""

from jaxinf._core.records import record


@record
class Stationary:
    """As `initial`: the distribution that the transition leaves unchanged. It has no parameters."""
