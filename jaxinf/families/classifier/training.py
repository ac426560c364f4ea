"""Training a classifier: each class by itself, and then all together on the cross-entropy."""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.records import record, static
from jaxinf._core.status import Check, Status, first_failure, refuse_invalid
from jaxinf.emissions.probabilities import log_of
from jaxinf.emissions.rules import Rules, fitted_distributions, kept_positive
from jaxinf.families.classifier.model import HMMClassifier, class_checks, data_for, family_of
from jaxinf.families.classifier.objective import FAMILY, labelled
from jaxinf.families.classifier.prediction import classify
from jaxinf.families.members import as_members, naming
from jaxinf.learning import EM, Fit, Gradient, VariationalBayes, front
from jaxinf.learning.family import Problem
from jaxinf.learning.names import named_leaves, with_leaves
from jaxinf.learning.patterns import Kind, Patterns
from jaxinf.learning.posing import posed
from jaxinf.learning.sequences import Sequences


@record
class Discriminative:
    """Trains an `HMMClassifier` on the cross-entropy of each sequence's class, given the sequence.

    Where the training classes are separable the cross-entropy has no minimum, so the joint log-likelihood of
    sequences and labels is added with a small weight. It acts as a prior, which fades as the data grow.

    Args:
        method: a `Gradient`, which may name an optax optimiser and a batch size.
        prior_sequences: how many sequences of each class that prior is worth. Zero leaves the cross-entropy.
        warm_start: whether each class is first fitted by maximum likelihood, with any `restarts`.

    Reference: G. Bouchard and B. Triggs, "The trade-off between generative and discriminative classifiers",
    COMPSTAT, 2004.
    """

    method: Gradient = dataclasses.field(default_factory=Gradient)
    prior_sequences: Any = 1.0
    warm_start: bool = static(default=True)


def fit(
    classifier: HMMClassifier,
    data: Sequences,
    constraints: tuple[Any, Any, Any],
    prior: Any,
    method: Any,
    *options: Any,
) -> Fit:
    """See `jaxinf.fit`. The options are those of `front.Options` after the method."""
    key, restarts, progress, uncertainty = options
    if uncertainty or isinstance(method, VariationalBayes):
        raise ValueError(
            "an HMMClassifier has no uncertainty or VariationalBayes: fit one class's model alone"
        )
    classifier, problem, labels = _posed(classifier, data, constraints, prior)
    if not isinstance(method, Discriminative):
        return _by_likelihood(classifier, problem, labels, method, *options)

    if not isinstance(method.method, Gradient):
        raise ValueError(
            f"Discriminative.method is a {type(method.method).__name__}: expected jaxinf.Gradient(optimizer)"
        )
    if restarts and not method.warm_start:
        raise ValueError(
            "restarts belong to the fit by maximum likelihood, which warm_start=False leaves out"
        )
    worth = method.prior_sequences
    if np.ndim(worth) or not (isinstance(worth, jax.core.Tracer) or 0 <= worth < np.inf):
        raise ValueError(f"prior_sequences is {worth!r}: expected one finite number, zero or more")
    if method.warm_start:
        first = _by_likelihood(classifier, lax.stop_gradient(problem), labels, None, *options)
        problem = dataclasses.replace(problem, model=_warmed(problem.model, first.model, problem.patterns))
    weight = jnp.where(worth >= 0, worth, jnp.nan) * len(classifier.models) / len(data)
    problem = dataclasses.replace(problem, data=labelled(problem.data, labels, weight))
    result = front.fit(classifier, problem, front.Options.of(method.method, key, 0, progress, False))
    found = classify(result.model, data)
    joint = _joint(found.log_probs, found.log_likelihood, data.labels)
    return dataclasses.replace(result, log_likelihood=joint)


def initialize(
    classifier: HMMClassifier, data: Sequences, constraints: tuple[Any, Any, Any], key: Any
) -> HMMClassifier:
    """See `jaxinf.initialize`. Each class starts from its own sequences."""
    classifier, problem, labels = _posed(classifier, data, constraints, None)
    models = []
    for index, own in enumerate(_of_classes(problem, labels)):
        with naming(index):
            models.append(front.initialize(classifier.models[index], own, key))
    return dataclasses.replace(classifier, models=models)


def _posed(
    classifier: HMMClassifier, data: Sequences, constraints: tuple[Any, Any, Any], prior: Any
) -> tuple[HMMClassifier, Problem, list[np.ndarray]]:
    """The classifier with its `class_probs`, its problem, and the labels of each group."""
    classes = len(as_members(classifier.models, (object,), "a model"))
    if data.labels is None:
        raise ValueError("an HMMClassifier learns from jaxinf.Sequences(observations, labels=...)")
    labels = np.array(data.packed_labels)
    if (strays := labels[(labels < 0) | (labels >= classes)]).size:
        raise ValueError(
            f"labels holds {strays[0]}, but the {classes} classes are numbered 0 to {classes - 1}"
        )
    if (lacking := np.setdiff1d(np.arange(classes), labels)).size:
        raise ValueError(f"no sequence has the label {lacking[0]}: every class needs at least one")
    fixed, free, tied, prior = (_in_full(names, classes) for names in (*constraints, prior))
    problem = posed(FAMILY, classifier, data, (fixed, free, tied), prior)
    ends = np.cumsum([len(group.observations) for group in data.groups])
    return HMMClassifier(classifier.models, problem.model.class_probs), problem, np.split(labels, ends[:-1])


