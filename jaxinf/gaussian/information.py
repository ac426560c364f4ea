"""A Gaussian in information form, which may know nothing about some directions."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxinf._core.arguments import as_array, as_count, as_float, expect_shape, float_dtype, reshaped
from jaxinf._core.records import record
from jaxinf._core.status import Check, Status, refuse_invalid
from jaxinf.gaussian import information_algebra as algebra
from jaxinf.gaussian import information_graph as graph
from jaxinf.gaussian.distributions import Gaussian, LinearGaussian, TimeVarying
from jaxinf.gaussian.information_algebra import Form


@record
class InformationNullSpace:
    """The directions about which an `InformationGaussian` knows nothing.

    Attributes:
        basis: its first `dimension` columns span them, and the others are zero. Each of the first moves one
            coordinate by 1, which the other columns leave alone.
        dimension: their number, or −1 if the form is not valid.
        determined: whether each coordinate has a finite variance, since no such direction moves it.
    """

    basis: Float[Array, "n n"]
    dimension: Int[Array, ""]
    determined: Bool[Array, " n"]


@record
class InformationGaussian:
    """The density proportional to exp(−½ xᵀ matrix x + vectorᵀx).

    Attributes:
        matrix: Ω = cov⁻¹, shape (n, n), symmetric positive semidefinite. It may be singular.
        vector: ξ = Ω mean, shape (n,).

    `a * b` and `a / b` multiply and divide densities. They, `update`, `condition` and `embed` also take an
    indefinite Ω. Coordinates are chosen by an index, a list or array of indices, a slice or a boolean mask. A
    bad value raises `ValueError` in a plain call, and gives NaN under a transformation.

    Reference: Koller and Friedman, Probabilistic Graphical Models, sections 7.1 and 14.2.

    >>> import jaxinf as ji
    >>> step = ji.InformationGaussian([[4, -4], [-4, 4]], [-8, 8])  # x₁ − x₀ is 2, give or take 0.5
    >>> second = step.condition(0, 10)
    >>> print(second.vector / second.matrix[0])
    [12.]
    """

    matrix: Any
    vector: Any

    @staticmethod
    def flat(size: int, dtype: Any = None) -> "InformationGaussian":
        """No information about `size` coordinates."""
        size = as_count(size, "size")
        # Weakly typed by default, so that it follows the dtype of what it meets.
        return InformationGaussian(jnp.full((size, size), 0.0, dtype), jnp.full(size, 0.0, dtype))

    @staticmethod
    def from_moments(gaussian: Gaussian) -> "InformationGaussian":
        """The information form of N(mean, cov). An infinite variance is no information; zero has no form."""
        _expect(gaussian, "gaussian", Gaussian)
        cov, mean = _square(gaussian.cov, gaussian.mean, "cov", "mean", float_dtype(gaussian))
        return _result(algebra.from_moments(mean, cov), "mean")

    def to_moments(self, of: Any = None) -> Gaussian:
        """The mean and covariance of x, or of `of @ x` for a matrix of shape (m, n).

        What Ω does not determine has variance `inf` and zeros for its covariances. The mean is then one of
        the modes.
        """
        form = self._form(of)
        if of is not None:
            of = _rows(of, "of", form)
        return _checked(algebra.to_moments(form, of), "of")

    def __mul__(self, other: "InformationGaussian") -> "InformationGaussian":
        if not isinstance(other, InformationGaussian):
            return NotImplemented
        return _result(algebra.multiply(*self._with(other)))

    def __truediv__(self, other: "InformationGaussian") -> "InformationGaussian":
        if not isinstance(other, InformationGaussian):
            return NotImplemented
        return _result(algebra.divide(*self._with(other)))

    def update(
        self, sensor: LinearGaussian, observation: Any, *, inputs: Any = None
    ) -> "InformationGaussian":
        """The posterior after `sensor` gave `observation`, of shape (m,). NaN marks a missing coordinate."""
        _expect(sensor, "sensor", LinearGaussian)
        if any(isinstance(field, TimeVarying) for field in vars(sensor).values()):
            raise ValueError("sensor has a TimeVarying field: expected the values for one step")
        if (inputs is None) != (sensor.input_matrix is None):
            raise ValueError("only one of inputs and sensor.input_matrix is given: expected both or neither")
        form = self._form(sensor, observation, inputs)
        matrix = _rows(sensor.matrix, "sensor.matrix", form)
        m = len(matrix)

        def shaped(value: Any, name: str, *shape: int) -> Any:
            return reshaped(as_float(value, name, matrix.dtype), name, shape, f"sensor.matrix has {m} rows")

        bias = None if sensor.bias is None else shaped(sensor.bias, "sensor.bias", m)
        input_matrix = None
        if inputs is not None:
            inputs = _vector(inputs, "inputs", matrix.dtype)
            input_matrix = shaped(sensor.input_matrix, "sensor.input_matrix", m, len(inputs))
        sensor = LinearGaussian(matrix, shaped(sensor.cov, "sensor.cov", m, m), bias, input_matrix)
        outcome = algebra.update(form, sensor, shaped(observation, "observation", m), inputs)
        return _result(outcome, "observation, inputs or sensor")

    def condition(self, coordinates: Any, values: Any) -> "InformationGaussian":
        """The density of the other coordinates, in their order, given that these have these values."""
        form = self._form(values)
        indices = _not_all(_indices(coordinates, "coordinates", len(form.vector)), form)
        values = as_float(values, "values", form.vector.dtype)
        values = reshaped(values, "values", indices.shape, f"{len(indices)} coordinates are given")
        return _result(algebra.condition(form, indices, values), "values")

    def marginal(self, keep: Any) -> "InformationGaussian":
        """The density of the coordinates `keep`, in the order given: the Schur complement of the others."""
        form = self._form()
        indices = _indices(keep, "keep", len(form.vector))
        if not len(indices):
            raise ValueError("keep is empty: expected at least one coordinate")
        return _result(algebra.marginal(form, indices, keep=True))

    def marginalize(self, remove: Any) -> "InformationGaussian":
        """The `marginal` of all coordinates but these, in their order."""
        form = self._form()
        indices = _not_all(_indices(remove, "remove", len(form.vector)), form)
        return _result(algebra.marginal(form, indices, keep=False))

    def embed(self, coordinates: Any, size: int) -> "InformationGaussian":
        """The same information, about these coordinates of a vector of `size`."""
        form, size = self._form(), as_count(size, "size")
        indices = _indices(coordinates, "coordinates", size)
        expect_shape(indices, "coordinates", form.vector.shape, "each coordinate of the form needs a place")
        return _result(algebra.embed(form, indices, size=size))

    def log_normalizer(self) -> Float[Array, ""]:
        """log ∫ exp(−½ xᵀΩx + ξᵀx) dx, which is `inf` if Ω is singular."""
        return _checked(algebra.log_normalizer(self._form()))

    def log_density(self, x: Any) -> Float[Array, "*batch"]:
        """The normalised log-density at points of shape (..., n). Ω must have full rank."""
        form = self._form(x)
        x, n = as_float(x, "x", form.vector.dtype), len(form.vector)
        x = reshaped(x, "x", (*x.shape[:-1], n), f"the form has {n} coordinates")
        return _checked(algebra.log_density(form, x), "x")

    def rank(self) -> Int[Array, ""]:
        """The number of directions with information above rounding, or −1 if the form is not valid."""
        return _checked(algebra.rank(self._form()))

    def null_space(self) -> InformationNullSpace:
        """The directions without information, and the coordinates that none of them moves."""
        return InformationNullSpace(*_checked(algebra.null_space(self._form())))

    def status(self) -> Int[Array, ""]:
        """`Status.SUCCESS` if this is a Gaussian, proper or not, and else why not. No value raises."""
        return algebra.status_of(self._form())

    def partial_correlations(self) -> Float[Array, "n n"]:
        """The correlation of each pair given all the others, −Ωᵢⱼ / √(Ωᵢᵢ Ωⱼⱼ), and 1 on the diagonal."""
        return _checked(graph.partial_correlations(self._form()))

    def adjacency(self, blocks: Sequence[int] | int | None = None, *, tolerance: Any = None) -> Array:
        """The Markov graph: false for each pair that is independent given the rest, and on the diagonal.

        Args:
            blocks: the sizes of consecutive groups of coordinates, or their one size, for a graph of those.
            tolerance: the largest partial correlation that counts as zero. The default is eps^(2/3).
        """
        form = self._form()
        sizes = None if blocks is None else _block_sizes(blocks, len(form.vector))
        return _checked(graph.adjacency(form, _tolerance(tolerance, form), blocks=sizes))

    def independent(self, a: Any, b: Any, given: Any = (), *, tolerance: Any = None) -> Bool[Array, ""]:
        """Whether every path in the `adjacency` graph from coordinates `a` to `b` passes through `given`.

        If so they are independent given those. If not, only effects that cancel can make them so.
        """
        form = self._form()
        n = len(form.vector)
        sets = [_indices(value, name, n) for name, value in {"a": a, "b": b, "given": given}.items()]
        if sum(map(len, sets)) > n:
            raise ValueError("a, b and given overlap: expected each coordinate in at most one of them")
        return _checked(graph.separated(form, _tolerance(tolerance, form), *sets))

    def _form(self, *others: Any) -> Form:
        return Form(*_square(self.matrix, self.vector, "matrix", "vector", float_dtype(self, others)))

    def _with(self, other: "InformationGaussian") -> tuple[Form, Form]:
        a, b = self._form(other), other._form(self)
        if len(a.vector) != len(b.vector):
            raise ValueError(
                f"the forms have {len(a.vector)} and {len(b.vector)} coordinates: `embed` the smaller one"
            )
        return a, b


def _checked(outcome: tuple[Any, Array], values: str = "") -> Any:
    """The result. In a plain call a failure raises, and `values` names the other numerical arguments."""
    result, status = outcome
    # These are the only arguments whose failure the status does not describe by itself.
    refuse_invalid(
        result,
        status,
        lambda: [
            Check(status != Status.INVALID_INPUTS.value, Status.INVALID_INPUTS, f"{values} is not finite"),
            Check(status != Status.INVALID_OPTION.value, Status.INVALID_OPTION, "tolerance is not in [0, 1)"),
        ],
    )
    return result


def _result(outcome: tuple[Form, Array], values: str = "") -> InformationGaussian:
    return InformationGaussian(*_checked(outcome, values))


def _expect(value: Any, name: str, kind: type) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"{name} is a {type(value).__name__}: expected a jaxinf.{kind.__name__}")


def _vector(value: Any, name: str, dtype: np.dtype) -> Any:
    vector = as_float(value, name, dtype)
    if vector.ndim > 1 or vector.size == 0:
        raise ValueError(
            f"{name} has shape {vector.shape}: expected (n,) with n ≥ 1; use jax.vmap for a batch"
        )
    return vector if vector.ndim else vector.reshape(1)


def _square(matrix: Any, vector: Any, matrix_name: str, vector_name: str, dtype: np.dtype) -> tuple[Any, Any]:
    vector = _vector(vector, vector_name, dtype)
    matrix, n = as_float(matrix, matrix_name, dtype), len(vector)
    return reshaped(matrix, matrix_name, (n, n), f"{vector_name} has {n} entries"), vector


def _rows(value: Any, name: str, form: Form) -> Any:
    """A matrix that maps the form's coordinates."""
    matrix, n = as_float(value, name, form.vector.dtype), len(form.vector)
    count = len(matrix) if matrix.ndim > 1 else matrix.size // n
    return reshaped(matrix, name, (max(count, 1), n), f"the form has {n} coordinates")


