"""Arrays whose rows are spread over a mesh.

XLA partitions the code around these functions, so an operation that they do not cover is still right. They
mark the places where it would otherwise gather the rows, or where each device needs its own schedule.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

AnyMesh = Mesh | AbstractMesh


def as_mesh(mesh: Any) -> AnyMesh:
    """The mesh, or a `ValueError`."""
    if not isinstance(mesh, AnyMesh) or mesh.empty:
        raise ValueError(f"mesh is {mesh!r}: expected a mesh, such as jax.make_mesh((4,), ('data',))")
    if jax.sharding.get_abstract_mesh().manual_axes:
        raise ValueError("mesh is given inside shard_map, where each device has its own data: leave it out")
    return mesh


def with_axes(mesh: AnyMesh, kind: AxisType) -> Any:
    """The same devices, with every axis of one kind."""
    return mesh.update(axis_types=(kind,) * len(mesh.axis_names))


def open_axes(mesh: AnyMesh) -> tuple[str, ...]:
    """The axes that no `shard_map` has taken."""
    return tuple(name for name in mesh.axis_names if name not in mesh.abstract_mesh.manual_axes)


def mesh_of(leaf: Any) -> Any:
    """The mesh in the type of an array, which may be replicated on it, or None."""
    if isinstance(leaf, jax.core.Tracer):
        mesh = getattr(getattr(leaf.aval, "sharding", None), "mesh", None)
    else:
        mesh = getattr(leaf.sharding, "mesh", None) if isinstance(leaf, jax.Array) else None
    return None if mesh is None or mesh.empty else mesh


def is_sharded(leaf: Any) -> bool:
    """Whether an array is known to be split. Under jit, that shows only along explicit axes."""
    if (mesh := mesh_of(leaf)) is None:
        return False
    if isinstance(leaf, jax.core.Tracer):
        return any(mesh.shape[name] > 1 for name in jax.tree.leaves(tuple(jax.typeof(leaf).sharding.spec)))
    return not leaf.is_fully_replicated


def may_be_partitioned(tree: Any) -> bool:
    """Whether XLA may split these arrays among devices. Inside `shard_map` it does not."""
    found = ((leaf, mesh_of(leaf)) for leaf in jax.tree.leaves(tree))
    return any(
        is_sharded(leaf) or any(mesh.shape[name] > 1 for name in mesh.abstract_mesh.auto_axes)
        for leaf, mesh in found
        if mesh is not None
    )


def by_rows(mesh: AnyMesh) -> NamedSharding:
    """The first axis split over all devices."""
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def in_rows(tree: Any, mesh: AnyMesh | None) -> Any:
    """The arrays, with an equal run of the first axis on each device."""
    if mesh is None:
        return tree
    return lax.with_sharding_constraint(tree, by_rows(with_axes(mesh, AxisType.Auto)))


def everywhere(tree: Any, mesh: AnyMesh | None) -> Any:
    """The arrays, whole on each device."""
    if mesh is None:
        return tree
    return lax.with_sharding_constraint(tree, NamedSharding(with_axes(mesh, AxisType.Auto), PartitionSpec()))


def on_each_device(
    function: Callable[..., Any], mesh: AnyMesh, *rows: Any, shared: tuple[Any, ...] = ()
) -> Any:
    """`function(*own rows, *shared)` on each device. The results are stacked, and stay where they are.

    An array that the function only closes over keeps its type from outside, which `zeros_like` refuses.
    """
    split, (leaves, structure) = PartitionSpec(mesh.axis_names), jax.tree.flatten(shared)

    def stacked(own: Any, arrays: list[Any]) -> Any:
        whole = (leaf if array is None else array for leaf, array in zip(leaves, arrays, strict=True))
        results = function(*own, *jax.tree.unflatten(structure, whole))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], results)

    mesh, specs = with_axes(mesh, AxisType.Auto), (split, PartitionSpec())
    mapped = jax.shard_map(stacked, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)
    return mapped(rows, [leaf if isinstance(leaf, jax.Array) else None for leaf in leaves])


def replicated(function: Callable[..., Any], mesh: AnyMesh | None) -> Callable[..., Any]:
    """The function as each device would run it alone, with a CPU's schedules."""
    if mesh is None:
        return function
    whole, mesh = PartitionSpec(), with_axes(mesh, AxisType.Auto)
    return jax.shard_map(function, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)


