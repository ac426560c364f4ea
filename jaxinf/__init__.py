"""Differentiable probabilistic inference in JAX."""
