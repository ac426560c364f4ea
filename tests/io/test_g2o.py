import dataclasses
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

import jaxinf as ji
from jaxinf.io import FormatError, read_g2o, write_g2o
from tests.io.samples import PLANAR, SPATIAL, UNIT_6, assert_identical, host_cost, saved

# Poses, edges, and the start costs with the g2o error and the log error.
PUBLISHED = {
    "tinyGrid3D": (9, 11, 106.532185, 143.317874),
    "smallGrid3D": (125, 297, 57978.999, 83894.3334),
    "CSAIL": (1045, 1172),
    "intel": (1728, 2512, 275.867865, 276.997898),
    "kitti_05": (2761, 2826),
    "input_M3500_g2o": (3500, 5453, 1283333.83, 1317356.27),
    "city10000": (10000, 20687, 327081344, 359231216),
    "sphere2500": (2500, 4949, 1273905.45, 1305657.71),
    "parking-garage": (1661, 6275, 8360.00909, 8363.60195),
    "sphere_bignoise_vertex3": (2200, 8647, 88315609.9, 165629610),
}
PAIR = "VERTEX_SE2 0 0 0 0\nVERTEX_SE2 1 2 {} 0\nEDGE_SE2 0 1 1 0 0 {}\n"


def round_trip(folder, graph, values):
    write_g2o(folder / "out.g2o", graph, values)
    return read_g2o(folder / "out.g2o")


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_files_have_their_start_costs_and_survive_a_round_trip(shared_data, tmp_path, name):
    graph, values = read_g2o(shared_data / "g2o" / f"{name}.g2o")
    poses, edges, *costs = PUBLISHED[name]
    assert (len(values["poses"]), graph.factors["edges"].size) == (poses, edges)
    for error, cost in zip(("g2o", "log"), costs, strict=False):
        assert host_cost(graph, values, error) == pytest.approx(cost, rel=1e-8)
    assert_identical(round_trip(tmp_path, graph, values), (graph, values))


@pytest.mark.parametrize("name", ["intel", "parking-garage"])
def test_the_graph_computes_the_published_start_costs(shared_data, x64, name):
    for error, cost in zip(("g2o", "log"), PUBLISHED[name][2:], strict=True):
        graph, values = read_g2o(shared_data / "g2o" / f"{name}.g2o", error=error)
        assert float(graph.cost(values)) == pytest.approx(cost, rel=1e-8)


@pytest.mark.hard_case
def test_a_fix_line_or_a_comment_drops_no_edge(shared_data, tmp_path):
    first, rest = (shared_data / "g2o" / "intel.g2o").read_text().split("\n", 1)
    for text in f"{first}\nFIX 0\n{rest}", f"# a comment\n{first}\n{rest}":
        assert read_g2o(saved(tmp_path, text))[0].factors["edges"].size == 2512


@pytest.mark.hard_case
def test_information_weighs_as_a_quadratic_form(tmp_path, x64):
    for y, information, cost in (0, "4 2 0 5 0 1", 2), (1, "4 2 0 5 0 1", 6.5), (1, "1 0 0 1 0 0", 1):
        graph, values = read_g2o(saved(tmp_path, PAIR.format(y, information)))
        assert float(graph.cost(values)) == pytest.approx(cost, rel=1e-12)


@pytest.mark.parametrize(("error", "cost"), [("g2o", 0.53060436), ("log", 0.6355481781)])
@pytest.mark.hard_case
def test_the_error_conventions_ignore_the_sign_and_length_of_a_quaternion(tmp_path, x64, error, cost):
    for scale in 1, -1, 2:
        turned = f"VERTEX_SE3:QUAT 1 1 0 0 0 0 {scale * math.sin(0.25)} {scale * math.cos(0.25)}"
        text = f"VERTEX_SE3:QUAT 0 0 0 0 0 0 0 1\n{turned}\nEDGE_SE3:QUAT 0 1 0 0 0 0 0 0 {scale} {UNIT_6}"
        graph, values = read_g2o(saved(tmp_path, text), error=error)
        assert float(graph.cost(values)) == pytest.approx(cost, rel=1e-8)


@pytest.mark.parametrize("information", ["1 3 0 1 0 1", "1e9 0 0 1e9 0 -1e-9", "0 1e-9 0 1 0 1"])
@pytest.mark.hard_case
def test_indefinite_information_is_refused_in_any_units(tmp_path, information):
    with pytest.raises(FormatError, match=r"line 3: .*indefinite.*project_information=True"):
        read_g2o(saved(tmp_path, PAIR.format(0, information)))


def test_projection_sets_negative_eigenvalues_to_zero(tmp_path):
    graph, _ = read_g2o(saved(tmp_path, PAIR.format(0, "1 3 0 1 0 1")), project_information=True)
    assert_allclose(graph.factors["edges"].weights.matrix[0], [[2, 2, 0], [2, 2, 0], [0, 0, 1]], atol=1e-14)


