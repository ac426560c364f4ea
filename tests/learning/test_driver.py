"""The loop of EM, on iterations whose course is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinf import Status
from jaxinf.learning.acceleration import Accelerator
from jaxinf.learning.driver import climb
from jaxinf.learning.family import Step
from jaxinf.learning.patterns import Kind, Pattern, Patterns


def run(rates, *, accelerate=False, progress=False, objective=lambda x: -jnp.sum((x - 1) ** 2)):
    """Each step leaves these shares of the distance to the maximum at one."""
    rates = np.array(rates)
    accelerator = Accelerator(Patterns(x=Pattern.free(Kind.REAL, rates.shape))) if accelerate else None

    def step(state):
        return Step(objective(state["x"]), {"x": 1 + rates * (state["x"] - 1)})

    options = {"size": jnp.int32(1), "max_iterations": 20_000, "tolerance": 1e-9, "progress": progress}
    return jax.jit(lambda: climb(step, {"x": jnp.zeros(len(rates))}, accelerator=accelerator, **options))()


def test_a_slow_iteration_is_not_taken_for_a_finished_one(x64):
    plain, fast = (run([0.999, 0.9, 0.2], accelerate=accelerate) for accelerate in (False, True))
    for ended in plain, fast:
        assert ended.status == Status.SUCCESS
        assert ended.step.objective > -1e-9
        assert np.diff(ended.history).min() > -1e-15
    assert fast.iterations < plain.iterations // 20


def test_a_step_that_overshoots_is_shortened(x64):
    ended = run([-5.0])
    assert ended.status == Status.SUCCESS
    assert ended.step.objective > -1e-9
    assert np.diff(ended.history).min() > -1e-15


@pytest.mark.parametrize(
    ("objective", "status"),
    [
        (lambda x: jnp.where(x[0] == 0, 0, jnp.nan), Status.NO_ASCENT),
        (lambda x: -x[0], Status.NO_ASCENT),
        (lambda x: jnp.log(x[0]), Status.IMPOSSIBLE_OBSERVATIONS),
    ],
)
def test_a_failure_keeps_the_last_good_state(objective, status, x64):
    ended = run([0.5], objective=objective)
    assert ended.status == status
    assert ended.state["x"] == 0


def test_progress_is_shown(capsys, x64):
    iterations = int(run([0.5], progress=True).iterations)
    jax.effects_barrier()
    assert f"fit: {iterations} iterations" in capsys.readouterr().err
