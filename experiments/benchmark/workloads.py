"""The trees of weights that the benchmark steps."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from experiments import transformer

TRANSFORMER = transformer.shapes(words=12_000, width=512, depth=6, length=256)
TINY = transformer.shapes(words=64, width=32, depth=1, length=16)
SMALL_NET = [(784, 500), (500,), (500, 300), (300,), (300, 10), (10,)]


def _conv_net() -> list[tuple[int, ...]]:
    """ResNet-18's convolutions, each with a scale and a shift, and its classifier."""
    widths = [64] * 5 + [128] * 4 + [256] * 4 + [512] * 4
    kernels = [(7, 7, 3, 64)] + [(3, 3, a, b) for a, b in itertools.pairwise(widths)]
    kernels += [(1, 1, 64, 128), (1, 1, 128, 256), (1, 1, 256, 512)]
    return [shape for k in kernels for shape in (k, k[-1:], k[-1:])] + [(512, 1000), (1000,)]


def small_leaves(count: int) -> list[tuple[int, ...]]:
    """Vectors and matrices with sides of 8, 16, ..., 64: 72 different shapes."""
    rng = np.random.default_rng(0)
    return [tuple((8 * rng.integers(1, 9, size=1 + i % 2)).tolist()) for i in range(count)]


TREES = {
    "small net": SMALL_NET,
    "conv net": _conv_net(),
    "transformer": TRANSFORMER,
    "one leaf": [(5000, 5000)],
    "1,000 leaves": small_leaves(1000),
    "transformer x10": transformer.shapes(words=48_000, width=1024, depth=16, length=1024),
}


def arrays(shapes: Any, dtype: Any, seed: int) -> Any:
    """Random arrays. A short stretch is repeated, since drawing them all takes seconds."""
    stretch = (0.02 * np.random.default_rng(seed).standard_normal(100_003)).astype(jnp.dtype(dtype))
    return jax.tree.map(
        lambda shape: jnp.array(np.resize(stretch, shape)),
        shapes,
        is_leaf=lambda x: isinstance(x, tuple),
    )
