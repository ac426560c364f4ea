"""A call that stays closed under `vmap` and derivatives, and becomes a `shard_map` when it is lowered.

XLA cannot split a batch of loops without communication: they end together, and a CPU takes their members in
turn. Nor do loops that start from constants pass the checks of explicit axes, or of varying ones. So the
function is traced for one member on one device, where none of that shows, and the batch axes are noted.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaxinf._core.devices import open_axes

Flat = Callable[..., list[Array]]


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A function from arrays to arrays, and the batches around it."""

    member: Flat  # for one device
    whole: Flat | None  # the same, with its rows spread over the mesh. It serves if no batch is split
    results: Sequence[jax.ShapeDtypeStruct]  # for one member
    mesh: AbstractMesh
    # For each batch from the outermost, which operands have its axis. These axes come first.
    batches: tuple[tuple[bool, ...], ...] = ()

    def __call__(self, *operands: Array) -> list[Array]:
        # With the same varying axes on every operand, JAX sums the gradient of one that is shared.
        axes = frozenset().union(*map(varying_axes, operands))
        lacking = (tuple(axes - varying_axes(operand)) for operand in operands)
        pairs = zip(operands, lacking, strict=True)
        return _call.bind(*(lax.pcast(x, own, to="varying") if own else x for x, own in pairs), call=self)

    def changed(self, change: Callable[[Flat], Flat], results: Any, like: Sequence[int | None]) -> "Call":
        """The call of `change(function)`. Each operand is batched `like` an old one, or like a result."""
        batches = tuple(tuple(place is None or own[place] for place in like) for own in self.batches)
        return Call(change(self.member), self.whole and change(self.whole), results, self.mesh, batches)

    def depth(self, place: int, before: int | None = None) -> int:
        """The number of batch axes of an operand, up to some batch."""
        return sum(own[place] for own in self.batches[:before])

    def layout(self, types: Sequence[Any]) -> tuple[tuple[int, ...], list[tuple[str, ...]]]:
        """The size of each batch, and the explicit axes that split it."""
        sizes, axes = [], []
        for level, own in enumerate(self.batches):
            found = [(types[i], self.depth(i, level)) for i, has in enumerate(own) if has]
            sizes.append(found[0][0].shape[found[0][1]])
            axes.append(max((tuple(jax.tree.leaves(kind.sharding.spec[at])) for kind, at in found), key=len))
        return tuple(sizes), axes


def varying_axes(array: Any) -> frozenset[str]:
    """The axes of a `shard_map` along which an array's type says that it differs."""
    kind = jax.typeof(array)
    return frozenset(kind.manual_axis_type.varying)


def one_device(mesh: AbstractMesh) -> Any:
    """The context in which to trace `Call.member`."""
    return jax.sharding.use_abstract_mesh(
        mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))
    )


def _spec(axes: Sequence[tuple[str, ...]], rank: int = 0) -> PartitionSpec:
    return PartitionSpec(*(own or None for own in axes), *(None,) * rank)


def _types(*types: Any, call: Call) -> list[Any]:
    sizes, axes = call.layout(types)
    return [
        types[0].update(
            shape=sizes + result.shape,
            dtype=result.dtype,
            weak_type=False,
            sharding=NamedSharding(call.mesh, _spec(axes, result.ndim)),
        )
        for result in call.results
    ]