def collected(stacked: Any, mesh: AnyMesh) -> Any:
    """The results of `on_each_device` on every device, by one all-gather."""
    return _as_one_table(lambda table: table, stacked, mesh)


def summed(stacked: Any, mesh: AnyMesh) -> Any:
    """The sum of the results of `on_each_device` on every device, by one all-reduce."""
    return _as_one_table(lambda table: table.sum(0, dtype=table.dtype), stacked, mesh)


def _as_one_table(reduce: Callable[[Array], Array], stacked: Any, mesh: AnyMesh) -> Any:
    """Each collective waits for the slowest device, so the leaves of one dtype travel together."""
    leaves, structure = jax.tree.flatten(stacked)
    for dtype in dict.fromkeys(leaf.dtype for leaf in leaves):
        places = [place for place, leaf in enumerate(leaves) if leaf.dtype == dtype]
        parts = [leaves[place].reshape(mesh.size, -1) for place in places]
        table = everywhere(reduce(in_rows(jnp.concatenate(parts, 1), mesh)), mesh)
        pieces = lax.split(table, [part.shape[1] for part in parts], table.ndim - 1)
        for place, piece in zip(places, pieces, strict=True):
            leaves[place] = piece.reshape(table.shape[:-1] + leaves[place].shape[1:])
    return jax.tree.unflatten(structure, leaves)


def padded(array: Any, devices: int, fill: float = 0) -> Any:
    """The array with rows added, until each device can have as many."""
    widths = [(0, -len(array) % devices)] + [(0, 0)] * (array.ndim - 1)
    if not widths[0][1]:
        return array
    library: Any = jnp if isinstance(array, jax.Array) else np
    return library.pad(array, widths, constant_values=array.dtype.type(fill))


def joined(arrays: Sequence[Array], mesh: AnyMesh | None) -> Array:
    """The rows of all the arrays. On a mesh each device joins its own, so that none moves."""
    if mesh is None:
        return jnp.concatenate(arrays)
    parts = [padded(array, mesh.size) for array in arrays]
    runs = [part.reshape(mesh.size, len(part) // mesh.size, *part.shape[1:]) for part in parts]
    return in_rows(lax.collapse(jnp.concatenate(in_rows(runs, mesh), 1), 0, 2), mesh)


def entries(arrays: Sequence[Array], mesh: AnyMesh | None) -> Array:
    """The entries of all the arrays as one vector. On a mesh it has another order, and some zeros."""

    def flat(array: Array) -> Array:
        if mesh is None or array.ndim < 2:
            return array.ravel()
        # An axis of two is more likely the parts of a complex number than the one that is split.
        even = [axis for axis, size in enumerate(array.shape) if size > 2 and size % mesh.size == 0]
        axis = even[0] if even and even[0] == 0 else int(np.argmax(array.shape))
        return padded(jnp.moveaxis(array, axis, 0), mesh.size).ravel()

    return joined([flat(array) for array in arrays], mesh)


def row_at(array: Array, index: Array) -> Array:
    """`array[index]`. Indexing would gather an array that is split."""
    if not may_be_partitioned(array):
        return array[index]
    is_chosen = lax.broadcasted_iota(index.dtype, array.shape, 0) == index
    return jnp.where(is_chosen, array, jnp.zeros_like(array)).sum(0, dtype=array.dtype)


def dealt(array: Any, order: Array, mesh: AnyMesh) -> Array:
    """`array[order]`, in rows. The parts of a split array go round a ring, so no device holds them all."""
    if not may_be_partitioned(array):
        return in_rows(jnp.asarray(array).at[in_rows(order, mesh)].get(mode="promise_in_bounds"), mesh)
    axes, ring = mesh.axis_names, [(device, (device - 1) % mesh.size) for device in range(mesh.size)]

    def gather(block: Array, wanted: Array) -> Array:
        def visit(state: tuple[Array, Array], turn: Array) -> tuple[tuple[Array, Array], None]:
            block, found = state
            is_here = wanted // len(block) == (lax.axis_index(axes) + turn) % mesh.size
            found = jnp.where(
                is_here.reshape(-1, *(1,) * (block.ndim - 1)), block[wanted % len(block)], found
            )
            return (lax.ppermute(block, axes, ring), found), None

        blank = jnp.zeros((len(wanted), *block.shape[1:]), block.dtype)
        return lax.scan(visit, (block, blank), jnp.arange(mesh.size, dtype=wanted.dtype))[0][1]

    return lax.collapse(on_each_device(gather, mesh, padded(array, mesh.size), order), 0, 2)
