"""Small nets of five kinds for 28 x 28 images, on which to try the theory."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from experiments import models

Batch = models.Batch


class Net(NamedTuple):
    init: Callable[[jax.Array], Any]
    loss: Callable[[Any, Batch], jax.Array]
    batch_size: int
    steps: int


def _matrices(key: jax.Array, /, **shapes: tuple[int, int]) -> dict[str, jax.Array]:
    pairs = zip(jax.random.split(key, len(shapes)), shapes.items(), strict=True)
    return {name: jax.random.normal(k, shape) / math.sqrt(shape[0]) for k, (name, shape) in pairs}


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _tiles(images: jax.Array, size: int) -> jax.Array:
    """Square tiles that do not overlap, so that a matrix product is a strided convolution."""
    count, side = len(images), images.shape[1] // size
    tiles = images.reshape(count, side, size, side, size, -1).swapaxes(2, 3)
    return tiles.reshape(count, side, side, -1)


def _init_batch_norm(key: jax.Array) -> Any:
    weights = _matrices(key, first=(16, 16), second=(9 * 16, 32), out=(9 * 32, 10))
    return weights | {
        f"{layer}_{name}": jnp.full((1, 1, 1, weights[layer].shape[1]), value)
        for layer in ("first", "second")
        for name, value in (("gain", 1.0), ("bias", 0.0))
    }


def _batch_norm_loss(w: Any, batch: Batch) -> jax.Array:
    def layer(name: str, patches: jax.Array) -> jax.Array:
        x = jax.nn.standardize(patches @ w[name], (0, 1, 2))
        return jax.nn.relu(x * w[f"{name}_gain"] + w[f"{name}_bias"])

    x = layer("first", _tiles(batch[0], 4))
    corners = [(i, j) for i in range(3) for j in range(3)]
    x = layer(
        "second", jnp.concatenate([x[:, i : i + 5 : 2, j : j + 5 : 2] for i, j in corners], -1)
    )
    return _cross_entropy(x.reshape(len(x), -1) @ w["out"], batch[1])


def _init_transformer(key: jax.Array) -> Any:
    square = dict.fromkeys(["query", "key", "value", "mix"], (32, 32))
    return _matrices(
        key, embed=(49, 32), places=(16, 32), up=(32, 64), down=(64, 32), out=(32, 10), **square
    )


def _transformer_loss(w: Any, batch: Batch) -> jax.Array:
    x = _tiles(batch[0], 7).reshape(-1, 16, 49) @ w["embed"] + w["places"][None]
    q, k, v = (jax.nn.standardize(x) @ w[name] for name in ("query", "key", "value"))
    x += jax.nn.softmax(q @ k.swapaxes(1, 2) / math.sqrt(32)) @ v @ w["mix"]
    x += jax.nn.gelu(jax.nn.standardize(x) @ w["up"]) @ w["down"]
    return _cross_entropy(jax.nn.standardize(x.mean(1)) @ w["out"], batch[1])


def _init_gru(key: jax.Array) -> Any:
    weights = _matrices(key, read=(56, 96), recur=(32, 96), out=(32, 10))
    return weights | {"bias": jnp.zeros((1, 96))}


def _gru_loss(w: Any, batch: Batch) -> jax.Array:
    def cell(h: jax.Array, rows: jax.Array) -> tuple[jax.Array, None]:
        x, r = jnp.split(rows @ w["read"] + w["bias"], 3, 1), jnp.split(h @ w["recur"], 3, 1)
        reset, keep = jax.nn.sigmoid(x[0] + r[0]), jax.nn.sigmoid(x[1] + r[1])
        return keep * h + (1 - keep) * jnp.tanh(x[2] + reset * r[2]), None

    images, labels = batch
    h, _ = jax.lax.scan(
        cell, jnp.zeros((len(labels), 32)), images.reshape(-1, 14, 56).swapaxes(0, 1)
    )
    return _cross_entropy(h @ w["out"], labels)


def _autoencoder_loss(layers: list[models.Layer], batch: Batch) -> jax.Array:
    pixels = _tiles(batch[0], 2).mean(-1).reshape(-1, 196)
    return jnp.sum((jax.nn.sigmoid(models.logits(layers, pixels)) - pixels) ** 2, 1).mean()


NETS = {
    "ReLU net": Net(lambda key: models.mlp(key, (784, 64, 64, 10)), models.loss, 32, 400),
    "batch-norm net": Net(_init_batch_norm, _batch_norm_loss, 64, 96),
    "transformer": Net(_init_transformer, _transformer_loss, 32, 300),
    "GRU": Net(_init_gru, _gru_loss, 32, 250),
    "autoencoder": Net(
        lambda key: models.mlp(key, (196, 64, 16, 64, 196)), _autoencoder_loss, 32, 600
    ),
}
# The constants of `suggest`'s search were chosen on the others.
HELD_OUT = ("GRU", "autoencoder")
