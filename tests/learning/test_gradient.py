"""Fitting by gradient, standard errors and derivatives, against published tables and closed forms."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import jaxinf as ji
from jaxinf import engines
from jaxinf.learning.constraints import constrained
from jaxinf.learning.coordinates import Coordinates
from jaxinf.learning.patterns import Kind, Pattern, Patterns
from jaxinf.learning.transforms import Positive, StationaryAR
from tests.learning.toy import ENGINE, Independent

NILE = np.asarray(ji.datasets.nile().values, float)
STEPS = 60
SAMPLE = (
    np.random.default_rng(0).normal(size=(STEPS, 3)) @ np.array([[1, 0.5, 0], [0, 2, -1], [0, 0, 0.3]]) + 4
)
MEAN, COV = SAMPLE.mean(0), np.cov(SAMPLE.T, bias=True)


@pytest.fixture(autouse=True)
def _toy_engine(monkeypatch):
    monkeypatch.setitem(engines.ENGINES, Independent, ENGINE)


def fit_level(series, level, noise):
    start = ji.LinearGaussianSSM(ji.Diffuse(), ji.LinearGaussian(1.0, level), ji.LinearGaussian(1.0, noise))
    return ji.fit(start, series, free=["transition.cov", "emission.cov"], method=ji.Gradient())


def test_nile_from_any_start_in_any_units(dtype):
    starts = [(1.0, 1.0, 1.0), (1e-12, 1e4, 1.0), (1e4, 1e-20, 1.0), (1e12, 1e12, 1.0), (1.0, 1.0, 1e-6)]
    for level, noise, unit in [*starts, (1.0, 1.0, 1e5)]:
        fit = fit_level(NILE * unit, level, noise)
        assert fit.success and fit.iterations < 100 and fit.model.emission.cov.dtype == dtype
        found = np.array([fit.model.emission.cov, fit.model.transition.cov], float) / unit**2
        assert_allclose(found, [15098.5, 1469.2], atol=0.1)
        assert_allclose(fit.log_likelihood + 99 * np.log(unit), -632.5456, atol=1e-3)
        assert np.diff(fit.history).min() >= -1e4 * np.finfo(dtype).eps and fit.history[-1] == fit.objective
    assert_allclose([fit.aic, fit.bic], np.array([4, 2 * np.log(100)]) - 2 * fit.log_likelihood, rtol=1e-6)


def test_a_variance_of_zero_converges_and_an_unbounded_likelihood_fails(dtype):
    series = np.diff(np.random.default_rng(1).normal(size=101))
    fit = fit_level(series, 1.0, 1.0)
    assert fit.success and fit.iterations < 40 and fit.model.transition.cov < 1e-10
    assert_allclose(fit.model.emission.cov, series.var(ddof=1), rtol=1e-5)
    assert fit_level(NILE, 0.0, 1.0).model.transition.cov == 0
    assert fit_level(np.ones(100), 1.0, 1.0).status == ji.Status.NO_ASCENT


def test_fedfunds_also_from_a_saddle_and_a_plateau(x64, shared_data):
    rate = np.genfromtxt(shared_data / "series" / "fedfunds.csv", delimiter=",", names=True)["rate"]
    for stay, means in (0.8, [3.0, 8.0]), (0.5, [0.0, 0.0]), (1 - 1e-12, [3.0, 8.0]):
        emission = ji.emissions.Normal(means, variances=[9.0, 9.0])
        start = ji.HMM(ji.Stationary(), [[stay, 1 - stay], [1 - stay, stay]], emission)
        fit = ji.fit(start, rate, tied={"emission.variances": "states"}, method=ji.Gradient())
        order = np.argsort(fit.model.emission.means)
        assert fit.success and fit.free_parameters == 5
        assert_allclose(fit.log_likelihood, -508.63592, atol=1e-5)
        assert_allclose(fit.model.emission.means[order], [3.70877, 9.556793], atol=1e-5)
        assert_allclose(fit.model.transition[order, order[0]], [0.9820939, 0.0503587], atol=1e-6)
        assert_allclose(fit.model.emission.variances**0.5, 2.107562, atol=1e-6)


def test_the_map_is_that_of_em_and_keeps_structural_zeros(x64):
    transition = [[0.8, 0.2, 0.0], [0.1, 0.8, 0.1], [0.1, 0.1, 0.8]]
    start = ji.HMM([0.5, 0.3, 0.2], transition, ji.emissions.Poisson([10.0, 20.0, 30.0]))
    prior = {"transition": ji.priors.Dirichlet(2.0), "emission.rates": ji.priors.Gamma(3.0, 0.2)}
    counts = ji.datasets.earthquakes().values
    ours, em = (ji.fit(start, counts, prior=prior, method=method) for method in (ji.Gradient(), ji.EM()))
    assert ours.success and ours.model.transition[0, 2] == 0
    chex.assert_trees_all_close(ours.model, em.model, atol=1e-4)
    assert_allclose([ours.objective, ours.log_likelihood], [em.objective, em.log_likelihood], atol=1e-4)


def test_coordinates_keep_every_constraint(x64):
    cov = np.array([[4.0, 1.0, 0.0], [1.0, 2.0, 0.0], [0.0, 0.0, 3.0]])
    rows = np.array([[0.2, 0.3, 0.5, 0.0]] * 2)
    start = {"blocks": np.stack([cov, cov]), "equal": np.array([[2.0, 1.0], [1.0, 2.0]]), "rows": rows}
    start |= {"chances": np.array([0.0, 0.3, 1.0]), "silent": np.diag([1.0, 0.0, 2.0])}
    kinds = {"rows": Kind.SIMPLEX, "chances": Kind.PROBABILITY}
    free = Patterns(
        {name: Pattern.free(kinds.get(name, Kind.COVARIANCE), a.shape) for name, a in start.items()}
    )
    fixed = {"blocks": (cov == 0)[None], "rows": np.array([[True, False, False, False]])}
    patterns = constrained(
        free, fixed, None, {"blocks": "states", "rows": "states", "equal": 1 - np.eye(2, dtype=int)}
    )

    @jax.jit
    def there_and_away(start):
        coordinates = Coordinates(patterns, start)
        point = coordinates.point(start)
        free = coordinates.free(point)
        return (
            coordinates.model(point),
            coordinates.model(coordinates.moved(point, jnp.where(free, 0.4, 0))),
            free,
        )

    same, moved, free = jax.device_get(there_and_away(start))
    chex.assert_trees_all_close(same, start, atol=1e-14)
    assert np.sum(free) == 11
    for name, value in start.items():
        kept = (value == 0) | ~patterns[name].learnt
        if name == "silent":
            kept[0, 2] = kept[2, 0] = False
        kept |= (value == 1) & (name == "chances")
        assert ((moved[name] == value) == kept).all(), name
    assert (moved["blocks"][0] == moved["blocks"][1]).all() and (moved["rows"][0] == moved["rows"][1]).all()
    assert moved["equal"][0, 0] == moved["equal"][1, 1]
    assert_allclose(moved["rows"].sum(1), 1)


def test_stationary_coefficients_are_those_with_roots_inside_the_circle(x64):
    coefficients = np.random.default_rng(0).uniform(-1.5, 1.5, (200, 3))
    learnt = jax.jit(StationaryAR.learnt)(coefficients)
    inside = np.array([abs(np.roots([1, *-row])).max() < 1 for row in coefficients])
    assert inside.any() and (StationaryAR.is_valid(learnt) == inside).all()
    assert_allclose(jax.jit(StationaryAR.natural)(learnt)[inside], coefficients[inside])


def test_means_and_covariances_with_their_standard_errors_in_any_units_in_float32():
    for units, offset in ([1.0, 1.0, 1.0], 0), ([1e-4, 1.0, 1e4], 0), ([1.0, 1.0, 1.0], 30):
        start = Independent(np.zeros(3), np.eye(3))
        fit, scale = ji.fit(start, SAMPLE * units + offset, uncertainty=True), np.outer(units, units)
        errors, variances = fit.uncertainty.standard_errors, np.diag(COV)
        assert fit.success and fit.uncertainty.rank == fit.free_parameters == 9
        assert_allclose((fit.model.mean - offset) / np.array(units), MEAN, atol=2e-4)
        assert_allclose(fit.model.cov / scale, COV, atol=5e-4)
        assert_allclose(errors.mean / np.array(units), np.sqrt(variances / STEPS), rtol=1e-3)
        assert_allclose(
            errors.cov / scale, np.sqrt((COV**2 + np.outer(variances, variances)) / STEPS), rtol=1e-3
        )
    assert fit.uncertainty.names[2:5] == ("mean[2]", "cov[0, 0]", "cov[0, 1]")
    assert_allclose(fit.uncertainty.cov[:3, :3], COV / STEPS, atol=1e-4)
    # From much further away the covariance can pass through matrices that float32 takes for singular.
    for offset in 1e3, 3e3, 1e4, 3e4:
        far = ji.fit(start, SAMPLE + offset, uncertainty=True)
        assert far.success == (far.log_likelihood > fit.log_likelihood - 0.1), offset
        assert far.success or np.isnan(far.uncertainty.standard_errors.mean).all()


def awkward(p):
    """Only a·b matters, `extra` can only do harm, and the first variance is NaN over half of the line."""
    variances = jnp.stack([p["plain"] ** 1.5, 100 + p["extra"], p["known"]])
    return Independent(jnp.stack([p["a"] * p["b"], *p["means"]]), jnp.diag(variances))


AWKWARD = {
    "a": 1,
    "b": 2.0,
    "extra": Positive(1.0),
    "known": Positive(1.0),
    "means": [0, 0],
    "plain": 50.0,
    "unused": 1.0,
}


def test_standard_errors_of_what_is_fixed_undetermined_or_on_a_boundary(x64):
    fit = ji.fit(ji.Parameterized(awkward, AWKWARD), SAMPLE, fixed="known", uncertainty=True)
    errors, names = fit.uncertainty.standard_errors, fit.uncertainty.names
    assert fit.success and fit.uncertainty.rank == 4 and fit.parameters["known"] == 1
    assert_allclose([fit.model.mean[0], fit.model.cov[0, 0]], [MEAN[0], COV[0, 0]], rtol=1e-4)
    assert_allclose(
        [errors[name] for name in ("a", "b", "unused", "known", "extra")], [np.inf] * 3 + [0, np.nan]
    )
    assert_allclose(errors["means"], np.sqrt(np.array([100, 1]) / STEPS), rtol=1e-4)
    assert_allclose(errors["plain"], np.sqrt(2 / STEPS) * fit.parameters["plain"] / 1.5, rtol=1e-3)
    assert fit.uncertainty.cov[names.index("a"), names.index("b")] == -np.inf


def plain(p):
    return Independent(p["mean"], jnp.diag(p["variances"]))


def plain_start(variance=1.0):
    return ji.Parameterized(plain, {"mean": np.zeros(3), "variances": Positive(variance * np.ones(3))})


def test_derivatives_match_differences_and_a_failed_member_has_none(x64):
    def answers(knobs, series):
        tilt, known, strength, power = knobs
        start = {"mean": jnp.zeros(3), "variances": Positive(jnp.stack([1.0, known, 1.0]))}
        fit = ji.fit(
            ji.Parameterized(lambda p: Independent(p["mean"], jnp.diag(p["variances"] ** power)), start),
            series + tilt * SAMPLE[::-1] ** 2,
            fixed={"variances": np.array([False, True, False])},
            prior={"mean": ji.priors.Normal(0.0, strength), "variances": ji.priors.InverseWishart(3.0, 1.0)},
            method=ji.Gradient(tolerance=0.0),
        )
        parts = fit.parameters, fit.model, fit.log_likelihood, fit.objective
        values = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(parts)])
        return values, (values, fit.status, fit.iterations)

    knobs, steps = np.array([0.1, 2.0, 0.7, 1.3]), 1e-4 * np.eye(4)
    batch = np.concatenate([[knobs], knobs + steps, knobs - steps, [knobs * [1, -1, 1, 1]]])
    slopes, (values, status, iterations) = jax.jit(jax.vmap(jax.jacrev(answers, has_aux=True), (0, None)))(
        batch, SAMPLE
    )
    assert (status[:-1] == 0).all() and status[-1] == ji.Status.INVALID_PARAMETERS and iterations[-1] == 0
    assert_allclose(slopes[0], (values[1:5] - values[5:9]).T / 2e-4, rtol=1e-4, atol=1e-4)
    assert (slopes[-1] == 0).all()


def test_variational_bayes_refuses_a_derivative():
    start = ji.HMM([1.0], [[1.0]], ji.emissions.Poisson([1.0]))

    def bound(rate):
        prior = {"emission.rates": ji.priors.Gamma(2.0, rate)}
        return ji.fit(start, [1, 2], prior=prior, method=ji.VariationalBayes()).objective

    with pytest.raises(ValueError, match="VariationalBayes has no derivative"):
        jax.eval_shape(jax.grad(bound), 1.0)


def test_lbfgs_finishes_for_an_optimiser_that_stalls():
    fit = ji.fit(plain_start(), SAMPLE, method=ji.Gradient(optax.set_to_zero()))
    assert fit.success
    assert_allclose(fit.parameters["mean"], MEAN, rtol=1e-3)
    assert_allclose(fit.parameters["variances"], np.diag(COV), rtol=1e-2)


def test_an_optax_optimiser_converges_from_far_with_steps_that_are_too_long():
    fit = ji.fit(plain_start(1e-6), SAMPLE * 100, method=ji.Gradient(optax.sgd(30.0, momentum=0.5)))
    assert fit.success
    assert_allclose(fit.parameters["mean"], 100 * MEAN, rtol=1e-3)
    assert_allclose(fit.parameters["variances"], 1e4 * np.diag(COV), rtol=1e-2)


def test_minibatches_reach_the_maximum_of_all_the_data(x64):
    # Seven batches do not divide the sequences, of which one is long enough for a group of its own.
    rng = np.random.default_rng(0)
    series = [rng.normal(size=(length, 3)) + 3 * (length < 5) for length in [300, *rng.integers(2, 9, 44)]]
    data, whole = ji.Sequences(series), np.concatenate(series)
    fit = ji.fit(plain_start(), data, method=ji.Gradient(batch_size=7), key=jax.random.key(0))
    best = -len(whole) / 2 * (np.log(2 * np.pi * whole.var(0)) + 1).sum()
    assert len(data.groups) == 2 and fit.success and best - 0.05 < fit.log_likelihood <= best
    mean, variances = jax.device_get((fit.parameters["mean"], fit.parameters["variances"]))
    assert_allclose(fit.log_likelihood, norm.logpdf(whole, mean, variances**0.5).sum())


def test_more_parameters_than_are_probed_one_by_one(x64):
    units = 10 ** np.random.default_rng(0).uniform(-3, 3, SAMPLE.shape)

    def build(p):
        return Independent(jnp.cumsum(p / units, 1), COV)

    fit = ji.fit(ji.Parameterized(build, np.zeros_like(SAMPLE)), SAMPLE)
    assert fit.success and fit.iterations < 600
    assert_allclose(fit.model.mean, SAMPLE, atol=1e-3)


def test_restarts_leave_a_lesser_maximum_and_a_repeated_call_is_not_traced(x64, capsys):
    traces = []

    def build(p):
        traces.append(None)
        return Independent(jnp.stack([4 * p**2, 4 + p - 1, 4.0]), jnp.eye(3))

    fits = [
        ji.fit(ji.Parameterized(build, start), SAMPLE, restarts=12, key=jax.random.key(0), progress=True)
        for start in (-0.9, -0.8)
    ]
    jax.effects_barrier()
    assert len(traces) == 1 and all(fit.parameters > 0.9 for fit in fits)
    assert "objective" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("parameters", "options", "message"),
    [
        (
            {"cov": ji.transforms.Covariance(np.ones(3))},
            {},
            r"parameters\['cov'\] is a Covariance of shape \(3,\)",
        ),
        (
            {"ar": StationaryAR([0.1, 0.1])},
            {"fixed": {"ar": [True, False]}},
            "cannot be fixed or tied singly",
        ),
        (None, {"fixed": "noise"}, "fixed names 'noise', but the parameters to learn are mean, variances"),
        (None, {"prior": {"mean": ji.priors.Gamma(1.0, 1.0)}}, "is a Gamma, but this parameter takes Normal"),
        (None, {"method": ji.EM()}, "no EM step"),
        (None, {"method": ji.Gradient("adam")}, "expected an optax optimiser"),
        (None, {"method": ji.Gradient(batch_size=2)}, "batch_size needs a key"),
        (
            {"mean": np.zeros(3), "variances": Positive([1, -1, 1])},
            {},
            r"\['variances'\] is negative.*index \[1\]",
        ),
    ],
)
def test_bad_arguments_are_named(parameters, options, message):
    with pytest.raises(ValueError, match=message):
        ji.fit(ji.Parameterized(plain, parameters or plain_start().parameters), SAMPLE, **options)
