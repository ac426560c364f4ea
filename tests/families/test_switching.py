"""The switching HMM, against enumeration of its definition and against the ordinary HMM it expands to."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxinf as ji
from jaxinf.emissions import Normal, Poisson

pytestmark = pytest.mark.usefixtures("x64")

SIZES = 2, 2, 1
SERIES = np.array([1, np.nan, 4, 0, np.nan])
STEPS = 4  # the rest is padding
both_forms = pytest.mark.parametrize("restart", [False, True])


def drawn(seed, restart, zeros=False):
    rng = np.random.default_rng(seed)

    def chain(size):
        initial, transition = rng.dirichlet(np.ones(size)), rng.dirichlet(np.ones(size), size)
        if zeros:
            transition = np.triu(transition) / np.triu(transition).sum(1, keepdims=True)
        return np.eye(size)[0] if zeros else initial, transition

    emissions = [
        Normal(3 * rng.random(2), 1 + rng.random(2)),
        *(Poisson(4 * rng.random(k)) for k in SIZES[1:]),
    ]
    models = [ji.HMM(*chain(size), own) for size, own in zip(SIZES, emissions, strict=True)]
    return ji.SwitchingHMM(*chain(3), models, restart)


def enumerated(model):
    """Every path, as (path, step, chain) with the switch first, and its probability with the series."""
    chains = [model, *model.models]
    states = np.array(list(itertools.product(range(3), *map(range, SIZES))))
    if model.restart:
        states = np.array(
            [[m, *np.where(np.arange(3) == m, k, -1)] for m in range(3) for k in range(SIZES[m])]
        )
    paths = states[np.indices((len(states),) * STEPS).reshape(STEPS, -1).T]
    mass = np.ones(len(paths))
    for t, (c, chain) in itertools.product(range(STEPS), enumerate(chains)):
        now, before = paths[:, t, c], paths[:, t - 1, c] if t else np.full(len(paths), -1)
        mass *= np.where(now < 0, 1, np.where(before < 0, chain.initial[now], chain.transition[before, now]))
        if c and not np.isnan(SERIES[t]):
            own = chain.emission
            density = (
                stats.norm.pdf(SERIES[t], own.means, own.variances**0.5)
                if c == 1
                else stats.poisson.pmf(SERIES[t], own.rates)
            )
            mass *= np.where(paths[:, t, 0] == c - 1, density[now], 1)
    return paths, mass


@jax.jit
def inferred(model):
    return ji.smooth(model, SERIES), ji.decode(model, SERIES), jax.grad(ji.log_likelihood)(model, SERIES)


def listed(switched):
    return [switched.switch, *switched.models]


@both_forms
@pytest.mark.parametrize("zeros", [False, True])
def test_inference_and_gradients_agree_with_enumeration(restart, zeros):
    model = drawn(0, restart, zeros)
    (paths, mass), (smoothed, best, slopes) = enumerated(model), inferred(model)
    assert_allclose(smoothed.log_likelihood, np.log(mass.sum()), rtol=1e-12)
    for c, size in enumerate((3, *SIZES)):
        is_in = paths[:, :, c, None] == np.arange(size)
        probs = np.einsum("p,ptk->tk", mass / mass.sum(), is_in)
        counts = np.einsum("p,pti,ptj->ij", mass / mass.sum(), is_in[:, :-1], is_in[:, 1:])
        assert_allclose(listed(smoothed.probs)[c][:STEPS], probs, atol=1e-12)
        assert_allclose(listed(smoothed.transition_counts)[c], counts, atol=1e-12)
    assert_allclose(best.log_probability, np.log(mass.max()), rtol=1e-12)
    assert (np.stack(listed(best.states), 1)[:STEPS] == paths[mass.argmax()]).all()

    # The direction moves the zeros too.
    rng = np.random.default_rng(1)
    direction = jax.tree.map(lambda leaf: rng.random(leaf.shape), model)
    up, down = (
        np.log(enumerated(jax.tree.map(lambda a, b, h=h: a + h * b, model, direction))[1].sum())
        for h in (1e-6, -1e-6)
    )
    along = sum(jax.tree.leaves(jax.tree.map(np.vdot, slopes, direction)))
    assert_allclose(along, (up - down) / 2e-6, rtol=1e-6)


@both_forms
def test_em_never_falls_and_recovers_simulated_parameters(restart):
    def build(stay, low, high, rate):
        left = ji.HMM([0.9, 0.1], [[stay, 1 - stay], [0.3, 0.7]], Poisson([low, high]))
        right = ji.HMM([1.0], [[1.0]], Poisson([rate]))
        return ji.SwitchingHMM([0.5, 0.5], [[stay, 1 - stay], [0.2, 0.8]], [left, right], restart)

    truth = build(0.9, 1.0, 30.0, 10.0)
    counts = ji.sample(jax.random.key(0), truth, 4000).observations
    fit = ji.fit(build(0.6, 3.0, 20.0, 8.0), counts, method=ji.EM(40, 0, accelerate=False))
    # The driver would refuse a step that falls, and repeat the value before it.
    assert (np.diff(fit.history[:9]) > 0).all()
    assert fit.log_likelihood > fit.history[0] + 1000
    assert_allclose(fit.model.transition, truth.transition, atol=0.03)
    assert_allclose(fit.model.models[0].transition, truth.models[0].transition, atol=0.04)
    for found, true in zip(fit.model.models, truth.models, strict=True):
        assert_allclose(found.emission.rates, true.emission.rates, rtol=0.05)
    if restart:
        assert_allclose(fit.model.models[0].initial, [0.9, 0.1], atol=0.05)


def test_a_start_finds_each_models_stretches_and_the_order_within_episodes():
    free = ji.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], Normal([0.0, 3], [1.0, 1]))
    ordered = ji.HMM([1.0, 0], [[0.8, 0.2], [0, 1]], Normal([12.0, 8], [1.0, 1]))
    model = ji.SwitchingHMM([0.5, 0.5], [[0.95, 0.05], [0.05, 0.95]], [free, ordered], restart=True)
    means = np.tile(np.repeat([0, 3, 0, 12, 8], [8, 6, 8, 10, 10]), 8)
    series = means + np.random.default_rng(0).normal(size=len(means))
    for seed in range(4):
        start = ji.initialize(model, series, key=jax.random.key(seed))
        low, high = (own.emission.means for own in start.models)
        assert low.max() < high[1] < high[0] - 2


def test_an_invalid_model_is_named():
    model = drawn(0, True)
    negative = ji.HMM(np.ones(1), np.ones((1, 1)), Poisson(-np.ones(1)))
    smoothed, best, slopes = inferred(
        ji.SwitchingHMM(model.initial, model.transition, [*model.models[:2], negative], True)
    )
    assert smoothed.status == ji.Status.INVALID_EMISSION
    assert (best.states.switch == -1).all()
    assert not jnp.any(slopes.transition)


def test_wrong_shapes_and_too_many_states_are_refused():
    one, ten = (ji.HMM(np.eye(k)[0], np.eye(k), Poisson(np.ones(k))) for k in (1, 10))
    five = partial(ji.SwitchingHMM, np.eye(5)[0], np.eye(5))
    for models, message in [
        ([ten] * 5, "500,000 joint states.*restart=True"),
        ([one] * 4, "there are 4 models"),
        (one, "not a list"),
        ([one] * 4 + [five([one] * 5)], r"models\[4\] is of type SwitchingHMM"),
        ([one] * 4 + [ji.HMM([1], [[1]], Poisson([1, 2]))], r"in models\[4\], emission.rates has shape"),
        ([one] * 4 + [ji.HMM([1], [[1]], Poisson([[1, 2]]))], "values a step"),
    ]:
        with pytest.raises(ValueError, match=message):
            ji.filter(five(models), SERIES)
