"""The window with users' own manifolds and callables, with failures, and on accelerators."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxinf as ji
from jaxinf.graph import Factor, Window
from tests.lowering import assert_lowers


@ji.record
class Polar(ji.Manifold):
    """A positive length and a wrapped angle."""

    numbers: jax.Array
    tangent_size = 2

    def retract(self, step):
        length, angle = self.numbers[..., 0] * jnp.exp(step[..., 0]), self.numbers[..., 1] + step[..., 1]
        return Polar(jnp.stack([length, jnp.arctan2(jnp.sin(angle), jnp.cos(angle))], axis=-1))


def test_the_default_step_reaches_far_and_crosses_the_cut_of_an_angle(dtype, tolerance):
    steps = np.array([[0, 0], [2.3, 0.2], [3.4, -3], [20, 0.1], [-20, 3], [1e-3, 0], [7, 1]], dtype)
    start = Polar(jnp.asarray([[1, 3.1]] * 5 + [[1e-9, -3.1], [1e9, 0]], dtype))
    found, change = jax.jvp(lambda steps: start.step_to(start.retract(steps)), (steps,), (steps + 1,))
    assert_allclose(found, steps, atol=tolerance)
    assert_allclose(change, steps + 1, atol=tolerance, rtol=tolerance)
    assert np.isnan(start.step_to(Polar(-start.numbers))).all()


def polar_error(point, reading):
    turn = point.numbers[1] - reading[1]
    return jnp.log(point.numbers[0]) - reading[0], jnp.arctan2(jnp.sin(turn), jnp.cos(turn))


def polar_link(before, after):
    return polar_error(after, jnp.stack([jnp.log(before.numbers[0]), before.numbers[1]]))


def test_a_manifold_of_your_own_may_move_far_from_its_start_and_its_first_estimate(x64):
    def read(t, *reading):
        return Factor(polar_error, [("p", t)], np.array([reading]))

    factors = {"readings": read(0, 9.0, 3.0), "links": Factor(polar_link, [("p", 0), ("p", 1)])}
    window = Window.empty({"p": (Polar(np.ones(2)), 2)}, {name: (own, 1) for name, own in factors.items()})
    assert window.solve().slide("p").success and window.cost() == 0
    window = window.add({"p": ([0, 1], Polar(np.ones((2, 2))))}, factors).solve().slide("p")
    window = window.add(factors={"readings": read(1, 15.0, 3.6)}).solve()
    assert window.success
    assert_allclose(window.get("p", 1).numbers, [np.exp(13), 3.4 - 2 * np.pi], rtol=1e-6)


@dataclasses.dataclass
class Gain:
    gains: np.ndarray

    def __call__(self, x):
        return self.gains * x


def test_a_callable_may_hold_arrays():
    def cost(example, *residuals):
        window = Window.empty({"x": (np.zeros(2), 1)}, {"f": (Factor(example, [("x", 0)]), 2)})
        window = window.add({"x": (0, np.ones(2))})
        for residual in residuals:
            window = window.add(factors={"f": Factor(residual, [("x", 0)])})
        return window.cost()

    gain = Gain(np.array([1.0, 2.0]))
    assert cost(gain, gain) == 2.5
    gain.gains = np.array([3.0, 2.0])
    assert cost(gain, gain) == 6.5
    with pytest.raises(ValueError, match="another callable"):
        cost(gain, Gain(np.zeros(2)))
    layers = [jax.tree_util.Partial(jnp.multiply, jnp.array([k, 0.0])) for k in (0.0, 1.0, 2.0)]
    assert cost(*layers) == 2.5


def pair(p, readings):
    """Two levels, of which one leaves. The residual closes over p. NaN is missing, and a negative fails."""

    def error(before, after, reading):
        return jnp.sqrt(p[0] * reading) * jnp.stack([before - 1, after - before])

    factor = Factor(error, [("x", [0, 0]), ("x", 1)], readings, weights=p[1], mask=~jnp.isnan(readings))
    return Window.empty({"x": (0.0, 2)}, {"f": (factor, 2)}).add({"x": ([0, 1], np.zeros(2))}, {"f": factor})


def test_members_that_fail_leave_the_gradient_of_the_others_alone(x64):
    def member(p, readings):
        window = pair(p, readings).slide("x")
        return jnp.where(window.success, jnp.sum(window.contents.prior.root**2), 0), window.status

    def loss(p, readings):
        information, status = jax.vmap(member, (None, 0))(p, readings)
        return information.sum(), status

    readings = np.array([[np.nan, 4], [1, -1], [1, np.inf]])
    gradient, status = jax.jit(jax.grad(loss, has_aux=True))(np.array([1.5, 0.7]), readings)
    assert status.tolist() == [0, ji.Status.INVALID_VALUES, ji.Status.INVALID_VALUES]
    assert_allclose(gradient, [2 * 0.7, 2 * 1.5], rtol=1e-9)  # the information is 4 p₀ p₁ / 2


def test_a_run_and_its_gradient_lower_for_accelerators():
    def loss(p):
        window = pair(p, jnp.ones(2)).slide("x").solve()
        turned = Polar(p[:2]).step_to(Polar(2 * p[:2]))
        return (window.get("x", 1) + turned.sum() + window.covariance({"x": 1}).sum()), window.null_space()

    assert_lowers(jax.value_and_grad(loss, has_aux=True))
