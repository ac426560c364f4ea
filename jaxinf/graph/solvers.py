"""The choice of a linear solver for a graph."""

from typing import Any

import numpy as np

from jaxinf._core.devices import AnyMesh
from jaxinf._core.records import record, static
from jaxinf.graph.dense import DenseElimination
from jaxinf.graph.elimination import elimination_for, splits_priors
from jaxinf.graph.first_estimates import FirstEstimateSolver
from jaxinf.graph.schur import pair_count
from jaxinf.graph.system import GraphSolver
from jaxinf.graph.topology import Topology
from jaxinf.nonlinear.dense import Dense
from jaxinf.nonlinear.matrix_free import ConjugateGradients
from jaxinf.nonlinear.system import LinearSolver

MOST_PAIRS_FOR_EACH_SIGHTING = 30  # beyond this, eliminating the landmarks first is a poor order


@record
class SparseCholesky:
    """Factor JᵀJ by supernodal block Cholesky, in a fill-reducing order."""


@record
class Schur:
    """Eliminate the landmarks first, and solve for the other variables with `reduced`.

    Attributes:
        landmarks: A kind of which no factor has two. By default, the most numerous such kind.
        reduced: `SparseCholesky()`, or `ConjugateGradients()`, which forms only the diagonal blocks of the
            complement and so needs the least memory.
    """

    landmarks: str | None = static(default=None)
    reduced: Any = SparseCholesky()


def solver_for(
    choice: Any, topology: Topology, has_first_estimates: bool = False, mesh: AnyMesh | None = None
) -> LinearSolver:
    """The solver that `linear_solver=` names, or for None the one that suits the structure.

    Only `Schur` can use a mesh.
    """
    if isinstance(choice, Dense):
        return _dense_with_first_estimates(choice, topology) if has_first_estimates else choice
    if choice is None:
        choice = Schur() if _suits_schur(topology, mesh is not None) else SparseCholesky()
    landmarks, reduced = None, choice
    if isinstance(choice, Schur):
        candidates, reduced = _landmark_kinds(topology), choice.reduced
        landmarks = next(iter(candidates), None) if choice.landmarks is None else choice.landmarks
        if landmarks not in candidates:
            raise ValueError(
                f"Schur has landmarks={choice.landmarks!r}, but the kinds that factors join only to other "
                f"kinds are {candidates}"
            )
    if not isinstance(reduced, SparseCholesky | ConjugateGradients):
        raise ValueError(
            f"linear_solver is {choice!r}: expected SparseCholesky(), Schur(), ConjugateGradients() or "
            "Dense()"
        )
    mesh = None if landmarks is None else mesh
    has_gauge, solver = (
        bool(topology.loose_parts),
        FirstEstimateSolver if has_first_estimates else GraphSolver,
    )
    if isinstance(reduced, SparseCholesky):
        return solver(elimination_for(topology, landmarks, True, mesh), has_gauge, None)
    if reduced.preconditioner is not None:
        raise ValueError("a graph is preconditioned by its diagonal blocks: leave out preconditioner=")
    return solver(elimination_for(topology, landmarks, False, mesh), has_gauge, reduced.max_iterations)


def _dense_with_first_estimates(choice: Dense, topology: Topology) -> LinearSolver:
    """`Dense` itself would differentiate the residuals where they are."""
    columns = sum(kind.length * kind.tangent_size for kind in topology.kinds.values())
    if 2 * columns**2 > choice.max_entries:
        raise ValueError(
            f"a dense matrix of {columns:,} parameters, with its factor, has over {choice.max_entries:,} "
            "entries: use linear_solver=SparseCholesky(), or raise Dense(max_entries=)"
        )
    return FirstEstimateSolver(DenseElimination(), bool(topology.loose_parts), None)


def _landmark_kinds(topology: Topology) -> list[str]:
    factors = [[kind for kind, _ in slots] for slots in topology.slots]
    names = [
        name
        for name in topology.kinds
        if all(kinds.count(name) <= 1 for kinds in factors)
        and any(name in kinds and kinds[1:] for kinds in factors)
    ]
    return sorted(names, key=lambda name: -topology.kinds[name].length)


def _suits_schur(topology: Topology, is_on_a_mesh: bool) -> bool:
    for name in _landmark_kinds(topology)[:1]:
        if splits_priors(topology, name):
            return False
        seen = np.concatenate(
            [indices for slots in topology.slots for kind, indices in slots if kind == name]
        )
        is_majority = topology.kinds[name].length > topology.offsets(without=name)[1]
        return is_majority and (is_on_a_mesh or pair_count(seen) <= MOST_PAIRS_FOR_EACH_SIGHTING * len(seen))
    return False
