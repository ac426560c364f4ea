"""The blocked scan against `lax.scan`, and the default's choice of order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxinf as ji
from jaxinf._core.associative import Summaries, blocked_scan
from jaxinf._core.parallel import Parallel, Sequential, in_order, in_order_with_derivatives

# Maps of x to a x + b modulo a prime do not commute, and forget nothing.
PRIME = 10007
AFFINE = Summaries(
    of=lambda x: x,
    combine=lambda f, g: (g[0] * f[0] % PRIME, (g[0] * f[1] + g[1]) % PRIME),
    apply=lambda carry, f: (f[0] * carry + f[1]) % PRIME,
)


@pytest.mark.parametrize(
    ("steps", "block", "reverse"), [(3, 2, False), (333, 100, True), (333, 4096, False), (65, 32, True)]
)
def test_the_blocked_scan_is_a_scan(steps, block, reverse):
    xs = tuple(np.random.default_rng(0).integers(1, PRIME, (2, steps), dtype=np.int32))

    def step(carry, x):
        return AFFINE.apply(carry, x), carry

    found = jax.jit(lambda xs: blocked_scan(step, AFFINE, jnp.int32(3), xs, block=block, reverse=reverse))(xs)
    for own, expected in zip(found, lax.scan(step, jnp.int32(3), xs, reverse=reverse), strict=True):
        np.testing.assert_array_equal(own, expected)


@pytest.mark.parametrize(
    ("method", "platform", "steps", "states", "batch", "is_parallel"),
    [
        (None, "cuda", 1000, 4, (), True),
        (None, "tpu", 1000, 4, (16, 16), True),
        (None, "cuda", 1000, 4, (32, 32), False),
        (None, "cuda", 100, 4, (), False),
        (None, "cuda", 1000, 64, (), False),
        (None, "cpu", 1000, 4, (), False),
        (Sequential(), "cuda", 1000, 4, (), False),
        (Parallel(), "cpu", 10, 64, (32, 32), True),
    ],
)
def test_the_default_goes_by_platform_and_size(
    monkeypatch, method, platform, steps, states, batch, is_parallel
):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    function = in_order(method, jnp.cos, lambda _, x: jnp.tanh(x), steps, states)
    for _ in batch:
        function = jax.vmap(function)
    text = jax.jit(function).trace(np.ones(batch, np.float32)).lower(lowering_platforms=(platform,)).as_text()
    assert ("stablehlo.tanh" in text, "stablehlo.cosine" in text) == (is_parallel, not is_parallel)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(lax, "platform_dependent", lambda *args, cpu, default: default(*args))


@pytest.mark.parametrize(("members", "slope"), [(2, 3), (1000, 2)])
def test_the_default_counts_a_batch_under_derivatives(as_on_a_gpu, members, slope):
    function = in_order_with_derivatives(None, lambda x: 2 * x, lambda _, x: 3 * x, steps=1000, states=4)
    for slopes in jax.vmap(jax.grad(function)), jax.grad(lambda xs: jax.vmap(function)(xs).sum()):
        np.testing.assert_array_equal(jax.jit(slopes)(np.ones(members, np.float32)), slope)


@pytest.mark.parametrize(("batch", "block"), [((), 65536), ((8,), 65536), ((16, 32), 2048), ((4096,), 256)])
def test_the_members_of_a_batch_share_the_default_block(as_on_a_gpu, batch, block):
    function = in_order(None, lambda x: x, lambda block, x: x + block, steps=10**6, states=2)
    for _ in batch:
        function = jax.vmap(function)
    np.testing.assert_array_equal(jax.jit(function)(np.zeros(batch, np.float32)), block)


def test_the_default_takes_a_batch_that_an_emission_closes_over(as_on_a_gpu):
    def log_likelihood(precision):
        emission = ji.emissions.Custom(lambda mean, y: -precision * (y - mean) ** 2, [1.0])
        return ji.log_likelihood(ji.HMM([1.0], [[1.0]], emission), np.zeros(256, np.float32))

    assert jax.eval_shape(jax.vmap(log_likelihood), np.ones(3, np.float32)).shape == (3,)
