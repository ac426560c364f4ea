"""State-space models whose parts may be nonlinear or not Gaussian."""

from typing import Any

from jaxinf._core.records import record


@record
class NonlinearSSM:
    """x[0] ~ initial, x[t] ~ transition(x[t − 1], inputs[t]), y[t] ~ emission(x[t], inputs[t]).

    Attributes:
        initial: a `Gaussian`. Its mean is a vector, a `Manifold` or a pytree of these, and so is the state.
            A covariance has the coordinates of a pytree in the order of `jax.tree.leaves`.
        transition: a `NonlinearGaussian` or a `LinearGaussian`.
        emission: the same, or a distribution that is not Gaussian.

    Reference: Bishop, Pattern Recognition and Machine Learning, section 13.3.3.

    >>> import jax, jax.numpy as jnp, jaxinf as ji
    >>> model = ji.NonlinearSSM(
    ...     initial=ji.Gaussian(1.0, 0.1),
    ...     transition=ji.NonlinearGaussian(lambda x: x - jnp.sin(x) / 10, 0.01),
    ...     emission=ji.NonlinearGaussian(jnp.sin, 0.01),
    ... )
    >>> ji.sample(jax.random.key(0), model, 20).observations.shape
    (20, 1)
    """

    initial: Any
    transition: Any
    emission: Any


@record
class GeneralSSM:
    """A state-space model with any distributions, for particle methods.

    Each part is a `Density`, or whatever a `NonlinearSSM` takes. The state may be any pytree of arrays,
    integers among them.

    Reference: Bishop, Pattern Recognition and Machine Learning, section 13.3.4.
    """

    initial: Any
    transition: Any
    emission: Any
