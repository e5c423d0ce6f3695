"""GPT-2 (Radford et al. 2019), whose layers are stacked and scanned. There is no dropout.

The weights have Hugging Face's names. The table `wte` is both the embedding and the head.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from experiments.studies.finetune import inputs
from experiments.studies.finetune.reviews import STAND_IN_WORDS, Batch

Weights = dict[str, Any]


class Config(NamedTuple):
    """The fields of `config.json` that matter here."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_layer: int
    n_head: int
    layer_norm_epsilon: float
    n_inner: int = 0  # four times n_embd, unless it is given


def _layer_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Matrices are (inputs, outputs)."""
    width, wide = config.n_embd, config.n_inner or 4 * config.n_embd
    parts: dict[str, tuple[int, ...]] = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, wide),
        "mlp.c_proj": (wide, width),
    }
    biases = {f"{name}.bias": shape[-1:] for name, shape in parts.items()}
    return {f"{name}.weight": shape for name, shape in parts.items()} | biases


def shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """The weights as they are stored, with each layer apart."""
    if config.n_embd % config.n_head:
        raise ValueError(f"n_head {config.n_head} does not divide n_embd {config.n_embd}")
    layer = _layer_shapes(config).items()
    return {
        "wte.weight": (config.vocab_size, config.n_embd),
        "wpe.weight": (config.n_positions, config.n_embd),
        **{f"h.{i}.{name}": shape for i in range(config.n_layer) for name, shape in layer},
        "ln_f.weight": (config.n_embd,),
        "ln_f.bias": (config.n_embd,),
    }


ARCHITECTURE = inputs.Architecture(
    name="GPT-2",
    prefix="transformer.",
    fixed={
        "model_type": "gpt2",
        "activation_function": "gelu_new",
        "tie_word_embeddings": True,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    },
    stand_in=Config(STAND_IN_WORDS, 16, 16, 2, 2, 1e-5, 32),
    shapes=shapes,
)


def stacked(config: Config, stored: dict[str, Array]) -> Weights:
    """The stored weights, with the layers' stacked on a first axis under "h"."""
    layers = {
        name: jnp.stack([stored[f"h.{i}.{name}"] for i in range(config.n_layer)])
        for name in _layer_shapes(config)
    }
    return {name: x for name, x in stored.items() if not name.startswith("h.")} | {"h": layers}


def decayed(weights: Weights) -> Weights:
    """True for the matrices and tables, and False for gains and biases."""
    # The layers' weights have one more axis, and a longer path.
    return jax.tree.map_with_path(lambda path, x: x.ndim > len(path), weights)


def logits(config: Config, weights: Weights, ids: np.ndarray) -> Array:
    """Activations have the weights' type. Normalization and the logits are in float32."""

    def dense(w: Weights, name: str, x: Array) -> Array:
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"][None]

    def norm(w: Weights, name: str, x: Array) -> Array:
        unit = jax.nn.standardize(x.astype(jnp.float32), epsilon=config.layer_norm_epsilon)
        return unit.astype(x.dtype) * w[f"{name}.weight"][None] + w[f"{name}.bias"][None]

    def layer(x: Array, w: Weights) -> tuple[Array, None]:
        fused = dense(w, "attn.c_attn", norm(w, "ln_1", x))
        q, k, v = (y.reshape(*ids.shape, config.n_head, -1) for y in jnp.split(fused, 3, axis=1))
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += dense(w, "attn.c_proj", attended.reshape(x.shape))
        hidden = jax.nn.gelu(dense(w, "mlp.c_fc", norm(w, "ln_2", x)), approximate=True)
        return x + dense(w, "mlp.c_proj", hidden), None

    table = weights["wte.weight"]
    x = table[ids] + weights["wpe.weight"][None, : ids.shape[1]]
    x, _ = jax.lax.scan(layer, x.reshape(ids.size, -1), weights["h"])
    x = norm(weights, "ln_f", x)
    scores = jnp.einsum("td,wd->tw", x, table, preferred_element_type=jnp.float32)
    return scores.reshape(*ids.shape, -1)


def loss(config: Config, weights: Weights, batch: Batch) -> Array:
    """The mean cross-entropy of each token but the first, without the padding."""
    scores = logits(config, weights, batch.ids[:, :-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(scores, batch.ids[:, 1:])
    return losses.mean(where=batch.present[:, 1:])