def _in_full(names: Any, classes: int) -> Any:
    """The names, of which one within a model, such as "transition", stands for that of every class."""

    def meant(name: Any) -> list[Any]:
        is_full = not isinstance(name, str) or name.partition(".")[0] in ("models", "class_probs")
        return [name] if is_full else [f"models.{index}.{name}" for index in range(classes)]

    if isinstance(names, Mapping):
        return {full: value for name, value in names.items() for full in meant(name)}
    names = [names] if isinstance(names, str) else names
    return (
        [full for name in names for full in meant(name)] if isinstance(names, list | tuple | set) else names
    )


def _of_classes(problem: Problem, labels: list[np.ndarray]) -> Iterator[Problem]:
    """The problem of each class's model, on its own sequences."""
    for index, model in enumerate(problem.model.models):
        groups = [
            jax.tree.map(lambda leaf, members=members: leaf[members], group)
            for group, own in zip(problem.data.groups, labels, strict=True)
            if (members := np.flatnonzero(own == index)).size
        ]
        rules = Rules(problem.patterns, problem.priors).under(f"models.{index}")
        yield Problem(family_of(model), model, data_for(model, Sequences.of(groups)), *rules[:2])


def _by_likelihood(
    given: HMMClassifier, problem: Problem, labels: list[np.ndarray], method: Any, *options: Any
) -> Fit:
    fits = []
    for index, own in enumerate(_of_classes(problem, labels)):
        default = EM() if own.family.has_em(own) else Gradient()
        chosen = front.Options.of(default if method is None else method, *options)
        with naming(index):
            fits.append(front.fit(given.models[index], own, chosen))
    probs, prior = problem.model.class_probs, problem.priors.get("class_probs")
    counts = np.bincount(np.concatenate(labels)).astype(probs.dtype)
    result = _joined(fits, probs, prior, counts, problem.patterns["class_probs"])
    refuse_invalid(result, result.status, lambda: _class_checks(probs, prior))
    return result  # type: ignore[no-any-return]


def _class_checks(probs: Array, prior: Any) -> list[Check]:
    return class_checks(probs) + ([] if prior is None else prior.checks("prior['class_probs']"))


@partial(jax.jit, static_argnames="pattern")
def _joined(fits: list[Fit], start: Array, prior: Any, counts: Array, pattern: Any) -> Fit:
    """The fits of the classes as one, with the probabilities of the classes."""
    invalid = first_failure(_class_checks(start, prior))
    rules = Rules(Patterns(probs=pattern), {} if prior is None else {"probs": prior})
    probs = fitted_distributions(counts, pattern.imposed(start), rules, "probs").value
    probs = jnp.where(invalid == int(Status.SUCCESS), probs, jnp.nan)
    of_labels = (counts * log_of(probs)).sum()
    with_prior = of_labels + (0 if prior is None else prior.log_density(probs))
    impossible = jnp.where(of_labels == -jnp.inf, jnp.int32(Status.IMPOSSIBLE_OBSERVATIONS), invalid)

    def stacked(field: str) -> Array:
        return jnp.stack([getattr(own, field) for own in fits])

    return Fit(
        HMMClassifier([own.model for own in fits], probs),
        stacked("log_likelihood").sum() + of_labels,
        stacked("objective").sum() + with_prior,
        stacked("history").sum(0) + with_prior,
        stacked("iterations").max(),
        jnp.maximum(stacked("status").max(), impossible),  # the graver failures have the higher codes
        stacked("free_parameters").sum(dtype=jnp.int32) + pattern.degrees_of_freedom(start),
        stacked("observed_steps").sum(dtype=jnp.int32),
        [own.unvisited for own in fits],  # type: ignore[arg-type]
        [own.collapsed for own in fits],  # type: ignore[arg-type]
    )


@partial(jax.jit, static_argnames="patterns")
def _warmed(start: HMMClassifier, fitted: HMMClassifier, patterns: Patterns) -> HMMClassifier:
    """The start with what was learnt. A zero that EM has reached must not pass for a structural one."""
    given, found, leaves = named_leaves(start), named_leaves(fitted), {}
    for name, pattern in patterns.items():
        value, movable = found[name].reshape(given[name].shape), pattern.movable(given[name])
        if pattern.kind not in (Kind.REAL, Kind.COVARIANCE):
            value = kept_positive(value, movable)
        if pattern.kind is Kind.PROBABILITY:
            value = jnp.where(movable, jnp.minimum(value, 1 - jnp.finfo(value.dtype).eps), value)
        # What is fixed keeps its derivative, and an invalid start its status.
        leaves[name] = jnp.where(pattern.learnt & ~jnp.isnan(value), value, given[name])
    return with_leaves(start, leaves)  # type: ignore[no-any-return]


@jax.jit
def _joint(log_probs: Array, log_likelihoods: Array, labels: Array) -> Array:
    own = jnp.take_along_axis(log_probs, labels[:, None], 1)[:, 0]
    return jnp.where(log_likelihoods == -jnp.inf, -jnp.inf, own + log_likelihoods).sum()
