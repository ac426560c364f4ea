"""Which code answers a verb, given the model and the method."""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from jaxinf import families, hmm, kalman, mixtures, propagation, statespace, switching
from jaxinf._core.algorithm import Algorithm
from jaxinf._core.arguments import as_key
from jaxinf._core.parallel import Parallel, Sequential, block_of
from jaxinf.families import Expandable
from jaxinf.hmm import HMM
from jaxinf.kalman import LinearGaussianSSM
from jaxinf.learning.family import Family
from jaxinf.linearized import Unscented
from jaxinf.observed import VAR, MarkovChain, chain, var
from jaxinf.particle import Particle
from jaxinf.statespace import Density, GeneralSSM, NonlinearSSM
from jaxinf.statespace.learning import ApproximateFamily
from jaxinf.switching import SwitchingSSM
from jaxinf.switching.particles import RaoBlackwellized

Model = Any
# A model's package has the verbs that are exact for it.
ENGINES: dict[type, ModuleType] = {
    LinearGaussianSSM: kalman,
    HMM: hmm,
    Expandable: families,
    MarkovChain: chain,
    VAR: var,
    NonlinearSSM: statespace,
    GeneralSSM: statespace,
    SwitchingSSM: switching,
}
# These have a key of their own, or find one in the belief.
_WITHOUT_KEY = ("sample_posterior", "update", "predict")
# The exact engines take `Parallel` or `Sequential` for these, as the keyword `method`.
_ORDERED = ("filter", "smooth", "log_likelihood", "decode")


def default_method(model: Model, name: str = "filter") -> Algorithm | None:
    """The algorithm for the verbs that a model has no exact form of."""
    if isinstance(model, GeneralSSM):
        return Particle()
    if isinstance(model, NonlinearSSM):
        if any(isinstance(part, Density) for part in vars(model).values()):
            return Particle()
        if isinstance(model.emission, propagation.likelihoods.Likelihood):
            return propagation.default_method(model, name)
        return Unscented()
    if isinstance(model, SwitchingSSM):
        return switching.GPB2()
    return None


def verb(name: str, model: Model, method: Any, inputs: Any, key: Any = None) -> Callable[..., Any]:
    """The function that answers a verb, with the inputs and the key filled in."""
    engine, kind, words = engine_of(model), type(model).__name__, name.replace("_", " ")
    if mixtures.has_mixture(model):
        engine, kind = mixtures, f"{kind} with a GaussianMixture"
        mixtures.expect_method(model, method)
    if method is None and not hasattr(engine, name):
        if name in ("update", "predict") and engine is statespace:
            raise ValueError(f"belief is not one of a {kind}: expected what begin gives for this model")
        method = default_method(model, name)
        if not hasattr(method, name):
            raise ValueError(f"model is of type {kind}, which has no {words}")
    if isinstance(method, type) and issubclass(method, Algorithm):
        raise ValueError(
            f"method is the class {method.__name__}: expected an instance, {method.__name__}(...)"
        )
    if not (method is None or isinstance(method, Algorithm)):
        raise ValueError(f"method is {method!r}: expected None, or an algorithm such as jaxinf.Extended()")
    if isinstance(method, Particle) and isinstance(model, SwitchingSSM):
        method = RaoBlackwellized(method)
        if not hasattr(method, name):
            raise ValueError(f"method is Particle, which has no {words} for a SwitchingSSM: use GPB2()")
    options: dict[str, Any] = {} if inputs is None else {"inputs": inputs}
    if isinstance(method, Parallel | Sequential):
        _expect_order(method, name, engine, kind)
        options["method"], method = method, None
    if method is not None and not hasattr(method, name):
        raise ValueError(f"method is {type(method).__name__}, which has no {words}")
    if inputs is not None and isinstance(model, HMM):
        raise ValueError("inputs is given, but an HMM takes none: see InputOutputHMM")

    if method is not None and method.is_random and name not in _WITHOUT_KEY:
        if key is None:
            raise ValueError(f"key is missing, but {type(method).__name__} draws: pass key=jax.random.key(0)")
        options["key"] = as_key(key)
    return functools.partial(getattr(engine if method is None else method, name), **options)


def _expect_order(method: Parallel | Sequential, name: str, engine: ModuleType, kind: str) -> None:
    own = type(method).__name__
    if engine not in (hmm, kalman):
        raise ValueError(f"method is {own}, which takes an HMM or a LinearGaussianSSM, not a {kind}")
    if name not in _ORDERED or not hasattr(engine, name):
        raise ValueError(f"method is {own}, which has no {name.replace('_', ' ')}")
    block_of(method, 1)


def engine_of(model: Model) -> ModuleType:
    """The package that holds the verbs for a model's type."""
    for kind, engine in ENGINES.items():
        if isinstance(model, kind):
            return engine
    names = ", ".join(kind.__name__ for kind in ENGINES).replace(Expandable.__name__, "a relative of HMM")
    raise ValueError(f"model is of type {type(model).__name__}: expected one of {names}")


def family_of(model: Model, method: Any = None, learns_start: bool = False) -> Family:
    """How a model is fitted, when its likelihood comes from that method."""
    engine = engine_of(model)
    if mixtures.has_mixture(model):
        raise ValueError(
            "model has a GaussianMixture, which fit does not take: differentiate log_likelihood instead"
        )
    if isinstance(method, Parallel | Sequential) and engine in (hmm, kalman):
        block_of(method, 1)
        return dataclasses.replace(engine.FAMILY, order=method)
    if engine is statespace:
        method = default_method(model) if method is None else method
        if not (isinstance(method, Algorithm) and hasattr(method, "log_likelihood")):
            raise ValueError(f"inference is {method!r}: expected an algorithm such as jaxinf.Extended()")
        return ApproximateFamily.of(method, learns_start)
    if engine is switching:
        return switching.FAMILY.by(method)
    if method is not None:
        raise ValueError(f"inference is given, but a {type(model).__name__} is fitted by its default method")
    return engine.FAMILY


@dataclasses.dataclass(frozen=True)
class Families:
    """`family_of` with one method, in a form that can be a static argument."""

    chosen: ApproximateFamily | None

    @classmethod
    def of(cls, method: Any) -> "Families":
        """For a method, or None for each model's default."""
        return cls(None if method is None else ApproximateFamily.of(method))

    def __call__(self, model: Model) -> Family:
        return family_of(model, self.chosen and self.chosen.method)
