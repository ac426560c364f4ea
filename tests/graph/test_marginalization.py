"""`marginalize` and `null_space`, against dense algebra and finite differences."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import least_squares

import jaxinf as ji
from jaxinf.graph import Factor, Graph, MarginalPrior, marginalize, null_space
from jaxinf.lie import SE2
from tests.graph.scenes import graph_of, numbers, whitened, world

pytestmark = pytest.mark.usefixtures("x64")


def affine(*arguments):
    *variables, (matrix, target) = arguments
    return matrix @ jnp.concatenate([jnp.ravel(own) for own in variables]) - target


def random_factors(rng, variables, width, rows=2, **options):
    count = len(variables[0][1])
    data = rng.normal(size=(count, rows, width)), rng.normal(size=(count, rows))
    return Factor(affine, variables, data, **options)


def dense(graph, values):
    """[J r] of `affine` factors and of priors on arrays, and the columns of each variable."""
    flat = np.concatenate([np.ravel(values[kind]) for kind in sorted(values)])
    columns, start, rows = {}, 0, [np.zeros((0, len(flat) + 1))]
    for kind in sorted(values):
        shape = np.shape(values[kind])
        columns[kind] = start + np.arange(np.prod(shape)).reshape(shape[0], np.prod(shape[1:], dtype=int))
        start += columns[kind].size
    for factor in graph.factors.values():
        for n in range(factor.size):
            if isinstance(factor, MarginalPrior):
                places = [i for kind, own in factor.variables.items() for i in columns[kind][own[n]].ravel()]
                points = [x for kind in factor.variables for x in np.asarray(factor.points[kind])[n].ravel()]
                matrix = np.asarray(factor.root)[n]
                residual = matrix @ (flat[places] - points) + np.asarray(factor.offset)[n]
            elif factor.mask is None or factor.mask[n]:
                pairs = zip(factor.kinds, factor.indices, strict=True)
                places = [i for kind, own in pairs for i in columns[kind][own[n]]]
                root = 1 if factor.weights is None else np.sqrt(factor.weights[n])
                matrix, residual = (
                    root * factor.data[0][n],
                    root * (factor.data[0][n] @ flat[places] - factor.data[1][n]),
                )
            else:
                continue
            rows.append(np.column_stack([matrix @ (np.c_[places] == np.arange(len(flat))), residual]))
    return np.concatenate(rows), columns


def assert_schur_complement(graph, values, chosen, rest, left):
    """The products of [J r] hold the information matrix, the gradient and twice the cost."""
    rows, columns = dense(graph, values)
    gone = np.concatenate([columns[kind][own].ravel() for kind, own in chosen.items()])
    fixed = [i for kind, own in graph.fixed.items() for i in columns[kind][own].ravel()]
    removed, kept = rows[:, np.setdiff1d(gone, fixed)], np.delete(rows, gone, axis=1)
    projected = kept - removed @ np.linalg.lstsq(removed, kept, rcond=1e-10)[0]
    found = dense(rest, left)[0]
    assert_allclose(found.T @ found, projected.T @ projected, rtol=1e-9, atol=1e-9)


@pytest.fixture(scope="module")
def linear():
    """A chain of vectors with scalars beside it, and what two marginalisations leave of it."""
    rng = np.random.default_rng(0)
    first, second = [0, 1, 2, 3, 4, 5, 6, 7, 8, 2, 1, 4], [1, 2, 3, 4, 5, 6, 7, 8, -1, 2, 7, 9]
    links = random_factors(
        rng, [("x", first), ("x", second)], 4, weights=rng.uniform(0.5, 2, (12, 1)), mask=np.arange(12) != 11
    )
    links.data[1][11] = np.nan
    sights = random_factors(rng, [("x", [1, 2, 3, 6, 7, 8, 9, 5, 6]), ("y", [0, 1, 1, 1, 2, 2, 0, 3, 3])], 3)
    graph = Graph({"links": links, "sights": sights}, fixed={"x": [0, -5]})
    values = {"x": rng.normal(size=(10, 2)), "y": rng.normal(size=4)}
    steps = {"x": [0, 1, 2, 4, -8]}, {"x": [0], "y": [3]}
    with jax.enable_x64(True):
        once = marginalize(graph, values, steps[0])
        moved = (
            once[0],
            {
                kind: own + (np.arange(len(own)) != 1).reshape(-1, *[1] * (own.ndim - 1))
                for kind, own in once[1].items()
            },
        )
        return (graph, values), once, moved, marginalize(*moved, steps[1]), steps


def test_the_priors_are_the_schur_complement(linear):
    whole, once, moved, twice, steps = linear
    assert_schur_complement(*whole, steps[0], *once)
    assert_schur_complement(*moved, steps[1], *twice)


def test_ids_and_fixed_variables_follow_the_renumbering(linear):
    (_, values), (once, left), _, (twice, _), _ = linear
    assert once.ids["x"].tolist() == [3, 5, 6, 7, 8, 9] and once.fixed["x"].tolist() == [1]
    assert twice.ids["x"].tolist() == [5, 6, 7, 8, 9] and twice.fixed["x"].tolist() == [0]
    assert twice.ids["y"].tolist() == [0, 1, 2]
    assert_allclose(left["x"], values["x"][once.ids["x"]])


def batch_solution(graph, values):
    rows, columns = dense(graph, values)
    free = np.delete(np.arange(rows.shape[1] - 1), columns["x"][graph.fixed["x"]].ravel())
    step, covariance = np.zeros(rows.shape[1] - 1), np.zeros((rows.shape[1] - 1,) * 2)
    step[free], [squares], *_ = np.linalg.lstsq(rows[:, free], -rows[:, -1])
    covariance[np.ix_(free, free)] = np.linalg.inv(rows[:, free].T @ rows[:, free])
    x = {kind: own + step[columns[kind]].reshape(own.shape) for kind, own in values.items()}
    return x, squares / 2, covariance, columns


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"linear_solver": ji.graph.Schur("y")},
        {"linear_solver": ji.Dense(), "method": ji.Dogleg()},
    ],
)
def test_a_linear_graph_keeps_its_solution_and_cost(linear, options):
    whole, _, _, (graph, values), _ = linear
    x, cost, *_ = batch_solution(*whole)
    solution = ji.solve(graph, values, tolerance=1e-12, **options).raise_if_failed()
    for kind, own in solution.x.items():
        assert_allclose(own, x[kind][graph.ids[kind]], atol=1e-9)
    assert_allclose(solution.cost, cost, rtol=1e-9)


def test_a_linear_graph_keeps_its_covariance_and_reports_errors(linear):
    whole, _, _, (graph, values), _ = linear
    *_, covariance, columns = batch_solution(*whole)
    places = np.concatenate([columns[kind][own].ravel() for kind, own in graph.ids.items()])
    found = ji.graph.covariance(graph, values, {"x": range(5), "y": range(3)})
    assert_allclose(found, covariance[np.ix_(places, places)], atol=1e-9)
    squares = sum(np.sum(np.square(own)) for own in graph.errors(values).values())
    assert_allclose(squares, np.sum(dense(graph, values)[0][:, -1] ** 2), rtol=1e-12)


def test_parts_stay_apart_and_may_be_rank_deficient():
    # Each removed vector has one row with either neighbour, the last has a single row, and two have no
    # neighbour at all.
    rng = np.random.default_rng(1)
    sights = random_factors(rng, [("x", [0, 0, 1, 1, 2, 2, 3]), ("y", [0, 1, 1, 2, 2, 3, 3])], 4, rows=1)
    sights.data[0][1:6:2, :, :3] = 2 * sights.data[0][0:6:2, :, :3]
    graph = Graph([sights, random_factors(rng, [("x", [4, 4]), ("x", [5, 5])], 6, rows=4)])
    values, chosen = {"x": rng.normal(size=(6, 3)), "y": rng.normal(size=4)}, {"x": range(6)}
    rest, left = marginalize(graph, values, chosen)
    assert_schur_complement(graph, values, chosen, rest, left)
    assert left["x"].shape == (0, 3) and rest.factors[0].size == 0
    assert rest.factors[-1].variables["y"].tolist() == [[0, 1], [1, 2], [2, 3], [3, 3]]
    assert_allclose(rest.cost(left), np.sum(dense(rest, left)[0][:, -1] ** 2) / 2, rtol=1e-12)
    assert null_space(rest, left).dimension == 1


def grid(side, rng):
    places = np.arange(side**2).reshape(side, side)
    first, second = (
        np.r_[places[:-1].ravel(), places[:, :-1].ravel()],
        np.r_[places[1:].ravel(), places[:, 1:].ravel()],
    )
    return random_factors(rng, [("x", first), ("x", second)], 6, rows=3), {"x": rng.normal(size=(side**2, 3))}


def test_a_large_part_is_eliminated_front_by_front():
    links, values = grid(17, np.random.default_rng(2))
    graph, chosen = Graph([links], fixed={"x": [20]}), {"x": range(270)}
    assert_schur_complement(graph, values, chosen, *marginalize(graph, values, chosen))


def test_a_prior_that_cannot_fit_is_refused():
    spokes = ji.graph.between("x", 0, np.arange(1, 20_000), np.zeros(19_999))
    with pytest.raises(ValueError, match="20,000 coordinates in a dense matrix"):
        marginalize(Graph([spokes]), {"x": np.zeros(20_000)}, {"x": [0]})


def test_a_loss_enters_by_its_weights_and_keeps_its_cost():
    measured, scales = np.array([0.3, 9.0, -0.5, 1.0]), [1.0, 2.0, 3.0, 4.0]
    links = ji.graph.between("x", [0, 0, 0, 1], [1, 1, 1, 2], measured, loss=ji.Cauchy(scales))
    rest, left = marginalize(Graph([links]), {"x": [0.0, 0.0, 0.0]}, {"x": [0]})
    weights = 1 / (1 + (measured / scales) ** 2)
    cost, pull = np.sum(-np.square(scales) * np.log(weights)) / 2, weights[:3] @ measured[:3]
    assert_allclose(rest.cost(left), cost - pull**2 / weights[:3].sum() / 2, rtol=1e-12)


def seen_from(pose, point):
    cos, sin, (x, y) = jnp.cos(pose[2]), jnp.sin(pose[2]), point - pose[:2]
    return jnp.array([cos * x + sin * y, cos * y - sin * x])


@pytest.mark.parametrize(("first_estimates", "dimension"), [(True, 3), (False, 2)])
def test_planar_slam_keeps_its_gauge_only_with_first_estimates(first_estimates, dimension):
    rng = np.random.default_rng(3)
    graph = Graph([Factor(seen_from, [("poses", np.arange(12) // 3), ("points", np.arange(12) % 4)])])
    values = {"poses": rng.normal(size=(4, 3)), "points": rng.normal(size=(4, 2))}
    for _ in range(2):
        graph, values = marginalize(graph, values, {"poses": [0]}, first_estimates=first_estimates)
        values = {kind: own + 0.05 * rng.normal(size=own.shape) for kind, own in values.items()}
    free = null_space(graph, values)
    assert free.dimension == dimension and free.singular_values[dimension] > 1e-5


def test_a_nonlinear_optimum_stays_one():
    data, start = world()
    held = start["poses"].parameters[:1]

    def unpacked(x):
        return jnp.concatenate([held, x[:21].reshape(7, 3)]), x[21:].reshape(-1, 2)

    residuals = jax.jit(lambda x: jnp.concatenate([own.ravel() for own in whitened(data, *unpacked(x))]))
    whole = least_squares(residuals, numbers(start)[3:], "3-point", ftol=None, xtol=1e-14, gtol=1e-14)
    poses, points = unpacked(whole.x)
    rest, left = marginalize(
        graph_of(data), {"poses": SE2(poses), "points": points}, {"poses": [1, 2], "points": [0]}
    )
    nearby = {"poses": left["poses"], "points": left["points"] + 0.1}
    solution = ji.solve(rest, nearby, tolerance=1e-12).raise_if_failed()
    assert_allclose(solution.cost, whole.cost, rtol=1e-9)
    assert_allclose(solution.x["points"], points[1:], atol=1e-7)
    assert_allclose(solution.x["poses"].parameters[:, :2], poses[rest.ids["poses"], :2], atol=1e-7)


@ji.record
class Positive(ji.Manifold):
    value: jax.Array
    tangent_size = 1

    def retract(self, step):
        return Positive(self.value * jnp.exp(step))


def product(a, b, measured):
    return a.value * jnp.sqrt(b.value) - measured


def test_derivatives_through_priors_and_a_solve():
    @jax.jit
    @jax.value_and_grad
    def result(p):
        factors = Factor(
            product, [("x", [0, 1, 1, 1, 2]), ("x", [1, 2, 2, 3, 3])], p[:5], loss=ji.Cauchy(p[5])
        )
        graph, values = marginalize(
            Graph({"old": factors}, fixed={"x": [0]}), {"x": Positive(p[6:, None])}, {"x": [0, 1]}
        )
        # It moves the solution far from the first estimates, where the cost rises along the steps.
        new = Factor(product, [("x", [1]), ("x", [0])], 3 * p[:1])
        solution = ji.solve(Graph({**graph.factors, "new": new}), values, tolerance=1e-14)
        return jnp.sum(solution.x["x"].value ** 2) + solution.cost

    p, steps = np.array([1.1, 1.2, 0.8, 1.3, 1.0, 2.0, 1.0, 1.1, 0.9, 1.2]), 1e-4 * np.eye(10)
    differences = [(result(p + step)[0] - result(p - step)[0]) / 2e-4 for step in steps]
    assert_allclose(result(p)[1], differences, rtol=1e-5, atol=1e-6)


def squared(z, target):
    return jnp.array([z[0] ** 2 - z[1] ** 2, 2 * z[0] * z[1]]) - target


def test_a_solve_converges_far_from_its_first_estimates():
    # The Jacobian of a complex square turns and grows with z, so plain steps circle and overshoot.
    prior = MarginalPrior({"x": [[0]]}, {"x": np.eye(1, 2)[None]}, np.eye(3, 2)[None] / 10, np.zeros((1, 3)))

    def solved(target, spread):
        pair = Factor(squared, [("x", [0, 0])], jnp.stack([target + spread, target - spread]))
        return ji.solve(Graph([prior, pair]), {"x": np.eye(1, 2)})

    targets = np.array([2, 2, 2, 4, 4]) ** 2 * np.exp(2j * np.array([0.6, 0.6, 0.9, 0.9, 0.9]))
    found = jax.jit(jax.vmap(solved))(np.c_[targets.real, targets.imag], np.array([0.0, 30, 30, 0, 30]))
    # The gradient by the first estimates is 4 (z² − target) + (z − 1) / 100.
    expected = [max(np.roots([4, 0.01, -4 * target - 0.01]), key=np.real) for target in targets]
    assert found.success.all()
    assert_allclose(np.asarray(found.x["x"])[:, 0] @ [1, 1j], expected, rtol=1e-6)


def test_information_passes_a_stiff_link_or_fails():
    def information(deviation, dtype):
        # It has come as far as a prior on x[0].
        numbers = np.zeros((1, 1), dtype), np.eye(2, 1, dtype=dtype)[None], np.zeros((1, 2), dtype)
        prior = MarginalPrior({"x": [[0]]}, {"x": numbers[0]}, *numbers[1:], is_anchored=True)
        link = ji.graph.between("x", [0], [1], np.ones(1, dtype), weights=ji.StandardDeviation(deviation))
        rest, _ = marginalize(Graph([prior, link]), {"x": np.arange(2, dtype=dtype)}, {"x": [0]})
        return jnp.sum(rest.factors[-1].root ** 2)

    with jax.enable_x64(False):
        passed = information(1e-7, np.float32)
        traced = jax.vmap(lambda deviation: information(deviation, np.float32))(jnp.array([1e-3, 1e-7]))
    assert passed.dtype == np.float32
    assert_allclose([passed, *traced], [1, 1, np.nan], rtol=1e-5)
    with pytest.raises(ValueError, match="float64 would lose it"):
        information(1e-13, np.float64)


def test_a_failed_member_is_nan_with_derivative_zero(dtype):
    def information(weight):
        links = ji.graph.between("x", [0, 1], [1, 2], [1.0, 1.0], weights=weight)
        rest, _ = marginalize(Graph([links]), {"x": np.zeros(3, dtype)}, {"x": [1]})
        return jnp.sum(rest.factors[-1].root[0, :, 0] ** 2)

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(information)))(np.array([3, -1], dtype))
    assert_allclose(values, [1.5, np.nan], rtol=1e-5)
    assert_allclose(slopes, [0.5, 0], rtol=1e-5)


def test_the_null_space_of_a_large_graph():
    # Two chains, of which one is held, and three variables that nothing touches.
    first = np.r_[0:199, 200:399]
    weights = np.random.default_rng(4).uniform(0.1, 10, (398, 1))
    graph = Graph([ji.graph.between("x", first, first + 1, np.zeros(398), weights=weights)], fixed={"x": [7]})
    free = null_space(graph, {"x": np.zeros(403)}, directions=4)
    expected = np.zeros((403, 403))
    expected[200:400, 200:400], expected[400:, 400:] = 1 / 200, np.eye(3)
    basis = np.asarray(free.basis["x"])[:, :, 0]
    assert free.dimension == 4
    assert_allclose(basis.T @ basis, expected, atol=1e-9)


def test_a_prior_ties_its_variables_and_holds_them_if_it_is_anchored():
    prior = MarginalPrior({"x": [[0, 1]]}, {"x": np.zeros((1, 2))}, np.eye(3, 2)[None], np.zeros((1, 3)))
    with pytest.raises(ValueError, match=r"rest of the graph: x\[2\], which"):
        ji.solve(Graph([prior]), {"x": np.zeros(3)})
    with pytest.raises(ValueError, match=r"x\[0, 1\], a disconnected part"):
        ji.solve(Graph([prior], fixed={"x": [2]}), {"x": np.zeros(3)})
    with pytest.raises(ValueError, match=r"rest of the graph: x\[3\], which"):
        ji.solve(Graph([dataclasses.replace(prior, is_anchored=True)], fixed={"x": [2]}), {"x": np.zeros(4)})


def test_initialize_holds_the_variables_of_a_prior_and_files_refuse_it(tmp_path):
    known = np.array([[5.0, 0, 0]])
    prior = MarginalPrior({"poses": [[1]]}, {"poses": SE2(known[None])}, np.eye(4, 3)[None], np.zeros((1, 4)))
    graph = Graph({"old": prior, "new": ji.graph.between("poses", [0], [1], SE2([[1.0, 0, 0]]))})
    values = {"poses": SE2(np.vstack([np.zeros(3), known]))}
    assert_allclose(ji.graph.initialize(graph, values)["poses"].parameters, [[4, 0, 0], [5, 0, 0]], atol=1e-9)
    for write in ji.io.write_g2o, ji.io.write_bal:
        with pytest.raises(ValueError, match=r"factors\['old'\] is a prior from marginalize"):
            write(tmp_path / "graph", graph, values)


def test_bad_input_is_named(linear):
    (graph, values), (rest, left), *_, steps = linear
    for chosen, message in [
        ([0], "expected indices by kind"),
        ({"z": [0]}, "the kind 'z'"),
        ({"x": [10]}, "the index 10"),
        ({"x": range(10), "y": range(4)}, "at least one to stay"),
    ]:
        with pytest.raises(ValueError, match=message):
            marginalize(graph, values, chosen)
    with pytest.raises(ValueError, match="residual or Jacobian, is NaN"):
        marginalize(graph, values | {"y": np.full(4, np.nan)}, steps[0])
    priors = Graph({name: own for name, own in rest.factors.items() if isinstance(own, MarginalPrior)})
    with pytest.raises(ValueError, match="points of another type or shape"):
        priors.cost(left | {"x": np.zeros((6, 3))})
    for options in {"method": ji.Newton()}, {"method": ji.LevenbergMarquardt(geodesic=True)}:
        with pytest.raises(ValueError, match="first_estimates=False"):
            ji.solve(rest, left, **options)
