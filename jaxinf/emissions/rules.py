"""What an M-step is told and what it answers, and the one for discrete distributions."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinf.learning.conjugate import dirichlet_log_gap
from jaxinf.learning.counts import fitted_probabilities
from jaxinf.learning.patterns import Patterns
from jaxinf.learning.priors import Dirichlet


class Rules(NamedTuple):
    """How one part of a model is learnt, by the names within it. The part as a whole has the name ""."""

    patterns: Patterns
    priors: dict[str, Any]
    posteriors: dict[str, Any] | None = None  # under variational Bayes; empty before its first step

    def under(self, prefix: str) -> "Rules":
        """Those of a part of this part."""

        def own(named: dict[str, Any]) -> dict[str, Any]:
            return {n[len(prefix) + 1 :]: v for n, v in named.items() if f"{n}.".startswith(f"{prefix}.")}

        posteriors = None if self.posteriors is None else own(self.posteriors)
        return Rules(self.patterns.under(prefix), own(self.priors), posteriors)

    def posterior(self, name: str) -> Any:
        """The present posterior of that name, or None."""
        return (self.posteriors or {}).get(name)


class Fitted(NamedTuple):
    """The result of an M-step. Under variational Bayes, a value with a posterior is typical of it."""

    value: Any
    posteriors: dict[str, Any]
    collapsed: Array | None = None  # in the order of the states, with equally many entries for each


def prefixed(prefix: str, named: Any) -> dict[str, Any]:
    """A mapping by the names within a part, by the names within the whole."""
    return {f"{prefix}.{name}" if name else prefix: value for name, value in named.items()}


def is_negligible(weight: Array) -> Array:
    """Where an expected number of observations is lost to rounding beside a single one."""
    return weight < jnp.finfo(weight.dtype).eps


def kept_positive(values: Array, movable: Array) -> Array:
    """The values, short of zero where they are learnt. A prior would take a zero for a structural one."""
    limits = jnp.finfo(values.dtype)
    return jnp.where(movable, jnp.maximum(values, limits.tiny / limits.eps), values)


def fitted_distributions(counts: Array, current: Array, rules: Rules, name: str) -> Fitted:
    """The M-step of distributions along the last axis."""
    pattern, prior = rules.patterns[name], rules.priors.get(name)
    if prior is None:
        return Fitted(fitted_probabilities(counts, current, pattern), {})
    movable, is_map = pattern.movable(current), rules.posteriors is None
    counts = counts + (prior.concentration - 1 if is_map else prior.concentration)
    probs = kept_positive(fitted_probabilities(counts, current, pattern), movable)
    return Fitted(probs, {} if is_map else {name: Dirichlet(jnp.where(movable, counts, 0))})


def log_gaps(probs: Array, rules: Rules, name: str) -> Array:
    """E log p − log p for typical distributions, which is zero without a posterior."""
    posterior = rules.posterior(name)
    return jnp.zeros_like(probs) if posterior is None else dirichlet_log_gap(posterior).reshape(probs.shape)
