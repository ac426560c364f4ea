"""A window's contents as a least-squares problem, and its solution."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinf._core.maths import select
from jaxinf.graph.dense import DenseElimination
from jaxinf.graph.first_estimates import FirstEstimateSolver
from jaxinf.graph.formulation import Description, problem_of, stack_of
from jaxinf.graph.priors import Priors
from jaxinf.graph.solve import solve_graph
from jaxinf.graph.stacks import stood_in, where_rows
from jaxinf.graph.stopping import default_tolerance
from jaxinf.graph.system import GraphSolver
from jaxinf.graph.window.slots import Contents, Form
from jaxinf.nonlinear.arguments import ravel
from jaxinf.nonlinear.problem import Problem
from jaxinf.nonlinear.solve import Options, Solution

# First estimates make the steps shrink only linearly, so each further digit costs half an iteration.
TOLERANCE = 1e-6


def residual_of(form: Form) -> Callable[..., Any]:
    """The residual as a function of its variables and of a datum that holds its args too."""

    def residual(*arguments: Any) -> Any:
        *variables, (datum, args) = arguments
        args = form.args.filled(args)
        function, *shared = args if form.residual is None else (form.residual, *args)
        return function(*variables, *(() if datum is None else (datum,)), *shared)

    return residual


def posed(contents: Contents) -> tuple[Problem, dict[str, Any]]:
    """The problem, with its stacks of factors in the order of their names, and its present values."""
    # An empty slot borrows a value, so that it has no say in the tests of range and rounding.
    values = {
        kind: jax.tree.map(lambda leaf, own=own: stood_in(leaf, own.is_used), own.values)
        for kind, own in contents.variables.items()
    }
    stacks, terms, rows = [], [], 0
    for name, own in sorted(contents.factors.items()):
        kinds = own.form.kinds
        description = Description(
            name, kinds, own.slots, len(set(kinds)) < len(kinds), None, None, own.is_used
        )
        stack, shape = stack_of(
            description, residual_of(own.form), (own.data, own.args), (), values, contents.dtype
        )
        stacks.append(stack)
        terms.append(own.term)
        rows += shape[0] * shape[1]
    first = {kind: (own.is_held, own.first) for kind, own in contents.variables.items()}
    points = {kind: where_rows(*own, values[kind]) for kind, own in first.items()}
    prior = jax.tree.map(
        lambda leaf: leaf[None], Priors(None, points, contents.prior.root, contents.prior.offset)
    )
    estimates = first if contents.first_estimates else None
    return problem_of(values, contents.kinds, stacks, terms, rows, {}, (prior,), estimates), values


def solved(contents: Contents, options: Options) -> tuple[Contents, Solution]:
    """The contents with the best values that the solver reaches."""
    problem, values = posed(contents)
    solver = GraphSolver(DenseElimination(), True, None)
    if contents.first_estimates:
        solver = FirstEstimateSolver(DenseElimination(contents.prior.gram), True, None)
    if options.tolerance is None:
        options = options._replace(tolerance=max(TOLERANCE, default_tolerance(contents.dtype)))
    solution = solve_graph(
        problem, ravel(values), [], values, options._replace(linear_solver=solver), _roles(contents)
    )
    # A variable that nothing touches keeps its value, and so its derivative.
    is_touched = contents.reached({name: own.is_used for name, own in contents.factors.items()})
    variables = {
        kind: dataclasses.replace(
            own, values=where_rows(is_touched[kind] | own.is_held, solution.x[kind], own.values)
        )
        for kind, own in contents.variables.items()
    }
    return select(
        ~jnp.isnan(solution.cost), dataclasses.replace(contents, variables=variables), contents
    ), solution


def _roles(contents: Contents) -> tuple[Array, Array]:
    """As `Topology.roles`."""
    alone = {name: own.is_used for name, own in contents.factors.items() if len(own.slots) == 1}
    is_landmark = {
        kind.name: np.full(
            kind.length, all(own.form.kinds.count(kind.name) < 2 for own in contents.factors.values())
        )
        for kind in contents.kinds
    }
    return contents.by_coordinate(contents.reached(alone)), contents.by_coordinate(is_landmark)  # type: ignore[arg-type]
