"""A first division of observations into groups, which does not depend on their units."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxinf._core.maths import divide_or_zero, einsum

_CANDIDATES = 4
_LLOYD_STEPS = 10


def clustered(
    features: Float[Array, "time feature"],
    weights: Float[Array, " time"],
    count: int,
    blur: float,
    key: Array,
) -> Float[Array, "time cluster"]:
    """The share of each step in each cluster of k-means, with the clusters in the order of the first feature.

    The seeds are those of greedy k-means++ (Arthur and Vassilvitskii, 2007). Features are standardised, and
    distances are taken over those that are not NaN. The share `blur` of each step is dealt out at random.
    """
    seen = ~jnp.isnan(features)
    used, values = jnp.where(seen, weights[:, None], 0), jnp.where(seen, features, 0)
    shares = divide_or_zero(used, used.sum(0, keepdims=True))
    values = jnp.where(seen, values - (shares * values).sum(0, keepdims=True), 0)
    values = divide_or_zero(values, jnp.sqrt((shares * values * values).sum(0, keepdims=True)))

    def distances(centres: Array) -> Float[Array, "time centre"]:
        return jnp.where(seen[:, None], (values[:, None] - centres[None]) ** 2, 0).sum(2)

    def seed(nearest: Array, key: Array) -> tuple[Array, Array]:
        odds = weights * jnp.where(nearest < jnp.inf, nearest, 1)
        candidates = values[jax.random.choice(key, len(values), (_CANDIDATES,), p=odds)]
        nearer = jnp.minimum(nearest[:, None], distances(candidates))
        # The first seed is left to chance, or it would always be the one in the middle.
        best = jnp.where(nearest[0] < jnp.inf, (weights[:, None] * nearer).sum(0).argmin(), 0)
        return nearer[:, best], candidates[best]

    def assigned(centres: Array) -> Array:
        return jax.nn.one_hot(distances(centres).argmin(1), count, dtype=values.dtype)

    def improved(_: Array, centres: Array) -> Array:
        sums, sizes = einsum("tk,ntf->nkf", assigned(centres), jnp.stack([used * values, used]))
        return jnp.where(sizes > 0, divide_or_zero(sums, sizes), centres)

    keys = jax.random.split(key, count + 1)
    centres = lax.scan(seed, jnp.full_like(weights, jnp.inf), keys[1:])[1]
    centres = lax.fori_loop(0, _LLOYD_STEPS, improved, centres)
    labels = assigned(centres[jnp.argsort(centres[:, 0])])
    if not blur:
        return labels
    noise = 1 - jax.random.uniform(keys[0], labels.shape, labels.dtype)
    return (1 - blur) * labels + blur * noise / noise.sum(1, keepdims=True)


def with_floor(
    weights: Float[Array, "time cluster"], among: Float[Array, " time"], share: float = 0.1
) -> Array:
    """The weights with this share of an average step in each cluster, so that none is empty or collapses."""
    return weights + share * divide_or_zero(among, among.sum())[:, None]
