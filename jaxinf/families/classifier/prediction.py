"""The probabilities of the classes, given a sequence."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxinf._core.maths import nan_unless
from jaxinf._core.placement import placed
from jaxinf._core.records import record
from jaxinf._core.status import Check, Result, Status, first_failure, refuse_invalid
from jaxinf.families.classifier.model import HMMClassifier, checks, log_likelihoods, posterior, prepared
from jaxinf.learning.sequences import Sequences, as_sequences


@record
class Classified(Result):
    """The result of `classify`. For `Sequences` each field has a first axis, in the order that they came in.

    Attributes:
        probs, log_probs: of each class, given the sequence. After a failure they are NaN.
        label: the most probable class, or -1 after a failure.
        log_likelihood: of the sequence, whatever its class; -inf if no class can give it.
        status: a code from `Status`.
    """

    probs: Float[Array, "*sequence classes"]
    log_probs: Float[Array, "*sequence classes"]
    label: Int[Array, "*sequence"]
    log_likelihood: Float[Array, "*sequence"]
    status: Int[Array, "*sequence"]


@placed
def classify(
    classifier: HMMClassifier, observations: Any, *, inputs: Any = None, mask: Any = None
) -> Classified:
    """The probability of each class, given one series or each of several.

    Args:
        classifier: an `HMMClassifier`.
        observations: one series, as for `filter`, or `Sequences`, whose labels are ignored.
        inputs, mask: as for `filter`.

    >>> import jaxinf as ji
    >>> coins = [ji.HMM([1], [[1]], ji.emissions.Bernoulli([p])) for p in (0.5, 1.0)]
    >>> [f"{p:.2f}" for p in ji.classify(ji.HMMClassifier(coins), [1, 1]).probs]
    ['0.20', '0.80']

    Reference: Bishop, Pattern Recognition and Machine Learning, section 13.2.6.
    """
    if not isinstance(classifier, HMMClassifier):
        raise ValueError(f"classifier is of type {type(classifier).__name__}: expected an HMMClassifier")
    data = as_sequences(observations, inputs, mask)
    data.expect_one_device("classify would gather it")
    dtype, places = data.dtype_with(classifier), data.places if data is observations else 0
    classifier, data = prepared(classifier, data, dtype), data.by_coordinate(dtype)
    result = _classify(classifier, data, places)
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(result)):
        worst = jax.device_get(result.status).max()
        refuse_invalid(result, worst, lambda: _all_checks(classifier, data, places))
    return result  # type: ignore[no-any-return]


def _for_each(function: Any, data: Sequences, places: Any) -> Any:
    """`function(observations, inputs)` of the sequences at these places."""
    parts = [group.map(function) for group in data.groups]
    chosen = ... if places is None else jnp.asarray(places).astype(jnp.int32)
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[chosen], *parts)


@jax.jit
def _classify(classifier: HMMClassifier, data: Sequences, places: Any) -> Classified:
    return _for_each(partial(_of_one, classifier), data, places)  # type: ignore[no-any-return]


def _of_one(classifier: HMMClassifier, observations: Array, inputs: Array | None) -> Classified:
    status = first_failure(checks(classifier, observations, inputs))
    valid = status == int(Status.SUCCESS)
    logs = jnp.where(valid, log_likelihoods(classifier, observations, inputs), 0)
    probs, log_probs, total = posterior(jnp.where(valid, classifier.class_probs, 1), logs)
    status = jnp.where(total == -jnp.inf, jnp.int32(Status.IMPOSSIBLE_OBSERVATIONS), status)
    success = status == int(Status.SUCCESS)
    label = jnp.where(success, log_probs.argmax().astype(jnp.int32), -1)
    probs, log_probs = nan_unless(success, (probs, log_probs))
    return Classified(probs, log_probs, label, nan_unless(valid, total), status)


def _all_checks(classifier: HMMClassifier, data: Sequences, places: Any) -> list[Check]:
    found: list[Check] = []

    def holds(*sequence: Any) -> list[Array]:
        found[:] = checks(classifier, *sequence)
        return [jnp.all(check.holds) for check in found]

    values = _for_each(holds, data, places)
    # An index names the sequence, and so is left out of a fault that they all share.
    return [c._replace(holds=v if v.any() else v.any()) for c, v in zip(found, values, strict=True)]
