"""Factors that arrive a few at a time: checked, and gathered into one stack for each sort."""

import functools
import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxinf._core.arguments import as_array, expect_broadcast
from jaxinf._core.status import refuse_invalid
from jaxinf.gaussian.weights import WEIGHT_KINDS, Covariance, Information
from jaxinf.graph.formulation import as_factor_mask, term_of
from jaxinf.graph.incremental import programs
from jaxinf.graph.incremental.programs import Form, Stored
from jaxinf.graph.incremental.rows import Rows
from jaxinf.graph.indices import within
from jaxinf.graph.model import Factor
from jaxinf.losses import Graduated, Loss
from jaxinf.nonlinear import arguments

BATCH = 8  # new factors are inspected this many at a time, so that one program serves any number


def on_host(value: Any, name: str, dtype: np.dtype, is_real: bool = True) -> np.ndarray:
    """A NumPy array, in `dtype` if it holds floats or `is_real`."""
    if type(value) is np.ndarray and value.dtype == dtype:
        return value
    array = as_array(value, name)
    if isinstance(array, jax.core.Tracer):
        raise ValueError(
            f"{name} is traced, but Incremental runs on the host: use it outside of jit and grad"
        )
    is_float = is_real or array.dtype.kind not in "iub"
    return np.asarray(array, dtype if is_float else None)


class Arrival(NamedTuple):
    """A `Factor` on the host. Those of one sort can share a stack."""

    sort: Hashable
    form: Form
    shared: list[Any]
    indices: list[np.ndarray]
    data: Any
    factor: Factor

    @classmethod
    def of(cls, name: Any, factor: Factor, variables: dict[str, Rows], dtype: np.dtype) -> "Arrival":
        """Raise `ValueError` for indices or data that do not fit."""
        label = f"factors[{name!r}]"
        for kind in factor.kinds:
            if kind not in variables:
                raise ValueError(f"{label} refers to the kind {kind!r}, but there are only {list(variables)}")
        indices = [
            within(own, variables[kind].used, label, kind)
            for kind, own in zip(factor.kinds, factor.indices, strict=True)
        ]
        leaves, structure = arguments.flatten(factor.data)
        leaves = [on_host(leaf, f"the data of {label}", dtype, is_real=False) for leaf in leaves]
        for leaf in leaves:
            if leaf.shape[:1] != (factor.size,):
                raise ValueError(
                    f"the data of {label} has shape {leaf.shape}, but there are {factor.size} factors: "
                    "expected that many along the first axis, and whatever they share in args"
                )
        shared, skeleton = arguments.split(*arguments.flatten((factor.residual, factor.args)), dtype)
        shared = [own if own is None else on_host(own, f"an arg of {label}", dtype, False) for own in shared]
        sort: Any = (
            factor.kinds,
            skeleton,
            tuple((own.shape, own.dtype, own.tobytes()) for own in shared if own is not None),
            structure,
            tuple((leaf.shape[1:], leaf.dtype == bool) for leaf in leaves),
            type(factor.weights) if isinstance(factor.weights, WEIGHT_KINDS) else factor.weights is None,
            arguments.flatten(factor.loss)[1],
        )
        form = Form(name, factor.kinds, skeleton, False)
        return cls(sort, form, shared, indices, structure.unflatten(leaves), factor)


class Admitted(NamedTuple):
    """The factors of an arrival that count."""

    stored: Stored
    weights: Any
    misfits: np.ndarray  # √(2 cost) of each
    is_met: np.ndarray  # to the rounding of its variables


