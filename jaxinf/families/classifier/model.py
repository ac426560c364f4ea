"""The classifier, and what it makes of one sequence."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxinf import hmm
from jaxinf._core.arguments import as_float, expect_shape
from jaxinf._core.records import record
from jaxinf._core.status import Check, Status
from jaxinf.emissions.probabilities import distribution_checks, log_of
from jaxinf.families import learning
from jaxinf.families.expandable import Expandable
from jaxinf.families.members import as_members, named, naming
from jaxinf.learning.family import Family
from jaxinf.learning.sequences import Group, Sequences


@record
class HMMClassifier:
    """Classes of sequence, each described by a model of its own. See `classify` and `Discriminative`.

    Args:
        models: a list with an `HMM`, or one of its relatives, for each class. They may differ in kind and
            size. Inputs go to those that take them.
        class_probs: shape (classes,), their probabilities before a sequence is seen. None makes them equal.

    Reference: Bishop, Pattern Recognition and Machine Learning, section 13.2.6.
    """

    models: Any
    class_probs: Any = None


def family_of(model: Any) -> Family:
    """That of one class's model."""
    return learning.FAMILY if isinstance(model, Expandable) else hmm.FAMILY


def inputs_for(model: Any, inputs: Any) -> Any:
    """The inputs, if this model takes any."""
    return inputs if getattr(model, "takes_inputs", False) else None


def data_for(model: Any, data: Sequences) -> Sequences:
    """The sequences as one class's model sees them."""
    return Sequences.of(Group(group.observations, inputs_for(model, group.inputs)) for group in data.groups)


def prepared(classifier: HMMClassifier, data: Sequences, dtype: np.dtype) -> HMMClassifier:
    """The classifier as arrays of one dtype. Raises `ValueError` unless its shapes suit the data."""
    models = as_members(classifier.models, (hmm.HMM, Expandable), "an HMM or one of its relatives")
    inputs = data.groups[0].inputs
    if inputs is not None and all(inputs_for(model, inputs) is None for model in models):
        raise ValueError("inputs is given, but none of the models takes any")
    for index, model in enumerate(models):
        with naming(index):
            models[index] = family_of(model).prepared(model, data_for(model, data), dtype)
    given = classifier.class_probs
    probs = as_float([1 / len(models)] * len(models) if given is None else given, "class_probs", dtype)
    expect_shape(probs, "class_probs", (len(models),), f"there are {len(models)} models")
    return HMMClassifier(models, probs)


def class_checks(class_probs: Array) -> list[Check]:
    """The conditions on the probabilities of the classes."""
    return distribution_checks(class_probs, "class_probs", Status.INVALID_INITIAL)


def checks(classifier: HMMClassifier, observations: Array, inputs: Array | None) -> list[Check]:
    """The conditions on the values of the classifier and of one sequence."""
    found, covered = class_checks(classifier.class_probs), []
    alone = Sequences.of([jax.tree.map(lambda leaf: leaf[None], Group(observations, inputs))])
    for index, model in enumerate(classifier.models):
        found += named(index, family_of(model).checks(model, observations, inputs_for(model, inputs)))
        covered.append(family_of(model).observed_steps(model, data_for(model, alone)))
    message = (
        "the models' likelihoods cover different steps, so they cannot be compared: give autoregressions one"
        " order, with zeros for the lags that a class lacks"
    )
    return [*found, Check(jnp.all(jnp.stack(covered) == covered[0]), Status.INVALID_OPTION, message)]


def log_likelihoods(
    classifier: HMMClassifier, observations: Array, inputs: Array | None
) -> Float[Array, " classes"]:
    """Of one sequence, under each class."""
    return jnp.stack(
        [family_of(m).log_likelihood(m, observations, inputs_for(m, inputs)) for m in classifier.models]
    )


def posterior(class_probs: Array, logs: Float[Array, " classes"]) -> tuple[Array, Array, Array]:
    """The probabilities of the classes, their logarithms, and the log-likelihood of the mixture.

    If no class is possible the last is -inf, and the others are finite stand-ins.
    """
    prior = log_of(class_probs)
    allowed = prior + logs > -jnp.inf
    possible = allowed.any()
    # The shift goes first, so that a large common part does not round the prior away.
    shift = lax.stop_gradient(jnp.where(allowed, logs, -jnp.inf).max())
    relative = jnp.where(possible, logs - jnp.where(possible, shift, 0), 0)
    # Only a class of probability zero can pass the shift. As a product it keeps its derivative.
    ceiling = 0.4 * float(np.log(jnp.finfo(logs.dtype).max))
    masses = jnp.where(possible, class_probs, 1) * jnp.exp(jnp.where(relative > ceiling, ceiling, relative))
    joint = jnp.where(possible, prior, 0) + relative
    # log1p keeps the digits of a class that is nearly certain.
    best = joint.argmax()
    rest = jnp.where(jnp.arange(len(logs), dtype=best.dtype) == best, 0, masses).sum()
    excess = jnp.log1p(rest / masses[best])
    total = jnp.where(possible, shift + (joint[best] + excess), -jnp.inf)
    return masses / masses.sum(), joint - joint[best] - excess, total