def _opened(*operands: Array, call: Call) -> list[Array]:
    mesh, (sizes, explicit) = call.mesh, call.layout([jax.typeof(operand) for operand in operands])
    axes = list(explicit)
    # How automatic axes split the operands is not known yet. The outermost batch that can takes each.
    for name in mesh.auto_axes:
        for level, size in enumerate(sizes):
            if size % math.prod(mesh.shape[own] for own in (*axes[level], name)) == 0:
                axes[level] += (name,)
                break

    def mapped(function: Any) -> Any:
        for own in reversed(call.batches):
            function = jax.vmap(function, tuple(0 if has else None for has in own))
        return function

    def specs(axes: list[tuple[str, ...]]) -> tuple[PartitionSpec, ...]:
        by_operand = (
            [own for own, has in zip(axes, call.batches, strict=True) if has[i]] for i in range(len(operands))
        )
        return tuple(map(_spec, by_operand))

    if not open_axes(mesh):
        return mapped(call.member)(*operands)
    with jax.sharding.use_abstract_mesh(mesh):
        if call.whole is not None and not any(axes):
            return mapped(call.whole)(*operands)
        if mesh.explicit_axes:
            operands = jax.sharding.reshard(operands, specs(explicit))
        return jax.shard_map(
            mapped(call.member),
            in_specs=specs(axes),
            out_specs=_spec(axes),
            axis_names=frozenset(open_axes(mesh)),
            check_vma=False,
        )(*operands)


def _lower(context: Any, *operands: Any, call: Call) -> Any:
    # The member was traced without varying axes.
    types = [
        jax.core.ShapedArray(own.shape, own.dtype, own.weak_type, sharding=own.sharding)
        for own in context.avals_in
    ]
    return mlir.lower_fun(_opened, multiple_results=True)(
        context.replace(avals_in=types), *operands, call=call
    )


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, call: Call) -> tuple[Any, list[int]]:
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    wider = dataclasses.replace(call, batches=(tuple(axis is not None for axis in axes), *call.batches))
    return wider(*moved), [0] * len(call.results)


def _with(values: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> list[Any]:
    replaced = dict(zip(places, others, strict=True))
    return [replaced.get(place, value) for place, value in enumerate(values)]


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> tuple[Any, list[Any]]:
    count, results = len(operands), call(*operands)
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    smooth = [i for i, result in enumerate(call.results) if jnp.issubdtype(result.dtype, jnp.inexact)]

    def derivative(function: Flat) -> Flat:
        def along(*given: Array) -> list[Array]:
            def part(*own: Array) -> list[Array]:
                found = function(*_with(given[:count], moving, own))
                return [found[i] for i in smooth]

            return jax.jvp(part, tuple(given[i] for i in moving), given[count:])[1]

        return along

    linear = call.changed(derivative, [call.results[i] for i in smooth], [*range(count), *moving])
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    return results, _with(zeros, smooth, linear(*operands, *(tangents[i] for i in moving)))


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call) -> list[Any]:
    linear = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    known = [i for i in range(len(operands)) if i not in linear]
    used = [i for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]
    if not used:
        return [None] * len(operands)
    types = [operands[i].aval for i in linear]
    shapes = [
        jax.ShapeDtypeStruct(t.shape[call.depth(i) :], t.dtype) for i, t in zip(linear, types, strict=True)
    ]

    def transposed(function: Flat) -> Flat:
        def pull(*given: Array) -> list[Array]:
            def part(*own: Array) -> list[Array]:
                found = function(*_with(operands, known + linear, given[: len(known)] + own))
                return [found[i] for i in used]

            zeros = (jnp.zeros(shape.shape, shape.dtype) for shape in shapes)
            return list(jax.vjp(part, *zeros)[1](list(given[len(known) :])))

        return pull

    backward = call.changed(transposed, shapes, [*known, *(None for _ in used)])
    pulled = backward(*(operands[i] for i in known), *(cotangents[i] for i in used))
    shared = ([level for level, own in enumerate(call.batches) if not own[i]] for i in linear)
    return _with(
        [None] * len(operands), linear, [x.sum(axes) for x, axes in zip(pulled, shared, strict=True)]
    )


_call = Primitive("jaxinf_sharded_call")
_call.multiple_results = True
_call.def_abstract_eval(_types)
_call.def_impl(lambda *operands, call: jax.jit(lambda *own: _call.bind(*own, call=call))(*operands))
mlir.register_lowering(_call, _lower)
batching.primitive_batchers[_call] = _batch
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
