"""What users may pass, what is refused, and gaps and padding."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxinf import emissions, hmm
from jaxinf._core.status import Status
from jaxinf.emissions import Categorical, LogLikelihoods, Normal, Poisson
from tests.hmm.reference import LEFT_TO_RIGHT, unit_normal

MODEL = hmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], Normal([0, 3], [1, 2]))
SYMBOLS = Categorical([[0.5, 0.5], [0.1, 0.9]])
VERBS = hmm.filter, hmm.smooth, hmm.log_likelihood, hmm.decode


def test_lists_integers_and_pandas_give_the_same_answer():
    expected = hmm.log_likelihood(MODEL, np.array([0.0, np.nan, 3.0]))
    tables = hmm.HMM(
        pd.Series(MODEL.initial), pd.DataFrame(MODEL.transition), Normal(pd.Series([0, 3]), (1, 2))
    )
    assert hmm.log_likelihood(tables, pd.Series([0, None, 3], dtype="Int64")) == expected
    assert hmm.log_likelihood(MODEL, pd.DataFrame({"y": [0, np.nan, 3]})) == expected
    assert hmm.log_likelihood(MODEL, jnp.array([0, 9, 3]), mask=[True, False, True]) == expected


def test_float32_arguments_stay_float32_and_their_rounding_is_accepted(x64):
    transition = np.full((300, 300), 1 / 300, np.float32)
    model = hmm.HMM(transition[0], transition, Poisson(np.ones(300, np.float32)))
    assert hmm.log_likelihood(model, [1, 2]).dtype == np.float32
    widened = hmm.log_likelihood(model, np.array([1.0, 2.0]))
    assert widened.dtype == np.float64
    assert_allclose(widened, -2 - np.log(2), rtol=1e-6)


@pytest.mark.parametrize(
    ("fields", "ys", "message"),
    [
        ({"initial": [[0.5, 0.5]]}, [0], "initial has shape"),
        ({"initial": []}, [0], "initial has shape"),
        ({"transition": [[1.0, 0.0]]}, [0], r"transition has shape \(1, 2\).*expected \(2, 2\)"),
        ({"transition": [[1.0, 0.0], [1.0]]}, [0], "transition is not a rectangular"),
        ({"emission": Normal([0, 1, 2], [1, 1, 1])}, [0], r"emission\.means has shape"),
        ({"emission": Normal([0, 1], [[1], [1]])}, [0], r"emission\.variances has shape"),
        ({"emission": Poisson(1.0)}, [0], r"emission\.rates has shape"),
        ({"emission": Categorical([0.5, 0.5])}, [0], r"emission\.probs has shape"),
        ({"emission": emissions.LogLikelihoods}, [0], "emission is .*expected an instance"),
        ({"emission": LogLikelihoods()}, [0, 0], r"observations has shape \(2,\).*expected \(2, 2\)"),
        ({}, [], "observations has shape .*at least one step"),
        ({}, 1.0, "observations has shape"),
        ({}, [[0, 1]], "observations has shape"),
    ],
)
def test_wrong_shapes_name_the_argument(fields, ys, message):
    for verb in VERBS:
        with pytest.raises(ValueError, match=message):
            verb(dataclasses.replace(MODEL, **fields), ys)


BAD_VALUES = [
    ({"initial": [0.5, 0.499]}, [0, 1], "initial does not sum to one", Status.INVALID_INITIAL),
    ({"initial": [1.5, -0.5]}, [0, 1], "initial holds a negative", Status.INVALID_INITIAL),
    ({"transition": [[1, 0], [0.5, 0.6]]}, [0, 1], r"row of transition.*\[1\]", Status.INVALID_TRANSITION),
    ({"transition": [[1, 0], [np.nan, 1]]}, [0, 1], "transition holds", Status.INVALID_TRANSITION),
    ({"emission": Normal([0, np.nan], [1, 1])}, [0, 1], r"emission\.means", Status.INVALID_EMISSION),
    ({"emission": Normal([0, 1], [1, -1])}, [0, 1], r"emission\.variances", Status.INVALID_EMISSION),
    ({"emission": Normal([0, 1], [1, 0])}, [0, 1], r"emission\.variances", Status.INVALID_EMISSION),
    ({}, [0, np.inf], r"observations holds an infinite.*\[1, 0\]", Status.INVALID_OBSERVATIONS),
    ({"emission": Poisson([1, -1])}, [0, 1], r"emission\.rates", Status.INVALID_EMISSION),
    ({"emission": Poisson([1, 2])}, [0, -1], "observations holds a negative", Status.INVALID_OBSERVATIONS),
    ({"emission": Poisson([1, 2])}, [0, 1.5], "observations .*fractional", Status.INVALID_OBSERVATIONS),
    ({"emission": Categorical([[1, 1], [0, 1]])}, [0, 1], r"emission\.probs", Status.INVALID_EMISSION),
    ({"emission": SYMBOLS}, [0, 2], "observations .*from 0 to 1", Status.INVALID_OBSERVATIONS),
    ({"emission": SYMBOLS}, [-1, 0], "observations .*from 0 to 1", Status.INVALID_OBSERVATIONS),
    ({"emission": SYMBOLS}, [0.5, 0], "observations .*from 0 to 1", Status.INVALID_OBSERVATIONS),
    ({"emission": LogLikelihoods()}, [[0, np.inf]], r"observations .*\+inf", Status.INVALID_OBSERVATIONS),
    ({"emission": LogLikelihoods()}, [[0, np.nan]], "observations .*whole row", Status.INVALID_OBSERVATIONS),
]


@jax.jit
def every_verb(model, ys):
    return [verb(model, ys) for verb in VERBS]


@pytest.mark.parametrize(("fields", "ys", "message", "status"), BAD_VALUES)
def test_bad_values_raise_in_a_plain_call_and_give_a_status_under_jit(fields, ys, message, status):
    model = dataclasses.replace(MODEL, **fields)
    for verb in hmm.log_likelihood, hmm.decode:
        with pytest.raises(ValueError, match=message):
            verb(model, ys)
    filtered, posterior, value, best = every_verb(*jax.tree.map(float, (model, ys)))
    assert_array_equal([filtered.status, posterior.status, best.status], status)
    numbers = filtered.probs, posterior.probs, posterior.transition_counts, value, best.log_probability
    assert all(np.isnan(x).all() for x in (*numbers, filtered.log_likelihood, posterior.log_likelihood))
    assert_array_equal(best.states, -1)


def test_a_failed_member_masked_out_of_a_loss_adds_exactly_zero_gradient():
    def loss(model, ys):
        posterior, value = hmm.smooth(model, ys), hmm.log_likelihood(model, ys)
        total = value + (posterior.probs**2).sum() + posterior.transition_counts[0, 0] ** 2
        total += hmm.decode(model, ys).log_probability
        return jnp.where(posterior.success, total, 0), posterior.status

    rates = np.array([[0.0, 2.0], [0.0, 2.0], [np.nan, 2.0], [0.0, 2.0]])
    models = hmm.HMM(np.array([1.0, 0.0]), np.array([[0.5, 0.5], [0.5, 0.5]]), Poisson(rates))
    ys = np.array([[0, 0, 3], [1, 0, 3], [0, 0, 3], [0, np.inf, 3]])
    batched = jax.vmap(jax.grad(loss, has_aux=True), (hmm.HMM(None, None, Poisson(0)), 0))
    gradients, statuses = jax.jit(batched)(models, ys)
    failures = Status.IMPOSSIBLE_OBSERVATIONS, Status.INVALID_EMISSION, Status.INVALID_OBSERVATIONS
    assert_array_equal(statuses, [Status.SUCCESS, *failures])
    for leaf in jax.tree.leaves(gradients):
        assert np.isfinite(leaf[0]).all() and leaf[0].any()
        assert_array_equal(leaf[1:], 0)


@jax.jit
def everything(model, ys, mask):
    verbs = (
        hmm.filter(model, ys, mask=mask),
        hmm.smooth(model, ys, mask=mask),
        hmm.decode(model, ys, mask=mask),
    )
    return *verbs, *jax.value_and_grad(hmm.log_likelihood)(model, ys, mask=mask)


def test_a_padded_batch_equals_its_series_one_by_one(x64):
    rng = np.random.default_rng(0)
    lengths = np.resize([9, 4, 0, 4], 36)
    mask = np.arange(9) < lengths[:, None]
    ys = np.where(mask, rng.normal(1, 1, (36, 9)), rng.choice([np.inf, np.nan, 7.0], (36, 9)))
    # Rows that are a rounding error too long would show in any step that padding wrongly took.
    dense = np.array([[0.1, 0.5, 0.4], [0.4, 0.2, 0.4], [0.3, 0.1, 0.6]]) * (1 + 1e-5)
    batched = jax.jit(jax.vmap(everything, (None, 0, 0)))
    for transition in dense, LEFT_TO_RIGHT:
        model = unit_normal([0.5, 0.3, 0.2], transition, [0, 1, 2], np.float64)
        batch = jax.tree.map(np.asarray, batched(model, ys, mask))
        for member, length in enumerate(lengths):
            filtered, posterior, best, value, gradient = jax.tree.map(lambda x, i=member: x[i], batch)
            assert posterior.success and best.success
            assert_allclose(posterior.probs[length:], filtered.probs[length:], atol=1e-12)
            if length == 0:
                totals = value, posterior.log_likelihood, posterior.transition_counts, best.log_probability
                assert not any(leaf.any() for leaf in jax.tree.leaves((totals, gradient)))
                assert_allclose(posterior.probs[0], model.initial)
                continue
            assert_array_equal(best.states[length:], best.states[length - 1])
            cut = [
                dataclasses.replace(filtered, probs=filtered.probs[:length]),
                dataclasses.replace(posterior, probs=posterior.probs[:length]),
                dataclasses.replace(best, states=best.states[:length]),
            ]
            alone = everything(model, ys[member, :length], None)
            for a, b in zip(*map(jax.tree.leaves, ([*cut, value, gradient], alone)), strict=True):
                assert_allclose(a, b, rtol=1e-11, atol=1e-12)


def test_gaps_count_as_steps_but_padding_does_not():
    posterior = hmm.smooth(MODEL, [np.nan, 0, np.nan, 3, np.nan], pairwise=True)
    assert_allclose(posterior.pairwise.sum((1, 2)), [1, 1, 1, 0], atol=1e-6)
    assert_allclose(posterior.pairwise.sum(0), posterior.transition_counts, atol=1e-6)
    assert_allclose(posterior.probs[4], np.asarray(posterior.probs[3]) @ MODEL.transition, atol=1e-6)


def test_a_mask_may_hide_single_coordinates():
    model = dataclasses.replace(MODEL, emission=Normal([[0, 1], [2, 3]], [[1, 1], [2, 2]]))
    masked = hmm.log_likelihood(model, [[0, np.inf], [1, 2]], mask=[[True, False], [True, True]])
    assert masked == hmm.log_likelihood(model, [[0, np.nan], [1, 2]])
    with pytest.raises(ValueError, match="mask has shape"):
        hmm.log_likelihood(model, [[0, 1], [1, 2]], mask=[True])
