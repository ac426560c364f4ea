"""From the pytrees that users pass to flat vectors and the arguments of a jitted function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.arguments import as_array, as_float
from jaxinf.nonlinear.snapshot import ByIdentity, snapshot

_NUMBER = int | float | np.number | np.bool_
_READY_TO_TRACE = jax.Array | np.number | np.bool_ | float | complex


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves and the structure of a pytree in which a list of numbers is one leaf."""
    return jax.tree.flatten(tree, is_leaf=is_list_of_numbers)


def is_list_of_numbers(node: Any) -> bool:
    """Whether a list is an array written out, as `[1, 2]` and `[[1.0], [2.0]]` are, or a container."""
    if type(node) is not list or not node:
        return False
    if type(node[0]) is list:
        return all(is_list_of_numbers(row) and len(row) == len(node[0]) for row in node)
    return all(isinstance(x, _NUMBER) or (isinstance(x, jax.Array) and x.ndim == 0) for x in node)


class Skeleton(NamedTuple):
    """All of a pytree but its arrays. It can be a static argument."""

    structure: Any
    # For each leaf: None if it is an array, else its type (1 equals True), itself and its present state.
    others: tuple[Any, ...]

    def filled(self, arrays: list[Any]) -> Any:
        """The pytree that `split` took apart."""
        leaves = [
            array if other is None else other[1] for array, other in zip(arrays, self.others, strict=True)
        ]
        return self.structure.unflatten(x.value if isinstance(x, ByIdentity) else x for x in leaves)


def split(leaves: list[Any], structure: Any, dtype: np.dtype) -> tuple[list[Any], Skeleton]:
    """Take the arrays out of `args`. Python integers stay behind, since a function may use them as sizes."""
    arrays = [_as_data(leaf, dtype) for leaf in leaves]
    for array in arrays:
        _expect_no_wrapping(array)
    others = [
        (type(leaf), _hashable(leaf), snapshot(leaf)) if array is None else None
        for leaf, array in zip(leaves, arrays, strict=True)
    ]
    return arrays, Skeleton(structure, tuple(others))


def _as_data(leaf: Any, dtype: np.dtype) -> Any:
    """The leaf as something to trace, or None if it is not numerical data."""
    if type(leaf) is np.ndarray:
        return leaf if leaf.dtype.kind not in "OUSMm" else None
    if isinstance(leaf, _READY_TO_TRACE):
        return leaf
    if type(leaf) is list:
        array = as_array(leaf, "args")
        return array.astype(dtype) if array.dtype.kind == "f" else array
    if isinstance(leaf, np.ndarray) or (hasattr(leaf, "to_numpy") and not isinstance(leaf, type)):
        return as_array(leaf, "args")
    return None


def _expect_no_wrapping(array: Any) -> None:
    """Raise `ValueError` for integers that JAX would narrow to other values. Floats would merge labels."""
    if not isinstance(array, np.ndarray | np.generic) or array.dtype.kind not in "iu" or not array.size:
        return
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrow == array.dtype:
        return
    for value in int(array.min()), int(array.max()):
        if not np.iinfo(narrow).min <= value <= np.iinfo(narrow).max:
            raise ValueError(
                f"args holds the integer {value}, which does not fit {narrow}: "
                "convert the data to floats, or set jax_enable_x64"
            )


def _hashable(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return ByIdentity(value)
    return value


def as_start(leaves: list[Any], dtype: np.dtype) -> list[Any]:
    """The leaves of `x0` as floating-point arrays."""
    start = [as_float(leaf, "x0", dtype) for leaf in leaves]
    if not any(leaf.size for leaf in start):
        raise ValueError("x0 holds no numbers: expected at least one parameter")
    return start


def ravel(tree: Any) -> Array:
    """The entries of all leaves, as one vector."""
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])


def shapes_of(tree: Any) -> tuple[Any, list[tuple[int, ...]]]:
    """The structure of a pytree and the shapes of its leaves, for comparison with another's."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, [jnp.shape(leaf) for leaf in leaves]


def unravel(vector: Array, like: Any) -> Any:
    """The pytree with the structure and shapes of `like`, and the entries of `vector`."""
    leaves, structure = jax.tree.flatten(like)
    pieces = zip(lax.split(vector, [leaf.size for leaf in leaves]), leaves, strict=True)
    return jax.tree.unflatten(structure, [piece.reshape(leaf.shape) for piece, leaf in pieces])


def expect_callable(residual: Callable[..., Any], args: Any) -> None:
    """Raise `ValueError` unless `residual(x, *args)` makes sense."""
    if not callable(residual):
        raise ValueError(f"residual is of type {type(residual).__name__}: expected a function of (x, *args)")
    if not isinstance(args, tuple):
        raise ValueError(f"args is of type {type(args).__name__}: expected a tuple, such as args=(data,)")
