"""The cross-entropy of the classes, as a family for the gradient methods to fit."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.status import Check
from jaxinf.emissions.probabilities import log_of
from jaxinf.emissions.rules import prefixed
from jaxinf.families.classifier.model import (
    HMMClassifier,
    checks,
    family_of,
    log_likelihoods,
    posterior,
    prepared,
)
from jaxinf.learning.family import Family
from jaxinf.learning.patterns import Kind, Pattern, Patterns
from jaxinf.learning.priors import Dirichlet, Prior
from jaxinf.learning.sequences import Group, Sequences


def labelled(data: Sequences, labels: list[np.ndarray], weight: Any) -> Sequences:
    """The sequences with two more inputs, which mini-batches then carry along: the label, and a weight."""

    def extended(group: Group, own: np.ndarray) -> Group:
        shape, dtype = (*group.observations.shape[:2], 1), group.observations.dtype
        more = [jnp.broadcast_to(jnp.asarray(value, dtype), shape) for value in (own[:, None, None], weight)]
        given = [] if group.inputs is None else [group.inputs]
        return Group(group.observations, jnp.concatenate(given + more, 2))

    return Sequences.of(map(extended, data.groups, labels))


def _parts(inputs: Any) -> tuple[Array | None, Array, Array]:
    """The user's inputs, the label and the weight of one `labelled` sequence."""
    label = lax.stop_gradient(inputs[0, -2]).astype(jnp.int32)
    return inputs[:, :-2] if inputs.shape[1] > 2 else None, label, inputs[0, -1]


class ClassifierFamily(Family):
    """See `Family`. The likelihood of a `labelled` sequence x of class c is p(c | x) p(c, x)^weight."""

    def prepared(self, model: HMMClassifier, data: Sequences, dtype: np.dtype) -> HMMClassifier:
        return prepared(model, data, dtype)

    def patterns(self, model: HMMClassifier) -> Patterns:
        patterns = Patterns(class_probs=Pattern.free(Kind.SIMPLEX, model.class_probs.shape))
        for index, own in enumerate(model.models):
            patterns |= prefixed(f"models.{index}", family_of(own).patterns(own))
        return patterns

    def checks(self, model: HMMClassifier, observations: Array, inputs: Array | None) -> list[Check]:
        return checks(model, observations, _parts(inputs)[0])

    def log_likelihood(self, model: HMMClassifier, observations: Array, inputs: Array | None) -> Array:
        inputs, label, weight = _parts(inputs)
        logs = log_likelihoods(model, observations, inputs)
        joint = (log_of(model.class_probs) + logs)[label]
        value = posterior(model.class_probs, logs)[1][label] + weight * jnp.where(joint == -jnp.inf, 0, joint)
        return jnp.where(jnp.isnan(logs).any(), jnp.nan, jnp.where(joint == -jnp.inf, -jnp.inf, value))

    def prior_kinds(self, model: HMMClassifier) -> Mapping[str, type[Prior]]:
        kinds: dict[str, type[Prior]] = {"class_probs": Dirichlet}
        for index, own in enumerate(model.models):
            kinds |= prefixed(f"models.{index}", family_of(own).prior_kinds(own))
        return kinds

    def described(self, model: HMMClassifier, name: str, prior: Prior) -> Any:
        if name == "class_probs":
            return model.class_probs
        own, name = _owner(model, name)
        return family_of(own).described(own, name, prior)

    def shaped_prior(self, model: HMMClassifier, name: str, prior: Prior, dtype: np.dtype) -> Prior:
        if name == "class_probs":
            return super().shaped_prior(model, name, prior, dtype)
        own, name = _owner(model, name)
        return family_of(own).shaped_prior(own, name, prior, dtype)


def _owner(classifier: HMMClassifier, name: str) -> tuple[Any, str]:
    _, index, within = name.split(".", 2)
    return classifier.models[int(index)], within


FAMILY = ClassifierFamily()
