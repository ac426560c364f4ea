"""A model that is being fitted, against one of its sequences."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinf._core.status import Check
from jaxinf.hmm.learning_step import first_moves
from jaxinf.kalman.learning_regressions import first_steps
from jaxinf.switching.model import SwitchingSSM
from jaxinf.switching.posing import Problem, posed


def cut_to(model: SwitchingSSM, steps: int) -> SwitchingSSM:
    """The model for a sequence that may be shorter than the longest."""
    return SwitchingSSM(
        model.initial, first_moves(model.transition, steps - 1), first_steps(model.regimes, steps)
    )


def of_sequence(model: SwitchingSSM, observations: Array, inputs: Any) -> tuple[Problem, list[Check]]:
    """The problem of inference, and its checks."""
    model, observations, inputs = jax.tree.map(jnp.asarray, (model, observations, inputs))
    return posed(cut_to(model, len(observations)), observations, inputs, None)
