"""The switching linear-Gaussian model."""

from typing import Any

from jaxinf._core.records import record
from jaxinf.kalman import LinearGaussianSSM


@record
class SwitchingSSM:
    """A Markov chain of regimes s[t], each of which is a linear-Gaussian model of the same state.

    Regime s[t] governs the move into step t and emission t, and s[0] picks the initial Gaussian.

    Attributes:
        initial: shape (regimes,), the distribution of s[0]; or `Stationary()`.
        transition: shape (regimes, regimes), from row to column; or a `TimeVarying` of these.
        regimes: a `LinearGaussianSSM`. A parameter with a first axis of regimes has a value for each, and one
            without is shared. In a `TimeVarying` that axis follows time. The square `transition.matrix` and
            `emission.cov` give the sizes, so no shape can be read in two ways. `Stationary()` as its start
            gives each regime the distribution that it would settle to alone.

    Reference: Bishop, Pattern Recognition and Machine Learning, section 13.3.3.

    >>> import jax, jaxinf as ji
    >>> calm_or_wild = ji.LinearGaussian(1.0, [0.01, 1.0])
    >>> regimes = ji.LinearGaussianSSM(ji.Gaussian(0.0, 1.0), calm_or_wild, ji.LinearGaussian(1.0, 0.1))
    >>> model = ji.SwitchingSSM([1, 0], [[0, 1], [1, 0]], regimes)
    >>> ji.sample(jax.random.key(0), model, 4).regimes.tolist()
    [0, 1, 0, 1]
    """

    initial: Any
    transition: Any
    regimes: LinearGaussianSSM
