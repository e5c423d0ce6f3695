"""BERT's encoder (Devlin et al. 2019), with a linear classifier on the mean of its outputs.

The weights are one flat dict under Hugging Face's names. There is no dropout.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from experiments.studies.finetune.reviews import Batch

Weights = dict[str, Array]


class Config(NamedTuple):
    """The fields of `config.json` that matter here."""

    vocab_size: int
    max_position_embeddings: int
    type_vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    layer_norm_eps: float


def shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """The encoder's weights. Matrices are (outputs, inputs), as in torch."""
    width, wide = config.hidden_size, config.intermediate_size
    layer: dict[str, tuple[int, ...]] = {
        **{f"attention.self.{name}": (width, width) for name in ("query", "key", "value")},
        "attention.output.dense": (width, width),
        "attention.output.LayerNorm": (width,),
        "intermediate.dense": (wide, width),
        "output.dense": (width, wide),
        "output.LayerNorm": (width,),
    }
    with_bias: dict[str, tuple[int, ...]] = {"embeddings.LayerNorm": (width,)}
    for i in range(config.num_hidden_layers):
        with_bias |= {f"encoder.layer.{i}.{name}": shape for name, shape in layer.items()}
    return {
        "embeddings.word_embeddings.weight": (config.vocab_size, width),
        "embeddings.position_embeddings.weight": (config.max_position_embeddings, width),
        "embeddings.token_type_embeddings.weight": (config.type_vocab_size, width),
        **{f"{name}.weight": shape for name, shape in with_bias.items()},
        **{f"{name}.bias": shape[:1] for name, shape in with_bias.items()},
    }


def with_classifier(config: Config, encoder: Weights) -> Weights:
    head = {
        "classifier.weight": jnp.zeros((2, config.hidden_size)),
        "classifier.bias": jnp.zeros(2),
    }
    return encoder | head


def depth_below_top(config: Config, name: str) -> int:
    """0 for the classifier, 1 for the last layer, and so on down to the embeddings."""
    if name.startswith("encoder.layer."):
        return config.num_hidden_layers - int(name.split(".")[2])
    return 0 if name.startswith("classifier.") else config.num_hidden_layers + 1


def _dense(weights: Weights, name: str, x: Array) -> Array:
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"][None]


def encode(config: Config, weights: Weights, ids: np.ndarray, present: np.ndarray) -> Array:
    """The last layer's output for each token."""

    def norm(name: str, x: Array) -> Array:
        x = jax.nn.standardize(x, epsilon=config.layer_norm_eps)
        return x * weights[f"{name}.weight"][None] + weights[f"{name}.bias"][None]

    def attend(name: str, x: Array) -> Array:
        heads = (*ids.shape, config.num_attention_heads, -1)
        parts = ("query", "key", "value")
        q, k, v = (_dense(weights, f"{name}.{part}", x).reshape(heads) for part in parts)
        return jax.nn.dot_product_attention(q, k, v, mask=present[:, None, None]).reshape(x.shape)

    x = weights["embeddings.word_embeddings.weight"][ids]
    x += weights["embeddings.position_embeddings.weight"][None, : ids.shape[1]]
    x += weights["embeddings.token_type_embeddings.weight"][None, :1]
    x = norm("embeddings.LayerNorm", x.reshape(ids.size, -1))
    for i in range(config.num_hidden_layers):
        layer = f"encoder.layer.{i}"
        y = attend(f"{layer}.attention.self", x)
        x += _dense(weights, f"{layer}.attention.output.dense", y)
        x = norm(f"{layer}.attention.output.LayerNorm", x)
        y = jax.nn.gelu(_dense(weights, f"{layer}.intermediate.dense", x), approximate=False)
        x = norm(f"{layer}.output.LayerNorm", x + _dense(weights, f"{layer}.output.dense", y))
    return x.reshape(*ids.shape, -1)


def loss(config: Config, weights: Weights, batch: Batch) -> tuple[Array, Array]:
    """The mean cross-entropy, and the accuracy."""
    # A CPU multiplies 16-bit matrices slowly. Gradients still come back in the weights' type.
    weights = optax.tree.cast(weights, jnp.float32)
    outputs = encode(config, weights, batch.ids, batch.present)
    logits = _dense(weights, "classifier", outputs.mean(axis=1, where=batch.present[..., None]))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
    return losses.mean(), jnp.mean(logits.argmax(axis=1) == batch.labels, dtype=jnp.float32)
