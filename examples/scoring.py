"""Errors and calibration of several estimators, on series simulated from their model."""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from scipy.stats import chi2

import jaxinf as ji

# From observations and a random key to a result with `mean`, `cov` and `success`.
Estimator = Callable[[Any, Array], Any]


class Scenario(NamedTuple):
    """A model, the coordinates of its state that are scored, and the estimators to compare."""

    model: Any
    steps: int
    scored: list[int]
    estimators: dict[str, Estimator]
    inputs: Any = None


class Score(NamedTuple):
    """Over all steps of the runs that succeeded."""

    error: float  # the root mean square distance from the truth
    normalized: float  # the mean of eᵀ cov⁻¹ e for each coordinate, which is 1 if `cov` is honest
    coverage: float  # how often the 95% region holds the truth
    failures: int


def score(scenario: Scenario, name: str, runs: int) -> Score:
    """The score of one estimator. Each sees the same series."""
    scored = np.array(scenario.scored)

    def run(key: Array) -> tuple[Array, Array, Array]:
        world, own = jax.random.split(key)
        truth = ji.sample(world, scenario.model, scenario.steps, inputs=scenario.inputs)
        found = scenario.estimators[name](truth.observations, own)
        return (
            (found.mean - truth.states)[:, scored],
            found.cov[:, scored[:, None], scored[None]],
            found.success,
        )

    results = jax.lax.map(run, jax.random.split(jax.random.key(0), runs))
    errors, covs, success = map(np.asarray, results)
    errors, covs = errors[success].astype(float), covs[success].astype(float)
    squares = (errors * np.linalg.solve(covs, errors[..., None])[..., 0]).sum(-1)
    distance, coverage = np.sqrt((errors**2).sum(-1).mean()), (squares < chi2.ppf(0.95, len(scored))).mean()
    return Score(distance, squares.mean() / len(scored), coverage, int((~success).sum()))


def report(scenario: Callable[[], Scenario], description: str | None) -> None:
    """Print the score of each estimator, with options from the command line."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=100, help="simulated series")
    parser.add_argument("--float32", action="store_true")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("expected at least 1 run")
    jax.config.update("jax_enable_x64", not options.float32)

    posed = scenario()
    print(f"{'':28}{'error':>8}{'normalised':>12}{'95% covers':>12}{'failures':>10}")
    for name in posed.estimators:
        error, normalized, coverage, failures = score(posed, name, options.runs)
        print(f"{name:28}{error:8.3g}{normalized:12.2f}{coverage:12.1%}{failures:10}", flush=True)
