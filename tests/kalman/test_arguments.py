"""What is accepted, and how the rest is refused."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxinf as ji
from jaxinf._core.arguments import float_dtype
from tests.kalman.reference import build, dense

nan, inf = np.nan, np.inf
MODEL = build([0, 0], np.eye(2), [[1, 1], [0, 1]], np.eye(2), [1, 0], 1)
YS = np.array([1.0, 3, nan, 5])


def changed(model=MODEL, **parts):
    return dataclasses.replace(
        model, **{name: dataclasses.replace(getattr(model, name), **fields) for name, fields in parts.items()}
    )


DRIVEN = changed(transition={"input_matrix": np.ones((2, 1))})


@pytest.mark.parametrize(
    "ys",
    [
        [1, 3, nan, 5],
        [1, 3, None, 5],
        YS[:, None],
        pd.Series(YS, index=[7, 5, 3, 1]),
        pd.DataFrame({"y": pd.array([1, 3, None, 5], dtype="Int64")}),
        np.ma.masked_equal([1, 3, -999, 5], -999),
    ],
)
def test_ways_to_write_a_series(ys, x64):
    lists = ji.LinearGaussianSSM(
        ji.Gaussian([0, 0], [[1, 0], [0, 1]]),
        ji.LinearGaussian([[1, 1], [0, 1]], np.eye(2)),
        ji.LinearGaussian([1, 0], 1),
    )
    assert_allclose(ji.smooth(lists, ys).mean, dense(MODEL, YS[:, None])["mean"], rtol=1e-10)


def test_the_widest_array_sets_the_dtype(x64):
    narrow = jax.tree.map(np.float32, MODEL)
    assert ji.filter(narrow, [1.0, 2, 3, 4]).mean.dtype == np.float32
    assert ji.filter(narrow, YS).mean.dtype == np.float64


@pytest.mark.parametrize(
    ("model", "ys", "options", "message"),
    [
        (MODEL, [], {}, "observations has shape .* at least one step"),
        (MODEL, 1.0, {}, "observations has shape"),
        (MODEL, np.ones((4, 2)), {}, r"observations has shape \(4, 2\).*expected \(4, 1\)"),
        (MODEL, np.ones((3, 4, 1)), {}, "observations has shape.*vmap"),
        (MODEL, [[1, 2], [3]], {}, "observations is not a rectangular array"),
        (MODEL, YS * 1j, {}, "observations has dtype complex"),
        (MODEL, YS, {"mask": [True, False]}, "mask has shape"),
        (MODEL, YS, {"mask": [1, 0, 1, 1]}, "mask has dtype"),
        (MODEL, YS, {"inputs": YS}, "inputs is given"),
        (DRIVEN, YS, {}, "inputs is missing"),
        (DRIVEN, YS, {"inputs": np.ones(3)}, "inputs has shape"),
        (DRIVEN, YS, {"inputs": np.ones((4, 2))}, "transition.input_matrix has shape"),
        (changed(initial={"mean": np.zeros((2, 2))}), YS, {}, "initial.mean has shape"),
        (changed(initial={"cov": np.ones(2)}), YS, {}, "initial.cov has shape"),
        (changed(initial={"cov": None}), YS, {}, "initial.cov"),
        (
            changed(emission={"matrix": np.ones((1, 3))}),
            YS,
            {},
            r"emission.matrix has shape \(1, 3\).*\(1, 2\)",
        ),
        (changed(transition={"bias": np.ones(3)}), YS, {}, "transition.bias has shape"),
        (changed(transition={"matrix": np.ones((3, 2, 2))}), YS, {}, "transition.matrix.*TimeVarying"),
        (
            changed(transition={"cov": ji.TimeVarying(np.ones((4, 2, 2)))}),
            YS,
            {},
            "4 steps have 3 transitions",
        ),
        (dataclasses.replace(MODEL, initial=(0, 1)), YS, {}, "initial is a tuple"),
        ("model", YS, {}, "model is of type str"),
    ],
)
def test_wrong_shapes_are_named(model, ys, options, message):
    for verb in ji.filter, ji.smooth, ji.log_likelihood:
        with pytest.raises(ValueError, match=message):
            verb(model, ys, **options)


@pytest.mark.parametrize(
    ("parts", "ys", "message", "status"),
    [
        ({}, [1, inf, 2, 3], r"observations has an infinite value.*\[1, 0\]", "OBSERVATIONS"),
        ({"initial": {"mean": np.array([0, nan])}}, YS, "initial.mean", "INITIAL"),
        ({"initial": {"cov": np.diag([1, inf])}}, YS, "initial.cov", "INITIAL"),
        ({"initial": {"cov": np.array([[0.0, 1], [1, 1]])}}, YS, "initial.cov", "INITIAL"),
        ({"transition": {"matrix": np.diag([1, inf])}}, YS, "transition.matrix", "TRANSITION"),
        ({"transition": {"cov": np.diag([1, -1e-20])}}, YS, "transition.cov", "TRANSITION"),
        (
            {"transition": {"cov": 1e-12 * np.array([[1, 1.01], [1.01, 1]])}},
            YS,
            "transition.cov",
            "TRANSITION",
        ),
        ({"transition": {"cov": np.array([[1, 0], [0.5, 1]])}}, YS, "transition.cov", "TRANSITION"),
        ({"emission": {"cov": np.array([[-0.1]])}}, YS, "emission.cov", "EMISSION"),
        ({"emission": {"cov": ji.TimeVarying([1, 1, 1, -1])}}, YS, r"emission.cov.*\[3\]", "EMISSION"),
    ],
)
def test_invalid_values_raise_or_give_a_status(parts, ys, message, status):
    model, ys = changed(**parts), np.array(ys)
    with pytest.raises(ValueError, match=message):
        ji.filter(model, ys)
    post = jax.jit(ji.filter)(model, ys)
    assert post.status == ji.Status[f"INVALID_{status}"].value
    assert all(np.isnan(value).all() for value in (post.mean, post.cov, post.log_likelihood))
    with pytest.raises(ji.InferenceError, match=status.lower()):
        post.raise_if_failed()


def test_invalid_inputs_are_named():
    with pytest.raises(ValueError, match="inputs has a NaN"):
        ji.log_likelihood(DRIVEN, YS, inputs=YS)


def test_a_bad_member_fails_alone():
    batch = np.stack([YS, YS + [0, inf, 0, 0], YS])  # noqa: RUF005
    post = jax.vmap(lambda ys: ji.smooth(MODEL, ys))(batch)
    assert post.success.tolist() == [True, False, True]
    assert np.isnan(post.cov[1]).all()
    assert_allclose(post.mean[2], dense(MODEL, YS[:, None])["mean"], rtol=1e-5)
    with pytest.raises(ji.InferenceError, match=r"1 of 3 members failed; the first, \[1\]"):
        post.raise_if_failed()


def test_an_empty_batch():
    assert jax.vmap(lambda ys: ji.filter(MODEL, ys))(np.zeros((0, 4))).mean.shape == (0, 4, 2)


def test_verbs_refuse_what_a_model_lacks():
    with pytest.raises(ValueError, match="no discrete states"):
        ji.decode(MODEL, YS)
    with pytest.raises(ValueError, match="an HMM takes none"):
        ji.filter(ji.HMM([1], [[1]], ji.emissions.Poisson([1])), YS, inputs=YS)


@pytest.mark.parametrize("form", [pd.Series, pd.DataFrame])
def test_pandas_sets_the_dtype_as_an_array_does(form, x64):
    assert float_dtype(np.float32(1), form([1.0])) == np.float64
    assert float_dtype(1.0, form([1.0], dtype="Float32")) == np.float32
    assert float_dtype(np.float32(1), form([1], dtype="Int64")) == np.float32
