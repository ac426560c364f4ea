"""The dense decompositions and solves that `jnp.linalg` has, for real matrices, without its batched calls."""

from jaxinf._core.lapack.routines import cholesky, eigh, pinv, qr, qr_triangle, solve, solve_triangular, svd

__all__ = ["cholesky", "eigh", "pinv", "qr", "qr_triangle", "solve", "solve_triangular", "svd"]
