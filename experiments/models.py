"""The classifiers of the studies. A model is a list of layers; a batch is (inputs, labels)."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

Layer = dict[str, jax.Array]
Batch = tuple[Any, Any]


def mlp(key: jax.Array, sizes: Sequence[int], dtype: Any = jnp.float32) -> list[Layer]:
    """Dense layers with ReLUs between them. Two sizes make softmax regression."""
    shapes = list(itertools.pairwise(sizes))
    return _layers(key, shapes, dtype)


def conv_net(key: jax.Array, dtype: Any = jnp.float32) -> list[Layer]:
    """For 28 x 28 images: 5 x 5 convolutions of 8 and 16 channels at stride 2, then 64 ReLUs."""
    return _layers(key, [(5, 5, 1, 8), (5, 5, 8, 16), (4 * 4 * 16, 64), (64, 10)], dtype)


def _layers(key: jax.Array, shapes: Sequence[tuple[int, ...]], dtype: Any) -> list[Layer]:
    """Weights from N(0, 1 / fan-in), drawn in float32 so that every dtype starts alike."""
    layers = []
    for own_key, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True):
        weights = jax.random.normal(own_key, shape) / math.sqrt(math.prod(shape[:-1]))
        layers.append({"w": weights.astype(dtype), "b": jnp.zeros(shape[-1], dtype)})
    return layers


def logits(
    layers: list[Layer], x: jax.Array, key: jax.Array | None = None, dropout: float = 0.5
) -> jax.Array:
    """The forward pass, in the weights' dtype. With a key, dense hidden units drop out."""
    x = jnp.asarray(x, layers[0]["w"].dtype)
    for depth, layer in enumerate(layers[:-1]):
        x = jax.nn.relu(_affine(layer, x))
        if key is not None and x.ndim == 2:
            kept = jax.random.bernoulli(jax.random.fold_in(key, depth), 1 - dropout, x.shape)
            x = jnp.where(kept, x / (1 - dropout), 0)
    return _affine(layers[-1], x).astype(jnp.float32)


def _affine(layer: Layer, x: jax.Array) -> jax.Array:
    weights = layer["w"]
    x = x.reshape(len(x), -1) if weights.ndim == 2 else _patches(x, len(weights))
    x = x @ weights.reshape(x.shape[-1], -1)
    return x + jnp.broadcast_to(layer["b"], x.shape)


def _patches(images: jax.Array, size: int) -> jax.Array:
    """Square patches at stride 2. Inside a loop on a CPU, this beats `lax.conv` several times."""
    images = images.reshape(*images.shape[:3], -1)
    span = images.shape[1] - size + 1
    corners = itertools.product(range(size), repeat=2)
    return jnp.concatenate([images[:, i : i + span : 2, j : j + span : 2] for i, j in corners], -1)


def loss(layers: list[Layer], batch: Batch) -> jax.Array:
    """Mean cross-entropy."""
    return dropout_loss(layers, batch)


def dropout_loss(layers: list[Layer], batch: Batch, key: jax.Array | None = None) -> jax.Array:
    x, labels = batch
    return optax.softmax_cross_entropy_with_integer_labels(logits(layers, x, key), labels).mean()


def l2(layers: list[Layer]) -> jax.Array:
    """Half the squared norm of the weights, without the biases."""
    return jnp.stack([jnp.sum(layer["w"].astype(jnp.float32) ** 2) for layer in layers]).sum() / 2


def metrics(layers: list[Layer], batch: Batch) -> dict[str, jax.Array]:
    """The error rate, in percent."""
    x, labels = batch
    return {"error": 100 * jnp.mean(logits(layers, x).argmax(-1) != labels, dtype=jnp.float32)}