def test_cubicle_can_be_used_once_projected(shared_data, x64):
    with pytest.raises(FormatError, match="5021 of 16869"):
        read_g2o(shared_data / "g2o" / "cubicle.g2o")
    graph, values = read_g2o(shared_data / "g2o" / "cubicle.g2o", project_information=True)
    assert float(graph.cost(values)) == pytest.approx(host_cost(graph, values, "g2o"), rel=1e-8)


def test_vertices_keep_the_order_of_the_file(tmp_path):
    graph, values = read_g2o(saved(tmp_path, PLANAR))
    assert {kind: ids.tolist() for kind, ids in graph.ids.items()} == {"poses": [7, 3, 5], "landmarks": [40]}
    assert_array_equal(graph.factors["edges"].indices, [[0, 1, 2], [1, 2, 0]])
    assert_array_equal(graph.factors["observations"].indices, [[1], [0]])
    assert_array_equal(graph.factors["observations"].weights.matrix, [[[2, 0.5], [0.5, 3]]])
    assert_array_equal(values["landmarks"], np.array([[0.4, 0.6]]), strict=True)
    assert {kind: own.tolist() for kind, own in graph.fixed.items()} == {"poses": [0]}


def test_fix_lines_replace_the_default_and_are_written_last(tmp_path):
    graph, values = read_g2o(saved(tmp_path, "FIX 5 40\nFIX 3\n" + PLANAR))
    assert {kind: own.tolist() for kind, own in graph.fixed.items()} == {"poses": [1, 2], "landmarks": [0]}
    assert_identical(round_trip(tmp_path, graph, values), (graph, values))
    assert (tmp_path / "out.g2o").read_text().endswith("FIX 3\nFIX 5\nFIX 40\n")


@pytest.mark.parametrize("ids", [(2**63 - 1, 2**63 - 2), (2**64 - 1, 0), (5, -(2**63))])
def test_ids_have_64_bits(tmp_path, ids):
    text = "VERTEX_SE2 {0} 0 0 0\nVERTEX_SE2 {1} 1 0 0\nEDGE_SE2 {1} {0} 1 0 0 1 0 0 1 0 1".format(*ids)
    graph, _ = round_trip(tmp_path, *read_g2o(saved(tmp_path, text)))
    assert graph.ids["poses"].tolist() == list(ids)
    assert_array_equal(graph.factors["edges"].indices, [[1], [0]])


def test_a_mounted_sensor_has_the_cost_that_g2o_defines(tmp_path, x64):
    graph, values = read_g2o(saved(tmp_path, SPATIAL))
    local = Rotation.from_quat([0, 0.6, 0, -0.8000001]).inv().apply([0, 1.9, 3])
    error = Rotation.from_quat([0.5, -0.5, 0.5, 0.5]).inv().apply(local - [0.1, 0.2, 0.3]) - [0.3, -1, 2]
    expected = error @ [[4, 1, 0], [1, 3, 0.5], [0, 0.5, 2]] @ error / 2 + host_cost(graph, values, "g2o")
    assert float(graph.cost(values)) == pytest.approx(expected, rel=1e-12)
    assert_identical(round_trip(tmp_path, graph, values), (graph, values))


@pytest.mark.parametrize("tag", ["EDGE_SE2", "EDGE_SE3:QUAT"])
def test_the_start_without_vertices_satisfies_every_edge_of_a_forest(tmp_path, tag):
    rng = np.random.default_rng(0)
    width, information = (3, "1 0 0 1 0 1") if tag == "EDGE_SE2" else (7, UNIT_6)
    pairs = [rng.permutation([i, rng.integers(max(i - 3, 0), i)]) for i in range(1, 60)] + [(90, 80)]
    lines = [f"{tag} {i} {j} {' '.join(map(str, rng.normal(size=width)))} {information}" for i, j in pairs]
    graph, values = read_g2o(saved(tmp_path, "\n".join(rng.permutation(lines))))
    assert graph.ids["poses"].tolist() == [*range(60), 80, 90]
    assert host_cost(graph, values, "g2o") < 1e-20
    assert not values["poses"].parameters[[0, 60], :3].any()


def test_landmarks_without_vertices_start_where_they_are_first_seen(tmp_path):
    text = f"EDGE_SE2 0 1 1 0 {math.pi / 2} 1 0 0 1 0 1\nEDGE_SE2_XY 1 9 2 0 1 0 1\nEDGE_SE2_XY 0 9 5 5 1 0 1"
    assert_allclose(read_g2o(saved(tmp_path, text))[1]["landmarks"], [[1, 2]])


