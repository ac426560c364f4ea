"""The semi-Markov model against a list of all segmentations, SciPy's distributions and simulated data."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxinf as ji
from jaxinf.families.semi_markov.counts import negative_binomial

INITIAL, MEANS = np.array([0.3, 0.7]), np.array([0.0, 1.5])
MOVES, ALTERNATING = np.array([[0.2, 0.8], [0.9, 0.1]]), np.array([[0.0, 1.0], [1.0, 0.0]])
TABLE, SPARSE = np.array([[0.2, 0.5, 0.3], [0.6, 0.1, 0.3]]), np.array([[0.0, 0.4, 0.6], [0.7, 0.0, 0.3]])
FULL = np.array([0.1, 1.2, -0.4, 2.0, 0.9, 0.6])
GAPPED = np.array([0.1, np.nan, 1.4, 0.7, np.nan, np.nan])
STEPS, DRAWS = len(FULL), 4000


def model_of(durations, moves=MOVES, means=MEANS, initial=INITIAL):
    return ji.SemiMarkovHMM(initial, moves, durations, ji.emissions.Normal(means, np.ones(2, means.dtype)))


def segmentations(table, moves, ys):
    """The states, lengths, path and weight of each way to cover the steps. The last length is as seen."""
    likelihoods = np.nan_to_num(stats.norm.pdf(ys[:, None], MEANS[None]), nan=1.0)
    for cuts in itertools.product([False, True], repeat=len(ys) - 1):
        lengths = np.diff([0, *(1 + np.flatnonzero(cuts)), len(ys)])
        if lengths.max() > table.shape[1]:
            continue
        for states in map(np.array, itertools.product(range(2), repeat=len(lengths))):
            path = np.repeat(states, lengths)
            weight = INITIAL[states[0]] * moves[states[:-1], states[1:]].prod()
            weight *= table[states[:-1], lengths[:-1] - 1].prod() * table[states[-1], lengths[-1] - 1 :].sum()
            yield states, lengths, path, weight * likelihoods[np.arange(len(ys)), path].prod()


def likelihood(table, moves, ys):
    return sum(way[-1] for way in segmentations(table, moves, ys))


def marginals(table, moves, ys):
    total = sum(weight * np.eye(2)[path] for *_, path, weight in segmentations(table, moves, ys))
    return total / total.sum(1, keepdims=True)


@jax.jit
def everything(model, ys):
    return (
        ji.smooth(model, ys, pairwise=True),
        ji.decode(model, ys),
        ji.forecast(model, ys[:-1], 1),
        ji.smooth(model, ys, lag=1).probs,
        ji.sample_posterior(jax.random.key(0), model, ys, DRAWS).states,
    )


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("ys", [FULL, GAPPED])
@pytest.mark.parametrize(("table", "moves"), [(TABLE, MOVES), (SPARSE, ALTERNATING)])
def test_the_verbs_agree_with_enumeration(table, moves, ys):
    smoothed, decoded, forecast, lagged, drawn = everything(model_of(table, moves), ys)
    length = 1 + np.flatnonzero(~np.isnan(ys))[-1]
    ways, total = list(segmentations(table, moves, ys[:length])), likelihood(table, moves, ys[:length])
    pairs, segments, durations = np.zeros((STEPS - 1, 2, 2)), np.zeros((2, 2)), np.zeros((2, 3))
    for states, lengths, path, weight in (way for way in ways if way[-1] > 0):
        np.add.at(pairs, (np.arange(length - 1), path[:-1], path[1:]), weight / total)
        np.add.at(segments, (states[:-1], states[1:]), weight / total)
        np.add.at(durations, (states[:-1], lengths[:-1] - 1), weight / total)
        rest = table[states[-1], lengths[-1] - 1 :]
        durations[states[-1], lengths[-1] - 1 :] += weight / total * rest / rest.sum()
    probs, best = marginals(table, moves, ys), max(ways, key=lambda way: way[-1])
    ahead = marginals(table, moves, np.append(ys[:-1], np.nan))[-1]
    for found, expected in [
        (smoothed.log_likelihood, np.log(total)),
        (smoothed.probs, probs),
        (smoothed.pairwise, pairs),
        (smoothed.transition_counts, pairs.sum(0)),
        (smoothed.segment_counts, segments),
        (smoothed.duration_counts, durations),
        (decoded.states[:length], best[2]),
        (decoded.log_probability, np.log(best[-1])),
        (forecast.probs[0], ahead),
        (forecast.observation_mean[0, 0], ahead @ MEANS),
        (lagged, [marginals(table, moves, ys[: t + 2])[t] for t in range(STEPS)]),
    ]:
        assert_allclose(found, expected, atol=1e-12)
    assert_allclose(np.mean(drawn, 0), probs[:, 1], atol=4 * 0.5 / DRAWS**0.5)


@pytest.mark.usefixtures("x64")
def test_durations_of_one_step_give_the_ordinary_model():
    smoothed = everything(model_of(np.eye(3)[[0, 0]]), GAPPED)[0]
    ordinary = ji.smooth(ji.HMM(INITIAL, MOVES, model_of(TABLE).emission), GAPPED)
    for name in ("probs", "transition_counts", "log_likelihood"):
        assert_allclose(getattr(smoothed, name), getattr(ordinary, name), atol=1e-12)


@pytest.mark.usefixtures("x64")
def test_an_invalid_table_has_a_status():
    smoothed, decoded, *_ = everything(model_of(2 * TABLE), FULL)
    assert smoothed.status == ji.Status.INVALID_TRANSITION
    assert np.isnan(smoothed.duration_counts).all()
    assert_array_equal(decoded.states, -1)


def differences(function, point):
    """One-sided and of second order, so that they suit a zero."""
    steps = 1e-6 * np.eye(point.size).reshape(-1, *point.shape)
    here = function(point)
    slopes = [(4 * function(point + h) - function(point + 2 * h) - 3 * here) / 2e-6 for h in steps]
    return np.reshape(slopes, point.shape)


@pytest.mark.usefixtures("x64")
def test_the_gradient_is_right_at_zeros():
    ys = FULL[:4]
    found = jax.jit(jax.grad(ji.log_likelihood))(model_of(SPARSE, ALTERNATING), ys)
    by_table = differences(lambda table: np.log(likelihood(table, ALTERNATING, ys)), SPARSE)
    by_moves = differences(lambda moves: np.log(likelihood(SPARSE, moves, ys)), ALTERNATING)
    assert_allclose(found.durations, by_table, rtol=1e-6)
    assert_allclose(found.transition, by_moves, rtol=1e-6)


@pytest.mark.usefixtures("x64")
def test_a_parametric_family_is_exact_and_so_are_the_derivatives_of_its_probabilities():
    ys = FULL[:4]

    def table(means):
        shapes = np.array([[2.5], [0.4]])
        return stats.nbinom.pmf(np.arange(600), shapes, shapes / (shapes + means[:, None]))

    def of_state(means):
        model = model_of(ji.durations.NegativeBinomial(means, np.array([0.4, 2.5])))
        return ji.filter(model, ys).probs[-1, 0]

    for means in np.array([[0.0, 1.0], [6.0, 0.5]]):
        value, slopes = jax.jit(jax.value_and_grad(of_state))(means)
        assert_allclose(value, marginals(table(means), MOVES, ys)[-1, 0], rtol=1e-12)
        assert_allclose(
            slopes, differences(lambda m: marginals(table(m), MOVES, ys)[-1, 0], means), atol=1e-7
        )


@pytest.mark.usefixtures("x64")
def test_tables_and_their_tails_agree_with_scipy():
    cases = itertools.product([1e-3, 2, 90, 199, 230, 1e3], [0, 1e-3, 0.3, 1, 40])
    (means, dispersions), counts = np.array(list(cases)).T, np.arange(201)
    found = jax.jit(negative_binomial, static_argnums=0)(len(counts), means, dispersions).log
    for log, mean, dispersion in zip(found, means, dispersions, strict=True):
        law = stats.nbinom(1 / dispersion, 1 / (1 + mean * dispersion)) if dispersion else stats.poisson(mean)
        tail = law.logsf(199) if law.sf(199) > 1e-200 else special.logsumexp(law.logpmf(200 + counts))
        assert_allclose(log, [*law.logpmf(counts[:-1]), tail], rtol=1e-11, atol=1e-10)


def test_durations_too_rare_for_float32_are_kept():
    states, rates = np.repeat([0, 1, 0], [70, 2, 60]), np.float32([2, 200])
    moves, means, initial = np.float32(ALTERNATING), np.float32([0, 40]), np.float32(INITIAL)
    model, ys = model_of(ji.durations.Poisson(rates), moves, means, initial), means[states]
    smoothed, decoded = jax.jit(lambda *given: (ji.smooth(*given), ji.decode(*given)))(model, ys)
    lasting = stats.poisson.logpmf([69, 1], [2, 200]).sum() + stats.poisson.logsf(58, 2)
    expected = np.log(0.3) + lasting + len(ys) * stats.norm.logpdf(0)
    assert_allclose([smoothed.log_likelihood, decoded.log_probability], expected, rtol=2e-6)
    assert_allclose(smoothed.duration_counts[[0, 1], [69, 1]], 1, rtol=1e-4)
    assert_array_equal(decoded.states, states)


@pytest.mark.parametrize(
    ("truth", "start", "tolerance"),
    [
        (np.float32(SPARSE), np.full((2, 3), 1 / 3, np.float32), {"atol": 0.06}),
        (
            ji.durations.NegativeBinomial(np.float32([6, 3]), np.float32([0.3, 1]), longest=16),
            ji.durations.NegativeBinomial([2.0, 8.0], [1.0, 0.2], longest=16),
            {"rtol": 0.25},
        ),
    ],
)
def test_em_recovers_the_durations_of_short_sequences(truth, start, tolerance):
    model = model_of(truth, np.float32(ALTERNATING), np.float32([0, 4]), np.float32(INITIAL))
    keys = jax.random.split(jax.random.key(0), 500)
    ys = jax.vmap(lambda key: ji.sample(key, model, 14).observations)(keys)
    fit = ji.fit(dataclasses.replace(model, durations=start), ji.Sequences(ys), method=ji.EM(12, 0, False))
    assert np.diff(fit.history).min() > -1e-6 * abs(fit.log_likelihood)
    assert_array_equal(np.diag(fit.model.transition), 0)
    assert_allclose(jax.tree.leaves(fit.model.durations), jax.tree.leaves(truth), **tolerance)


def test_em_finds_the_censored_estimate_from_ragged_sequences():
    means, runs = np.float32([0, 40]), [[7, 2, 9, 4, 8], [3]]
    ys = [means[np.repeat(np.arange(len(own)) % 2, own)] for own in runs]
    start = model_of(ji.durations.Poisson([1.0, 9.0]), np.float32(ALTERNATING), means, np.float32(INITIAL))
    fit = ji.fit(start, ji.Sequences(ys), free="durations", method=ji.EM(4, 0, False))
    rates = np.linspace(5, 10, 5001)[:, None]
    log = stats.poisson.logpmf([6, 8], rates).sum(1) + stats.poisson.logsf([6, 1], rates).sum(1)
    assert_allclose(fit.model.durations.rates, [rates[log.argmax(), 0], 2], rtol=2e-3)


@pytest.mark.parametrize(
    ("model", "steps", "message"),
    [
        (model_of(TABLE[0]), 5, "durations has shape"),
        (model_of(TABLE.T), 5, "durations has shape"),
        (model_of(ji.durations.Poisson([1.0])), 5, "durations.rates has shape"),
        (model_of(ji.durations.Poisson([1.0, 2.0], longest=0)), 5, "durations.longest"),
        (model_of(ji.durations.Poisson([1.0, 2.0])), 3000, "longest="),
        (model_of(ji.durations.Poisson([1.0, 2.0], longest=1000)), 10**5, "fewer durations"),
        (model_of(TABLE, initial=ji.Stationary()), 5, "Stationary"),
        (model_of(TABLE, ji.Banded(MOVES)), 5, "takes an array"),
    ],
)
def test_what_cannot_be_done_is_refused(model, steps, message):
    with pytest.raises(ValueError, match=message):
        ji.smooth(model, np.zeros(steps))
