"""Random numbers for many particles at once.

On a CPU, `jax.random` runs Threefry's rounds as a loop over whole arrays. Written out, they fuse with what
uses them.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinf._core.kernel import fenced

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
# The series of sin(x) / x, which has all the digits of float32 up to a right angle.
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(7))]


def seed_of(key: Array) -> Array:
    """Two words, from a key of any kind."""
    return jax.random.bits(key, (2,), np.uint32)


@jax.jit
def words(seed: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """Two random words for each pair of counters, by Threefry-2x32 with 20 rounds."""
    keys = seed[0], seed[1], seed[0] ^ seed[1] ^ np.uint32(0x1BD11BDA)
    a, b = jnp.broadcast_arrays(a + keys[0], b + keys[1])
    for group in range(5):
        for bits in _ROTATIONS[group % 2]:
            a = lax.add(a, b)
            rotated = lax.shift_left(b, np.uint32(bits)), lax.shift_right_logical(b, np.uint32(32 - bits))
            b = lax.bitwise_xor(a, lax.bitwise_or(*rotated))
        a, b = lax.add(a, keys[(group + 1) % 3]), lax.add(b, keys[(group + 2) % 3] + np.uint32(group + 1))
    return a, b


def seeds_for(seed: Array, steps: Array, count: int) -> Array:
    """`count` independent seeds for each step, of shape (*steps, count, 2)."""
    uses = lax.broadcasted_iota(np.uint32, (*steps.shape, count), steps.ndim)
    return jnp.stack(words(seed, steps.astype(np.uint32)[..., None], uses), -1)


def word_pairs(seed: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Two arrays of random words."""
    return words(seed, lax.iota(np.uint32, math.prod(shape)).reshape(shape), np.uint32(0))


def uniforms(seed: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Uniform between 0 and 1, and neither."""
    high, low = word_pairs(seed, shape)
    if dtype == np.float32:
        return ((high >> 9).astype(np.int32).astype(dtype) + 0.5) * 2.0**-23
    return (high.astype(dtype) + ((low >> 12).astype(dtype) + 0.5) * 2.0**-20) * 2.0**-32


def normals(seed: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Standard normal, by Box and Muller. They are drawn in float32, whose logarithm a CPU vectorises."""
    draw = functools.partial(_normals, shape)
    # Fused with wider numbers, they would fill half of each vector.
    return lax.platform_dependent(seed, cpu=fenced(draw), default=draw).astype(dtype)


def _normals(shape: tuple[int, ...], seed: Array) -> Array:
    a, b = (word.astype(np.int32) for word in word_pairs(seed, (math.prod(shape),)))
    radius = jnp.sqrt(-2 * jnp.log(((a & 0x7FFFFFFF).astype(np.float32) + 0.5) * 2.0**-31))
    angle = b.astype(np.float32) * (math.pi * 2.0**-32)
    sine = functools.reduce(lambda total, term: total * angle**2 + term, _SINE) * angle
    return (radius * sine).reshape(shape)


def keys(seed: Array, count: int) -> Array:
    """Keys of JAX's default kind, for a user's sampler."""
    (size,) = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))).shape
    return jax.random.wrap_key_data(jnp.concatenate(word_pairs(seed, (count, -(-size // 2))), 1)[:, :size])