class Group(NamedTuple):
    """All the factors of one sort."""

    sort: Hashable
    form: Form
    shared: list[Any]
    width: int  # of one residual
    rows: Rows | None = None  # of `Stored`, with the weights as they were given

    @classmethod
    def like(cls, arrival: Arrival, variables: dict[str, Rows]) -> "Group":
        """A group without factors."""
        form = arrival.form
        one = [variables[kind].take([0]) for kind in form.kinds], _taken(arrival.data, [0])
        shared = [own if own is None else own.copy() for own in arrival.shared]
        return cls(arrival.sort, form, shared, _residuals.eval_shape(form, shared, *one).shape[1])

    @property
    def code(self) -> Any:
        """What the residuals have in common that a loop defines afresh in each pass."""
        residual, _ = self.form.shared.filled(self.shared)
        residual = getattr(residual, "func", residual)
        return getattr(residual, "__code__", type(residual))

    @property
    def stored(self) -> Stored:
        """All the rows, with the spare ones."""
        assert self.rows is not None
        return self.rows.whole[0]  # type: ignore[no-any-return]

    @property
    def factor(self) -> Factor:
        """The factors as one stack."""
        assert self.rows is not None
        (indices, data, _, loss), weights = self.rows.live
        residual, args = self.form.shared.filled(self.shared)
        return Factor(residual, list(zip(self.form.kinds, indices, strict=True)), data, args, weights, loss)

    def admit(self, arrival: Arrival, variables: dict[str, Rows], dtype: np.dtype) -> Admitted | None:
        """The factors that no mask switches off. Raise `ValueError` unless each has a finite cost."""
        name, count = arrival.form.name, arrival.factor.size
        given = arrival.indices, arrival.data, *self._options(arrival, dtype)
        places = np.arange(count)
        if (mask := as_factor_mask(arrival.factor.mask, name, count)) is not None:
            places = np.flatnonzero(on_host(mask, f"the mask of factors[{name!r}]", dtype, is_real=False))
            if not len(places):
                return None

        def inspected(chosen: np.ndarray) -> Any:
            indices, *rest = _taken(given, chosen)
            own = [variables[kind].take(i) for kind, i in zip(self.form.kinds, indices, strict=True)]
            return programs.inspect(self.form._replace(has_repeats=False), self.shared, own, *rest)

        batches = np.resize(places, (-(-len(places) // BATCH), BATCH))
        table = np.concatenate([np.asarray(own) for own in map(inspected, batches)])[: len(places)]
        status, misfits, is_rounding, root = *table[:, :3].T, table[:, 3:]
        if status.any():
            options = programs.weighing(name, *given[2:])._replace(mask=mask)
            refuse_invalid(None, status.max(), lambda: term_of(options, (count, self.width), dtype)[1])
        if not np.isfinite(misfits).all():
            raise ValueError(
                f"factors[{name!r}] has a residual or Jacobian that is NaN or infinite at the present values "
                f"(first at index [{places[np.argmin(np.isfinite(misfits))]}])"
            )
        indices, data, weights, loss = given if mask is None else _taken(given, places)
        if isinstance(weights, Covariance | Information):
            root = root.reshape(-1, self.width, self.width)
        return Admitted(Stored(indices, data, root, loss), weights, misfits, is_rounding > 0)

    def extended(self, new: Admitted) -> "Group":
        """The group with further factors."""
        rows, form = self.rows, self.form
        if rows is None:
            first, weights = _taken((new.stored, new.weights), [0])
            rows = Rows.empty((first._replace(root=np.zeros_like(first.root)), weights))
        slots = itertools.combinations(zip(form.kinds, new.stored.indices, strict=True), 2)
        if any(a == b and (i == j).any() for (a, i), (b, j) in slots):
            form = form._replace(has_repeats=True)
        return self._replace(form=form, rows=rows.appended((new.stored, new.weights)))

    def _options(self, arrival: Arrival, dtype: np.dtype) -> tuple[Any, Any]:
        """The weights and the loss, with a row for each factor."""
        factor, label = arrival.factor, f"factors[{arrival.form.name!r}]"

        def spread(tree: Any, name: str, *shape: int) -> Any:
            def whole(leaf: Any) -> np.ndarray:
                array = on_host(leaf, name, dtype)
                if len(shape) == 3 and array.shape[-2:] != shape[1:]:
                    raise ValueError(
                        f"{name} has shape {array.shape}: expected matrices of shape {shape[1:]}"
                    )
                if array.shape == shape:
                    return array
                return np.broadcast_to(expect_broadcast(array, name, shape, "those for these factors"), shape)

            return jax.tree.map(whole, tree, is_leaf=lambda node: isinstance(node, list | tuple))

        if not isinstance(factor.loss, Loss | Graduated | None):
            raise ValueError(f"the loss of {label} is {factor.loss!r}: expected a loss such as Huber(1.0)")
        widths = (self.width,) * (1 + isinstance(factor.weights, Covariance | Information))
        return (
            spread(factor.weights, f"the weights of {label}", factor.size, *widths),
            spread(factor.loss, f"a parameter of the loss of {label}", factor.size),
        )


@functools.partial(jax.jit, static_argnums=0)
def _residuals(form: Form, shared: list[Any], variables: list[Any], data: Any) -> jax.Array:
    stack, _, values = programs.stack_on(form, shared, variables, data)
    return stack(values)


def _taken(tree: Any, indices: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.take(indices, axis=0), tree)
