"""Observed Markov chains, against enumeration."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import approx_fprime
from scipy.special import gammaln, softmax

import jaxinf as ji

pytestmark = pytest.mark.usefixtures("x64")
NAN = np.nan
RNG = np.random.default_rng(0)
TRANSITION, FIRST = RNG.dirichlet(np.ones(3), (3, 3)), RNG.dirichlet(np.ones(9)).reshape(3, 3)
FLAT = np.full((3, 3, 3), 1 / 3)
WHOLE, GAPPY = np.array([2.0, 0, 1, 1, 0, 2, 2, 1]), np.array([2, NAN, 1, 1, NAN, 2, 2, NAN])
LONG = RNG.integers(0, 3, 400).astype(float)


def stationary(transition):
    pairs = np.full((3, 3), 1 / 9)
    for _ in range(500):
        pairs = np.einsum("ij,ijk->jk", pairs, transition)
    return pairs


def probability(transition, first, series):
    total = 0.0
    for path in itertools.product(*(range(3) if np.isnan(y) else [int(y)] for y in series)):
        total += first[path[:2]] * np.prod([transition[path[t : t + 3]] for t in range(len(path) - 2)])
    return total


def counts_of(*sequences):
    counts = np.zeros((3, 3, 3))
    for series in sequences:
        series = np.asarray(series, int)
        np.add.at(counts, (series[:-2], series[1:-1], series[2:]), 1)
    return counts


@pytest.mark.parametrize("series, start, initial", [(WHOLE, 2, ji.Stationary()), (GAPPY, 4, FIRST)])
def test_likelihood_and_forecast_match_enumeration(series, start, initial):
    given = probability(TRANSITION, FIRST, series)
    conditional = given / probability(TRANSITION, FIRST, series[:start])
    exact = probability(TRANSITION, stationary(TRANSITION), series)
    expected = given if initial is FIRST else exact
    assert_allclose(ji.log_likelihood(ji.MarkovChain(TRANSITION, initial), series), np.log(expected))
    ahead = ji.forecast(ji.MarkovChain(TRANSITION), series, 2)
    expected = [
        [probability(TRANSITION, FIRST, [*series, *[NAN] * h, k]) for k in range(3)] for h in range(2)
    ]
    assert_allclose(ahead.probs, np.array(expected) / given)
    assert_allclose(ahead.log_likelihood, np.log(conditional))


def test_traced_data_take_either_route_and_fail_alone():
    model = ji.MarkovChain(TRANSITION)
    batch = jnp.array([WHOLE, GAPPY, [NAN, NAN, *WHOLE[:4], NAN, NAN], WHOLE + 1])
    values, gradients = jax.vmap(jax.value_and_grad(ji.log_likelihood), (None, 0))(model, batch)
    expected = [
        probability(TRANSITION, FIRST, series) / probability(TRANSITION, FIRST, series[:start])
        for series, start in ((WHOLE, 2), (GAPPY, 4))
    ]
    assert_allclose(values[:2], np.log(expected))
    assert_allclose(gradients.transition[2], counts_of(WHOLE[:4]) / TRANSITION, atol=1e-12)
    assert np.isnan(values[3]) and not gradients.transition[3].any()


def test_impossible_data_and_unused_zeros():
    value_and_grad = jax.value_and_grad(lambda p, ys: ji.log_likelihood(ji.MarkovChain(p), ys))
    transition = jnp.array([[0.5, 0.5], [0.0, 1.0]])
    assert_array_equal(value_and_grad(transition, [0, 0, 1, 1])[1], [[2, 2], [0, 1]])
    value, gradient = value_and_grad(transition, [0, 0, 1, 0])
    assert value == -np.inf and not gradient.any()


def test_a_fit_counts_within_each_sequence():
    parts = LONG[:30], LONG[30:45], LONG[45:46]
    counts, data = counts_of(*parts), ji.Sequences(parts)
    fit = ji.fit(ji.MarkovChain(FLAT), data)
    assert fit.success and fit.iterations == 1 and fit.free_parameters == 18
    assert_allclose(fit.model.transition, counts / counts.sum(-1, keepdims=True))
    for concentration in 1.0, 3.0:
        fit = ji.fit(ji.MarkovChain(FLAT), data, prior={"transition": ji.priors.Dirichlet(concentration)})
        more = counts + concentration - 1
        assert_allclose(fit.model.transition, more / more.sum(-1, keepdims=True), atol=1e-9)


def test_ties_and_fixed_rows():
    labels = np.broadcast_to(np.arange(9).reshape(1, 3, 3), (3, 3, 3))
    fixed = np.broadcast_to(np.arange(3)[:, None] == 1, (3, 3, 3))
    fit = ji.fit(ji.MarkovChain(FLAT), LONG, tied={"transition": labels}, fixed={"transition": fixed})
    counts = counts_of(LONG).sum(0)
    assert_allclose(fit.model.transition, np.where(fixed, 1 / 3, counts / counts.sum(-1, keepdims=True)))


def test_a_stationary_fit_ends_where_the_exact_likelihood_is_level():
    fit, counts = ji.fit(ji.MarkovChain(FLAT, ji.Stationary()), LONG), counts_of(LONG)

    def exact(logits):
        transition = softmax(logits.reshape(3, 3, 3), -1)
        return (
            np.log(stationary(transition)[int(LONG[0]), int(LONG[1])]) + (counts * np.log(transition)).sum()
        )

    assert fit.success
    assert_allclose(approx_fprime(np.log(fit.model.transition).ravel(), exact, 1e-6), 0, atol=1e-4)


def test_the_first_symbols_are_learnt_from_several_sequences():
    fit = ji.fit(ji.MarkovChain(FLAT, FIRST), ji.Sequences([[0, 1, 2], [0, 1], [2, 2, 0], [0, 1, 1]]))
    assert_allclose(fit.model.initial, [[0, 0.75, 0], [0, 0, 0], [0, 0, 0.25]], atol=1e-12)


def test_variational_bayes_bounds_the_evidence_closely_across_a_gap():
    def evidence(series):
        counts = counts_of(series)
        return (gammaln(counts + 2) - gammaln(2)).sum() - (gammaln(counts.sum(-1) + 6) - gammaln(6)).sum()

    options = {"method": ji.VariationalBayes(), "prior": {"transition": ji.priors.Dirichlet(2.0)}}
    fit = ji.fit(ji.MarkovChain(FLAT), LONG, mask=np.arange(400) != 7, **options)
    exact = np.logaddexp.reduce([evidence([*LONG[:7], k, *LONG[8:]]) for k in range(3)])
    assert fit.success and exact - 0.1 < fit.objective < exact
    assert_allclose(fit.posterior["transition"].concentration.sum(), 398 + 2 * 27)


def test_samples_follow_the_start_and_the_transition():
    keys = jax.random.split(jax.random.key(0), 20_000)
    for initial, first in (None, stationary(TRANSITION)), (FIRST, FIRST):
        model = ji.MarkovChain(TRANSITION, initial)
        drawn = np.asarray(jax.vmap(ji.sample, (0, None, None))(keys, model, 4).observations)
        shares = np.bincount(drawn @ [27, 9, 3, 1], minlength=81).reshape(3, 3, 3, 3) / len(keys)
        expected = np.einsum("ij,ijk,jkl->ijkl", first, TRANSITION, TRANSITION)
        assert (abs(shares - expected) < 4 * np.sqrt((expected + 1e-4) / len(keys))).all()


def test_bad_arguments_are_named():
    model = ji.MarkovChain(TRANSITION)
    for message, call in {
        "no symbol": lambda: ji.log_likelihood(model, WHOLE + 1),
        "does not sum to one": lambda: ji.log_likelihood(ji.MarkovChain(TRANSITION / 2), WHOLE),
        "no 2 complete steps": lambda: ji.log_likelihood(model, WHOLE, mask=np.arange(8) % 2 == 0),
        r"transition has shape \(2, 3\)": lambda: ji.log_likelihood(ji.MarkovChain(FLAT[0, :2]), WHOLE),
        r"initial has shape \(3,\)": lambda: ji.log_likelihood(ji.MarkovChain(FLAT, FIRST[0]), WHOLE),
        "takes none": lambda: ji.log_likelihood(model, WHOLE, inputs=WHOLE),
        "a forecast needs 2": lambda: ji.forecast(model, [0], 1),
        "has no smooth": lambda: ji.smooth(model, WHOLE),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
