"""The tests: shapes at three slopes, under five kinds of noise, in 1, 2 and 10 dimensions."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from experiments.studies.unit_tests.shapes import SHAPES, heights

STEPS, REPEATS = 100, 10
SLOPES = {"flat": 1e-3, "normal": 1.0, "steep": 1e3}
TWISTS = ("plain", "rotated", "curl", "drift")
# Each gives (factor, offset): the optimizer sees factor · gradient + offset · slope.
NOISES: dict[str, Any] = {
    "none": lambda rng, size: (np.ones(size), np.zeros(size)),
    "Gaussian": lambda rng, size: (np.ones(size), rng.normal(size=size)),
    "multiplicative": lambda rng, size: (rng.lognormal(-0.5, 1, size), np.zeros(size)),
    "masking": lambda rng, size: (rng.random(size) < 0.5, np.zeros(size)),
    "Cauchy": lambda rng, size: (np.ones(size), rng.standard_cauchy(size)),
}


class Label(NamedTuple):
    dimensions: int
    slope: str
    noise: str
    kind: str  # the shape in one dimension, and the twist in more


class Landscape(NamedTuple):
    """A sum of shapes, one along each rotated axis."""

    tables: Any
    slopes: Any
    rotation: Any
    curl: Any  # turns the gradient, so that it is the gradient of nothing

    def height(self, x: jax.Array) -> jax.Array:
        return self.slopes @ heights(self.tables, self.rotation @ x)


class Weather(NamedTuple):
    """The random part of a test, drawn once so that every optimizer meets the same."""

    factor: Any
    offset: Any
    shift: Any  # how far the landscape has drifted


def labels(dimensions: int) -> list[Label]:
    kinds = SHAPES if dimensions == 1 else TWISTS
    return [Label(dimensions, *rest) for rest in itertools.product(SLOPES, NOISES, kinds)]


def build(dimensions: int) -> tuple[Landscape, Weather]:
    """Every test of this many dimensions, stacked. Weather is [test, repeat, step, coordinate]."""
    rng = np.random.default_rng(dimensions)
    tests = [(_landscape(label, rng), _weather(label, rng)) for label in labels(dimensions)]
    return jax.tree.map(lambda *parts: jnp.asarray(np.array(parts, np.float32)), *tests)


def _landscape(label: Label, rng: np.random.Generator) -> Landscape:
    size = label.dimensions
    names = [label.kind] if size == 1 else rng.choice(list(SHAPES), size).tolist()
    slopes = SLOPES[label.slope] * np.geomspace(1, 0.1, size)
    rotation, curl = np.eye(size), np.eye(size)
    if label.kind == "rotated":
        rotation = np.linalg.qr(rng.normal(size=(size, size))).Q
    if label.kind == "curl":
        skew = np.triu(rng.normal(size=(size, size)), 1)
        curl = scipy.linalg.expm((skew - skew.T) * (np.pi / 4) / np.linalg.norm(skew - skew.T, 2))
    return Landscape(np.array([SHAPES[name] for name in names]), slopes, rotation, curl)


def _weather(label: Label, rng: np.random.Generator) -> Weather:
    size = REPEATS, STEPS, label.dimensions
    factor, offset = NOISES[label.noise](rng, size)
    shift = rng.normal(0, 0.1 if label.kind == "drift" else 0, size).cumsum(1)
    return Weather(factor, offset * SLOPES[label.slope], shift)
