"""The blocked scan against `lax.scan`, and the default's choice of order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxinf._core.associative import Summaries, blocked_scan

# Maps of x to a x + b modulo a prime do not commute, and forget nothing.
PRIME = 10007
AFFINE = Summaries(
    of=lambda x: x,
    combine=lambda f, g: (g[0] * f[0] % PRIME, (g[0] * f[1] + g[1]) % PRIME),
    apply=lambda carry, f: (f[0] * carry + f[1]) % PRIME,
)


@pytest.mark.parametrize(
    ("steps", "block", "reverse"), [(17, 64, False), (333, 100, True), (333, 4096, False), (65, 32, True)]
)
def test_the_blocked_scan_is_a_scan(steps, block, reverse):
    xs = tuple(np.random.default_rng(0).integers(1, PRIME, (2, steps), dtype=np.int32))

    def step(carry, x):
        return AFFINE.apply(carry, x), carry

    found = jax.jit(lambda xs: blocked_scan(step, AFFINE, jnp.int32(3), xs, block=block, reverse=reverse))(xs)
    for own, expected in zip(found, lax.scan(step, jnp.int32(3), xs, reverse=reverse), strict=True):
        np.testing.assert_array_equal(own, expected)
