"""Dense kernels for small matrices."""
