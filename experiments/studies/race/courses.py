"""The models of the race, with their data. Weights have the names that Flax would give."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from experiments import models
from experiments.data import Split

CHARACTERS, CONTEXT, HEAD_WIDTH = 128, 32, 32


@dataclasses.dataclass(frozen=True)
class Course:
    """A model, its data, and the length of the AdamW run whose loss is the target."""

    init: Callable[[jax.Array], Any]
    loss: Callable[[Any, Any], jax.Array]
    train: Any
    validation: Any
    batch_size: int
    steps: int


def language_model(train: np.ndarray, test: np.ndarray, width: int = 64, depth: int = 2) -> Course:
    """A causal transformer that predicts the next character of ASCII text."""

    def windows(text: np.ndarray) -> np.ndarray:
        return text[: len(text) - len(text) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)

    validation = np.random.default_rng(0).permutation(windows(test))[:1024]
    init = functools.partial(_init_transformer, width, depth)
    return Course(init, _next_character_loss, windows(train), validation, 48, 1200)


def large_language_model(train: np.ndarray, test: np.ndarray) -> Course:
    """The same with a million weights. No rule's defaults may be chosen on it."""
    return language_model(train, test, width=128, depth=5)


def conv_net(train: Split, test: Split) -> Course:
    """The convolutional net of the other studies."""
    return Course(models.conv_net, models.loss, train, test, 128, 360)


def autoencoder(train: Split, test: Split) -> Course:
    """Six tanh layers that squeeze a digit, pooled to 14 x 14, through 16 numbers."""

    def pooled(images: np.ndarray) -> np.ndarray:
        return images.reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(-1, 196)

    def init(key: jax.Array) -> Any:
        return models.mlp(key, [196, 128, 64, 16, 64, 128, 196])

    return Course(init, _reconstruction_loss, pooled(train[0]), pooled(test[0]), 256, 1200)


def _reconstruction_loss(layers: list[models.Layer], pixels: jax.Array) -> jax.Array:
    x = pixels.astype(layers[0]["w"].dtype)
    for layer in layers[:-1]:
        x = jnp.tanh(x @ layer["w"] + layer["b"][None])
    logits = (x @ layers[-1]["w"] + layers[-1]["b"][None]).astype(jnp.float32)
    return jnp.square(jax.nn.sigmoid(logits) - pixels).sum(axis=1).mean()


def _init_transformer(width: int, depth: int, key: jax.Array) -> Any:
    keys = (jax.random.fold_in(key, index) for index in itertools.count())

    def dense(inputs: int, outputs: int) -> Any:
        return {"kernel": jax.random.normal(next(keys), (inputs, outputs)) / math.sqrt(inputs)}

    def table(rows: int) -> Any:
        return {"embedding": jax.random.normal(next(keys), (rows, width)) / math.sqrt(width)}

    def block() -> Any:
        layers = {name: dense(width, width) for name in ("query", "key", "value", "out")}
        layers |= {"up": dense(width, 4 * width), "down": dense(4 * width, width)}
        return layers | {name: {"scale": jnp.ones(width)} for name in ("norm_1", "norm_2")}

    return {
        "characters": table(CHARACTERS),
        "places": table(CONTEXT),
        "blocks": [block() for _ in range(depth)],
        "norm": {"scale": jnp.ones(width)},
        "head": dense(width, CHARACTERS),
    }


def _normalise(norm: Any, x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * norm["scale"][None]


def _attend(block: Any, x: jax.Array) -> jax.Array:
    heads = x.shape[-1] // HEAD_WIDTH
    q, k, v = (
        (x @ block[name]["kernel"]).reshape(-1, CONTEXT, heads, HEAD_WIDTH).swapaxes(1, 2)
        for name in ("query", "key", "value")
    )
    scores = q @ k.mT / math.sqrt(HEAD_WIDTH)
    shares = jax.nn.softmax(jnp.where(np.tri(CONTEXT, dtype=bool)[None, None], scores, -1e9))
    return (shares @ v).swapaxes(1, 2).reshape(x.shape) @ block["out"]["kernel"]


def _next_character_loss(params: Any, text: jax.Array) -> jax.Array:
    # The arithmetic is float32 whatever the weights are, so that only the optimizer's types differ.
    params, text = optax.tree.cast(params, jnp.float32), text.astype(jnp.int32)
    x = params["characters"]["embedding"][text[:, :-1]] + params["places"]["embedding"][None]
    x = x.reshape(-1, x.shape[-1])
    for block in params["blocks"]:
        x += _attend(block, _normalise(block["norm_1"], x))
        hidden = jax.nn.relu(_normalise(block["norm_2"], x) @ block["up"]["kernel"])
        x += hidden @ block["down"]["kernel"]
    logits = _normalise(params["norm"], x) @ params["head"]["kernel"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:].ravel()).mean()
