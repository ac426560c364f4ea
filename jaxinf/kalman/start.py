"""The diffuse and the stationary start, as a Gaussian and the coordinates that are flat."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.maths import nan_unless, select
from jaxinf._core.records import record, static
from jaxinf._core.starts import Stationary
from jaxinf._core.status import Check, Status
from jaxinf.gaussian import Gaussian, LinearGaussian, TimeVarying
from jaxinf.linalg.factor import factorize
from jaxinf.linalg.lyapunov import fixed_point, is_stable
from jaxinf.linalg.matrix import apply, diagonal

if TYPE_CHECKING:
    from jaxinf.kalman.model import LinearGaussianSSM


@record
class Diffuse:
    """As `initial`: a flat prior, exactly. The log-likelihood is that of the integral over it.

    Attributes:
        coordinates: those that are flat, as indices or as one boolean for each. The default is all of them.
        rest: the start of the others. It is `Stationary()`, or a `Gaussian` of the whole state whose entries
            for the flat coordinates are ignored.
        size: the length of `coordinates` if it was given as booleans, which are stored as indices.

    Reference: Durbin and Koopman, Time Series Analysis by State Space Methods, chapter 5.
    """

    coordinates: Any = static(default=None)
    rest: Gaussian | Stationary | None = None
    size: int | None = static(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        # What is static must be hashable, and (True, False) would equal (1, 0).
        if self.coordinates is not None:
            given = np.atleast_1d(np.asarray(self.coordinates))
            if given.dtype == bool and given.ndim == 1:
                object.__setattr__(self, "size", len(given))
                given = np.flatnonzero(given)
            if given.ndim > 1 or (given.size and given.dtype.kind not in "iu"):
                raise ValueError(f"coordinates is {self.coordinates!r}: expected indices or booleans")
            object.__setattr__(self, "coordinates", tuple(given.tolist()))


def flat_coordinates(initial: Any, n: int) -> np.ndarray:
    """For each of the state's coordinates, whether it is diffuse."""
    if not isinstance(initial, Diffuse) or initial.coordinates is None:
        return np.full(n, isinstance(initial, Diffuse))
    state = f"the state has {n} dimensions"
    if initial.size not in (None, n):
        raise ValueError(f"initial.coordinates has {initial.size} booleans, but {state}")
    if any(not -n <= index < n for index in initial.coordinates):
        raise ValueError(f"initial.coordinates is {initial.coordinates}, but {state}")
    return np.isin(np.arange(n), [index % n for index in initial.coordinates])


def flat_loadings(flat: np.ndarray, dtype: np.dtype) -> Array | None:
    """The loadings of x[0] on a flat source for each diffuse coordinate, if there is one."""
    return jnp.asarray(np.eye(len(flat), dtype=dtype)[:, flat]) if flat.any() else None


def resolved(model: "LinearGaussianSSM", inputs: Array | None = None) -> tuple[Gaussian, np.ndarray]:
    """The start of a model that has all its axes: a Gaussian, and which coordinates are diffuse.

    The Gaussian is zero in those, and NaN if a stationary start does not exist. A stationary start holds the
    inputs, of shape (time, inputs), at their first value, or else at zero.
    """
    matrix = jax.tree.leaves(model.transition.matrix)[0]
    n, rest = matrix.shape[-1], _rest(model.initial)
    flat = flat_coordinates(model.initial, n)
    if rest is None or flat.all():
        return Gaussian(jnp.zeros(n, matrix.dtype), jnp.zeros((n, n), matrix.dtype)), flat
    if isinstance(rest, Stationary):
        return _stationary(_first(model.transition), inputs, tuple(flat.tolist())), flat
    if flat.any():
        rest = Gaussian(jnp.where(flat, 0, rest.mean), jnp.where(flat[:, None] | flat[None], 0, rest.cov))
    return rest, flat


def start_checks(model: "LinearGaussianSSM") -> list[Check]:
    """The checks that a stationary start exists."""
    if not isinstance(_rest(model.initial), Stationary):
        return []
    matrix = _first(model.transition).matrix
    return _existence(matrix, flat_coordinates(model.initial, len(matrix)))


def _rest(initial: Any) -> Any:
    return initial.rest if isinstance(initial, Diffuse) else initial


def _first(transition: LinearGaussian) -> LinearGaussian:
    """The first transition that does anything. One between two equal times leaves every start unchanged."""
    fields = vars(transition)
    stacks = {name: value.values for name, value in fields.items() if isinstance(value, TimeVarying)}
    if any(len(values) == 0 for values in stacks.values()):
        raise ValueError("a stationary start needs a transition, but a TimeVarying one has no values")
    step: Any = 0
    if "matrix" in stacks and "cov" in stacks:
        matrices = stacks["matrix"]
        changes = stacks | {"matrix": matrices - np.eye(matrices.shape[-1], dtype=matrices.dtype)[None]}
        acts = jnp.concatenate([values.reshape(len(values), -1) != 0 for values in changes.values()], 1)
        step = jnp.argmax(acts.any(1))
    return LinearGaussian(**fields | {name: jnp.asarray(values)[step] for name, values in stacks.items()})


def _existence(matrix: Array, flat: np.ndarray) -> list[Check]:
    if flat.all():
        return []
    matrix = jnp.where(jnp.isfinite(matrix), matrix, 0)
    unstable = (
        "initial is Stationary, but the transition is not stable: it has an eigenvalue of modulus 1 or more."
        " Make such coordinates Diffuse"
    )
    driven = "initial.rest is Stationary, but transition.matrix makes it depend on a diffuse coordinate"
    return [
        Check((matrix == 0) | flat[:, None] | ~flat[None], Status.INVALID_INITIAL, driven),
        Check(is_stable(matrix[np.ix_(~flat, ~flat)]), Status.INVALID_INITIAL, unstable),
    ]


@jax.jit(static_argnums=2)
def _stationary(transition: LinearGaussian, inputs: Array | None, is_flat: tuple[bool, ...]) -> Gaussian:
    flat = np.array(is_flat)
    shift = jnp.zeros_like(transition.cov[0]) if transition.bias is None else transition.bias
    if transition.input_matrix is not None and inputs is not None:
        shift += apply(transition.input_matrix, inputs[0])
    own = np.flatnonzero(~flat)
    block = np.ix_(own, own)
    parts = transition.matrix[block], shift[own], transition.cov[block]

    # An invalid transition gets a valid start, so that its own status is the one reported.
    valid = factorize(lax.stop_gradient(parts[2]))[1] & jnp.isfinite(shift).all()
    valid &= jnp.isfinite(transition.matrix).all()
    exists = jnp.stack([check.holds.all() for check in _existence(transition.matrix, flat)]).all()
    mean, cov = fixed_point(*select(valid & exists, parts, jax.tree.map(jnp.zeros_like, parts)))

    # Rounding can leave a coordinate that no noise reaches with a negative variance.
    empty = diagonal(cov) <= 0
    cov -= lax.stop_gradient(jnp.where(empty[:, None] | empty[None], cov, 0))
    start = Gaussian(
        jnp.zeros_like(shift).at[own].set(mean), jnp.zeros_like(transition.cov).at[block].set(cov)
    )
    return nan_unless(exists | ~valid, start)