@pytest.mark.parametrize(
    ("sample", "line", "message"),
    [
        (PLANAR, "EDGE_SE2_MIX 7 3", "unknown tag 'EDGE_SE2_MIX'"),
        (PLANAR, "EDGE_SE2 7 3 1 0 0 1 0 0 1 0", "10 fields: expected 11"),
        (PLANAR, "VERTEX_SE2 8 0 0 0 0", "5 fields: expected 4"),
        (PLANAR, "FIX", "0 fields"),
        (PLANAR, "FIX 7 8", "FIX refers to 8"),
        (PLANAR, "EDGE_SE2 7 8 1 0 0 1 0 0 1 0 1", "refers to 8, but there is no VERTEX_SE2"),
        (PLANAR, "EDGE_SE2_XY 7 3 0 0 1 0 1", "refers to 3, but there is no VERTEX_XY"),
        (PLANAR, "VERTEX_SE2 8 0 nan 0", "'nan' is not a finite"),
        (PLANAR, "VERTEX_SE2 8 0 1e999 0", "'1e999' is not a finite"),
        (PLANAR, "VERTEX_SE2 8 0 1,5 0", "'1,5' is not a number"),
        (PLANAR, "VERTEX_SE2 8.5 0 0 0", "'8.5' is not an integer"),
        (PLANAR, f"VERTEX_SE2 {2**64} 0 0 0", "out of range"),
        (PLANAR, "VERTEX_SE2 40 0 0 0", "already used on line 3"),
        (PLANAR, "VERTEX_TRACKXYZ 8 0 0 0", "2D and 3D"),
        (SPATIAL, "VERTEX_SE3:QUAT 8 0 0 0 0 0 0 0", "quaternion is zero"),
        (SPATIAL, "EDGE_SE3_TRACKXYZ 1 2 0 0 0 0 1 0 0 1 0 1", "no PARAMS_SE3OFFSET"),
    ],
    ids=lambda value: value[:18],
)
def test_a_bad_line_is_named(tmp_path, sample, line, message):
    number = sample.count("\n") + 3
    with pytest.raises(FormatError, match=f"sample.txt, line {number}: .*{message}") as caught:
        read_g2o(saved(tmp_path, f"{sample}\n# note\n{line}\n"))
    assert caught.value.line == number


@pytest.mark.parametrize(
    "weights",
    [
        np.array([4, 1, 0.25]),
        ji.StandardDeviation([0.5, 1, 2]),
        ji.Covariance(np.diag([0.25, 1, 4])),
        ji.Information(np.diag([4, 1, 0.25])),
    ],
)
def test_a_graph_built_in_code_is_written_with_its_weights(tmp_path, weights):
    factors = [
        ji.graph.point(("robot", 0), ("trees", 0), [[1, 2]]),
        ji.graph.between("robot", [0], [-1], [[1, 0, 0]], weights=weights),
    ]
    values = {"trees": [[1, 2]], "robot": ji.lie.SE2([[0, 0, 0], [1, 0, 0]])}
    graph, _ = round_trip(tmp_path, ji.graph.Graph(factors), values)
    assert_array_equal(graph.factors["edges"].weights.matrix[0], np.diag([4, 1, 0.25]))
    assert_array_equal(graph.factors["edges"].indices, [[0], [1]])
    assert graph.ids["landmarks"].tolist() == [2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss": ji.Huber()}, "has a loss"),
        ({"mask": [True] * 3}, "has a mask"),
        ({"residual": math.hypot}, "has the residual hypot"),
        ({"weights": -1}, "not positive semidefinite"),
        ({"weights": ji.Covariance(np.zeros((3, 3)))}, "NaN or infinite"),
        ({"data": np.full((3, 3), np.nan)}, "NaN or infinite"),
        ({"variables": [("poses", [0, 1, 3]), ("poses", 0)]}, "has the index 3"),
    ],
)
def test_a_factor_that_the_format_cannot_hold_is_named(tmp_path, change, message):
    graph, values = read_g2o(path := saved(tmp_path, PLANAR))
    factors = {"odd": dataclasses.replace(graph.factors["edges"], **change)}
    with pytest.raises(ValueError, match=rf"factors\['odd'\].*{message}"):
        write_g2o(path, dataclasses.replace(graph, factors=factors), values)
    assert path.read_text() == PLANAR


def test_values_that_the_format_cannot_hold_are_named(tmp_path):
    graph, values = read_g2o(path := saved(tmp_path, PLANAR))
    with pytest.raises(ValueError, match="'biases'"):
        write_g2o(path, graph, values | {"biases": np.zeros((2, 2))})
    with pytest.raises(ValueError, match=r"values\['landmarks'\] is NaN"):
        write_g2o(path, graph, values | {"landmarks": [[0, math.nan]]})
    with pytest.raises(ValueError, match="repeats the id 3"):
        write_g2o(path, dataclasses.replace(graph, ids={"poses": [1, 2, 3], "landmarks": [3]}), values)
