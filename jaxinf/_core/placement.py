"""Where a public function runs, if its arguments lie on a mesh."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaxinf._core.devices import AnyMesh, as_mesh, is_sharded, mesh_of, open_axes, with_axes
from jaxinf._core.sharded_call import Call, one_device, varying_axes

F = TypeVar("F", bound=Callable[..., Any])
Run = Callable[..., Any]  # of a list of arrays, and keywords

with jax.ensure_compile_time_eval():
    _NOT_TRACING = get_opaque_trace_state()


def placed(function: F) -> F:
    """Let a public function take arrays on a mesh. A call without any goes straight through.

    With a `mesh=`, or data that hold one, the function spreads its own rows. Otherwise each device runs
    it alone, on its share of the batch that `vmap` or `shard_map` makes.
    """
    spreads = "mesh" in inspect.signature(function).parameters

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        if options.get("mesh") is None and _is_plain_call((*args, *options.values())):
            return function(*args, **options)
        leaves, structure = jax.tree.flatten((args, options), is_leaf=_is_plain_data)
        places = [place for place, leaf in enumerate(leaves) if mesh_of(leaf) is not None]
        if not places and options.get("mesh") is None:
            return function(*args, **options)
        meshes = [mesh_of(leaves[place]) for place in places]
        places = [place for place, leaf in enumerate(leaves) if place in places or _is_traced(leaf)]
        arrays = [leaves[place] for place in places]

        def run(arrays: list[Any], **more: Any) -> Any:
            own = dict(zip(places, arrays, strict=True))
            args, options = jax.tree.unflatten(
                structure, (own.get(place, leaf) for place, leaf in enumerate(leaves))
            )
            return function(*args, **options | more)

        held = map(_held_mesh, (*args, *options.values()))
        if given := [mesh for mesh in (options.get("mesh"), *held) if mesh is not None]:
            return _spread(run, arrays, as_mesh(given[0]))
        if split := [array for array in arrays if is_sharded(array)]:
            if not spreads:
                raise ValueError(
                    f"{function.__name__} got an array of shape {split[0].shape} that is split among devices,"
                    " and would have to gather it: split a batch under jax.vmap, the sequences of a fit with"
                    " Sequences, or the rows of one problem with least_squares"
                )
            return _spread(functools.partial(run, mesh=mesh_of(split[0])), arrays, mesh_of(split[0]))
        if not any(map(_is_traced, arrays)):
            return run([_own_copy(array) for array in arrays])
        context = jax.sharding.get_abstract_mesh()
        mesh = meshes[0].abstract_mesh if context.empty else context
        if not open_axes(mesh) and not any(map(varying_axes, arrays)):
            return function(*args, **options)
        return _member_by_member(run, arrays, mesh, spreads and mesh.are_all_axes_auto)

    return cast(F, call)


def _is_plain_call(arguments: tuple[Any, ...]) -> bool:
    """Whether nothing can be split. Looking into a model takes 10 µs, which an online step would feel."""
    if jax.device_count() > 1 or get_opaque_trace_state() != _NOT_TRACING:
        return False
    return not any(mesh_of(own) is not None or _held_mesh(own) is not None for own in arguments)


def _held_mesh(value: Any) -> AnyMesh | None:
    mesh = getattr(value, "mesh", None)
    return mesh if isinstance(mesh, AnyMesh) else None


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _is_plain_data(node: Any) -> bool:
    """Whether a list is a long array written out, which would be slow to walk."""
    if type(node) is not list or len(node) < 64:
        return False
    first = node[0][0] if type(node[0]) is list and node[0] else node[0]
    return isinstance(first, int | float)


def _own_copy(array: Any) -> Any:
    """This process's copy of a replicated array, tied to no device."""
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(
            _own_copy(jax.random.key_data(array)), impl=jax.random.key_impl(array)
        )
    return np.asarray(array).item() if array.weak_type and not array.ndim else np.asarray(array)


def _spread(run: Run, arrays: list[Any], mesh: AnyMesh) -> Any:
    """`run(arrays)` with automatic axes, which is how the library's code is partitioned."""
    meshes = [own for own in map(mesh_of, arrays) if own is not None]
    context = jax.sharding.get_abstract_mesh()
    for own in meshes if context.empty else [*meshes, context]:
        if own.shape_tuple != mesh.shape_tuple:
            raise ValueError(
                f"mesh has the axes {dict(mesh.shape)}, but another in use has {dict(own.shape)}"
            )
    explicit = [own for own in (context, *meshes) if own.abstract_mesh.explicit_axes]
    if not explicit:
        return _on(mesh, run(arrays))
    if get_opaque_trace_state() != _NOT_TRACING:
        return jax.sharding.auto_axes(run, out_sharding=NamedSharding(explicit[0], PartitionSpec()))(arrays)
    automatic = with_axes(mesh, AxisType.Auto)
    arrays = [jax.device_put(array, NamedSharding(automatic, array.sharding.spec)) for array in arrays]
    with jax.set_mesh(None):
        return _on(mesh, run(arrays))


def _on(mesh: AnyMesh, results: Any) -> Any:
    """Results with the kind of axes that the caller has, so that they mix with the caller's arrays."""
    if any(map(_is_traced, jax.tree.leaves(results))):
        return results
    whole = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(lambda leaf: leaf if mesh_of(leaf) is None else jax.device_put(leaf, whole), results)


def _member_by_member(run: Run, arrays: list[Any], mesh: AbstractMesh, may_spread: bool) -> Any:
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=jax.typeof(x).weak_type) for x in arrays]
    with one_device(mesh):
        member, results = jax.make_jaxpr(lambda own: run(own), return_shape=True)(shapes)
    traces = [member]
    if may_spread:
        with jax.sharding.use_abstract_mesh(mesh):
            traces.append(jax.make_jaxpr(lambda own: run(own, mesh=mesh))(shapes))
    # What the function closes over is batched and differentiated with the rest.
    closed = {id(value): value for trace in traces for value in trace.consts if _is_traced(value)}

    def evaluator(trace: Any) -> Callable[..., list[Any]]:
        jaxpr, keys, count = trace.jaxpr, list(closed), len(arrays)
        constants = [(id(value), None if _is_traced(value) else value) for value in trace.consts]

        def evaluate(*operands: Any) -> list[Any]:
            passed = dict(zip(keys, operands[count:], strict=True))
            return jax.core.eval_jaxpr(jaxpr, [passed.get(*own) for own in constants], *operands[:count])

        return evaluate

    leaves, structure = jax.tree.flatten(results)
    call = Call(evaluator(member), evaluator(traces[1]) if may_spread else None, leaves, mesh)
    return jax.tree.unflatten(structure, call(*arrays, *closed.values()))
