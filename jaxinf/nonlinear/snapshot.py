"""Cache keys for objects that can change. JAX's own are blind to a change in place."""

import hashlib
import pickle
import types
from collections.abc import Hashable
from typing import Any

import jax

_PROTOCOL = 5  # writes large arrays without copying them
_CONSTANT = int | str | bytes | types.FunctionType | type | types.ModuleType


class ByIdentity:
    """A hashable stand-in for any object. It keeps the object alive, so that no other can take its `id`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.value is self.value


def snapshot(value: Any) -> Hashable:
    """A key that changes with anything that `value` holds, at any depth. Code counts as constant."""
    if isinstance(value, _CONSTANT):
        return None
    digest = hashlib.sha256()
    walker = _Walker(types.SimpleNamespace(write=digest.update))
    try:
        walker.dump(value)
    except (pickle.PicklingError, RecursionError):
        return object()  # equal to no other key, so the residual is traced again
    return digest.digest(), tuple(walker.opaque)


class _Walker(pickle.Pickler):
    """Pickling knows the state of containers, slots, arrays and bound methods, and survives cycles."""

    def __init__(self, sink: Any) -> None:
        super().__init__(sink, _PROTOCOL)
        self.opaque: list[ByIdentity] = []

    def persistent_id(self, obj: Any) -> int | None:
        if isinstance(obj, ByIdentity):
            obj = obj.value
        elif not _is_immutable(obj):
            return None
        self.opaque.append(ByIdentity(obj))
        return len(self.opaque)

    def reducer_override(self, obj: Any) -> Any:
        try:
            parts = obj.__reduce_ex__(_PROTOCOL)
        except Exception:
            parts = None  # a lock, a file or the like, whose class may raise anything
        return parts if isinstance(parts, tuple) else (id, (ByIdentity(obj),))


def _is_immutable(value: Any) -> bool:
    """Whether an object is code or belongs to JAX, whose arrays must stay on their device."""
    is_code = isinstance(value, types.FunctionType | type | types.ModuleType) or value is id
    return is_code or isinstance(value, jax.Array) or type(value).__module__.startswith(("jax.", "jaxlib."))