def _indices(value: Any, name: str, n: int) -> Any:
    """Distinct indices among n. The values of traced ones are checked when they are known."""
    indices = np.arange(n)[value] if isinstance(value, slice) else as_array(value, name)
    is_traced = isinstance(indices, jax.core.Tracer)
    if indices.dtype == bool:
        if is_traced:
            raise ValueError(f"{name} is a traced mask, but it sets a shape: pass indices, or a NumPy mask")
        expect_shape(indices, name, (n,), f"it is a mask of {n} coordinates")
        indices = np.flatnonzero(indices)
    if indices.ndim > 1 or (indices.size and not jnp.issubdtype(indices.dtype, jnp.integer)):
        raise ValueError(
            f"{name} has shape {indices.shape} and dtype {indices.dtype}: expected indices, a slice or a mask"
        )
    if indices.size > n:
        raise ValueError(f"{name} has {indices.size} indices, but there are only {n} coordinates")
    if not is_traced:
        indices = np.asarray(indices, np.int64)
        if np.any((indices < -n) | (indices >= n)) or np.unique(indices % n).size < indices.size:
            raise ValueError(f"{name} is {indices}: expected distinct indices of {n} coordinates")
    return indices.reshape(-1).astype(np.int32)


def _not_all(indices: Any, form: Form) -> Any:
    if len(indices) == len(form.vector):
        raise ValueError(f"all {len(indices)} coordinates are chosen: expected at least one to be left")
    return indices


def _block_sizes(blocks: Any, n: int) -> tuple[int, ...]:
    sizes = tuple(as_count(size, "a size in blocks") for size in np.ravel(blocks))
    if np.ndim(blocks) == 0:
        sizes *= n // sizes[0]
    if sum(sizes) != n:
        raise ValueError(f"blocks is {blocks}: expected sizes that add up to the {n} coordinates")
    return sizes


def _tolerance(value: Any, form: Form) -> Any:
    dtype = form.vector.dtype
    tolerance = as_float(
        float(jnp.finfo(dtype).eps) ** (2 / 3) if value is None else value, "tolerance", dtype
    )
    expect_shape(tolerance, "tolerance", (), "it is one number")
    return tolerance
