"""The records that linear-Gaussian models are built from."""

from typing import Any

from jaxinf._core.records import record


@record
class Gaussian:
    """The distribution N(mean, cov).

    Attributes:
        mean: shape (n,).
        cov: shape (n, n), symmetric positive semidefinite. Zero variances are allowed.

    Axes of length one may be left out, so a scalar Gaussian is `Gaussian(0.0, 1.0)`.
    """

    mean: Any
    cov: Any


@record
class LinearGaussian:
    """The conditional p(y | x, u) = N(matrix x + bias + input_matrix u, cov).

    Attributes:
        matrix: shape (m, n).
        cov: shape (m, m), symmetric positive semidefinite. Zero variances are allowed.
        bias: shape (m,), or None.
        input_matrix: shape (m, k), or None.

    Axes of length one may be left out. In a sequence model any field may be a `TimeVarying`.
    """

    matrix: Any
    cov: Any
    bias: Any = None
    input_matrix: Any = None


@record
class TimeVarying:
    """A parameter with one value for each step, stacked along a first axis.

    For T observations an emission's parameter has T values. A transition's has T − 1, and value t governs
    the move from step t to step t + 1.
    """

    values: Any
