"""Independent Gaussian observations as a family: quick to compile, and with every answer in closed form."""

from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.stats import multivariate_normal

import jaxinf as ji
from jaxinf._core.status import Check
from jaxinf.learning.family import Family
from jaxinf.learning.patterns import Kind, Pattern, Patterns


@ji.record
class Independent:
    mean: Any  # of shape (coordinates,) or (time, coordinates)
    cov: Any


class IndependentFamily(Family):
    def prepared(self, model, data, dtype):
        return jax.tree.map(lambda leaf: leaf.astype(dtype), model)

    def patterns(self, model):
        return Patterns(
            mean=Pattern.free(Kind.REAL, model.mean.shape), cov=Pattern.free(Kind.COVARIANCE, model.cov.shape)
        )

    def checks(self, model, observations, inputs):
        return [Check(~jnp.isinf(observations), ji.Status.INVALID_OBSERVATIONS, "observations is infinite")]

    def log_likelihood(self, model, observations, inputs):
        seen = ~jnp.isnan(observations).any(1)
        offsets = jnp.where(seen[:, None], observations, 0) - jnp.atleast_2d(model.mean)
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return jnp.where(seen, multivariate_normal.logpdf(offsets, 0 * offsets[0], model.cov), 0).sum()


ENGINE = SimpleNamespace(FAMILY=IndependentFamily())
