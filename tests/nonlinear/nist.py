"""NIST's nonlinear regression problems: the models, and a reader for the files."""

import re
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np


def _chwirut(b, x):
    return jnp.exp(-b[0] * x) / (b[1] + b[2] * x)


def _saturation(b, x):
    return b[0] * (1 - jnp.exp(-b[1] * x))


def _lanczos(b, x):
    return sum(b[k] * jnp.exp(-b[k + 1] * x) for k in (0, 2, 4))


def _gauss(b, x):
    peaks = sum(b[k] * jnp.exp(-(((x - b[k + 1]) / b[k + 2]) ** 2)) for k in (2, 5))
    return b[0] * jnp.exp(-b[1] * x) + peaks


def _rational(b, x):
    degree = len(b) // 2
    numerator = sum(b[k] * x**k for k in range(degree + 1))
    return numerator / (1 + sum(b[degree + k] * x**k for k in range(1, degree + 1)))


def _enso(b, x):
    def cycle(period, k):
        return b[k] * jnp.cos(2 * np.pi * x / period) + b[k + 1] * jnp.sin(2 * np.pi * x / period)

    return b[0] + cycle(12, 1) + cycle(b[3], 4) + cycle(b[6], 7)


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": _saturation,
    "Chwirut1": _chwirut,
    "Chwirut2": _chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * jnp.exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": _gauss,
    "Gauss2": _gauss,
    "Gauss3": _gauss,
    "Hahn1": _rational,
    "Kirby2": _rational,
    "Lanczos1": _lanczos,
    "Lanczos2": _lanczos,
    "Lanczos3": _lanczos,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * jnp.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * jnp.exp(-x * b[3]) + b[2] * jnp.exp(-x * b[4]),
    "Misra1a": _saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[0] * jnp.exp(-b[2] * x[1]),
    "Rat42": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / np.pi,
    "Thurber": _rational,
}


class Dataset(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    starts: np.ndarray
    certified: np.ndarray
    deviations: np.ndarray


def read(folder, name):
    lines = (folder / "nist" / f"{name}.dat").read_text().splitlines()
    table = np.array([line.split()[2:] for line in lines if re.match(r"\s*b\d+ =", line)], float).T
    header = max(i for i, line in enumerate(lines) if line.startswith("Data:"))
    y, *x = np.loadtxt(lines[header + 1 :]).T
    return Dataset(np.squeeze(x), np.log(y) if name == "Nelson" else y, table[:2], table[2], table[3])
