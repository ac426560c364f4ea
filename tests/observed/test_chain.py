"""Observed Markov chains, against enumeration."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import gammaln

import jaxinf as ji

pytestmark = pytest.mark.usefixtures("x64")
NAN = np.nan
RNG = np.random.default_rng(0)
TRANSITION, FIRST = RNG.dirichlet(np.ones(3), (3, 3)), RNG.dirichlet(np.ones(9)).reshape(3, 3)
FLAT = np.full((3, 3, 3), 1 / 3)
WHOLE, GAPPY = np.array([2.0, 0, 1, 1, 0, 2, 2, 1]), np.array([2, NAN, 1, 1, NAN, 2, 2, NAN])
LONG = RNG.integers(0, 3, 400).astype(float)
LONG_GAPPY = np.where(RNG.random(400) < 0.2, NAN, LONG)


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


def slope_on_the_simplex(model, series):
    """Zero at a maximum, also on the boundary."""
    slopes = jax.grad(lambda p: ji.log_likelihood(ji.MarkovChain(p, model.initial), series))(model.transition)
    return model.transition * (slopes - (model.transition * slopes).sum(-1, keepdims=True))


@pytest.mark.parametrize("series, start", [(WHOLE, 2), (GAPPY, 4)])
def test_likelihood_and_forecast_match_enumeration(series, start):
    given = probability(TRANSITION, FIRST, series)
    conditional = given / probability(TRANSITION, FIRST, series[:start])
    exact = probability(TRANSITION, stationary(TRANSITION), series)
    for initial, expected in (None, conditional), (FIRST, given), (ji.Stationary(), exact):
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
    assert_allclose(values[:2], [ji.log_likelihood(model, series) for series in (WHOLE, GAPPY)])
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


def test_ties_fixed_rows_and_unvisited_contexts():
    labels = np.broadcast_to(np.arange(9).reshape(1, 3, 3), (3, 3, 3))
    fixed = np.broadcast_to(np.arange(3)[:, None] == 1, (3, 3, 3))
    fit = ji.fit(ji.MarkovChain(FLAT), LONG, tied={"transition": labels}, fixed={"transition": fixed})
    counts = counts_of(LONG).sum(0)
    assert_allclose(fit.model.transition, np.where(fixed, 1 / 3, counts / counts.sum(-1, keepdims=True)))
    fit = ji.fit(ji.MarkovChain([[0.5, 0.5], [0.3, 0.7]]), [0, 0, 0, 1])
    assert fit.unvisited.tolist() == [False, True]
    assert_allclose(fit.model.transition, [[2 / 3, 1 / 3], [0.3, 0.7]])


@pytest.mark.parametrize("initial, series", [(None, LONG_GAPPY), (ji.Stationary(), LONG)])
def test_an_iterated_fit_ends_where_the_gradient_vanishes(initial, series):
    fit = ji.fit(ji.MarkovChain(FLAT, initial), series)
    assert fit.success
    assert_allclose(slope_on_the_simplex(fit.model, series), 0, atol=1e-4)


def test_the_first_symbols_are_learnt_from_several_sequences():
    fit = ji.fit(ji.MarkovChain(FLAT, FIRST), ji.Sequences([[0, 1, 2], [0, 1], [2, 2, 0], [0, 1, 1]]))
    assert_allclose(fit.model.initial, [[0, 0.75, 0], [0, 0, 0], [0, 0, 0.25]], atol=1e-12)


def test_variational_bayes_gives_the_evidence_or_with_gaps_a_close_bound():
    def evidence(series):
        counts = counts_of(series)
        return (gammaln(counts + 2) - gammaln(2)).sum() - (gammaln(counts.sum(-1) + 6) - gammaln(6)).sum()

    options = {"method": ji.VariationalBayes(), "prior": {"transition": ji.priors.Dirichlet(2.0)}}
    fit = ji.fit(ji.MarkovChain(FLAT), LONG, **options)
    assert_allclose(fit.objective, evidence(LONG))
    assert_allclose(fit.posterior["transition"].concentration, counts_of(LONG) + 2)
    fit = ji.fit(ji.MarkovChain(FLAT), LONG, mask=np.arange(400) != 7, **options)
    exact = np.logaddexp.reduce([evidence([*LONG[:7], k, *LONG[8:]]) for k in range(3)])
    assert fit.success and exact - 0.1 < fit.objective < exact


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
