"""Convex problems on which to try `theory.suggest`."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import datasets
from sklearn.preprocessing import scale

from experiments import data, models


class Problem(NamedTuple):
    name: str
    loss: Callable[[Any, Any], jax.Array]
    start: Any
    data: data.Split


def softmax(layers: list[models.Layer], batch: models.Batch) -> jax.Array:
    return models.loss(layers, batch) + 1e-4 * models.l2(layers)


def _linear(
    name: str, x: np.ndarray, y: np.ndarray, cost: Callable[[Any, Any], Any], l2: float = 0.0
) -> Problem:
    def loss(w: jax.Array, batch: models.Batch) -> jax.Array:
        return jnp.mean(cost(batch[0] @ w, batch[1])) + l2 / 2 * w @ w

    start = np.zeros(x.shape[1], np.float32)
    return Problem(name, loss, start, (x.astype(np.float32), y.astype(np.float32)))


def _squared(z: jax.Array, y: jax.Array) -> jax.Array:
    return (z - y) ** 2 / 2


def _logistic(z: jax.Array, y: jax.Array) -> jax.Array:
    return jax.nn.softplus(-y * z)


def _poisson(z: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.exp(z) - y * z


def _features(rng: np.random.Generator, condition: float) -> tuple[np.ndarray, np.ndarray]:
    """4,096 examples of 30 Gaussian features, the first constant; and a true linear signal."""
    x = rng.normal(size=(4096, 30)) * np.geomspace(1, condition**-0.5, 30)
    x[:, 0] = 1
    return x, x[:, 1:] @ rng.normal(size=29)


def familiar() -> Iterator[Problem]:
    """Fresh draws of the kinds of problem on which `suggest`'s own constants were chosen."""
    rng = np.random.default_rng(1)
    x, z = _features(rng, 2)
    yield _linear("least squares, L/c = 2", x, z + rng.normal(size=len(z)), _squared)
    x, z = _features(rng, 1000)
    yield _linear("least squares, L/c = 1000", x, z + rng.normal(0, 0.3, len(z)), _squared)
    x, z = _features(rng, 10)
    yield _linear("logistic", x, np.sign(z + rng.logistic(size=len(z))), _logistic, 1e-3)
    yield _linear("Poisson", x, rng.poisson(np.exp(1.5 + z / 5)), _poisson)


def images(name: str, split: data.Split) -> Problem:
    start = models.mlp(jax.random.key(0), (split[0][0].size, 10))
    return Problem(f"softmax, {name}", softmax, start, split)


def unfamiliar() -> Iterator[Problem]:
    """Kinds of problem that had no part in that choice, some picked to be awkward."""
    x, y = datasets.load_diabetes(return_X_y=True)
    yield _linear("ridge, diabetes", np.c_[scale(x), np.ones(len(x))], y, _squared, 1e-3)
    x, y = datasets.load_breast_cancer(return_X_y=True)
    yield _linear("logistic, breast cancer", scale(x), 2 * y - 1, _logistic, 1e-3)
    rng = np.random.default_rng(2)
    x, z = _features(rng, 30)
    noise = rng.normal(size=len(z))
    outliers = 5 * z + rng.standard_t(2, len(z))
    yield _linear("pseudo-Huber, outliers", x, outliers, lambda z, y: jnp.sqrt(1 + (z - y) ** 2))
    yield _linear(
        "squared hinge", x, np.sign(z + noise), lambda z, y: jax.nn.relu(1 - y * z) ** 2, 1e-3
    )
    yield _linear("quartic", x, z + noise / 2, lambda z, y: (z - y) ** 4 / 4)
    yield _linear("Poisson, rare counts", x, rng.poisson(np.exp(z / 4 - 2)), _poisson)
    tails = rng.standard_t(3, len(z))
    yield _linear("least squares, heavy tails", x * tails[:, None], z * tails + noise, _squared)
    yield _linear("least squares, no noise", x, z, _squared)
