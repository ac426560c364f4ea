"""Test functions of Moré, Garbow and Hillstrom (ACM TOMS 7, 1981), with their standard starts."""

import jax.numpy as jnp
import numpy as np


def count(n, x):
    return jnp.arange(1, n + 1, dtype=x.dtype)


def rosenbrock(x):
    return jnp.concatenate([10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]])


def freudenstein_roth(x):
    a, b = x
    return jnp.stack([a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b])


def powell_badly_scaled(x):
    return jnp.stack([1e4 * x[0] * x[1] - 1, jnp.exp(-x[0]) + jnp.exp(-x[1]) - 1.0001])


def brown_badly_scaled(x):
    return jnp.stack([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2])


def beale(x):
    return jnp.stack([y - x[0] * (1 - x[1] ** i) for i, y in enumerate([1.5, 2.25, 2.625], 1)])


def jennrich_sampson(x):
    i = count(10, x)
    return 2 + 2 * i - jnp.exp(i * x[0]) - jnp.exp(i * x[1])


def helical_valley(x):
    turn = jnp.arctan(x[1] / x[0]) / (2 * np.pi) + jnp.where(x[0].real < 0, 0.5, 0)
    return jnp.stack([10 * (x[2] - 10 * turn), 10 * (jnp.sqrt(x[0] ** 2 + x[1] ** 2) - 1), x[2]])


def box_3d(x):
    t = count(10, x) / 10
    return jnp.exp(-t * x[0]) - jnp.exp(-t * x[1]) - x[2] * (jnp.exp(-t) - jnp.exp(-10 * t))


def powell_singular(x):
    a, b, c, d = x
    return jnp.stack([a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2])


def wood(x):
    a, b, c, d = x
    coupling = [10**0.5 * (b + d - 2), (b - d) / 10**0.5]
    return jnp.stack([10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c, *coupling])


def brown_dennis(x):
    t = count(20, x) / 5
    return (x[0] + t * x[1] - jnp.exp(t)) ** 2 + (x[2] + x[3] * jnp.sin(t) - jnp.cos(t)) ** 2


def watson(x):
    t, n = count(29, x) / 29, len(x)
    slope = sum(j * x[j] * t ** (j - 1) for j in range(1, n))
    value = sum(x[j] * t**j for j in range(n))
    return jnp.concatenate([slope - value**2 - 1, jnp.stack([x[0], x[1] - x[0] ** 2 - 1])])


def penalty(x):
    return jnp.append(1e-5**0.5 * (x - 1), jnp.sum(x**2) - 0.25)


def variably_dimensioned(x):
    total = jnp.sum(count(len(x), x) * (x - 1))
    return jnp.concatenate([x - 1, jnp.stack([total, total**2])])


def brown_almost_linear(x):
    return jnp.append(x[:-1] + jnp.sum(x) - (len(x) + 1), jnp.prod(x) - 1)


def broyden_tridiagonal(x):
    padded = jnp.pad(x, 1)
    return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1


def linear_rank_one(x):
    return count(10, x) * jnp.sum(count(len(x), x) * x) - 1


def chebyquad(x):
    previous, current, rows = jnp.ones_like(x), 2 * x - 1, []
    for i in range(1, len(x) + 1):
        rows.append(jnp.mean(current) + (0 if i % 2 else 1 / (i**2 - 1)))
        previous, current = current, 2 * (2 * x - 1) * current - previous
    return jnp.stack(rows)


# The function, its start, and the sums of squares at its minima.
PROBLEMS = [
    (rosenbrock, [-1.2, 1], [0]),
    (freudenstein_roth, [0.5, -2], [0, 48.9842]),
    (powell_badly_scaled, [0, 1], [0]),
    (brown_badly_scaled, [1, 1], [0]),
    (beale, [1, 1], [0]),
    (jennrich_sampson, [0.3, 0.4], [124.362]),
    (helical_valley, [-1, 0, 0], [0]),
    (box_3d, [0, 10, 20], [0]),
    (powell_singular, [3, -1, 0, 1], [0]),
    (wood, [-3, -1, -3, -1], [0]),
    (brown_dennis, [25, 5, -5, -1], [85822.2]),
    (watson, [0] * 6, [2.28767e-3]),
    (penalty, [1, 2, 3, 4], [2.24997e-5]),
    (variably_dimensioned, [1 - j / 10 for j in range(1, 11)], [0]),
    (brown_almost_linear, [0.5] * 10, [0, 1]),
    (broyden_tridiagonal, [-1] * 40, [0]),
    (linear_rank_one, [1] * 5, [90 / 42]),
    (chebyquad, [j / 9 for j in range(1, 9)], [3.51687e-3]),
]
